"""A run of one rank's stores and removals, in flat arrays. Decoding makes an event of every block, and a call of a
kernel costs many times what a block does, so a whole run reaches the table in one call."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from adp_router.cache.kernels import CHILD, ROOT, Keys, Rows
from adp_router.cache.keys import Tokens

NO_EXTRAS: Rows = np.zeros((0, 3), np.uint64)


@dataclass(slots=True)
class Changes:
    events: Rows
    """A row of `kernels.EVENT_COLUMNS` for each, in the engine's order."""
    blocks: NDArray[np.int64]
    """How many of `aliases` each event has. A store has at least one."""
    aliases: Keys
    tokens: Tokens
    """For each store, those of its blocks, and then those that it looks ahead to."""
    extras: Rows
    """In order, for each block that depends on more than its tokens: its event, its place, and a hash of the rest."""
    roots: Sequence[tuple[int, str | None, str | None]]
    """The events that start a prompt, each with its adapter and its salt."""
    adapters: Collection[str]


def one_store(
    aliases: Keys,
    parent: int | None,
    tokens: Tokens,
    block_size: int,
    *,
    adapter: str | None = None,
    salt: str | None = None,
    extras: Mapping[int, int] | None = None,
) -> Changes:
    """Blocks that follow `parent`, or start a prompt. Aliases are the engine's own hashes, which we treat as opaque.

    `extras` is for blocks that depend on more than their tokens, such as an image: a hash of the rest, by position.
    """
    kind = ROOT if parent is None else CHILD
    return Changes(
        np.array([[kind, parent or 0, block_size, 0, 0]], np.uint64),
        np.array([len(aliases)]),
        aliases,
        tokens,
        np.array([(0, *extra) for extra in sorted(extras.items())], np.uint64) if extras else NO_EXTRAS,
        [(0, adapter, salt)] if kind == ROOT else [],
        [] if adapter is None else [adapter],
    )
