"""A server's part in a split pool (role, protocol, bootstrap address) as told, and set against the configuration."""

from adp_router.engines.parts import Contradiction, Part, contradiction
from adp_router.fleet.ranks import Rank, Server
from adp_router.fleet.roles import Split


def take_part(server: Server, part: Part) -> bool:
    """True if that changes anything."""
    is_new = part != _part_of(server)
    server.role, server.protocol, server.bootstrap_host, server.bootstrap_port = part
    return is_new


def contradiction_of(rank: Rank, split: Split | None) -> Contradiction | None:
    told, role, protocol = _part_of(rank.server), rank.endpoint.config.role, None if split is None else split.name
    if not rank.endpoint.is_sidecar:
        return contradiction(told, role, protocol)
    found = contradiction(told, role, None)
    if found is None and protocol and told.protocol not in (None, protocol):  # it may have had to guess
        problem = f"the pool's protocol is {protocol}, but the sidecar's is {told.protocol}"
        return Contradiction(problem, "give both the engines' transfer.protocol", is_fatal=False)
    return found


def _part_of(server: Server) -> Part:
    return Part(server.role, server.protocol, server.bootstrap_host, server.bootstrap_port)
