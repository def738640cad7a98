"""The sections of the configuration that concern the whole router."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from adp_policies.settings import Settings, invalid
from adp_policies.units import Duration
from adp_router.config.tls import ListenerTls
from adp_router.config.values import HostPort, Listen, Secret, Size, Text, Timeout, empty_as_meant

_MIN_RECORD_SECRET = 32


class TokensConfig(Settings):
    peer: tuple[Secret, ...] = Field((), repr=False)
    read: tuple[Secret, ...] = Field((), repr=False)
    admin: tuple[Secret, ...] = Field((), repr=False)

    @property
    def are_set(self) -> bool:
        return bool(self.peer or self.read or self.admin)

    @property
    def of_peers(self) -> tuple[str, ...]:
        """All with which a caller passes for a peer."""
        return *self.peer, *self.admin


class AdminConfig(Settings):
    listen: Listen = HostPort("127.0.0.1", 8081)
    tokens: TokensConfig = TokensConfig()
    tls: ListenerTls | None = None

    @model_validator(mode="after")
    def _require_tokens_off_loopback(self) -> Self:
        if not self.listen.is_loopback and not self.tokens.are_set:
            fix = 'add admin.tokens, like {admin: ["${ADMIN_TOKEN}"]}, or listen on 127.0.0.1'
            raise invalid((("listen",), f"off loopback the admin listener needs tokens; {fix}"))
        return self


class ExtprocConfig(Settings):
    listen: Listen = HostPort("127.0.0.1", 9002)
    tls: ListenerTls | None = None
    max_streams: int = Field(16384, ge=1, le=2**24)
    max_lease: Timeout = 600.0

    _take_empty_as_meant = field_validator("tls", mode="before")(empty_as_meant)


class TimeoutsConfig(Settings):
    tokenize: Timeout = 1.0
    queue: Timeout = 120.0
    connect: Timeout = 5.0
    first_byte: Timeout = 1800.0
    silence: Timeout = 300.0
    client: Timeout = 60.0
    idle_connection: Timeout = 3.0
    drain: Timeout = 120.0


class HealthConfig(Settings):
    interval: Timeout = 2.0
    timeout: Timeout = 5.0
    down_after: int = Field(3, ge=1)
    up_after: int = Field(2, ge=1)
    load_interval: Timeout = 1.0
    eject_after: int = Field(5, ge=1)
    eject_for: Timeout = 10.0
    max_ejected: float = Field(0.3, ge=0, le=1)
    slow_start: Duration = 30.0


class RetryConfig(Settings):
    attempts: int = Field(3, ge=1, le=10)
    budget: float = Field(0.2, ge=0, le=10)
    burst: int = Field(200, ge=0)


class LimitsConfig(Settings):
    body: Size = Field(64 * 2**20, ge=1)
    buffered_bodies: Size = Field(2**30, ge=1)
    queue: int = Field(1024, ge=0)
    mirror_memory: Size = Field(256 * 2**20, ge=2**10, le=64 * 2**30)
    chunk_memory: Size = Field(256 * 2**20, ge=2**10, le=64 * 2**30)
    layer_memory: Size = Field(256 * 2**20, ge=2**10)
    layer_checkpoints: int = Field(4096, ge=1, le=2**16)
    token_cache: Size = 128 * 2**20


class SnapshotsConfig(Settings):
    folder: Text
    interval: Timeout = 30.0


class StateConfig(Settings):
    folder: Text


class RecordConfig(Settings):
    file: Text
    max_size: Size = Field(2**30, ge=1)
    secret: Secret | None = Field(None, repr=False)

    @field_validator("secret")
    @classmethod
    def _refuse_a_short_secret(cls, secret: str | None) -> str | None:
        """Whoever has a recording can try secrets against it at leisure."""
        if secret is not None and len(secret) < _MIN_RECORD_SECRET:
            raise ValueError(
                f"this is shorter than {_MIN_RECORD_SECRET} characters; make one with openssl rand -hex 32"
            )
        return secret


class LogConfig(Settings):
    requests: bool = True
    level: Literal["debug", "info", "warning", "error"] = "info"
