"""Puts the prefill's count of cached tokens into the reply of a decode rank that counts all it has fetched."""

import re

_MAX_USAGE_BYTES = 4096
# A model's own text has its quotes escaped. The details of a usage nest two objects deep at most.
USAGE_OBJECT = re.compile(rb'"usage": ?\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\}')
_COUNT = re.compile(rb'"(cached_tokens|cache_read_input_tokens|input_tokens)": ?(\d{1,9})\b')


class CachedTokens:
    """A `Rewriter`, wherever the reply's pieces are cut.

    `only_last` is for a whole reply of Messages, where a tool's input is not escaped and may look like a usage.
    """

    def __init__(self, cached_tokens: int, *, only_last: bool = False) -> None:
        self._only_last = only_last
        self._cached_tokens = cached_tokens
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        """A usage that is held back and seen again comes out the same."""
        data = self._held + data if self._only_last else USAGE_OBJECT.sub(self._correct, self._held + data)
        end = max(
            data.rfind(b"\n\n") + 2 if b"\n\n" in data and not self._only_last else 0, len(data) - _MAX_USAGE_BYTES
        )
        self._held = data[end:]
        return data[:end]

    def rest(self) -> bytes:
        last = max(self._held.rfind(b'"usage"'), 0)
        return self._held[:last] + USAGE_OBJECT.sub(self._correct, self._held[last:])

    def _correct(self, usage: re.Match[bytes]) -> bytes:
        counts = {key: int(count) for key, count in _COUNT.findall(usage[0])}
        cached = self._cached_tokens
        if b"cache_read_input_tokens" in counts:  # Messages leaves the cached tokens out of its input
            uncached = counts.get(b"input_tokens", 0) + counts[b"cache_read_input_tokens"] - cached
            counts |= {b"cache_read_input_tokens": cached, b"input_tokens": max(uncached, 0)}
        counts[b"cached_tokens"] = cached
        return _COUNT.sub(lambda count: b'"%b":%d' % (count[1], counts[count[1]]), usage[0])
