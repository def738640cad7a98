"""Calls a cache manager's probe in the way that its release takes a salt."""

import inspect
import logging
from collections.abc import Callable
from typing import Any

from adp_router.embed.salts import SaltForm

Probe = Callable[[list[int], int | None, Any], int]

logger = logging.getLogger("adp_router.embed")


def with_three_arguments(probe: Callable[..., int], salt: SaltForm) -> Probe:
    try:
        signature = inspect.signature(probe)
    except ValueError:  # a compiled function need not have one
        return probe
    if "cache_salt" in signature.parameters and salt != "string":
        logger.warning('A probe whose argument is cache_salt most likely takes the text itself; pass salt="string".')
    if _takes(signature, 3):
        return probe
    for name in ("cache_salt", "cache_salt_id"):
        if _takes(signature, 2, name):
            return lambda tokens, task_id, salt: probe(tokens, task_id, **{name: salt})
    if not _takes(signature, 2):
        raise ValueError(f"ranks must take (tokens, lora_task_id) and perhaps a salt, but one takes {signature}")
    logger.warning("This cache manager's probe takes no salt, so salted prompts will match nothing.")
    return lambda tokens, task_id, salt: probe(tokens, task_id) if salt is None else 0


def _takes(signature: inspect.Signature, by_position: int, *by_name: str) -> bool:
    try:
        signature.bind(*range(by_position), **dict.fromkeys(by_name))
    except TypeError:
        return False
    return True
