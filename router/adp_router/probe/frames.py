"""The probe stream's wire format, version 1. docs/reference/probe.md specifies it."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated

import msgspec
import numpy as np

from adp_policies import IntArray
from adp_router.cache.kernels import Keys
from adp_router.cache.keys import Lookahead, Prompt, Scope, Tokens
from adp_router.config.schema import MAX_RANKS
from adp_router.fleet.reusing import REUSE_NAMES
from adp_router.messages.table import RankTable

ROUTE = "/v1/probe/stream"
PROTOCOL = "adp-probe/1"
ROUTER_HEADER = "x-adp-router"
VERSION = 1
MAX_FRAME_BYTES = 64 * 2**20
MAX_QUERY_TOKENS = 2**22
MAX_REPLY_QUERIES = 256
MAX_LOOKAHEADS = 4

HELLO, KEYS, TOKENS, REPLY, REUSE, KEY_SETS = 1, 2, 3, 4, 5, 6

MATCHED, PENDING, FLAGS, KV_USAGE = 0, 1, 2, 7
LOAD = slice(3, 7)
FIELDS = 8
ROW_BYTES = 4 * FIELDS
ANSWERED, DOWN, HAS_LOAD, COUNTS_ASKER = 1, 2, 4, 8
KV_USAGE_SCALE = 1_000_000
LARGEST = 2**31 - 1

_HEAD = struct.Struct("<IB")
_QUERY = struct.Struct("<QI4x")
_KEYS = struct.Struct(_HEAD.format + _QUERY.format[1:])
_KEY_SET = struct.Struct("<IH?x")
_REPLY = struct.Struct("<QHHH2x")
_WHOLE_REPLY = struct.Struct(_HEAD.format + _REPLY.format[1:])
_HEAD_BYTES, _WHOLE_REPLY_BYTES = _HEAD.size, _WHOLE_REPLY.size


class FrameError(Exception):
    """The peer does not follow the format, so the stream has to be closed."""


_Short = Annotated[int, msgspec.Meta(ge=0, lt=2**16)]
PeerToken = Annotated[str, msgspec.Meta(pattern=r"^[!-~]{1,256}\Z")]


class Hello(msgspec.Struct):
    version: int
    ranks: Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)]
    hash: str = ""
    block_size: Annotated[int, msgspec.Meta(ge=1, lt=2**31)] | None = None
    """The size of block that it wants keys for. None asks for tokens."""
    model: str | None = None
    """The model's name in those keys. None asks for the request's own."""
    adapters: dict[str, str] = {}
    peer_token: PeerToken | None = None
    lockstep: bool = False
    """All its ranks step together."""
    is_independent: bool = False
    """It has concluded that they do not. With neither, it does not know."""
    table: RankTable | None = None
    lookaheads: Annotated[tuple[tuple[_Short, bool], ...], msgspec.Meta(max_length=MAX_LOOKAHEADS)] = ()
    """It wants keys with each of these too."""


class _Scope(msgspec.Struct):
    model: str
    adapter: str | None = None
    cache_salt: str | None = None
    last_token: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] | None = None


class Splitter:
    """Cuts a byte stream into frames."""

    def __init__(self) -> None:
        self._rest = bytearray()
        self._needed = 0
        """How long the rest has to be before there is more to read in it."""

    def feed(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        if self._rest:
            self._rest += data
            if len(self._rest) < self._needed:
                return
            data, self._rest = bytes(self._rest), bytearray()
        at, size = 0, len(data)
        while at < size:
            end = start = at + _HEAD_BYTES
            if start <= size:
                length, kind = _HEAD.unpack_from(data, at)
                if length > MAX_FRAME_BYTES:
                    raise FrameError("a frame is too long")
                end += length
            if end > size:
                self._rest, self._needed = bytearray(data[at:]), end - at
                return
            yield kind, data[start:end]
            at = end

    def whole_reply(self, data: bytes) -> tuple[int, int, bytes] | None:
        """What `feed` and `read_reply` would make of a read that is just one reply, as nearly all are."""
        if self._rest or len(data) <= _WHOLE_REPLY_BYTES:
            return None
        length, kind, ticket, queries, ranks, fields = _WHOLE_REPLY.unpack_from(data)
        rows = data[_WHOLE_REPLY_BYTES:]
        fits = length + _HEAD_BYTES == len(data) and len(rows) == queries * ranks * ROW_BYTES
        return (ticket, queries, rows) if fits and kind == REPLY and fields == FIELDS else None


def _frame(kind: int, *parts: bytes) -> bytes:
    return b"".join((_HEAD.pack(sum(map(len, parts)), kind), *parts))


def write_hello(hello: Hello) -> bytes:
    return _frame(HELLO, msgspec.json.encode(hello))


def read_hello(payload: bytes) -> Hello:
    try:
        hello = msgspec.json.decode(payload, type=Hello)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise FrameError(f"the hello cannot be read: {error}") from None
    if hello.version != VERSION:
        raise FrameError(f"version {hello.version} is not known")
    return hello


def write_keys(ticket: int, block_size: int, keys: Keys) -> bytes:
    return _KEYS.pack(_QUERY.size + keys.nbytes, KEYS, ticket, block_size) + keys.tobytes()


def write_key_sets(ticket: int, block_size: int, sets: Mapping[Lookahead, Keys]) -> bytes:
    """The plain keys come first."""
    parts = (_KEY_SET.pack(len(keys), *lookahead) + keys.tobytes() for lookahead, keys in sets.items())
    return _frame(KEY_SETS, _QUERY.pack(ticket, block_size), *parts)


def write_tokens(ticket: int, scope: Scope, tokens: Tokens, last_token: int | None = None) -> bytes:
    rest = msgspec.json.encode(_Scope(*scope, last_token))
    return _frame(TOKENS, _QUERY.pack(ticket, len(tokens)), tokens.tobytes(), rest)


def _read_key_sets(payload: bytes, model: str, block_size: int) -> Prompt:
    at, prompt = _QUERY.size, None
    for _ in range(1 + MAX_LOOKAHEADS):
        count, *lookahead = _KEY_SET.unpack_from(payload, at)
        keys = np.frombuffer(payload, np.uint64, count, at + _KEY_SET.size)
        prompt = prompt or Prompt.from_keys(model, keys, block_size)
        prompt.add_keys(model, keys, block_size, Lookahead(*lookahead))
        if (at := at + _KEY_SET.size + keys.nbytes) == len(payload):
            return prompt
    raise ValueError("it has too many sets of keys")


def read_query(kind: int, payload: bytes, model: str) -> tuple[int, Prompt]:
    """A query's ticket and prompt. `model` is the name under which its keys are looked up."""
    try:
        ticket, number = _QUERY.unpack_from(payload)
        if kind != TOKENS:
            if not 0 < number < 2**31:
                raise ValueError("no block has this size")
            if kind == KEY_SETS:
                return ticket, _read_key_sets(payload, model, number)
            return ticket, Prompt.from_keys(model, np.frombuffer(payload, np.uint64, offset=_QUERY.size), number)
        tokens = np.frombuffer(payload, np.uint32, number, _QUERY.size)
        scope = msgspec.json.decode(payload[_QUERY.size + tokens.nbytes :], type=_Scope)
    except (struct.error, msgspec.DecodeError, ValueError, RecursionError) as error:
        raise FrameError(f"a query cannot be read: {error}") from None
    return ticket, Prompt(
        Scope(scope.model, scope.adapter, scope.cache_salt), tokens, number + 1, None, scope.last_token
    )


