"""Makes one scrape, and chooses and labels the jobs in it."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import psutil
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from rankwatch.daemon.serve import status
from rankwatch.daemon.serve.metrics.families import Samples
from rankwatch.daemon.serve.metrics.incidents import sample_incidents
from rankwatch.daemon.serve.metrics.pace import sample_pace
from rankwatch.daemon.serve.metrics.ranks import sample_led_job, sample_ranks
from rankwatch.daemon.sidecar import Sidecar
from rankwatch.daemon.sources.runs import HostRun
from rankwatch.daemon.sources.validation import Refusal
from rankwatch.present.names import full_name
from rankwatch.proto.release import RELEASE

MAX_ENDED_RANKS = 128


class SidecarCollector(Collector):
    def __init__(self, sidecar: Sidecar, clock: Callable[[], float]) -> None:
        self._sidecar = sidecar
        self._clock = clock

    def collect(self) -> Iterator[Metric]:
        samples, now = Samples(), self._clock()
        runs, labels_by_run = _exported(self._sidecar), _job_labels(self._sidecar)
        for run in runs:
            _sample_job(samples, run)
        for run in _with_rank_series(runs):
            sample_ranks(samples, run, now)
            for number, (waited, caused) in sorted(
                status.waits_by_rank(run, self._sidecar.reporter_of(run)).items()
            ):
                samples.put("waited_seconds_total", waited, run.label, str(number))
                samples.put("caused_wait_seconds_total", caused, run.label, str(number))
        for lead in self._sidecar.leadership.running():
            sample_led_job(samples, lead.led, labels_by_run[lead.led.id])
        sample_pace(samples, self._sidecar, runs, labels_by_run)
        sample_incidents(samples, self._sidecar, labels_by_run)
        _sample_sidecar(samples, self._sidecar)
        yield from samples.families()


def _exported(sidecar: Sidecar) -> list[HostRun]:
    """The series of a job that has ended give way to another owner's job of that name."""
    return list({run.label: run for run in sidecar.runs.current()}.values())


def _job_labels(sidecar: Sidecar) -> dict[str, str]:
    """By run. A job that is only led here is labelled by the same rule as those with ranks here."""
    labels = {key: run.label for run in sidecar.runs for key in (run.id, run.incident_key)}
    owners = {run.label: run.owner for run in sidecar.runs if run.ended_at is None}
    for led in (lead.led for lead in sidecar.leadership.running() if lead.led.id not in labels):
        is_first = owners.setdefault(led.name, led.owner) == led.owner
        labels[led.id] = led.name if is_first else full_name(led.name, led.owner)
    return labels


def _with_rank_series(runs: list[HostRun]) -> Iterator[HostRun]:
    """A scrape holds up the checks, so a burst of short jobs must not make it long."""
    yield from (run for run in runs if run.ended_at is None)
    ended, room = [run for run in runs if run.ended_at is not None], MAX_ENDED_RANKS
    for run in sorted(ended, key=lambda run: run.ended_at or 0, reverse=True):
        if room <= 0:
            return
        room -= len(run.feeds)
        yield run


def _sample_job(samples: Samples, run: HostRun) -> None:
    samples.put("job_running", run.ended_at is None, run.label)
    samples.put("job_world_size", run.job.world_size, run.label)
    samples.put("job_watched_ranks", len(run.job.watched_ranks()), run.label)


def _sample_sidecar(samples: Samples, sidecar: Sidecar) -> None:
    health, process = sidecar.health, psutil.Process()
    samples.put("sidecar_info", 1, RELEASE, sidecar.runs.host)
    samples.put("sidecar_connected_ranks", sidecar.runs.connected_ranks())
    samples.put("sidecar_peer_bytes_total", health.peer_bytes)
    samples.put("sidecar_events_total", health.events)
    for reason in (kind.REASON for kind in Refusal.__subclasses__()):
        samples.put("sidecar_refusals_total", health.refusals[reason], reason)
    samples.put("sidecar_check_seconds_total", health.check_seconds)
    samples.put("sidecar_check_errors_total", health.check_errors)
    samples.put("sidecar_store_healthy", not sidecar.registry.sinks.problem)
    samples.put("sidecar_cpu_seconds_total", sum(process.cpu_times()[:2]))
    samples.put("sidecar_resident_memory_bytes", process.memory_info().rss)
