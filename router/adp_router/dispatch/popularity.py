"""How many recent requests branched off a cached prefix at the same block.

A conversation's match ends further on with each turn, so only a prefix that many share counts for more than nothing.
"""

from math import exp

from adp_router.cache.kernels import Keys

_FADES_OVER = 100
_FADE = exp(-1 / _FADES_OVER)
_BURST = 6
_OWN_SHARE = 0.1
_HYBRID_WEIGHT = 0.1
_GENERATION = 10 * _FADES_OVER


class Popularity:
    def __init__(self) -> None:
        self._young: dict[int, tuple[float, int]] = {}
        self._old: dict[int, tuple[float, int]] = {}
        self._requests = 0
        self.is_hybrid = False
        """A copy then takes two prefills, as only the second leaves a state at the fork, and it pushes out another."""

    def of(self, keys: Keys, block_size: int, length: int, matched: int, expected: int, *, counts: bool) -> float:
        """For a prompt's best match, in tokens. If it `counts`, the request is then added to the recent ones.

        A small burst on a prefix that is still being prefilled earns it no copies. That holds less as more of each
        prompt is its own, since those parts would queue on one rank.
        """
        blocks, uses, number = expected // block_size, 0.0, self._requests
        self._requests += counts
        if 0 < blocks <= len(keys):
            key = keys.item(blocks - 1)
            uses, last = self._young.get(key) or self._old.get(key) or (0.0, number)
            uses *= exp((last - number) / _FADES_OVER)
            if counts:
                self._young[key] = uses * _FADE + 1, number + 1
            if matched // block_size != blocks:
                own_share = max(1 - (blocks + 1) * block_size / length, 0.0)
                uses = max(uses - _BURST * max(1 - own_share / _OWN_SHARE, 0.0), 0.0)
        if counts and not self._requests % _GENERATION:
            self._young, self._old = {}, self._young
        return uses * _HYBRID_WEIGHT if self.is_hybrid else uses
