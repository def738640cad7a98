"""Where a hybrid model resumes: against a plain model, and against what vLLM's cache manager did."""

import asyncio
import json
from itertools import groupby

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from adp_router.cache.changes import one_store
from adp_router.cache.keys import Prompt, Scope
from adp_router.cache.mirror import Mirror
from adp_router.cache.table import BYTES_PER_BLOCK, BlockTable
from adp_router.config.schema import PoolConfig
from adp_router.engines.events import Decoder
from adp_router.engines.feed import Feed
from adp_router.fleet.feeds import Feeds
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.matching import match
from adp_router.fleet.reusing import BRANCH
from adp_router.reuse.hybrid import (
    MAX_GROUPS,
    GroupRemoved,
    GroupStored,
    PredictedStates,
    Resume,
    SparseGroups,
    StateRule,
)
from adp_router.telemetry.metrics import Metrics
from tests.reuse.common import case_of, path_keys
from tests.support.arrays import u32, u64
from tests.support.paths import DATA
from tests.support.publishers import batch

RECORDED = [json.loads(line) for line in (DATA / "reuse/vllm-0.32.0-groups.jsonl").read_text().splitlines()]
LAYOUTS = {name: list(rows) for name, rows in groupby(RECORDED, lambda row: row["layout"])}


class Rank:
    def __init__(self, block_size):
        self.table, self.block_size = BlockTable(2**20), block_size
        self.mirror = Mirror(self.table, "m")
        self.groups = SparseGroups(self.table, self.mirror.lane)

    def store(self, length):
        """The block that ends at token t has the hash t."""
        hashes = u64(range(self.block_size, length + 1, self.block_size))
        self.mirror.apply(one_store(hashes, None, u32(range(length)), self.block_size))

    def held(self, tokens):
        keys, held = Prompt.of(Scope("m"), u32(tokens)).keys(self.block_size, "m"), np.zeros(1, np.int64)
        self.table.extend_matches(np.array([self.mirror.lane]), keys, self.block_size, held)
        return keys, self.block_size, int(held[0])

    def resume(self, tokens):
        return self.groups.resume(*self.held(tokens))


class Told(Feed):
    async def run(self):
        """The test hands it the events."""


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_the_events_of_vllm_predict_its_hits(layout):
    pool = PoolConfig.model_validate({"model": "m", "endpoints": ["http://engine.invalid"]})
    fleet, decoder, predicted = Fleet(pool, BlockTable(2**20)), Decoder(), []
    feed = Told(Feeds(fleet, None, Metrics(), None)._sink(fleet.ranks[0]))
    for row in LAYOUTS[layout]:
        found = match(fleet, Prompt.of(Scope("m"), u32(row["tokens"])), None)
        predicted.append((found.matched[0], 0 if found.reuse is None else found.reuse[BRANCH, 0]))
        feed.apply(decoder.decode(batch(*row["events"])))
        await asyncio.sleep(0)  # the fleet is refreshed in the next turn of the loop
    assert [usable for usable, _ in predicted] == [row["hit"] for row in LAYOUTS[layout]]
    if layout != "coarse window":  # there vLLM rounds the branching point to the coarser block
        assert [branch for _, branch in predicted] == [row["branch"] for row in LAYOUTS[layout]]


@pytest.mark.parametrize(("layout", "interval"), [("states", None), ("periodic states", 8)])
def test_the_rule_gives_the_states_that_vllm_saves(layout, interval):
    rule, ends = StateRule(4, interval), {None: 0}
    for row in LAYOUTS[layout]:
        stored = [raw for raw in row["events"] if raw["type"] == "BlockStored"]
        for raw in stored:
            if raw["kv_cache_spec_kind"] == "full_attention":
                ends[raw["block_hashes"][0]] = ends[raw.get("parent_block_hash")] + 4
        saved = [ends[name] for raw in stored if raw["kv_cache_spec_kind"] == "mamba" for name in raw["block_hashes"]]
        length = len(row["tokens"])
        assert rule.positions(Resume(row["hit"], row["branch"]), length) == [end for end in saved if end < length]


def test_a_short_match_with_a_state_beats_a_long_one_without():
    long, short = Rank(16), Rank(16)
    long.store(8192)
    long.groups.apply(GroupStored(1, u64([]), 16, None))
    short.store(4096)
    short.groups.apply(GroupStored(1, u64([4096]), 16, None))
    assert (long.resume(range(9000)), short.resume(range(9000))) == ((0, 8192), (4096, 0))


def test_a_window_needs_its_own_blocks_and_no_others():
    rank = Rank(16)
    rank.store(1024)
    rank.groups.apply(GroupStored(1, u64(range(16, 1025, 16)), 16, 128))
    rank.groups.apply(GroupRemoved(1, u64(range(16, 897, 16))))
    assert rank.resume(range(1100)) == (1024, 0)
    rank.groups.apply(GroupRemoved(1, u64([912])))
    assert rank.resume(range(1100)) == (0, 1024)


