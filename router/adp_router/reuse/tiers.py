"""Blocks that a rank has offloaded from its GPU, and how much of a prompt each tier would supply."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from adp_router.cache.kernels import Keys
from adp_router.cache.table import BlockTable


class Tier(IntEnum):
    """The tiers below the GPU, fastest first."""

    CPU = 0
    DISK = 1


@dataclass(frozen=True, slots=True)
class Offloaded:
    tier: Tier
    aliases: Keys


@dataclass(frozen=True, slots=True)
class Dropped:
    tier: Tier
    aliases: Keys


class LowerTiers:
    """A lane for each lower tier of one rank.

    By default vLLM names an offloaded block by its hash alone. A block is always copied from a tier that holds it,
    so its key is taken from there, and with it its scope.
    """

    def __init__(self, table: BlockTable, gpu_lane: int) -> None:
        self._table = table
        self.lanes = [table.open_lane() for _ in Tier]
        self._sources = np.array([gpu_lane, *self.lanes], np.int64)

    def apply(self, event: Offloaded | Dropped) -> bool:
        """False if some of the offloaded blocks are known in no tier. The others are kept."""
        if isinstance(event, Dropped):
            self._table.remove(self.lanes[event.tier], event.aliases)
            return True
        keys, parents, known = self._table.keys_of(self._sources, event.aliases)
        self._table.store(self.lanes[event.tier], keys[known], event.aliases[known])
        self._table.link(self.lanes[event.tier], event.aliases[known], parents[known])
        return bool(known.all())

    def close(self) -> None:
        for lane in self.lanes:
            self._table.close_lane(lane)


def loadable_tokens(
    table: BlockTable, lanes: Sequence[NDArray[np.int64]], keys: Keys, block_size: int, gpu_tokens: NDArray[np.int64]
) -> NDArray[np.int64]:
    """The tokens that each rank would load from each tier, as `[tier, rank]`, after the `gpu_tokens` that it holds.

    `lanes[tier][rank]` is a lane or `NO_LANE`, and `block_size` the size in which blocks are offloaded. Each run of
    blocks is counted for the fastest tier that holds its first. Changes nothing.
    """
    loaded = np.zeros((len(lanes), len(gpu_tokens)), np.int64)
    reach = gpu_tokens.copy()
    while True:
        for tier, tier_lanes in enumerate(lanes):
            before = reach.copy()
            table.extend_matches(tier_lanes, keys, block_size, reach)
            gained = reach - before
            loaded[tier] += gained
            if tier and gained.any():
                break  # a faster tier may hold what follows
        else:
            return loaded
