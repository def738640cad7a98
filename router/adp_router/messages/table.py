"""What a sidecar tells its fronts of one pool's ranks. docs/probe.md specifies it."""

from typing import Annotated

from msgspec import Meta, Struct

from adp_router.config.schema import MAX_RANKS

TABLE_VERSION = 1


class RankRow(Struct):
    id: str
    outage: str | None = None
    """Why it takes no requests, if it takes none."""


class ServerRow(Struct):
    name: str
    engine: str
    ranks: Annotated[list[RankRow], Meta(max_length=MAX_RANKS)]
    version: str | None = None
    adapters: dict[str, bool] = {}
    """Whether each that it has ever listed is loaded now."""


class RankTable(Struct):
    version: int
    instance: str
    """Differs after a restart."""
    revision: int = 0
    """Rises within an instance, so that a table that was overtaken on its way is known."""
    servers: Annotated[list[ServerRow], Meta(max_length=MAX_RANKS)] | None = None
    """Their ranks are in the order of the probe. None if the asker is no peer, or did not name one pool."""
