# Beside each replica, behind front.yaml. The front tokenizes, so this needs no tokenizer.
listen: 0.0.0.0:8080
admin:
  listen: 0.0.0.0:8081
  tokens:
    peer: ["${PEER_TOKEN}"]
    read: ["${READ_TOKEN}"]
snapshots: {folder: snapshots}
pools:
  - model: smol
    endpoints:
      - name: engine
        url: http://127.0.0.1:8000
        lockstep: true
        cache: {source: events, address: "tcp://127.0.0.1:5557", replay: "tcp://127.0.0.1:5600"}
