# TensorRT-LLM's KVCacheAwareADPRouter.
order: prefix
match_gate: 0.1
warm_up: false
filters:
  fair_share: {multiplier: 2}
costs:
  uncached_tokens: {weight: 1}
  load_share: {weight: 1}
picker:
  lowest: {ties: [active_tokens, shuffle]}
