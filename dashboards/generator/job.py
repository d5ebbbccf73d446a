"""The job dashboard: who is behind, who makes others wait, and how communication and checkpoints perform."""

from __future__ import annotations

from grafana_foundation_sdk.builders.dashboard import AnnotationQuery
from grafana_foundation_sdk.models.dashboard import Dashboard

from generator import panels
from generator.panels import TO_SIDECAR, Panel, lines, number, ranking
from generator.promql import lag_across_hosts, with_rank_host

JOB = 'training_job="$training_job"'
GROUP = f'{JOB}, group=~"$group"'
RANK_LEGEND = "rank {{rank}} on {{host}}"


def build() -> Dashboard:
    incidents = (
        AnnotationQuery()
        .name("Incidents")
        .datasource(panels.SOURCE)
        .icon_color("red")
        .expr(
            f"rankwatch_open_incident_culprit{{{JOB}}}"
            f" or on (instance, kind) rankwatch_open_incidents{{{JOB}}}"
        )
        .title_format("{{kind}}")
        .tag_keys("severity,rank,host")
        .step("15s")
    )
    return panels.board(
        "job",
        "One training job: pace, goodput, lag and waits, latency, bandwidth, failures and checkpoints.",
        [
            panels.variable("training_job", "Job", "rankwatch_job_running", many=False),
            panels.variable("group", "Group", f"rankwatch_group_size{{{JOB}}}"),
        ],
        {
            "Now": _now(),
            "Pace": _pace(),
            "Why it is slow": _step_and_pauses(),
            "Who holds the job up": _waiting(),
            "Hardware": _hardware(),
            "Communication": _communication(),
            "Checkpoints": _checkpoints(),
        },
        [incidents],
    )


def _rate(counter: str, selector: str = JOB) -> str:
    return f"rate(rankwatch_{counter}{{{selector}}}[$__rate_interval])"


def _by_rank(expression: str) -> str:
    return f"max by (rank, host) ({with_rank_host(expression, f'{{{JOB}}}')})"


def _now() -> list[Panel]:
    return [
        number("Ranks", "The job's world size.", f"max(rankwatch_job_world_size{{{JOB}}})", "none"),
        number(
            "Watched", "Ranks that report to a sidecar.", f"sum(rankwatch_job_watched_ranks{{{JOB}}})", "none"
        ),
        number(
            "Incidents",
            "Open ones, summed over the job's sidecars.",
            f"sum(rankwatch_open_incidents{{{JOB}}}) or vector(0)",
            alarm=True,
        ),
        number(
            "Oldest pending",
            "Age of the oldest unfinished operation on any rank.",
            f"max(rankwatch_oldest_pending_seconds{{{GROUP}}})",
            "s",
        ),
        number(
            "Operations",
            "Collectives, sends and receives that the average rank starts.",
            f"avg(sum by (rank) ({_rate('collectives_total', GROUP)}))",
            "ops",
        ),
        number(
            "Since the last save",
            "Time since any rank last saved with torch.distributed.checkpoint.",
            f"time() - max(rankwatch_checkpoint_last_save_timestamp_seconds{{{JOB}}} > 0)",
            "s",
        ),
        panels.open_incidents(JOB, 24).height(5),
    ]


def _pace() -> list[Panel]:
    def of_job(name: str) -> str:
        return f"max(rankwatch_job_{name}{{{JOB}}})"

    parts = f"max by (part) (rankwatch_job_time_seconds{{{JOB}}})"
    return [
        number("Step", "Optimizer steps of the latest attempt.", of_job("steps"), "locale"),
        number(
            "Step time",
            "Of recent steps, less checkpoints, pauses, expected waits and hangs.",
            of_job("step_seconds"),
            "s",
        ),
        number(
            "Since the last progress",
            "Since a rank stepped, or started or finished an operation. It includes the age of the scrape.",
            f"time() - {of_job('last_progress_timestamp_seconds')}",
            "s",
        ),
        number(
            "Goodput", "The share of the wall time that is training.", of_job("goodput_ratio"), "percentunit"
        ),
        number("Attempts", "1, and one more for each restart.", of_job("attempts"), "none"),
        number(
            "Paused",
            "Training stands still for a rank's work, a marked or known wait, or a lack of requests.",
            f"max(rankwatch_job_expecting{{{JOB}}} > 0 or rankwatch_job_paused{{{JOB}}})",
            "bool_yes_no",
        ),
        lines(
            "Step time over the run",
            "Less checkpoints, pauses, expected waits and hangs.",
            of_job("step_seconds"),
            "step time",
            "s",
            9,
        ),
        lines(
            "Time not training",
            "Each part's total since the job began. The one that climbs is what the job loses time to.",
            f'max by (part) (rankwatch_job_time_seconds{{{JOB}, part!="training"}})',
            "{{part}}",
            "s",
            9,
        ),
        ranking(
            "Where the time went", "The wall time of all attempts.", parts, ["part"], "time", "s", width=6
        ),
    ]


