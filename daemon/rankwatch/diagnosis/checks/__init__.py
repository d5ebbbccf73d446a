"""Pure functions from a snapshot and a time to findings: no I/O, no clock, no protobuf."""

from __future__ import annotations

from rankwatch.diagnosis.checks.aftermath import without
from rankwatch.diagnosis.checks.context import CheckContext
from rankwatch.diagnosis.checks.finding import UNDECIDED, Diagnosis, Finding, Verdict
from rankwatch.diagnosis.checks.hardware import join_hardware
from rankwatch.diagnosis.checks.idle import check_idle
from rankwatch.diagnosis.checks.kinds import checks_in_order, policy_of
from rankwatch.diagnosis.checks.parting import with_parting
from rankwatch.diagnosis.checks.patience import is_learnt
from rankwatch.diagnosis.checks.unreachable import check_unreachable
from rankwatch.diagnosis.model.reconcile import is_gathering
from rankwatch.diagnosis.model.snapshot import Job
from rankwatch.diagnosis.model.suspensions import is_resuming, is_suspended

__all__ = ["UNDECIDED", "Diagnosis", "Finding", "Verdict", "diagnose", "diagnose_all"]

# At once, in one job.
MAX_FAULTS = 8


def diagnose(job: Job, now: float) -> Verdict:
    """The fault that explains most, None if there is none, or UNDECIDED if it is too early."""
    return UNDECIDED if _is_too_early(job, now) else _first(CheckContext(job, now))


def diagnose_all(job: Job, now: float) -> Diagnosis:
    """After each fault, the checks run again on the ranks that it does not account for."""
    if _is_too_early(job, now):
        return Diagnosis(job, undecided=True)
    context, findings = CheckContext(job, now), list[Finding]()
    while context.ranks and len(findings) < MAX_FAULTS:
        verdict = _first(context)
        if not isinstance(verdict, Finding) or context.explained.intersection(verdict.named):
            return Diagnosis(job, tuple(findings), verdict is UNDECIDED)
        findings.append(verdict)
        context = without(context, verdict)
    return Diagnosis(job, tuple(findings))


def _is_too_early(job: Job, now: float) -> bool:
    return is_gathering(job, now) or is_suspended(job, now) or is_resuming(job, now)


def _first(context: CheckContext) -> Verdict:
    verdict = next((verdict for check in checks_in_order() if (verdict := check(context)) is not None), None)
    if isinstance(verdict, Finding) and _is_usual(context, verdict):
        return UNDECIDED
    if not isinstance(verdict, Finding):
        # However undecided the rest, a job that has stopped must not go without an incident.
        idle = check_idle(context)
        verdict = idle if idle and not _is_usual(context, idle) else verdict
    if not isinstance(verdict, Finding) or (
        not verdict.culprits and policy_of(verdict.kind).needs_every_rank
    ):
        verdict = check_unreachable(context, verdict)
    return with_parting(verdict) if isinstance(verdict, Finding) else verdict


def _is_usual(context: CheckContext, finding: Finding) -> bool:
    return (
        not finding.final
        and is_learnt(context.job, finding.places, finding.waited_seconds, finding.focus)
        and not join_hardware(finding, context.job).causes
    )
