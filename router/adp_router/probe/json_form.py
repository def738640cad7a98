"""The probe as JSON, in both directions. Answers are the same rows that the stream carries."""

from base64 import b64encode
from collections.abc import Callable
from operator import attrgetter
from typing import Annotated

import msgspec
import numpy as np
import orjson
from numpy.typing import NDArray

from adp_policies import IntArray
from adp_policies.loads import LOAD_NAMES
from adp_router.cache.keys import Prompt, Scope
from adp_router.config.schema import MAX_RANKS
from adp_router.engines.client import CallError, Client
from adp_router.fleet.reusing import REUSE_NAMES
from adp_router.probe import frames

ROUTE = "/v1/probe"

_Count = Annotated[int, msgspec.Meta(ge=0)]
_reuse_of = attrgetter(*REUSE_NAMES)


class MalformedError(Exception):
    pass


class _Query(msgspec.Struct):
    tokens_b64: bytes
    model: str
    adapter: str | None = None
    cache_salt: str | None = None


class _Rank(msgspec.Struct):
    rank: Annotated[int, msgspec.Meta(ge=0, lt=MAX_RANKS)]
    matched_tokens: _Count
    pending_tokens: _Count | None = None
    active_requests: _Count | None = None
    active_tokens: _Count | None = None
    queued_prefill_tokens: _Count | None = None
    context_tokens: _Count | None = None
    kv_usage: float | None = None
    healthy: object = True
    branch_tokens: _Count | None = None
    cpu_tokens: _Count | None = None
    disk_tokens: _Count | None = None
    layer_tokens: _Count | None = None
    moved_tokens: _Count | None = None


class _Answer(msgspec.Struct):
    ranks: list[_Rank]


class _Offer(msgspec.Struct):
    peer_token: frames.PeerToken | None = None


def write_query(prompt: Prompt) -> bytes:
    model, adapter, salt = prompt.scope
    tokens = b64encode(prompt.tokens[: prompt.known].tobytes()).decode()
    return orjson.dumps({"model": model, "adapter": adapter, "cache_salt": salt, "tokens_b64": tokens})


def read_query(body: bytes) -> Prompt:
    try:
        query = msgspec.json.decode(body, type=_Query)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise MalformedError(str(error)) from None
    if len(query.tokens_b64) % 4:
        raise MalformedError("tokens_b64 does not hold a whole number of uint32 ids")
    tokens = np.frombuffer(query.tokens_b64, np.uint32)
    return Prompt(Scope(query.model, query.adapter, query.cache_salt), tokens, len(tokens) + 1)


def write_answer(rows: NDArray[np.int32], reuse: IntArray | None, peer_token: str | None) -> bytes:
    ranks = [
        {
            "rank": number,
            "matched_tokens": row[frames.MATCHED],
            "pending_tokens": row[frames.PENDING],
            **dict(zip(LOAD_NAMES, row[frames.LOAD], strict=True)),
            "kv_usage": row[frames.KV_USAGE] / frames.KV_USAGE_SCALE,
            "healthy": not row[frames.FLAGS] & frames.DOWN,
        }
        for number, row in enumerate(rows.tolist())
    ]
    if reuse is not None:
        for rank, tokens in zip(ranks, reuse.T.tolist(), strict=True):
            rank.update(zip(REUSE_NAMES, tokens, strict=True))
    return orjson.dumps({"ranks": ranks} if peer_token is None else {"ranks": ranks, "peer_token": peer_token})


async def ask_for_peer_token(probe: Client, router_id: str, model: str | None) -> str | None:
    """Where there is no hello to bring it."""
    query = orjson.Fragment(write_query(Prompt.unread(Scope(model or ""), 0)))
    try:
        return read_peer_token(await probe.post_json(ROUTE, query, {frames.ROUTER_HEADER: router_id}))
    except CallError:
        return None


def read_peer_token(answer: object) -> str | None:
    try:
        return msgspec.convert(answer, _Offer).peer_token
    except msgspec.ValidationError:
        return None


def read_answer(answer: object, on_reuse: Callable[[IntArray], None] | None = None) -> bytes:
    """Rows up to the highest rank named. A rank that is left out has a row of zeros, which is no answer."""
    try:
        ranks = msgspec.convert(answer, _Answer, strict=False).ranks
    except msgspec.ValidationError as error:
        raise MalformedError(str(error)) from None
    rows = np.zeros((max((rank.rank for rank in ranks), default=-1) + 1, frames.FIELDS), np.int32)
    for rank in ranks:
        load = [getattr(rank, name) for name in LOAD_NAMES]
        flags = frames.ANSWERED | frames.COUNTS_ASKER | (frames.DOWN if rank.healthy is False else 0)
        if rank.kv_usage is not None or load.count(None) < len(load):
            flags |= frames.HAS_LOAD
        usage = rank.kv_usage if rank.kv_usage is not None and rank.kv_usage > 0 else 0
        row = rank.matched_tokens, rank.pending_tokens, flags, *load, int(min(usage, 1) * frames.KV_USAGE_SCALE)
        rows[rank.rank] = [min(value or 0, frames.LARGEST) for value in row]
    if on_reuse is not None and any(map(any, map(_reuse_of, ranks))):
        reuse = np.zeros((len(REUSE_NAMES), len(rows)), np.int64)
        for rank in ranks:
            reuse[:, rank.rank] = [min(value or 0, frames.LARGEST) for value in _reuse_of(rank)]
        on_reuse(reuse)
    return rows.tobytes()
