"""The `learned` source: a rank is taken to hold what was sent there, until its `cached_tokens` say otherwise."""

import numpy as np
from numpy.typing import NDArray

from adp_router.cache.kernels import Keys
from adp_router.cache.keys import Prompt
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.ranks import Rank

Stamps = NDArray[np.uint32]

_MISS_SHARE = 0.25  # a smaller shortfall may be the engine's block size, which we need not know
_SHRINK = 0.75
_GROWTH_ON_HIT = 1.05
_GROWTH_ON_SURPRISE = 1.25
_MIN_PROMPTS = 16


def learn(fleet: Fleet, rank: Rank, prompt: Prompt) -> Stamps:
    """Note that the rank has prefilled the prompt. The stamps say when each block was last used before."""
    return fleet.table.touch(rank.learned_lane, fleet.keys_of(prompt))


def pin(fleet: Fleet, rank: Rank, prompt: Prompt) -> Keys | None:
    """Keep a learned prompt for as long as it runs, as the engine does. Gives the keys to unpin, if it could go."""
    if not rank.capacity_tokens:
        return None
    keys = fleet.keys_of(prompt)
    fleet.table.pin(rank.learned_lane, keys)
    return keys


def correct(fleet: Fleet, rank: Rank, stamps: Stamps, predicted_tokens: int, cached_tokens: int) -> None:
    """Move the rank's capacity towards where its misses begin.

    To forget a prompt that is held loses a hit, while to expect one that has gone costs little. And not every miss is
    for want of room: llama.cpp overwrites the tail of a similar prompt. So a miss shrinks the capacity by only a part,
    and each hit wins some back.
    """
    table, lane, match_block_size = fleet.table, rank.learned_lane, fleet.match_block_size
    held_tokens, capacity = table.size(lane) * match_block_size, rank.learned_capacity_tokens
    slack = max(predicted_tokens * _MISS_SHARE, match_block_size)
    first_lost = -(-cached_tokens // match_block_size)
    if predicted_tokens - cached_tokens > slack and first_lost < len(stamps) and stamps[first_lost]:
        if not cached_tokens:  # a prompt's head is the last of it to be evicted, so all that is older has gone too
            table.forget_before(lane, int(stamps[0]) + 1)
        capacity = max(int(held_tokens * _SHRINK), _MIN_PROMPTS * len(stamps) * match_block_size)
    elif capacity is None or not cached_tokens or held_tokens + match_block_size <= capacity:
        return
    else:
        is_surprise = cached_tokens - predicted_tokens > slack
        capacity = int(held_tokens * (_GROWTH_ON_SURPRISE if is_surprise else _GROWTH_ON_HIT))
    rank.learned_capacity_tokens = capacity
    fleet.limit_learned(rank)
