# TensorRT-LLM's DefaultADPRouter: the longest prompt first, to the rank with the fewest tokens.
order: longest
count_pinned_tokens: false
filters:
  fair_share: {multiplier: 1}
costs:
  context_tokens: {weight: 1}
picker:
  lowest: {ties: [active_requests]}
