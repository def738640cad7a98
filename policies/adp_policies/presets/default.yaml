# Prices each rank in seconds, at the speeds learned from traffic. On lockstep ranks, prefills start in waves.
order: work
waves: true
max_backlog: 2s
costs:
  seconds: {weight: 1}
picker:
  lowest: {ties: [least_recent]}
