"""The pages in headless Chromium. With SCREENSHOTS=FOLDER, it keeps a picture of each."""

import base64
import os
import signal
import sys
from pathlib import Path

import pytest

from operators import scenes
from operators.tools import program
from rankwatch.cli.commands import demo_job
from support.fleet import Fleet
from support.pace import step
from support.ranks import QUIET_TORCH
from support.sidecar import rankwatch
from support.sim import Host
from support.waiting import until

pytestmark = pytest.mark.slow

FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
)


PHONE, DESKTOP = (390, 844), (1280, 1000)


@pytest.fixture(scope="module")
def chromium():
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    for flag in [
        *FLAGS.split(),
        "disable-sync",
        "window-size=1280,1080",
        *["no-sandbox"] * (os.geteuid() == 0),
    ]:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver"))) as driver:
        yield driver


@pytest.fixture
def browser(chromium):
    chromium.get("about:blank")
    chromium.get_log("browser")
    resize(chromium, DESKTOP)
    return chromium


def texts(browser, selector):
    """Read in one step, because a refresh or a new page may replace the elements."""
    shown = "each => each.checkVisibility() ? (each.innerText ?? each.textContent).trim() : ''"
    return browser.execute_script(
        f"return Array.from(document.querySelectorAll(arguments[0]), {shown})", selector
    )


def resize(browser, screen):
    width, height = screen
    metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": screen == PHONE}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)


def is_on_the_first_screen(browser, selector):
    box = browser.execute_script(
        "return document.querySelector(arguments[0]).getBoundingClientRect()", selector
    )
    return 0 <= box["left"] < box["right"] <= PHONE[0] and 0 <= box["top"] < box["bottom"] <= PHONE[1]


def look(browser, name):
    """It fits both screens, loaded nothing but itself and broke no rule of its own policy."""
    for screen in (PHONE, DESKTOP):
        resize(browser, screen)
        if folder := os.environ.get("SCREENSHOTS"):
            height = min(browser.execute_script("return document.documentElement.scrollHeight"), 2400)
            clip = {"x": 0, "y": 0, "width": screen[0], "height": height, "scale": 1}
            shot = browser.execute_cdp_cmd(
                "Page.captureScreenshot", {"clip": clip, "captureBeyondViewport": True}
            )
            (Path(folder) / f"{name}-{screen[0]}.png").write_bytes(base64.b64decode(shot["data"]))
        assert browser.execute_script("return document.documentElement.scrollWidth") <= screen[0]
        overflows = "e => e.scrollWidth > e.clientWidth"
        assert not browser.execute_script(
            f"return [...document.querySelectorAll('.scroll')].some({overflows})"
        )
    loaded = browser.execute_script("return performance.getEntriesByType('resource').map(e => e.name)")
    assert set(loaded) <= {browser.current_url.partition("#")[0]}
    assert browser.get_log("browser") == []


def refreshed(browser):
    before = texts(browser, "#as-of")
    until(lambda: texts(browser, "#as-of") != before, "the page to refresh")


def test_one_click_leads_from_the_overview_to_the_line(browser, sidecar, start):
    name = "<img src=x onerror=alert(1)>"
    start("faults.spreads", size=4, RANKWATCH_JOB=name)
    incident = sidecar.incident(lambda found: len(found["waiting"]) == 3)
    browser.get(f"http://{sidecar.http}/")
    assert name in texts(browser, "h3")[0] and not texts(browser, "img")
    look(browser, "overview")
    browser.find_element("partial link text", incident["summary"][:20]).click()
    until(lambda: texts(browser, "#graph"), "the incident's page")
    assert texts(browser, "#graph .named text") == ["rank 1", "has not arrived"]
    assert set(texts(browser, "#grid .odd")) == {"≠ not reached"}
    assert "in spreads" in texts(browser, ".stack")[0] and not texts(browser, "img")
    look(browser, "chain")


@pytest.mark.parametrize(
    ("case", "odd", "line"),
    [("mismatch", "≠ broadcast", "in save_best"), ("deadlock", "≠ not reached", "in average")],
)
def test_the_file_for_a_ticket_works_without_the_sidecar(browser, sidecar, folder, case, odd, line):
    job = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node=4",
        demo_job.__file__,
    )
    flags = "--job=demo", "--abort-on=any", "--abort-after=2s"
    assert rankwatch("run", *flags, "--", *job, case, folder, env=QUIET_TORCH).returncode == 86
    sidecar.stop()
    assert rankwatch("explain", "--html", folder / "ticket.html").returncode == 0
    browser.get((folder / "ticket.html").as_uri())
    (marked,) = browser.find_elements("css selector", "#grid .odd")
    plain = browser.find_element("css selector", "#grid td:not(.odd)")
    assert marked.text.startswith(odd) and texts(browser, "#grid .named")[0].startswith("rank 2")
    assert marked.value_of_css_property("color") != plain.value_of_css_property("color")
    assert line in texts(browser, "#grid")[0]
    look(browser, case)
    resize(browser, PHONE)
    assert is_on_the_first_screen(browser, "#grid .odd")


