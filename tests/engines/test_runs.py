"""Events are taken in by the run. A run does what its events would do one by one, and calls no function for each."""

import asyncio
import math
import random
import sys
from collections import Counter

import numpy as np
import pytest

from adp_router.cache.kernels import chain
from adp_router.cache.keys import NO_LOOKAHEAD, Lookahead, Scope
from adp_router.cache.mirror import Mirror
from adp_router.cache.table import BYTES_PER_BLOCK, BlockTable
from adp_router.engines import events as decoding
from adp_router.engines import zmq_feed
from adp_router.engines.addresses import EventSource
from adp_router.engines.events import alias_of, extra_hash
from adp_router.engines.feed import Sink
from adp_router.engines.zmq_feed import ZmqFeed
from adp_router.engines.zmq_replay import Context
from tests.engines.raw_publisher import RawPublisher, message
from tests.engines.test_events import as_release
from tests.support.publishers import batch
from tests.support.routers import ids
from tests.support.tables import grow, key_of
from tests.support.waiting import PATIENCE_S

ARRAY_FIELDS = {
    "BlockStored": "block_hashes parent_block_hash token_ids block_size lora_id medium lora_name extra_keys group_idx",
    "BlockRemoved": "block_hashes medium group_idx",
    "AllBlocksCleared": "",
}
DAMAGE = [{"block_hashes": [None]}, {"block_hashes": 7}, {"medium": 7}, {"type": "BlockMoved"}]
DAMAGE_TO_STORES = [{"token_ids": [1] * 7}, {"token_ids": [-1, 1]}, {"block_size": 0}, {"parent_block_hash": 1.5}]


class Plain:
    """What each event means, one at a time. It is told what the event says, and reads no bytes."""

    def __init__(self, blocks, has_draft_model):
        self.table = BlockTable(blocks * BYTES_PER_BLOCK)
        self.lane = self.table.open_lane()
        self.block_size, self.partial, self.lookahead, self.has_draft_model = None, False, NO_LOOKAHEAD, has_draft_model
        self.outcomes, self.adapters = Counter(), set()

    def clear(self):
        self.forget(partial=False)
        self.outcomes["applied"] += 1

    def forget(self, partial):
        self.table.clear(self.lane)
        self.block_size, self.partial = None, partial

    def remove(self, hashes):
        self.table.remove(self.lane, np.array([alias_of(one) for one in hashes], np.uint64))
        self.outcomes["applied"] += 1

    def store(self, hashes, parent, tokens, size, lookahead, adapter, salt, media):
        if lookahead != self.lookahead and self.block_size is not None:
            self.forget(partial=True)
        self.lookahead, self.block_size = lookahead, max(size, self.block_size or 0)
        self.adapters |= {adapter} - {None}
        aliases, is_root, ahead = [alias_of(one) for one in hashes], parent is None, lookahead.tokens
        parent = None if is_root else alias_of(parent)
        key = Scope("smol", adapter, salt).root_key() if is_root else key_of(self.table, self.lane, parent)
        self.outcomes["orphaned" if key is None else "applied"] += 1
        if key is None:
            self.partial = True
            return
        keys = []
        for block, item in enumerate(media):
            own = np.array(tokens[block * size : (block + 1) * size + ahead], np.uint32)
            seed = key ^ (extra_hash([item]) if item else 0)
            fresh = own if is_root and not block else own[ahead:]  # its parent's key covers the others
            keys.append(key := int(chain(fresh, seed, len(fresh))[0]))
        is_hit = is_root and key_of(self.table, self.lane, aliases[0]) is not None
        count_copies = not is_hit or (self.has_draft_model and not ahead)
        grow(self.table, self.lane, parent, *np.array([keys, aliases], np.uint64), count_copies=count_copies)


