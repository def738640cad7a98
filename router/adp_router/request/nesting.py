"""How deep in its objects a JSON text is, as it passes piece by piece. Nothing of it is kept."""


class Nesting:
    __slots__ = ("_backslash", "_in_string", "_restarts", "depth")

    def __init__(self, *, restarts: bool) -> None:
        """If it `restarts`, each line is a text of its own, as in a stream."""
        self._restarts = restarts
        self.depth, self._in_string, self._backslash = 0, False, b""

    def feed(self, data: bytes) -> None:
        if self._restarts and (at := data.rfind(b"\n")) >= 0:
            data, self.depth, self._in_string, self._backslash = data[at:], 0, False, b""
        data = (self._backslash + data).replace(b"\\\\", b"").replace(b'\\"', b"")
        parts = data.split(b'"')
        outside = b"".join(parts[self._in_string :: 2])
        self.depth += outside.count(b"{") - outside.count(b"}")
        self._in_string ^= len(parts) % 2 == 0
        self._backslash = b"\\" if data.endswith(b"\\") else b""
