// Keeps the page current by changing only what differs, so focus, scroll, selections and open stacks stay.
const TIMEOUT_MS = 10000;
const main = document.querySelector("main");
const outdated = document.getElementById("outdated");

const isSame = (a, b) => a.nodeName === b.nodeName && a.id === b.id;
// Whether a stack is folded is the reader's choice.
const isReaders = (element, name) => element.nodeName === "DETAILS" && name === "open";

function update(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    shown.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (isReaders(shown, name)) continue;
    const value = fresh.getAttribute(name);
    if (value === null) shown.removeAttribute(name);
    else if (value !== shown.getAttribute(name)) shown.setAttribute(name, value);
  }
  const unused = [...shown.childNodes];
  const wanted = [...fresh.childNodes].map((child) => {
    const index = unused.findIndex((each) => isSame(each, child));
    if (index < 0) return child;
    const [kept] = unused.splice(index, 1);
    update(kept, child);
    return kept;
  });
  unused.forEach((each) => each.remove());
  // An element that is moved loses the scroll position, so text, which is all alike, moves instead.
  let next = shown.firstChild;
  for (const child of wanted) {
    while (next && next !== child && child.id !== undefined && next.id === undefined) {
      const text = next;
      next = next.nextSibling;
      text.remove();
    }
    if (child === next) next = next.nextSibling;
    else shown.insertBefore(child, next);
  }
}

async function fetchPage() {
  // Not location.href, since fetch refuses an address with a password in it.
  const address = location.origin + location.pathname + location.search;
  const reply = await fetch(address, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  const page = new DOMParser().parseFromString(await reply.text(), "text/html");
  // A proxy may answer with a page of its own, such as its login.
  return { status: reply.status, page: reply.ok && page.querySelector("main[data-refresh]") ? page : null };
}

async function refresh() {
  const { status, page } = await fetchPage().catch(() => ({}));
  outdated.hidden = Boolean(page);
  if (page) {
    const focused = document.activeElement;
    update(main, page.querySelector("main"));
    document.title = page.title;
    if (focused !== document.activeElement) focused.focus({ preventScroll: true });
  } else {
    const cause = status ? `The server answers ${status} without this page` : "The sidecar does not answer";
    outdated.textContent = `Not current. ${cause}. ${document.getElementById("as-of").textContent}; still trying.`;
  }
}

// A copy that the browser has saved has nothing to ask.
while (location.protocol.startsWith("http")) {
  await new Promise((resolve) => {
    setTimeout(resolve, 1000 * main.dataset.refresh);
    document.onvisibilitychange = resolve;
  });
  if (!document.hidden) await refresh();
}
