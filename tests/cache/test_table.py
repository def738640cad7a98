"""The block table against a plain model of what it promises."""

from dataclasses import dataclass, field
from itertools import count

import numpy as np
import psutil
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from adp_router.cache.table import BYTES_PER_BLOCK, NO_LANE, BlockTable
from tests.support.arrays import u64
from tests.support.tables import key_of

# Few values, so that they meet; neighbours near the top, which a detour through a float or an int64 would confuse.
VALUES = [0, 1, 2, 3, 2**32, 2**53, 2**53 + 1, 2**63 - 1, 2**63, 2**64 - 2, 2**64 - 1]
values = st.sampled_from(VALUES)
prompts = st.lists(values, max_size=6)
picks = st.integers(0, 11)


def matched(table, lane, keys):
    tokens = np.zeros(1, np.int64)
    table.extend_matches(np.array([lane]), u64(keys), 1, tokens)
    return int(tokens[0])


@dataclass(eq=False)
class Block:
    key: int
    alias: int
    stamp: int
    born: int
    copies: int = 1


@dataclass
class Lane:
    blocks: list = field(default_factory=list)  # oldest first
    limit: int | None = None
    clock: int = 0

    def find(self, name, value):
        held = [block for block in self.blocks if getattr(block, name) == value]
        return max(held, key=lambda block: block.born, default=None)

    def refresh(self, block):
        self.blocks.remove(block)
        self.blocks.append(block)


class Model:
    def __init__(self, capacity):
        self.capacity = capacity
        self.lanes = {}
        self.evicted = 0
        self.births = count()

    def used(self):
        return sum(len(lane.blocks) for lane in self.lanes.values())

    def insert(self, lane, key, alias):
        if self.used() == self.capacity:
            largest = max(sorted(self.lanes), key=lambda number: len(self.lanes[number].blocks))
            del self.lanes[largest].blocks[0]
            self.evicted += 1
        lane.blocks.append(Block(key, alias, lane.clock, next(self.births)))

    def store(self, lane, pairs):
        for key, alias in reversed(pairs):
            if block := lane.find("alias", alias):
                block.copies += 1
            else:
                self.insert(lane, key, alias)

    def remove(self, lane, aliases):
        for alias in aliases:
            if block := lane.find("alias", alias):
                block.copies -= 1
                if not block.copies:
                    lane.blocks.remove(block)

    def touch(self, lane, keys):
        held = [lane.find("key", key) for key in keys]
        stamps = [block.stamp if block else 0 for block in held]
        for block in filter(None, held):
            lane.refresh(block)
        lane.clock += 1
        for key in reversed(keys):
            if block := lane.find("key", key):
                block.stamp = lane.clock
                lane.refresh(block)
            else:
                self.insert(lane, key, key)
        if lane.limit is not None:
            for block in [block for block in lane.blocks if block.copies == 1][: max(len(lane.blocks) - lane.limit, 0)]:
                lane.blocks.remove(block)
        return stamps


class TableMachine(RuleBasedStateMachine):
    @initialize(capacity=st.sampled_from([1, 2, 5, 9, 64]))
    def build(self, capacity):
        self.table = BlockTable(capacity * BYTES_PER_BLOCK)
        self.model = Model(capacity)
        self.open = []
        self.open_lane()

    def lane(self, pick):
        number = self.open[pick % len(self.open)]
        return number, self.model.lanes[number]

    @precondition(lambda self: len(self.open) < 4)
    @rule()
    def open_lane(self):
        number = self.table.open_lane()
        assert number not in (NO_LANE, *self.open)
        assert number <= 4, "closed lanes are used again"
        self.open.append(number)
        self.model.lanes.setdefault(number, Lane()).limit = None

    @precondition(lambda self: len(self.open) > 1)
    @rule(pick=picks)
    def close_lane(self, pick):
        number, lane = self.lane(pick)
        self.table.close_lane(number)
        self.open.remove(number)
        lane.blocks.clear()

    @rule(pick=picks, pairs=st.lists(st.tuples(values, values), max_size=6))
    def store(self, pick, pairs):
        number, lane = self.lane(pick)
        keys, aliases = u64(key for key, _ in pairs), u64(alias for _, alias in pairs)
        self.table.store(number, keys, aliases)
        self.model.store(lane, pairs)

    @rule(pick=picks, aliases=prompts)
    def remove(self, pick, aliases):
        number, lane = self.lane(pick)
        self.table.remove(number, u64(aliases))
        self.model.remove(lane, aliases)

    @rule(pick=picks, keys=prompts)
    def touch(self, pick, keys):
        number, lane = self.lane(pick)
        assert self.table.touch(number, u64(keys)).tolist() == self.model.touch(lane, keys)

    @rule(pick=picks, keys=prompts, change=st.sampled_from([1, -1]))
    def pin(self, pick, keys, change):
        number, lane = self.lane(pick)
        (self.table.pin if change > 0 else self.table.unpin)(number, u64(keys))
        for block in filter(None, [lane.find("key", key) for key in keys]):
            block.copies = max(block.copies + change, 1)

    @rule(pick=picks, blocks=st.none() | st.integers(0, 8))
    def limit(self, pick, blocks):
        number, lane = self.lane(pick)
        self.table.limit(number, blocks)
        lane.limit = blocks

    @rule(pick=picks, age=st.integers(-1, 3))
    def forget_before(self, pick, age):
        number, lane = self.lane(pick)
        self.table.forget_before(number, lane.clock - age)
        lane.blocks = [block for block in lane.blocks if block.stamp >= lane.clock - age or block.copies > 1]

    @rule(pick=picks)
    def clear(self, pick):
        number, lane = self.lane(pick)
        self.table.clear(number)
        lane.blocks.clear()

    @rule(keys=prompts, block_size=st.sampled_from([1, 16]), start=st.integers(0, 40))
    def extend_matches(self, keys, block_size, start):
        expected = []
        for number in self.open:
            end = start // block_size
            while end < len(keys) and self.model.lanes[number].find("key", keys[end]):
                end += 1
            expected.append(max(start, end * block_size))
        tokens = np.full(len(self.open) + 1, start)
        before = self.memory()
        self.table.extend_matches(np.array([*self.open, NO_LANE]), u64(keys), block_size, tokens)
        assert tokens.tolist() == [*expected, start]
        assert self.memory() == before

    def memory(self):
        return [array.tobytes() for array in vars(self.table).values() if isinstance(array, np.ndarray)]

    @invariant()
    def holds_what_the_model_holds(self):
        for number in self.open:
            lane = self.model.lanes[number]
            assert self.table.size(number) == len(lane.blocks)
            for value in VALUES:
                block = lane.find("alias", value)
                assert key_of(self.table, number, value) == (block.key if block else None)
                assert matched(self.table, number, [value]) == bool(lane.find("key", value))
        assert self.table.used_bytes == self.model.used() * BYTES_PER_BLOCK
        assert self.table.evicted_blocks == self.model.evicted


