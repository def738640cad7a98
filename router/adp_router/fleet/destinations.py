"""Each endpoint's `ip:port`, which is all that a gateway knows it by."""

import asyncio
import logging
from ipaddress import ip_address

from adp_router.config.values import HostPort
from adp_router.engines.nodes import one_family, resolve
from adp_router.fleet.ranks import Endpoint

_log = logging.getLogger(__name__)

_LOOK_UP_EVERY_S = 5.0


def destination_in(url: str) -> HostPort | None:
    """None if the URL has a name for a host."""
    host, port = HostPort.of_url(url)
    try:
        return HostPort(str(ip_address(host)), port)
    except ValueError:
        return None


async def follow_name(endpoint: Endpoint) -> None:
    """Keep the destination of an endpoint that has a host name. While the name is not found, the last one stays."""
    host, port = HostPort.of_url(endpoint.config.url)
    while True:
        try:
            found = await resolve(host)
        except OSError as error:  # the health check says so too
            _log.debug("Cannot look up %s: %s", host, error)
        else:
            if endpoint.destination not in [HostPort(address, port) for address in found]:
                endpoint.destination = HostPort(one_family(found)[0], port)
        await asyncio.sleep(_LOOK_UP_EVERY_S)
