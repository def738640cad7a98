"""Record the events and the hits of vLLM's own cache manager for hybrid layouts. It needs no model.

Run it with the Python of a vLLM environment: python record_vllm_groups.py > vllm-VERSION-groups.jsonl
"""

import json
import os
import random
import sys

os.environ["VLLM_LOGGING_LEVEL"] = "ERROR"

import msgspec
import torch
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.request import Request

BLOCK = 4
HEADS = {"num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
FULL = specs.FullAttentionSpec(block_size=BLOCK, **HEADS)
WINDOW = specs.SlidingWindowSpec(block_size=BLOCK, sliding_window=8, **HEADS)
COARSE_WINDOW = specs.SlidingWindowSpec(block_size=2 * BLOCK, sliding_window=12, **HEADS)
MAMBA = specs.MambaSpec(block_size=BLOCK, shapes=((1, 1),), dtypes=(torch.float32,), mamba_cache_mode="align")
LAYOUTS = {
    "states": ([MAMBA, FULL], 0, 40),
    "periodic states": ([FULL, MAMBA], 8, 40),
    "dense window": ([WINDOW, FULL], None, 48),
    "sparse window": ([WINDOW, FULL], 0, 40),
    "coarse window": ([FULL, COARSE_WINDOW], None, 40),
    "states and window": ([MAMBA, WINDOW, FULL], 0, 56),
}


def manager_for(groups, retention, blocks):
    groups = [specs.KVCacheGroupSpec([f"layer{at}"], spec) for at, spec in enumerate(groups)]
    config = specs.KVCacheConfig(blocks, [], groups, prefix_cache_retention_interval=retention)
    step = max(group.kv_cache_spec.block_size for group in groups)
    return KVCacheManager(
        config, max_model_len=256, scheduler_block_size=step, hash_block_size=BLOCK, enable_kv_cache_events=True
    ), step


def serve(manager, step, number, tokens):
    """Prefill one block in each step, so that a state exists wherever the manager may want to keep one."""
    hasher = get_request_block_hasher(BLOCK, sha256)
    request = Request(str(number), tokens, SamplingParams(max_tokens=1), None, block_hasher=hasher)
    blocks, hit, request.shared_prefix_boundary = manager.get_computed_blocks(request)
    done = hit
    while done < len(tokens):
        new = min(step, len(tokens) - done)
        assert manager.allocate_slots(request, new, *((hit, blocks) if done == hit else ())) is not None
        request.num_computed_tokens = done = done + new
        manager.new_step_starts()
    manager.free(request)
    return hit, request.shared_prefix_boundary


def shorten(event, names):
    """Small numbers stand for the hashes, and empty fields are left out."""
    event["block_hashes"] = [names.setdefault(name, len(names)) for name in event["block_hashes"]]
    if event.get("parent_block_hash") is not None:
        event["parent_block_hash"] = names.setdefault(event["parent_block_hash"], len(names))
    if not any(event.get("extra_keys") or ()):
        event.pop("extra_keys", None)
    return {field: value for field, value in event.items() if value is not None}


init_none_hash(sha256)
for layout, (groups, retention, blocks) in LAYOUTS.items():
    manager, step = manager_for(groups, retention, blocks)
    rng, prompts, names = random.Random(1), [[]], {}
    for number in range(24):
        base = rng.choice(prompts[-5:])
        tokens = base[: rng.choice([9, 18, 28])] + [rng.randrange(10) for _ in range(rng.randrange(3, 14))]
        prompts.append(tokens)
        hit, branch = serve(manager, step, number, tokens)
        events = [shorten(msgspec.to_builtins(event), names) for event in manager.take_events()]
        row = {"layout": layout, "tokens": tokens, "hit": hit, "branch": branch, "events": events}
        sys.stdout.write(json.dumps(row, separators=(",", ":")) + "\n")
