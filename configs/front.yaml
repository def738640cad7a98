# In front of several replicas, each with sidecar.yaml. Run as many of these as you like.
listen: 0.0.0.0:8080
admin:
  listen: 0.0.0.0:8081
  tokens:
    read: ["${READ_TOKEN}"]
    admin: ["${ADMIN_TOKEN}"]
tenants:
  secret: ${SALT_SECRET}
  keys:
    - {name: chat, api_key: "${CHAT_KEY}"}
    - {name: batch, api_key: "${BATCH_KEY}", priority: -1, max_concurrent: 64}
pools:
  - model: smol
    tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
    request_usage: true
    endpoints:
      - &sidecar
        name: a
        url: http://replica-a:8080
        engine: adp-router
        cache: {token: "${PEER_TOKEN}"}
      - {<<: *sidecar, name: b, url: "http://replica-b:8080"}
