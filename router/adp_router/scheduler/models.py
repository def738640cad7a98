"""`GET /v1/models`: what the endpoints list, merged, and narrowed to what the router would route."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from adp_router.engines.client import CallError, as_peer
from adp_router.health.monitor import Monitor
from adp_router.messages.catalog import Model
from adp_router.messages.errors import RefusedError
from adp_router.scheduler.pool import Pool

_WAIT_S = 2.0


async def list_models(
    pools: Sequence[Pool], resolve: Callable[[str], Model | None], authorization: str | None
) -> list[dict[str, Any]]:
    """The client's key goes to the endpoints, so that they decide who may see their list."""
    headers = {"authorization": authorization} if authorization and authorization.isascii() else {}
    asked = [(pool, monitor) for pool in pools for monitor in pool.answering]
    listings = await asyncio.gather(*(_list(monitor, headers) for _, monitor in asked))
    if listings and all(listing is None for listing in listings):
        raise RefusedError(401, "invalid_api_key", "The engines do not accept the request's key.")
    models: dict[str, dict[str, Any]] = {}
    for (pool, monitor), listing in zip(asked, listings, strict=True):
        entries = {entry["id"]: entry for entry in listing or ()}
        parents = {name: entry.get("parent") for name, entry in entries.items()}
        adapters = {name: base for name, base in parents.items() if isinstance(base, str) and base not in ("", name)}
        pool.fleet.add_adapters(monitor.endpoint, adapters)
        for name, entry in entries.items():
            if (model := resolve(name)) is not None and model.pool == pool.fleet.name and not model.real_name:
                models.setdefault(name, entry)
    for pool in pools:
        config = pool.fleet.config
        for name in filter(None, (config.model, *config.adapters)):
            parent = None if name == config.model else config.model
            models.setdefault(
                name, {"id": name, "object": "model", "created": 0, "owned_by": "adp-router", "parent": parent}
            )
        for alias in config.aliases:
            models[alias] = models[config.name] | {"id": alias, "parent": None}  # with a parent it would be an adapter
    return list(models.values())


async def _list(monitor: Monitor, headers: dict[str, str]) -> list[dict[str, Any]] | None:
    """None if the key is refused."""
    headers = headers | as_peer(monitor.endpoint.peer_token)
    try:
        async with asyncio.timeout(_WAIT_S):
            reply = await monitor.engine.client.get_json("/v1/models", headers)
    except (CallError, TimeoutError) as error:
        return None if isinstance(error, CallError) and error.status in (401, 403) else []
    entries = reply.get("data") if isinstance(reply, dict) else None
    if not isinstance(entries, list):
        return []
    return [entry for entry in entries if isinstance(entry, dict) and isinstance(entry.get("id"), str)]
