"""A copy of one rank's cache, kept from the engine's own events."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from adp_router.cache.kernels import Keys, chain
from adp_router.cache.keys import Scope, Tokens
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


@dataclass(slots=True)
class Removed:
    aliases: Keys
    events: int = 1
    """How many of the engine's events this stands for."""


@dataclass(slots=True)
class Cleared:
    pass


Event = Stored | Removed | Cleared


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
        self._table = table
        self.model = model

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
        self.epoch += 1
        self.block_size = None
        self.partial = partial
        self.is_hybrid = False

    def _store(self, event: Stored) -> bool:
        self.block_size = max(event.block_size, self.block_size or 0)  # some engines also announce parts of blocks
        announced_again = False
        if event.parent is None:
            parent: int | None = Scope(self.model, event.adapter, event.salt).root_key()
            # An engine would have reused a first block that it holds, so this is a report of a hit, not a new copy.
            announced_again = not self.is_hybrid and self._table.key_of(self.lane, int(event.aliases[0])) is not None
        else:
            parent = self._table.key_of(self.lane, event.parent)
        if parent is None:
            self.partial = True
            return False
        self._table.store(self.lane, _keys(event, parent), event.aliases, count_copies=not announced_again)
        return True


def _keys(event: Stored, parent: int) -> Keys:
    if not event.extras:
        return chain(event.tokens, parent, event.block_size)
    keys = np.empty(len(event.aliases), np.uint64)
    for block, tokens in enumerate(event.tokens.reshape(-1, event.block_size)):
        keys[block] = parent = int(chain(tokens, parent ^ event.extras.get(block, 0), event.block_size)[0])
    return keys