def test_jobs_differ_without_colour_and_a_phone_reaches_the_incident(browser):
    with scenes.served(scenes.job_of_each_kind()) as root:
        browser.get(root)
        badges = [each.replace("\ufe0e", "") for each in texts(browser, ".condition")]
        assert badges == ["‖ hung", "❄ frozen", "… paused", "▶ running", "✕ crashed", "✓ finished"]
        look(browser, "jobs")
        resize(browser, PHONE)
        assert is_on_the_first_screen(browser, ".job .list a")
        assert is_on_the_first_screen(browser, ".map [data-state=culprit]")
        browser.find_element("css selector", ".over .list a").click()
        until(lambda: scenes.LONG_WORD[:60] in "".join(texts(browser, "h1")), "the crash's page")
        look(browser, "crash")
        browser.find_element("link text", "Job's report").click()
        until(lambda: "report?job=" in browser.current_url, "the report")
        look(browser, "report")


def test_an_idle_incident_marks_its_suspects_and_then_reads_as_over(browser):
    fleet = scenes.idle_but_for([5, 12])
    with scenes.served(fleet.hosts[0]) as root:
        browser.get(f"{root}incidents/{fleet.incident.id}")
        look(browser, "idle")
        resize(browser, PHONE)
        assert is_on_the_first_screen(browser, "#suspects")
        assert texts(browser, "h3 .suspect") == ["Ranks 5,12 (suspect)"]
        fleet.train(2)
        until(lambda: texts(browser, "h1")[0].startswith("Over after"), "the incident to read as over")
        look(browser, "idle-over")


def test_the_culprit_stands_out_among_a_thousand_ranks(browser):
    fleet = scenes.large_job_hung_on(517)
    for name, host, hosts_shown in [("member", fleet.hosts[3], 3), ("lead", fleet.hosts[0], 125)]:
        with scenes.served(host) as root:
            browser.get(root)
            look(browser, name)
            assert len(browser.find_elements("css selector", ".map i")) == 1000
            assert len(browser.find_elements("css selector", ".map div")) == hosts_shown
            assert browser.find_element("css selector", ".map i").size == {"width": 12, "height": 12}
            (culprit,) = browser.find_elements("css selector", ".map [data-state=culprit]")
            assert culprit.get_attribute("title").startswith("rank 517 on node-64")
            assert (
                browser.execute_script("return getComputedStyle(arguments[0], '::before').content", culprit)
                == '"✕"'
            )
            resize(browser, PHONE)
            assert is_on_the_first_screen(browser, ".map")
            browser.get("about:blank")


def test_a_straggler_is_marked_and_a_rank_that_is_a_little_late_is_shaded(browser):
    fleet = Fleet(32, 4, name="llama-ft").advance(0.5)
    for index in range(60):
        step(fleet, compute=0.2, late={5: 0.2} if index % 5 == 0 else {20: 0.2})
    with scenes.served(fleet.hosts[0]) as root:
        browser.get(root)
        assert "slow" in texts(browser, ".condition")[0]
        assert texts(browser, ".map [data-state=culprit]") == ["20"]
        assert texts(browser, ".map i:not([data-shade='0'])") == ["5", "20"]
        look(browser, "straggler")
        browser.find_element("css selector", ".job .list a").click()
        until(lambda: ", cost " in "".join(texts(browser, "#times")), "the incident's page")
        look(browser, "straggler-incident")


def test_refreshing_keeps_what_the_reader_does_with_a_token_and_behind_a_prefix(browser):
    host, token = Host(stored=scenes.past_incidents(130)), "a-token-of-enough-length"
    with scenes.served(host, token=token) as root:
        browser.get(root.replace("//", f"//me:{token}@"))
        resize(browser, PHONE)
        search = browser.find_element("id", "search")
        search.send_keys("sweep")
        read = browser.find_element("id", "listed-00000078")
        top = "return arguments[0].getBoundingClientRect().top"
        browser.execute_script("arguments[0].scrollIntoView()", read)
        before = browser.execute_script(top, read)
        host.sidecar.registry.put(scenes.past_incidents(131)[-1])
        until(lambda: browser.find_elements("id", "listed-00000082"), "the new incident")
        assert browser.execute_script(top, read) == pytest.approx(before, abs=1)  # it scrolls by whole pixels
        assert browser.switch_to.active_element == search
        search.send_keys("-1\n")
        until(lambda: "44 incidents found" in "".join(texts(browser, "#pages")), "the search")
        browser.find_element("id", "older").click()
        until(lambda: "page 2 of 2" in "".join(texts(browser, "#pages")), "the second page")
        browser.get(f"{root}?q=sweep-1&page=2")
        look(browser, "history")


def test_an_open_incident_stays_current_through_a_restart_of_the_sidecar(browser, sidecar, start):
    ranks = start("faults.spreads", size=4)
    incident = sidecar.incident(lambda found: len(found["waiting"]) == 3)
    resize(browser, PHONE)
    browser.get(f"http://{sidecar.http}/incidents/{incident['id']}")
    fold = browser.find_element("css selector", "#rank-1 summary")
    fold.click()
    place, times = browser.execute_script("return scrollY"), texts(browser, "#times")
    until(lambda: texts(browser, "#times") != times, "the wait to grow")
    assert place > 0 and browser.execute_script("return scrollY") == place
    sidecar.stop()
    until(lambda: "does not answer. As of" in texts(browser, "#outdated")[0], "the warning")
    assert is_on_the_first_screen(browser, "#outdated") and texts(browser, "h1") == [incident["summary"]]
    sidecar.start(f"--http={sidecar.http}")
    until(lambda: texts(browser, "#outdated") == [""], "the warning to go")
    refreshed(browser)
    assert browser.switch_to.active_element == fold
    assert browser.find_element("css selector", "#rank-1 details").get_attribute("open") is None
    ranks.signal(signal.SIGKILL)
    until(lambda: "closed 20" in texts(browser, "#times")[0], "the incident to close")
