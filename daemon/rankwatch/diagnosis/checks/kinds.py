"""The kinds of incident: the checks that find each, and all that differs in how they are treated."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from rankwatch.diagnosis.checks.checkpoint import check_checkpoint
from rankwatch.diagnosis.checks.context import CheckContext
from rankwatch.diagnosis.checks.exited import check_exited
from rankwatch.diagnosis.checks.failed import check_failed, check_own_failure
from rankwatch.diagnosis.checks.finding import Verdict
from rankwatch.diagnosis.checks.gpu_work import check_gpu_work
from rankwatch.diagnosis.checks.mismatch import check_mismatch
from rankwatch.diagnosis.checks.rivals import check_rivals
from rankwatch.diagnosis.checks.shared_gpu import check_shared_gpu
from rankwatch.diagnosis.checks.stalls.check import check_stalls
from rankwatch.diagnosis.close_reasons import CloseReason

Check = Callable[[CheckContext], Verdict]


@dataclass(frozen=True)
class Policy:
    # By when they run. The first verdict stands, so causes go before their symptoms: a mismatch kills
    # ranks, and a death stalls them and fails their operations.
    checks: Mapping[int, Check] = field(default_factory=dict)
    # The job may run on with wrong results. So it replaces the kinds that it explains and stays open until
    # the job ends, and where the ranks are by now says little.
    corrupts_results: bool = False
    # Without culprits of its own, it replaces no finding that has some.
    is_symptom: bool = False
    # Without culprits, and with some ranks silent, it gives way to `unreachable`.
    needs_every_rank: bool = False
    # Some members finish and others do not, as also when a link is cut.
    is_partly_finished: bool = False
    # The culprit's stack says why, and goes into the summary.
    is_explained_by_stack: bool = False
    # Only where all ranks are can say anything, and those that are elsewhere than most are its suspects.
    takes_all_stacks: bool = False
    # The ranks' leaving is the fault, and not what followed it.
    is_departure: bool = False
    # It can be open beside a fault, and its figures change every second.
    is_about_pace: bool = False
    # Samples of the culprit's stack and a peer's show where it spends its extra time.
    samples_stacks: bool = False
    # Ranks are not heard. When they go on, those who wait for them are freed a moment before they are heard.
    is_silence: bool = False

    @property
    def when_gone(self) -> CloseReason:
        return CloseReason.SILENCE_ENDED if self.is_silence else CloseReason.JOB_MOVED_ON


KINDS = {
    "mismatch": Policy({5: check_rivals, 10: check_shared_gpu, 20: check_mismatch}, corrupts_results=True),
    "exited": Policy({40: check_exited}, is_departure=True),
    "failed": Policy(
        {30: check_checkpoint, 50: check_own_failure, 70: check_failed},
        is_symptom=True,
        needs_every_rank=True,
    ),
    "absent": Policy({60: check_stalls}, needs_every_rank=True, is_explained_by_stack=True),
    "deadlock": Policy(),  # `check_stalls` finds this and the next too
    "stuck": Policy({80: check_gpu_work}, needs_every_rank=True, is_partly_finished=True),
    "idle": Policy(is_symptom=True, takes_all_stacks=True),  # `diagnose` runs it when all else has failed
    "straggler": Policy(is_about_pace=True, samples_stacks=True),  # `evaluate` runs this and the next
    "slowdown": Policy(is_about_pace=True),
    "unreachable": Policy(is_symptom=True, is_silence=True),  # `diagnose` runs it last
}


def policy_of(kind: str) -> Policy:
    """A stored incident may be of a later release's kind."""
    return KINDS.get(kind) or Policy()


def checks_in_order() -> list[Check]:
    places = [each for policy in KINDS.values() for each in policy.checks.items()]
    return [check for _, check in sorted(places, key=lambda place: place[0])]
