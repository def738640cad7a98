"""Decodes the KV event batches of vLLM and SGLang, in the array form of older releases and the map form of newer."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from operator import attrgetter
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np
from msgspec import Raw
from xxhash import xxh3_64_intdigest

from adp_router.cache.kernels import Keys
from adp_router.cache.keys import NO_LOOKAHEAD, Lookahead, Tokens
from adp_router.cache.mirror import Cleared, Event, Removed, Stored
from adp_router.engines.integers import unpack_hashes, unpack_tokens
from adp_router.engines.shapes import Count
from adp_router.reuse.hybrid import GroupRemoved, GroupStored
from adp_router.reuse.tiers import Dropped, Offloaded, Tier

ReuseEvent = GroupStored | GroupRemoved | Offloaded | Dropped

_WHOLE_PREFIX_KINDS = (None, "full_attention", "mla_attention", "sink_full_attention", "unknown")
_WINDOW_KINDS = ("sliding_window", "sliding_window_mla")
_TIER_OF_MEDIUM = {"CPU": Tier.CPU, "STORAGE": Tier.DISK, "CPU_PINNED": Tier.CPU, "DISK": Tier.DISK}
_OWN_MEDIA = (None, "GPU")
_MASK = 2**64 - 1
_UNREADABLE = (msgspec.DecodeError, TypeError, LookupError, ValueError, OverflowError, RecursionError)
_MAX_RUN = 256
_PAIRS = Lookahead(1)

Form = TypeVar("Form")


class _Batch(msgspec.Struct, Generic[Form], array_like=True):
    timestamp: Raw
    events: list[Form]


class _Metadata(msgspec.Struct):
    cache_salt: str | None = None


class _StoredArray(msgspec.Struct, tag="BlockStored", array_like=True):
    """The fields are in the order of the array form."""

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


class _StoredMap(_StoredArray, array_like=False):
    cache_salt: str | None = None
    lookahead_token_ids: list[Raw] | None = None
    ownership: Any = None
    locality: Any = None


class _RemovedArray(msgspec.Struct, tag="BlockRemoved", array_like=True, gc=False):
    block_hashes: list[Any]
    medium: str | None = None
    group_idx: Count | None = None


class _RemovedMap(_RemovedArray, array_like=False):
    ownership: Any = None
    locality: Any = None


class _ClearedArray(msgspec.Struct, tag="AllBlocksCleared", array_like=True):
    pass


class _ClearedMap(_ClearedArray, array_like=False):
    pass


_Wire = _StoredArray | _RemovedArray | _ClearedArray
_Map = _StoredMap | _RemovedMap | _ClearedMap
_LANE_OF_REMOVAL: dict[type, Callable[[Any], object]] = {
    _RemovedArray: attrgetter("medium", "group_idx"),
    _RemovedMap: attrgetter("medium", "group_idx", "ownership"),
}
_HASHES_OF = attrgetter("block_hashes")
_MAP_MARKS = frozenset((*range(0x80, 0x90), 0xDE, 0xDF))
_decode_batch = msgspec.msgpack.Decoder(_Batch[Raw]).decode
_decode_batch_of_maps = msgspec.msgpack.Decoder(_Batch[_Map]).decode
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

    def decode(self, payload: bytes) -> Iterator[Event | ReuseEvent | None]:
        """Gives None for what cannot be read. Events of unknown tiers and groups are passed over."""
        removals: list[list[Any]] = []  # vLLM sends an event for each block that it evicts, so a run is made one
        for run in _runs(_read(payload)):
            if (wire := run[0]) is not None and not self._follows(wire):
                yield from self._each_beyond(run)  # these may pass the removals that wait, which are of another lane
                continue
            if removals and (not isinstance(wire, _RemovedArray) or len(removals) >= _MAX_RUN):
                yield from _removed(removals)
                removals = []
            if isinstance(wire, _RemovedArray):
                removals += map(_HASHES_OF, run)
            elif isinstance(wire, _StoredArray):
                try:
                    event = _stored(wire)
                except _UNREADABLE:
                    yield None
                else:
                    if event is not None:
                        yield event
            else:
                yield None if wire is None else Cleared()
        if removals:
            yield from _removed(removals)

    def _follows(self, wire: _Wire) -> bool:
        if isinstance(wire, _ClearedArray):
            return True
        if wire.medium not in _OWN_MEDIA or getattr(wire, "ownership", None) is not None:
            return False
        if isinstance(wire, _StoredArray):
            if wire.kv_cache_spec_kind not in _WHOLE_PREFIX_KINDS:
                return False
            if self.group is None:
                self.group = wire.group_idx
        return wire.group_idx is None or wire.group_idx == self.group

    def _each_beyond(self, wires: Iterable[_Wire]) -> Iterator[ReuseEvent | None]:
        for wire in wires:
            try:
                event = self._beyond(wire)
            except _UNREADABLE:
                yield None
            else:
                if event is not None:
                    yield event

    def _beyond(self, wire: _Wire) -> ReuseEvent | None:
        """An event of another group or tier. Both name their blocks by hash alone."""
        if isinstance(wire, _ClearedArray) or getattr(wire, "locality", None) == "REMOTE":
            return None
        group, tier = wire.group_idx, _TIER_OF_MEDIUM.get(wire.medium or "")
        if tier is not None and (group is None or self.group in (None, group)):
            if isinstance(wire, _RemovedArray):
                return Dropped(tier, _aliases_of(wire.block_hashes))
            return Offloaded(tier, _aliases(wire.block_hashes))
        if group is None or wire.medium not in _OWN_MEDIA or getattr(wire, "ownership", None) is not None:
            return None
        if isinstance(wire, _RemovedArray):
            return GroupRemoved(group, _aliases_of(wire.block_hashes))
        if wire.kv_cache_spec_kind == "mamba":
            return GroupStored(group, _aliases(wire.block_hashes), wire.block_size, None)
        if wire.kv_cache_spec_kind in _WINDOW_KINDS and (window := wire.kv_cache_spec_sliding_window):
            return GroupStored(group, _aliases(wire.block_hashes), wire.block_size, window)
        return None


def _read(payload: bytes) -> Iterable[_Wire | None]:
    """At one go if all the events are sound maps, and else one by one."""
    try:
        return _decode_batch_of_maps(payload).events
    except _UNREADABLE:
        pass
    try:
        return map(_read_event, _decode_batch(payload).events)
    except _UNREADABLE:
        return [None]


def _runs(wires: Iterable[_Wire | None]) -> Iterator[Sequence[Any]]:
    """Adjacent removals from one group and tier come together, with no Python run for each. Others come alone."""
    for form, of_form in groupby(wires, type):
        if (lane_of := _LANE_OF_REMOVAL.get(form)) is None:
            yield from zip(of_form)
            continue
        for _, of_lane in groupby(of_form, lane_of):
            while run := list(islice(of_lane, _MAX_RUN)):
                yield run


def _read_event(raw: Raw) -> _Wire | None:
    try:
        return (_decode_map if memoryview(raw)[0] in _MAP_MARKS else _decode_array)(raw)
    except _UNREADABLE:
        return None


def _removed(removals: list[list[Any]]) -> list[Removed | None]:
    try:
        return [Removed(_aliases_of(list(chain.from_iterable(removals))), len(removals))]
    except TypeError:
        return [None] if len(removals) == 1 else [event for hashes in removals for event in _removed([hashes])]


def _aliases_of(hashes: list[Any]) -> Keys:
    try:
        return np.frombuffer(array("Q", hashes), np.uint64)
    except (TypeError, OverflowError):
        return np.array([alias_of(block_hash) for block_hash in hashes], np.uint64)


def _aliases(raw: Raw) -> Keys:
    aliases = unpack_hashes(np.frombuffer(raw, np.uint8))
    return aliases if len(aliases) else _aliases_of(_decode_list(raw))


def _tokens(wire: _StoredArray) -> tuple[Tokens, Lookahead]:
    """The blocks' tokens, and then those beyond them that the last block's hash covers."""
    tokens = unpack_tokens(np.frombuffer(wire.token_ids, np.uint8))
    if not len(tokens):  # with a draft model, SGLang's keys are pairs of a token and the next
        pairs = _decode_list(wire.token_ids)
        return np.frombuffer(array("I", [*(token for token, _ in pairs), pairs[-1][1]]), np.uint32), _PAIRS
    if not (after_each := getattr(wire, "lookahead_token_ids", None)):
        return tokens, NO_LOOKAHEAD
    beyond = unpack_tokens(np.frombuffer(after_each[-1], np.uint8))
    if not 0 < len(beyond) < 2**16:
        raise ValueError("the look-ahead tokens cannot be read")
    return np.concatenate([tokens, beyond]), Lookahead(len(beyond), reads_last=True)


def _stored(wire: _StoredArray) -> Stored | None:
    aliases = _aliases(wire.block_hashes)
    if not len(aliases):
        return None
    tokens, lookahead = _tokens(wire)
    if not wire.block_size or len(tokens) != len(aliases) * wire.block_size + lookahead.tokens:
        raise ValueError("the tokens do not fill the blocks")
    parent = None if wire.parent_block_hash is None else alias_of(wire.parent_block_hash)
    adapter, salt = wire.lora_name, getattr(wire, "cache_salt", None)
    if isinstance(adapter, _Metadata):
        salt, adapter = adapter.cache_salt, None
    extras = {}
    for block, values in enumerate(wire.extra_keys or ()):
        if not values:
            continue
        # Unlabelled, in this order: the adapter, media as pairs or digests, and on a prompt's first block the salt.
        rest = values[1:] if adapter is not None and values[0] == adapter else values
        if block == 0 and parent is None:
            salt = next((value for value in reversed(rest) if isinstance(value, str)), salt)
            if salt in rest:
                rest.remove(salt)
        if rest:
            extras[block] = extra_hash(rest)
    if adapter is None and wire.lora_id:
        adapter = f"#{wire.lora_id}"  # releases that give no name: at least these are not the base model's blocks
    return Stored(aliases, parent, tokens, wire.block_size, adapter, salt, extras, lookahead)
