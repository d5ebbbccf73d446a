# Written by scripts/dashboards from dashboards/generator/rules.py.
groups:
- name: rankwatch
  rules:
  - record: rank:rankwatch_lag_across_hosts:collectives
    expr: clamp_min(max by (training_job, group, backend) (min_over_time(rankwatch_last_started_sequence[2m]) and
      rankwatch_last_started_sequence offset 2m) - on (training_job, group, backend) group_right () rankwatch_last_started_sequence,
      0) and rankwatch_sequence_lag and on (instance, training_job) rankwatch_job_running == 1
  - record: training_job:rankwatch_collectives:rate3m
    expr: sum by (training_job) (rate(rankwatch_collectives_total[3m]))
  - record: host:rankwatch_blamed_jobs:count24h
    expr: count by (host) (count by (host, training_job) (max_over_time(rankwatch_fault_culprit[24h])))
  - alert: RankwatchCulprit
    expr: rankwatch_open_incident_culprit{severity="critical"} > 0
    labels:
      severity: critical
    annotations:
      summary: '{{ $labels.training_job }}: rank {{ $labels.rank }} on {{ $labels.host }} is the culprit of a critical
        incident ({{ $labels.kind }}).'
      page_url: http://{{ $labels.instance }}/incidents/latest?job={{ $labels.training_job | urlquery }}
      runbook: docs/alerts.md#rankwatchculprit
  - alert: RankwatchLongWait
    expr: rankwatch_open_incident_culprit{severity="warning", kind!="straggler"} > 0
    for: 2m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.training_job }}: rank {{ $labels.rank }} on {{ $labels.host }} has held up the others
        for over 2m ({{ $labels.kind }}).'
      page_url: http://{{ $labels.instance }}/incidents/latest?job={{ $labels.training_job | urlquery }}
      runbook: docs/alerts.md#rankwatchlongwait
  - alert: RankwatchStraggler
    expr: rankwatch_open_incident_culprit{severity="warning", kind="straggler"} > 0
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.training_job }}: rank {{ $labels.rank }} on {{ $labels.host }} has slowed the job for
        over 10m.'
      page_url: http://{{ $labels.instance }}/incidents/latest?job={{ $labels.training_job | urlquery }}
      runbook: docs/alerts.md#rankwatchstraggler
  - alert: RankwatchSlowdown
    expr: rankwatch_open_incidents{severity="warning", kind="slowdown"} > 0 unless on (training_job) avg_over_time(rankwatch_job_expecting[10m])
      > 0.5 unless on (training_job) (avg_over_time(rankwatch_job_paused[10m]) > 0.5 unless on (training_job) rankwatch_job_serving
      == 1)
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.training_job }}: steps have been slower than before for over 10m, and no one rank is
        the cause.'
      page_url: http://{{ $labels.instance }}/incidents/latest?job={{ $labels.training_job | urlquery }}
      runbook: docs/alerts.md#rankwatchslowdown
  - alert: RankwatchNoCulprit
    expr: (rankwatch_open_incidents{severity="critical"} > 0 unless on (training_job, kind, severity) rankwatch_open_incident_culprit)
      * on (instance) group_left (host) max by (instance, host) (rankwatch_sidecar_info)
    for: 1m
    labels:
      severity: critical
    annotations:
      summary: '{{ $labels.training_job }}: the ranks on {{ $labels.host }} have a critical incident ({{ $labels.kind
        }}), and no one rank can be blamed.'
      page_url: http://{{ $labels.instance }}/incidents/latest?job={{ $labels.training_job | urlquery }}
      runbook: docs/alerts.md#rankwatchnoculprit
  - alert: RankwatchBriefIncident
    expr: rankwatch_closed_incident_culprit > 0 unless on (training_job, kind, rank) max_over_time(rankwatch_open_incident_culprit{severity="critical"}[10m])
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.training_job }}: rank {{ $labels.rank }} on {{ $labels.host }} was the culprit of an
        incident ({{ $labels.kind }}) that ended its job between scrapes.'
      page_url: http://{{ $labels.instance }}/incidents/latest?job={{ $labels.training_job | urlquery }}
      runbook: docs/alerts.md#rankwatchbriefincident
  - alert: RankwatchHardwareFault
    expr: max by (instance, training_job, host, device, event, xid) (rankwatch_incident_hardware_event{points_at="hardware",
      kind!~"straggler|slowdown"})
    labels:
      severity: critical
    annotations:
      summary: '{{ $labels.training_job }}: {{ $labels.device }} on {{ $labels.host }} reported {{ $labels.event
        }}{{ with $labels.xid }} {{ . }}{{ end }}, which explains an incident.'
      page_url: http://{{ $labels.instance }}/incidents/latest?job={{ $labels.training_job | urlquery }}
      runbook: docs/alerts.md#rankwatchhardwarefault
  - alert: RankwatchRepeatCulprit
    expr: max without (kind) (rankwatch_fault_culprit) * on (host) group_left () (host:rankwatch_blamed_jobs:count24h
      >= 3)
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.training_job }}: rank {{ $labels.rank }} on {{ $labels.host }} is a culprit, and that
        host has been one in {{ $value }} jobs within 24h.'
      page_url: http://{{ $labels.instance }}/incidents/latest?job={{ $labels.training_job | urlquery }}
      runbook: docs/alerts.md#rankwatchrepeatculprit
  - alert: RankwatchLaggingRank
    expr: ((max by (instance, training_job, rank) ((rank:rankwatch_lag_across_hosts:collectives) > 0) unless on
      (training_job, rank) rankwatch_oldest_pending_seconds > 0) * on (instance, training_job, rank) group_left
      (host) max by (instance, training_job, rank, host) (rankwatch_rank_info)) unless on (training_job) (max_over_time(rankwatch_job_expecting[1m])
      == 1 or max_over_time(rankwatch_job_suspended[1m]) == 1 or max_over_time(rankwatch_job_paused[1m]) == 1 or
      max_over_time(rankwatch_job_starting[1m]) == 1)
    for: 1m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.training_job }}: rank {{ $labels.rank }} on {{ $labels.host }} is behind its group by
        {{ $value }} and waits for nobody.'
      page_url: http://{{ $labels.instance }}/?job={{ $labels.training_job | urlquery }}
      runbook: docs/alerts.md#rankwatchlaggingrank
  - alert: RankwatchSilentJob
    expr: (max by (training_job) (rankwatch_job_running) == 1 unless training_job:rankwatch_collectives:rate3m >
      0 unless on (training_job) rankwatch_job_serving == 1) unless on (training_job) (max_over_time(rankwatch_job_expecting[1m])
      == 1 or max_over_time(rankwatch_job_suspended[1m]) == 1 or max_over_time(rankwatch_job_paused[1m]) == 1 or
      max_over_time(rankwatch_job_starting[1m]) == 1)
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.training_job }}: no rank has communicated for over 10m.{{ with printf "rankwatch_rank_info{training_job=%q}"
        $labels.training_job | query | sortByLabel "rank" }}{{ with first . }} Start with rank {{ .Labels.rank }}
        on {{ .Labels.host }}.{{ end }}{{ end }}'
      page_url: '{{ with printf "rankwatch_rank_info{training_job=%q}" $labels.training_job | query | sortByLabel
        "rank" }}{{ with first . }}http://{{ .Labels.instance }}/?job={{ .Labels.training_job | urlquery }}{{ end
        }}{{ end }}'
      runbook: docs/alerts.md#rankwatchsilentjob
  - alert: RankwatchCheckpointFailed
    expr: (rankwatch_checkpoint_failures_total > 0 unless rankwatch_checkpoint_failures_total == rankwatch_checkpoint_failures_total
      offset 10m) * on (instance, training_job, rank) group_left (host) max by (instance, training_job, rank, host)
      (rankwatch_rank_info)
    labels:
      severity: critical
    annotations:
      summary: '{{ $labels.training_job }}: rank {{ $labels.rank }} on {{ $labels.host }} could not {{ $labels.operation
        }} a checkpoint.'
      page_url: http://{{ $labels.instance }}/?job={{ $labels.training_job | urlquery }}
      runbook: docs/alerts.md#rankwatchcheckpointfailed
  - alert: RankwatchDroppedEvents
    expr: (rankwatch_dropped_events_total > 0 unless rankwatch_dropped_events_total == rankwatch_dropped_events_total
      offset 10m) * on (instance, training_job, rank) group_left (host) max by (instance, training_job, rank, host)
      (rankwatch_rank_info)
    labels:
      severity: info
    annotations:
      summary: '{{ $labels.training_job }}: rank {{ $labels.rank }} on {{ $labels.host }} lost events, so verdicts
        on it may be missing.'
      page_url: http://{{ $labels.instance }}/?job={{ $labels.training_job | urlquery }}
      runbook: docs/alerts.md#rankwatchdroppedevents
  - alert: RankwatchSidecarDown
    expr: max by (job, instance, host) (last_over_time(rankwatch_sidecar_info[1h])) and on (job, instance) up ==
      0
    for: 3m
    labels:
      severity: warning
    annotations:
      summary: The sidecar on {{ $labels.host }} does not answer, so no job or rank there is watched.
      page_url: http://{{ $labels.instance }}/
      runbook: docs/alerts.md#rankwatchsidecardown
  - alert: RankwatchSidecarUnhealthy
    expr: (rankwatch_sidecar_store_healthy == 0 or increase(rankwatch_sidecar_check_errors_total[10m]) > 0) * on
      (instance) group_left (host) max by (instance, host) (rankwatch_sidecar_info)
    labels:
      severity: warning
    annotations:
      summary: The sidecar on {{ $labels.host }} cannot save incidents, or its checks fail on some job.
      page_url: http://{{ $labels.instance }}/
      runbook: docs/alerts.md#rankwatchsidecarunhealthy
