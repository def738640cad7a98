"""Offloaded blocks against a plain model."""

from collections import Counter

import numpy as np
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from adp_router.cache.table import NO_LANE, BlockTable
from adp_router.reuse.tiers import Dropped, LowerTiers, Offloaded, Tier, loadable_tokens
from tests.reuse.common import case_of
from tests.support.arrays import u64

BLOCKS = 8
KEYS = u64(range(100, 100 + BLOCKS))
blocks = st.lists(st.integers(0, BLOCKS - 1), max_size=BLOCKS, unique=True) | st.just(list(range(BLOCKS)))
tiers = st.sampled_from(Tier)


class TiersMachine(RuleBasedStateMachine):
    """A block's alias is its number."""

    def __init__(self):
        super().__init__()
        self.table = BlockTable(2**12)
        self.gpu = self.table.open_lane()
        self.tiers = LowerTiers(self.table, self.gpu)
        self.on_gpu, self.held = set(), [Counter() for _ in Tier]

    @rule(held=blocks)
    def fill_gpu(self, held):
        self.table.clear(self.gpu)
        self.table.store(self.gpu, KEYS[held], u64(held))
        self.on_gpu = set(held)

    @rule(tier=tiers, offloaded=blocks)
    def offload(self, tier, offloaded):
        known = [block for block in offloaded if block in self.on_gpu or any(held[block] for held in self.held)]
        assert self.tiers.apply(Offloaded(tier, u64(offloaded))) == (known == offloaded)
        self.held[tier].update(known)

    @rule(tier=tiers, dropped=blocks)
    def drop(self, tier, dropped):
        self.tiers.apply(Dropped(tier, u64(dropped)))
        self.held[tier] -= Counter(dropped)

    @rule()
    def rebuild(self):
        saved = [list(self.table.export(lane, 3)) for lane in self.tiers.lanes]
        self.tiers.close()
        assert self.table.used_bytes == 0 or self.on_gpu
        self.tiers = LowerTiers(self.table, self.gpu)
        for lane, parts in zip(self.tiers.lanes, saved, strict=True):
            for rows in reversed(parts):
                self.table.restore(lane, rows)

    def plainly_loaded(self, block):
        loaded = [0, 0]
        while holding := [tier for tier in Tier if self.held[tier][block]]:
            while self.held[holding[0]][block]:
                loaded[holding[0]] += 16
                block += 1
        return loaded

    @invariant()
    def loads_each_run_from_the_fastest_tier(self):
        lanes = [np.array([lane, lane, NO_LANE]) for lane in self.tiers.lanes]
        loaded = loadable_tokens(self.table, lanes, KEYS, 16, np.array([0, 48, 0]))
        assert loaded.T.tolist() == [self.plainly_loaded(0), self.plainly_loaded(3), [0, 0]]


TestTiersMachine = case_of(TiersMachine, examples=30, steps=30)


def test_offloaded_blocks_may_be_larger_than_those_on_the_gpu():
    table = BlockTable(2**12)
    gpu = table.open_lane()
    tiers = LowerTiers(table, gpu)
    table.store(gpu, KEYS, KEYS)
    tiers.apply(Offloaded(Tier.CPU, KEYS[[3]]))
    tiers.apply(Offloaded(Tier.DISK, KEYS[[3, 7]]))
    lanes = [np.array([lane]) for lane in tiers.lanes]
    assert loadable_tokens(table, lanes, KEYS[3::4], 64, np.array([16])).tolist() == [[48], [64]]
