# The reference fleet with every cost doubled.
costs: {step: 24ms, decode_request: 200us, decode_context_token: 60ns, prefill_token: 80us, prefill_context_token: 2ns}
