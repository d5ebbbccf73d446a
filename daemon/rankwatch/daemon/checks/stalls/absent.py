"""`absent`: ranks wait for a live rank that is itself waiting for nobody."""

from __future__ import annotations

from collections.abc import Iterator

from rankwatch.daemon.checks.finding import Finding, Ranks, Side
from rankwatch.daemon.checks.stalls.stall import Stall
from rankwatch.daemon.checks.stalls.wait_graph import Node, WaitPoint, points_among, ranks_among
from rankwatch.daemon.checks.waits import Certainty, may_wait_unseen
from rankwatch.daemon.model.snapshot import ChannelKind
from rankwatch.daemon.wording import phrases
from rankwatch.proto.text import count, name_ranks, sentence

_Doubt = str  # why a rank is only a suspect; empty for a culprit


def find_absent(stall: Stall) -> Finding | None:
    ends = dict(_ranks_at_ends(stall))
    surely_awaited = set(stall.graph.downstream(stall.sources, exact_only=True))
    only_one_can_move = len(stall.ends) == 1 == len(ends)
    doubts: dict[int, _Doubt] = {}
    for number, doubt in ends.items():
        own_doubt = _judge(stall, number)
        if own_doubt is None:
            continue
        if number not in surely_awaited and not (only_one_can_move and _only_any_source(stall, number)):
            doubt = doubt or "it is not certain which rank is awaited"
        doubts[number] = own_doubt or doubt
    culprits = tuple(sorted(number for number, doubt in doubts.items() if not doubt))
    named = culprits or tuple(sorted(doubts))
    if not named:
        return None
    points = list(dict.fromkeys(m for number in named for m in stall.graph.awaiting(number)))
    point = min(points, key=WaitPoint.order)
    last_seen = phrases.call_site(point.operation)
    doubted = {
        doubt: [n for n in doubts if doubts[n] == doubt] for doubt in sorted(set(doubts.values()) - {""})
    }
    return _finding(
        stall,
        named,
        point,
        named=named,
        certain=bool(culprits),
        advice=f"Find out what keeps {name_ranks(named)} from getting"
        + (f" to the call that the others make at {last_seen}." if last_seen else " there.")
        + phrases.why_all_must_come(point.operation)
        + " If that is slow by design, raise RANKWATCH_STALL_AFTER for this job.",
        notes=[f"Not sure of {name_ranks(numbers)}: {doubt}." for doubt, numbers in doubted.items()],
    )


def find_unheard(stall: Stall) -> Finding | None:
    """The waits end at operations whose watched members are all there."""
    job, context = stall.context.job, stall.context
    points = [
        point
        for end in stall.ends
        for point in points_among(end)
        if len(end) == 1 and point.attendance.unheard and _is_still_awaited(point)
    ]
    if not points:
        return None
    point = min(points, key=WaitPoint.order)
    unheard = {number for each in points for number in each.attendance.unheard}
    if phrases.op_name(point.operation) != "init_process_group":
        return _finding(
            stall,
            points,
            point,
            named=tuple(sorted(unheard)),
            certain=False,
            advice="Those ranks do not report to this sidecar. Ask the sidecars of their hosts.",
            notes=["Every watched member has arrived, so the cause is an unwatched rank or the network."],
        )
    # A rank announces itself as it enters init_process_group, so one that has the hooks has not got there.
    silent = (unheard & job.expected) - set(job.ranks)
    sure = job.expected_have_hooks and context.hears_all(tuple(job.ranks))
    never_joined = tuple(sorted(silent)) if sure else ()
    return _finding(
        stall,
        points,
        point,
        named=never_joined or tuple(sorted(silent or unheard)),
        certain=bool(never_joined),
        advice="Check that each rank was started, and what it does before init_process_group.",
        notes=[]
        if never_joined
        else ["Ranks that are not watched here may have arrived without our knowing."],
    )


def _is_still_awaited(point: WaitPoint) -> bool:
    return any(
        wait.until is None or wait.timed_out or not wait.operation.failure for wait in point.waits.values()
    )


