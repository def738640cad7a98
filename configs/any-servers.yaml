# Servers that tell nothing of their cache. The router learns it from what it sent, and from their cached_tokens.
pools:
  - request_usage: true
    endpoints:
      - {name: a, url: "http://127.0.0.1:8010", engine: llamacpp}
      - {name: b, url: "http://127.0.0.1:8020", engine: llamacpp}
