"""Records how a rank leaves: stop signals, its exception, and the end of its process."""

from __future__ import annotations

from rankwatch.common.failures import FailureCode, is_gpu_error
from rankwatch.daemon.sources.decoding import failure_code, raised_exception
from rankwatch.diagnosis.model.calls import MAIN
from rankwatch.diagnosis.model.snapshot import Departure, RaisedException, Rank
from rankwatch.proto.v1 import ingest_pb2 as ingest

# A rank that does this much after a signal, for this long, has done more than finish its step.
_STEPS_TO_SURVIVE, _OPERATIONS_TO_SURVIVE, _SECONDS_TO_SURVIVE = 3, 10, 2.0


class StopSignals:
    """A signal stands until the rank leaves, or has trained on."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._latest_ns = self._steps = self._operations = 0

    def take(self, time_ns: int, at: float) -> None:
        """For every batch, each of which repeats the latest."""
        rank = self._rank
        if time_ns and time_ns != self._latest_ns:
            self._latest_ns, self._steps, self._operations = time_ns, rank.steps, self._finished()
            # A launcher signals again those that are slow to go, which is not why they left.
            if rank.stop_signal_at is None or rank.departure is None or at <= rank.departure.left_at:
                rank.stop_signal_at = at
        if (
            rank.stop_signal_at is not None
            and rank.departure is None
            and self._trained_on(rank.stop_signal_at)
        ):
            rank.survived_signal_at, rank.stop_signal_at = rank.stop_signal_at, None

    def _trained_on(self, since: float) -> bool:
        rank = self._rank
        if rank.active_at[MAIN] - since < _SECONDS_TO_SURVIVE or rank.checkpoints:
            return False
        if rank.steps:
            return rank.steps - self._steps >= _STEPS_TO_SURVIVE
        return self._finished() - self._operations >= _OPERATIONS_TO_SURVIVE

    def _finished(self) -> int:
        return sum(track.finished - track.base for track in self._rank.tracks)


def apply_leaving(rank: Rank, leaving: ingest.Leaving, at: float) -> None:
    if leaving.kind == ingest.LEAVING_KIND_UNWATCHED:
        rank.watched = False
        return
    departure = rank.departure = rank.departure or Departure(at)
    # What a rank raises after it has finished with the others is no concern of theirs.
    was_done = departure.destroyed and departure.exception is None
    if leaving.kind == ingest.LEAVING_KIND_DESTROYED:
        departure.destroyed = True
    elif leaving.kind == ingest.LEAVING_KIND_EXITED:
        departure.exited_at = at
    if was_done or not leaving.HasField("exception"):
        return
    departure.raised = departure.raised or leaving.kind != ingest.LEAVING_KIND_DESTROYED
    if departure.exception is None:
        departure.exception = raised_exception(leaving.exception)
        departure.code = failure_code(leaving.code)
    if leaving.exception.type == "KeyboardInterrupt":
        rank.stop_signal_at = min(rank.stop_signal_at or departure.left_at, departure.left_at)


def apply_end(
    rank: Rank, end: ingest.ProcessEnd, at: float, container: int, usage: ingest.ProcessUsage
) -> None:
    rank.stopped = False
    if end.still_running:
        rank.watched = rank.watched and rank.departure is not None
        return
    departure = rank.departure = rank.departure or Departure(at)
    departure.ended_at, departure.oom_kills = at, end.oom_kills
    departure.container, departure.resident_bytes = container, usage.resident_bytes
    departure.cgroup_bytes, departure.cgroup_limit_bytes = usage.cgroup_bytes, usage.cgroup_limit_bytes
    departure.exit_status = end.exit_status if end.HasField("exit_status") else None
    if end.HasField("exception") and departure.vanished:
        departure.exception, departure.code = raised_exception(end.exception), failure_code(end.code)
        _explain_failure(rank, departure.exception)


def _explain_failure(rank: Rank, cause_of_abort: RaisedException) -> None:
    """NCCL2 fails its operations as if by communication, and only then aborts for its own GPU's error."""
    failure = rank.failed and rank.failed.failure
    if failure and failure.code is FailureCode.COMMUNICATION and is_gpu_error(cause_of_abort.text):
        rank.failed = None
