# The cache_aware rule of SMG and vllm-router, at the defaults of their command lines.
costs:
  active_requests: {weight: 1}
picker:
  threshold: {min_match: 0.3, max_spread: 64, max_ratio: 1.5}
