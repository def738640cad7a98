"""The part that an engine says it plays in a split pool, and where that contradicts the configuration."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from adp_router.config.transfer import ProtocolName, Role
from adp_router.config.values import check_host, parse_host_port

_KV_ROLES: dict[str, Role] = {"kv_producer": "prefill", "kv_consumer": "decode", "kv_both": "both"}
# Others have a kv_role too, but it says whether they write to a store. So it is with MooncakeStoreConnector.
_CONNECTORS: dict[str, ProtocolName] = {
    "NixlConnector": "nixl",
    "NixlPullConnector": "nixl",
    "NixlPushConnector": "nixl",
    "MooncakeConnector": "mooncake",
}
_MAX_DEPTH = 4


class Part(NamedTuple):
    """None where the engine does not tell. The role `both` with no protocol says that it transfers nothing."""

    role: Role | None = None
    protocol: ProtocolName | None = None
    bootstrap_host: str | None = None
    bootstrap_port: int | None = None


class Contradiction(NamedTuple):
    problem: str
    fix: str
    is_fatal: bool = True
    """The legs that it would be sent cannot work."""


def of_sglang(server_info: object) -> Part:
    match server_info:
        case {"disaggregation_mode": "prefill", **rest}:
            return Part("prefill", "sglang", None, _port(rest.get("disaggregation_bootstrap_port")))
        case {"disaggregation_mode": "decode"}:
            return Part("decode", "sglang")
        case {"disaggregation_mode": "null" | None}:
            return Part("both")
    return Part()


def of_vllm(server_info: object) -> Part:
    match server_info:
        case {"vllm_config": {"kv_transfer_config": None}}:
            return Part("both")
        case {"vllm_config": {"kv_transfer_config": config}, **rest}:
            parts = (_of_connector(connector, rest.get("vllm_env")) for connector in _connectors(config, _MAX_DEPTH))
            return next((part for part in parts if part.protocol), Part())
    return Part()


def contradiction(told: Part, role: Role | None, protocol: ProtocolName | None) -> Contradiction | None:
    """`role` is the endpoint's by its key or label, and `protocol` is the pool's if that is split."""
    if told == Part("both") and role in ("prefill", "decode"):
        fix = "start the engine with the flags for that role, or remove the role"
        return Contradiction(f"it has the role {role}, but the engine was not started to transfer its cache", fix)
    if told.protocol and protocol and told.protocol != protocol:
        fix = f"set transfer.protocol: {told.protocol}, or give it a pool of its own"
        return Contradiction(f"the pool's protocol is {protocol}, but the engine's is {told.protocol}", fix)
    if role and told.role in ("prefill", "decode") and told.role != role:
        fix = f"give it the role {told.role}, or start the engine for the other"
        is_fatal = told.protocol != "nixl"  # which runs either leg, whatever its kv_role
        return Contradiction(f"it has the role {role}, but the engine was started to {told.role}", fix, is_fatal)
    return None


def _connectors(config: object, depth: int) -> Iterator[dict[str, Any]]:
    match config:
        case {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": list(inner)}} if depth:
            for connector in inner:
                yield from _connectors(connector, depth - 1)
        case dict():
            yield config


def _of_connector(config: dict[str, Any], variables: object) -> Part:
    part = Part(_KV_ROLES.get(str(config.get("kv_role"))), _CONNECTORS.get(str(config.get("kv_connector"))))
    if part.protocol != "mooncake" or part.role == "decode":
        return part
    match config.get("kv_connector_extra_config"), variables:
        case {"bootstrap_server_address": str(text)}, _:
            with suppress(ValueError):
                address = parse_host_port(text)
                is_own = address.is_loopback or address.host in ("0.0.0.0", "::")
                host = None if is_own else check_host(address.host)
                return part._replace(bootstrap_host=host, bootstrap_port=_port(address.port))
        case _, {"VLLM_MOONCAKE_BOOTSTRAP_PORT": port}:
            return part._replace(bootstrap_port=_port(port))
    return part


def _port(value: object) -> int | None:
    return value if type(value) is int and 0 < value < 2**16 else None
