"""The tokens of recently seen pieces of text, under one memory budget."""

import threading
from collections import OrderedDict, deque
from collections.abc import Iterable
from itertools import compress

# A 32-byte key, two object headers, and a slot in a table that has just grown.
_ENTRY_OVERHEAD_BYTES = 352


class TokenCache:
    """Packed token ids by key; the least recently used go first. Safe to share between threads."""

    def __init__(self, budget_bytes: int) -> None:
        self.used_bytes = 0
        self._budget_bytes = budget_bytes
        self._entries: OrderedDict[bytes, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def get_all(self, keys: list[bytes]) -> list[bytes | None]:
        entries = self._entries
        with self._lock:
            found = list(map(entries.get, keys))
            deque(map(entries.move_to_end, compress(keys, found)), 0)  # a loop that runs no Python
        return found

    def demote(self, keys: list[bytes]) -> None:
        """Make these the first to go."""
        with self._lock:
            for key in filter(self._entries.__contains__, keys):
                self._entries.move_to_end(key, last=False)

    def put_all(self, items: Iterable[tuple[bytes, bytes]]) -> None:
        entries = self._entries
        with self._lock:
            for key, packed in items:
                size_bytes = len(packed) + _ENTRY_OVERHEAD_BYTES
                if size_bytes > self._budget_bytes or key in entries:
                    continue
                while self.used_bytes + size_bytes > self._budget_bytes:
                    self.used_bytes -= len(entries.popitem(last=False)[1]) + _ENTRY_OVERHEAD_BYTES
                entries[key] = packed
                self.used_bytes += size_bytes
