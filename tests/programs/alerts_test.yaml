# For `promtool test rules`. Each alert has a series that fires it, and a near miss that does not.
rule_files: [../../images/monitoring/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'paceline_job_progress_age_seconds{job_name="a"}', values: 0+60x20}
      - {series: 'paceline_job_progress_age_seconds{job_name="b"}', values: 600x20}
    alert_rule_test:
      - {alertname: PacelineJobStalled, eval_time: 15m}
      - alertname: PacelineJobStalled
        eval_time: 16m
        exp_alerts: [{exp_labels: {job_name: a, severity: critical}, exp_annotations: {summary: a has made no progress for 16m 0s}}]
  - interval: 1m
    input_series:
      - {series: 'paceline_job_size{job_name="a"}', values: 8x20}
      - {series: 'paceline_job_machines_joined{job_name="a"}', values: 6x20}
      - {series: 'paceline_job_phase{job_name="a",phase="waiting"}', values: 1x20}
      - {series: 'paceline_job_size{job_name="done"}', values: 8x20}
      - {series: 'paceline_job_machines_joined{job_name="done"}', values: 6x20}
      - {series: 'paceline_job_phase{job_name="done",phase="waiting"}', values: 0x20}
    alert_rule_test:
      - {alertname: PacelineJobWaiting, eval_time: 14m}
      - alertname: PacelineJobWaiting
        eval_time: 15m
        exp_alerts: [{exp_labels: {job_name: a, severity: warning}, exp_annotations: {summary: a is waiting for 2 of its machines}}]
  - interval: 1m
    input_series:
      - {series: 'paceline_job_restarts_total{job_name="a"}', values: 0x20 1 2 3x10}
      - {series: 'paceline_job_restarts_left{job_name="a"}', values: 3x20 2 1 0x10}
      - {series: 'paceline_job_phase{job_name="a",phase="running"}', values: 1x30 0 0}
      - {series: 'paceline_job_phase{job_name="a",phase="failed"}', values: 0x30 1 1}
      - {series: 'paceline_job_restarts_total{job_name="no-budget"}', values: 0x32}
      - {series: 'paceline_job_restarts_left{job_name="no-budget"}', values: 0x32}
      - {series: 'paceline_job_phase{job_name="no-budget",phase="running"}', values: 1x32}
    alert_rule_test:
      - {alertname: PacelineJobRestarting, eval_time: 22m}
      - alertname: PacelineJobRestarting
        eval_time: 30m
        exp_alerts: [{exp_labels: {job_name: a, severity: warning}, exp_annotations: {summary: a keeps restarting}}]
      - alertname: PacelineJobOutOfRestarts
        eval_time: 30m
        exp_alerts: [{exp_labels: {job_name: a, severity: warning}, exp_annotations: {summary: a has no restart left}}]
      - {alertname: PacelineJobOutOfRestarts, eval_time: 31m}
      - {alertname: PacelineJobFailed, eval_time: 30m}
      - alertname: PacelineJobFailed
        eval_time: 31m
        exp_alerts: [{exp_labels: {job_name: a, phase: failed, severity: critical}, exp_annotations: {summary: a has failed}}]
  - interval: 1m
    input_series:
      - {series: 'paceline_job_goodput_ratio{job_name="a"}', values: 0.5x140}
      - {series: 'paceline_job_time_seconds{job_name="a",activity="running"}', values: 0+30x140}
      - {series: 'paceline_job_time_seconds{job_name="a",activity="recovering"}', values: 0+30x140}
      - {series: 'paceline_job_phase{job_name="a",phase="running"}', values: 1x140}
    alert_rule_test:
      - {alertname: PacelineLowGoodput, eval_time: 2h}
      - alertname: PacelineLowGoodput
        eval_time: 2h20m
        exp_alerts: [{exp_labels: {job_name: a, severity: warning}, exp_annotations: {summary: a has trained for only 50% of its time}}]
  - interval: 1m
    input_series:
      - {series: 'paceline_agent_connected{job_name="a",machine="1"}', values: 0x10}
      - {series: 'paceline_agent_connected{job_name="a",machine="2"}', values: 0x10}
      - {series: 'paceline_agent_connected{job_name="parked",machine="1"}', values: 0x10}
      - {series: 'paceline_agent_state{job_name="parked",machine="1",state="finished"}', values: 1x10}
      - {series: 'paceline_agent_memory_used_bytes{job_name="a",machine="1"}', values: 95x10}
      - {series: 'paceline_agent_memory_limit_bytes{job_name="a",machine="1"}', values: 100x10}
      - {series: 'paceline_agent_memory_used_bytes{job_name="a",machine="2"}', values: 85x10}
      - {series: 'paceline_agent_memory_limit_bytes{job_name="a",machine="2"}', values: 100x10}
      - {series: 'paceline_agent_gpu_uncorrected_errors{job_name="a",machine="1",gpu="3"}', values: 0x5 2x5}
      - {series: 'paceline_job_machines_set_aside{job_name="a",reason="check"}', values: 0x5 1x5}
      - {series: 'paceline_job_time_at_risk_seconds{job_name="a"}', values: 7200x5 10800x5}
    alert_rule_test:
      - {alertname: PacelineWorkAtRisk, eval_time: 5m}
      - alertname: PacelineWorkAtRisk
        eval_time: 6m
        exp_alerts:
          - {exp_labels: {job_name: a, severity: warning}, exp_annotations: {summary: A fault would cost a 3h 0m 0s of work}}
      - {alertname: PacelineMachineSetAside, eval_time: 5m}
      - alertname: PacelineMachineSetAside
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job_name: a, reason: check, severity: warning}
            exp_annotations: {summary: "a holds 1 of its machines unused, for check"}
      - alertname: PacelineCoordinatorAway
        eval_time: 10m
        exp_alerts:
          - {exp_labels: {job_name: a, severity: warning}, exp_annotations: {summary: 2 of the machines of a cannot reach its coordinator}}
      - alertname: PacelineMemoryNearLimit
        eval_time: 10m
        exp_alerts:
          - {exp_labels: {job_name: a, machine: "1", severity: warning}, exp_annotations: {summary: Machine 1 of a uses 95% of its memory}}
      - {alertname: PacelineGpuErrors, eval_time: 5m}
      - alertname: PacelineGpuErrors
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job_name: a, machine: "1", gpu: "3", severity: critical}
            exp_annotations: {summary: GPU 3 of machine 1 of a has uncorrected memory errors}
  - interval: 1m
    input_series:
      - {series: 'paceline_node_suspect{node_name="bad"}', values: 1x10}
      - {series: 'paceline_node_incident_age_seconds{node_name="bad"}', values: 60x10}
      - {series: 'paceline_node_suspect{node_name="mended"}', values: 1x10}
      - {series: 'paceline_node_incident_age_seconds{node_name="mended"}', values: 90000x10}
      - {series: 'paceline_node_suspect{node_name="unlucky"}', values: 0x10}
      - {series: 'paceline_node_incident_age_seconds{node_name="unlucky"}', values: 60x10}
      - {series: paceline_coordinator_history_failing, values: 1x10}
    alert_rule_test:
      - alertname: PacelineNodeSuspect
        eval_time: 1m
        exp_alerts:
          - exp_labels: {node_name: bad, severity: warning}
            exp_annotations: {summary: "Node bad has a bad GPU, or troubles one job after another; see `paceline nodes`"}
      - {alertname: PacelineHistoryFailing, eval_time: 9m}
      - alertname: PacelineHistoryFailing
        eval_time: 10m
        exp_alerts:
          - {exp_labels: {severity: warning}, exp_annotations: {summary: The coordinator cannot write its history; its log says why}}
