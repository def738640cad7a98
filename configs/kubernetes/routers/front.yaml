# Written from the Helm chart by scripts/kubernetes/manifests.py.
# A front: it finds the replicas' pods, probes their sidecars, and chooses a rank.
listen: 0.0.0.0:8080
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
          selector: app.kubernetes.io/component=replica,app.kubernetes.io/name=adp-router
