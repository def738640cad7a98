# One vLLM replica prefills and two decode. docs/guides/disaggregation.md has their flags.
pools:
  - model: Qwen/Qwen3-30B-A3B
    tokenizer: Qwen/Qwen3-30B-A3B
    transfer: {protocol: nixl}
    endpoints:
      # The traffic of a split pool cannot show whether ranks step together, so each replica says it.
      - {name: p, url: "http://prefill-a:8000", role: prefill, lockstep: true}
      - {name: d1, url: "http://decode-a:8000", role: decode, lockstep: true}
      - {name: d2, url: "http://decode-b:8000", role: decode, lockstep: true}
