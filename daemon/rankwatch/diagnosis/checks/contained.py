"""Errors that a GPU has contained. Over NVLink, a neighbour's fault or mere exit causes them too."""

from __future__ import annotations

import math
import signal
from collections.abc import Iterable

from rankwatch.common.failures import FailureCode, is_contained_error, proves_faulty_hardware
from rankwatch.diagnosis.checks.doubt import Doubt
from rankwatch.diagnosis.model.hardware import CONTAINED_XID
from rankwatch.diagnosis.model.snapshot import Job, Rank

# What was already queued can finish this long after an event.
IN_FLIGHT_SECONDS = 1.0


def may_be_a_neighbours_victim(rank: Rank, until: float = math.inf) -> bool:
    """It has had a contained error, and nothing shows a fault of its own."""
    since = max(rank.overtaken_before) - IN_FLIGHT_SECONDS
    events = [each for each in rank.hardware if since <= each.last_at and each.began_at <= until]
    if any(each.points_at != "neither" and not each.is_of_a_link for each in events):
        return False
    if any(is_contained_error(text) for _, text in _errors(rank)):
        return True
    return any(each.xid == CONTAINED_XID for each in events) and not _has_another_cause(rank)


def neighbour_doubts(job: Job, numbers: Iterable[int]) -> dict[int, Doubt | None]:
    return {n: Doubt.CONTAINED if may_be_a_neighbours_victim(job.ranks[n]) else None for n in numbers}


def _errors(rank: Rank) -> list[tuple[FailureCode | None, str]]:
    errors: list[tuple[FailureCode | None, str]] = []
    if rank.failed and (failure := rank.failed.failure) and not rank.recovered:
        errors.append((failure.code, failure.text))
    if rank.departure and (exception := rank.departure.exception):
        errors.append((rank.departure.code, exception.text))
    if failed_checkpoint := rank.checkpoint_failure:
        errors.append((None, failed_checkpoint.exception.text))
    return errors


def _has_another_cause(rank: Rank) -> bool:
    """A CUDA error raises or aborts, and some libraries give it in words of their own."""
    if errors := _errors(rank):
        return any(code is not FailureCode.DEVICE or proves_faulty_hardware(text) for code, text in errors)
    departure = rank.departure
    return bool(departure and not (departure.vanished and departure.exit_status in (None, -signal.SIGABRT)))
