"""An incident as people read it: the verdict, the evidence, and what to do next."""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rankwatch.common.text import printable
from rankwatch.diagnosis.checks.kinds import policy_of
from rankwatch.present.names import full_name, hosts_of, job_name
from rankwatch.present.text import count, duration, name_ranks, ranges, sentence
from rankwatch.present.views.endings import was_never_over
from rankwatch.present.views.parts import Line, Table, When, given, more
from rankwatch.present.views.stacks import Card, Cards, in_the_past, merged, process_stacks, stack
from rankwatch.present.wording.patience import learnt
from rankwatch.present.wording.phrases import MAX_QUOTED_CHARS
from rankwatch.proto.v1.query_pb2 import Call, Consequence, HardwareEvidence, Incident, RankEvidence, Side

_HOSTS_NAMED = 3
_WAITS = re.compile(r" waits?\b")
_POINTS_AT = {
    "code": "The evidence points at the code.",
    "hardware": "The evidence points at the hardware.",
    "neither": "The evidence points at neither the code nor the hardware.",
}


@dataclass(frozen=True)
class Detail:
    """How many of each thing are shown."""

    lines: int = 6
    recent: int = 3
    ranks: int = 2
    error_chars: int = 200
    waiter: bool = True
    everything: bool = False


BRIEF = Detail(recent=0, waiter=False)
USUAL = Detail()
EVERYTHING = Detail(sys.maxsize, sys.maxsize, sys.maxsize, sys.maxsize, everything=True)


@dataclass(frozen=True)
class IncidentEntry:
    """An incident in a list. What is not known is empty."""

    id: str
    kind: str
    severity: str
    tone: str
    is_open: bool
    job: str
    full_job: str  # as a command or a link takes it
    summary: str  # in the tense of its time
    over: str  # says that it is, unless it is open
    is_dated: bool  # its summary tells of a state that has passed
    blame: str
    step: str
    opened: str
    closed: str
    length: str
    cost: str

    @property
    def told(self) -> str:
        """For a list."""
        return f"{self.over} {self.summary}" if self.is_dated else self.summary


@dataclass(frozen=True)
class IncidentView:
    entry: IncidentEntry
    place: list[str]
    sides: Table
    waits_title: str
    waits: list[Line]
    hardware: list[Line]
    ranks: Cards
    partings: list[Line]
    earlier: Table
    aftermath: list[Line]
    state: str
    points_at: str
    advice: str
    learnt: str
    suspects: str  # where the summary only says where all ranks are


def incident_entry(incident: Incident, when: When, now: float = 0.0) -> IncidentEntry:
    named, hosts = incident.culprits or incident.suspects, hosts_of(incident)
    who = f"{'' if incident.culprits else 'perhaps '}rank{'s' * (len(named) > 1)} {ranges(named, 3)}"
    step = f"step {incident.step:,}" if incident.HasField("step") else ""
    seconds = _seconds(incident, now)
    summary = incident.summary if incident.open else _as_it_was(incident)
    return IncidentEntry(
        id=incident.id,
        kind=incident.kind,
        severity=incident.severity,
        tone="critical" if incident.severity == "critical" else "warning",
        is_open=incident.open,
        job=job_name(incident.job, incident.owner),
        full_job=full_name(incident.job, incident.owner),
        summary=summary,
        over="" if incident.open else _over(incident, seconds),
        is_dated=summary != incident.summary,
        blame=" on ".join(given(who if named else "", name_hosts(hosts, _HOSTS_NAMED))),
        step=f"noticed at {step}" if step and policy_of(incident.kind).is_about_pace else step,
        opened=when(incident.opened_at) if incident.opened_at else "",
        closed=when(incident.closed_at) if incident.closed_at else "",
        length=_length(incident, seconds),
        cost=_cost(incident),
    )


