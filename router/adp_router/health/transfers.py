"""Tells which of its two ranks a failed transfer speaks against. No I/O."""

from collections import Counter

from adp_router.fleet.fleet import Fleet
from adp_router.fleet.ranks import GONE, Rank


class TransferRuns:
    """A rank whose transfers all fail has failed more in a row than any partner, as those succeed with others."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._runs: Counter[Rank] = Counter()

    def succeeded(self, prefill: Rank, decode: Rank) -> None:
        del self._runs[prefill], self._runs[decode]

    def failed(self, prefill: Rank, decode: Rank) -> Rank | None:
        """Gives the suspect, or None if another pair has to tell. Of the only pair it is the prefill rank.

        The decode rank then serves alone, where it can.
        """
        self._runs.update((prefill, decode))
        if self._runs[prefill] != self._runs[decode]:
            return max(prefill, decode, key=self._runs.__getitem__)
        return None if self.has_stand_in(prefill) or self.has_stand_in(decode) else prefill

    def has_stand_in(self, rank: Rank) -> bool:
        fleet, split = self._fleet, self._fleet.split
        if split is None or rank.index == GONE:
            return True
        side = (split.prefills if split.prefills[rank.index] else split.decodes) & fleet.available
        return any(fleet.ranks[at] is not rank and not fleet.ranks[at].health.is_set_aside for at in side.nonzero()[0])

    def tick(self) -> None:
        """A rank that comes back from being down starts afresh."""
        for rank in [rank for rank in self._runs if rank.index == GONE or not rank.health.is_up]:
            del self._runs[rank]
