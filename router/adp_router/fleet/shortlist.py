"""Which endpoints to ask about a prompt, where there are too many to ask them all.

A prompt has *homes* at each of a few depths, by rendezvous hashing of its key there. A later turn has all the homes of
an earlier one, and every router computes the same, so whatever was placed on a home is found again with no state.
"""

import numpy as np
from xxhash import xxh3_64_intdigest

from adp_policies import BoolArray
from adp_policies.loads import REQUESTS
from adp_router.cache.keys import Prompt
from adp_router.fleet.fleet import Fleet

_DEPTHS_TOKENS = (128, 512, 2048, 8192, 32768)
_SPARES = 2
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Shortlist:
    """For one layout of a fleet."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._names = np.array([xxh3_64_intdigest(one.name.encode()) for one in fleet.endpoints], np.uint64)
        self._sizes = np.array([len(endpoint.ranks) for endpoint in fleet.endpoints], np.int64)
        self._firsts = np.cumsum(self._sizes) - self._sizes

    def choose(self, prompt: Prompt, usable: BoolArray) -> BoolArray:
        """The ranks of at most `max_probes` endpoints, each of which has a rank that is `usable`."""
        fleet = self._fleet
        candidates = np.logical_or.reduceat(usable, self._firsts).nonzero()[0]
        if len(candidates) <= fleet.config.max_probes:
            return usable
        count = (fleet.config.max_probes - _SPARES) // len(_DEPTHS_TOKENS)
        keys = fleet.keys_of(prompt)
        depths = [
            blocks - 1 for tokens in _DEPTHS_TOKENS if (blocks := -(-tokens // fleet.match_block_size)) <= len(keys)
        ]
        scores = (keys[depths, None] ^ self._names[candidates]) * _MULTIPLIER
        scores = (scores ^ scores >> np.uint64(32)) * _MULTIPLIER
        homes = scores.argpartition(count)[:, :count].ravel()
        active = np.add.reduceat((fleet.own + fleet.foreign)[:, REQUESTS], self._firsts)
        load = (active / self._sizes)[candidates]
        chosen = np.zeros(len(self._names), np.bool_)
        chosen[candidates[homes]] = True
        if not depths or load[homes].min() > load.mean():  # as under a system prompt that all requests share
            chosen[candidates[load.argpartition(_SPARES)[:_SPARES]]] = True
        return np.repeat(chosen, self._sizes)
