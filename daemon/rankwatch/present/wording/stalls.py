"""Absent ranks, deadlocks, and operations that do not finish."""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from rankwatch.diagnosis.model.calls import CallPath
from rankwatch.diagnosis.model.snapshot import ChannelKind, Operation
from rankwatch.present.text import count, duration, name_ranks, sentence
from rankwatch.present.wording import gpu_errors, phrases
from rankwatch.present.wording.parting import place
from rankwatch.present.wording.phrases import subject, waited_in
from rankwatch.present.wording.words import Words

Ranks = Collection[int]


class Doubt(enum.Enum):
    """Why an awaited rank is only a suspect."""

    AWAITED_IS_UNSURE = "it is not certain which rank is awaited"
    OVERTAKEN_WAIT = "it may be waiting for an earlier operation"
    POSTED_WAIT = "it may be waiting for an operation that it began earlier"
    OTHER_THREAD = "another of its threads waits for other ranks"
    SILENT = "its relay has gone silent"
    BUSY = "it has been communicating meanwhile"
    TOLD_TO_STOP = "it left when the job was told to stop, while others stayed"
    PARTLY_SEEN = "some of its communication cannot be seen"
    SHARED_LINK = "a failed link may hold several ranks in an earlier collective, whose end does not show"
    EARLIER_OPERATION = "an earlier operation, whose end does not show, may hold it"
    CONTAINED = gpu_errors.CONTAINED
    IN_A_LIBRARY = "it may be waiting for another rank in a library that communicates past torch"


class LinkDoubt(enum.Enum):
    """Why a rank that has not finished what its peers finished is only a suspect."""

    SILENCE = "A host went silent at the same time, so messages may have been lost."
    CONTAINED = sentence(gpu_errors.CONTAINED)
    SEVERAL = "One failed link keeps the data from all ranks that get theirs through it."
    PERHAPS_SEVERAL = (
        "Not all other members are known to have finished, and one failed link can hold several."
    )


@dataclass(frozen=True, kw_only=True)
class Absence:
    named: Ranks
    certain: bool
    operation: Operation
    awaited_in_it: Ranks
    waiters: Ranks
    held_up: int  # the waiters, and all that wait for them
    gave_up: bool
    timed_out: bool


def absent(absence: Absence, doubts: Mapping[int, Doubt | None]) -> Words:
    site = phrases.call_site(absence.operation)
    if set(doubts.values()) == {Doubt.TOLD_TO_STOP}:
        return _left_on_a_signal(absence)
    return Words(
        summary=_absence(absence),
        advice=f"Find out what keeps {name_ranks(absence.named)} from getting"
        + (f" to the call that the others make at {site}." if site else " there.")
        + phrases.why_all_must_come(absence.operation)
        + (f" {check_the_network(absence.named)}" if doubts[min(absence.named)] is Doubt.SHARED_LINK else ""),
        advice_while_running="If that is slow by design, raise RANKWATCH_STALL_AFTER for this job.",
        notes=not_sure(doubts),
    )


def not_sure(doubts: Mapping[int, Doubt | None]) -> tuple[str, ...]:
    return tuple(
        f"Not sure of {name_ranks(number for number in doubts if doubts[number] is doubt)}: {doubt.value}."
        for doubt in sorted(filter(None, set(doubts.values())), key=lambda doubt: doubt.value)
    )


def check_the_network(ranks: Ranks) -> str:
    return f"Check the network: the NICs, cables and switch ports, or the NVLinks, into {name_ranks(ranks)}."


def _left_on_a_signal(absence: Absence) -> Words:
    site = phrases.call_site(absence.operation)
    return Words(
        summary=sentence(
            f"the job was told to stop and {name_ranks(absence.named)} left, but"
            f" {subject(absence.waiters, 'still waits', 'still wait')} in {waited_in(absence.operation)}"
        ),
        advice=f"{f'The call at {site}' if site else 'That call'} cannot finish, so no checkpoint"
        " will follow it."
        " Let all ranks agree on the step at which they act on a signal.",
    )


def outside(absence: Absence) -> Words:
    more = absence.held_up - len(absence.waiters)
    further = f", holding up {count(more, 'more rank')}" if more > 0 else ""
    site = phrases.call_site(absence.operation)
    return Words(
        summary=sentence(
            f"{subject(absence.waiters, 'waits', 'wait')} in {waited_in(absence.operation)} for"
            " someone outside"
            f" the job{further}"
        ),
        advice=f"The group{f' used at {site}' if site else ''} has members that this sidecar does not watch."
        " Look at their processes, such as an inference server's.",
        advice_while_running="If they are slow by design, raise RANKWATCH_STALL_AFTER for this job.",
    )


def unwatched(absence: Absence) -> Words:
    return Words(
        summary=_absence(absence),
        advice="Those ranks do not report to this sidecar. Ask the sidecars of their hosts.",
        notes=("Every watched member has arrived, so the cause is an unwatched rank or the network.",),
    )


def never_joined(absence: Absence) -> Words:
    note = "Ranks that are not watched here may have arrived without our knowing."
    return Words(
        summary=_absence(absence),
        advice="Check that each rank was started, with a rank of its own, and what it does before"
        " init_process_group.",
        notes=() if absence.certain else (note,),
    )


