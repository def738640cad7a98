# Prometheus rules. The thresholds are starting points: set them to your own objectives.
groups:
  - name: adp-router
    rules:
      - alert: AdpPoolDown
        # Each pool has the first series, also when discovery has left it no ranks.
        expr: |
          adp_waiting_requests unless on (job, instance, pool) adp_rank_healthy == 1
            unless on (job, instance, pool) min by (job, instance, pool) (adp_rank_suspended) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no healthy rank in pool {{ $labels.pool }}."
      - alert: AdpRequestsFail
        expr: |
          sum by (job, pool) (
            rate(adp_requests_total{status=~"5.."}[5m]) or rate(adp_requests_total{ended_by=~"upstream|timeout"}[5m])
          ) / sum by (job, pool) (rate(adp_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests of pool {{ $labels.pool }} fail or are cut short."
      - alert: AdpRanksDown
        expr: count by (job, pool) (min by (job, pool, rank) (adp_rank_healthy + adp_rank_suspended) == 0)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} rank(s) of pool {{ $labels.pool }} are down or ejected."
      - alert: AdpRequestsWait
        # Those that have waited out a pause stay in the rate for five minutes.
        expr: |
          histogram_quantile(0.9, sum by (job, pool, le) (rate(adp_hold_seconds_bucket[5m]))) > 5
            unless on (job, pool) min by (job, pool) (max_over_time(adp_rank_suspended[6m])) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of the requests of pool {{ $labels.pool }} wait over 5 s for a rank. Add capacity."
      - alert: AdpPredictionsDrift
        expr: adp_audit_route_drift == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The cache predictions of pool {{ $labels.pool }} on {{ $labels.route }} are wrong. The status page says why."
      - alert: AdpPinIgnored
        expr: adp_audit_pin_ignored == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "An engine of pool {{ $labels.pool }} runs requests on other ranks than chosen. Run adp-router doctor."
      - alert: AdpProbesFail
        expr: |
          sum by (job, pool, endpoint) (rate(adp_probe_failures_total[5m]))
            / on (job, pool) group_left sum by (job, pool) (rate(adp_placements_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the probes of {{ $labels.endpoint }} get no usable answer."
      - alert: AdpFallbacks
        expr: |
          sum by (job, pool, reason) (rate(adp_fallbacks_total[5m]))
            / on (job, pool) group_left sum by (job, pool) (rate(adp_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the requests of pool {{ $labels.pool }} are placed by load alone: {{ $labels.reason }}."
      - alert: AdpRequestsRunWhole
        # The other outcomes are harmless: paired, cheaper, arm, unsplittable and ended_in_prefill.
        expr: |
          sum by (job, pool, outcome) (rate(adp_pairs_total{outcome=~"no_transfer|transfer_failed|no_prefill|no_decode"}[5m]))
            / on (job, pool) group_left sum by (job, pool) (rate(adp_pairs_total[5m])) > 0.02
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 2% of the requests of split pool {{ $labels.pool }} run on one rank: {{ $labels.outcome }}. Run adp-router doctor."
      - alert: AdpEventGaps
        expr: sum by (job, pool) (increase(adp_kv_events_total{outcome="gap"}[30m])) > 2
        labels: {severity: warning}
        annotations:
          summary: "KV events of pool {{ $labels.pool }} keep being lost. Check the engines' replay sockets."
      - alert: AdpLoopLags
        expr: histogram_quantile(0.9, rate(adp_loop_lag_seconds_bucket[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.process }} of {{ $labels.instance }} is short of CPU. Add workers or routers."
      - alert: AdpMirrorFull
        expr: rate(adp_mirror_evicted_blocks_total[10m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} forgets blocks for want of memory. Raise limits.mirror_memory."
      - alert: AdpBuffersFull
        expr: adp_buffered_bodies_bytes / adp_buffered_bodies_budget_bytes > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Request bodies nearly fill limits.buffered_bodies on {{ $labels.instance }}."
      - alert: AdpReloadRefused
        expr: adp_reload_refused == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused a new configuration, and runs the old one. Its log says why."
