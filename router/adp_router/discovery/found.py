"""What a source finds, and the endpoint that a template makes of it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol
from urllib.parse import urlsplit

from adp_router.config.schema import EndpointConfig
from adp_router.config.transfer import Role
from adp_router.config.values import HostPort

_LAST_PORT = 65535


class DiscoveryError(Exception):
    """A source cannot say what there is. The text reads "what is wrong; how to fix it", and holds no secret."""


class Port(NamedTuple):
    """One of an InferencePool's, on one pod."""

    number: int
    place: int
    """Among the pool's ports, from the lowest."""
    pod_places: int
    """How many of the pool's ports each pod of the replica has: those up to the last that any of them serves."""
    is_one_of_several: bool


class Found(NamedTuple):
    name: str
    address: str
    incarnation: str = ""
    """Differs when the same name and address stand for another process."""
    replica: str | None = None
    position: int | None = None
    """Among the pods of its replica."""
    nodes: tuple[str, ...] = ()
    """Of a leader: the addresses of all its replica's pods, in order."""
    role: Role | None = None
    port: Port | None = None


class Source(Protocol):
    """Both methods raise `DiscoveryError`."""

    async def look(self) -> Sequence[Found]: ...

    async def follow(self, report: Callable[[Sequence[Found] | DiscoveryError], None]) -> None:
        """Report all that there is, now and after each change, or a problem that it waits out. Ends only by failing."""


def endpoint_of(template: EndpointConfig, found: Found) -> EndpointConfig:
    prefix, port = f"{template.name}." if template.is_named else "", found.port
    number = port.number if port else None if prefix else urlsplit(template.url).port
    pod_replica = prefix + found.name if port else None
    ranks_before = _servers_before(found) * (template.ranks or 1)
    first_rank, events_shift = template.first_rank, 0
    if port and port.is_one_of_several:
        # As in vLLM, each port's server takes pins from 0, but adds the replica's number of a rank to its event ports.
        first_rank, events_shift = None if first_rank is None else first_rank + ranks_before, ranks_before
    elif found.position is not None:
        first_rank = (first_rank or 0) + ranks_before
    cache = {
        "url": _probe_url(template, found),
        "address": _at(found.address, template.cache.address, shift=events_shift),
        "replay": _at(found.address, template.cache.replay, shift=events_shift),
        "nodes": found.nodes,
    }
    return template.model_copy(
        update={
            "discover": None,
            "name": prefix + found.name + ("" if number is None else f":{number}"),
            "url": _at(found.address, template.url, port.number if port else None),
            "replica": (template.replica or pod_replica) if found.replica is None else prefix + found.replica,
            "first_rank": first_rank,
            "role": found.role or template.role,
            "tls": template.tls_in_use,
            "cache": template.cache.model_copy(update=cache),
        }
    )


def _servers_before(found: Found) -> int:
    """In its replica."""
    pods = found.position or 0
    return pods if found.port is None else pods * found.port.pod_places + found.port.place


def _probe_url(template: EndpointConfig, found: Found) -> str | None:
    url, port = template.cache.url, found.port
    if url is None or port is None:
        return _at(found.address, url)
    if urlsplit(url).port in (None, urlsplit(template.url).port):
        return _at(found.address, url, port.number)
    return _at(found.address, url, shift=port.place)


def _at(address: str, url: str | None, port: int | None = None, *, shift: int = 0) -> str | None:
    if url is None:
        return None
    parts = urlsplit(url)
    number = min((port or parts.port or 0) + shift, _LAST_PORT)  # a pod's label may ask for any shift
    return parts._replace(netloc=str(HostPort(address, number)).removesuffix(":0")).geturl()
