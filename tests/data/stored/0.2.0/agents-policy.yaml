preset: default
objectives: {ttft: 2s, token: 250ms}
working_set: {max_wait: 2m}
decode:
  max_active: 32
  costs: {context_tokens: {weight: 2}}
