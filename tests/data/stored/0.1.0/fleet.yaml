replicas: 2
ranks: 4
lockstep: true
speeds: [1, 0.5]
block_size: 64
cache_blocks: 1000
step_tokens: 4096
max_running: 128
costs:
  step: 250ms
  decode_request: 50us
  decode_context_token: 20ns
  prefill_token: 50us
  prefill_context_token: 20ns
  cpu_load_token: 50us
  disk_load_token: 50us
admission: {request: 250ms, token: 50us}
pin_running: true
align_steps: 3
reuse: {cpu_blocks: 2000, disk_blocks: 4000, layer_blocks: 500, layer_share: 0.25, blend_blocks: 600}
max_probes: 16