def _step_and_pauses() -> list[Panel]:
    return [
        lines(
            "Where a step goes",
            "On the rank that the others waited for, over about ten minutes. `rest` is compute, and"
            " whatever could not be seen: `rankwatch report` says what.",
            f"max by (part) (rankwatch_job_step_part_seconds{{{JOB}}})",
            "{{part}}",
            "s",
            10,
        ),
        ranking(
            "Bound by",
            "The largest part of a step. `unknown` where what could not be seen might change that.",
            f"scalar(sum(max by (part) (rankwatch_job_step_part_seconds{{{JOB}}})))"
            f" * rankwatch_job_bound_by{{{JOB}}}",
            ["part"],
            "whole step",
            "s",
            width=5,
        ),
        ranking(
            "Exposed communication",
            "The time that each step stands still for operations, without waiting for late ranks.",
            f"rankwatch_job_exposed_communication_seconds{{{JOB}}}",
            ["group", "op"],
            "each step",
            "s",
            width=9,
        ),
        ranking(
            "Pauses",
            "What ranks did while training stood still, in the latest attempt.",
            f"rankwatch_job_pause_seconds{{{JOB}}}",
            ["name", "line"],
            "time",
            "s",
            width=24,
        ),
    ]


def _waiting() -> list[Panel]:
    caused = f"increase(rankwatch_caused_wait_seconds_total{{{JOB}}}[$__range])"
    placements = f"max without (backend) (rankwatch_rank_info{{{JOB}}})"
    return [
        lines(
            "Who makes others wait",
            "The share of time by which a rank delays the average other rank. The ten worst.",
            _by_rank(_rate("caused_wait_seconds_total")),
            RANK_LEGEND,
            "percentunit",
        ),
        ranking(
            "Where they run",
            "Ranks by the wait that they caused in the range. UUID is the GPU's, as in dcgm-exporter.",
            f"{caused} * on (instance, rank) group_right () {placements}",
            ["rank", "host", "device", "UUID", "pod", "instance"],
            "caused",
            "s",
            [TO_SIDECAR],
        ),
        lines(
            "Waiting by rank",
            "The share of time that a rank waits for others. The ten highest: victims, not culprits.",
            _by_rank(_rate("waited_seconds_total")),
            RANK_LEGEND,
            "percentunit",
        ),
        lines(
            "Oldest pending operation",
            "The age of each rank's oldest unfinished operation. It climbs in a hang. The ten highest.",
            _by_rank(f"rankwatch_oldest_pending_seconds{{{GROUP}}}"),
            RANK_LEGEND,
            "s",
        ),
        lines(
            "Lag within a host",
            "Collectives behind the furthest member that the same sidecar watches. The ten furthest behind.",
            _by_rank(f"rankwatch_sequence_lag{{{GROUP}}}"),
            RANK_LEGEND,
            "short",
        ),
        lines(
            "Lag across hosts",
            "Collectives short of where the furthest member was a few scrapes ago. 0 in a healthy job.",
            _by_rank(lag_across_hosts("$__rate_interval", f"{{{GROUP}}}")),
            RANK_LEGEND,
            "short",
        ),
    ]


def _communication() -> list[Panel]:
    buckets = f"sum by (le, op, timing) ({_rate('collective_duration_seconds_bucket', GROUP)})"
    return [
        *(
            lines(
                f"Latency, {name}",
                "From start to end, waiting included, estimated from buckets. `coarse` is an upper bound:"
                " it is read at NCCL's 100 ms watchdog cycle and includes queueing.",
                f"histogram_quantile({quantile}, {buckets})",
                "{{op}} ({{timing}} timing)",
                "s",
            )
            for name, quantile in (("median", 0.5), ("99th percentile", 0.99))
        ),
        *(
            lines(
                f"{kind.capitalize()} bandwidth",
                f"{meaning} The slowest host's value, for the ten busiest groups and operations.",
                f"min by (group, op) (rankwatch_{kind}_bandwidth_bytes_per_second{{{GROUP}}})",
                "{{op}} in {{group}}",
                "Bps",
            )
            for kind, meaning in (
                ("algorithm", "An operation's bytes over its time."),
                ("bus", "Algorithm bandwidth, scaled so that it compares with a link's speed."),
            )
        ),
        lines(
            "Traffic",
            "Bytes in the operations that all ranks start.",
            f"sum by (op) ({_rate('collective_bytes_total', GROUP)})",
            "{{op}}",
            "Bps",
        ),
        lines(
            "Failures",
            "Operations that ended with an error in this run. A rank that times out is a victim.",
            f"sum by (code) (rankwatch_failures_total{{{JOB}}})",
            "{{code}}",
            "short",
        ).no_value("None"),
    ]


def _hardware() -> list[Panel]:
    return [
        panels.hardware_evidence(JOB, 14),
        ranking(
            "Hardware events",
            "All that GPUs and ports have reported in this run. A host's ports count for its first rank.",
            with_rank_host(f"rankwatch_hardware_events_total{{{JOB}}} > 0", f"{{{JOB}}}"),
            ["rank", "host", "event"],
            "events",
            "none",
            width=10,
        ),
    ]


def _checkpoints() -> list[Panel]:
    phases = f"rankwatch_checkpoint_phase_seconds_total{{{JOB}}}"
    return [
        lines(
            "Time by phase",
            "Time that the slowest rank has spent in each phase in this run. Each step up is one checkpoint.",
            f"max by (operation, phase) ({phases})",
            "{{operation}}: {{phase}}",
            "s",
            9,
        ),
        lines(
            "Bytes",
            "Saved and loaded by all ranks in this run.",
            f"sum by (operation) (rankwatch_checkpoint_bytes_total{{{JOB}}})",
            "{{operation}}",
            "bytes",
            9,
        ),
        ranking(
            "Failed checkpoints",
            "Saves and loads that raised in this run.",
            with_rank_host(f"rankwatch_checkpoint_failures_total{{{JOB}}} > 0", f"{{{JOB}}}"),
            ["rank", "host", "operation"],
            "failures",
            "none",
            width=6,
        ),
    ]
