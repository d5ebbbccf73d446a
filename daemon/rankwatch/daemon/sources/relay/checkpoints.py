"""Follows a rank's checkpoints from one phase to the next."""

from __future__ import annotations

from rankwatch.daemon.sources.decoding import failure_code, raised_exception, short
from rankwatch.daemon.sources.totals import RankTotals
from rankwatch.daemon.sources.validation import MAX_CHECKPOINTS_AT_ONCE, require
from rankwatch.diagnosis.model.snapshot import Checkpoint, CheckpointFailure, Rank
from rankwatch.proto.v1.ingest_pb2 import CheckpointStep

OPERATIONS = ("save", "load")
PHASES = ("staging", "local_plan", "global_plan", "write", "read", "finish", "subprocess")


def apply_checkpoint_step(rank: Rank, totals: RankTotals, step: CheckpointStep, at: float) -> None:
    require(step.operation in OPERATIONS, "a checkpoint is neither a save nor a load")
    require({step.phase, step.failed_in} <= {"", *PHASES}, "a checkpoint has an unknown phase")
    thread, operation = short(step.thread), step.operation
    if before := rank.checkpoints.pop(thread, None):
        totals.checkpoint_seconds[before.operation, before.phase] += max(at - before.since, 0.0)
    checkpoint = Checkpoint(
        operation, step.phase, at, short(step.planner), step.planned_items, step.planned_bytes
    )
    totals.last_checkpoint = checkpoint
    if step.phase:
        if len(rank.checkpoints) >= MAX_CHECKPOINTS_AT_ONCE:
            del rank.checkpoints[next(iter(rank.checkpoints))]
        rank.checkpoints[thread] = checkpoint
        return
    totals.checkpoint_bytes[operation] += step.moved_bytes
    if step.succeeded and operation == "save":
        totals.last_save_at = at
    code = failure_code(step.code)
    is_own = step.HasField("exception") and not (code and code.comes_from_elsewhere)
    totals.checkpoint_failures[operation] += is_own
    if is_own:
        rank.checkpoint_failure = CheckpointFailure(
            at, operation, step.failed_in, raised_exception(step.exception)
        )
