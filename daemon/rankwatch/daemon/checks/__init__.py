"""Pure functions from a snapshot and a time to a finding: no I/O, no clock, no protobuf."""

from __future__ import annotations

from rankwatch.daemon.checks.checkpoint import check_checkpoint
from rankwatch.daemon.checks.context import CheckContext, is_gathering
from rankwatch.daemon.checks.exited import check_exited
from rankwatch.daemon.checks.failed import check_failed, check_own_failure
from rankwatch.daemon.checks.finding import UNDECIDED, Finding, Verdict
from rankwatch.daemon.checks.mismatch import check_mismatch
from rankwatch.daemon.checks.shared_gpu import check_shared_gpu
from rankwatch.daemon.checks.shutdown import check_shutdown
from rankwatch.daemon.checks.stalls.check import check_stalls
from rankwatch.daemon.checks.unreachable import check_unreachable
from rankwatch.daemon.model.snapshot import Job

__all__ = ["UNDECIDED", "Finding", "Verdict", "diagnose"]

# Causes before their symptoms: a mismatch kills ranks, and a death stalls them and fails their operations.
_CHECKS = (
    check_shared_gpu,
    check_mismatch,
    check_checkpoint,
    check_exited,
    check_own_failure,
    check_stalls,
    check_failed,
    check_shutdown,
)


def diagnose(job: Job, now: float) -> Verdict:
    """The one fault that explains the job's state, None if there is none, or UNDECIDED if it is too early."""
    if is_gathering(job, now):
        return UNDECIDED
    context = CheckContext(job, now)
    verdict = next((verdict for check in _CHECKS if (verdict := check(context)) is not None), None)
    return check_unreachable(context, verdict)
