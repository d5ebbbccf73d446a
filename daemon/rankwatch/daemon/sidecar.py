"""The sidecar without its servers: runs, their checks and their incidents. Callers bring the time."""

from __future__ import annotations

import logging
from collections import Counter, deque
from dataclasses import dataclass, field

from rankwatch.daemon.checks import UNDECIDED, diagnose
from rankwatch.daemon.checks.straggler import check_straggler
from rankwatch.daemon.clock import Now
from rankwatch.daemon.incidents.book import Book
from rankwatch.daemon.incidents.tracker import Tracker, close
from rankwatch.daemon.ingest.feed import Feed
from rankwatch.daemon.ingest.validation import PastLimit, Refusal, require_ranks, within
from rankwatch.daemon.runs import LOST_AFTER_SECONDS, Run, Runs
from rankwatch.daemon.settings import Settings
from rankwatch.daemon.upkeep import keep_up
from rankwatch.proto import limits
from rankwatch.proto.documents import make_printable
from rankwatch.proto.v1.ingest_pb2 import Batch, Hello
from rankwatch.proto.v1.process_pb2 import Inspection

MAX_REFUSALS_KEPT = 8

_HOUSEKEEPING_SECONDS = 1.0

log = logging.getLogger(__name__)


@dataclass
class Health:
    events: int = 0
    check_seconds: float = 0.0
    check_errors: int = 0
    refusals: Counter[str] = field(default_factory=Counter)
    latest_refusals: deque[str] = field(default_factory=lambda: deque(maxlen=MAX_REFUSALS_KEPT))


class Sidecar:
    def __init__(self, settings: Settings, book: Book, now: Now) -> None:
        self.settings = settings
        self.book = book
        self.runs = Runs(settings)
        self.health = Health()
        self.http_address = ""
        self.used_at = now.monotonic
        self._started_at = self._tidied_at = now.monotonic
        self._trackers: dict[Run, tuple[Tracker, Tracker]] = {}
        self._runs_with_errors: set[Run] = set()

    def join(self, hello: Hello, now: float) -> tuple[Run, Feed]:
        run, feed = self.runs.join(hello, now)
        if run not in self._trackers:
            self._trackers[run] = Tracker(run, self.book), Tracker(run, self.book, stragglers=True)
            log.info("watching %s, a job of %d ranks", run.name, run.job.world_size)
        return run, feed

    def take_batch(self, feed: Feed, batch: Batch, now: float) -> None:
        self.used_at = now
        feed.take(batch, now)
        self.health.events += len(batch.events.kinds)

    def take_inspection(self, run: Run, inspection: Inspection) -> None:
        require_ranks([inspection.rank], run.job.world_size, "an inspection")
        within(len(inspection.threads), limits.MAX_THREADS_PER_INSPECTION, "threads in an inspection")
        for thread in inspection.threads:
            within(len(thread.frames), limits.MAX_FRAMES_PER_THREAD, "frames in a stack")
        make_printable(inspection, 2 * limits.MAX_NAME_CHARS)
        if not 0 <= inspection.cpu_percent < float("inf"):
            inspection.cpu_percent = 0
        for tracker in self._trackers.get(run, ()):
            tracker.inspected(inspection)

    def refused(self, feed: Feed | None, refusal: Refusal) -> None:
        if feed:  # what is known of it may now be half of a batch
            feed.rank.watched = False
        self.health.refusals["limit" if isinstance(refusal, PastLimit) else "malformed"] += 1
        if str(refusal) not in self.health.latest_refusals:
            self.health.latest_refusals.append(str(refusal))
            log.warning("refused a relay: %s", refusal)

    def check(self, now: Now) -> None:
        for run in self.runs:
            if run.ended_at is None:
                self._check_run(run, now)
        if now.monotonic - self._tidied_at >= _HOUSEKEEPING_SECONDS:
            self._tidied_at = now.monotonic
            self._tidy(now)

    def _check_run(self, run: Run, now: Now) -> None:
        faults, stragglers = self._trackers[run]
        if run.is_over(now.monotonic):
            run.ended_at = now.monotonic
        try:
            keep_up(run.job, now.monotonic)
            faults.update(diagnose(run.job, now.monotonic), now)
            if run.ledger.settle(now.monotonic):
                run.job.lateness = run.ledger.lateness(now.monotonic)
            # The last seconds of a job that is ending say nothing of its pace.
            ending = any(rank.departure for rank in run.job.ranks.values())
            stragglers.update(UNDECIDED if ending else check_straggler(run.job, stragglers.culprits), now)
            if run.ended_at is not None:
                faults.end(now)
                stragglers.end(now)
        except Exception:  # one job's oddity must not blind the sidecar to the others
            self.health.check_errors += 1
            if run not in self._runs_with_errors:
                self._runs_with_errors.add(run)
                log.exception("the checks failed on %s; please report this", run.name)

    def _tidy(self, now: Now) -> None:
        for run in self.runs.forget_ended(now.monotonic):
            self._trackers.pop(run, None)
            self._runs_with_errors.discard(run)
        if now.monotonic - self._started_at > LOST_AFTER_SECONDS:
            running = {run.id for run in self.runs if run.ended_at is None}
            for incident in self.book.open_incidents():
                if incident.run not in running:
                    close(self.book, incident, "the job stopped reporting", now)
        self.book.expire(now.wall)
