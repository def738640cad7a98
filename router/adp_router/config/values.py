"""The kinds of value in a configuration."""

import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Annotated, NamedTuple
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from adp_policies.settings import Location, invalid
from adp_policies.units import Duration, parse_quantity

_BYTES = {"B": 1, "kB": 1e3, "KB": 1e3, "MB": 1e6, "GB": 1e9, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_HOST_PORT = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[\w.*-]*):(\d{1,5})", re.ASCII)


def ip_of(host: str) -> IPv4Address | IPv6Address | None:
    """None for a name. `::ffff:10.0.0.1` is taken for the IPv4 address that it maps."""
    try:
        address = ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


class HostPort(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def of_url(cls, url: str) -> "HostPort":
        parts = urlsplit(url)
        return cls(parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80))

    @property
    def is_loopback(self) -> bool:
        address = ip_of(self.host)
        return self.host == "localhost" if address is None else address.is_loopback


def empty_as_meant(section: object) -> object:
    """A section whose keys are all commented out must not quietly be off."""
    return {} if section is None else section


def parse_host_port(value: object) -> HostPort:
    if isinstance(value, HostPort):
        return value
    match = _HOST_PORT.fullmatch(value) if isinstance(value, str) else None
    if match is None or int(match[2]) > 65535:
        raise ValueError("expected a host and a port; write it like 127.0.0.1:8080")
    return HostPort(match[1].strip("[]") or "0.0.0.0", int(match[2]))


def _parse_size(value: object) -> int:
    return int(parse_quantity(value, _BYTES, "256MiB"))


def _clean_url(url: str) -> str:
    """Drop a trailing slash or `/v1`, which people copy from an SDK's base URL."""
    url = url.strip()
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or parts.query or parts.fragment or not re.fullmatch(r"[!-~]+", url):
        raise ValueError("expected an HTTP URL; write it like http://127.0.0.1:8000")
    if parts.username is not None:
        raise ValueError("a URL may not hold credentials; remove them")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"


def _check_zmq_address(address: str) -> str:
    if not (address.startswith("tcp://") and _HOST_PORT.fullmatch(address.removeprefix("tcp://"))):
        raise ValueError("expected a ZMQ address; write it like tcp://127.0.0.1:5557")
    parse_host_port(address.removeprefix("tcp://"))
    return address


def check_host(host: str) -> str:
    try:
        if "%" not in host:
            return str(ip_address(host.strip("[]")))
    except ValueError:
        if re.fullmatch(r"[\w-]{1,63}(\.[\w-]{1,63})*\.?", host, re.ASCII):
            return host
    raise ValueError("expected a host's name or address; write it with no scheme and no port, like 10.0.0.2")


def _check_name(name: str) -> str:
    if not re.fullmatch(r"[\w.:-]{1,128}", name, re.ASCII):
        raise ValueError("this name cannot stand in a header; use letters, digits and . : _ - only")
    return name


def _check_secret(secret: str) -> str:
    secret = secret.strip()  # a secret that was read from a file ends in a newline
    if not re.fullmatch(r"[!-~]+", secret):
        raise ValueError("this is empty or cannot stand in a header; use printable ASCII with no spaces")
    return secret


def _check_route(route: str) -> str:
    if not re.fullmatch(r"(/[\w-][\w.-]*)+", route, re.ASCII):
        raise ValueError("expected an exact path; write it like /tokenize")
    return route


Listen = Annotated[HostPort, PlainValidator(parse_host_port, json_schema_input_type=str)]
Size = Annotated[int, BeforeValidator(_parse_size)]
Timeout = Annotated[Duration, Field(gt=0)]
Url = Annotated[str, AfterValidator(_clean_url)]
ZmqAddress = Annotated[str, AfterValidator(_check_zmq_address)]
Host = Annotated[str, AfterValidator(check_host)]
Name = Annotated[str, AfterValidator(_check_name)]
Secret = Annotated[str, AfterValidator(_check_secret)]
Route = Annotated[str, AfterValidator(_check_route)]
Text = Annotated[str, Field(min_length=1)]


def refuse_repeats(names: Iterable[tuple[Location, str | None]], advice: str) -> None:
    seen = set()
    for location, name in names:
        if name in seen:
            raise invalid((location, advice))
        seen.add(name)
