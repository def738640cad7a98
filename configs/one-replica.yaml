# One router beside one vLLM replica. Ranks, block size and the addresses of the KV events are discovered.
pools:
  - tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
    request_usage: true
    endpoints:
      - name: a
        url: http://127.0.0.1:8000
