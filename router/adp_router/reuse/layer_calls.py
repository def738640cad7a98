"""The admin API's calls on the layer index. Each takes a JSON body and gives the reply, or raises `MalformedError`."""

from collections.abc import Callable

import msgspec

from adp_router.cache.keys import Scope
from adp_router.reuse.bodies import Count, MalformedError, Name, Positive, ScopedTokens, Text, decode, tokens_of
from adp_router.reuse.layers import Checkpoint, LayerIndex, Space

PoolOf = Callable[[str, Scope], str]
"""Gives the pool of a rank that serves a scope. Raises `MalformedError` if the rank may not publish checkpoints."""


class _Prefix(ScopedTokens, kw_only=True):
    decode_hash: Text = ""
    arch_version: Count = 0

    @property
    def space(self) -> Space:
        return Space(self.scope, self.decode_hash, self.arch_version)


class _Checkpoint(_Prefix, kw_only=True):
    rank: Name
    layers: Positive


class _Lookup(_Prefix, kw_only=True):
    total_layers: Positive


class _Invalidation(msgspec.Struct, forbid_unknown_fields=True):
    model: Name | None = None
    arch_version: Count | None = None
    rank: Name | None = None


def publish(index: LayerIndex, pool_of: PoolOf, body: bytes) -> dict[str, object]:
    checkpoint = _read_checkpoint(body, pool_of)
    if not index.publish(checkpoint):
        raise MalformedError(f"The checkpoint needs {checkpoint.size_bytes} bytes, of {index.max_bytes} for all.")
    return {"published": 1}


def withdraw(index: LayerIndex, pool_of: PoolOf, body: bytes) -> dict[str, object]:
    return {"removed": int(index.withdraw(_read_checkpoint(body, pool_of)))}


def lookup(index: LayerIndex, body: bytes) -> dict[str, object]:
    query = decode(body, _Lookup)
    found = index.deepest(query.space, tokens_of(query.tokens_b64), query.total_layers)
    return {"checkpoints": [{"rank": rank, "layers": at.layers, "tokens": at.tokens} for rank, at in found.items()]}


def invalidate(index: LayerIndex, body: bytes) -> dict[str, object]:
    which = decode(body, _Invalidation)
    if which == _Invalidation():
        raise MalformedError("Give at least one of model, arch_version and rank.")
    return {"removed": index.invalidate(model=which.model, arch_version=which.arch_version, rank=which.rank)}


def _read_checkpoint(body: bytes, pool_of: PoolOf) -> Checkpoint:
    read = decode(body, _Checkpoint)
    if not len(tokens_of(read.tokens_b64)):
        raise MalformedError("tokens_b64 is empty")
    return Checkpoint(read.rank, read.space, read.layers, read.tokens_b64, pool_of(read.rank, read.scope))