def write_reply(first_ticket: int, answers: Sequence[bytes]) -> bytes:
    """The rows for each of some queries with consecutive tickets."""
    return _frame(REPLY, _REPLY.pack(first_ticket, len(answers), len(answers[0]) // ROW_BYTES, FIELDS), *answers)


def write_reuse(ticket: int, reuse: IntArray) -> bytes:
    """It goes before the reply to its query, and is laid out like one. A rank's fields are `REUSE_NAMES`."""
    fields, ranks = reuse.shape
    return _frame(REUSE, _REPLY.pack(ticket, 1, ranks, fields), reuse.T.astype(np.int32).tobytes())


def read_reuse(payload: bytes) -> tuple[int, IntArray]:
    ticket, queries, rows = read_reply(payload, len(REUSE_NAMES))
    if queries != 1:
        raise FrameError("reuse is reported for one query at a time")
    return ticket, np.frombuffer(rows, np.int32).reshape(-1, len(REUSE_NAMES)).T.astype(np.int64)


def read_reply(payload: bytes, known: int = FIELDS) -> tuple[int, int, bytes]:
    """A reply's first ticket, its number of queries, and their rows. Fields that a later release adds are skipped."""
    if len(payload) < _REPLY.size:
        raise FrameError("a reply is too short")
    ticket, queries, ranks, fields = _REPLY.unpack_from(payload)
    rows = payload[_REPLY.size : _REPLY.size + 4 * queries * ranks * fields]
    if not queries or fields < known or len(rows) != 4 * queries * ranks * fields:
        raise FrameError("a reply is too short")
    if fields > known:
        rows = np.frombuffer(rows, np.int32).reshape(-1, fields)[:, :known].tobytes()
    return ticket, queries, rows
