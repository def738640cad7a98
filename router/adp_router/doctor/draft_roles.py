"""The lines of a first configuration that split a pool into prefill and decode."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from adp_router.config.schema import EndpointConfig
from adp_router.config.transfer import BOOTSTRAP_PORT, PROTOCOLS, ProtocolName, Role, usual_protocol
from adp_router.engines.parts import Part, contradiction

_NAMES: dict[str | None, ProtocolName] = {name: name for name in PROTOCOLS}
_UNSAID = "give init --prefill URL and --decode URL"


class MismatchError(Exception):
    """The flags and the engines make no pool that could work. The text reads "what is wrong; how to fix it"."""


class Plan(NamedTuple):
    of_pool: list[str]
    of_endpoints: list[list[str]]
    is_split: bool = False


def plan(members: Sequence[tuple[EndpointConfig, str, Part]], given: str | None) -> Plan:
    """Each member is an endpoint as it was given, with the engine behind it and its part. Raises `MismatchError`."""
    roles = [config.role or part.role for config, _, part in members]
    sided = [member for member, role in zip(members, roles, strict=True) if role in ("prefill", "decode")]
    if not sided:
        if given is not None:
            raise MismatchError(f"No engine of {members[0][0].url}'s model tells a role for --protocol; {_UNSAID}")
        can_split = any(part.protocol for _, _, part in members)
        hint = f"# The engines can transfer their caches, but tell no roles. To split them, {_UNSAID}."
        return Plan([hint] * can_split, [[] for _ in members])
    known = _NAMES.get(given) or next((part.protocol for _, _, part in sided if part.protocol), None)
    name = known or usual_protocol(sided[0][1])
    for config, engine, part in sided:
        _check(config, engine, part, name)
    lines = [f"transfer: {{protocol: {name}}}  # how a prefill rank hands over to a decode rank"]
    if known is None and name == "nixl":
        lines.insert(0, "# The engines do not tell their connector. With MooncakeConnector, write mooncake.")
    for role in {"prefill", "decode"}.difference(roles):
        lines.append(f"# No endpoint has the role {role}. Add one, unless this is a sidecar's file.")
    of_endpoints = [list(_keys(role, part, name)) for role, (_, _, part) in zip(roles, members, strict=True)]
    return Plan(lines, of_endpoints, is_split=True)


def _check(config: EndpointConfig, engine: str, part: Part, name: ProtocolName) -> None:
    if not PROTOCOLS[name].suits(engine):
        raise MismatchError(f"{config.url} is {engine}, which cannot hand over by {name}; correct the flags")
    if (found := contradiction(part, config.role, name)) and found.is_fatal:
        raise MismatchError(f"{config.url}: {found.problem}; correct the flags, or the engine's")


def _keys(role: Role | None, part: Part, name: ProtocolName) -> Iterator[str]:
    if role is None:
        yield "# role: prefill  # or decode; it does not tell, and so counts as both"
        return
    yield f"role: {role}"
    if role != "prefill" or not PROTOCOLS[name].names_rank:
        return
    if part.bootstrap_host is not None:
        yield f"bootstrap_host: {json.dumps(part.bootstrap_host)}"
    if part.bootstrap_port is not None:
        yield f"bootstrap_port: {part.bootstrap_port}  # decode servers must reach it"
    else:
        yield f"# bootstrap_port: {BOOTSTRAP_PORT}  # if the engine was started with another"
