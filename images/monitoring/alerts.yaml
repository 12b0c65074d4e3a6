# Prometheus rules. For the Prometheus operator, put `groups` under a PrometheusRule's `spec`.
groups:
  - name: paceline
    rules:
      - alert: PacelineJobStalled
        expr: paceline_job_progress_age_seconds > 15 * 60
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job_name }} has made no progress for {{ $value | humanizeDuration }}"
      - alert: PacelineJobWaiting
        expr: paceline_job_size - paceline_job_machines_joined > 0 and ignoring (phase) paceline_job_phase{phase="waiting"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} is waiting for {{ $value }} of its machines"
      - alert: PacelineMachineSetAside
        expr: paceline_job_machines_set_aside > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} holds {{ $value }} of its machines unused, for {{ $labels.reason }}"
      - alert: PacelineJobRestarting
        expr: increase(paceline_job_restarts_total[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} keeps restarting"
      - alert: PacelineJobOutOfRestarts
        expr: |
          paceline_job_restarts_left == 0 and paceline_job_restarts_total > 0
            and ignoring (phase) paceline_job_phase{phase="running"} == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} has no restart left"
      # A leader exits once it has been scraped with its failure, so there may be only one such sample.
      - alert: PacelineJobFailed
        expr: max_over_time(paceline_job_phase{phase="failed"}[15m]) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job_name }} has failed"
      - alert: PacelineLowGoodput
        expr: |
          paceline_job_goodput_ratio < 0.8 and sum without (activity) (paceline_job_time_seconds) > 2 * 3600
            and ignoring (phase) paceline_job_phase{phase="running"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} has trained for only {{ $value | humanizePercentage }} of its time"
      - alert: PacelineWorkAtRisk
        expr: paceline_job_time_at_risk_seconds > 2 * 3600
        labels: {severity: warning}
        annotations:
          summary: "A fault would cost {{ $labels.job_name }} {{ $value | humanizeDuration }} of work"
      # An embedded coordinator cannot report its own loss.
      - alert: PacelineCoordinatorAway
        expr: count by (namespace, job_name) (paceline_agent_connected == 0 unless ignoring (state) paceline_agent_state{state="finished"} == 1)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} of the machines of {{ $labels.job_name }} cannot reach its coordinator"
      - alert: PacelineMemoryNearLimit
        expr: paceline_agent_memory_used_bytes / paceline_agent_memory_limit_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Machine {{ $labels.machine }} of {{ $labels.job_name }} uses {{ $value | humanizePercentage }} of its memory"
      - alert: PacelineGpuErrors
        expr: paceline_agent_gpu_uncorrected_errors > 0
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} of machine {{ $labels.machine }} of {{ $labels.job_name }} has uncorrected memory errors"
      # It ends a day after the node's last incident, as when the node has been drained or mended.
      - alert: PacelineNodeSuspect
        expr: paceline_node_suspect == 1 and paceline_node_incident_age_seconds < 24 * 3600
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.node_name }} has a bad GPU, or troubles one job after another; see `paceline nodes`"
      - alert: PacelineHistoryFailing
        expr: paceline_coordinator_history_failing == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The coordinator cannot write its history; its log says why
