"""How many recent requests branched off a cached prefix at the same block.

A conversation's match ends further on with each turn, so only a prefix that many share counts for more than nothing.
"""

from math import exp

_FADES_OVER = 100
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

    def of(self, key: int, own_share: float, *, is_stored: bool) -> float:
        """A small burst on a prefix that is still being prefilled earns it no copies.

        That holds less as more of each prompt is its own, since those parts would queue on one rank.
        """
        burst = 0.0 if is_stored else _BURST * max(1 - own_share / _OWN_SHARE, 0.0)
        return max(self._uses(key) - burst, 0.0) * (_HYBRID_WEIGHT if self.is_hybrid else 1.0)

    def count(self, key: int | None) -> None:
        """Note a request, whose match ends at `key`, if it has one."""
        self._requests += 1
        if key is not None:
            self._young[key] = self._uses(key) + 1, self._requests
        if not self._requests % _GENERATION:
            self._young, self._old = {}, self._young

    def _uses(self, key: int) -> float:
        uses, request = self._young.get(key) or self._old.get(key) or (0.0, 0)
        return uses and uses * exp((request - self._requests) / _FADES_OVER)
