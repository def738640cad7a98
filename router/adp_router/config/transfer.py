"""The `transfer` section of a pool whose ranks either prefill or decode, and what each protocol allows."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from pydantic import Field

from adp_policies.settings import Location, Settings
from adp_router.config.values import Secret, Timeout

Role = Literal["prefill", "decode", "both"]
ProtocolName = Literal["nixl", "mooncake", "sglang", "trtllm"]

BOOTSTRAP_PORT = 8998


class Protocol(NamedTuple):
    engine: Literal["vllm", "sglang", "trtllm"]
    lease_s: float | None
    """For how long a prefill rank keeps its blocks for the decode rank. None where both legs run at once."""
    serves_whole: bool = True
    """A prefill or a decode rank can also serve a request alone."""
    names_rank: bool = False
    """The router has to tell the decode rank which rank has prefilled."""

    @property
    def is_concurrent(self) -> bool:
        return self.lease_s is None

    def suits(self, engine: str) -> bool:
        """A sidecar or an `openai` endpoint may have any engine behind it."""
        return engine in (self.engine, "adp-router", "openai")


PROTOCOLS: dict[ProtocolName, Protocol] = {
    "nixl": Protocol("vllm", 30.0),
    "mooncake": Protocol("vllm", 480.0, names_rank=True),
    "sglang": Protocol("sglang", None, serves_whole=False, names_rank=True),
    "trtllm": Protocol("trtllm", 60.0),
}


class TransferConfig(Settings):
    protocol: ProtocolName | None = None
    conditional: bool = True
    lease: Timeout | None = None
    auth_key: Secret | None = Field(None, repr=False)


def usual_protocol(engine: str) -> ProtocolName:
    return next((name for name, protocol in PROTOCOLS.items() if protocol.engine == engine), "nixl")


def transfer_problems(
    transfer: TransferConfig, dialect: str, members: Iterable[tuple[Location, str]]
) -> Iterator[tuple[Location, str]]:
    """`members` are the location and the engine of each endpoint that has a role, or may be given one."""
    name = transfer.protocol or usual_protocol(dialect)
    protocol = PROTOCOLS[name]
    for location, engine in members:
        if protocol.suits(engine):
            continue
        if engine == "llamacpp":
            yield location, "llamacpp cannot transfer its cache; remove this key"
        elif transfer.protocol is None:
            yield location, f"{engine} and {dialect} cannot transfer to each other; give each its own pool"
        else:
            fix = f"whichever library moves the blocks, write {usual_protocol(engine)} for {engine}"
            yield ("transfer", "protocol"), f"this is a protocol of {protocol.engine}; {fix}"
    if transfer.auth_key is not None and name != "trtllm":
        yield ("transfer", "auth_key"), "only trtllm asks for it; remove this key, or set protocol: trtllm"
    if transfer.lease is not None and protocol.is_concurrent:
        yield ("transfer", "lease"), f"with {name} both legs run at once; remove this key"
