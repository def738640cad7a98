"""What a source finds, and the endpoint that a template makes of it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol
from urllib.parse import urlsplit

from adp_router.config.schema import EndpointConfig
from adp_router.config.transfer import Role
from adp_router.config.values import HostPort


class DiscoveryError(Exception):
    """A source cannot say what there is. The text reads "what is wrong; how to fix it", and holds no secret."""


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


class Source(Protocol):
    """Both methods raise `DiscoveryError`."""

    async def look(self) -> Sequence[Found]: ...

    async def follow(self, report: Callable[[Sequence[Found]], None]) -> None:
        """Report all that there is, now and after each change. Ends only by failing."""


def endpoint_of(template: EndpointConfig, found: Found) -> EndpointConfig:
    url = urlsplit(template.url)
    prefix = f"{template.name}." if template.is_named else ""
    cache = {key: _at(found.address, getattr(template.cache, key)) for key in ("url", "address", "replay")}
    first_rank = template.first_rank
    if found.position is not None:
        first_rank = (first_rank or 0) + found.position * (template.ranks or 1)
    return template.model_copy(
        update={
            "discover": None,
            "name": prefix + found.name if prefix or url.port is None else f"{found.name}:{url.port}",
            "url": _at(found.address, template.url),
            "replica": template.replica if found.replica is None else prefix + found.replica,
            "first_rank": first_rank,
            "role": found.role or template.role,
            "tls": template.tls_in_use,
            "cache": template.cache.model_copy(update={**cache, "nodes": found.nodes}),
        }
    )


def _at(address: str, url: str | None) -> str | None:
    if url is None:
        return None
    parts = urlsplit(url)
    return parts._replace(netloc=str(HostPort(address, parts.port or 0)).removesuffix(":0")).geturl()
