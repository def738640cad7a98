"""Decodes the KV event batches of vLLM and SGLang, in the array form of older releases and the map form of newer."""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, ClassVar, Generic, TypeVar

import msgspec
import numpy as np
from msgspec import Raw
from xxhash import xxh3_64_intdigest

from adp_router.cache.changes import NO_EXTRAS, Changes
from adp_router.cache.kernels import AHEAD, BLOCK_SIZE, CHILD, EVENT_COLUMNS, READS_LAST, REMOVAL, ROOT, Keys, Rows
from adp_router.cache.mirror import Cleared
from adp_router.engines.integers import Ints, unpack_hashes, unpack_tokens
from adp_router.engines.shapes import Count
from adp_router.reuse.hybrid import GroupRemoved, GroupStored
from adp_router.reuse.tiers import Dropped, Offloaded, Tier

ReuseEvent = GroupStored | GroupRemoved | Offloaded | Dropped

_WHOLE_PREFIX_KINDS = (None, "full_attention", "mla_attention", "sink_full_attention", "unknown")
_WINDOW_KINDS = ("sliding_window", "sliding_window_mla")
_TIER_OF_MEDIUM = {"CPU": Tier.CPU, "STORAGE": Tier.DISK, "CPU_PINNED": Tier.CPU, "DISK": Tier.DISK}
_OWN_MEDIA = frozenset((None, "GPU"))
_MASK = 2**64 - 1
_UNREADABLE = (msgspec.DecodeError, TypeError, LookupError, ValueError, OverflowError, RecursionError)
_RUN_BYTES, _EVENT_BYTES = 2**16, 2**8
"""A run ends with the event that fills it. Each counts for so much, and a store for its tokens too."""
_pack_row = struct.Struct(f"{len(EVENT_COLUMNS)}Q").pack
_REMOVAL_ROW = _pack_row(REMOVAL, 0, 0, 0, 0)

Form = TypeVar("Form")


class _Batch(msgspec.Struct, Generic[Form], array_like=True, gc=False):
    timestamp: Raw
    events: list[Form]


class _Metadata(msgspec.Struct):
    cache_salt: str | None = None


class _StoredArray(msgspec.Struct, tag="BlockStored", array_like=True, gc=False):
    """The fields are in the order of the array form, which lacks those that follow them here."""

    block_hashes: Raw
    parent_block_hash: Any = None
    token_ids: Raw = Raw()
    block_size: Count = 0
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | _Metadata | None = None
    """SGLang's array form has its metadata where vLLM's has the adapter."""
    extra_keys: list[list[Any] | None] | None = None
    group_idx: Count | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: Count | None = None

    cache_salt: ClassVar[str | None] = None
    lookahead_token_ids: ClassVar[list[Raw] | None] = None
    ownership: ClassVar[Any] = None
    locality: ClassVar[Any] = None


class _StoredMap(_StoredArray, array_like=False):
    cache_salt: str | None = None  # type: ignore[misc]
    lookahead_token_ids: list[Raw] | None = None  # type: ignore[misc]
    ownership: Any = None  # type: ignore[misc]
    locality: Any = None  # type: ignore[misc]


class _RemovedArray(msgspec.Struct, tag="BlockRemoved", array_like=True, gc=False):
    block_hashes: Raw
    medium: str | None = None
    group_idx: Count | None = None

    ownership: ClassVar[Any] = None
    locality: ClassVar[Any] = None


class _RemovedMap(_RemovedArray, array_like=False):
    ownership: Any = None  # type: ignore[misc]
    locality: Any = None  # type: ignore[misc]


class _ClearedArray(msgspec.Struct, tag="AllBlocksCleared", array_like=True):
    pass


class _ClearedMap(_ClearedArray, array_like=False):
    pass


_Change = _StoredArray | _RemovedArray
_Wire = _Change | _ClearedArray
_Map = _StoredMap | _RemovedMap | _ClearedMap
_STORES = frozenset((_StoredArray, _StoredMap))
_REMOVALS = frozenset((_RemovedArray, _RemovedMap))
_MAP_MARKS = frozenset((*range(0x80, 0x90), 0xDE, 0xDF))
_decode_batch = msgspec.msgpack.Decoder(_Batch[Raw]).decode
_SOUND_BATCH_DECODERS: list[Callable[[bytes], _Batch[Any]]] = [
    msgspec.msgpack.Decoder(_Batch[_Map]).decode,
    msgspec.msgpack.Decoder(_Batch[_Wire]).decode,
]
_decode_array: Callable[[Raw], _Wire] = msgspec.msgpack.Decoder(_Wire).decode
_decode_map: Callable[[Raw], _Wire] = msgspec.msgpack.Decoder(_Map).decode
_decode_list = msgspec.msgpack.Decoder(list).decode


