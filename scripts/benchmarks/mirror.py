"""The mirror: how fast a real sidecar fills it, and how its table scales."""

import asyncio
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack
from enum import Enum
from itertools import product
from statistics import median
from typing import Any, NamedTuple

import msgspec
import numpy as np
import psutil

from adp_router.cache.kernels import BY_KEY
from adp_router.cache.keys import Tokens
from adp_router.cache.table import BYTES_PER_BLOCK, BlockTable

from .calls import BenchError
from .processes import Router
from .report import Cell, Options, Table
from .routers import sidecar
from .stubs import Stubs
from .traffic import BLOCK_SIZE, Writer

_TARGET = 100_000
"""Blocks for each CPU second."""
_VOCABULARY = 49_152
_JOIN_S = 1.0
_STEP_S = 0.002
_INTAKE_TIMEOUT_S = 120.0
_LANES = 8
_MORE_OF_VLLM = {"lora_id": None, "lora_name": None, "group_idx": 0, "kv_cache_spec_kind": "full_attention"}


class _Arrival(Enum):
    STREAM = "stream"
    """As fast as one Python thread sends. A sidecar that keeps up spends the rest of its time on waking."""
    BACKLOG = "backlog"
    """All are sent while the sidecar is stopped, which shows the most that it can take in."""
    ALONE = "one by one"
    """The sidecar has to wake for each, as for one rank's steps."""


class _Case(NamedTuple):
    form: str
    """An engine's, or "bare": only the fields that the router needs."""
    blocks: int
    """In an event: 1 for a decode step, 32 for a short prefill and 512 for a full chunk."""
    stores: int
    """In a message, each of another request. An engine sends one message for each step."""
    messages: int
    """In a round."""
    arrival: _Arrival


_CASES = (
    _Case("bare", 1, 1, 20_000, _Arrival.STREAM),
    _Case("bare", 32, 1, 10_000, _Arrival.STREAM),
    _Case("bare", 512, 1, 1_000, _Arrival.STREAM),
    _Case("SGLang", 512, 1, 1_000, _Arrival.STREAM),
    _Case("vLLM", 1, 1, 20_000, _Arrival.BACKLOG),
    _Case("SGLang", 1, 1, 20_000, _Arrival.BACKLOG),
    _Case("vLLM", 1, 16, 5_000, _Arrival.STREAM),  # of 256 requests that decode, one in 16 fills a block at each step
    _Case("vLLM", 1, 16, 500, _Arrival.ALONE),
    _Case("vLLM", 1, 1, 500, _Arrival.ALONE),
)


async def intake(_writer: Writer, options: Options) -> Table:
    table = Table(f"A sidecar's intake of KV events, against a target of {_TARGET:,} blocks a CPU second")
    for evicts, case in product((False, True), _CASES):
        async with AsyncExitStack() as stack:
            stubs = await Stubs.start(stack, 1)
            router = await Router.start(stack, "sidecar", stubs, lambda *where: [sidecar(*where)])
            await asyncio.sleep(_JOIN_S)
            scaled = case._replace(messages=options.scaled(case.messages))
            rates = [await _blocks_a_cpu_s(router, scaled, evicts=evicts) for _ in range(options.rounds)]
        table.rows.append(
            {
                "Engine's cache": "full" if evicts else "filling",
                "Events": case.form,
                "Blocks in an event": case.blocks,
                "Stores in a message": case.stores,
                "Messages": case.arrival.value,
                "Blocks a CPU second": median(rates),
            }
        )
    return table


async def _blocks_a_cpu_s(router: Router, case: _Case, *, evicts: bool) -> float:
    messages = _messages(case, evicts=evicts)
    batches = [msgspec.msgpack.encode([0.0, events]) for events in messages]
    stored_blocks = case.messages * case.stores * case.blocks
    wanted_blocks = await _blocks_taken(router) + (case.stores * case.blocks if evicts else stored_blocks)
    wanted_events = await _applied(router) + sum(map(len, messages))
    before_s, deadline_s = router.cpu_s(), time.monotonic() + _INTAKE_TIMEOUT_S
    await _send(router, batches, case.arrival)
    while await _applied(router) < wanted_events:
        if time.monotonic() > deadline_s:
            raise BenchError("the mirror has not taken in every event")
        await asyncio.sleep(0.2)
    took_s = router.cpu_s() - before_s
    if await _blocks_taken(router) != wanted_blocks:
        raise BenchError("the mirror does not hold what the events say")
    return stored_blocks / took_s


