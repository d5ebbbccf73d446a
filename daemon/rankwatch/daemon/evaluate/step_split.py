"""Accounts for what the time of an attempt's steps goes to."""

from __future__ import annotations

from rankwatch.diagnosis.model.snapshot import Job
from rankwatch.diagnosis.timing.attribution import WaitAttribution
from rankwatch.proto.v1.attempt_pb2 import Attempt
from rankwatch.proto.v1.peer_pb2 import Progress


class StepSplitAccount:
    def take(self, told: Progress, host: object, offset: float) -> None:
        """`offset` turns the host's clock into ours."""

    def fill(self, attempt: Attempt, job: Job, attribution: WaitAttribution) -> None:
        """The rest of the attempt is filled in already."""
