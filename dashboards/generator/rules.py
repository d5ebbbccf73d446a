"""The recording and alert rules, with every threshold. docs/alerts.md has a runbook for each alert."""

from __future__ import annotations

from collections.abc import Iterator

from generator.promql import (
    STANDSTILLS,
    blamed_jobs_by_host,
    lag_across_hosts,
    with_rank_host,
    with_sidecar_host,
)

WAIT_FOR = "2m"
STRAGGLER_FOR = "10m"
SLOWDOWN_FOR = "10m"
# The longest scrape interval: one host may show the end of a pause that much before another.
EXPECTED_WINDOW = "1m"
NO_CULPRIT_FOR = "1m"
# Longer than any usual scrape interval, so that every host has been read at least once within it.
LAG_WINDOW = "2m"
LAG_FOR = "1m"
SILENT_FOR = "10m"
SIDECAR_DOWN_FOR = "3m"
RATE_WINDOW = "3m"
RECENT = "10m"
REPEAT_JOBS, REPEAT_WINDOW = 3, "24h"

LAG = "rank:rankwatch_lag_across_hosts:collectives"
OPERATIONS = "training_job:rankwatch_collectives:rate3m"
BLAMED_JOBS = "host:rankwatch_blamed_jobs:count24h"

Rule = dict[str, object]

_JOB, _HOST, _KIND = "{{ $labels.training_job }}", "{{ $labels.host }}", "{{ $labels.kind }}"
_RANK = f"{_JOB}: rank {{{{ $labels.rank }}}} on {_HOST}"
_PAGE = "http://{{ $labels.instance }}/"
_JOB_PAGE = _PAGE + "?job={{ $labels.training_job | urlquery }}"
_INCIDENT_PAGE = _PAGE + "incidents/latest?job={{ $labels.training_job | urlquery }}"
_CULPRIT = "rankwatch_open_incident_culprit"
_SERVING = "rankwatch_job_serving == 1"


def build() -> dict[str, object]:
    # One group, so that each alert sees the recordings of the same moment.
    return {
        "groups": [{"name": "rankwatch", "rules": [*_recordings(), *_verdicts(), *_jobs(), *_sidecars()]}]
    }


def lagging_rank(lag: str = LAG) -> str:
    """A rank with an unfinished operation is behind because it waits for another, and is not to blame."""
    behind = f"max by (instance, training_job, rank) (({lag}) > 0)"
    return with_rank_host(f"{behind} unless on (training_job, rank) rankwatch_oldest_pending_seconds > 0")


def _alert(name: str, severity: str, expression: str, summary: str, page: str, lasting: str = "") -> Rule:
    annotations = {"summary": summary, "page_url": page, "runbook": f"docs/alerts.md#rankwatch{name.lower()}"}
    return {
        "alert": f"Rankwatch{name}",
        "expr": expression,
        **({"for": lasting} if lasting else {}),
        "labels": {"severity": severity},
        "annotations": annotations,
    }


def _of_first_rank(template: str) -> str:
    """For an alert on a whole job. %q keeps the job's name a string within the query."""
    ranks = 'printf "rankwatch_rank_info{training_job=%q}" $labels.training_job | query | sortByLabel "rank"'
    return f"{{{{ with {ranks} }}}}{{{{ with first . }}}}{template}{{{{ end }}}}{{{{ end }}}}"


def _recordings() -> Iterator[Rule]:
    yield {"record": LAG, "expr": lag_across_hosts(LAG_WINDOW)}
    yield {
        "record": OPERATIONS,
        "expr": f"sum by (training_job) (rate(rankwatch_collectives_total[{RATE_WINDOW}]))",
    }
    yield {"record": BLAMED_JOBS, "expr": blamed_jobs_by_host(REPEAT_WINDOW)}


