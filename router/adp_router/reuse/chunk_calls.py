"""The admin API's calls by which ranks publish their own chunks. Bad bodies raise `MalformedError`."""

from collections.abc import Callable

from xxhash import xxh3_128_hexdigest

from adp_router.cache.keys import Scope, Tokens
from adp_router.reuse.bodies import MalformedError, Name, ScopedTokens, decode, tokens_of
from adp_router.reuse.chunks import ChunkDirectory

Place = Callable[[str, Scope], tuple[str, Scope]]
"""Gives the names under which a rank's work in a scope is kept. Raises `MalformedError` if it may not publish it."""

_MAX_CHUNKS = 4096
_LABEL = -2  # none of those that LMCache's protocols use


class _Chunks(ScopedTokens, kw_only=True):
    rank: Name


class RankChunks:
    """A holder for each rank that has published. Chunks are named by their tokens, which also withdraw them."""

    def __init__(self, directory: ChunkDirectory) -> None:
        self.directory = directory
        self._holders: dict[str, int] = {}

    def add(self, rank: str, scope: Scope, tokens: Tokens) -> int:
        """Cut the tokens into chunks from their start. What is left over is ignored."""
        if rank not in self._holders:
            self._holders[rank] = self.directory.open(_LABEL)
            self.directory.assign(self._holders[rank], [rank])
        return self.directory.add(self._holders[rank], scope, tokens, self._names(tokens))

    def remove(self, rank: str, scope: Scope, tokens: Tokens) -> int:
        holder = self._holders.get(rank)
        return 0 if holder is None else self.directory.remove(holder, scope, self._names(tokens))

    def forget(self, rank: str) -> None:
        """The rank has restarted or gone."""
        if rank in self._holders:
            self.directory.close(self._holders.pop(rank))

    def publish(self, place: Place, body: bytes) -> dict[str, object]:
        return {"published": self.add(*self._read(place, body))}

    def withdraw(self, place: Place, body: bytes) -> dict[str, object]:
        return {"removed": self.remove(*self._read(place, body))}

    def _read(self, place: Place, body: bytes) -> tuple[str, Scope, Tokens]:
        read = decode(body, _Chunks)
        tokens = tokens_of(read.tokens_b64)
        if len(tokens) // self.directory.chunk_tokens > _MAX_CHUNKS:
            raise MalformedError(f"tokens_b64 holds more than {_MAX_CHUNKS} chunks; send them in parts")
        return *place(read.rank, read.scope), tokens

    def _names(self, tokens: Tokens) -> list[bytes]:
        size = self.directory.chunk_tokens
        starts = range(0, len(tokens) - size + 1, size)
        return [xxh3_128_hexdigest(tokens[start : start + size].tobytes()).encode() for start in starts]