def view_incident(incident: Incident, detail: Detail, when: When, now: float = 0.0) -> IncidentView:
    entry, evidence, limit = incident_entry(incident, when, now), incident.evidence, detail.lines
    group = evidence.group and f"group {evidence.group[:12]}"
    if group and evidence.group_description:
        group += f" ({evidence.group_description})"
    checkpoint = evidence.checkpoint_phase and f"checkpoint {evidence.checkpoint_phase}"
    return IncidentView(
        entry=entry,
        place=given(incident.job, entry.step, group, evidence.position, checkpoint),
        sides=_sides(incident, entry.tone, limit),
        waits_title=f"Who {'waits' if incident.open else 'waited'} for whom",
        waits=more(len(evidence.chain) - limit, "wait")
        + [
            Line(link.text if incident.open else _WAITS.sub(" waited", link.text, 1))
            for link in evidence.chain[-limit:]
        ],
        hardware=[_hardware(each, detail) for each in evidence.hardware[:limit]]
        + more(len(evidence.hardware) - limit, "event"),
        ranks=merged(evidence.stacks, detail.everything, when, incident.suspects, not incident.open)
        if evidence.stacks.groups
        else _ranks(incident, detail, when),
        partings=[Line(each.text) for each in evidence.partings[: detail.ranks] if not each.is_in_advice],
        earlier=_earlier(evidence.sides if detail.recent and not evidence.stacks.groups else [], detail),
        aftermath=[_consequence(each, detail) for each in evidence.consequences[:limit]]
        + [Line(note) for note in evidence.notes[:limit]],
        state=_state(incident, entry),
        points_at=_POINTS_AT.get(incident.points_at, ""),
        advice=f"The advice at the time: {incident.advice}"
        if entry.is_dated and incident.advice
        else incident.advice,
        suspects=_suspects(incident) if evidence.stacks.groups and incident.suspects else "",
        learnt=learnt(evidence.learnt_limit_seconds) if evidence.learnt_limit_seconds else "",
    )


def is_named(incident: Incident, side: Side) -> bool:
    return {*incident.culprits, *incident.suspects}.issuperset(side.ranks) and side.job in ("", incident.job)


def name_hosts(hosts: Sequence[str], most: int = 1) -> str:
    return count(len(hosts), "host") if len(hosts) > most else ", ".join(hosts)


def of_job(job: str) -> str:
    return job and f" of {job}"


def _suspects(incident: Incident) -> str:
    who = " on ".join(given(name_ranks(incident.suspects), name_hosts(hosts_of(incident), _HOSTS_NAMED)))
    return f"Suspected, for being elsewhere than most: {who}."


def _seconds(incident: Incident, now: float) -> float:
    """A wait began before its incident opened."""
    until = max(incident.updated_at, now) if incident.open else incident.closed_at
    waited = 0.0 if policy_of(incident.kind).is_about_pace else incident.lost_seconds
    return max(
        until - incident.opened_at if incident.opened_at else 0, incident.evidence.waited_seconds, waited
    )


def _length(incident: Incident, seconds: float) -> str:
    """Of something about pace, only the summary says when it began. Logs and dumps give no length."""
    if not (seconds or incident.run):
        return ""
    if policy_of(incident.kind).is_about_pace:
        return f"{'open' if incident.open else 'was open'} for {duration(seconds)}" * (seconds >= 1)
    return f"{'has lasted' if incident.open else 'lasted'} {duration(seconds)}"


def _cost(incident: Incident) -> str:
    """The first release stored only the wait."""
    policy = policy_of(incident.kind)
    if seconds := incident.lost_seconds or incident.evidence.waited_seconds:
        return f"cost {duration(seconds)}{' so far' * incident.open}"
    if not incident.run:
        return ""
    if policy.corrupts_results:
        return "may have cost the job its results"
    if (policy.is_departure or incident.kind == "failed") and not incident.open and was_never_over(incident):
        return "cost the rest of the run"
    return f"cost no measured time{' so far' * incident.open}"


def _over(incident: Incident, seconds: float) -> str:
    if was_never_over(incident) and incident.closed_because and seconds >= 1:
        return sentence(f"it lasted {duration(seconds)}, until {incident.closed_because}")
    after = f" after {duration(seconds)}" if seconds >= 1 else ""
    return sentence(": ".join(given(f"over{after}", incident.closed_because)))


