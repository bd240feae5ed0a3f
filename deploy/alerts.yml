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
            {{- if eq $labels.reason "sequences" -}}
            The limit is sequences per pass: raise --max-num-seqs.
            {{- end }}
            {{- if eq $labels.reason "tokens" -}}
            The limit is tokens per pass: raise --max-num-batched-tokens.
            {{- end }}
            {{- if eq $labels.reason "kv_cache" -}}
            The limit is the KV cache: raise --kv-cache-memory or --gpu-memory-utilization.
            {{- end }}
            {{- if eq $labels.reason "adapter_memory" -}}
            The limit is room for adapters: raise --adapter-memory, --adapter-host-memory or --max-loras, whichever is full.
            {{- end }}
            {{- if eq $labels.reason "adapter_loading" -}}
            The limit is loading adapters: raise --adapter-host-memory, or --pin the adapters that must stay warm.
            {{- end }}

      - alert: LoraplexQueueFull
        expr: |
          sum by (instance, reason) (
            rate(loraplex_requests_refused_total{reason=~"queue|adapter_queue"}[5m])
          ) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.reason }} limit keeps answering 429 on {{ $labels.instance }}."
          description: >-
            {{- if eq $labels.reason "queue" -}}
            The limit is the queue: raise --max-queue, or add a replica.
            {{- end }}
            {{- if eq $labels.reason "adapter_queue" -}}
            The limit is one adapter's queue: raise --max-queue-per-adapter, which is half of --max-queue unless it is set.
            {{- end }}
            loraplex_requests_refused_total says whose requests they are.

      - alert: LoraplexUnavailable
        expr: |
          sum by (instance) (rate(loraplex_http_responses_total{status="503"}[5m]))
            / sum by (instance) (rate(loraplex_http_responses_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of responses are 503 on {{ $labels.instance }}."
          description: Its /dashboard shows the latest one's message, which gives the cause.

      - alert: LoraplexSlowFirstToken
        expr: |
          histogram_quantile(0.99, rate(loraplex_time_to_first_token_seconds_bucket[5m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p99 first token takes {{ $value | humanizeDuration }} on {{ $labels.instance }}."
          description: >-
            loraplex_admission_blocked_total says what requests wait for, and loraplex_wait_seconds
            whose they are.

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
