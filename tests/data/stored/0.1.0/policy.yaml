preset: least-load
order: longest
max_active: 64
max_hold: 250ms
waves: true
max_backlog: 2s
match_gate: 0.1
warm_up: true
count_pinned_tokens: false
conversations: {max_sessions: 1000, hold_above_tokens: 4096}
filters:
  fair_share: {multiplier: 3}
  kv_headroom: {max_usage: 0.8}
  load_bound: {factor: 1.5, slack: 2}
costs:
  active_requests: {weight: 2}
  active_tokens: {weight: 3}
  context_tokens: {weight: 4}
  kv_usage: {weight: 5}
  load_share: {weight: 6}
  prefill_seconds: {weight: 7, tokens_per_s: 10000}
  prefill_times_batch: {weight: 8}
  queue_seconds: {weight: 9, tokens_per_s: 20000}
  queue_share: {weight: 10}
  queued_prefill_tokens: {weight: 11}
  resident_tokens: {weight: 12}
  seconds: {weight: 13}
  uncached_share: {weight: 14}
  uncached_tokens: {weight: 15}
picker:
  threshold: {min_match: 0.5, max_spread: 32, max_ratio: 2}
