"""Single steps on a block table, of which the router takes many in one call."""

import numpy as np

from adp_router.cache import kernels


def grow(table, lane, parent, keys, aliases, *, count_copies=True):
    """Store a chain of blocks that follows the alias `parent`."""
    after = aliases[0] if parent is None else parent
    kernels.grow(table._entries, table._heads, table._lanes, lane, after, keys, aliases, int(count_copies))


def key_of(table, lane, alias):
    keys, _, known = table.keys_of(np.array([lane]), np.array([alias], np.uint64))
    return int(keys[0]) if known[0] else None
