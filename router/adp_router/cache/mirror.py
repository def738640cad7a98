"""A copy of one rank's cache, kept from the engine's own events."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from adp_router.cache.changes import Changes
from adp_router.cache.kernels import AFTER, AHEAD, READS_LAST, Keys
from adp_router.cache.keys import NO_LOOKAHEAD, Lookahead, Prompt, Scope
from adp_router.cache.table import BlockTable


@dataclass(slots=True)
class Removed:
    aliases: Keys


@dataclass(slots=True)
class Cleared:
    pass


Event = Changes | Removed | Cleared


class MatchRule(NamedTuple):
    """How an engine looks a prompt up. Mirrors with the same rule are matched together."""

    block_size: int
    lookahead: Lookahead
    drops_last_block: bool

    def match(
        self, table: BlockTable, lanes: NDArray[np.int64], prompt: Prompt, model: str, tokens: NDArray[np.int64]
    ) -> None:
        """Raise `tokens[i]` to the hit that the rank mirrored in `lanes[i]` would have. The table does not change."""
        keys = prompt.keys(self.block_size, model, self.lookahead)
        held = tokens.copy() if self.drops_last_block else tokens
        if self.block_size == 1:  # a radix tree's tokens, of which a walk would look up too many
            table.bisect_matches(lanes, keys, held)
        else:
            table.extend_matches(lanes, keys, self.block_size, held)
        if self.drops_last_block:
            np.maximum(tokens, held - self.block_size, out=tokens)


class Mirror:
    """Holds keys only. A block inherits its scope through its parent's key, so no salt is ever kept."""

    def __init__(self, table: BlockTable, model: str) -> None:
        self.lane = table.open_lane()
        self.block_size: int | None = None
        self.partial = False
        """The rank is known to hold blocks that the mirror has missed."""
        self.epoch = 0
        """Goes up each time that the mirror is emptied."""
        self.is_hybrid = False
        """The rank needs a state or a window too, and without one computes again the blocks that it holds."""
        self.lookahead = NO_LOOKAHEAD
        self.has_draft_model = False
        """Unless its blocks are named by what follows them, the rank computes the last block of each hit again."""
        self._table = table
        self._evicted = table.evicted_from(self.lane)
        self.model = model

    @property
    def rule(self) -> MatchRule | None:
        """None while no event has shown it."""
        if self.block_size is None:
            return None
        return MatchRule(self.block_size, self.lookahead, self._drops_last_block)

    @property
    def _drops_last_block(self) -> bool:
        return self.has_draft_model and not self.lookahead.tokens

    def note_evictions(self) -> bool:
        """Whether the budget has taken blocks since the last call, which leaves the mirror partial."""
        before, self._evicted = self._evicted, self._table.evicted_from(self.lane)
        self.partial |= self._evicted != before
        return self._evicted != before

    def apply(self, event: Event) -> int:
        """Gives the number of stores that follow a block which the mirror does not know, and so have no known scope."""
        if isinstance(event, Changes):
            return self._follow(event)
        if isinstance(event, Removed):
            self._table.remove(self.lane, event.aliases)
        else:
            self.forget(partial=False)
        return 0

    def forget(self, *, partial: bool) -> None:
        self._table.clear(self.lane)
        self._evicted = self._table.evicted_from(self.lane)
        self.epoch += 1
        self.block_size = None
        self.partial = partial
        self.is_hybrid = False

    def _follow(self, changes: Changes) -> int:
        events, done, all_orphans = changes.events, 0, 0
        for number, adapter, salt in changes.roots:
            events[number, AFTER] = Scope(self.model, adapter, salt).root_key()
        while True:
            recomputes = self.is_hybrid or self._drops_last_block
            done, orphans, size = self._table.follow(self.lane, changes, done, self.lookahead, recomputes=recomputes)
            if size > (self.block_size or 0):  # some engines also announce parts of blocks
                self.block_size = size
            self.partial |= orphans > 0
            all_orphans += orphans
            if done == len(events):
                return all_orphans
            if self.block_size is not None:  # such as those of a snapshot from before keys looked ahead
                self.forget(partial=True)
            self.lookahead = Lookahead(int(events[done, AHEAD]), bool(events[done, READS_LAST]))
