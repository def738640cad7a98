# The endpoint picker for envoy/envoy.yaml, before one vLLM server. See docs/guides/gateway.md.
extproc:
  listen: 127.0.0.1:9002
pools:
  - tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
    endpoints:
      - url: http://127.0.0.1:8000
