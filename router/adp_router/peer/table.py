"""The table of ranks: a sidecar writes it, and its fronts take their ranks' health and adapters from it."""

from itertools import count, groupby
from typing import get_args

import msgspec

from adp_router.config.schema import MAX_RANKS
from adp_router.config.transfer import PROTOCOLS, ProtocolName, Role
from adp_router.config.values import HostPort
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.health import Outage, State
from adp_router.fleet.ranks import Endpoint, Rank, Server
from adp_router.fleet.roles import bootstrap_of
from adp_router.messages.catalog import Catalog
from adp_router.messages.table import TABLE_VERSION, RankRow, RankTable, ServerRow

HEADER = "x-adp-table"
"""On `GET /health`, it asks for the table of the model in its value."""

_OUTAGES = {outage.value: outage for outage in Outage}
_ROLES: dict[str | None, Role] = {role: role for role in get_args(Role)}
_PROTOCOLS: dict[str | None, ProtocolName] = {name: name for name in PROTOCOLS}
_revisions = count(1)


def write(fleet: Fleet, instance: str, earlier: RankTable | None) -> RankTable:
    """Gives `earlier` if nothing has changed."""
    declared = dict.fromkeys(fleet.config.adapters, True)
    servers = [
        _row(fleet, f"{server.name}/{at}" if at else server.name, list(ranks), declared)
        for endpoint in fleet.endpoints
        for at, (server, ranks) in enumerate(groupby(endpoint.ranks, lambda rank: rank.server))
    ]
    if earlier is not None and earlier.servers == servers:
        return earlier
    return RankTable(TABLE_VERSION, instance, next(_revisions), servers)


def answer(catalog: Catalog, model: str | None, *, is_peer: bool) -> RankTable:
    """For a health check."""
    pools = catalog.pools
    if not is_peer or (model is None and len(pools) > 1):
        return RankTable(TABLE_VERSION, catalog.router_id)
    if found := catalog.resolve(model if len(pools) > 1 else None):
        return pools[found.pool].table
    return RankTable(TABLE_VERSION, catalog.router_id, max(pool.table.revision for pool in pools.values()), [])


def read(body: bytes) -> RankTable | None:
    """None if the answer to a health check is anything else, as from a sidecar of the first release."""
    try:
        return msgspec.json.decode(body, type=RankTable)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None


def follow(fleet: Fleet, endpoint: Endpoint, table: RankTable | None) -> None:
    known = endpoint.table
    if table is not None and table.version != TABLE_VERSION:
        table = RankTable(table.version, table.instance)
    is_overtaken = table and known and table.instance == known.instance and table.revision < known.revision
    if is_overtaken or not endpoint.ranks or table == known:
        return
    endpoint.table = table
    rows = _rows(endpoint)
    if rows:
        pairs = zip(endpoint.ranks, rows, strict=False)
        moved = (rank.number for rank, (_, row) in pairs if rank.remote_id not in (None, row.id))
        fleet.resize(endpoint, endpoint.config.ranks or len(rows), kept=next(moved, MAX_RANKS))
    servers = {rank.server.name: rank.server for rank in endpoint.ranks if rank.server is not endpoint.server}
    for rank in endpoint.ranks[len(rows) :]:
        rank.server, rank.remote_id, rank.remote_number = endpoint.server, None, None
        rank.report = Outage.ABSENT if endpoint.has_table else None
    for rank, (of_server, row) in zip(endpoint.ranks, rows, strict=False):
        rank.server = server = servers.setdefault(of_server.name, Server(of_server.name, of_server.engine))
        server.engine, server.version, server.adapters = of_server.engine, of_server.version, of_server.adapters
        server.role, server.protocol = _ROLES.get(of_server.role), _PROTOCOLS.get(of_server.protocol)
        server.bootstrap_host, server.bootstrap_port = of_server.bootstrap_host, of_server.bootstrap_port
        server.rank_count = of_server.rank_count or len(of_server.ranks)
        rank.remote_id, rank.remote_number, rank.report = row.id, row.number, _report(rank, row)
    fleet.add_adapters(endpoint, {name: "" for of_server, _ in rows for name in of_server.adapters})
    fleet.refresh()


def _row(fleet: Fleet, name: str, ranks: list[Rank], declared: dict[str, bool]) -> ServerRow:
    server = ranks[0].server
    rows = [
        RankRow(rank.id, None if fleet.available[rank.index] else _outage_of(rank), rank.engine_number)
        for rank in ranks
    ]
    row = ServerRow(name, server.engine, rows, server.version, declared | server.adapters)
    host, port = bootstrap_of(ranks[0])
    row.bootstrap_host, row.bootstrap_port = None if HostPort(host, port).is_loopback else host, port
    row.role, row.protocol, row.rank_count = server.role, server.protocol, server.rank_count
    if ranks[0].role != "both":
        row.role, row.protocol = ranks[0].role, server.protocol if fleet.split is None else fleet.split.name
    return row


def _rows(endpoint: Endpoint) -> list[tuple[ServerRow, RankRow]]:
    servers = endpoint.table and endpoint.table.servers
    return [(server, row) for server in servers or () for row in server.ranks][:MAX_RANKS]


def _outage_of(rank: Rank) -> str:
    is_drained = rank.health.state is State.DRAINED and not rank.is_stalled
    return Outage.DRAINED if is_drained else rank.outage or Outage.REPORTED_DOWN


def _report(rank: Rank, row: RankRow) -> Outage | None:
    outage = None if row.outage is None else _OUTAGES.get(row.outage, Outage.REPORTED_DOWN)
    is_late = outage is Outage.STARTING and rank.health.reason != Outage.STARTING
    return Outage.ADDED if is_late else outage
