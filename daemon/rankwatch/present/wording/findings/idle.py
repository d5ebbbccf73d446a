"""A job in which nothing happens."""

from __future__ import annotations

from rankwatch.diagnosis.checks.idle import Idle
from rankwatch.diagnosis.model.snapshot import Job
from rankwatch.present.wording.coverage import unseen_communication
from rankwatch.present.wording.words import Words, words_for

_USUAL_CAUSES = "a stale lock file, a hung file system, or a key that nobody sets in the store"


@words_for.register
def _idle(finding: Idle, job: Job) -> Words:
    return Words(
        f"no rank makes progress, and none {'is seen to wait' if finding.may_wait else 'waits'} in an"
        " operation",
        unseen_communication(job, finding.sides[0].ranks)
        or f"Find out what they wait for, such as {_USUAL_CAUSES}.",
        may_be_by_design=True,
    )