def test_a_window_of_finer_blocks_is_checked_where_attention_blocks_end():
    rank = Rank(16)
    rank.store(128)
    rank.groups.apply(GroupStored(1, u64(range(4, 129, 4)), 4, 32))
    rank.groups.apply(GroupRemoved(1, u64([112])))
    assert rank.resume(range(200)) == (96, 128)


def test_groups_that_no_engine_has_are_refused():
    groups = Rank(16).groups
    assert not any(groups.apply(GroupStored(0, u64([1]), *shape)) for shape in [(0, None), (16, 0), (2**64, 8)])
    taken = [groups.apply(GroupStored(group, u64([1]), 16, None)) for group in range(MAX_GROUPS + 1)]
    assert taken == [True] * MAX_GROUPS + [False]


class GroupsMachine(RuleBasedStateMachine):
    LENGTH = 24
    shapes = st.tuples(st.sampled_from([2, 4, 6]), st.integers(2, 11)) | st.just((2, None))
    ends = st.lists(st.integers(1, LENGTH // 2).map(lambda block: 2 * block), max_size=12, unique=True)

    @initialize(shapes=st.lists(shapes, min_size=1, max_size=3))
    def build(self, shapes):
        self.rank, self.shapes, self.held = Rank(2), shapes, {}
        self.rank.store(self.LENGTH)

    @rule(pick=st.integers(0, 5), ends=ends | st.just(list(range(2, LENGTH + 1, 2))))
    def store(self, pick, ends):
        group = pick % len(self.shapes)
        ends = [end for end in ends if end % self.shapes[group][0] == 0]
        assert self.rank.groups.apply(GroupStored(group, u64(ends), *self.shapes[group]))
        self.held.setdefault(group, []).extend(ends)

    @rule(group=st.integers(0, 2), ends=ends)
    def remove(self, group, ends):
        self.rank.groups.apply(GroupRemoved(group, u64(ends)))
        for end in set(ends) & set(self.held.get(group, ())):
            self.held[group].remove(end)

    @rule()
    def forget(self):
        self.rank.groups.forget()
        self.held.clear()
        assert self.rank.table.used_bytes == self.rank.table.size(self.rank.mirror.lane) * BYTES_PER_BLOCK

    def can_resume(self, group, end):
        size, window = self.shapes[group]
        read = range(max(end - window + 1, 0), end) if window else range(end)[-1:]
        return end % size == 0 and all((token // size + 1) * size in self.held[group] for token in read)

    @invariant()
    def resumes_at_the_deepest_place_that_suits_every_group(self):
        for held in (self.LENGTH, 14):
            usable = max(end for end in range(0, held + 1, 2) if all(self.can_resume(g, end) for g in self.held))
            assert self.rank.resume(range(held + 1)) == (usable, held if held > usable else 0)


class PredictionMachine(RuleBasedStateMachine):
    """A block is one token, and a state is saved at the prompt's end and at the branching point."""

    @initialize(capacity=st.integers(1, 6))
    def build(self, capacity):
        self.states = PredictedStates(BlockTable(2**12), StateRule(1), capacity)
        self.capacity, self.order = capacity, []

    def save(self, keys, ends):
        saved = [keys[end - 1] for end in sorted(set(ends)) if end]
        self.order = ([key for key in self.order if key not in saved] + saved)[-self.capacity :]

    @rule(path=st.lists(st.integers(1, 2), min_size=1, max_size=5), held=st.integers(0, 5), cached=st.integers(-5, 5))
    def serve(self, path, held, cached):
        keys, held, cached = path_keys(path), min(held, len(path)), min(cached, len(path))
        usable = max(end for end in range(held + 1) if not end or keys[end - 1] in self.order)
        resume = self.states.resume(u64(keys), 1, held)
        assert resume == (usable, held if held > usable else 0)
        self.states.learn(u64(keys), 1, resume, len(keys) + 1)
        self.save(keys, [usable, held, len(keys)])
        if cached >= 0:
            self.states.correct(u64(keys), 1, resume, len(keys) + 1, cached)
        if cached >= 0 and cached != usable:
            self.order = [key for key in self.order if key not in keys[cached:usable]]
            self.save(keys, [cached, max(held, cached), len(keys)])


TestGroupsMachine = case_of(GroupsMachine, steps=20)
TestPredictionMachine = case_of(PredictionMachine, examples=25)


@pytest.mark.parametrize(
    ("at_branch", "saved"),
    [("also", [512, 896, 1024, 1280]), ("instead", [512, 896, 1280]), ("never", [512, 1024, 1280])],
)
def test_the_branching_point_adds_a_state_or_replaces_one(at_branch, saved):
    assert StateRule(64, 512, at_branch).positions(Resume(0, 900), 1300) == saved


def test_the_third_request_with_a_shared_opening_is_the_first_to_reuse_it():
    states, predicted = PredictedStates(BlockTable(2**16), StateRule(64, at_branch="instead")), []
    for number, held in enumerate([0, 896, 896]):
        keys = Prompt.of(Scope("m"), u32([*range(900), *[number] * 100])).keys(16, "m")
        predicted.append(states.resume(keys, 16, held))
        states.learn(keys, 16, predicted[-1], 1000)
    assert predicted == [(0, 0), (0, 896), (896, 0)]
