"""One rank's prefix cache."""

from collections.abc import Sequence

from adp_router.sim.model.eviction import Lru


class PrefixCache(Lru):
    """Jobs pin their blocks, and use them until they let go. So a prefix erodes from its tail and never has a hole."""

    def hold(self, keys: Sequence[int], first: int, end: int) -> None:
        """Keep blocks `first` to `end` from eviction, adding those that are missing."""
        self.touch(held := keys[first:end])
        self.pin(held)

    def release(self, keys: Sequence[int]) -> None:
        self.touch(keys)
        self.unpin(keys)

    def shrink(self, blocks: int) -> list[int]:
        """Evict idle blocks until at most `blocks` are left in all, and give their keys."""
        return self.evict(max(len(self) - max(blocks, len(self.pins)), 0)) or []
