"""The ranks of a pool that splits prefill from decode, by what each may be given."""

from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np

from adp_policies import BoolArray
from adp_router.config.schema import PoolConfig
from adp_router.config.transfer import BOOTSTRAP_PORT, PROTOCOLS, Protocol, ProtocolName, TransferConfig, usual_protocol
from adp_router.config.values import HostPort
from adp_router.fleet.ranks import Rank


class Split(NamedTuple):
    name: ProtocolName
    protocol: Protocol
    config: TransferConfig
    prefills: BoolArray
    decodes: BoolArray
    both: BoolArray
    wholes: BoolArray
    """Those that take a request alone where that is cheaper, or where it cannot be split."""
    stand_ins: BoolArray
    """Those that can, if they have to."""


def lay_out_split(config: PoolConfig, ranks: Sequence[Rank], earlier: Split | None) -> Split | None:
    """None for a pool whose ranks all serve whole requests.

    Engines that all tell of one role do not split their pool, as something in front of the router then pairs them.
    """
    roles = {rank.role for rank in ranks}
    is_told = roles >= {"prefill", "decode"} or (earlier is not None and roles != {"both"})
    if not (config.declares_split or is_told):
        return None
    transfer = config.transfer or TransferConfig()
    told = (rank.server.protocol for rank in ranks if rank.server.protocol and rank.role != "both")
    name = transfer.protocol or next(told, None) or (earlier and earlier.name) or usual_protocol(config.dialect)
    protocol = PROTOCOLS[name]
    prefills, decodes, both = (
        np.array([rank.role == role for rank in ranks], np.bool_) for role in ("prefill", "decode", "both")
    )
    if not protocol.serves_whole:
        return Split(name, protocol, transfer, prefills, decodes, both, both, both)
    # An engine that tells of no connector would take a leg for a whole request.
    is_plain = np.array([rank.server.role == "both" and rank.server.protocol is None for rank in ranks], np.bool_)
    wholes, either = decodes | both, both & ~is_plain
    if decodes.any() and not prefills.any():
        prefills = either
    else:
        decodes = decodes | either
    return Split(name, protocol, transfer, prefills, decodes, both, wholes, np.ones_like(both))


def entries_of(ranks: Sequence[Rank]) -> frozenset[Rank] | None:
    """Where a router that cannot pair may send a request. None for anywhere.

    A sidecar that has both roles runs both legs, and the rank that is chosen for it is the one that reads the prompt.
    """
    if not {rank.role for rank in ranks} >= {"prefill", "decode"}:
        return None
    pairing = {rank.endpoint for rank in ranks if rank.role == "decode" and rank.endpoint.is_sidecar}
    return frozenset(
        rank for rank in ranks if rank.role == "both" or (rank.role == "prefill" and rank.endpoint in pairing)
    )


def bootstrap_of(rank: Rank) -> HostPort:
    """Where decode ranks ask about a prefill rank."""
    config, server = rank.endpoint.config, rank.server
    host = config.bootstrap_host or server.bootstrap_host or urlsplit(config.url).hostname or ""
    return HostPort(host, config.bootstrap_port or server.bootstrap_port or BOOTSTRAP_PORT)
