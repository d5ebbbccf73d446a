"""How ranks left, and what to do about it."""

from __future__ import annotations

import enum
import signal
from collections.abc import Sequence

from rankwatch.diagnosis.model.departures import is_nearly_full, was_told_to_stop, went_with_its_container
from rankwatch.diagnosis.model.snapshot import Channel, Departure, Operation, RaisedException, Rank
from rankwatch.present.text import name_ranks, sentence, size
from rankwatch.present.wording import gpu_errors, phrases
from rankwatch.present.wording.words import Words

_HARDWARE_SIGNALS = (-signal.SIGBUS, -signal.SIGILL)

# A rank, how it left, and the group that it destroyed if it left only that.
Leaver = tuple[Rank, Departure, Channel | None]


class Doubt(enum.Enum):
    """Why ranks that left are only suspects."""

    WHOLE_JOB = "All of the job ended at once, so it may have been killed on purpose."
    NO_EXIT_CODES = (
        "This sidecar cannot see their exit codes, so any one of them may have ended the container."
    )
    GRACE_PERIOD = "It had been told to stop and trained on, so its grace period may have run out."
    UNSEEN_PEERS = "It died inside an operation with ranks that we cannot see, which may be why."
    CONTAINED = sentence(gpu_errors.CONTAINED)


def ranks_left(
    leavers: Sequence[Leaver], needed_in: Operation | None, needed_by: Sequence[int], doubt: Doubt | None
) -> Words:
    """The leavers come in the order in which they left."""
    first, departure, _ = leavers[0]
    hows = {rank.number: _how(rank, channel) for rank, _, channel in leavers}
    how = hows[first.number]
    alike = [number for number in hows if hows[number] == how]
    if len(alike) > 1:
        how = how.replace("was ", "were ", 1).replace(" its ", " their ", 1)
    summary = f"{name_ranks(alike)} {how}"
    if rest := hows.keys() - set(alike):
        summary += f"; {name_ranks(rest)} left too"
    elif needed_in and not departure.exception:
        summary += f" while {name_ranks(needed_by)} needed {'it' if len(hows) == 1 else 'them'}"
        summary += f" in {phrases.waited_in(needed_in)}"
    if departure.with_relay and not departure.exception:
        summary += f"; {_memory_use(departure)}"
    points_at, advice = _next_step(first, departure, needed_in)
    return Words(
        summary=sentence(summary), advice=advice, points_at=points_at, notes=(doubt.value,) if doubt else ()
    )


def went_on(going_on: Sequence[int], finished: Sequence[int], operation: Operation, decided: bool) -> Words:
    site, who = phrases.call_site(operation), name_ranks(going_on)
    call = f"the call at {site}" if site else "that call"
    tie = f"Either {who} made {call} once too often, or {name_ranks(finished)} stopped before it."
    return Words(
        summary=sentence(
            f"{who} went on to {phrases.waited_in(operation)} after {name_ranks(finished)} had finished"
        ),
        advice=f"Only {who} made {call}. Make it on every rank or on none." if decided else tie,
        points_at="code",
        notes=() if decided else ("There is no majority to go by.",),
    )


def how_it_left(rank: Rank) -> str:
    """Such as `was killed by SIGKILL`. Empty for a rank that is still there."""
    departure = rank.departure
    if departure is None:
        return ""
    status, exception = departure.exit_status, departure.exception
    if was_told_to_stop(rank):
        return "was told to stop by a signal"
    if exception:
        verb = "raised" if departure.raised else "destroyed its groups while handling"
        verb = "was aborted by" if departure.vanished else verb
        return f"{verb} {exception.type}" + (f": {phrases.quote(exception.text)}" if exception.text else "")
    if departure.destroyed:
        return "destroyed its groups"
    if not departure.vanished:
        return f"exited with code {status}" if status and status > 0 else "exited"
    return _how_it_died(departure)


def _how(rank: Rank, destroyed: Channel | None) -> str:
    return f"destroyed {phrases.group_label(destroyed)}" if destroyed else how_it_left(rank)


def _how_it_died(departure: Departure) -> str:
    status = departure.exit_status
    if departure.oom_kills and status in (None, -signal.SIGKILL):
        return "was killed as its cgroup ran out of memory"
    if went_with_its_container(departure):
        return "died with its container" if status is None else "was killed with its container"
    if status is None:
        return "died without a word"
    return f"was killed by {_signal_name(-status)}" if status < 0 else f"exited abruptly with code {status}"


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def _memory_use(departure: Departure) -> str:
    if departure.cgroup_limit_bytes:
        used, limit = size(departure.cgroup_bytes), size(departure.cgroup_limit_bytes)
        return f"the container last used {used} of its memory limit of {limit}"
    if departure.resident_bytes:
        return f"the process last used {size(departure.resident_bytes)} of memory, with no limit"
    return "its use of memory is not known"


def _next_step(rank: Rank, departure: Departure, needed_in: Operation | None) -> tuple[str, str]:
    who = f"rank {rank.number}"
    if was_told_to_stop(rank):
        return "neither", f"Find out who signalled {who} alone: a person, a scheduler or a memory watchdog."
    if departure.exception:
        return _after_an_exception(departure, departure.exception, who)
    if departure.vanished:
        return _after_a_death(departure, who)
    site = phrases.call_site(needed_in)
    call = f"the call at {site}" if site else "one more call"
    return "code", (
        f"Either {who} stopped early or the others made {call} once too often."
        " Give all ranks the same number of batches, or use DDP's join()."
    )


def _after_an_exception(departure: Departure, exception: RaisedException, who: str) -> tuple[str, str]:
    if step := gpu_errors.next_step(departure.code, exception.text, who):
        return step
    if departure.vanished:
        return "neither", f"A thread in C++ threw this. The rest is at the end of the log of {who}."
    where = f" at {exception.call_site}" if exception.call_site else ""
    return "code", f"Fix the {exception.type}{where}." + (
        "" if exception.frames else f" Its traceback is in the log of {who}."
    )


def _after_a_death(departure: Departure, who: str) -> tuple[str, str]:
    if departure.oom_kills:
        return (
            "code",
            "Use less host memory, with fewer DataLoader workers for one, or raise the job's limit.",
        )
    if went_with_its_container(departure) and is_nearly_full(departure):
        return "code", (
            "The container most likely ran out of memory. Use less, with fewer DataLoader workers for one, or"
            " raise its limit."
        )
    if went_with_its_container(departure):
        return "neither", (
            f"The host is up. Find out why the container of {who} ended: its exit code and log, `kubectl"
            " describe pod`, and dmesg for a crash or an out-of-memory kill."
        )
    if departure.exit_status in _HARDWARE_SIGNALS:
        return "neither", f"Look in dmesg on the host of {who}, and check that /dev/shm is not full."
    return "neither", f"Look at the end of the log of {who}, and in dmesg on its host for a crash or a kill."
