"""The built-in fleets. Those named after a GPU are fitted to what others published; we measured no GPU.

Both stand for DeepSeek-V3 or R1 with one rank a GPU.

The rates are their authors' claims, from deployments of 8 to 144 GPUs that keep prefill and decoding apart.
tests/sim/test_fleets.py has the points. They are those of the fit, so it is no independent check.

- h100: SGLang on H100, and DeepSeek's own engine on H800, in https://lmsys.org/blog/2025-05-05-large-scale-ep/
- h20: SGLang on H20, with its prefill under tensor parallelism, in
  https://lmsys.org/blog/2025-09-26-sglang-ant-group/
"""

from adp_router.sim.model.spec import FleetSpec

_REALISTIC = {"admission": {"request": "5ms", "token": "2us"}, "pin_running": True}

# Assumed. With this share two prefills side by side on two ranks cost 1.43 times one, and on vLLM on a CPU 1.45.
_EXPERT_PARALLEL = _REALISTIC | {"lockstep": True, "expert_share": 0.6}

_H100 = _EXPERT_PARALLEL | {
    "costs": {
        # Least squares of the relative errors: three points for decoding, and three for prefill.
        "step": "14.5ms",
        "decode_request": "253us",
        "prefill_token": "131.5us",
        "prefill_context_token": "13ns",
        # Assumed, as the points cannot tell it from decode_request: a token's 70 KB of cache, read at 3.35 TB/s.
        "decode_context_token": "21ns",
    },
    "step_tokens": 16384,  # as published
    "max_running": 256,  # the largest published batch
    "cache_blocks": 1100,  # assumed: that batch, and a tenth more
}

_H20 = _EXPERT_PARALLEL | {
    # Four points for decoding and one for prefill, each at one length. So each context term is assumed to stand to
    # its neighbour as on the H100. Speculation yields 1.85 tokens a real step; a step here is the time of one token.
    "costs": {
        "step": "22ms",
        "decode_request": "619us",
        "decode_context_token": "51ns",
        "prefill_token": "401us",
        "prefill_context_token": "40ns",
    },
    "max_running": 48,  # the largest batch that its authors serve
    "cache_blocks": 600,  # assumed: that batch, and a tenth more
}

FLEETS = {
    "reference": FleetSpec(),
    "realistic": FleetSpec.model_validate(_REALISTIC),
    "h100": FleetSpec.model_validate(_H100),
    "h20": FleetSpec.model_validate(_H20),
}
