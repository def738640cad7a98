"""The eviction order of an emulated or simulated cache: a rank's blocks, its states, or a tier below it."""

from collections import OrderedDict
from collections.abc import Collection, Sequence
from itertools import count


class Lru:
    """Keys from oldest to newest. Only `touch` changes the order: a pin keeps a key from eviction, not from ageing."""

    def __init__(self) -> None:
        self.pins: dict[int, int] = {}
        self._order: OrderedDict[int, None] = OrderedDict()
        # Keys that an eviction had to pass over wait here, numbered by age, so that the next need not pass them again.
        self._passed: dict[int, int] = {}
        self._passed_unpinned: set[int] = set()
        self._ages = count()

    def __len__(self) -> int:
        return len(self._order) + len(self._passed)

    def __contains__(self, key: int) -> bool:
        return key in self._order or key in self._passed

    def match(self, keys: Sequence[int], first: int, end: int) -> int:
        """The first of the keys from `first` to `end` that is missing. Nothing changes."""
        order, passed = self._order, self._passed
        while first < end and (keys[first] in order or keys[first] in passed):
            first += 1
        return first

    def touch(self, keys: Sequence[int]) -> None:
        """Make these the newest, adding any that are missing. The first is newest: a prefix erodes from its tail."""
        order, passed = self._order, self._passed
        for key in reversed(keys):
            if key in passed:
                self.remove(key)
            order[key] = None
            order.move_to_end(key)

    def pin(self, keys: Sequence[int]) -> None:
        """The keys must be present. Pins are counted."""
        pins = self.pins
        for key in keys:
            pins[key] = pins.get(key, 0) + 1
        if self._passed_unpinned:
            self._passed_unpinned.difference_update(keys)

    def unpin(self, keys: Sequence[int]) -> None:
        pins = self.pins
        for key in keys:
            if left := pins.pop(key) - 1:
                pins[key] = left
            elif key in self._passed:
                self._passed_unpinned.add(key)

    def remove(self, key: int) -> None:
        """The key must be present, and not pinned."""
        if self._passed.pop(key, None) is None:
            del self._order[key]
        self._passed_unpinned.discard(key)

    def evict(self, wanted: int, protected: Collection[int] = ()) -> list[int] | None:
        """Remove the oldest keys that are neither pinned nor protected: as many as wanted, or none, giving None."""
        spared = {key for key in protected if key in self and key not in self.pins}
        if wanted > len(self) - len(self.pins) - len(spared):
            return None
        victims = sorted(self._passed_unpinned - spared, key=self._passed.__getitem__)[:wanted]
        for key in victims:
            self.remove(key)
        while len(victims) < wanted:
            key = self._order.popitem(last=False)[0]
            if key in spared:
                self._passed_unpinned.add(key)
            elif key not in self.pins:
                victims.append(key)
                continue
            self._passed[key] = next(self._ages)
        return victims

    def admit(self, keys: Sequence[int], capacity: int) -> list[int] | None:
        """Touch the keys and give those evicted to make room. If they cannot all fit, change nothing and give None."""
        missing = len({key for key in keys if key not in self})
        victims = self.evict(max(len(self) + missing - capacity, 0), keys)
        if victims is not None:
            self.touch(keys)
        return victims
