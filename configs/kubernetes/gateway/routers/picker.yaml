# Written from the Helm chart by scripts/kubernetes/manifests.py.
# A picker: it finds the pods of the InferencePool, probes their sidecars, and tells the gateway which rank to use.
listen: 127.0.0.1:8080  # clients come through the gateway
extproc:
  listen: 0.0.0.0:9002
admin:
  listen: 0.0.0.0:8081
  tokens:
    read: ["${READ_TOKEN}"]
    admin: ["${ADMIN_TOKEN}"]
timeouts:
  drain: 300s
pools:
  - model: Qwen/Qwen3-30B-A3B
    tokenizer: Qwen/Qwen3-30B-A3B
    endpoints:
      - url: http://pod:8080  # each pod's address takes the host's place
        engine: adp-router
        lockstep: true
        cache: {token: "${PEER_TOKEN}"}
        discover:
          inference_pool: replicas
