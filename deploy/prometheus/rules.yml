groups:
  - name: briskgate.records
    rules:
      # Cache hits are left out, so that they cannot hide slow generations.
      - record: job_model:briskgate_time_to_first_token_seconds:p95_5m
        expr: >-
          histogram_quantile(0.95, sum by (job, model, le)
          (rate(briskgate_time_to_first_token_seconds_bucket{cache!~"hit|semantic"}[5m])))
      - record: job_model:briskgate_inter_token_latency_seconds:p95_5m
        expr: >-
          histogram_quantile(0.95, sum by (job, model, le)
          (rate(briskgate_inter_token_latency_seconds_bucket[5m])))
      - record: job_model:briskgate_e2e_request_latency_seconds:p95_5m
        expr: >-
          histogram_quantile(0.95, sum by (job, model, le)
          (rate(briskgate_e2e_request_latency_seconds_bucket{cache!~"hit|semantic"}[5m])))
      - record: job:briskgate_requests_failed:ratio_5m
        expr: >-
          sum by (job) (rate(briskgate_requests_total{outcome="failed"}[5m]))
          / sum by (job) (rate(briskgate_requests_total[5m]))
      # A tenant over its own rate limit or budget says nothing about capacity.
      - record: job_model:briskgate_requests_shed:ratio_5m
        expr: >-
          sum by (job, model) (rate(briskgate_requests_shed_total{reason!~"rate_limit_exceeded|.*_budget_.*"}[5m]))
          / sum by (job, model) (rate(briskgate_requests_total[5m]))
      - record: job_model:briskgate_num_requests_waiting:avg_2m
        expr: sum by (job, model) (avg_over_time(briskgate_num_requests_waiting[2m]))

  - name: briskgate.alerts
    rules:
      - alert: BriskgateP95OverTarget
        expr: >-
          job_model:briskgate_time_to_first_token_seconds:p95_5m
          > max by (job, model) (briskgate_p95_target_seconds)
        for: 7m # longer than the window, in which one slow request could otherwise fire it
        labels: {severity: warning}
        annotations:
          summary: The first-token p95 of {{ $labels.model }} is over its target.
          action: Find the tallest stage on the dashboard. For queue add replicas; for prefill shorten prompts.
      - alert: BriskgateErrors
        expr: job:briskgate_requests_failed:ratio_5m > 0.02
        for: 7m
        labels: {severity: critical}
        annotations:
          summary: Over 2% of requests are failing.
          action: Search the log for outcome "failed". Each line has the error's code and cause.
      - alert: BriskgateShedding
        expr: job_model:briskgate_requests_shed:ratio_5m > 0.05
        for: 7m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of requests for {{ $labels.model }} are refused for load.
          action: Add replicas, or give the model a lighter fallback.
      - alert: BriskgateQueueGrowing
        expr: >-
          job_model:briskgate_num_requests_waiting:avg_2m
          > 4 + job_model:briskgate_num_requests_waiting:avg_2m offset 5m
        for: 7m
        labels: {severity: warning}
        annotations:
          summary: The queue for {{ $labels.model }} keeps growing.
          action: Add replicas. If KV use is near 100%, raise --kv-cache-mb first.
      - alert: BriskgateWorkerFlapping
        expr: increase(briskgate_worker_restarts_total[10m]) > 2.5
        labels: {severity: critical}
        annotations:
          summary: Workers of {{ $labels.model }} keep dying on {{ $labels.instance }}.
          action: The log says how each ended. "Killed" is most often the memory limit, so raise it or lower --kv-cache-mb.
      - alert: BriskgateRedisDown
        expr: min by (job, role) (briskgate_redis_up) == 0
        for: 1m
        labels: {severity: '{{ if eq $labels.role "history" }}critical{{ else }}warning{{ end }}'}
        annotations:
          summary: The {{ $labels.role }} Redis does not answer.
          action: Restore Redis or the route to it. Gateways reconnect by themselves, and need no restart.
      - alert: BriskgateUpstreamDown
        expr: min by (job, model, upstream) (briskgate_upstream_up) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The upstream {{ $labels.upstream }} is out of use.
          action: The log has the cause. Check that server, and its key.
      - alert: BriskgateBudgetLow
        expr: max by (job, tenant, budget) (briskgate_budget_used_ratio) >= 0.8
        labels: {severity: warning}
        annotations:
          summary: The tenant {{ $labels.tenant }} has used {{ $value | humanizePercentage }} of its {{ $labels.budget }}.
          action: See who with `briskgate usage --group-by key`. A higher budget takes effect on a reload.
      - alert: BriskgateReloadFailed
        expr: briskgate_config_last_reload_successful == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The gateway {{ $labels.instance }} runs on older settings than its files have.
          action: The log and /status have the cause. Mend the file before the next restart, which it could stop.
      - alert: BriskgateDown
        expr: up{job=~".*briskgate.*"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The gateway {{ $labels.instance }} does not answer.
          action: Read the end of its log. A failed start gives the cause and the fix on the last line.