def _ranks_at_ends(stall: Stall) -> Iterator[tuple[int, _Doubt]]:
    for end in stall.ends:
        if len(end) == 1:
            yield from ((number, "") for number in ranks_among(end))
        else:
            yield from loose_ranks(stall, end)


def loose_ranks(stall: Stall, cycle: set[Node]) -> Iterator[tuple[int, _Doubt]]:
    """Ranks in a cycle that may not be waiting at all, which would make it no cycle."""
    for number in ranks_among(cycle):
        waits = stall.graph.waits[number]
        surest = max(wait.certainty for wait in waits)
        awaited_flows = {m.operation.flow for m in stall.graph.awaiting(number) if m in cycle}
        if surest is Certainty.OVERTAKEN:
            # Alone in this, it is at fault either way: absent, or the one rank out of order in a deadlock.
            alone = all(w.operation.channel.kind is ChannelKind.PAIR for w in waits) and not any(
                w.certainty < Certainty.SURE
                for n in ranks_among(cycle)
                if n != number
                for w in stall.graph.waits[n]
            )
            posted = all(wait.operation.posted for wait in waits)
            yield number, "" if posted or alone else "it may be waiting for an earlier operation"
        elif surest is Certainty.POSTED:
            yield number, "it may be waiting for an operation that it began earlier"
        elif not awaited_flows & {wait.operation.flow for wait in waits}:
            yield number, "another of its threads waits for other ranks"


def _judge(stall: Stall, number: int) -> _Doubt | None:
    """None for a rank that is not to be named at all."""
    context = stall.context
    rank = context.job.ranks[number]
    error = context.errors.get(number)
    if (error and error.at <= stall.judged_at) or (
        rank.departure and rank.departure.left_at <= stall.judged_at
    ):
        return None
    if not context.hears(rank):
        return "its relay has gone silent"
    # A rank that was itself held until a moment ago, or is busy in other groups, is making progress.
    flows = {point.operation.flow for point in stall.graph.awaiting(number)}
    if all(stall.judged_at - rank.active_at[flow] < stall.patience for flow in flows):
        return "it has been communicating meanwhile" if stall.past_half_timeout or stall.gave_up else None
    return "some of its communication cannot be seen" if may_wait_unseen(context.job, rank) else ""


def _only_any_source(stall: Stall, number: int) -> bool:
    return all(m.is_exact or m.is_any_source for m in points_among(stall.graph.upstream([number])))


def _finding(
    stall: Stall,
    targets: Ranks | list[WaitPoint],
    point: WaitPoint,
    *,
    named: Ranks,
    certain: bool,
    advice: str,
    notes: list[str],
) -> Finding:
    held = set(ranks_among(stall.graph.upstream(targets))) - set(named)
    waiters = [number for number in point.waiters if number not in named] or list(point.waiters)
    if stall.gave_up:
        how = "gave up after a timeout" if stall.timed_out else "gave up"
        waiting = f"{name_ranks(waiters)} waited until {'it' if len(waiters) == 1 else 'they'} {how}"
    else:
        waiting = phrases.subject(waiters, "waits", "wait")
    further = (
        f", holding up {count(len(held) - len(waiters), 'more rank')}" if len(held) > len(waiters) else ""
    )
    where = phrases.waited_in(point.operation)
    if certain:
        awaited = {*stall.graph.awaited(point), *point.attendance.unheard}
        here = [number for number in named if number in awaited] or list(named)
        summary = (
            f"{phrases.subject(here, 'has', 'have')} not come to the {where} in which {waiting}{further}"
        )
        if elsewhere := set(named).difference(here):
            summary += f"; {phrases.subject(elsewhere, 'is', 'are')} absent elsewhere"
    else:
        summary = f"in {where}, {waiting}, perhaps for {name_ranks(named)}{further}"
    return stall.finding(
        targets,
        kind="absent",
        summary=sentence(summary),
        advice=advice,
        culprits=named if certain else (),
        suspects=() if certain else named,
        focus=point.operation,
        sides=(Side(named), Side(tuple(waiters), point.waits[waiters[0]].operation)),
        notes=tuple(notes),
    )
