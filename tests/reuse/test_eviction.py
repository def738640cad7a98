"""The eviction order and the hybrid cache against plain models."""

from collections import Counter

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from adp_router.sim.model.eviction import Lru
from adp_router.sim.model.hybrid_cache import HybridCache
from tests.reuse.common import case_of, path_keys

key_lists = st.lists(st.integers(0, 9), max_size=5, unique=True)
paths = st.lists(st.integers(1, 2), min_size=1, max_size=5).map(path_keys)
picks = st.integers(0, 11)


class PlainLru:
    def __init__(self):
        self.order = []  # oldest first
        self.pins = Counter()

    def touch(self, keys):
        self.order = [key for key in self.order if key not in keys] + keys[::-1]

    def evict(self, wanted, protected=()):
        victims = [key for key in self.order if not self.pins[key] and key not in protected][:wanted]
        if len(victims) < wanted:
            return None
        self.order = [key for key in self.order if key not in victims]
        return victims

    def admit(self, keys, capacity):
        victims = self.evict(max(len({*self.order, *keys}) - capacity, 0), keys)
        if victims is not None:
            self.touch(keys)
        return victims


class LruMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.lru, self.plain, self.pinned = Lru(), PlainLru(), []

    @rule(keys=key_lists, pin=st.booleans())
    def touch(self, keys, pin):
        self.lru.touch(keys)
        self.plain.touch(keys)
        if pin:
            self.pin(keys)

    @rule(keys=key_lists)
    def pin(self, keys):
        keys = [key for key in keys if key in self.plain.order]
        self.lru.pin(keys)
        self.plain.pins.update(keys)
        self.pinned.append(keys)

    @precondition(lambda self: self.pinned)
    @rule(pick=picks)
    def unpin(self, pick):
        keys = self.pinned.pop(pick % len(self.pinned))
        self.lru.unpin(keys)
        self.plain.pins.subtract(keys)

    @rule(wanted=st.integers(0, 3), protected=key_lists)
    def evict(self, wanted, protected):
        assert self.lru.evict(wanted, protected) == self.plain.evict(wanted, protected)

    @rule(keys=key_lists, capacity=st.integers(0, 8))
    def admit(self, keys, capacity):
        assert self.lru.admit(keys, capacity) == self.plain.admit(keys, capacity)

    @invariant()
    def holds_the_same(self):
        assert len(self.lru) == len(self.plain.order)
        assert [key for key in range(10) if self.lru.match([key], 0, 1)] == sorted(self.plain.order)

    def teardown(self):
        while self.pinned:
            self.unpin(0)
        assert self.lru.evict(len(self.lru)) == self.plain.order


class HybridMachine(RuleBasedStateMachine):
    """The plain model keeps no tree. It finds the blocks that are needed anew after each change."""

    @initialize(capacity=st.integers(1, 4))
    def build(self, capacity):
        self.cache, self.capacity = HybridCache(capacity, Lru()), capacity
        self.blocks, self.states, self.jobs = PlainLru(), PlainLru(), []

    def expect(self, lost, change):
        blocks, states = set(self.blocks.order), set(self.states.order)
        change()
        self.drop_what_leads_nowhere()
        assert sorted(lost.blocks) == sorted(blocks - set(self.blocks.order))
        assert sorted(lost.states) == sorted(states - set(self.states.order))

    def drop_what_leads_nowhere(self):
        self.states.order = [key for key in self.states.order if key in self.blocks.order]
        needed = {above for key in self.states.order for above in path_keys(str(key))}
        self.blocks.order = [key for key in self.blocks.order if key in needed or self.blocks.pins[key]]

    @rule(keys=paths, cut=st.integers(0, 5))
    def start(self, keys, cut):
        usable, held = self.cache.match(keys, len(keys))
        assert held == sum(key in self.blocks.order for key in keys)
        assert usable == max((at + 1 for at, key in enumerate(keys) if key in self.states.order), default=0)
        cut = min(cut, len(keys))
        for first, end in ((0, cut), (cut, len(keys))):
            self.cache.hold(keys, first, end)
            self.blocks.touch(keys[first:end])
        self.blocks.pins.update(keys)
        locks = keys[usable - 1 : usable] if usable else []
        self.cache.states.pin(locks)
        self.states.pins.update(locks)
        self.jobs.append((keys, locks))

    @precondition(lambda self: self.jobs)
    @rule(pick=picks, block=picks, then_finish=st.booleans())
    def save(self, pick, block, then_finish):
        keys = self.jobs[pick % len(self.jobs)][0]
        key = keys[-1 - block % len(keys)]
        lost = self.cache.save(key)
        if lost is None:
            assert self.states.admit([key], self.capacity) is None
        else:
            self.expect(lost, lambda: self.states.admit([key], self.capacity))
        if then_finish:
            self.finish(pick)

    @precondition(lambda self: self.jobs)
    @rule(pick=picks)
    def finish(self, pick):
        keys, locks = self.jobs.pop(pick % len(self.jobs))
        self.cache.states.unpin(locks)
        self.states.pins.subtract(locks)
        self.blocks.pins.subtract(keys)
        self.expect(self.cache.release(keys), lambda: self.blocks.touch(keys))

    @rule(blocks=st.integers(0, 8))
    def shrink(self, blocks):
        def plainly():
            while len(self.blocks.order) > blocks and self.blocks.evict(1):
                self.drop_what_leads_nowhere()

        self.expect(self.cache.shrink(blocks), plainly)

    @invariant()
    def holds_the_same(self):
        for held, plain in ((self.cache.blocks, self.blocks), (self.cache.states, self.states)):
            assert len(held) == len(plain.order)
            assert all(key in held for key in plain.order)


TestLruMachine = case_of(LruMachine)
TestHybridMachine = case_of(HybridMachine)


def serve(cache, keys):
    cache.hold(keys, 0, len(keys))
    cache.save(keys[-1])
    cache.release(keys)


def test_a_pin_does_not_make_a_key_newer():
    lru = Lru()
    lru.touch([1, 2, 3])
    lru.pin([2, 3])
    lru.touch([4, 5])
    assert lru.evict(1) == [1]
    lru.unpin([2, 3])
    assert lru.evict(3) == [3, 2, 5]


def test_an_offload_that_cannot_fit_evicts_nothing():
    lru = Lru()
    lru.touch([1, 2, 3])
    lru.pin([3])
    assert lru.admit([1, 4, 5], capacity=3) is None
    assert (len(lru), lru.admit([1, 4], capacity=3)) == (3, [2])


def test_reuse_can_vanish_without_any_block_being_evicted():
    cache = HybridCache(2, Lru())
    for keys in ([1, 2], [1, 2, 3, 4], [9]):
        serve(cache, keys)
    assert cache.match([1, 2, 3, 7], 4) == (0, 3)
    assert cache.match([1, 2, 3, 4], 4) == (4, 4)


def test_ten_thousand_branches_leave_nothing_behind():
    cache, trunk = HybridCache(64, Lru()), list(range(12))
    cache.hold(trunk, 0, len(trunk))
    cache.save(trunk[-1])
    cache.states.pin(trunk[-1:])
    for branch in range(100, 20_100, 2):
        serve(cache, [*trunk[: branch % 11], branch, branch + 1])
    cache.shrink(0)
    assert (len(cache.blocks), len(cache.states), cache.match(trunk, 12)) == (12, 1, (12, 12))
    assert {len(held) for held in vars(cache).values() if isinstance(held, dict)} == {12}
