"""The half of the vLLM plugin that runs in each rank's engine process, where the cache manager is.

vLLM's utility channel calls any method of `EngineCore` by name, between two steps, so the plugin adds one.
"""

import os
import pkgutil
from typing import Any

PLUGIN_NAME = "adp_probe"
METHOD = "adp_probe"

# A release is added once its source shows that `get_computed_blocks` only reads: in some, it also counts hits.
_KNOWN_SERIES = ("0.32",)
_PRIVATE_NAMES = (
    "vllm.lora.request:LoRARequest",
    "vllm.sampling_params:SamplingParams",
    "vllm.v1.core.kv_cache_manager:KVCacheManager.get_computed_blocks",
    "vllm.v1.core.kv_cache_manager:KVCacheManager.usage",
    "vllm.v1.core.sched.scheduler:Scheduler.get_request_counts",
    "vllm.v1.engine.core:EngineCore",
    "vllm.v1.engine.core_client:AsyncMPClient.call_utility_all_async",
    "vllm.v1.request:Request",
)

Lora = tuple[str, int, str]
"""An adapter's name, id and path. The name and the path are both in vLLM's block hash."""


class UnknownVllmError(RuntimeError):
    """The plugin was asked for in a vLLM that it cannot be trusted to read."""

    def __init__(self, reason: str) -> None:
        known = ", ".join(f"{series}.x" for series in _KNOWN_SERIES)
        super().__init__(
            f"adp-router's probe plugin cannot run: {reason}. Use vLLM {known} with the plugin on every node, "
            f"or remove {PLUGIN_NAME} from VLLM_PLUGINS and give the router the engine's KV events"
        )


def install() -> None:
    """The `vllm.general_plugins` entry. vLLM runs it unasked when `VLLM_PLUGINS` is not set."""
    if PLUGIN_NAME not in os.environ.get("VLLM_PLUGINS", "").split(","):
        return
    import vllm

    if ".".join(vllm.__version__.split(".")[:2]) not in _KNOWN_SERIES:
        raise UnknownVllmError(f"it does not know vLLM {vllm.__version__}")
    if missing := [name for name in _PRIVATE_NAMES if not _exists(name)]:
        raise UnknownVllmError(f"vLLM {vllm.__version__} has no {', '.join(missing)}")
    from vllm.v1.engine.core import EngineCore

    setattr(EngineCore, METHOD, _probe)


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def _probe(core: Any, tokens: list[int], salt: str | None, lora: Lora | None) -> dict[str, float]:
    """Look up a request that is never scheduled. It takes no blocks, so their order of eviction stays."""
    from vllm.lora.request import LoRARequest
    from vllm.sampling_params import SamplingParams
    from vllm.v1.request import Request

    request = Request(
        request_id=METHOD,
        prompt_token_ids=[*tokens, 0],  # a probe lacks the last token, which the manager leaves out again
        sampling_params=SamplingParams(max_tokens=1),
        pooling_params=None,
        lora_request=None if lora is None else LoRARequest(lora_name=lora[0], lora_int_id=lora[1], lora_path=lora[2]),
        cache_salt=salt,
        block_hasher=core.request_block_hasher,
    )
    manager = core.scheduler.kv_cache_manager
    return {
        "matched_tokens": manager.get_computed_blocks(request)[1],
        "active_requests": sum(core.scheduler.get_request_counts()),
        "kv_usage": manager.usage,
    }
