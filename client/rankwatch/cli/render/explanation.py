"""An incident as people read it: the verdict, the evidence, and what to do next."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.console import RenderableType
from rich.text import Text

from rankwatch.cli.render.terminal import BLANK, indented, table, text, when
from rankwatch.daemon.checks.kinds import policy_of
from rankwatch.proto.text import count, duration, name_ranks, ranges, sentence
from rankwatch.proto.v1.process_pb2 import Frame, Placement, ThreadStack
from rankwatch.proto.v1.query_pb2 import Call, Incident, RankEvidence, Side

Parts = Iterator[RenderableType]


@dataclass(frozen=True)
class Detail:
    """How many of each thing are shown."""

    sides: int = 6
    links: int = 6
    recent: int = 3
    ranks: int = 2
    frames: int = 4
    error_chars: int = 200
    waiter: bool = True
    all_threads: bool = False


BRIEF = Detail(recent=0, waiter=False)
USUAL = Detail()
EVERYTHING = Detail(sides=99, links=99, recent=99, ranks=99, frames=99, error_chars=2_000, all_threads=True)

_POINTS_AT = {
    "code": "The evidence points at the code.",
    "hardware": "The evidence points at the hardware.",
    "neither": "The evidence points at neither the code nor the hardware.",
}


def explain(incident: Incident, detail: Detail) -> Parts:
    yield headline(incident)
    yield text(incident.summary, "bold")
    sections = _sides, _chain, _ranks, _partings, _aftermath, _conclusion
    for section in sections:
        if parts := list(section(incident, detail)):
            yield BLANK
            yield from parts


def headline(incident: Incident) -> Text:
    evidence = incident.evidence
    group = f"group {evidence.group[:12]}" if evidence.group else ""
    if group and evidence.group_description:
        group += f" ({evidence.group_description})"
    rest = "  ".join(filter(None, (incident.job, group, evidence.position)))
    return Text.assemble(text(incident.kind, f"bold {colour(incident)}"), "  ", text(rest))


def colour(incident: Incident) -> str:
    return "red" if incident.severity == "critical" else "yellow"


def _sides(incident: Incident, detail: Detail) -> Parts:
    sides = incident.evidence.sides
    if any(side.HasField("call") for side in sides):
        headings = "ranks", "host", "device", "operation", "arguments", "called from"
        rows = [_side_row(incident, side) for side in sides[: detail.sides]]
        yield indented(_without_empty_columns(headings, rows))
        yield from _more(len(sides) - detail.sides, "side")


def _without_empty_columns(headings: Sequence[str], rows: Sequence[Sequence[str | Text]]) -> RenderableType:
    kept = [index for index in range(len(headings)) if any(row[index] for row in rows)]
    return table([headings[index] for index in kept], ([row[index] for index in kept] for row in rows))


def _side_row(incident: Incident, side: Side) -> list[str | Text]:
    named = set(side.ranks) <= {*incident.culprits, *incident.suspects}
    where: list[str | Text] = [
        text(ranges(side.ranks, 4), f"bold {colour(incident)}" if named else ""),
        _one_or_count(side.hosts, "host"),
        side.devices[0] if len(side.devices) == 1 else "",
    ]
    if policy_of(incident.kind).is_partly_finished and not named and side.call.state in ("", "finished"):
        return [*where, "(finished)", "", ""]
    if not side.HasField("call"):
        return [*where, "(no call)", "", ""]
    call = side.call
    elsewhere = f" (group {call.group[:12]})" if call.group != incident.evidence.group else ""
    return [*where, call.op + elsewhere, call.arguments, _origin(call)]


def _one_or_count(names: Sequence[str], noun: str) -> str:
    return count(len(names), noun) if len(names) > 1 else "".join(names)


def _origin(call: Call) -> str:
    thread = "" if call.thread in ("", "MainThread", "native") else f" [{call.thread}]"
    return (call.call_site + thread).strip()


def _chain(incident: Incident, detail: Detail) -> Parts:
    chain = incident.evidence.chain
    if len(chain) > 1:
        yield text("Who waits for whom:")
        yield from _more(len(chain) - detail.links, "wait")
        yield from (indented(text(link.text)) for link in chain[-detail.links :])


def _ranks(incident: Incident, detail: Detail) -> Parts:
    alike: dict[object, list[RankEvidence]] = defaultdict(list)
    for rank in incident.evidence.ranks:
        alike[len(alike) if detail.all_threads else (rank.role, rank.activity, rank.departure)].append(rank)
    named = [ranks for ranks in alike.values() if ranks[0].role != "waiting"]
    waiters = [
        ranks for ranks in alike.values() if ranks[0].role == "waiting" and ranks[0].inspection.threads
    ]
    for ranks in named[: detail.ranks]:
        yield from _rank(ranks, detail, incident.kind)
    yield from _more(sum(map(len, named[detail.ranks :])), "rank")
    if detail.waiter and waiters and (detail.all_threads or not policy_of(incident.kind).corrupts_results):
        yield from _rank(waiters[0], detail, incident.kind)


def _rank(alike: list[RankEvidence], detail: Detail, kind: str) -> Parts:
    rank, inspection = alike[0], alike[0].inspection
    role = "waiting, for contrast" if rank.role == "waiting" else rank.role
    others = f"; {name_ranks(each.placement.rank for each in alike[1:])} alike" if alike[1:] else ""
    yield Text.assemble(
        text(f"Rank {rank.placement.rank}", "bold"),
        text(f" ({role}{others})  {rank.dump or _where(rank.placement)}"),
    )
    if rank.role != "waiting":
        yield from _last_words(rank, detail, "it" if policy_of(kind).is_departure else "afterwards it")
    # After a mismatch a rank runs on, so where it is now says little.
    stacks_matter = detail.all_threads or not policy_of(kind).corrupts_results
    if rank.activity and stacks_matter and rank.role != "waiting":
        yield indented(text(f"It {rank.activity} ({inspection.state}, {inspection.cpu_percent:.0f}% CPU)."))
    for each in rank.checkpoints if rank.role != "waiting" else ():
        plan = f", {count(each.planned_items, 'item')}, {count(each.planned_bytes, 'byte')}" * bool(
            each.planned_items
        )
        phase = f"phase {each.phase} of a checkpoint {each.operation}"
        yield indented(text(f"Its {each.thread} is in {phase} ({each.planner}{plan})."))
    if inspection.oom_kills:
        yield indented(text(f"Its cgroup has had {count(inspection.oom_kills, 'out-of-memory kill')}."))
    if inspection.stack_problem and not rank.departure and stacks_matter:
        what = "The stacks are the trainer's own" if inspection.threads else "There are no stacks"
        yield indented(text(sentence(f"{what}: {inspection.stack_problem}"), "dim"))
    if stacks_matter:
        # Helper threads of libraries would fill the screen.
        theirs = [
            t for t in inspection.threads[1:] if detail.all_threads or any(not f.library for f in t.frames)
        ]
        for thread in [*inspection.threads[:1], *theirs[: detail.ranks]]:
            yield from _stack(thread, detail)


def _last_words(rank: RankEvidence, detail: Detail, subject: str) -> Parts:
    error = rank.exception
    if rank.departure:
        site = f", at {error.call_site}" if error.call_site else ""
        yield indented(text(sentence(f"{subject} {rank.departure}{site}")))
    elif error.type and error.type not in rank.activity:
        yield indented(text(f"Its last error was {error.type}: {_cut(error.text, detail.error_chars)}"))


def _where(placement: Placement) -> str:
    labelled = {"pid": placement.pid, "pod": placement.pod, "Slurm job": placement.slurm_job}
    facts = [placement.host, placement.device, placement.gpu_name, placement.gpu_uuid]
    return "  ".join(
        filter(None, [*facts, *(f"{name} {value}" for name, value in labelled.items() if value)])
    )


def _stack(thread: ThreadStack, detail: Detail) -> Parts:
    frames: Sequence[Frame] = thread.frames
    if not detail.all_threads:  # the user's frames, under the library call that they are in
        first_own = next((index for index, frame in enumerate(frames) if not frame.library), None)
        if first_own is not None:
            frames = [*frames[:first_own][:1], *(frame for frame in frames if not frame.library)]
    rows = [
        [
            text(f"{frame.file if detail.all_threads else os.path.basename(frame.file)}:{frame.line}"
                 f" in {frame.function}", "dim" if frame.library else ""),
            text(_cut(frame.source, detail.error_chars // 3), "dim"),
        ]
        for frame in frames[: detail.frames]
    ]  # fmt: skip
    if rows:
        yield indented(
            text(f"{thread.name}{' (holds the GIL)' if thread.holds_gil else ''}, innermost first:", "dim")
        )
        yield indented(table(("", ""), rows), 4)


def _partings(incident: Incident, detail: Detail) -> Parts:
    evidence = incident.evidence
    if evidence.partings:
        yield text("Where they first differed:")
        yield from (indented(text(parting.text)) for parting in evidence.partings[: detail.ranks])
    rows = [
        [
            f"{side.ranks[0]}" if index == 0 else "",
            f"{call.group[:12]}/{call.sequence}" if call.group else "",
            f"{call.step}",
            call.op,
            call.arguments,
            _origin(call),
        ]
        for side in evidence.sides[: detail.ranks]
        if detail.recent and side.ranks
        for index, call in enumerate(side.recent[-detail.recent :])
    ]
    if rows:
        yield text("The operations before:")
        yield indented(
            table(("rank", "group/sequence", "step", "operation", "arguments", "called from"), rows)
        )


def _aftermath(incident: Incident, detail: Detail) -> Parts:
    for each in incident.evidence.consequences[: detail.sides]:
        said = _cut(each.text, detail.error_chars)
        what = f"failed ({each.code.replace('_', ' ')}): {said}" if each.code else said
        if len(each.ranks) > 1 and not each.code:
            what = what.replace("was ", "were ", 1).replace(" its ", " their ", 1)
        yield text(sentence(f"then {name_ranks(each.ranks)} {what}"), "dim")
    yield from map(text, incident.evidence.notes[: detail.links])


def _conclusion(incident: Incident, detail: Detail) -> Parts:
    state = "open" if incident.open else f"closed as {incident.closed_because or 'it ended'}"
    waited = incident.evidence.waited_seconds
    facts = [f"Incident {incident.id}", incident.severity, f"opened {when(incident.opened_at)}", state]
    if incident.waiting:
        facts.append(
            f"{count(len(incident.waiting), 'rank')} held up" + (f" for {duration(waited)}" if waited else "")
        )
    yield text(sentence(", ".join(filter(None, facts))), "dim")
    if incident.points_at in _POINTS_AT:
        yield text(_POINTS_AT[incident.points_at])
    yield text(incident.advice, "bold")


def _more(hidden: int, noun: str) -> Parts:
    if hidden > 0:
        yield indented(text(f"({count(hidden, f'more {noun}')}: see --all)", "dim"))


def _cut(words: str, limit: int) -> str:
    return words if len(words) <= limit else f"{words[: limit - 1]}…"
