"""Pure functions from a snapshot and a time to a finding: no I/O, no clock, no protobuf."""

from __future__ import annotations

from rankwatch.daemon.checks.context import CheckContext
from rankwatch.daemon.checks.finding import UNDECIDED, Finding, Verdict
from rankwatch.daemon.checks.kinds import checks_in_order, policy_of
from rankwatch.daemon.checks.unreachable import check_unreachable
from rankwatch.daemon.model.reconcile import is_gathering
from rankwatch.daemon.model.snapshot import Job

__all__ = ["UNDECIDED", "Finding", "Verdict", "diagnose"]


def diagnose(job: Job, now: float) -> Verdict:
    """The one fault that explains the job's state, None if there is none, or UNDECIDED if it is too early."""
    if is_gathering(job, now):
        return UNDECIDED
    context = CheckContext(job, now)
    verdict = next((verdict for check in checks_in_order() if (verdict := check(context)) is not None), None)
    if isinstance(verdict, Finding) and (verdict.culprits or not policy_of(verdict.kind).needs_every_rank):
        return verdict
    return check_unreachable(context, verdict)
