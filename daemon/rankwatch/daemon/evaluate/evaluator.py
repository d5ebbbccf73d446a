"""What evaluating one host's ranks and a whole job have in common."""

from __future__ import annotations

from collections.abc import Callable

from rankwatch.daemon.checks import Verdict
from rankwatch.daemon.checks.straggler import check_straggler
from rankwatch.daemon.clock import Now
from rankwatch.daemon.incidents.registry import IncidentRegistry
from rankwatch.daemon.incidents.tracker import IncidentTracker, Subject
from rankwatch.daemon.timing.attribution import WaitAttribution
from rankwatch.proto.v1.process_pb2 import Inspection
from rankwatch.proto.v1.query_pb2 import Incident


class Evaluator:
    """A job can have a fault and a straggler at once."""

    def __init__(
        self,
        subject: Subject,
        attribution: WaitAttribution,
        registry: IncidentRegistry,
        on_saved: Callable[[Incident], None] = lambda _: None,
    ) -> None:
        self.job = subject.job
        self.faults = IncidentTracker(subject, registry, on_saved=on_saved)
        self.stragglers = IncidentTracker(subject, registry, about_pace=True, on_saved=on_saved)
        self._attribution = attribution

    def inspected(self, inspection: Inspection) -> None:
        self.faults.inspected(inspection)
        self.stragglers.inspected(inspection)

    def attribute_waits(self, now: float, slice_seconds: float = 1.0) -> None:
        if self._attribution.settle(now, slice_seconds):
            self.job.lateness = self._attribution.lateness(now)

    def straggler(self) -> Verdict:
        return check_straggler(self.job, self.stragglers.culprits)

    def end(self, now: Now) -> None:
        self.faults.end(now)
        self.stragglers.end(now)
