"""A pool's ranks and their roles, laid out by the router's own code from what the endpoints tell."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import quote

from adp_router.cache.table import BYTES_PER_BLOCK, BlockTable
from adp_router.config.schema import EndpointConfig, PoolConfig
from adp_router.doctor.findings import Finding
from adp_router.doctor.sources import Connect
from adp_router.doctor.subject import Subject
from adp_router.engines.client import CallError, Client, as_peer
from adp_router.engines.parts import Part
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.ranks import Endpoint, Rank
from adp_router.health.parts import take_part
from adp_router.messages.table import RankTable
from adp_router.peer import table


@dataclass(eq=False)
class Member:
    """An endpoint that is up."""

    subject: Subject
    connect: Connect
    part: Part = field(default_factory=Part)
    table: RankTable | None = None
    untried: Finding | None = None
    """Why its cache is not tried."""
    only_receives: bool = False
    """Its ranks never prefill."""

    async def ask_sidecar(self, client: Client, peer_token: str | None) -> None:
        headers = {table.HEADER: quote(self.subject.pool.model or ""), **as_peer(peer_token)}
        with suppress(CallError):
            self.table = table.read(await client.get("/health", headers))


class Seat(NamedTuple):
    """A rank, with the way to call it."""

    member: Member
    rank: Rank

    @property
    def subject(self) -> Subject:
        return self.member.subject


class Layout(NamedTuple):
    fleet: Fleet
    members: dict[Endpoint, Member]

    @property
    def seats(self) -> list[Seat]:
        """Those that are up."""
        ranks = (rank for rank in self.fleet.ranks if rank.endpoint in self.members and rank.report is None)
        return [Seat(self.members[rank.endpoint], rank) for rank in ranks]


def lay_out(pool: PoolConfig, configs: Sequence[EndpointConfig], members: Sequence[Member | None]) -> Layout:
    """`configs` include what the pool discovers, and each has its member unless it is down."""
    fleet = Fleet(pool, BlockTable(BYTES_PER_BLOCK))
    endpoints = [fleet.new_endpoint(config) for config in configs]
    fleet.set_endpoints(endpoints)
    up = {endpoint: member for endpoint, member in zip(endpoints, members, strict=True) if member is not None}
    for endpoint, member in up.items():
        facts = member.subject.facts
        endpoint.server.version, endpoint.server.rank_count = facts.version, facts.ranks
        take_part(endpoint.server, member.part)
        fleet.resize(endpoint, member.subject.ranks)
        table.follow(fleet, endpoint, member.table)
    fleet.refresh()
    return Layout(fleet, up)
