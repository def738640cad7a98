"""The cache of an emulated or simulated rank that runs a hybrid model."""

from collections.abc import Sequence
from typing import NamedTuple

from adp_router.sim.model.eviction import Lru


class Lost(NamedTuple):
    """The keys that a call took out of the cache."""

    blocks: list[int]
    states: list[int]


class HybridCache:
    """A tree of attention blocks, some with the recurrent state at their end. The two age in separate orders.

    A block without a state is a *tombstone*. It stays while a job holds it or it leads to a state, and no longer.
    A job holds a prompt's blocks from the first on, and may lock the states of blocks that it holds, with
    `states.pin` and `states.unpin`.
    """

    def __init__(self, capacity_states: int, blocks: Lru) -> None:
        self.blocks = blocks
        self.states = Lru()
        self._capacity_states = capacity_states
        self._parent: dict[int, int | None] = {}
        self._children: dict[int, int] = {}

    def match(self, keys: Sequence[int], end: int) -> tuple[int, int]:
        """Of the first `end` blocks: how many are usable, and how many are held. Nothing changes."""
        usable = held = self.blocks.match(keys, 0, end)
        while usable and keys[usable - 1] not in self.states:
            usable -= 1
        return usable, held

    def hold(self, keys: Sequence[int], first: int, end: int) -> None:
        """Keep blocks `first` to `end` from eviction, adding those that are missing. The job holds those before."""
        for at in range(self.blocks.match(keys, first, end), end):
            self._parent[keys[at]] = keys[at - 1] if at else None
            self._children[keys[at]] = 0
            if at:
                self._children[keys[at - 1]] += 1
        self.blocks.touch(keys[first:end])
        self.blocks.pin(keys[first:end])

    def save(self, key: int) -> Lost | None:
        """Give a held block a state, or make its state the newest. None if there is no room, as all are locked."""
        victims = self.states.admit([key], self._capacity_states)
        if victims is None:
            return None
        return Lost([block for victim in victims for block in self._prune(victim)], victims)

    def release(self, keys: Sequence[int]) -> Lost:
        """A job lets go of all its blocks, after its locks."""
        self.blocks.touch(keys)
        self.blocks.unpin(keys)
        return Lost(self._prune(keys[-1]) if keys else [], [])

    def shrink(self, blocks: int) -> Lost:
        """Evict the oldest branches, each back to a state or a fork, until `blocks` are left or all are held."""
        lost = Lost([], [])
        while len(self.blocks) > blocks and (victims := self.blocks.evict(1)):
            leaf = victims[0]  # a block is held or newer than its children, and an idle leaf has a state
            self.states.remove(leaf)
            lost.states.append(leaf)
            lost.blocks.extend([leaf, *self._prune(self._unlink(leaf))])
        return lost

    def _prune(self, key: int | None) -> list[int]:
        """Remove the tombstones that lead nowhere, from this block upwards."""
        pruned = []
        while key is not None and not (self._children[key] or key in self.states or key in self.blocks.pins):
            self.blocks.remove(key)
            pruned.append(key)
            key = self._unlink(key)
        return pruned

    def _unlink(self, leaf: int) -> int | None:
        del self._children[leaf]
        parent = self._parent.pop(leaf)
        if parent is not None:
            self._children[parent] -= 1
        return parent
