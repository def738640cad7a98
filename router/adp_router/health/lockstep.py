"""Reads from an engine, or from its model's files, whether its ranks step together."""

import asyncio
from contextlib import suppress
from pathlib import Path

from adp_router.config.schema import PoolConfig
from adp_router.engines.base import Engine
from adp_router.engines.client import CallError
from adp_router.fleet.lockstep import Basis
from adp_router.prompts.model_config import HUB_NAME, model_config

_EXPERT_COUNTS = ("num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts", "num_routed_experts")
_MAX_DEPTH = 4


async def read_signs(engine: Engine, pool: PoolConfig | None) -> dict[Basis, bool]:
    """Nothing is downloaded. The file beside a pool's tokenizer came with that."""
    with suppress(CallError):
        if (told := await engine.is_lockstep()) is not None:
            return {Basis.ENGINE: told}
    model, tokenizer = (None, None) if pool is None else (pool.model, pool.tokenizer)
    with suppress(CallError):
        model = await engine.model_source() or model
    for basis, source in ((Basis.MODEL, model), (Basis.TOKENIZER, tokenizer)):
        if source and (Path(source).is_absolute() or HUB_NAME.fullmatch(source)):
            config = await asyncio.to_thread(model_config, source, may_download=False)
            if config:
                return {basis: has_experts(config)}
    return {}


def has_experts(config: object, depth: int = _MAX_DEPTH) -> bool:
    """The count may be in a section, such as `text_config`, or be given layer by layer."""
    if isinstance(config, dict):
        counts = [config.get(key) for key in _EXPERT_COUNTS]
        counts += [count for by_layer in counts if isinstance(by_layer, list) for count in by_layer]
        if any(isinstance(count, int) and count > 1 for count in counts):
            return True
        config = list(config.values())
    return depth > 0 and isinstance(config, list) and any(has_experts(part, depth - 1) for part in config)
