# The reference fleet with every cost halved.
costs: {step: 6ms, decode_request: 50us, decode_context_token: 15ns, prefill_token: 20us, prefill_context_token: 0.5ns}
