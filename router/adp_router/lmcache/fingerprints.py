"""The older protocol, `/blend/*`. It names neither salt nor holder, so its chunks earn no credit in routing."""

from typing import NamedTuple

from adp_router.cache.keys import Scope, Tokens
from adp_router.lmcache.bodies import Match, ObjectKeys, Range, Ranges, in_turns, read_each, read_keys, read_tokens
from adp_router.reuse.bodies import MalformedError, decode, tokens_of
from adp_router.reuse.chunks import ChunkDirectory

MAX_MODELS = 256
_LABEL = -1
_CHUNKS_IN_A_CALL = 256


class _Range(NamedTuple):
    scope: Scope
    tokens: Tokens
    names: list[bytes]
    position: int


class Fingerprints:
    def __init__(self, directory: ChunkDirectory) -> None:
        self._directory = directory
        self._holder = directory.open(_LABEL)
        self._scopes: set[Scope] = set()

    async def publish(self, body: bytes) -> dict[str, object]:
        """A range that has not one key for each whole chunk is skipped, and the first publisher of a chunk stays."""
        size = self._directory.chunk_tokens
        sent = await read_each(decode(body, Ranges).ranges, "range", lambda raw: decode(raw, Range))
        ranges = [
            await _read_range(read)
            async for read in in_turns(sent, lambda read: len(read.tokens) + len(read.object_keys))
        ]
        ranges = [read for read in ranges if read.names and len(read.names) == len(read.tokens) // size]
        scopes = self._scopes | {read.scope for read in ranges}
        if len(scopes) > MAX_MODELS:
            raise MalformedError(f"The directory keeps chunks for at most {MAX_MODELS} values of model_scope.")
        self._scopes = scopes
        parts = (_part(read, at, size) for read in ranges for at in range(0, len(read.names), _CHUNKS_IN_A_CALL))
        inserted = 0
        async for part in in_turns(parts, lambda part: part.tokens.nbytes):
            inserted += self._directory.add(self._holder, *part, only_new=True)
        return {"inserted": inserted}

    async def withdraw(self, body: bytes) -> dict[str, object]:
        names = await read_keys(decode(body, ObjectKeys).object_keys)
        starts = range(0, len(names), _CHUNKS_IN_A_CALL)
        parts = ((scope, names[at : at + _CHUNKS_IN_A_CALL]) for scope in self._scopes for at in starts)
        removed = 0
        async for scope, part in in_turns(parts, lambda part: 64 * len(part[1])):
            removed += self._directory.remove(self._holder, scope, part)
        return {"removed": removed}

    async def match(self, body: bytes) -> dict[str, object]:
        query = decode(body, Match)
        found = self._directory.find(Scope(query.model_scope), tokens_of(query.tokens_b64), _LABEL)
        return {"matches": [{"object_key": name.decode(), "old_st": old, "cur_st": new} for name, old, new in found]}


async def _read_range(read: Range) -> _Range:
    names = await read_keys(read.object_keys)
    return _Range(Scope(read.model_scope), await read_tokens(read.tokens), names, read.old_st_base)


def _part(whole: _Range, first: int, size: int) -> _Range:
    end = first + _CHUNKS_IN_A_CALL
    tokens = whole.tokens[first * size : end * size]
    return _Range(whole.scope, tokens, whole.names[first:end], whole.position + first * size)
