"""An incident as people read it: the verdict, the evidence, and what to do next."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.console import RenderableType
from rich.text import Text

from rankwatch.cli.render import stacks
from rankwatch.cli.render.terminal import BLANK, indented, table, text, when
from rankwatch.diagnosis.checks.kinds import policy_of
from rankwatch.present.text import count, duration, name_ranks, ranges, sentence
from rankwatch.proto.v1.process_pb2 import Placement
from rankwatch.proto.v1.query_pb2 import Call, Incident, RankEvidence, Side

Parts = Iterator[RenderableType]


@dataclass(frozen=True)
class Detail:
    """How many of each thing are shown."""

    sides: int = 6
    links: int = 6
    recent: int = 3
    ranks: int = 2
    error_chars: int = 200
    waiter: bool = True
    all_threads: bool = False


BRIEF = Detail(recent=0, waiter=False)
USUAL = Detail()
EVERYTHING = Detail(sides=99, links=99, recent=99, ranks=99, error_chars=2_000, all_threads=True)

_POINTS_AT = {
    "code": "The evidence points at the code.",
    "hardware": "The evidence points at the hardware.",
    "neither": "The evidence points at neither the code nor the hardware.",
}


def explain(incident: Incident, detail: Detail) -> Parts:
    yield headline(incident)
    yield text(incident.summary, "bold")
    sections = _sides, _chain, _hardware, _ranks, _partings, _aftermath, _conclusion
    for section in sections:
        if parts := list(section(incident, detail)):
            yield BLANK
            yield from parts


def headline(incident: Incident) -> Text:
    evidence = incident.evidence
    group = f"group {evidence.group[:12]}" if evidence.group else ""
    if group and evidence.group_description:
        group += f" ({evidence.group_description})"
    step = f"step {incident.step:,}" if incident.HasField("step") else ""
    if step and policy_of(incident.kind).is_about_pace:  # it began earlier
        step = f"noticed at {step}"
    rest = "  ".join(filter(None, (incident.job, step, group, evidence.position)))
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
    named = set(side.ranks) <= {*incident.culprits, *incident.suspects} and side.job in ("", incident.job)
    where: list[str | Text] = [
        text(ranges(side.ranks, 4) + _of(side.job), f"bold {colour(incident)}" if named else ""),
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


def _of(job: str) -> str:
    return f" of {job}" if job else ""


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


def _hardware(incident: Incident, detail: Detail) -> Parts:
    if events := incident.evidence.hardware:
        yield text("What the hardware reported:")
        for each in events[: detail.links]:
            aside = " That alone accuses nobody." if each.points_at == "neither" else ""
            yield indented(text(each.text + aside, "dim" if aside else ""))
        yield from _more(len(events) - detail.links, "event")


def _ranks(incident: Incident, detail: Detail) -> Parts:
    if incident.evidence.stacks.groups:
        yield text(f"Where the ranks were at {when(incident.evidence.stacks.taken_at)}:")
        yield from stacks.merged(incident.evidence.stacks, detail.all_threads)
        return
    alike: dict[object, list[RankEvidence]] = defaultdict(list)
    for rank in incident.evidence.ranks:
        alike[len(alike) if detail.all_threads else (rank.role, rank.activity, rank.departure)].append(rank)
    named = [ranks for ranks in alike.values() if ranks[0].role != "waiting"]
    waiters = [
        ranks for ranks in alike.values() if ranks[0].role == "waiting" and ranks[0].inspection.threads
    ]
    for ranks in named[: detail.ranks]:
        yield from _rank(ranks, detail, incident)
    yield from _more(sum(map(len, named[detail.ranks :])), "rank")
    if detail.waiter and waiters and (detail.all_threads or not policy_of(incident.kind).corrupts_results):
        yield from _rank(waiters[0], detail, incident)


def _rank(alike: list[RankEvidence], detail: Detail, incident: Incident) -> Parts:
    rank, inspection, kind = alike[0], alike[0].inspection, incident.kind
    role = "waiting, for contrast" if rank.role == "waiting" else rank.role
    others = f"; {name_ranks(each.placement.rank for each in alike[1:])} alike" if alike[1:] else ""
    yield Text.assemble(
        text(f"Rank {rank.placement.rank}{_of(rank.job)}", "bold"),
        text(f" ({role}{others})  {rank.dump or _where(rank.placement)}"),
    )
    if rank.role != "waiting":
        yield from _last_words(rank, detail, incident)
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
    if rank.exception.frames and rank.role != "waiting":
        yield from stacks.traceback(rank.exception.frames, detail.all_threads)
    # A rank that has raised is by now only on its way out.
    if detail.all_threads or (stacks_matter and not rank.exception.frames):
        yield from stacks.process_stacks(inspection, detail.all_threads)


def _last_words(rank: RankEvidence, detail: Detail, incident: Incident) -> Parts:
    error, subject = rank.exception, "it" if policy_of(incident.kind).is_departure else "afterwards it"
    if rank.departure:
        site = f", at {error.call_site}" if error.call_site and not error.frames else ""
        if site or not error.frames or rank.departure not in incident.summary:
            yield indented(text(sentence(f"{subject} {rank.departure}{site}")))
    elif error.type and error.type not in rank.activity:
        yield indented(text(f"Its last error was {error.type}: {_cut(error.text, detail.error_chars)}"))


def _where(placement: Placement) -> str:
    labelled = {"pid": placement.pid, "pod": placement.pod, "Slurm job": placement.slurm_job}
    facts = [placement.host, placement.device, placement.gpu_name, placement.gpu_uuid]
    return "  ".join(
        filter(None, [*facts, *(f"{name} {value}" for name, value in labelled.items() if value)])
    )


def _partings(incident: Incident, detail: Detail) -> Parts:
    evidence = incident.evidence
    yield from (
        text(each.text) for each in evidence.partings[: detail.ranks] if each.text not in incident.advice
    )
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
        if detail.recent and side.ranks and not evidence.stacks.groups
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
    if incident.lost_seconds:
        facts.append(f"cost {duration(incident.lost_seconds)}" + " so far" * incident.open)
    yield text(sentence(", ".join(filter(None, facts))), "dim")
    if incident.points_at in _POINTS_AT:
        yield text(_POINTS_AT[incident.points_at])
    yield text(incident.advice, "bold")


def _more(hidden: int, noun: str) -> Parts:
    if hidden > 0:
        yield indented(text(f"({count(hidden, f'more {noun}')}: see --all)", "dim"))


def _cut(words: str, limit: int) -> str:
    return words if len(words) <= limit else f"{words[: limit - 1]}…"
