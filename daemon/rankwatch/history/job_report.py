"""Makes one story of a job's attempts."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Sequence
from typing import Any

from rankwatch.common.limits import MAX_LOSSES
from rankwatch.diagnosis.checks.kinds import policy_of
from rankwatch.diagnosis.model.errands import MAX_ERRAND_RANKS
from rankwatch.diagnosis.timing.step_spans import MAX_SPANS, StepSpan, thinned
from rankwatch.history.owners import is_named, owner_key
from rankwatch.history.step_splits import add_step_splits
from rankwatch.present.text import count, sentence
from rankwatch.present.views.endings import was_never_over
from rankwatch.present.views.pauses import idle_seconds
from rankwatch.proto.v1.attempt_pb2 import Attempt, Errand, PauseTotal, StepTime, TimeSplit
from rankwatch.proto.v1.owner_pb2 import Owner
from rankwatch.proto.v1.query_pb2 import Evidence, GetReportRequest, Incident, JobReport

MAX_ATTEMPTS_LISTED = 100
MAX_INCIDENTS_LISTED = 100
MAX_WAITING_LISTED = 64
MAX_PAUSES_LISTED = 64
# With no launcher or scheduler to say so, a job that comes back this soon after a fault has been restarted.
RESTART_SECONDS = 600.0
# An attempt's ranks may start before the last of those before them are gone.
_OVERLAP_SECONDS = 60.0
_LISTS = "lost_to_ranks", "lost_to_hosts", "expected", "pauses", "learnt_waits", "step_times", "operations"

Story = list[Attempt]


def stories(attempts: Iterable[Attempt]) -> list[Story]:
    """The newest first, each with its oldest attempt first."""
    found: list[Story] = []
    latest: dict[object, Story] = {}
    for attempt in sorted(attempts, key=lambda each: each.started_at):
        submission = attempt.slurm_job or attempt.launch
        story = latest.get(key := (_identity(attempt), submission))
        if story and _follows(attempt, story[-1], bool(submission)):
            story.append(attempt)
        else:
            found.append([attempt])
            latest[key] = found[-1]
    return sorted(found, key=lambda story: story[-1].started_at, reverse=True)


def find_report(
    request: GetReportRequest, attempts: Iterable[Attempt], incidents: Iterable[Incident]
) -> JobReport | None:
    every = stories(attempts)
    fitting = (
        story
        for story in every
        if any(
            (is_named(each.job, each.owner, request.job) or request.job == each.run)
            and request.launch in ("", each.launch)
            for each in story
        )
    )
    if (story := next(fitting, None)) is None:
        return None
    report, runs = summary_of(story), {attempt.run for attempt in story}
    earlier = (
        each[-1]
        for each in every
        if _identity(each[-1]) == _identity(story[-1]) and each[-1].until <= report.started_at
    )
    report.earlier_step_seconds = next((each.step_seconds for each in earlier if each.step_seconds), 0)
    report.step_times.extend(_points(story, counting_on=True))
    own = [incident for incident in incidents if incident.run in runs]
    worst = heapq.nlargest(MAX_INCIDENTS_LISTED, own, key=_weight)
    report.incidents.extend(map(_brief, sorted(worst, key=lambda incident: incident.opened_at)))
    report.incident_count = len(own)
    if request.with_operations:
        report.operations.extend(story[-1].operations)
    return report


def no_such_job(name: str) -> str:
    return f"there is no record of a job {name!r}" if name else "there is no record of any job"


def summaries(attempts: Iterable[Attempt], since: float) -> list[JobReport]:
    return [summary_of(story) for story in stories(attempts) if story[-1].until >= since]


def summary_of(story: Story) -> JobReport:
    """Without incidents, step times and operations."""
    first, last = story[0], story[-1]
    until = max(attempt.until for attempt in story)
    report = JobReport(
        id=first.run,
        job=last.job,
        owner=last.owner if last.HasField("owner") else None,
        state=last.state,
        serving=last.serving,
        world_size=last.world_size,
        started_at=first.started_at,
        until=until,
        seconds=until - first.started_at,
        steps=min(sum(attempt.steps for attempt in story), 2**63),
        step_seconds=max(story, key=lambda attempt: attempt.steps).step_seconds,
    )
    add_attempts(report, story)
    split = report.split
    split.start_up, split.shutdown, split.restarts = first.split.start_up, last.split.shutdown, 0
    # Taken as the rest, it also makes up for attempts that overlap.
    rest = report.seconds - sum(seconds for _, seconds in split.ListFields())
    split.restarts = max(rest, 0) if story[1:] else 0
    split.training = max(split.training + rest - split.restarts, 0)
    useful = split.training + idle_seconds(report)
    report.goodput = min(useful / report.seconds, 1) if report.seconds > 0 else 0
    for number, attempt in list(enumerate(story, 1))[-MAX_ATTEMPTS_LISTED:]:
        report.attempts.append(_listed(attempt, number, story[number - 2] if number > 1 else None))
    report.notes.extend(_notes(story))
    return report


def add_attempts(into: Attempt | JobReport, attempts: Sequence[Attempt]) -> None:
    """Sets its split and its lists to those of all the attempts together. It may be one of them.

    A report gets no step times here, since its steps count on from one attempt to the next.
    """
    split = TimeSplit(
        **{f.name: sum(getattr(each.split, f.name) for each in attempts) for f in TimeSplit.DESCRIPTOR.fields}
    )
    lists = {
        "lost_to_ranks": _added((each for one in attempts for each in one.lost_to_ranks), "rank", "host"),
        "lost_to_hosts": _added((each for one in attempts for each in one.lost_to_hosts), "host"),
        "expected": _added((each for one in attempts for each in one.expected), "label"),
        "pauses": _added_pauses(each for one in attempts for each in one.pauses),
        "step_times": _points(attempts, counting_on=False) if isinstance(into, Attempt) else [],
    }
    into.split.CopyFrom(split)
    add_step_splits(into, attempts)
    for name, entries in lists.items():
        del getattr(into, name)[:]
        getattr(into, name).extend(entries)


def point_of(span: StepSpan, offset: float = 0.0) -> StepTime:
    return StepTime(
        at=span.until + offset,
        step=min(span.step, 2**63),
        seconds=span.seconds / span.steps,
        steps=min(span.steps, 2**63),
        longest_seconds=span.longest,
    )


def _identity(attempt: Attempt) -> object:
    return attempt.job, owner_key(attempt.owner)


def _follows(attempt: Attempt, before: Attempt, of_one_submission: bool) -> bool:
    gap = attempt.started_at - before.until
    is_restart = (
        before.state != "finished"
        and gap <= RESTART_SECONDS
        and _may_be_of_one_user(attempt.owner, before.owner)
    )
    return gap >= -_OVERLAP_SECONDS and (of_one_submission or is_restart)


def _may_be_of_one_user(first: Owner, second: Owner) -> bool:
    """Outside Kubernetes, everybody's containers tend to run as root."""
    if first.uid or first.namespace or not (first.containers or second.containers):
        return True
    return not set(first.containers).isdisjoint(second.containers)


