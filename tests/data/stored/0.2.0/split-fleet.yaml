costs: {prompt: 250ms, prompt_token: 50us}
prefill: {replicas: 2, ranks: 4}
transfer: {protocol: sglang, conditional: false, request: 250ms, token: 20ns}
