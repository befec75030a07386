# promtool test rules deploy/prometheus/rules.test.yml
# Each case has a series that must fire, and a near miss that must not.
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: slow misses fire, however many hits there are
    interval: 1m
    input_series:
      - {series: 'briskgate_p95_target_seconds{model="slow"}', values: 0.5x20}
      - {series: 'briskgate_time_to_first_token_seconds_bucket{model="slow",cache="hit",le="0.4"}', values: 0+9000x20}
      - {series: 'briskgate_time_to_first_token_seconds_bucket{model="slow",cache="hit",le="1.0"}', values: 0+9000x20}
      - {series: 'briskgate_time_to_first_token_seconds_bucket{model="slow",cache="hit",le="+Inf"}', values: 0+9000x20}
      - {series: 'briskgate_time_to_first_token_seconds_bucket{model="slow",cache="miss",le="0.4"}', values: 0+5x20}
      - {series: 'briskgate_time_to_first_token_seconds_bucket{model="slow",cache="miss",le="1.0"}', values: 0+10x20}
      - {series: 'briskgate_time_to_first_token_seconds_bucket{model="slow",cache="miss",le="+Inf"}', values: 0+10x20}
      - {series: 'briskgate_p95_target_seconds{model="patient"}', values: 2x20}
      - {series: 'briskgate_time_to_first_token_seconds_bucket{model="patient",cache="miss",le="1.0"}', values: 0+10x20}
      - {series: 'briskgate_time_to_first_token_seconds_bucket{model="patient",cache="miss",le="+Inf"}', values: 0+10x20}
      - {series: 'briskgate_p95_target_seconds{model="once"}', values: 0.5x20}
      - {series: 'briskgate_time_to_first_token_seconds_bucket{model="once",cache="miss",le="1.0"}', values: 0x3 1x16}
      - {series: 'briskgate_time_to_first_token_seconds_bucket{model="once",cache="miss",le="+Inf"}', values: 0x3 1x16}
    alert_rule_test:
      - eval_time: 11m
        alertname: BriskgateP95OverTarget
        exp_alerts:
          - exp_labels: {model: slow, severity: warning}
            exp_annotations:
              summary: The first-token p95 of slow is over its target.
              action: Find the tallest stage on the dashboard. For queue add replicas; for prefill shorten prompts.

  - name: failures fire, and clients' mistakes do not
    interval: 1m
    input_series:
      - {series: 'briskgate_requests_total{job="bad",outcome="completed"}', values: 0+95x20}
      - {series: 'briskgate_requests_total{job="bad",outcome="failed"}', values: 0+5x20}
      - {series: 'briskgate_requests_total{job="good",outcome="invalid"}', values: 0+99x20}
      - {series: 'briskgate_requests_total{job="good",outcome="failed"}', values: 0+1x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: BriskgateErrors
        exp_alerts:
          - exp_labels: {job: bad, severity: critical}
            exp_annotations:
              summary: Over 2% of requests are failing.
              action: Search the log for outcome "failed". Each line has the error's code and cause.

  - name: a full queue fires, and a rate limit does not
    interval: 1m
    input_series:
      - {series: 'briskgate_requests_total{model="full"}', values: 0+100x20}
      - {series: 'briskgate_requests_shed_total{model="full",reason="queue_full"}', values: 0+10x20}
      - {series: 'briskgate_requests_total{model="limited"}', values: 0+100x20}
      - {series: 'briskgate_requests_shed_total{model="limited",reason="rate_limit_exceeded"}', values: 0+50x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: BriskgateShedding
        exp_alerts:
          - exp_labels: {model: full, severity: warning}
            exp_annotations:
              summary: Over 5% of requests for full are refused for load.
              action: Add replicas, or give the model a lighter fallback.

  - name: a growing queue fires, and a steady one or a step does not
    interval: 1m
    input_series:
      - {series: 'briskgate_num_requests_waiting{model="growing"}', values: 0+3x20}
      - {series: 'briskgate_num_requests_waiting{model="steady"}', values: 30x20}
      - {series: 'briskgate_num_requests_waiting{model="step"}', values: 0x8 30x11}
    alert_rule_test:
      - eval_time: 17m
        alertname: BriskgateQueueGrowing
        exp_alerts:
          - exp_labels: {model: growing, severity: warning}
            exp_annotations:
              summary: The queue for growing keeps growing.
              action: Add replicas. If KV use is near 100%, raise --kv-cache-mb first.

  - name: three restarts fire, and two do not
    interval: 1m
    input_series:
      - {series: 'briskgate_worker_restarts_total{model="m",instance="a"}', values: 0x5 1 2 3x5}
      - {series: 'briskgate_worker_restarts_total{model="m",instance="b"}', values: 0x5 1 2 2x5}
    alert_rule_test:
      - eval_time: 12m
        alertname: BriskgateWorkerFlapping
        exp_alerts:
          - exp_labels: {model: m, instance: a, severity: critical}
            exp_annotations:
              summary: Workers of m keep dying on a.
              action: The log says how each ended. "Killed" is most often the memory limit, so raise it or lower --kv-cache-mb.

  - name: what stays down fires, and a blip does not
    interval: 1m
    input_series:
      - {series: 'briskgate_redis_up{role="history"}', values: 1 1 0 0 0 0}
      - {series: 'briskgate_redis_up{role="cache"}', values: 1 1 1 1 1 0}
      - {series: 'briskgate_upstream_up{model="m",upstream="http://a/v1"}', values: 1 1 0 0 0 0}
      - {series: 'briskgate_upstream_up{model="m",upstream="http://b/v1"}', values: 1 1 1 1 0 0}
      - {series: 'up{job="chat-briskgate",instance="a"}', values: 1 1 0 0 0 0}
      - {series: 'up{job="other",instance="b"}', values: 0x5}
      - {series: 'briskgate_config_last_reload_successful{instance="a"}', values: 1 1 0 0 0 0}
      - {series: 'briskgate_config_last_reload_successful{instance="b"}', values: 1 1 1 0 1 1}
    alert_rule_test:
      - eval_time: 5m
        alertname: BriskgateReloadFailed
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: The gateway a runs on older settings than its files have.
              action: The log and /status have the cause. Mend the file before the next restart, which it could stop.
      - eval_time: 5m
        alertname: BriskgateRedisDown
        exp_alerts:
          - exp_labels: {role: history, severity: critical}
            exp_annotations:
              summary: The history Redis does not answer.
              action: Restore Redis or the route to it. Gateways reconnect by themselves, and need no restart.
      - eval_time: 5m
        alertname: BriskgateUpstreamDown
        exp_alerts:
          - exp_labels: {model: m, upstream: "http://a/v1", severity: warning}
            exp_annotations:
              summary: The upstream http://a/v1 is out of use.
              action: The log has the cause. Check that server, and its key.
      - eval_time: 5m
        alertname: BriskgateDown
        exp_alerts:
          - exp_labels: {job: chat-briskgate, instance: a, severity: critical}
            exp_annotations:
              summary: The gateway a does not answer.
              action: Read the end of its log. A failed start gives the cause and the fix on the last line.

  - name: a budget warns from 80%
    interval: 1m
    input_series:
      - {series: 'briskgate_budget_used_ratio{tenant="shop",budget="spend_per_day"}', values: 0.79 0.8}
    alert_rule_test:
      - {eval_time: 0m, alertname: BriskgateBudgetLow, exp_alerts: []}
      - eval_time: 1m
        alertname: BriskgateBudgetLow
        exp_alerts:
          - exp_labels: {tenant: shop, budget: spend_per_day, severity: warning}
            exp_annotations:
              summary: The tenant shop has used 80% of its spend_per_day.
              action: See who with `briskgate usage --group-by key`. A higher budget takes effect on a reload.
