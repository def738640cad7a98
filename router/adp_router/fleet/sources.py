"""Where the router reads each rank's ZMQ events: the configuration and the engine's announcement, put together."""

from collections.abc import Sequence

from adp_router.config.schema import EndpointConfig
from adp_router.engines.addresses import EventSource, host_and_port, tcp_address

NODES_FIX = 'list the hosts of all its nodes, in order, as cache.nodes, and let the engine bind "tcp://*:PORT"'


def event_sources(config: EndpointConfig, ranks: int, announced: Sequence[EventSource]) -> Sequence[EventSource]:
    """Empty if it reads none."""
    cache, announced = config.cache, announced if len(announced) == ranks else ()
    if cache.address is not None:
        sources = [
            EventSource(_offset(cache.address, rank), cache.replay and _offset(cache.replay, rank), cache.bind)
            for rank in range(ranks)
        ]
    elif config.source == "events" or (cache.source is None and config.source == "learned"):
        sources = [EventSource(source.address, source.replay, source.bind) for source in announced]
    else:
        return ()
    if not (hosts := cache.nodes):
        return sources
    is_told = bool(announced) and 1 < announced[0].nodes == len(hosts)
    return [
        source if source.bind else source.on(hosts[announced[rank].node if is_told else rank * len(hosts) // ranks])
        for rank, source in enumerate(sources)
    ]


def missing_nodes(config: EndpointConfig, ranks: int, announced: Sequence[EventSource]) -> tuple[str, str] | None:
    """The problem and its fix, if the engine says that it has ranks on nodes that the router does not know."""
    if len(announced) != ranks or not announced[-1].node or config.cache.bind:
        return None
    nodes, known = announced[0].nodes, len(config.cache.nodes)
    if known == nodes or not event_sources(config, ranks, announced):
        return None
    problem = f"it runs on {nodes} nodes, each of which publishes its own ranks' KV events, but the router knows of "
    fix = NODES_FIX + (" (under discover, set discover.leader_only instead)" if not known else "")
    return problem + str(known or 1), fix


def _offset(address: str, rank: int) -> str:
    host, port = host_and_port(address)
    return tcp_address(host, port + rank)
