"""How each rank left. Hosts' clocks are not compared, so the times only put causes before effects."""

from __future__ import annotations

import re
import signal

from rankwatch.common.failures import FailureCode
from rankwatch.diagnosis.model.snapshot import Departure, RaisedException, Rank
from rankwatch.offline.logs.records import Attempt, Error, RankLog
from rankwatch.offline.logs.tracebacks import call_sites

BEGAN_AT, CRASHED_AT, FAILED_AT, STOPPED_AT = 0.0, 10.0, 1_000.0, 2_000.0

# No watchdog or backend ends a victim with these.
_OWN_SIGNALS = (-signal.SIGKILL, -signal.SIGSEGV, -signal.SIGBUS, -signal.SIGILL, -signal.SIGFPE)
_FROM_A_SIGNAL = re.compile(r"^(KeyboardInterrupt|SignalException)|killed by signal: (Terminated|Interrupt)")


def adopt_unowned_error(attempt: Attempt) -> None:
    """Before init_process_group, and in torch 2.1, tracebacks have no rank. torchrun may name only one."""
    raisers = [log for log in attempt.ranks.values() if log.exit and log.exit.status == 1]
    if len(raisers) == 1 == len(attempt.unowned_errors) and not raisers[0].error and not raisers[0].timeouts:
        raisers[0].error = attempt.unowned_errors.pop()


def is_own_end(log: RankLog, attempt: Attempt) -> bool:
    """Nothing in the log shows that another rank, a launcher or a scheduler brought it about."""
    error, row = log.error, log.exit
    if log.timeouts or (error and (error.code.comes_from_elsewhere or _is_from_a_signal(error))):
        return False
    # A rank that answered the dump signal outlived the first timeout.
    if log.statuses:
        return False
    timed_out_at = attempt.timed_out_at
    was_first = timed_out_at is None or bool(row and row.at and row.at < timed_out_at)
    if error:
        return was_first or not error.after_timeout
    if row is None or not row.is_first or not was_first:
        return False
    return row.status != -signal.SIGTERM or not attempt.is_cancelled


def is_explained(log: RankLog) -> bool:
    """A victim also exits with 1 or aborts, and the lines that say so may be in another file."""
    if error := log.error:
        may_be_shared = error.code in (FailureCode.SYSTEM, FailureCode.INVALID_USE) and (
            error.type.startswith("Dist") or "mismatch between collectives" in error.text
        )
        return not error.after_cancellation and not (may_be_shared and "CUDA error" not in error.text)
    return bool(log.exit and log.exit.status in _OWN_SIGNALS)


def add_departure(rank: Rank, log: RankLog, attempt: Attempt) -> None:
    error, status = log.error, log.exit.status if log.exit else None
    is_own = is_own_end(log, attempt)
    has_failed = bool(error and error.code.comes_from_elsewhere and not error.after_cancellation)
    if not error and status is None:
        return
    if error and error.in_cpp and status is None:
        status = -signal.SIGABRT
    at = CRASHED_AT if is_own else FAILED_AT if has_failed and not log.timeouts else STOPPED_AT
    rank.departure = departure = Departure(at, ended_at=at, exit_status=status)
    if error and not _is_from_a_signal(error):
        site = next(iter(call_sites(error.frames)), "")
        departure.exception = RaisedException(error.type, error.text, site, error.frames)
        departure.raised, departure.code = not error.in_cpp, error.code
    is_stopped = status in (-signal.SIGTERM, -signal.SIGKILL) or attempt.is_cancelled
    if not is_own and not has_failed and (is_stopped or (error and _is_from_a_signal(error))):
        rank.stop_signal_at = at


def _is_from_a_signal(error: Error) -> bool:
    return bool(_FROM_A_SIGNAL.search(f"{error.type}: {error.text}"))