class Engine:
    """Makes events at random, and tells `plain` what each means."""

    def __init__(self, seed, plain):
        self.random, self.plain = random.Random(seed), plain
        self.share_of_arrays = self.random.choice([0, 0, 0.3, 1])
        self.share_of_oddities = self.random.choice([0, 0.01, 0.2])
        self.lookahead = self.any_lookahead()
        forms = [int, lambda number: -number << 50, lambda number: number.to_bytes(32), str]
        self.names = [self.random.choice(forms[: 4 if seed % 3 == 0 else 2])(number) for number in range(1, 60)]

    def any_lookahead(self):
        return self.random.choice([NO_LOOKAHEAD, NO_LOOKAHEAD, Lookahead(1), Lookahead(1, True), Lookahead(3, True)])

    def is_odd(self):
        return self.random.random() < self.share_of_oddities

    def event(self):
        hashes = self.random.choices(self.names, k=self.random.choice([1, 1, 1, 2, 5]))
        if self.random.random() < 0.6:
            event, tell = self.store(hashes)
        elif self.random.random() < 0.99:
            event, tell = {"type": "BlockRemoved", "block_hashes": hashes}, lambda: self.plain.remove(hashes)
        else:
            self.plain.clear()
            return {"type": "AllBlocksCleared"}
        event["medium"] = self.random.choice(["GPU", None])
        if self.is_odd():
            self.plain.outcomes["unreadable"] += 1
            return event | self.random.choice(DAMAGE + DAMAGE_TO_STORES * ("token_ids" in event))
        if self.is_odd():
            event["medium"] = self.random.choice(["CPU", "TAPE"])
            self.plain.outcomes["applied"] += event["medium"] == "CPU"
        elif self.is_odd() and "token_ids" in event:
            event["block_hashes"] = []
        else:
            tell()
        if self.random.random() < self.share_of_arrays and not {"cache_salt", "lookahead_token_ids"} & set(event):
            return [event["type"], *map(event.get, ARRAY_FIELDS[event["type"]].split())]
        return event

    def store(self, hashes):
        choice = self.random.choice
        if self.is_odd() and self.is_odd():
            self.lookahead = self.any_lookahead()
        parent, size, lookahead = choice([None, choice(self.names)]), choice([2, 2, 2, 4]), self.lookahead
        adapter, salt = choice([None, None, "tuned"]), choice([None, None, "red", "blue"])
        media = [choice([None] * 5 + [["image", 3], b"digest"]) for _ in hashes]
        count = len(hashes) * size
        tokens = [choice([0, 100, 200, 60_000, 2**32 - 1]) for _ in range(count + lookahead.tokens)]
        event = {"type": "BlockStored", "block_hashes": hashes, "parent_block_hash": parent, "block_size": size}
        event |= {"token_ids": tokens[:count], "lora_name": adapter}
        if lookahead.reads_last:
            event["lookahead_token_ids"] = [[9]] * (len(hashes) - 1) + [tokens[count:]]
        elif lookahead.tokens:
            event["token_ids"] = [tokens[at : at + 2] for at in range(count)]
        keys = [[value for value in (adapter, item) if value] for item in media]
        if salt and parent is None and choice([True, False]):
            keys[0].append(salt)
        elif salt:
            event["cache_salt"] = salt
        event["extra_keys"] = [values or None for values in keys]
        return event, lambda: self.plain.store(hashes, parent, tokens, size, lookahead, adapter, salt, media)


class Followed:
    """A feed and its mirror, with a publisher whose bytes the test decides."""

    def __init__(self, blocks=2**14):
        self.table = BlockTable(blocks * BYTES_PER_BLOCK)
        self.mirror = Mirror(self.table, "smol")
        self.outcomes, self.adapters, self.reuse, self.seq = Counter(), set(), [], 0

    async def __aenter__(self):
        def on_reuse(event):
            self.reuse.append((type(event).__name__, self.table.size(self.mirror.lane)))
            return True

        def count(outcome, number):
            self.outcomes[outcome] += number

        self.publisher = RawPublisher()
        sink = Sink(self.mirror, count, lambda: None, lambda: None, self.adapters.add, on_reuse)
        self.feed = ZmqFeed(sink, EventSource(self.publisher.address, None, bind=False), Context.instance())
        self._task = asyncio.create_task(self.feed.run())
        await self.publisher.subscribed()
        return self

    async def __aexit__(self, *error):
        self._task.cancel()
        await asyncio.wait([self._task])
        self.feed.close()
        self.publisher.close()

    def framed(self, batches):
        first, self.seq = self.seq, self.seq + len(batches)
        return b"".join(message(b"", seq.to_bytes(8), payload) for seq, payload in enumerate(batches, first))

    def has_all(self):
        return self.feed.position and self.feed.position.seq == self.seq - 1 and not self.feed.is_amid_batch

    async def take(self, data):
        await self.publisher.send(data)
        async with asyncio.timeout(PATIENCE_S):
            while not self.has_all():  # noqa: ASYNC110 - it looks at each turn of the loop
                await asyncio.sleep(0)