def alias_of(block_hash: object) -> int:
    """An engine's hash as 64 bits. It may be signed, unsigned, bytes or text."""
    if isinstance(block_hash, int):
        return block_hash & _MASK
    if isinstance(block_hash, bytes | str):
        return xxh3_64_intdigest(block_hash.encode() if isinstance(block_hash, str) else block_hash)
    raise TypeError("not a hash")


def extra_hash(value: object) -> int:
    return xxh3_64_intdigest(repr(value).encode())


class Decoder:
    """For one rank. Of a hybrid model's cache groups it follows the first that keeps whole prefixes."""

    def __init__(self) -> None:
        self.group: int | None = None
        self._decode_sound_batch = _SOUND_BATCH_DECODERS[0]
        """Of the form that the rank last sent."""

    def decode(self, *payloads: bytes) -> Iterator[Changes | Cleared | ReuseEvent | None]:
        """Gives None for what cannot be read. Events of unknown tiers and groups are passed over.

        The stores and removals of the followed group come in runs, which span batches. No function is called for each.
        """
        run: list[_Change] = []
        due = 0  # the removals after so many events wait, and their batch's events of other lanes pass them
        room = _RUN_BYTES
        wire: Any
        for payload in payloads:
            try:
                wires: Iterable[_Wire | None] = self._decode_sound_batch(payload).events
            except _UNREADABLE:
                wires = self._read_otherwise(payload)
            for wire in wires:
                if (form := type(wire)) in _REMOVALS:
                    is_own = wire.medium in _OWN_MEDIA and wire.ownership is None
                    if is_followed := is_own and (wire.group_idx == self.group or wire.group_idx is None):
                        run.append(wire)
                        room -= _EVENT_BYTES
                        if room > 0:
                            continue
                elif form in _STORES:
                    is_own = wire.medium in _OWN_MEDIA and wire.ownership is None
                    is_own = is_own and wire.kv_cache_spec_kind in _WHOLE_PREFIX_KINDS
                    if is_own and self.group is None:
                        self.group = wire.group_idx
                    if is_followed := is_own and (wire.group_idx == self.group or wire.group_idx is None):
                        run.append(wire)
                        due, room = len(run), room - _EVENT_BYTES - len(wire.token_ids)
                        if room > 0:
                            continue
                else:
                    yield from _changes(run)
                    yield None if wire is None else Cleared()
                    run, due, room = [], 0, _RUN_BYTES
                    continue
                if is_followed and not due:  # the run is full, and of removals alone
                    due = len(run)
                if due:
                    yield from _changes(run[:due])
                    run, due, room = run[due:], 0, _RUN_BYTES - (len(run) - due) * _EVENT_BYTES
                if not is_followed:
                    yield from self._each_beyond(wire)
            due = len(run)
        yield from _changes(run)

    def _read_otherwise(self, payload: bytes) -> Iterable[_Wire | None]:
        """At one go if all the events are sound and of the other form, and else one by one."""
        decode_other = next(one for one in _SOUND_BATCH_DECODERS if one is not self._decode_sound_batch)
        with suppress(*_UNREADABLE):
            wires, self._decode_sound_batch = decode_other(payload).events, decode_other
            return wires
        try:
            return map(_read_event, _decode_batch(payload).events)
        except _UNREADABLE:
            return [None]

    def _each_beyond(self, wire: _Change) -> Sequence[ReuseEvent | None]:
        try:
            return () if (event := self._beyond(wire)) is None else (event,)
        except _UNREADABLE:
            return (None,)

    def _beyond(self, wire: _Change) -> ReuseEvent | None:
        """An event of another group or tier. Both name their blocks by hash alone."""
        if wire.locality == "REMOTE":
            return None
        group, tier = wire.group_idx, _TIER_OF_MEDIUM.get(wire.medium or "")
        if tier is not None and (group is None or self.group in (None, group)):
            return (Dropped if isinstance(wire, _RemovedArray) else Offloaded)(tier, _aliases_of(wire))
        if group is None or wire.medium not in _OWN_MEDIA or wire.ownership is not None:
            return None
        if isinstance(wire, _RemovedArray):
            return GroupRemoved(group, _aliases_of(wire))
        if wire.kv_cache_spec_kind == "mamba":
            return GroupStored(group, _aliases_of(wire), wire.block_size, None)
        if wire.kv_cache_spec_kind in _WINDOW_KINDS and (window := wire.kv_cache_spec_sliding_window):
            return GroupStored(group, _aliases_of(wire), wire.block_size, window)
        return None


