"""`mismatch`: members disagree at one sequence number. The minority is at fault."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from rankwatch.daemon.checks.context import CheckContext
from rankwatch.daemon.checks.finding import UNDECIDED, Finding, Ranks, Side, Verdict
from rankwatch.daemon.model import agreement
from rankwatch.daemon.model.snapshot import Channel, ChannelKind, Operation, State
from rankwatch.daemon.wording import phrases
from rankwatch.proto.text import count, name_ranks, sentence

# How long members that have not reached the collective get to break a tie.
_VOTING_SECONDS = 1.0
_MAX_SPLITS_NAMED = 8


def check_mismatch(context: CheckContext) -> Verdict:
    found = [
        ops for channel in context.job.channels.values() if (ops := _first_disagreement(context, channel))
    ]
    if not found:
        return None
    operations = min(found, key=lambda ops: sorted(op.started_at for op in ops)[1])
    channel = operations[0].channel
    sides = _sides(operations)
    if channel.kind is ChannelKind.PAIR:
        return _pair_finding(operations)
    if len(sides) == 1:
        return _splits_finding(operations)
    silent = len(channel.members) - len(operations)
    decided = len(sides[0]) > len(sides[1]) + silent
    if not decided and silent and _may_still_vote(context, channel):
        return UNDECIDED
    return _collective_finding(sides, decided, silent)


def _first_disagreement(context: CheckContext, channel: Channel) -> list[Operation]:
    if not channel.aligned or len([t for t in channel.tracks.values() if t.started > channel.agreed]) < 2:
        return []
    settled = {track: agreement.settled(track) for track in agreement.watched_tracks(channel)}
    ahead = {track: last for track, last in settled.items() if last > channel.agreed}
    if len(ahead) < 2:
        return []
    for sequence in agreement.sequences_to_compare(context.job, channel, sorted(ahead.values())[-2]):
        operations = agreement.known_operations(
            (t for t, last in ahead.items() if last >= sequence), sequence
        )
        if agreement.disagree(channel, operations):
            # Ranks that clean up after an error or a signal call what they like.
            broken_at = _broken_at(context)
            if not agreement.disagree(channel, [op for op in operations if op.started_at < broken_at]):
                return []
            return [op for op in operations if not _is_cleaning_up(context, op)]
    return []


def _broken_at(context: CheckContext) -> float:
    times = [error.at for error in context.errors.values()]
    times += [r.departure.left_at for r in context.ranks if r.departure and r.departure.raised]
    if context.cancelled_at is not None and context.is_cancelled(context.now):
        times.append(context.cancelled_at)
    return min(times, default=math.inf)


def _is_cleaning_up(context: CheckContext, operation: Operation) -> bool:
    error = context.errors.get(operation.rank)
    return error is not None and error.at < operation.started_at


def _may_still_vote(context: CheckContext, channel: Channel) -> bool:
    since = context.now if channel.disagreed_since is None else channel.disagreed_since
    return context.now - since < _VOTING_SECONDS and context.horizon < math.inf


def _sides(operations: Sequence[Operation]) -> list[list[Operation]]:
    """The largest first."""
    by_agreement = defaultdict(list)
    signatures = [operation.signature for operation in operations if operation.signature]
    # A reduce op that is not known must not make a side of its own.
    compared = slice(None if len({s.reduce_op for s in signatures} - {""}) > 1 else -1)
    for operation in sorted(operations, key=lambda op: op.rank):
        by_agreement[operation.signature and operation.signature.agreement[compared]].append(operation)
    return sorted(by_agreement.values(), key=len, reverse=True)


def _ranks(operations: Sequence[Operation]) -> Ranks:
    return tuple(sorted({operation.rank for operation in operations}))


def _collective_finding(sides: list[list[Operation]], decided: bool, silent: int) -> Finding:
    majority, odd = sides[0], [operation for side in sides[1:] for operation in side]
    everyone, example = majority + odd, sides[1][0]
    raced = any(operation.raced for operation in everyone)
    same_op = phrases.op_name(example) == phrases.op_name(majority[0])
    others = name_ranks(_ranks(majority))
    if decided and len(majority) > 1:
        others = count(len(majority), "other rank")
    theirs = f"passed {_passed(majority[0])}" if same_op else f"called {phrases.op_name(majority[0])}"
    own = f"called {phrases.op_name(example)}" + (f" with {_passed(example)}" if same_op else "")
    more = f", and {count(len(odd) - len(sides[1]), 'more rank')} differed too" if len(sides) > 2 else ""
    notes = []
    if raced:
        notes.append("Two threads used this group at the same moment, so their order is not certain.")
    elif not decided:
        reason = f"{count(silent, 'member')} may still change it" if silent else "no side is the largest"
        notes.append(f"There is no majority to go by: {reason}.")
    certain = decided and not raced
    return _finding(
        everyone,
        summary=f"{name_ranks(_ranks(sides[1]))} {own} where {others} {theirs}{more}",
        advice=_advice(example, majority[0], name_ranks(_ranks(odd)) if certain else ""),
        culprits=_ranks(odd) if certain else (),
        suspects=() if certain else _ranks(everyone),
        sides=[Side(_ranks(side), side[0]) for side in [*sides[1:], majority]],
        notes=notes,
    )


def _passed(operation: Operation) -> str:
    return phrases.arguments(operation.signature)


def _advice(odd: Operation, usual: Operation, who: str) -> str:
    site, usual_site = phrases.call_site(odd), phrases.call_site(usual)
    if odd.channel.kind is ChannelKind.CREATION:
        where = f" Look at {site}." if site else ""
        return f"Every rank must call new_group with the same ranks in the same order, members or not.{where}"
    agreed = f"They agreed up to collective {odd.sequence - 1}. " if odd.sequence > 1 else ""
    if odd.flow != usual.flow:
        return f"{agreed}Two threads share this group. Give the background thread a group of its own."
    if site and site == usual_site:
        whose = f"on {who}" if who else "between ranks"
        return f"{agreed}All called from {site}, so look for data or a branch that differs {whose}."
    before = f" before {site}" if site else ""
    return f"{agreed}Look for a branch that only {who or 'some ranks'} took{before}."


def _pair_finding(operations: list[Operation]) -> Finding:
    send, receive = sorted(operations, key=lambda op: phrases.op_name(op) != "send")
    return _finding(
        operations,
        summary=f"rank {send.rank} sent {_passed(send)}"
        f" where rank {receive.rank} expected {_passed(receive)}",
        advice="Make the send and the receive agree, or look for a message that one side skipped before.",
        suspects=_ranks(operations),
        sides=[Side((op.rank,), op) for op in (send, receive)],
    )


def _splits_finding(operations: list[Operation]) -> Finding:
    bad = agreement.bad_splits(operations[0].channel, operations)
    involved = sorted({op for split in bad for op in (split.sender, split.receiver)}, key=lambda op: op.rank)
    # A rank that is in every bad pair, with more than one partner or with itself, is the odd one out.
    pairs = {frozenset((split.sender.rank, split.receiver.rank)) for split in bad}
    common = [rank for rank, seen in Counter(r for pair in pairs for r in pair).items() if seen == len(pairs)]
    certain = len(common) == 1 and not any(op.raced for op in operations)
    lines = [
        f"rank {split.sender.rank} sends {count(split.sent, 'element')} to rank {split.receiver.rank},"
        f" which expects {split.expected:,}"
        for split in bad[:_MAX_SPLITS_NAMED]
    ]
    more = f", and {count(len(bad) - 1, 'more pair')} disagree" if len(bad) > 1 else ""
    return _finding(
        operations,
        summary=f"in all_to_all, {lines[0]}{more}",
        advice="Derive each rank's receive splits from the others' send splits: exchange the sizes first.",
        culprits=tuple(common) if certain else (),
        suspects=() if certain else _ranks(involved),
        sides=[Side((op.rank,), op) for op in involved],
        notes=[sentence(line) for line in lines[1:]],
    )


def _finding(
    operations: Sequence[Operation],
    *,
    summary: str,
    advice: str,
    sides: Sequence[Side],
    culprits: Ranks = (),
    suspects: Ranks = (),
    notes: Sequence[str] = (),
) -> Finding:
    if all(operation.state is State.FINISHED for operation in operations):
        notes = [
            *notes,
            "It finished without an error, so its results are wrong and nothing else will say so.",
        ]
    held = {op.rank for op in operations if op.state in (State.PENDING, State.FAILED)}
    return Finding(
        kind="mismatch",
        summary=sentence(summary),
        advice=advice,
        points_at="code",
        final=True,
        culprits=culprits,
        suspects=suspects,
        waiting=tuple(sorted(held - {*culprits, *suspects})),
        focus=sides[0].operation,
        sides=tuple(sides),
        notes=tuple(notes),
    )
