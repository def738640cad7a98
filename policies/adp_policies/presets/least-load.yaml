# The rank with the fewest active requests.
costs:
  active_requests: {weight: 1}
picker:
  lowest: {ties: [active_tokens, rotation]}