def _read_event(raw: Raw) -> _Wire | None:
    try:
        return (_decode_map if memoryview(raw)[0] in _MAP_MARKS else _decode_array)(raw)
    except _UNREADABLE:
        return None


def _changes(run: Sequence[_Change]) -> Iterator[Changes | None]:
    """A run that cannot be read is halved, until the events that are to blame stand alone."""
    if not run:
        return
    try:
        changes = _flattened(run)
    except _UNREADABLE:
        if half := len(run) // 2:
            yield from _changes(run[:half])
            yield from _changes(run[half:])
        elif not _is_empty(run[0]):
            yield None
    else:
        yield changes


def _is_empty(wire: _Change) -> bool:
    try:
        return not len(_aliases_of(wire))
    except _UNREADABLE:
        return False


def _flattened(run: Sequence[_Change]) -> Changes:
    rows = [_REMOVAL_ROW] * len(run)
    extras: list[tuple[int, int, int]] = []
    tokens, roots, adapters = [], [], {}
    wire: Any
    for number, wire in enumerate(run):
        if type(wire) in _REMOVALS:
            continue
        if not wire.block_size:
            raise ValueError("the blocks have no size")
        tokens.append(wire.token_ids)
        if after_each := wire.lookahead_token_ids:
            tokens.append(after_each[-1])
        parent, adapter, salt = wire.parent_block_hash, wire.lora_name, wire.cache_salt
        if type(adapter) is _Metadata:
            salt, adapter = adapter.cache_salt, None
        if wire.extra_keys and any(wire.extra_keys):
            salt = _read_extra_keys(wire, number, adapter, salt, extras)
        if adapter is None and wire.lora_id:
            adapter = f"#{wire.lora_id}"  # releases that give no name: at least these are not the base model's blocks
        if adapter is not None:
            adapters[adapter] = True
        if parent is None:
            roots.append((number, adapter, salt))
            rows[number] = _pack_row(ROOT, 0, wire.block_size, bool(after_each), 0)
        else:
            alias = parent & _MASK if type(parent) is int else alias_of(parent)
            rows[number] = _pack_row(CHILD, alias, wire.block_size, bool(after_each), 0)
    events: Rows = np.ndarray((len(run), len(EVENT_COLUMNS)), np.uint64, bytearray().join(rows))
    aliases, blocks = _aliases([wire.block_hashes for wire in run])
    data = np.frombuffer(b"".join(tokens), np.uint8)
    ids = unpack_tokens(data, blocks, events[:, BLOCK_SIZE], events[:, READS_LAST], events[:, AHEAD])
    return Changes(events, blocks, aliases, ids, np.array(extras, np.uint64) if extras else NO_EXTRAS, roots, adapters)


def _read_extra_keys(
    wire: _StoredArray, number: int, adapter: str | None, salt: str | None, extras: list[tuple[int, int, int]]
) -> str | None:
    """Gives the salt, and adds to the rows of `Changes.extras`."""
    for block, values in enumerate(wire.extra_keys or ()):
        if not values:
            continue
        # Unlabelled, in this order: the adapter, media as pairs or digests, and on a prompt's first block the salt.
        rest = values[1:] if adapter is not None and values[0] == adapter else values[:]
        if block == 0 and wire.parent_block_hash is None:
            salt = next((value for value in reversed(rest) if isinstance(value, str)), salt)
            if salt in rest:
                rest.remove(salt)
        if rest:
            extras.append((number, block, extra_hash(rest)))
    return salt


def _aliases(hashes: Sequence[Any]) -> tuple[Keys, Ints]:
    """Those of several raw arrays, and how many each has."""
    aliases, counts = unpack_hashes(np.frombuffer(b"".join(hashes), np.uint8), len(hashes))
    if len(counts):
        return aliases, counts
    lists = list(map(_decode_list, hashes))
    return np.array([alias_of(one) for own in lists for one in own], np.uint64), np.array(list(map(len, lists)))


def _aliases_of(wire: _Change) -> Keys:
    return _aliases([wire.block_hashes])[0]
