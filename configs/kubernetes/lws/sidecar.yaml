# The sidecar of a group's leader pod. It reads each rank's KV events from that rank's own pod.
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
        ranks: 8
        lockstep: true
        cache:
          address: tcp://127.0.0.1:5557
          replay: tcp://127.0.0.1:5600
          nodes: [127.0.0.1, "${POD_NAME}-1.group"]  # a worker is named after its leader, under the set's Service
