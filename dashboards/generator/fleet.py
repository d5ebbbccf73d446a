"""The fleet dashboard: which jobs are in trouble, what that costs, and which hosts keep causing it."""

from __future__ import annotations

from grafana_foundation_sdk.models.dashboard import Dashboard

from generator import panels
from generator.panels import TO_JOB, TO_SIDECAR, Panel, lines, number, ranking
from generator.promql import STANDSTILLS, any_state, blamed_jobs_by_host, with_sidecar_host

JOB = 'training_job=~"$training_job"'

_STALLED = f'max by (training_job) (rankwatch_open_incidents{{{JOB}, kind!~"straggler|slowdown"}} > bool 0)'
_STALLED_SECONDS = f"sum_over_time(({_STALLED})[$__range:$__interval]) * $__interval_ms / 1000"
_WAITED = f"rankwatch_waited_seconds_total{{{JOB}}}"


def build() -> Dashboard:
    return panels.board(
        "fleet",
        "All training jobs: open incidents, time lost, and hosts that are culprits again and again.",
        [panels.variable("training_job", "Job", "rankwatch_job_running")],
        {"Now": _now(), "Pace": _pace(), "Time lost": _time_lost(), "Hosts": _hosts()},
    )


def _now() -> list[Panel]:
    running = f"rankwatch_job_running{{{JOB}}} == 1"
    return [
        number(
            "Running jobs",
            "Jobs with a rank that still reports.",
            f"count(count by (training_job) ({running})) or vector(0)",
        ),
        number(
            "Watched ranks",
            "Ranks of running jobs that report to a sidecar.",
            f"sum(rankwatch_job_watched_ranks and {running}) or vector(0)",
        ),
        number("Sidecars", "Sidecars that answered their last scrape.", "count(rankwatch_sidecar_info)"),
        *(
            number(
                title,
                description,
                f"sum(rankwatch_open_incidents{{{JOB}, {chosen}}}) or vector(0)",
                alarm=True,
            )
            for title, description, chosen in (
                ("Critical", "Open incidents that a job cannot recover from.", 'severity="critical"'),
                ("Warnings", "Open incidents that may end by themselves.", 'severity="warning"'),
            )
        ),
        number(
            "Time stalled",
            "Time in the range with an open incident other than a straggler or slowdown, summed over jobs.",
            f"sum({_STALLED_SECONDS}) or vector(0)",
            "s",
        ),
        panels.open_incidents(JOB, 16),
        ranking(
            "Jobs",
            "Running jobs, largest first. The name links to the job's dashboard.",
            f"rankwatch_job_world_size and {running}",
            ["training_job"],
            "ranks",
            "none",
            [TO_JOB],
            8,
        ),
    ]


def _pace() -> list[Panel]:
    def of_running(name: str) -> str:
        return f"rankwatch_job_{name}{{{JOB}}} and on (training_job) rankwatch_job_running == 1"

    return [
        ranking(title, description, query, ["training_job"], value, unit, [TO_JOB], 8)
        for title, description, query, value, unit in (
            (
                "Longest without progress",
                "Running jobs with no known reason to stand still. It includes the age of the scrape.",
                f"time() - ({of_running('last_progress_timestamp_seconds')})"
                f" unless on (training_job) ({any_state(STANDSTILLS)})",
                "since",
                "s",
            ),
            (
                "Lowest goodput",
                "The share of each running job's wall time that is not training.",
                f"1 - ({of_running('goodput_ratio')})",
                "not training",
                "percentunit",
            ),
            ("Step time, by job", "Of running jobs' recent steps.", of_running("step_seconds"), "step", "s"),
        )
    ]


def _time_lost() -> list[Panel]:
    return [
        ranking(
            "Time stalled, by job",
            "Time in the range with an open incident other than a straggler or slowdown.",
            _STALLED_SECONDS,
            ["training_job"],
            "stalled",
            "s",
            [TO_JOB],
            6,
        ),
        ranking(
            "Rank time spent waiting",
            "Time in the range that ranks waited for other ranks, summed over the job's ranks.",
            f"sum by (training_job) (increase({_WAITED}[$__range]))",
            ["training_job"],
            "waited",
            "s",
            [TO_JOB],
            6,
        ),
        lines(
            "Share of time spent waiting",
            "For the average rank of each of the ten worst jobs.",
            f"avg by (training_job) (rate({_WAITED}[$__rate_interval]))",
            "{{training_job}}",
            "percentunit",
        ),
    ]


def _hosts() -> list[Panel]:
    return [
        ranking(
            "Repeat culprits",
            "Different jobs in the range with a fault on the host. A wait that ended by itself is none.",
            blamed_jobs_by_host("$__range", f"{{{JOB}}}"),
            ["host"],
            "jobs",
            "none",
        ),
        ranking(
            "Incidents by host",
            "All jobs' incidents in the range, by the sidecar that saw them, even between two scrapes.",
            with_sidecar_host("round(increase(rankwatch_incidents_total[$__range])) > 0"),
            ["host", "kind", "instance"],
            "incidents",
            "none",
            [TO_SIDECAR],
        ),
        panels.hardware_evidence(JOB, 24),
    ]
