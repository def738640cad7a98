# The realistic fleet in lockstep, with one replica of 8 ranks that prefills and one of 8 that decodes.
prefill: {replicas: 1, ranks: 8}
ranks: 8
lockstep: true
admission: {request: 5ms, token: 2us}
pin_running: true
