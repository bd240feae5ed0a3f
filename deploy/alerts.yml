# Prometheus alert rules. The first expects the scrape job to be named loraplex.
groups:
  - name: loraplex
    rules:
      - alert: LoraplexDown
        expr: up{job="loraplex"} == 0 or loraplex_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has not been ready for five minutes."
          description: Its log ends with the cause. A scrape also fails without the API key.

      - alert: LoraplexErrors
        expr: |
          sum by (instance) (rate(loraplex_requests_total{outcome="error"}[5m]))
            / sum by (instance) (rate(loraplex_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail on {{ $labels.instance }}."
          description: Look in its log for requests whose outcome is error.

      - alert: LoraplexNotBatching
        expr: |
          rate(loraplex_step_requests_sum[5m]) / rate(loraplex_step_requests_count[5m]) < 1.2
            and avg_over_time(loraplex_requests_waiting[5m]) > 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} serves requests one at a time while others wait."
          description: Run `loraplex doctor` against it; it names the limit and the flag.

      - alert: LoraplexAdmissionBlocked
        expr: |
          rate(loraplex_admission_blocked_total[5m])
            / ignoring (reason) group_left rate(loraplex_step_requests_count[5m]) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.reason }} limit holds requests back on {{ $labels.instance }}."
          description: >-
            Add a replica, or raise the limit: sequences is --max-num-seqs, tokens is
            --max-num-batched-tokens, kv_cache is --kv-cache-memory, adapter_memory is
            --adapter-memory or --max-loras, adapter_loading is --adapter-host-memory.

      - alert: LoraplexQueueFull
        expr: rate(loraplex_http_responses_total{status="429"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps turning requests away with 429."
          description: Add a replica, or find the model that floods it in loraplex_requests_total.

      - alert: LoraplexSlowFirstToken
        expr: |
          histogram_quantile(0.99, rate(loraplex_time_to_first_token_seconds_bucket[5m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p99 first token takes {{ $value | humanizeDuration }} on {{ $labels.instance }}."
          description: loraplex_admission_blocked_total says what requests wait for.

      - alert: LoraplexAdaptersReadFromDisk
        expr: |
          rate(loraplex_adapter_cache_misses_total{tier="host"}[15m])
            / on (instance) sum by (instance) (rate(loraplex_requests_total[15m])) > 0.2
            and on (instance) rate(loraplex_adapter_cache_evictions_total{tier="host"}[15m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests wait for the disk on {{ $labels.instance }}."
          description: Raise --adapter-host-memory, or have the balancer route by model.

      - alert: LoraplexAdapterRefused
        expr: increase(loraplex_adapter_load_failures_total[15m]) > 0
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} refused an adapter's files."
          description: GET /v1/adapters gives the adapter and the reason.
