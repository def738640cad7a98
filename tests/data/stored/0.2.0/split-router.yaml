record: {file: trace.jsonl, secret: a-sample-secret-of-32-characters-or-more}
pools:
  - model: split
    dialect: trtllm
    transfer: {protocol: trtllm, conditional: false, lease: 2m, auth_key: sample-key}
    endpoints:
      - {url: "http://prefill:8000", engine: trtllm, role: prefill}
      - {url: "http://decode:8000", engine: trtllm, role: decode}
  - model: nodes
    transfer: {protocol: mooncake}
    endpoints:
      - url: http://node-0:8000
        role: prefill
        bootstrap_host: node-0
        bootstrap_port: 9000
        cache: {source: events, address: "tcp://node-0:5557", nodes: [node-0, node-1], eagle: true}
      - url: http://nodes:8000
        discover: {selector: app=nodes, replica_label: group, index_label: index, leader_only: true, role_label: role}
