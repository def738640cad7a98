"""The newer protocol: `/events` say which instance has stored which chunk, and `/directory/blend-lookup` finds them."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec import Raw

from adp_router.cache.keys import Scope, Tokens
from adp_router.lmcache.bodies import (
    Batch,
    Batches,
    Entry,
    Lookup,
    as_tokens,
    decode_small,
    in_turns,
    read_each,
    scope_of,
)
from adp_router.reuse.bodies import decode, tokens_of
from adp_router.reuse.chunks import ChunkDirectory

MAX_INSTANCES = 4096
_MAX_PLACES = 2 * MAX_INSTANCES


class _Place(NamedTuple):
    tier: str
    backend: str
    world_size: int


class _Cursor(NamedTuple):
    incarnation: int
    seq: int
    has_left: bool = False


class _Chunk(NamedTuple):
    scope: Scope
    name: bytes
    world_size: int
    tokens: Tokens
    position: int


class Placements:
    """Each backend of each instance is a holder, labelled with the world size. Shared backends have no instance.

    The shards of a chunk count as one: it is there from the first store until the first deletion.
    """

    def __init__(self, directory: ChunkDirectory, ranks_of: Callable[[str], Sequence[str]]) -> None:
        self._directory = directory
        self._ranks_of = ranks_of
        self._cursors: OrderedDict[str, _Cursor] = OrderedDict()
        self._holders: dict[str | None, dict[_Place, int]] = {}
        self._by_age: OrderedDict[tuple[str | None, _Place], None] = OrderedDict()

    async def apply(self, body: bytes) -> dict[str, object]:
        """Calls must not overlap, as an instance's batches have an order."""
        batches = await read_each(decode(body, Batches).batches, "batch", lambda raw: decode(raw, Batch))
        chunks = [await read_each(batch.entries, "entry", _read_entry) async for batch in in_turns(batches, _weigh)]
        counts = {"applied": 0, "duplicates": 0, "stale": 0}
        async for batch, entries in in_turns(zip(batches, chunks, strict=True), lambda pair: _weigh(pair[0])):
            outcome = self._admit(batch)
            counts[outcome] += 1
            if outcome == "applied":
                async for chunk in in_turns(entries):
                    self._apply(batch, chunk)
                self.assign(batch.instance_id)
        return dict(counts)

    async def lookup(self, body: bytes) -> dict[str, object]:
        query = decode(body, Lookup)
        scope = scope_of(query.model_name, query.cache_salt)
        found = self._directory.find(scope, tokens_of(query.tokens_b64), query.world_size)
        return {"matches": [{"chunk_hash": name.decode(), "old_st": old, "cur_st": new} for name, old, new in found]}

    def assign(self, instance: str) -> None:
        """Ask again which ranks the instance serves, as ranks come and go."""
        if holders := self._holders.get(instance):
            ranks = self._ranks_of(instance)
            for holder in holders.values():
                self._directory.assign(holder, ranks)

    def join(self, instance: str) -> None:
        if cursor := self._cursors.get(instance):
            self._cursors[instance] = cursor._replace(has_left=False)

    def leave(self, instance: str) -> None:
        """Its memory is gone, and late events about it are stale. What it has put on storage stays."""
        self._lose_memory(instance)
        if cursor := self._cursors.get(instance):
            self._cursors[instance] = cursor._replace(has_left=True)

    def _admit(self, batch: Batch) -> str:
        instance = batch.instance_id
        last = self._cursors.get(instance, _Cursor(batch.incarnation, 0))
        if batch.incarnation > last.incarnation:
            self._lose_memory(instance)
            last = _Cursor(batch.incarnation, 0)
        if batch.incarnation < last.incarnation or (last.has_left and batch.tier == "l1"):
            return "stale"
        if batch.seq <= last.seq:
            return "duplicates"
        self._cursors[instance] = last._replace(seq=batch.seq)
        self._cursors.move_to_end(instance)
        if len(self._cursors) > MAX_INSTANCES:
            self._lose_memory(self._cursors.popitem(last=False)[0])
        return "applied"

    def _apply(self, batch: Batch, chunk: _Chunk) -> None:
        directory, instance = self._directory, None if batch.shared else batch.instance_id
        holders = self._holders.get(instance, {})
        place = _Place(batch.tier, batch.backend, chunk.world_size)
        if batch.event_type == "access":
            for holder in holders.values():
                directory.renew(holder, chunk.scope, [chunk.name])
        elif batch.event_type == "delete":
            if place in holders:
                directory.remove(holders[place], chunk.scope, [chunk.name])
        elif len(chunk.tokens) == directory.chunk_tokens and chunk.position >= 0:
            directory.add(self._holder(instance, place), chunk.scope, chunk.tokens, [chunk.name], chunk.position)
        else:  # a server forgets the tokens of a chunk that it is slow to store
            directory.copy(self._holder(instance, place), chunk.scope, chunk.name)

    def _holder(self, instance: str | None, place: _Place) -> int:
        if (instance, place) not in self._by_age:
            if len(self._by_age) == _MAX_PLACES:
                self._close(*next(iter(self._by_age)))
            self._holders.setdefault(instance, {})[place] = self._directory.open(place.world_size)
            self._by_age[instance, place] = None
        self._by_age.move_to_end((instance, place))
        return self._holders[instance][place]

    def _lose_memory(self, instance: str) -> None:
        for place in [place for place in self._holders.get(instance, ()) if place.tier == "l1"]:
            self._close(instance, place)

    def _close(self, instance: str | None, place: _Place) -> None:
        del self._by_age[instance, place]
        self._directory.close(self._holders[instance].pop(place))
        if not self._holders[instance]:
            del self._holders[instance]


def _read_entry(raw: Raw) -> _Chunk:
    entry = decode_small(raw, Entry)
    key = entry.key
    scope, name = scope_of(key.model_name, key.cache_salt), key.chunk_hash_hex.lower().encode()
    return _Chunk(scope, name, key.world_size, as_tokens(entry.token_ids), entry.token_offset)


def _weigh(batch: Batch) -> int:
    return 4 * len(batch.entries)