async def _send(router: Router, batches: list[bytes], arrival: _Arrival) -> None:
    process = psutil.Process(router.pids[0])
    if arrival is _Arrival.BACKLOG:
        process.suspend()
    try:
        for batch in batches:
            router.stubs.publishers[0].send(batch)
            if arrival is _Arrival.ALONE:
                await asyncio.sleep(_STEP_S)
    finally:
        process.resume()


def _messages(case: _Case, *, evicts: bool) -> list[list[dict[str, Any]]]:
    """Each request goes on from its blocks of the message before, which a full cache then gives up."""
    random, shape = np.random.default_rng(), (case.messages, case.stores)
    lowest = -(2**63) if case.form == "SGLang" else 0
    hashes = random.integers(lowest, 2**63, size=(*shape, case.blocks)).tolist()
    tokens = random.integers(_VOCABULARY, size=(*shape, case.blocks * BLOCK_SIZE), dtype=np.uint32)
    messages: list[list[dict[str, Any]]] = [[] for _ in range(case.messages)]
    for step, request in product(*map(range, shape)):
        before = hashes[step - 1][request] if step else []
        messages[step].append(_stored(case.form, hashes[step][request], before, tokens[step, request]))
        if evicts and before:
            messages[step] += _removed(case.form, before)
    return messages


def _stored(form: str, hashes: list[int], before: list[int], tokens: Tokens) -> dict[str, Any]:
    event = {
        "type": "BlockStored",
        "block_hashes": hashes,
        "parent_block_hash": before[-1] if before else None,
        "token_ids": msgspec.Raw(msgspec.msgpack.encode(tokens.tolist())),
        "block_size": BLOCK_SIZE,
        "medium": "GPU",
    }
    if form == "vLLM":
        return event | _MORE_OF_VLLM | {"extra_keys": [None] * len(hashes)}
    return event | {"lora_id": None} if form == "SGLang" else event


def _removed(form: str, hashes: list[int]) -> list[dict[str, Any]]:
    """vLLM sends an event for each block that it evicts, and SGLang one for them all."""
    event: dict[str, Any] = {"type": "BlockRemoved", "medium": "GPU"}
    if form == "SGLang":
        return [event | {"block_hashes": hashes}]
    if form == "vLLM":
        event["group_idx"] = 0
    return [event | {"block_hashes": [block_hash]} for block_hash in reversed(hashes)]


async def _applied(router: Router) -> int:
    return (await router.metrics())["adp_kv_events_total"]


async def _blocks_taken(router: Router) -> int:
    metrics = await router.metrics()
    return metrics["adp_rank_known_blocks"] + metrics["adp_mirror_evicted_blocks_total"]


async def scale(_writer: Writer, options: Options) -> Table:
    # Each in a new process, as memory that this one has freed would be used again and not be counted.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        return Table("A full mirror", list(pool.map(_full_table, map(options.scaled, (1_000_000, 10_000_000)))))


def _full_table(blocks: int) -> dict[str, Cell]:
    random = np.random.default_rng(0)
    keys, aliases = random.integers(2**64, size=(2, _LANES, blocks // _LANES), dtype=np.uint64)
    before = psutil.Process().memory_info().rss
    table = BlockTable(keys.size * BYTES_PER_BLOCK)
    lanes = np.array([table.open_lane() for _ in range(_LANES)])
    for lane, its_keys, its_aliases in zip(lanes, keys, aliases, strict=True):
        table.store(lane, its_keys, its_aliases)
    grown = psutil.Process().memory_info().rss - before

    matched, began_s = np.zeros(_LANES, np.int64), time.process_time()
    for at in range(_LANES):
        table.extend_matches(lanes[at : at + 1], keys[at], 1, matched[at : at + 1])
    took_s = time.process_time() - began_s
    if matched.sum() != keys.size:
        raise BenchError("the table has lost blocks")

    at_depth = _entries_at_each_depth(table)
    return {
        "Blocks": keys.size,
        "Bytes a block": grown / keys.size,
        "Slots for a hit": sum(depth * number for depth, number in enumerate(at_depth, 1)) / keys.size,
        "Slots for a miss": sum(at_depth) / table._heads.shape[1],
        "Longest chain": len(at_depth),
        "ns for a hit": took_s / keys.size * 1e9,
    }


def _entries_at_each_depth(table: BlockTable) -> list[int]:
    """Walks all the hash chains: a hit inspects its chain down to its entry, and a miss a whole chain."""
    numbers, entries = [], table._heads[BY_KEY]
    while len(entries := entries[entries != 0]):
        numbers.append(len(entries))
        entries = table._entries["next_by_key"][entries]
    return numbers
