"""What request handlers need to know of the pools without asking the scheduler. It is replaced, never changed."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from adp_router.config.transfer import ProtocolName
from adp_router.messages.table import RankTable


class Model(Struct):
    """What a model's name in a request stands for."""

    pool: str
    base: str
    adapter: str | None
    real_name: str | None = None
    """What the engines have to be sent, if the name is an alias."""


class Listing(NamedTuple):
    """One pool."""

    model: str | None
    dialect: str
    adapters: Mapping[str, str]
    """Each with its base model, if that is known."""
    is_ready: bool
    is_frozen: bool
    """Every rank that could have a request has stopped answering."""
    table: RankTable
    protocol: ProtocolName | None = None
    """Set if the pool is split."""
    aliases: tuple[str, ...] = ()


class Catalog(NamedTuple):
    router_id: str
    pools: Mapping[str, Listing]
    is_ready: bool

    def resolve(self, name: str | None) -> Model | None:
        """Find the pool of a model, an alias or an adapter. No name stands for the only pool that it can mean."""
        if name is None:
            pool = next(iter(self.pools)) if len(self.pools) == 1 else "*"
            return Model(pool, self.pools[pool].model or "", None) if pool in self.pools else None
        if name in self.pools:
            return Model(name, name, None)
        base, colon, adapter = name.partition(":")  # SGLang's way to name an adapter
        for pool, listing in self.pools.items():
            if name in listing.aliases:
                return Model(pool, pool, None, pool)
        for pool, listing in self.pools.items():
            if name in listing.adapters:
                return Model(pool, listing.model or listing.adapters[name], name)
            for known in (listing.model, *listing.aliases) if listing.model and listing.dialect == "sglang" else ():
                if name.startswith(f"{known}:"):
                    rest = name[len(known) :]
                    return Model(pool, pool, rest[1:].strip() or None, None if known == pool else pool + rest)
        if "*" not in self.pools:
            return None
        if colon and "://" not in name and self.pools["*"].dialect == "sglang":
            return Model("*", base.strip(), adapter.strip() or None)
        return Model("*", name, None)
