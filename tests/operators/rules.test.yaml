# For `promtool test rules`. Rank 0 runs on host a and rank 1 on host b.
rule_files: [../../dashboards/prometheus/rules.yaml]
evaluation_interval: 15s
tests:
  - name: a critical incident pages at once, and once
    interval: 15s
    input_series:
      - series: rankwatch_sidecar_info{instance="b:1", host="b"}
        values: 1x80
      - series: rankwatch_open_incident_culprit{instance="b:1", training_job="t", rank="1", host="b", kind="mismatch", severity="critical"}
        values: _ _ 1x20
      - series: rankwatch_open_incidents{instance="b:1", training_job="t", kind="mismatch", severity="critical"}
        values: _ _ 1x20
    alert_rule_test:
      - {alertname: RankwatchCulprit, eval_time: 15s}
      - alertname: RankwatchCulprit
        eval_time: 30s
        exp_alerts:
          - exp_labels: {instance: "b:1", training_job: t, rank: "1", host: b, kind: mismatch, severity: critical}
            exp_annotations:
              summary: "t: rank 1 on b is the culprit of a critical incident (mismatch)."
              page_url: http://b:1/incidents/latest?job=t
              runbook: docs/alerts.md#rankwatchculprit
      - {alertname: RankwatchNoCulprit, eval_time: 3m}
      - {alertname: RankwatchLongWait, eval_time: 3m}
      - {alertname: RankwatchRepeatCulprit, eval_time: 3m}

  - name: a wait and a straggler must last
    interval: 15s
    input_series:
      - series: rankwatch_open_incident_culprit{instance="b:1", training_job="t", rank="1", host="b", kind="absent", severity="warning"}
        values: 1x80
      - series: rankwatch_open_incident_culprit{instance="b:1", training_job="t", rank="1", host="b", kind="straggler", severity="warning"}
        values: 1x80
    alert_rule_test:
      - {alertname: RankwatchCulprit, eval_time: 11m}
      - {alertname: RankwatchLongWait, eval_time: 1m}
      - alertname: RankwatchLongWait
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: "b:1", training_job: t, rank: "1", host: b, kind: absent, severity: warning}
            exp_annotations:
              summary: "t: rank 1 on b has held up the others for over 2m (absent)."
              page_url: http://b:1/incidents/latest?job=t
              runbook: docs/alerts.md#rankwatchlongwait
      - {alertname: RankwatchStraggler, eval_time: 9m}
      - alertname: RankwatchStraggler
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: "b:1", training_job: t, rank: "1", host: b, kind: straggler, severity: warning}
            exp_annotations:
              summary: "t: rank 1 on b has slowed the job for over 10m."
              page_url: http://b:1/incidents/latest?job=t
              runbook: docs/alerts.md#rankwatchstraggler

  - name: a tie has no culprit
    interval: 15s
    input_series:
      - series: rankwatch_sidecar_info{instance="b:1", host="b"}
        values: 1x80
      - series: rankwatch_open_incidents{instance="b:1", training_job="t", kind="deadlock", severity="critical"}
        values: 1x20
      # The culprit of another fault does not silence it.
      - series: rankwatch_open_incident_culprit{instance="b:1", training_job="t", rank="1", host="b", kind="mismatch", severity="critical"}
        values: 1x20
    alert_rule_test:
      - alertname: RankwatchNoCulprit
        eval_time: 2m
        exp_alerts:
          - exp_labels: {instance: "b:1", training_job: t, host: b, kind: deadlock, severity: critical}
            exp_annotations:
              summary: "t: the ranks on b have a critical incident (deadlock), and no one rank can be blamed."
              page_url: http://b:1/incidents/latest?job=t
              runbook: docs/alerts.md#rankwatchnoculprit

  - name: a crash between two scrapes is told, and one that a scrape saw is not told twice
    interval: 15s
    input_series:
      - series: rankwatch_closed_incident_culprit{instance="b:1", training_job="t", kind="exited", rank="1", host="b"}
        values: _ _ 1x20 stale
      - series: rankwatch_closed_incident_culprit{instance="b:1", training_job="u", kind="mismatch", rank="1", host="b"}
        values: _ _ _ 1x20 stale
      - series: rankwatch_open_incident_culprit{instance="b:1", training_job="u", kind="mismatch", rank="1", host="b", severity="critical"}
        values: _ _ 1 stale
    alert_rule_test:
      - alertname: RankwatchBriefIncident
        eval_time: 1m
        exp_alerts:
          - exp_labels: {instance: "b:1", training_job: t, rank: "1", host: b, kind: exited, severity: warning}
            exp_annotations:
              summary: "t: rank 1 on b was the culprit of an incident (exited) that ended its job between scrapes."
              page_url: http://b:1/incidents/latest?job=t
              runbook: docs/alerts.md#rankwatchbriefincident
      - {alertname: RankwatchBriefIncident, eval_time: 7m}

  - name: a host is blamed in a third job
    interval: 15s
    input_series:
      - series: rankwatch_fault_culprit{instance="b:1", training_job="first", rank="1", host="b", kind="exited"}
        values: 1 stale
      - series: rankwatch_fault_culprit{instance="b:1", training_job="second", rank="1", host="b", kind="exited"}
        values: _ 1 1 stale
      - series: rankwatch_fault_culprit{instance="b:1", training_job="t", rank="1", host="b", kind="exited"}
        values: _x9 1x9
    alert_rule_test:
      - {alertname: RankwatchRepeatCulprit, eval_time: 30s}
      - alertname: RankwatchRepeatCulprit
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: "b:1", training_job: t, rank: "1", host: b, severity: warning}
            exp_annotations:
              summary: "t: rank 1 on b is a culprit, and that host has been one in 3 jobs within 24h."
              page_url: http://b:1/incidents/latest?job=t
              runbook: docs/alerts.md#rankwatchrepeatculprit

  - name: waits that ended by themselves, or may yet, count against no host
    interval: 15s
    input_series:
      - series: rankwatch_open_incident_culprit{instance="b:1", training_job="first", rank="1", host="b", kind="absent"}
        values: 1 stale
      - series: rankwatch_closed_incident_culprit{instance="b:1", training_job="second", rank="1", host="b", kind="absent"}
        values: 1x19
      - series: rankwatch_open_incident_culprit{instance="b:1", training_job="third", rank="1", host="b", kind="absent"}
        values: 1x19
      - series: rankwatch_fault_culprit{instance="b:1", training_job="t", rank="1", host="b", kind="exited"}
        values: 1x19
    alert_rule_test:
      - {alertname: RankwatchRepeatCulprit, eval_time: 3m}

  - name: a rank stops while the other host waits
    interval: 15s
    input_series:
      - series: rankwatch_rank_info{instance="a:1", training_job="t", rank="0", host="a"}
        values: 1x80
      - series: rankwatch_job_running{instance="a:1", training_job="t"}
        values: 1x80
      - series: rankwatch_rank_info{instance="b:1", training_job="t", rank="1", host="b"}
        values: 1x80
      - series: rankwatch_job_running{instance="b:1", training_job="t"}
        values: 1x80
      - series: rankwatch_last_started_sequence{instance="a:1", training_job="t", rank="0", group="0"}
        values: 0+100x4 401x40
      - series: rankwatch_sequence_lag{instance="a:1", training_job="t", rank="0", group="0"}
        values: 0x80
      - series: rankwatch_last_started_sequence{instance="b:1", training_job="t", rank="1", group="0"}
        values: 0+100x4 400x40
      - series: rankwatch_sequence_lag{instance="b:1", training_job="t", rank="1", group="0"}
        values: 0x80
      - series: rankwatch_oldest_pending_seconds{instance="a:1", training_job="t", rank="0"}
        values: 0x4 15+15x40
      - series: rankwatch_oldest_pending_seconds{instance="b:1", training_job="t", rank="1"}
        values: 0x44
    alert_rule_test:
      - {alertname: RankwatchLaggingRank, eval_time: 3m}
      - alertname: RankwatchLaggingRank
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: "b:1", training_job: t, rank: "1", host: b, severity: warning}
            exp_annotations:
              summary: "t: rank 1 on b is behind its group by 1 and waits for nobody."
              page_url: http://b:1/?job=t
              runbook: docs/alerts.md#rankwatchlaggingrank

  - name: a healthy job whose second host is scraped 14 s earlier
    interval: 15s
    input_series:
      - series: rankwatch_rank_info{instance="a:1", training_job="t", rank="0", host="a"}
        values: 1x80
      - series: rankwatch_job_running{instance="a:1", training_job="t"}
        values: 1x80
      - series: rankwatch_rank_info{instance="b:1", training_job="t", rank="1", host="b"}
        values: 1x80
      - series: rankwatch_job_running{instance="b:1", training_job="t"}
        values: 1x80
      - series: rankwatch_last_started_sequence{instance="a:1", training_job="t", rank="0", group="0"}
        values: 1400+1500x40
      - series: rankwatch_sequence_lag{instance="a:1", training_job="t", rank="0", group="0"}
        values: 0x80
      - series: rankwatch_last_started_sequence{instance="b:1", training_job="t", rank="1", group="0"}
        values: 0+1500x40
      - series: rankwatch_sequence_lag{instance="b:1", training_job="t", rank="1", group="0"}
        values: 0x80
    alert_rule_test:
      - {alertname: RankwatchLaggingRank, eval_time: 1m}
      - {alertname: RankwatchLaggingRank, eval_time: 2m}
      - {alertname: RankwatchLaggingRank, eval_time: 4m}
      - {alertname: RankwatchLaggingRank, eval_time: 6m}
      - {alertname: RankwatchLaggingRank, eval_time: 8m}

  - name: a healthy job whose hosts are scraped each minute, 45 s apart
    interval: 15s
    input_series:
      - series: rankwatch_rank_info{instance="a:1", training_job="t", rank="0", host="a"}
        values: 1x80
      - series: rankwatch_job_running{instance="a:1", training_job="t"}
        values: 1x80
      - series: rankwatch_rank_info{instance="b:1", training_job="t", rank="1", host="b"}
        values: 1x80
      - series: rankwatch_job_running{instance="b:1", training_job="t"}
        values: 1x80
      - series: rankwatch_last_started_sequence{instance="a:1", training_job="t", rank="0", group="0"}
        values: 3000 _x3 7000 _x3 11000 _x3 15000 _x3 19000 _x3 23000 _x3 27000 _x3 31000 _x3 35000 _x3
      - series: rankwatch_sequence_lag{instance="a:1", training_job="t", rank="0", group="0"}
        values: 0x80
      - series: rankwatch_last_started_sequence{instance="b:1", training_job="t", rank="1", group="0"}
        values: _ 0 _x3 4000 _x3 8000 _x3 12000 _x3 16000 _x3 20000 _x3 24000 _x3 28000 _x3 32000 _x3
      - series: rankwatch_sequence_lag{instance="b:1", training_job="t", rank="1", group="0"}
        values: 0x80
    alert_rule_test:
      - {alertname: RankwatchLaggingRank, eval_time: 1m}
      - {alertname: RankwatchLaggingRank, eval_time: 2m}
      - {alertname: RankwatchLaggingRank, eval_time: 4m}
      - {alertname: RankwatchLaggingRank, eval_time: 6m}
      - {alertname: RankwatchLaggingRank, eval_time: 8m}

  - name: a restart sets the numbers back
    interval: 15s
    input_series:
      - series: rankwatch_rank_info{instance="a:1", training_job="t", rank="0", host="a"}
        values: 1x80
      - series: rankwatch_job_running{instance="a:1", training_job="t"}
        values: 1x80
      - series: rankwatch_rank_info{instance="b:1", training_job="t", rank="1", host="b"}
        values: 1x80
      - series: rankwatch_job_running{instance="b:1", training_job="t"}
        values: 1x80
      - series: rankwatch_last_started_sequence{instance="a:1", training_job="t", rank="0", group="0"}
        values: 9000+10x12 5+10x28
      - series: rankwatch_sequence_lag{instance="a:1", training_job="t", rank="0", group="0"}
        values: 0x80
      - series: rankwatch_last_started_sequence{instance="b:1", training_job="t", rank="1", group="0"}
        values: 8995+10x13 10+10x27
      - series: rankwatch_sequence_lag{instance="b:1", training_job="t", rank="1", group="0"}
        values: 0x80
    alert_rule_test:
      - {alertname: RankwatchLaggingRank, eval_time: 4m}
      - {alertname: RankwatchLaggingRank, eval_time: 4m30s}
      - {alertname: RankwatchLaggingRank, eval_time: 5m}
      - {alertname: RankwatchLaggingRank, eval_time: 6m}

  - name: a rank that is behind because it waits in another group is innocent
    interval: 15s
    input_series:
      - series: rankwatch_rank_info{instance="a:1", training_job="t", rank="0", host="a"}
        values: 1x80
      - series: rankwatch_job_running{instance="a:1", training_job="t"}
        values: 1x80
      - series: rankwatch_rank_info{instance="b:1", training_job="t", rank="1", host="b"}
        values: 1x80
      - series: rankwatch_job_running{instance="b:1", training_job="t"}
        values: 1x80
      - series: rankwatch_last_started_sequence{instance="a:1", training_job="t", rank="0", group="0"}
        values: 8x40
      - series: rankwatch_sequence_lag{instance="a:1", training_job="t", rank="0", group="0"}
        values: 0x80
      - series: rankwatch_last_started_sequence{instance="b:1", training_job="t", rank="1", group="0"}
        values: 7x40
      - series: rankwatch_sequence_lag{instance="b:1", training_job="t", rank="1", group="0"}
        values: 0x80
      - series: rankwatch_oldest_pending_seconds{instance="b:1", training_job="t", rank="1", group="1"}
        values: 1+15x40
    alert_rule_test:
      - {alertname: RankwatchLaggingRank, eval_time: 5m}

  - name: an ended job is neither lagging nor silent
    interval: 15s
    input_series:
      - series: rankwatch_rank_info{instance="a:1", training_job="t", rank="0", host="a"}
        values: 1x80
      - series: rankwatch_job_running{instance="a:1", training_job="t"}
        values: 0x80
      - series: rankwatch_rank_info{instance="b:1", training_job="t", rank="1", host="b"}
        values: 1x80
      - series: rankwatch_job_running{instance="b:1", training_job="t"}
        values: 0x80
      - series: rankwatch_last_started_sequence{instance="a:1", training_job="t", rank="0", group="0"}
        values: 8x80
      - series: rankwatch_sequence_lag{instance="a:1", training_job="t", rank="0", group="0"}
        values: 0x80
      - series: rankwatch_last_started_sequence{instance="b:1", training_job="t", rank="1", group="0"}
        values: 7x80
      - series: rankwatch_sequence_lag{instance="b:1", training_job="t", rank="1", group="0"}
        values: 0x80
    alert_rule_test:
      - {alertname: RankwatchLaggingRank, eval_time: 5m}
      - {alertname: RankwatchSilentJob, eval_time: 15m}

  - name: numbers that cannot be compared blame nobody
    interval: 15s
    input_series:
      - series: rankwatch_rank_info{instance="a:1", training_job="t", rank="0", host="a"}
        values: 1x80
      - series: rankwatch_job_running{instance="a:1", training_job="t"}
        values: 1x80
      - series: rankwatch_rank_info{instance="b:1", training_job="t", rank="1", host="b"}
        values: 1x80
      - series: rankwatch_job_running{instance="b:1", training_job="t"}
        values: 1x80
      - series: rankwatch_last_started_sequence{instance="a:1", training_job="t", rank="0", group="0"}
        values: 8x40
      - series: rankwatch_sequence_lag{instance="a:1", training_job="t", rank="0", group="0"}
        values: 0x80
      - series: rankwatch_last_started_sequence{instance="b:1", training_job="t", rank="1", group="0"}
        values: 7x40
    alert_rule_test:
      - {alertname: RankwatchLaggingRank, eval_time: 5m}

  - name: all ranks stop at the same collective
    interval: 15s
    input_series:
      - series: rankwatch_rank_info{instance="a:1", training_job="t", rank="0", host="a"}
        values: 1x80
      - series: rankwatch_job_running{instance="a:1", training_job="t"}
        values: 1x80
      - series: rankwatch_rank_info{instance="b:1", training_job="t", rank="1", host="b"}
        values: 1x80
      - series: rankwatch_job_running{instance="b:1", training_job="t"}
        values: 1x80
      - series: rankwatch_collectives_total{instance="a:1", training_job="t", rank="0"}
        values: 0+9x4 36x76
      - series: rankwatch_collectives_total{instance="b:1", training_job="t", rank="1"}
        values: 0+9x4 36x76
    alert_rule_test:
      - {alertname: RankwatchSilentJob, eval_time: 10m}
      - alertname: RankwatchSilentJob
        eval_time: 15m
        exp_alerts:
          - exp_labels: {training_job: t, severity: warning}
            exp_annotations:
              summary: "t: no rank has communicated for over 10m. Start with rank 0 on a."
              page_url: http://a:1/?job=t
              runbook: docs/alerts.md#rankwatchsilentjob

  - name: one rank that still communicates keeps a job from being silent
    interval: 15s
    input_series:
      - series: rankwatch_rank_info{instance="a:1", training_job="t", rank="0", host="a"}
        values: 1x80
      - series: rankwatch_job_running{instance="a:1", training_job="t"}
        values: 1x80
      - series: rankwatch_rank_info{instance="b:1", training_job="t", rank="1", host="b"}
        values: 1x80
      - series: rankwatch_job_running{instance="b:1", training_job="t"}
        values: 1x80
      - series: rankwatch_collectives_total{instance="a:1", training_job="t", rank="0"}
        values: 36x80
      - series: rankwatch_collectives_total{instance="b:1", training_job="t", rank="1"}
        values: 0+1x80
    alert_rule_test:
      - {alertname: RankwatchSilentJob, eval_time: 15m}

  - name: counters that are born above 0 alert for a while
    interval: 15s
    input_series:
      - series: rankwatch_rank_info{instance="a:1", training_job="t", rank="0", host="a"}
        values: 1x80
      - series: rankwatch_job_running{instance="a:1", training_job="t"}
        values: 1x80
      - series: rankwatch_rank_info{instance="b:1", training_job="t", rank="1", host="b"}
        values: 1x80
      - series: rankwatch_job_running{instance="b:1", training_job="t"}
        values: 1x80
      - series: rankwatch_checkpoint_failures_total{instance="b:1", training_job="t", rank="1", operation="save"}
        values: _ 1x79
      - series: rankwatch_dropped_events_total{instance="b:1", training_job="t", rank="1"}
        values: 0 0 70x78
      - series: rankwatch_dropped_events_total{instance="a:1", training_job="t", rank="0"}
        values: 0x80
    alert_rule_test:
      - alertname: RankwatchCheckpointFailed
        eval_time: 1m
        exp_alerts:
          - exp_labels: {instance: "b:1", training_job: t, rank: "1", host: b, operation: save, severity: critical}
            exp_annotations:
              summary: "t: rank 1 on b could not save a checkpoint."
              page_url: http://b:1/?job=t
              runbook: docs/alerts.md#rankwatchcheckpointfailed
      - alertname: RankwatchDroppedEvents
        eval_time: 1m
        exp_alerts:
          - exp_labels: {instance: "b:1", training_job: t, rank: "1", host: b, severity: info}
            exp_annotations:
              summary: "t: rank 1 on b lost events, so verdicts on it may be missing."
              page_url: http://b:1/?job=t
              runbook: docs/alerts.md#rankwatchdroppedevents
      - {alertname: RankwatchCheckpointFailed, eval_time: 12m}
      - {alertname: RankwatchDroppedEvents, eval_time: 12m}

  - name: a sidecar goes down, and so does a target that is no sidecar
    interval: 15s
    input_series:
      - series: rankwatch_sidecar_info{job="r", instance="b:1", host="b"}
        values: 1 1 stale
      - series: up{job="r", instance="b:1"}
        values: 1 1 0x40
      - series: up{job="node", instance="b:2"}
        values: 0x40
    alert_rule_test:
      - {alertname: RankwatchSidecarDown, eval_time: 2m}
      - alertname: RankwatchSidecarDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {job: r, instance: "b:1", host: b, severity: warning}
            exp_annotations:
              summary: "The sidecar on b does not answer, so no job or rank there is watched."
              page_url: http://b:1/
              runbook: docs/alerts.md#rankwatchsidecardown

  - name: a sidecar cannot save, and later its checks fail
    interval: 15s
    input_series:
      - series: rankwatch_sidecar_info{instance="b:1", host="b"}
        values: 1x80
      - series: rankwatch_sidecar_store_healthy{instance="b:1"}
        values: 1 0 0 1x40
      - series: rankwatch_sidecar_check_errors_total{instance="b:1"}
        values: 0x12 1x20
    alert_rule_test:
      - alertname: RankwatchSidecarUnhealthy
        eval_time: 30s
        exp_alerts:
          - exp_labels: {instance: "b:1", host: b, severity: warning}
            exp_annotations:
              summary: "The sidecar on b cannot save incidents, or its checks fail on some job."
              page_url: http://b:1/
              runbook: docs/alerts.md#rankwatchsidecarunhealthy
      - {alertname: RankwatchSidecarUnhealthy, eval_time: 2m}
      - alertname: RankwatchSidecarUnhealthy
        eval_time: 4m
        exp_alerts:
          - exp_labels: {instance: "b:1", host: b, severity: warning}
            exp_annotations:
              summary: "The sidecar on b cannot save incidents, or its checks fail on some job."
              page_url: http://b:1/
              runbook: docs/alerts.md#rankwatchsidecarunhealthy

  - name: only hardware that explains a fault is an alert
    interval: 15s
    input_series:
      - series: rankwatch_incident_hardware_event{instance="a:1", training_job="t", kind="stuck", host="b", rank="1", device="GPU-1", event="xid", xid="79", points_at="hardware"}
        values: _ _ 1x20
      - series: rankwatch_incident_hardware_event{instance="a:1", training_job="u", kind="stuck", host="b", device="mlx5_0:1", event="port_down", points_at="hardware"}
        values: _ _ 1x20
      - series: rankwatch_incident_hardware_event{instance="a:1", training_job="t", kind="exited", host="a", rank="0", device="GPU-0", event="xid", xid="31", points_at="code"}
        values: 1x20
      - series: rankwatch_incident_hardware_event{instance="a:1", training_job="t", kind="stuck", host="a", device="mlx5_0:1", event="port_errors", points_at="neither"}
        values: 1x20
      - series: rankwatch_incident_hardware_event{instance="a:1", training_job="t", kind="straggler", host="a", rank="0", device="GPU-0", event="throttled", points_at="hardware"}
        values: 1x20
    alert_rule_test:
      - {alertname: RankwatchHardwareFault, eval_time: 15s}
      - alertname: RankwatchHardwareFault
        eval_time: 30s
        exp_alerts:
          - exp_labels: {instance: "a:1", training_job: t, host: b, device: GPU-1, event: xid, xid: "79", severity: critical}
            exp_annotations:
              summary: "t: GPU-1 on b reported xid 79, which explains an incident."
              page_url: http://a:1/incidents/latest?job=t
              runbook: docs/alerts.md#rankwatchhardwarefault
          - exp_labels: {instance: "a:1", training_job: u, host: b, device: "mlx5_0:1", event: port_down, severity: critical}
            exp_annotations:
              summary: "u: mlx5_0:1 on b reported port_down, which explains an incident."
              page_url: http://a:1/incidents/latest?job=u
              runbook: docs/alerts.md#rankwatchhardwarefault

  - name: an expected wait raises nothing until its limit has passed
    interval: 15s
    input_series:
      - series: rankwatch_rank_info{instance="b:1", training_job="t", rank="1", host="b"}
        values: 1x160
      - series: rankwatch_job_running{instance="a:1", training_job="t"}
        values: 1x160
      - series: rankwatch_job_running{instance="b:1", training_job="t"}
        values: 1x160
      - series: rankwatch_last_started_sequence{instance="a:1", training_job="t", rank="0", group="0"}
        values: 8x160
      - series: rankwatch_last_started_sequence{instance="b:1", training_job="t", rank="1", group="0"}
        values: 7x160
      - series: rankwatch_sequence_lag{instance="b:1", training_job="t", rank="1", group="0"}
        values: 0x160
      # One host's word is enough, and another job's counts for nothing.
      - series: rankwatch_job_expecting{instance="a:1", training_job="t"}
        values: 1x80 0x80
      - series: rankwatch_job_expecting{instance="b:1", training_job="t"}
        values: 0x160
      - series: rankwatch_job_expecting{instance="b:1", training_job="other"}
        values: 1x160
    alert_rule_test:
      - {alertname: RankwatchLaggingRank, eval_time: 20m}
      - {alertname: RankwatchSilentJob, eval_time: 20m}
      - alertname: RankwatchLaggingRank
        eval_time: 23m
        exp_alerts:
          - exp_labels: {instance: "b:1", training_job: t, rank: "1", host: b, severity: warning}
            exp_annotations:
              summary: "t: rank 1 on b is behind its group by 1 and waits for nobody."
              page_url: http://b:1/?job=t
              runbook: docs/alerts.md#rankwatchlaggingrank
      - alertname: RankwatchSilentJob
        eval_time: 32m
        exp_alerts:
          - exp_labels: {training_job: t, severity: warning}
            exp_annotations:
              summary: "t: no rank has communicated for over 10m. Start with rank 1 on b."
              page_url: http://b:1/?job=t
              runbook: docs/alerts.md#rankwatchsilentjob

  - name: a suspended job is not silent, and none of its ranks lags
    interval: 15s
    input_series:
      - series: rankwatch_job_running{instance="a:1", training_job="t"}
        values: 1x160
      - series: rankwatch_rank_info{instance="b:1", training_job="t", rank="1", host="b"}
        values: 1x160
      - series: rankwatch_last_started_sequence{instance="a:1", training_job="t", rank="0", group="0"}
        values: 8x160
      - series: rankwatch_last_started_sequence{instance="b:1", training_job="t", rank="1", group="0"}
        values: 7x160
      - series: rankwatch_job_running{instance="b:1", training_job="t"}
        values: 1x160
      - series: rankwatch_sequence_lag{instance="b:1", training_job="t", rank="1", group="0"}
        values: 0x160
      - series: rankwatch_job_suspended{instance="a:1", training_job="t"}
        values: 1x80 0x80
    alert_rule_test:
      - {alertname: RankwatchLaggingRank, eval_time: 20m}
      - {alertname: RankwatchSilentJob, eval_time: 20m}
      - alertname: RankwatchLaggingRank
        eval_time: 23m
        exp_alerts:
          - exp_labels: {instance: "b:1", training_job: t, rank: "1", host: b, severity: warning}
            exp_annotations:
              summary: "t: rank 1 on b is behind its group by 1 and waits for nobody."
              page_url: http://b:1/?job=t
              runbook: docs/alerts.md#rankwatchlaggingrank

  - name: a slowdown must last, and raises only its own alert
    interval: 15s
    input_series:
      - series: rankwatch_sidecar_info{instance="b:1", host="b"}
        values: 1x80
      - series: rankwatch_open_incidents{instance="b:1", training_job="t", kind="slowdown", severity="warning"}
        values: 1x80
      - series: rankwatch_job_expecting{instance="b:1", training_job="t"}
        values: 0x15 1x3 0x60
      - series: rankwatch_open_incidents{instance="b:1", training_job="evaluates", kind="slowdown", severity="warning"}
        values: 1x80
      - series: rankwatch_job_expecting{instance="b:1", training_job="evaluates"}
        values: 0x4 1x76
    alert_rule_test:
      - {alertname: RankwatchSlowdown, eval_time: 9m}
      - {alertname: RankwatchNoCulprit, eval_time: 11m}
      - alertname: RankwatchSlowdown
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: "b:1", training_job: t, kind: slowdown, severity: warning}
            exp_annotations:
              summary: "t: steps have been slower than before for over 10m, and no one rank is the cause."
              page_url: http://b:1/incidents/latest?job=t
              runbook: docs/alerts.md#rankwatchslowdown

  - name: a pause holds back the alerts from metrics alone, until it is over
    interval: 15s
    input_series:
      - series: rankwatch_rank_info{instance="b:1", training_job="t", rank="1", host="b"}
        values: 1x160
      - series: rankwatch_job_running{instance="b:1", training_job="t"}
        values: 1x160
      - series: rankwatch_last_started_sequence{instance="a:1", training_job="t", rank="0", group="0"}
        values: 8x160
      - series: rankwatch_last_started_sequence{instance="b:1", training_job="t", rank="1", group="0"}
        values: 7x160
      - series: rankwatch_sequence_lag{instance="b:1", training_job="t", rank="1", group="0"}
        values: 0x160
      - series: rankwatch_job_paused{instance="a:1", training_job="t"}
        values: 1x80 0x80
    alert_rule_test:
      - {alertname: RankwatchLaggingRank, eval_time: 20m}
      - {alertname: RankwatchSilentJob, eval_time: 20m}
      - alertname: RankwatchLaggingRank
        eval_time: 23m
        exp_alerts:
          - exp_labels: {instance: "b:1", training_job: t, rank: "1", host: b, severity: warning}
            exp_annotations:
              summary: "t: rank 1 on b is behind its group by 1 and waits for nobody."
              page_url: http://b:1/?job=t
              runbook: docs/alerts.md#rankwatchlaggingrank

  - name: a start holds back the alerts from metrics alone, until it is over
    interval: 15s
    input_series:
      - series: rankwatch_rank_info{instance="b:1", training_job="t", rank="1", host="b"}
        values: 1x160
      - series: rankwatch_job_running{instance="b:1", training_job="t"}
        values: 1x160
      - series: rankwatch_last_started_sequence{instance="a:1", training_job="t", rank="0", group="0"}
        values: 8x160
      - series: rankwatch_last_started_sequence{instance="b:1", training_job="t", rank="1", group="0"}
        values: 7x160
      - series: rankwatch_sequence_lag{instance="b:1", training_job="t", rank="1", group="0"}
        values: 0x160
      - series: rankwatch_job_starting{instance="a:1", training_job="t"}
        values: 1x80 0x80
    alert_rule_test:
      - {alertname: RankwatchLaggingRank, eval_time: 20m}
      - {alertname: RankwatchSilentJob, eval_time: 20m}
      - alertname: RankwatchLaggingRank
        eval_time: 23m
        exp_alerts:
          - exp_labels: {instance: "b:1", training_job: t, rank: "1", host: b, severity: warning}
            exp_annotations:
              summary: "t: rank 1 on b is behind its group by 1 and waits for nobody."
              page_url: http://b:1/?job=t
              runbook: docs/alerts.md#rankwatchlaggingrank

  - name: a server is never silent, but can be slow between its waits for requests
    interval: 15s
    input_series:
      - series: rankwatch_job_running{instance="b:1", training_job="t"}
        values: 1x160
      - series: rankwatch_job_serving{instance="b:1", training_job="t"}
        values: 1x160
      - series: rankwatch_job_paused{instance="b:1", training_job="t"}
        values: 1x60 0x100
      - series: rankwatch_open_incidents{instance="b:1", training_job="t", kind="slowdown", severity="warning"}
        values: 1x60
      - series: rankwatch_job_paused{instance="b:1", training_job="evaluates"}
        values: 0x4 1x56
      - series: rankwatch_open_incidents{instance="b:1", training_job="evaluates", kind="slowdown", severity="warning"}
        values: 1x60
    alert_rule_test:
      - {alertname: RankwatchSilentJob, eval_time: 39m}
      - alertname: RankwatchSlowdown
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: "b:1", training_job: t, kind: slowdown, severity: warning}
            exp_annotations:
              summary: "t: steps have been slower than before for over 10m, and no one rank is the cause."
              page_url: http://b:1/incidents/latest?job=t
              runbook: docs/alerts.md#rankwatchslowdown