def _verdicts() -> Iterator[Rule]:
    yield _alert(
        "Culprit",
        "critical",
        f'{_CULPRIT}{{severity="critical"}} > 0',
        f"{_RANK} is the culprit of a critical incident ({_KIND}).",
        _INCIDENT_PAGE,
    )
    yield _alert(
        "LongWait",
        "warning",
        f'{_CULPRIT}{{severity="warning", kind!="straggler"}} > 0',
        f"{_RANK} has held up the others for over {WAIT_FOR} ({_KIND}).",
        _INCIDENT_PAGE,
        WAIT_FOR,
    )
    yield _alert(
        "Straggler",
        "warning",
        f'{_CULPRIT}{{severity="warning", kind="straggler"}} > 0',
        f"{_RANK} has slowed the job for over {STRAGGLER_FOR}.",
        _INCIDENT_PAGE,
        STRAGGLER_FOR,
    )
    yield _alert(
        "Slowdown",
        "warning",
        'rankwatch_open_incidents{severity="warning", kind="slowdown"} > 0'
        # It stays open through a long evaluation. Short ones must not keep restarting the delay.
        f" unless on (training_job) avg_over_time(rankwatch_job_expecting[{SLOWDOWN_FOR}]) > 0.5"
        # A slow server is slow however few requests it gets.
        f" unless on (training_job) (avg_over_time(rankwatch_job_paused[{SLOWDOWN_FOR}]) > 0.5"
        f" unless on (training_job) {_SERVING})",
        f"{_JOB}: steps have been slower than before for over {SLOWDOWN_FOR}, and no one rank is the cause.",
        _INCIDENT_PAGE,
        SLOWDOWN_FOR,
    )
    yield _alert(
        "NoCulprit",
        "critical",
        with_sidecar_host(
            f'rankwatch_open_incidents{{severity="critical"}} > 0'
            f" unless on (training_job, kind, severity) {_CULPRIT}"
        ),
        f"{_JOB}: the ranks on {_HOST} have a critical incident ({_KIND}), and no one rank can be blamed.",
        _INCIDENT_PAGE,
        NO_CULPRIT_FOR,
    )
    yield _alert(
        "BriefIncident",
        "warning",
        "rankwatch_closed_incident_culprit > 0 unless on (training_job, kind, rank)"
        f' max_over_time({_CULPRIT}{{severity="critical"}}[{RECENT}])',
        f"{_RANK} was the culprit of an incident ({_KIND}) that ended its job between scrapes.",
        _INCIDENT_PAGE,
    )
    yield _alert(
        "HardwareFault",
        "critical",
        "max by (instance, training_job, host, device, event, xid)"
        ' (rankwatch_incident_hardware_event{points_at="hardware", kind!~"straggler|slowdown"})',
        f"{_JOB}: {{{{ $labels.device }}}} on {_HOST} reported {{{{ $labels.event }}}}"
        "{{ with $labels.xid }} {{ . }}{{ end }}, which explains an incident.",
        _INCIDENT_PAGE,
    )
    yield _alert(
        "RepeatCulprit",
        "warning",
        "max without (kind) (rankwatch_fault_culprit)"
        f" * on (host) group_left () ({BLAMED_JOBS} >= {REPEAT_JOBS})",
        f"{_RANK} is a culprit, and that host has been one in {{{{ $value }}}} jobs within {REPEAT_WINDOW}.",
        _INCIDENT_PAGE,
    )


def _jobs() -> Iterator[Rule]:
    yield _alert(
        "LaggingRank",
        "warning",
        _unless_expected(lagging_rank()),
        f"{_RANK} is behind its group by {{{{ $value }}}} and waits for nobody.",
        _JOB_PAGE,
        LAG_FOR,
    )
    yield _alert(
        "SilentJob",
        "warning",
        _unless_expected(
            f"max by (training_job) (rankwatch_job_running) == 1 unless {OPERATIONS} > 0"
            # A busy server too may communicate only outside torch.
            f" unless on (training_job) {_SERVING}"
        ),
        f"{_JOB}: no rank has communicated for over {SILENT_FOR}."
        + _of_first_rank(" Start with rank {{ .Labels.rank }} on {{ .Labels.host }}."),
        _of_first_rank("http://{{ .Labels.instance }}/?job={{ .Labels.training_job | urlquery }}"),
        SILENT_FOR,
    )
    yield _alert(
        "CheckpointFailed",
        "critical",
        with_rank_host(_grew("rankwatch_checkpoint_failures_total")),
        f"{_RANK} could not {{{{ $labels.operation }}}} a checkpoint.",
        _JOB_PAGE,
    )
    yield _alert(
        "DroppedEvents",
        "info",
        with_rank_host(_grew("rankwatch_dropped_events_total")),
        f"{_RANK} lost events, so verdicts on it may be missing.",
        _JOB_PAGE,
    )


def _unless_expected(expression: str) -> str:
    """For alerts from metrics alone. The sidecar opens no incident in these standstills either."""
    lately = (f"max_over_time(rankwatch_job_{each}[{EXPECTED_WINDOW}]) == 1" for each in STANDSTILLS)
    return f"({expression}) unless on (training_job) ({' or '.join(lately)})"


def _grew(counter: str) -> str:
    """increase() would miss a series that is born above 0."""
    return f"{counter} > 0 unless {counter} == {counter} offset {RECENT}"


def _sidecars() -> Iterator[Rule]:
    yield _alert(
        "SidecarDown",
        "warning",
        "max by (job, instance, host) (last_over_time(rankwatch_sidecar_info[1h]))"
        " and on (job, instance) up == 0",
        f"The sidecar on {_HOST} does not answer, so no job or rank there is watched.",
        _PAGE,
        SIDECAR_DOWN_FOR,
    )
    yield _alert(
        "SidecarUnhealthy",
        "warning",
        with_sidecar_host(
            "rankwatch_sidecar_store_healthy == 0"
            f" or increase(rankwatch_sidecar_check_errors_total[{RECENT}]) > 0"
        ),
        f"The sidecar on {_HOST} cannot save incidents, or its checks fail on some job.",
        _PAGE,
    )
