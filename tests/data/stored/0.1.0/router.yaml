listen: 127.0.0.1:18080
tls: {cert: tls.crt, key: tls.key, client_ca: ca.crt}
admin:
  listen: 127.0.0.1:18081
  tokens: {peer: ["${PEER_TOKEN}"], read: [sample-read-token], admin: [sample-admin-token]}
  tls: {cert: tls.crt, key: tls.key, client_ca: ca.crt}
lmcache: {listen: "127.0.0.1:19300"}
chunks: {tokens: 128, stride: 2}
workers: 2
trust_client_pins: false
forward_routes: [/tokenize]
tenants:
  secret: [sample-new-secret-sample-new-secret, sample-old-secret-sample-old-secret]
  keys:
    - name: acme
      api_key: [sample-key-of-acme]
      adapters: [support]
      priority: 5
      share: 2
      max_concurrent: 64
      max_rate: 600/m
      burst: 20
  gateway: {header: x-team, tokens: [sample-gateway-token], networks: [10.0.0.0/8]}
  defaults: {priority: -1, share: 0.5, max_concurrent: 8, max_rate: 2/s, burst: 4}
  allow_unsalted: [llamacpp, /tokenize]
timeouts: {tokenize: 250ms, queue: 2m, connect: 2s, first_byte: 1h, silence: 2m, client: 2s, idle_connection: 2s, drain: 2s}
health:
  interval: 250ms
  timeout: 2s
  down_after: 4
  up_after: 3
  load_interval: 250ms
  eject_after: 6
  eject_for: 2m
  max_ejected: 0.5
  slow_start: 2s
retry: {attempts: 2, budget: 0.5, burst: 10}
limits:
  body: 512KiB
  buffered_bodies: 2GiB
  queue: 100
  mirror_memory: 32MiB
  chunk_memory: 32MiB
  layer_memory: 32MiB
  layer_checkpoints: 100
  token_cache: 32MiB
snapshots: {folder: mirrors, interval: 2m}
record: {file: trace.jsonl, max_size: 32MiB}
log: {requests: false, level: warning}
pools:
  - model: smol
    adapters: [support]
    tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
    chat_template: chat.jinja
    chat_template_kwargs: {enable_thinking: false}
    dialect: sglang
    policy: {preset: default, max_hold: 250ms}
    probe_timeout: 250ms
    max_probes: 16
    request_usage: true
    tiers: {cpu_tokens_per_s: 100000, disk_tokens_per_s: 10000}
    layers: {total: 30, decode_hash: abc, arch_version: 2}
    lmcache_model: smol-in-lmcache
    endpoints:
      - name: probed
        url: https://127.0.0.1:8000
        engine: adp-router
        ranks: 4
        replica: r1
        first_rank: 4
        lockstep: true
        api_key: sample-engine-key
        tls: {ca: ca.crt, cert: tls.crt, key: tls.key, server_name: replica-a}
        cache: {source: probe, url: "https://127.0.0.1:8001", token: "${PEER_TOKEN}"}
      - name: mirrored
        url: http://127.0.0.1:8010
        engine: vllm
        blend: true
        cache:
          source: events
          address: tcp://127.0.0.1:5557
          replay: tcp://127.0.0.1:5600
          bind: true
          offload_block_size: 256
          states: {align_tokens: 64, interval_tokens: 1024, at_branch: instead, capacity: 100}
      - {name: learned, url: "http://127.0.0.1:8020", engine: llamacpp, cache: {source: learned, capacity_tokens: 4096}}
      - {url: "http://127.0.0.1:8030", engine: trtllm}
      - {url: "http://127.0.0.1:8040", engine: openai}
  - model: found
    endpoints:
      - name: pods
        url: http://pod:8000
        engine: sglang
        ranks: 2
        discover:
          source: pods
          selector: app=engine
          namespace: llm
          kubeconfig: kubeconfig
          replica_label: example.com/replica
          index_label: example.com/index
          max_endpoints: 32
      - {name: named, url: "http://localhost:8000", discover: {source: dns, interval: 2s}}