def _added(entries: Iterable[Any], *key_fields: str) -> list[Any]:
    totals: dict[object, Any] = {}
    for entry in entries:
        key = {name: getattr(entry, name) for name in key_fields}
        total = totals.setdefault(tuple(key.values()), type(entry)(**key))
        for field, seconds in entry.ListFields():
            if field.name not in key:
                setattr(total, field.name, getattr(total, field.name) + seconds)
    return heapq.nlargest(MAX_LOSSES, totals.values(), key=lambda total: total.seconds)


def _added_pauses(pauses: Iterable[PauseTotal]) -> list[PauseTotal]:
    totals: dict[object, PauseTotal] = {}
    for pause in pauses:
        errand = pause.errand
        total = totals.setdefault(
            (errand.name, errand.line), PauseTotal(errand=Errand(name=errand.name, line=errand.line))
        )
        ranks = sorted({*total.errand.ranks, *errand.ranks})
        total.errand.ranks[:] = ranks[:MAX_ERRAND_RANKS]
        total.errand.rank_count = max(total.errand.rank_count, errand.rank_count, len(ranks))
        total.times = min(total.times + pause.times, 2**32 - 1)
        total.seconds += pause.seconds
    return heapq.nlargest(MAX_PAUSES_LISTED, totals.values(), key=lambda total: total.seconds)


def _points(attempts: Sequence[Attempt], counting_on: bool) -> list[StepTime]:
    spans, base = list[StepSpan](), 0
    for attempt in attempts:
        before = 0
        for point in attempt.step_times:
            steps, before = point.steps or max(point.step - before, 1), point.step
            spans.append(
                StepSpan(point.at, base + point.step, steps, steps * point.seconds, point.longest_seconds)
            )
        base += attempt.steps if counting_on else 0
    return [point_of(span) for span in thinned(spans, 2 * MAX_SPANS)]


def _listed(attempt: Attempt, number: int, before: Attempt | None) -> Attempt:
    listed = Attempt(
        **{field.name: value for field, value in attempt.ListFields() if field.name not in _LISTS}
    )
    listed.number = number
    if before:
        stopped_at = before.last_progress_at or before.until
        listed.downtime_seconds = max(attempt.started_at + attempt.split.start_up - stopped_at, 0)
    return listed


def _weight(incident: Incident) -> tuple[bool, bool, float, float]:
    """What the top of a report tells of goes first."""
    is_lasting = policy_of(incident.kind).corrupts_results or was_never_over(incident)
    return is_lasting, incident.severity == "critical", incident.lost_seconds, incident.opened_at


def _brief(incident: Incident) -> Incident:
    brief = Incident(
        **{field.name: value for field, value in incident.ListFields() if field.name != "evidence"}
    )
    kept = "group", "group_description", "backend", "position", "sequence", "waited_seconds", "hardware"
    brief.evidence.CopyFrom(Evidence(**{name: getattr(incident.evidence, name) for name in kept}))
    del brief.waiting[MAX_WAITING_LISTED:]
    return brief


def _notes(story: Story) -> Iterable[str]:
    last = story[-1]
    if last.watched_ranks < last.world_size:
        yield (
            f"{last.watched_ranks:,} of {count(last.world_size, 'rank')} were watched. Waits in groups with"
            " the others count as training."
        )
    for why in last.measurement_gaps:
        yield f"{sentence(why)} Waits for such a GPU may count as training."
    if not (last.serving or any(attempt.steps for attempt in story)):
        yield "No optimizer step was seen, so training counts from the first collective."
    if any(attempt.state == "unknown" for attempt in story):
        yield "An attempt's end was not seen, so it counts up to when it was last heard of."
    if story[1:] and not last.serving:
        yield "Steps that were repeated after a restart count as training."