def _as_it_was(incident: Incident) -> str:
    """A stored summary quotes the job's own text, so its tense is not ours to change."""
    policy = policy_of(incident.kind)
    is_of_an_event = policy.is_departure or policy.corrupts_results or incident.kind == "failed"
    return incident.summary if is_of_an_event else f"At the time: {incident.summary}"


def _state(incident: Incident, entry: IncidentEntry) -> str:
    closed = " ".join(given("closed", entry.closed, "as", incident.closed_because or "it ended"))
    facts = given(
        f"Incident {entry.id}",
        entry.severity,
        entry.opened and f"opened {entry.opened}",
        "open" * (not entry.length.startswith("open")) if entry.is_open else closed,
        entry.length,
        f"{count(len(incident.waiting), 'rank')} held up" if incident.waiting else "",
        entry.cost,
    )
    return sentence(", ".join(facts))


def _sides(incident: Incident, tone: str, limit: int) -> Table:
    sides = incident.evidence.sides
    if not any(side.HasField("call") for side in sides):
        return Table((), ())
    headings = "ranks", "host", "device", "operation", "arguments", "called from"
    rows = [_side_row(incident, side, tone) for side in sides[:limit]]
    kept = [index for index in range(len(headings)) if any(row[index] for row in rows)]
    return Table(
        [headings[n] for n in kept],
        [[row[n] for n in kept] for row in rows],
        more(len(sides) - limit, "side"),
    )


def _side_row(incident: Incident, side: Side, tone: str) -> list[str | Line]:
    named, call = is_named(incident, side), side.call
    where: list[str | Line] = [
        Line(ranges(side.ranks, 4) + of_job(side.job), tone if named else ""),
        name_hosts(side.hosts),
        side.devices[0] if len(side.devices) == 1 else "",
    ]
    if policy_of(incident.kind).is_partly_finished and not named and call.state in ("", "finished"):
        return [*where, "(finished)", "", ""]
    if not side.HasField("call"):
        return [*where, "(no call)", "", ""]
    elsewhere = f" (group {call.group[:12]})" if call.group != incident.evidence.group else ""
    return [*where, call.op + elsewhere, call.arguments, _origin(call)]


def _earlier(sides: Sequence[Side], detail: Detail) -> Table:
    rows = [
        [
            "" if index else f"{side.ranks[0]}",
            call.group and f"{call.group[:12]}/{call.sequence}",
            f"{call.step}",
            call.op,
            call.arguments,
            _origin(call),
        ]
        for side in sides[: detail.ranks]
        if side.ranks
        for index, call in enumerate(side.recent[-detail.recent :])
    ]
    return Table(("rank", "group/sequence", "step", "operation", "arguments", "called from"), rows)


def _origin(call: Call) -> str:
    thread = "" if call.thread in ("", "MainThread", "native") else f"[{call.thread}]"
    return " ".join(given(call.call_site, thread))


def _hardware(event: HardwareEvidence, detail: Detail) -> Line:
    gpu = (
        f" The GPU is {event.device}."
        if detail.everything and event.HasField("rank") and event.device
        else ""
    )
    if event.points_at == "neither":
        return Line(f"{event.text} That alone accuses nobody.{gpu}", "dim")
    return Line(event.text + gpu)


def _consequence(each: Consequence, detail: Detail) -> Line:
    who, said = name_ranks(each.ranks), printable(each.text, detail.error_chars)
    if each.code:
        return Line(sentence(f"then {who} failed ({each.code.replace('_', ' ')}): {said}"), "dim")
    return Line(sentence(f"then {'each of ' if each.ranks[1:] else ''}{who} {said}"), "dim")


