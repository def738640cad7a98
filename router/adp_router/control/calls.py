"""One call of a broadcast: to an engine, or to a sidecar that makes it to each of its own."""

import asyncio
from contextlib import suppress
from typing import Any, Self

import msgspec
import orjson
from pydantic import Field, model_validator

from adp_policies.settings import Settings, invalid
from adp_router.config.values import Text, Timeout
from adp_router.engines.client import CallError, Client
from adp_router.engines.operations import BODIES, PATHS, Action, action_of
from adp_router.fleet.ranks import Endpoint

RELAY_ROUTE = "/v1/broadcast/relay"

_SHOWN_BYTES = 64 * 1024
_RELAYED_BYTES = 16 * 2**20
_RELAY_GRACE_S = 15.0  # the sidecar's own answer says more than a timeout here


class Order(Settings):
    """The body of a broadcast."""

    pool: Text | None = None
    action: Action | None = None
    path: str | None = Field(None, pattern=r"^/[!\"$-~]*$", max_length=2048)
    body: Any = Field(None, repr=False)
    timeout: Timeout = 120.0

    @property
    def effect(self) -> Action | None:
        return self.action or action_of(self.path or "")

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        if (self.action is None) == (self.path is None):
            raise invalid((("path",), f"give either the engines' path, or an action: {', '.join(Action)}"))
        return self


class CallResult(msgspec.Struct, kw_only=True):
    endpoint: str
    via: str | None = None
    """The sidecar, if `endpoint` is its name for one of its engines."""
    ok: bool = False
    status: int | None = None
    body: Any = None
    error: str | None = None


class _Relayed(msgspec.Struct):
    results: list[CallResult]


async def call_engine(endpoint: Endpoint, client: Client, order: Order) -> CallResult:
    engine, path, body = endpoint.config.engine, order.path, order.body
    if order.action is not None:
        path = PATHS.get(engine, {}).get(order.action)
        body = BODIES.get((engine, order.action)) if body is None else body
    if path is None:  # the router holds its requests back, and that is all the pause there is
        if order.action in (Action.PAUSE, Action.RESUME):
            return CallResult(endpoint=endpoint.name, ok=True)
        return CallResult(endpoint=endpoint.name, error=f"the router knows no route of {engine} for this; give a path")
    try:
        status, reply = await client.attempt(path, await _encoded(body), order.timeout, _SHOWN_BYTES)
    except CallError as error:
        return CallResult(endpoint=endpoint.name, error=str(error))
    shown, problem = _shown(reply), None
    if not 200 <= status < 300:
        problem = f"it answered {status}"
        if status == 404 and engine == "vllm" and order.effect is not None and shown == {"detail": "Not Found"}:
            is_adapter = order.effect in (Action.LOAD_ADAPTER, Action.UNLOAD_ADAPTER)
            problem += f"; start it with VLLM_{'ALLOW_RUNTIME_LORA_UPDATING' if is_adapter else 'SERVER_DEV_MODE'}=1"
    elif isinstance(shown, dict) and shown.get("success") is False:
        problem = "it answered that it did not succeed"
    return CallResult(endpoint=endpoint.name, ok=problem is None, status=status, body=shown, error=problem)


async def call_sidecar(endpoint: Endpoint, client: Client, model: str | None, order: Order) -> list[CallResult]:
    """`client` is for its admin listener."""
    fields = {"action": order.action, "path": order.path, "body": order.body, "timeout": f"{order.timeout:f}s"}
    try:
        data = await _encoded(fields | {"pool": model})
        status, reply = await client.attempt(RELAY_ROUTE, data, order.timeout + _RELAY_GRACE_S, _RELAYED_BYTES)
    except CallError as error:
        return [CallResult(endpoint=endpoint.name, error=str(error))]
    with suppress(msgspec.DecodeError, ValueError, RecursionError):
        results = msgspec.json.decode(reply, type=_Relayed).results
        return [msgspec.structs.replace(result, via=endpoint.name) for result in results]
    match shown := _shown(reply[:_SHOWN_BYTES]):
        case {"error": {"code": "unknown_route"}}:
            problem = "this sidecar is too old to pass a call on; upgrade it"
        case {"error": {"message": str(message)}}:
            problem = f"the sidecar refused: {message}"
        case _:
            problem = f"the sidecar answered {status}"
    return [CallResult(endpoint=endpoint.name, status=status, body=shown, error=problem)]


async def _encoded(body: object) -> bytes | None:
    return None if body is None else await asyncio.to_thread(orjson.dumps, body)


def _shown(reply: bytes) -> Any:
    try:
        orjson.dumps({"results": [{"body": (value := orjson.loads(reply))}]})  # it reads deeper nesting than it writes
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        return reply.decode(errors="replace") or None
    return value
