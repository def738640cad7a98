# The default profile of llm-d's chart. It maximises scores from 0 to 1; each cost here is 1 less its score.
costs:
  uncached_share: {weight: 3}
  queue_share: {weight: 2}
  kv_usage: {weight: 2}
picker:
  lowest: {ties: [random]}
decode:
  costs:
    uncached_share: {weight: 2}
    queue_share: {weight: 1}
  picker:
    lowest: {ties: [random]}
