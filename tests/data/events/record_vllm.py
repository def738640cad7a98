"""Record the hits and the events of vLLM's own cache manager beside a draft model. README.md has the command."""

import inspect
import os

os.environ["VLLM_LOGGING_LEVEL"] = "ERROR"

import msgspec
import torch
from sampling import prompts, write
from vllm.distributed.kv_events import KVEventBatch
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.request import Request

BLOCK = 16
SHAPE = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
AHEAD = "num_hash_lookahead_tokens"
if AHEAD in inspect.signature(KVCacheManager).parameters:
    LAYOUTS = {f"look-ahead {count}": ({AHEAD: count}, {AHEAD: count}) for count in (1, 3)}
    POLICY = specs.ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
    GROUP = specs.KVCacheGroup({"layer": specs.AttentionSpec(**SHAPE)}, POLICY, BLOCK)
else:
    LAYOUTS = {"eagle": ({"use_eagle": True}, {})}
    GROUP = specs.KVCacheGroupSpec(["layer"], specs.FullAttentionSpec(**SHAPE))

init_none_hash(sha256)
for layout, (of_manager, of_hasher) in LAYOUTS.items():
    config = specs.KVCacheConfig(20, [], [GROUP])
    sizes = {"max_model_len": 512, "scheduler_block_size": BLOCK, "hash_block_size": BLOCK}
    manager = KVCacheManager(config, **sizes, enable_kv_cache_events=True, **of_manager)
    hasher = get_request_block_hasher(BLOCK, sha256, **of_hasher)
    for number, (tokens, salt) in enumerate(prompts(BLOCK, 48)):
        request = Request(str(number), tokens, SamplingParams(max_tokens=1), None, cache_salt=salt, block_hasher=hasher)
        blocks, hit, *_ = manager.get_computed_blocks(request)
        assert manager.allocate_slots(request, len(tokens) - hit, hit, blocks) is not None
        request.num_computed_tokens = len(tokens)
        manager.new_step_starts()
        manager.free(request)
        write(layout, tokens, salt, hit, [msgspec.msgpack.encode(KVEventBatch(0.0, manager.take_events()))])