def _ranks(incident: Incident, detail: Detail, when: When) -> Cards:
    policy = policy_of(incident.kind)
    alike: dict[object, list[RankEvidence]] = defaultdict(list)
    for rank in incident.evidence.ranks:
        alike[len(alike) if detail.everything else (rank.role, rank.activity, rank.departure)].append(rank)
    named = [ranks for ranks in alike.values() if ranks[0].role != "waiting"]
    waiters = [
        ranks
        for ranks in alike.values()
        if ranks[0].role == "waiting"
        and (
            detail.everything
            or (detail.waiter and ranks[0].inspection.threads and not policy.corrupts_results)
        )
    ]
    cards = [
        _card(ranks, incident, detail, when, is_summed_up=policy.is_departure and len(named) == 1)
        for ranks in named[: detail.ranks] + waiters[:1]
    ]
    notes = more(sum(map(len, named[detail.ranks :])), "rank")
    if incident.gathering:
        notes.append(Line("Stacks were asked for and have not come yet.", "dim"))
    return Cards("", cards, notes)


def _card(
    alike: list[RankEvidence], incident: Incident, detail: Detail, when: When, is_summed_up: bool
) -> Card:
    """`is_summed_up`: the summary has said how these ranks left."""
    rank, policy, everything = alike[0], policy_of(incident.kind), detail.everything
    where, look, error = rank.placement, rank.inspection, rank.exception
    # After a mismatch a rank runs on, so where it is now says little.
    is_there = everything or not policy.corrupts_results
    lines, stacks = [], []
    if everything or rank.role != "waiting":
        if rank.departure and (everything or not (is_summed_up and error.frames)):
            site = f", at {error.call_site}" if error.call_site and not error.frames else ""
            lines.append(
                Line(sentence(f"{'it' if policy.is_departure else 'afterwards it'} {rank.departure}{site}"))
            )
        lines += map(Line, _doings(rank, detail, is_there, not incident.open))
        stacks += [stack("Traceback", error.frames, everything)] if error.frames else []
    if look.oom_kills:
        lines.append(Line(f"Its cgroup has had {count(look.oom_kills, 'out-of-memory kill')}."))
    if look.stack_problem and not rank.departure and is_there:
        what = "The stacks are the trainer's own" if look.threads else "There are no stacks"
        lines.append(Line(sentence(f"{what}: {look.stack_problem}"), "dim"))
    # A rank that has raised is by now only on its way out.
    if everything or (is_there and not error.frames):
        taken = f", taken {when(look.taken_at)}" if look.taken_at else ""
        taken += ", when it may have moved on" * policy.corrupts_results
        stacks += process_stacks(look, everything, taken)
    role = "waiting, for contrast" if rank.role == "waiting" else rank.role
    others = f"; {name_ranks(each.placement.rank for each in alike[1:])} alike" if alike[1:] else ""
    labelled = {"pid": where.pid, "pod": where.pod, "Slurm job": where.slurm_job}
    facts = given(where.host, where.device, where.gpu_name, where.gpu_uuid)
    facts += (f"{name} {value}" for name, value in labelled.items() if value)
    return Card(
        f"Rank {where.rank}{of_job(rank.job)} ({role}{others})",
        given(rank.dump) or facts,
        lines,
        stacks,
        rank.role,
        "-".join(given(f"rank-{where.rank}", rank.job)),
    )


def _doings(rank: RankEvidence, detail: Detail, is_there: bool, is_over: bool) -> Iterator[str]:
    look, error = rank.inspection, rank.exception
    # A departure or an activity names its exception, but only with the start of its text.
    is_told = rank.departure or (rank.activity and is_there and error == look.handling)
    if error.type and (not is_told or (detail.everything and len(error.text) > MAX_QUOTED_CHARS)):
        site = error.call_site and f", at {error.call_site}"
        yield f"Its last error was {error.type}: {printable(error.text, detail.error_chars)}{site}"
    if rank.activity and is_there:
        activity = in_the_past(rank.activity) if is_over else rank.activity
        yield f"It {activity} ({look.state}, {look.cpu_percent:.0f}% CPU)."
    for each in rank.checkpoints:
        plan = f", {count(each.planned_items, 'item')}, {count(each.planned_bytes, 'byte')}"
        phase = f"phase {each.phase} of a checkpoint {each.operation}"
        planner = f"{each.planner}{plan if each.planned_items else ''}"
        yield f"Its {each.thread} {'was' if is_over else 'is'} in {phase} ({planner})."
