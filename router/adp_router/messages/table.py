"""What a sidecar tells its fronts of one pool's ranks. docs/reference/probe.md specifies it."""

from typing import Annotated

from msgspec import Meta, Struct

from adp_router.config.schema import MAX_RANKS

TABLE_VERSION = 1


class RankRow(Struct):
    id: str
    outage: str | None = None
    """Why it takes no requests, if it takes none."""
    number: Annotated[int, Meta(ge=0, le=2 * MAX_RANKS)] | None = None
    """That by which its engine knows it."""


class ServerRow(Struct):
    name: str
    engine: str
    ranks: Annotated[list[RankRow], Meta(max_length=MAX_RANKS)]
    version: str | None = None
    adapters: dict[str, bool] = {}
    """Whether each that it has ever listed is loaded now."""
    role: str | None = None
    protocol: str | None = None
    bootstrap_host: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.:-]{1,253}\Z")] | None = None
    """None where the front knows better, as the sidecar has the engine on loopback."""
    bootstrap_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    rank_count: Annotated[int, Meta(ge=1, le=MAX_RANKS)] | None = None
    """The engine's, of which the sidecar may have only some."""


class RankTable(Struct):
    version: int
    instance: str
    """Differs after a restart."""
    revision: int = 0
    """Rises within an instance, so that a table that was overtaken on its way is known."""
    servers: Annotated[list[ServerRow], Meta(max_length=MAX_RANKS)] | None = None
    """Their ranks are in the order of the probe. None if the asker is no peer, or did not name one pool."""
