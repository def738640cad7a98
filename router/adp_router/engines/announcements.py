"""What each engine announces of its KV event sockets."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, NamedTuple
from urllib.parse import urlsplit

import msgspec

from adp_router.config.schema import MAX_RANKS
from adp_router.engines.addresses import EventSource, announced_at, bound_source, event_source, is_ip_address
from adp_router.engines.shapes import Positive, RankCount, shaped

_FIRST_PICKED_PORT = 32768
_Port = Annotated[int, msgspec.Meta(ge=1, le=65535)]


class Announcement(NamedTuple):
    ranks: int | None = None
    block_size: int | None = None
    sources: Sequence[EventSource] = ()
    """One for each rank, or none."""


class _Publisher(msgspec.Struct):
    endpoint: str
    replay_endpoint: str | None = None
    publisher: str = "zmq"
    enable_kv_cache_events: bool = True


class _Events(msgspec.Struct):
    endpoint_port_base: _Port
    endpoint_host: str = "*"
    replay_endpoint_port_base: _Port | None = None
    block_size: Positive | None = None
    dp_size: RankCount | None = None


class _EventsFlag(msgspec.Struct):
    bind: bool | None = None


class _ServerInfo(msgspec.Struct):
    kv_events: _Events | None = None
    kv_events_config: object = None
    nnodes: Positive | None = None
    pp_size: Positive | None = None


def of_vllm(url: str, kv_event_sources: object) -> Announcement:
    """From the reply of that route. Raises `CallError`."""
    publishers = shaped(kv_event_sources, dict[int, _Publisher])
    are_picked = _ports_are_picked(url, publishers)
    sources = [_vllm_source(url, publishers[rank], is_picked=are_picked) for rank in sorted(publishers)[:MAX_RANKS]]
    return Announcement(len(sources) or None, None, _all_or_none(sources))


def of_sglang(url: str, server_info: object, ranks: int) -> Announcement:
    """From the reply of that route. Raises `CallError`."""
    info = shaped(server_info, _ServerInfo)
    if (events := info.kv_events) is None:
        return Announcement()
    ranks = events.dp_size or ranks
    replay_base, engine_binds = events.replay_endpoint_port_base, _binds(events, info.kv_events_config)
    sources = [
        event_source(
            url,
            f"tcp://{events.endpoint_host}:{events.endpoint_port_base + rank}",
            f"tcp://*:{replay_base + rank}" if replay_base else None,
            engine_binds=engine_binds,
        )
        for rank in range(ranks)
    ]
    nodes = info.nnodes or 1
    publishing = max(nodes // (info.pp_size or 1), 1)  # the nodes of the first pipeline stage
    placed = [one and one._replace(node=rank * publishing // ranks, nodes=nodes) for rank, one in enumerate(sources)]
    return Announcement(ranks, events.block_size, _all_or_none(placed))


def _all_or_none(sources: list[EventSource | None]) -> Sequence[EventSource]:
    return tuple(filter(None, sources)) if all(sources) else ()


def _ports_are_picked(url: str, publishers: dict[int, _Publisher]) -> bool:
    """Given `tcp://*:0`, a rank binds its node's address and any port, and announces those.

    That looks like an address to which it connects, except that those are one host's ports, offset by the rank.
    A single rank is taken to bind if it names the URL's host, or any IP address with a port such as kernels pick.
    Loopback does not count, as that is the one place where the router would listen for it.
    """
    found = [(rank, at) for rank, one in publishers.items() if (at := announced_at(one.endpoint))]
    if len(found) == 1:
        at = found[0][1]
        is_picked = at.port >= _FIRST_PICKED_PORT and is_ip_address(at.host)
        return not at.is_loopback and (is_picked or at.host == urlsplit(url).hostname)
    return len({(at.host, at.port - rank) for rank, at in found}) > 1


def _vllm_source(url: str, publisher: _Publisher, *, is_picked: bool) -> EventSource | None:
    if publisher.publisher != "zmq" or not publisher.enable_kv_cache_events:
        return None
    if is_picked and (bound := announced_at(publisher.endpoint)) and bound.host not in ("*", "::", "0.0.0.0"):
        return bound_source(url, bound, publisher.replay_endpoint)
    engine_binds = "*" in publisher.endpoint or "::" in publisher.endpoint
    return event_source(url, publisher.endpoint, publisher.replay_endpoint, engine_binds=engine_binds)


def _binds(events: _Events, flag: object) -> bool:
    """The `bind` key of `--kv-events-config` overrides what the host implies."""
    with suppress(msgspec.DecodeError):
        if isinstance(flag, str) and (bind := msgspec.json.decode(flag, type=_EventsFlag).bind) is not None:
            return bind
    return any(mark in events.endpoint_host for mark in ("*", "::", "0.0.0.0"))