def _absence(absence: Absence) -> str:
    named, waiters, where = absence.named, absence.waiters, waited_in(absence.operation)
    waiting = subject(waiters, "waits", "wait")
    if absence.gave_up:
        how = "gave up after a timeout" if absence.timed_out else "gave up"
        waiting = f"{name_ranks(waiters)} waited until {'it' if len(waiters) == 1 else 'they'} {how}"
    more = absence.held_up - len(waiters)
    further = f", holding up {count(more, 'more rank')}" if more > 0 else ""
    if not absence.certain:
        return sentence(f"in {where}, {waiting}, perhaps for {name_ranks(named)}{further}")
    here = set(named).intersection(absence.awaited_in_it) or set(named)
    summary = f"{subject(here, 'has', 'have')} not come to the {where} in which {waiting}{further}"
    if elsewhere := set(named) - here:
        summary += f"; {subject(elsewhere, 'is', 'are')} absent elsewhere"
    return sentence(summary)


def deadlock(
    quoted: Sequence[tuple[Ranks, Ranks, Operation]], operations: Sequence[Operation], culprits: Ranks
) -> Words:
    """`quoted` has two sides' waiters, those whom they wait for, and where. `operations` is the cycle."""
    sides = [
        f"{subject(waiters, 'waits', 'wait')} for {name_ranks(awaited)} in {waited_in(operation)}"
        for waiters, awaited, operation in quoted
    ]
    more = f", in a cycle of {count(len(operations), 'operation')}" if len(operations) > 2 else ""
    return Words(
        summary=sentence(", while ".join(sides) + more),
        advice=_out_of_a_deadlock(operations, culprits) + _both_lines(quoted),
        notes=() if culprits else ("Nothing tells the sides of the cycle apart.",),
    )


def _out_of_a_deadlock(operations: Sequence[Operation], culprits: Ranks) -> str:
    if all(operation.channel.kind is ChannelKind.PAIR for operation in operations):
        return "Pair each send with a receive in the same order, or post both with batch_isend_irecv."
    why = "".join(dict.fromkeys(map(phrases.why_all_must_come, operations)))
    who = name_ranks(culprits) if culprits else "one side"
    return (
        f"All ranks must use their groups in the same order.{why} Look for what {who} skipped or reordered."
    )


def _both_lines(quoted: Sequence[tuple[Ranks, Ranks, Operation]]) -> str:
    paths = [operation.signature.path if operation.signature else CallPath() for *_, operation in quoted]
    if not any(path.own for path in paths):
        return ""
    sides = (
        f"{subject(waiters, 'waits', 'wait')} at {place(path, paths)}"
        for (waiters, *_), path in zip(quoted, paths, strict=True)
    )
    return f" {sentence(', and '.join(sides))}"


def nobody_finishes(operation: Operation, all_gpus_inside: bool) -> Words:
    what = waited_in(operation)
    if operation.batch and operation.channel.kind is ChannelKind.PAIR:  # which ends as one
        what = f"batch of sends and receives on {phrases.group_label(operation.channel)}"
    advice = "Check the network between these ranks."
    if operation.channel.is_setup:
        advice = phrases.FAILED_MEETING
    elif operation.channel.is_nccl and not all_gpus_inside:
        advice = "It is not known whether every GPU has reached it, so one may still be in an earlier kernel."
    who = "GPUs are inside" if all_gpus_inside else "members have started"
    return Words(
        summary=f"All {who} the {what}, yet it does not finish.",
        advice=advice,
        advice_while_running=""
        if operation.channel.is_setup
        else "If it is only slow, this closes by itself.",
    )


def left_behind(
    named: Ranks, waiters: Ranks, operation: Operation, finishers: Ranks, doubt: LinkDoubt | None
) -> Words:
    others = set(named).difference(waiters)
    elsewhere = f"; {subject(others, 'is', 'are')} stuck elsewhere" if others else ""
    advice = (
        f"Look for a kernel that does not end on {name_ranks(named)}, in dmesg for Xid errors, and at the"
        f" link into {'it' if len(named) == 1 else 'each'}."
    )
    if doubt is LinkDoubt.SILENCE:
        advice = "Check the network between the hosts. If it is back, this may close by itself."
    elif doubt in (LinkDoubt.SEVERAL, LinkDoubt.PERHAPS_SEVERAL):
        advice = f"{check_the_network(named)} If it is sound, look in dmesg for Xid errors."
    return Words(
        summary=sentence(
            f"{subject(waiters, 'has', 'have')} not finished the {waited_in(operation)}"
            f" that {name_ranks(finishers)} finished{elsewhere}"
        ),
        advice=advice,
        notes=(doubt.value,) if doubt else (),
    )


def ended_past_the_timeout(ranks: Ranks, operation: Operation, timeout: float) -> str:
    number = f", SeqNum={operation.backend_sequence}" if operation.backend_sequence else ""
    what = f"{waited_in(operation)} ({phrases.position(operation)}{number})"
    return sentence(f"{name_ranks(ranks)} ended while the {what} was past its timeout of {duration(timeout)}")


def joined(first: str, second: str) -> str:
    """Two summaries as one sentence."""
    return f"{first.removesuffix('.')}; {second[0].lower()}{second[1:]}"
