"""A copy of one rank's cache, kept from the engine's own events."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from adp_router.cache.kernels import Keys
from adp_router.cache.keys import NO_LOOKAHEAD, Lookahead, Prompt, Scope, Tokens, block_keys
from adp_router.cache.table import BlockTable


@dataclass(slots=True)
class Stored:
    """Blocks that follow `parent`, or start a prompt. Aliases are the engine's own hashes, which we treat as opaque."""

    aliases: Keys
    parent: int | None
    tokens: Tokens
    block_size: int
    adapter: str | None = None
    salt: str | None = None
    extras: Mapping[int, int] = field(default_factory=dict)
    """For blocks that depend on more than their tokens, such as an image: a hash of the rest, by position."""
    lookahead: Lookahead = NO_LOOKAHEAD
    """`tokens` go on for so many after the last block."""


@dataclass(slots=True)
class Removed:
    aliases: Keys
    events: int = 1
    """How many of the engine's events this stands for."""


@dataclass(slots=True)
class Cleared:
    pass


Event = Stored | Removed | Cleared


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

    def apply(self, event: Event) -> bool:
        """False if the blocks follow one that the mirror does not know, and so belong to no known scope."""
        if isinstance(event, Stored):
            return self._store(event)
        if isinstance(event, Removed):
            self._table.remove(self.lane, event.aliases)
        else:
            self.forget(partial=False)
        return True

    def forget(self, *, partial: bool) -> None:
        self._table.clear(self.lane)
        self._evicted = self._table.evicted_from(self.lane)
        self.epoch += 1
        self.block_size = None
        self.partial = partial
        self.is_hybrid = False

    def _store(self, event: Stored) -> bool:
        if event.lookahead != self.lookahead:
            if self.block_size is not None:  # such as those of a snapshot from before keys looked ahead
                self.forget(partial=True)
            self.lookahead = event.lookahead
        self.block_size = max(event.block_size, self.block_size or 0)  # some engines also announce parts of blocks
        announced_again = False
        if event.parent is None:
            parent: int | None = Scope(self.model, event.adapter, event.salt).root_key()
            # An engine would have reused a first block that it holds, so this is a report of a hit, not a new copy.
            recomputes = self.is_hybrid or self._drops_last_block
            announced_again = not recomputes and self._table.key_of(self.lane, int(event.aliases[0])) is not None
        else:
            parent = self._table.key_of(self.lane, event.parent)
        if parent is None:
            self.partial = True
            return False
        self._table.grow(self.lane, event.parent, _keys(event, parent), event.aliases, count_copies=not announced_again)
        return True


def _keys(event: Stored, parent: int) -> Keys:
    size, ahead, is_root = event.block_size, event.lookahead.tokens, event.parent is None
    if not event.extras:
        return block_keys(event.tokens, parent, size, ahead, is_root=is_root)
    keys = np.empty(len(event.aliases), np.uint64)
    for block in range(len(keys)):
        tokens, seed = event.tokens[block * size : (block + 1) * size + ahead], parent ^ event.extras.get(block, 0)
        keys[block] = parent = int(block_keys(tokens, seed, size, ahead, is_root=is_root and not block)[0])
    return keys