def contents(table, lane):
    """Keys, aliases, copies and parents, in the order of their age."""
    return [row for part in table.export(lane, 1000) for row in part.tolist()], table.evicted_blocks


@pytest.mark.parametrize("seed", range(60))
async def test_runs_of_random_events_leave_what_the_events_would_one_by_one(seed, monkeypatch):
    monkeypatch.setattr(decoding, "_RUN_BYTES", [2**16, 2**11][seed % 2])
    blocks, has_draft_model = (20 if seed % 5 == 0 else 100), seed % 7 == 0
    plain = Plain(blocks, has_draft_model)
    engine = Engine(seed, plain)
    async with Followed(blocks) as rank:
        mirror = rank.mirror
        mirror.has_draft_model = has_draft_model
        for count in engine.random.choices([1, 3, 30, 150], k=5):
            sizes = engine.random.choices([0, 1, 1, 2, 9], k=count)
            await rank.take(rank.framed([batch(*(engine.event() for _ in range(size))) for size in sizes]))
            assert contents(rank.table, mirror.lane) == contents(plain.table, plain.lane)
            assert (mirror.block_size, mirror.partial) == (plain.block_size, plain.partial)
            assert (mirror.lookahead, rank.outcomes, rank.adapters) == (plain.lookahead, plain.outcomes, plain.adapters)


async def test_an_offload_sees_the_stores_before_it_and_passes_only_the_removals_of_its_own_batch():
    def event(kind, start, **fields):
        return as_release("vllm 0.32.0", kind, ids(17, start)) | fields

    first, second, third = (event("BlockStored", start) for start in (1, 2, 3))
    offload = event("BlockStored", 1, medium="CPU")
    batches = [batch(first, second, third), batch(event("BlockRemoved", 1), offload)]
    batches += [batch(event("BlockRemoved", 2)), batch(offload)]
    async with Followed() as rank:
        await rank.take(rank.framed(batches))
    assert rank.reuse == [("Offloaded", 3), ("Offloaded", 1)]


@pytest.mark.parametrize("release", ["vllm 0.22.0", "vllm 0.32.0", "sglang 0.5.10", "sglang 0.5.23"])
@pytest.mark.parametrize("steps_in_a_batch", [1, 16])
async def test_decoding_calls_no_function_for_each_event(release, steps_in_a_batch, monkeypatch):
    monkeypatch.setattr(zmq_feed, "_TURN_S", math.inf)
    steps, calls = 640, Counter()
    stores = [as_release(release, "BlockStored", ids(33, start), skip=1) for start in range(steps)]
    removals = [as_release(release, "BlockRemoved", ids(17, start)) for start in range(steps)]
    events = [event for pair in zip(stores, removals, strict=True) for event in pair]
    size = 2 * steps_in_a_batch

    def count(frame, event, _):
        if event == "call" and "adp_router" in frame.f_code.co_filename:
            calls[frame.f_code.co_name] += 1

    async with Followed() as rank:
        await rank.take(rank.framed([batch(as_release(release, "BlockStored", ids(17, at))) for at in range(steps)]))
        data = rank.framed([batch(*events[at : at + size]) for at in range(0, len(events), size)])
        sys.setprofile(count)
        try:
            await rank.take(data)
        finally:
            sys.setprofile(None)
        assert (rank.outcomes, rank.table.size(rank.mirror.lane)) == ({"applied": 3 * steps}, steps)
    assert 0 < calls.total() < len(events) / 4, calls
