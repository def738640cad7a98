"""The keys for reuse beyond a prefix. docs/internals/caches.md explains them."""

from typing import Literal

from pydantic import Field

from adp_policies.settings import Settings
from adp_router.config.values import HostPort, Listen

MAX_CHUNK_TOKENS = 2**16


class StatesConfig(Settings):
    """Where a hybrid engine saves recurrent states, for one whose events do not say."""

    align_tokens: int = Field(ge=1, le=2**24)
    interval_tokens: int | None = Field(None, ge=16, le=2**24)
    at_branch: Literal["also", "instead", "never"] = "also"
    capacity: int | None = Field(None, ge=1)


class TiersConfig(Settings):
    cpu_tokens_per_s: float = Field(200_000, ge=1)
    disk_tokens_per_s: float = Field(40_000, ge=1)


class LayersConfig(Settings):
    total: int = Field(ge=1, le=2**16)
    decode_hash: str = ""
    arch_version: int = Field(0, ge=0)


class ChunksConfig(Settings):
    tokens: int = Field(256, ge=1, le=MAX_CHUNK_TOKENS)
    stride: int = Field(1, ge=1, le=MAX_CHUNK_TOKENS)


class LmcacheConfig(Settings):
    listen: Listen = HostPort("127.0.0.1", 9300)
