"""The mirror: how fast a real sidecar fills it, and how its table scales."""

import asyncio
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack
from itertools import product
from statistics import median

import msgspec
import numpy as np
import psutil

from adp_router.cache.kernels import BY_KEY, Keys
from adp_router.cache.table import BYTES_PER_BLOCK, BlockTable

from .calls import BenchError
from .processes import Router
from .report import Cell, Options, Table
from .routers import sidecar
from .stubs import Stubs, stored_event
from .traffic import BLOCK_SIZE, Writer

_EVENTS = {1: 20_000, 32: 10_000, 512: 1_000}
"""For each number of blocks in an event, the events of a round: a decode step, a short prefill and a full chunk."""
_VOCABULARY = 49_152
_JOIN_S = 1.0
_INTAKE_TIMEOUT_S = 120.0
_LANES = 8


async def intake(_writer: Writer, options: Options) -> Table:
    table = Table("A sidecar's intake of KV events")
    for evicts, (blocks, events) in product((False, True), _EVENTS.items()):
        async with AsyncExitStack() as stack:
            stubs = await Stubs.start(stack, 1)
            router = await Router.start(stack, "sidecar", stubs, lambda *where: [sidecar(*where)])
            await asyncio.sleep(_JOIN_S)
            count = options.scaled(events)
            rates = [await _blocks_a_cpu_s(router, blocks, count, evicts=evicts) for _ in range(options.rounds)]
        cache = "full" if evicts else "filling"
        table.rows.append({"Engine's cache": cache, "Blocks in an event": blocks, "Blocks a CPU second": median(rates)})
    return table


async def _blocks_a_cpu_s(router: Router, blocks: int, events: int, *, evicts: bool) -> float:
    random = np.random.default_rng()
    aliases = random.integers(2**63, size=(events, blocks), dtype=np.uint64)
    tokens = random.integers(_VOCABULARY, size=(events, blocks * BLOCK_SIZE), dtype=np.uint32)
    batches = [stored_event(aliases[at], int(aliases[at - 1, -1]) if at else None, tokens[at]) for at in range(events)]
    evicted = events - 1 if evicts else 0
    for at in range(evicted):
        batches[at + 1] = _with_removals(batches[at + 1], aliases[at])
    wanted_blocks = await _blocks_taken(router) + blocks * (events - evicted)
    wanted_events = await _applied(router) + events + blocks * evicted
    before_s, deadline_s = router.cpu_s(), time.monotonic() + _INTAKE_TIMEOUT_S
    for batch in batches:
        router.stubs.publishers[0].send(batch)
    while await _applied(router) < wanted_events:
        if time.monotonic() > deadline_s:
            raise BenchError("the mirror has not taken in every event")
        await asyncio.sleep(0.2)
    took_s = router.cpu_s() - before_s
    if await _blocks_taken(router) != wanted_blocks:
        raise BenchError("the mirror does not hold what the events say")
    return blocks * events / took_s


def _with_removals(batch: bytes, aliases: Keys) -> bytes:
    """A full vLLM evicts a block for each that it stores, and sends an event for each."""
    timestamp, events = msgspec.msgpack.decode(batch)
    removals = [{"type": "BlockRemoved", "block_hashes": [alias], "medium": "GPU"} for alias in aliases[::-1].tolist()]
    return msgspec.msgpack.encode([timestamp, events + removals])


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
