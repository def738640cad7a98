"""One table of block keys for the whole router, under one memory budget."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from adp_router.cache import kernels
from adp_router.cache.changes import Changes
from adp_router.cache.kernels import Keys
from adp_router.cache.keys import Lookahead

BYTES_PER_BLOCK = kernels.ENTRY.itemsize + 2 * np.dtype(np.int32).itemsize
NO_LANE = kernels.GARBAGE
_UNLIMITED = 2**62


class BlockTable:
    """Sets of block keys, called lanes. When the budget is spent, the largest lane loses its oldest block.

    A lane that `follow` or `link` has made a tree loses its oldest leaf instead.

    The arrays are sized once, so nothing is ever rehashed; the system commits their pages as they are first used.
    Keys scatter over all the buckets, so the first prompts wait for those pages, unless `commit_buckets` is set.
    """

    def __init__(self, budget_bytes: int, *, commit_buckets: bool = False) -> None:
        self.capacity = budget_bytes // BYTES_PER_BLOCK
        if not 0 < self.capacity < 2**31:  # the kernels check no bounds, and number entries in 32 bits
            raise ValueError(f"a budget of {budget_bytes} bytes is not between one block and 2**31 blocks")
        self._entries = np.zeros(self.capacity + 1, kernels.ENTRY)
        self._heads = np.zeros((2, self.capacity), np.int32)
        if commit_buckets:
            self._heads.fill(0)
        self._lanes = np.zeros(1, kernels.LANE)
        self._closed_lanes: list[int] = []

    def open_lane(self) -> int:
        if not self._closed_lanes:
            self._closed_lanes.append(len(self._lanes))
            self._lanes = np.concatenate([self._lanes, np.zeros(1, kernels.LANE)])
        lane = self._closed_lanes.pop()
        self.clear(lane)
        self.limit(lane, None)
        return lane

    def close_lane(self, lane: int) -> None:
        self.clear(lane)
        self._closed_lanes.append(lane)

    def limit(self, lane: int, blocks: int | None) -> None:
        """Set how many blocks `touch` leaves in the lane."""
        self._lanes["capacity"][lane] = _UNLIMITED if blocks is None else min(max(blocks, 0), _UNLIMITED)

    def size(self, lane: int) -> int:
        return int(self._lanes["size"][lane])

    @property
    def used_bytes(self) -> int:
        return int(self._lanes["size"][1:].sum()) * BYTES_PER_BLOCK

    @property
    def evicted_blocks(self) -> int:
        """How many blocks were lost to the budget."""
        return int(self._lanes["evicted"].sum())

    def evicted_from(self, lane: int) -> int:
        """It counts on when the lane is cleared or closed."""
        return int(self._lanes["evicted"][lane])

    def store(self, lane: int, keys: Keys, aliases: Keys) -> None:
        """Add blocks, each under the name by which it will be removed. A known alias gains a copy."""
        kernels.store(self._entries, self._heads, self._lanes, lane, keys, aliases)

    def follow(
        self, lane: int, changes: Changes, first: int, lookahead: Lookahead, *, recomputes: bool
    ) -> tuple[int, int, int]:
        """Store or remove the blocks of each event from `first` on, up to a store with another look-ahead.

        Gives where it stopped, how many stores followed an unknown block, and the largest block size.
        What cannot fit is left off the end of its chain.
        Unless the engine `recomputes` blocks that it holds, a prompt that is announced again gains no copies.
        """
        arrays = changes.events, changes.blocks, changes.aliases, changes.tokens, changes.extras
        return kernels.follow(self._entries, self._heads, self._lanes, lane, *arrays, first, *lookahead, recomputes)

    def link(self, lane: int, aliases: Keys, parents: Keys) -> None:
        """Give blocks that have no parent one, where the lane holds both."""
        kernels.link(self._entries, self._heads, self._lanes, lane, aliases, parents)

    def remove(self, lane: int, aliases: Keys) -> None:
        """Take one copy from each block. Unknown aliases are skipped."""
        kernels.remove(self._entries, self._heads, self._lanes, lane, aliases)

    def keys_of(self, lanes: NDArray[np.int64], aliases: Keys) -> tuple[Keys, Keys, NDArray[np.bool_]]:
        """Each alias's key and parent in the first of the lanes that holds it, and whether any does."""
        (keys, parents), known = np.zeros((2, len(aliases)), np.uint64), np.zeros(len(aliases), np.bool_)
        kernels.keys_of(self._entries, self._heads, self._lanes, lanes, aliases, keys, parents, known)
        return keys, parents, known

    def touch(self, lane: int, keys: Keys) -> NDArray[np.uint32]:
        """Make a prompt the newest, head last, and give each block's earlier stamp (0 for a new one)."""
        return kernels.touch(self._entries, self._heads, self._lanes, lane, keys)

    def pin(self, lane: int, keys: Keys) -> None:
        """Keep touched blocks from `limit` and `forget_before`, though not from the budget. They go on ageing."""
        kernels.pin(self._entries, self._heads, self._lanes, lane, keys, 1)

    def unpin(self, lane: int, keys: Keys) -> None:
        kernels.pin(self._entries, self._heads, self._lanes, lane, keys, -1)

    def forget_before(self, lane: int, stamp: int) -> None:
        """Drop the blocks that were last touched before the call that gave out this stamp."""
        kernels.forget_before(self._entries, self._heads, self._lanes, lane, stamp)

    def clear(self, lane: int) -> None:
        kernels.clear(self._entries, self._heads, self._lanes, lane)

    def export(self, lane: int, part_blocks: int) -> Iterator[NDArray[np.uint64]]:
        """A row for each block, newest first and in parts: its key, its alias, its number of copies and its parent.

        Between two parts the lane may be cleared or lose blocks to the budget, but must not change otherwise.
        A tree that loses blocks is put in another order, so that rows may then be missing or come twice.
        """
        tag, at, left = self._lanes[["tag", "newest", "size"]][lane].item()
        count = part_blocks
        while at and left > 0 and count == part_blocks:
            rows = np.empty((part_blocks, 4), np.uint64)
            count, at = kernels.export(self._entries, tag, at, rows)
            left -= count
            yield rows[:count]

    def restore(self, lane: int, blocks: NDArray[np.uint64]) -> None:
        """Add rows that `export` gave, as the newest. `link` them once all are there."""
        kernels.restore(self._entries, self._heads, self._lanes, lane, blocks)

    def extend_matches(self, lanes: NDArray[np.int64], keys: Keys, block_size: int, tokens: NDArray[np.int64]) -> None:
        """Lengthen `tokens[i]` for as long as `lanes[i]` holds the next block. The table does not change."""
        kernels.extend_matches(self._entries, self._heads, self._lanes, lanes, keys, block_size, tokens)

    def bisect_matches(self, lanes: NDArray[np.int64], keys: Keys, tokens: NDArray[np.int64]) -> None:
        """`extend_matches` for blocks of one token, in caches that hold all the tokens before any that they hold."""
        kernels.bisect_matches(self._entries, self._heads, self._lanes, lanes, keys, tokens)

    def resume_block(self, needs: NDArray[np.int64], keys: Keys, naming_lane: int = NO_LANE) -> int:
        """The most blocks of `keys` that meet every need. The table does not change.

        A need is a row (lane, step, count): the number of blocks is a multiple of `step`, and the lane holds the last
        `count` of every `step`-th block. With a `naming_lane`, it holds them under the aliases that they have there.
        """
        return kernels.resume_block(self._entries, self._heads, self._lanes, needs, naming_lane, keys)