TestTableMachine = TableMachine.TestCase
TestTableMachine.settings = settings(max_examples=80, stateful_step_count=50, deadline=None, derandomize=True)


def test_a_prefix_erodes_from_its_tail():
    table = BlockTable(4 * BYTES_PER_BLOCK)
    lane = table.open_lane()
    table.touch(lane, u64([1, 2, 3, 4]))
    table.touch(lane, u64([9]))
    assert matched(table, lane, [1, 2, 3, 4]) == 3


def test_a_pinned_prompt_stays_and_is_the_oldest_once_unpinned():
    table = BlockTable(2**10)
    lane = table.open_lane()
    table.limit(lane, 4)
    table.touch(lane, u64([1, 2]))
    table.pin(lane, u64([1, 2]))
    table.touch(lane, u64([3, 4]))
    table.touch(lane, u64([5]))
    assert (matched(table, lane, [1, 2]), matched(table, lane, [3, 4])) == (2, 1)
    table.unpin(lane, u64([1, 2]))
    table.touch(lane, u64([6]))
    assert (matched(table, lane, [1, 2]), matched(table, lane, [3, 4])) == (1, 1)


def test_a_prompt_longer_than_the_budget_keeps_its_head():
    table = BlockTable(4 * BYTES_PER_BLOCK)
    lane = table.open_lane()
    table.touch(lane, u64([1, 2]))
    table.touch(lane, u64(range(1, 11)))
    assert matched(table, lane, range(1, 11)) == 4


def test_a_busy_lane_does_not_push_out_a_small_one():
    table = BlockTable(1000 * BYTES_PER_BLOCK)
    small, busy = table.open_lane(), table.open_lane()
    table.touch(small, u64(range(100)))
    for start in range(0, 50_000, 100):
        table.touch(busy, u64(range(start, start + 100)))
    assert (matched(table, small, range(100)), table.size(busy), table.evicted_blocks) == (100, 900, 49_100)


def test_strided_and_read_only_keys_are_accepted():
    table = BlockTable(2**10)
    lane = table.open_lane()
    keys = np.frombuffer(u64(range(8)).tobytes(), np.uint64)[1::2]
    table.store(lane, keys, keys)
    assert matched(table, lane, [1, 3, 5, 7, 0]) == 4


def test_a_budget_of_less_than_one_block_is_refused():
    with pytest.raises(ValueError, match="budget"):
        BlockTable(BYTES_PER_BLOCK - 1)


def test_a_negative_limit_holds_nothing():
    table = BlockTable(2**10)
    lane = table.open_lane()
    table.limit(lane, -1)
    table.touch(lane, u64([1, 2]))
    assert table.size(lane) == 0


@pytest.mark.parametrize(("evicted", "exported"), [(0, 8), (2, 6), (4, 4)])
def test_an_export_in_parts_never_strays_into_entries_that_another_lane_has_taken(evicted, exported):
    table = BlockTable(8 * BYTES_PER_BLOCK)
    lane, other = table.open_lane(), table.open_lane()
    table.store(lane, u64(range(8)), u64(range(8)))
    parts = table.export(lane, 4)
    first = next(parts)
    table.store(other, u64(range(100, 100 + evicted)), u64(range(100, 100 + evicted)))
    assert np.concatenate([first, *parts])[:, 0].tolist() == list(range(exported))


def test_a_table_with_committed_buckets_takes_no_more_of_their_pages_for_its_first_prompt():
    keys = np.random.default_rng(0).integers(2**64, size=10_000, dtype=np.uint64)
    small, table = BlockTable(2**20), BlockTable(2**29, commit_buckets=True)  # 73 MiB of buckets
    small.store(small.open_lane(), keys, keys)  # loads the kernels
    lane, before = table.open_lane(), psutil.Process().memory_info().rss
    table.store(lane, keys, keys)
    assert psutil.Process().memory_info().rss - before < 2**24
    assert matched(table, lane, keys) == len(keys)
