# Written from the Helm chart by scripts/kubernetes/manifests.py.
# A sidecar: it mirrors the caches of its pod's ranks, and answers probes. Fronts or pickers tokenize for it.
listen: 0.0.0.0:8080
admin:
  listen: 0.0.0.0:8081
  tokens:
    peer: ["${PEER_TOKEN}"]
    read: ["${READ_TOKEN}"]
    admin: ["${ADMIN_TOKEN}"]
timeouts:
  drain: 300s
snapshots:
  folder: /var/lib/adp-router
pools:
  - model: Qwen/Qwen3-30B-A3B
    endpoints:
      - name: engine
        url: http://127.0.0.1:8000
        ranks: 4
        lockstep: true
        cache: {source: events, address: "tcp://127.0.0.1:5557", replay: "tcp://127.0.0.1:5600", bind: true}
