# Dynamo's KV router at temperature 0: the prefill still to do, plus the blocks in use. Tokens stand for its blocks.
costs:
  queued_prefill_tokens: {weight: 1}
  uncached_tokens: {weight: 1}
  resident_tokens: {weight: 1}
picker:
  lowest: {ties: [random]}
decode:
  costs:
    resident_tokens: {weight: 1}
  picker:
    lowest: {ties: [random]}
