"""The bodies that LMCache's servers send. Unknown fields are ignored, as its own coordinator does.

Long lists are left as raw JSON at first, and `read_each` reads them between turns of the event loop.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Annotated, Literal, TypeVar

import numpy as np
from msgspec import Meta, Raw, Struct

from adp_router.cache.keys import Scope, Tokens
from adp_router.reuse.bodies import Count, MalformedError, Name, Positive, Text, TokenBytes, decode
from adp_router.reuse.chunks import MAX_NAME_BYTES

_ITEMS_IN_A_TURN = 256
_BYTES_IN_A_TURN = 2**17
_MAX_METADATA = 16
_MAX_KEYS = 2**16
_MAX_ITEMS = 2**17
_MAX_ITEM_BYTES = 2**20

_TokenIds = list[Annotated[int, Meta(ge=0, lt=2**32)]]
_ObjectKey = Annotated[str, Meta(pattern=rf"^[ -~]{{1,{MAX_NAME_BYTES}}}\Z")]
_Hex = Annotated[str, Meta(pattern=rf"^([0-9a-fA-F]{{2}}){{1,{MAX_NAME_BYTES // 2}}}\Z")]
_Body = TypeVar("_Body")
_Item = TypeVar("_Item")
_Read = TypeVar("_Read")


class Registration(Struct):
    ip: Text
    http_port: Annotated[int, Meta(ge=1, le=65535)]
    instance_id: Text = ""
    metadata: Annotated[dict[Text, Text], Meta(max_length=_MAX_METADATA)] = {}
    p2p_advertised_url: Text = ""
    mq_port: Annotated[int, Meta(ge=0, le=65535)] = 0
    chunk_size: Positive | None = None

    def __post_init__(self) -> None:
        self.ip, self.instance_id = self.ip.strip(), self.instance_id.strip()
        if not self.ip:
            raise ValueError("ip is blank")


class ChunkSize(Struct):
    chunk_size: Positive


class Ranges(Struct):
    ranges: Raw = Raw(b"[]")


class Range(Struct):
    model_scope: Text
    old_st_base: Count
    tokens: Raw = Raw(b"[]")
    object_keys: Raw = Raw(b"[]")


class ObjectKeys(Struct):
    object_keys: Raw = Raw(b"[]")


class Match(Struct):
    model_scope: Text
    tokens_b64: TokenBytes = b""


class Lookup(Struct):
    tokens_b64: TokenBytes = b""
    model_name: Text = ""
    cache_salt: Text = ""
    world_size: Positive = 1

    def __post_init__(self) -> None:
        if self.tokens_b64 and not self.model_name:
            raise ValueError("tokens_b64 needs a model_name")


class Batches(Struct):
    batches: Raw = Raw(b"[]")


class Batch(Struct):
    instance_id: Name
    incarnation: Count
    seq: Annotated[int, Meta(ge=1)]
    event_type: Literal["store", "delete", "access", "config"]
    tier: Literal["l1", "l2"]
    backend: Text
    entries: Raw = Raw(b"[]")
    shared: bool = False

    def __post_init__(self) -> None:
        if not self.backend and self.event_type != "access":
            raise ValueError("backend is empty")
        if self.event_type == "config" and bytes(self.entries)[1:-1].strip():
            raise ValueError("a config batch has no entries")


class Key(Struct):
    chunk_hash_hex: _Hex
    model_name: Text
    kv_rank: Count
    cache_salt: Text = ""

    @property
    def world_size(self) -> int:
        return self.kv_rank >> 24 & 0xFF


class Entry(Struct):
    key: Key
    token_ids: _TokenIds = []
    token_offset: Annotated[int, Meta(ge=-1, le=2**62)] = -1


class _Object(Struct, gc=False):
    pass


def decode_small(body: bytes | Raw, shape: type[_Body]) -> _Body:
    """For what is read in one step, with an object made for each value."""
    if len(body) > _MAX_ITEM_BYTES:
        raise MalformedError(f"it is longer than {_MAX_ITEM_BYTES} bytes")
    return decode(body, shape)


async def read_keys(raw: Raw) -> list[bytes]:
    if bytes(raw).count(b'"') > 2 * _MAX_KEYS:
        raise MalformedError(f"object_keys has more than {_MAX_KEYS} keys; send them in parts")
    await asyncio.sleep(0)
    return [key.encode() for key in decode(raw, list[_ObjectKey])]


def scope_of(model_name: str, cache_salt: str) -> Scope:
    """LMCache's keys name no adapter, and its empty salt is no salt."""
    return Scope(model_name, None, cache_salt or None)


def as_tokens(token_ids: list[int]) -> Tokens:
    return np.array(token_ids, np.uint32)


async def read_tokens(raw: Raw) -> Tokens:
    """A list of ids, cut at commas. A cut inside any other value leaves a part that is refused, like the whole."""
    text = bytes(raw)
    if not text.startswith(b"["):
        raise MalformedError("tokens is not a list")
    parts, start = [], 1
    while (end := text.find(b",", start + _BYTES_IN_A_TURN)) > 0:
        parts.append(as_tokens(decode(b"[%b]" % text[start:end], _TokenIds)))
        start = end + 1
        await asyncio.sleep(0)
    return np.concatenate([*parts, as_tokens(decode(b"[" + text[start:], _TokenIds))])


async def in_turns(items: Iterable[_Item], weigh: Callable[[_Item], int] = lambda _: 0) -> AsyncIterator[_Item]:
    """Let the event loop run after every few items, or every few bytes of them."""
    spent = 0
    for item in items:
        yield item
        spent += max(weigh(item), _BYTES_IN_A_TURN // _ITEMS_IN_A_TURN)
        if spent >= _BYTES_IN_A_TURN:
            spent = 0
            await asyncio.sleep(0)


async def read_each(listed: Raw, what: str, read: Callable[[Raw], _Read]) -> list[_Read]:
    kept: list[_Read] = []
    async for raw in in_turns(await _split(listed, what), len):
        try:
            kept.append(read(raw))
        except MalformedError as error:
            raise MalformedError(f"{what} {len(kept)}: {error}") from None
    return kept


async def _split(listed: Raw, what: str) -> list[Raw]:
    """Each item costs an object. So a long list must first show that it has only objects, and not too many."""
    if len(listed) > _BYTES_IN_A_TURN:
        await asyncio.sleep(0)
        if bytes(listed).count(b"{") > 2 * _MAX_ITEMS:  # an entry has two
            raise MalformedError(f"more than {_MAX_ITEMS} of {what} are listed; send them in parts")
        await asyncio.sleep(0)
        decode(listed, list[_Object])
        await asyncio.sleep(0)
    return decode(listed, list[Raw])
