"""Answers a probe from the ranks' cache managers, for any web framework to serve."""

import logging
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from adp_router.embed.salts import SaltForm, salt_converter
from adp_router.embed.signatures import with_three_arguments
from adp_router.embed.wire import MalformedProbeError, Query, answer, read_query, refusal

logger = logging.getLogger("adp_router.embed")
_LOAD_FIELDS: dict[str, Callable[[Any], float]] = {
    "active_requests": operator.index,
    "active_tokens": operator.index,
    "queued_prefill_tokens": operator.index,
    "context_tokens": operator.index,
    "kv_usage": float,
}


class ProbeHandler:
    """A function from the body of `POST /v1/probe` to the status and JSON body of its reply.

    `ranks` holds a `probe_prefix_match_length(tokens, lora_task_id, cache_salt)` for each rank, in rank order.
    One that takes no salt is not asked about salted prompts.
    `salt` is the form in which the engine stores a salt. It has no default, because a wrong one fails silently.
    `adapters` gives LoRA task ids by name. It is read at each probe, so the engine may keep it up to date.
    `load` gives the load fields of a rank, from its number.

    Probes run one at a time, on the caller's thread. One that waits `max_wait_s` for its turn gets a 503.
    """

    def __init__(
        self,
        ranks: Sequence[Callable[..., int]],
        *,
        salt: SaltForm,
        adapters: Mapping[str, int] | None = None,
        load: Callable[[int], Mapping[str, float]] | None = None,
        max_wait_s: float = 5.0,
    ) -> None:
        probes = tuple(ranks)
        if not probes or not all(map(callable, probes)):
            raise ValueError("ranks must hold one callable for each rank, like [manager.probe_prefix_match_length]")
        if not 0 <= max_wait_s <= threading.TIMEOUT_MAX:
            raise ValueError("max_wait_s must be finite and not negative")
        self._convert_salt = salt_converter(salt)
        self._ranks = [with_three_arguments(probe, salt) for probe in probes]
        self._adapters: Mapping[str, int] = {} if adapters is None else adapters
        self._load = load
        self._max_wait_s = max_wait_s
        self._turn = threading.Lock()

    def __call__(self, body: bytes) -> tuple[int, bytes]:
        try:
            query = read_query(body)
        except MalformedProbeError as error:
            return refusal(422, str(error))
        if not self._turn.acquire(timeout=self._max_wait_s):
            return refusal(503, "the cache manager is still busy with an earlier probe")
        try:
            matches = self._matches(query)
            return answer({"matched_tokens": tokens, **self._load_of(rank)} for rank, tokens in enumerate(matches))
        except Exception as error:
            logger.exception("A probe failed")
            return refusal(500, f"the probe raised {type(error).__name__}; see the engine's log")
        finally:
            self._turn.release()

    def _matches(self, query: Query) -> list[int]:
        task_id = None if query.adapter is None else self._adapters.get(query.adapter)
        if not query.tokens or (query.adapter is not None and task_id is None):
            return [0] * len(self._ranks)
        salt = None if query.salt is None else self._convert_salt(query.salt)
        matches = [operator.index(probe(query.tokens, task_id, salt)) for probe in self._ranks]
        if not all(0 <= tokens <= len(query.tokens) for tokens in matches):
            raise ValueError(f"the ranks matched {matches} of {len(query.tokens)} tokens")
        return matches

    def _load_of(self, rank: int) -> dict[str, float]:
        reported = {} if self._load is None else self._load(rank)
        if unknown := reported.keys() - _LOAD_FIELDS.keys():
            raise ValueError(f"unknown load fields {sorted(unknown)}; use {', '.join(_LOAD_FIELDS)}")
        load = {name: _LOAD_FIELDS[name](value) for name, value in reported.items()}
        if min(load.values(), default=0) < 0 or load.get("kv_usage", 0) > 1:
            raise ValueError(f"the load of rank {rank} is out of range: {load}")
        return load
