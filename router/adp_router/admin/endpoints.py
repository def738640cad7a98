"""The routes that list, add, replace, remove and drain endpoints."""

import asyncio
import logging
from collections import Counter
from contextlib import suppress
from typing import Any

import orjson
from aiohttp import web

from adp_policies.settings import suggest
from adp_router.admin.bodies import bad_body, changing, checked, pool_for, read_object
from adp_router.admin.status import describe_rank
from adp_router.config.arms import CONTROL
from adp_router.config.schema import EndpointConfig, PoolConfig
from adp_router.config.tls import files_of
from adp_router.control.keeper import Keeper
from adp_router.fleet.arms import owner_of
from adp_router.fleet.health import State
from adp_router.fleet.ranks import Endpoint
from adp_router.messages.errors import RefusedError
from adp_router.proxy.replies import json_reply
from adp_router.scheduler.pool import Pool
from adp_router.scheduler.scheduler import Scheduler

_log = logging.getLogger(__name__)

_MAX_BODY_BYTES = 64 * 1024
_FIRST_CHECK_S = 3.0

_Requests = Counter[tuple[str, str]]


class EndpointRoutes:
    def __init__(self, scheduler: Scheduler, keeper: Keeper) -> None:
        self._scheduler = scheduler
        self._keeper = keeper

    async def list_all(self, request: web.BaseRequest) -> web.StreamResponse:
        counted = [(pool, _requests_of(pool)) for pool in self._scheduler.pools]
        described = [self._describe(pool, one, requests) for pool, requests in counted for one in pool.fleet.endpoints]
        return json_reply({"endpoints": described})

    async def show(self, request: web.BaseRequest) -> web.StreamResponse:
        return json_reply(self._describe(*self._find(request, _name(request))))

    async def put(self, request: web.BaseRequest) -> web.StreamResponse:
        """The answer waits a little for the endpoint's first check, so that it tells whether the engine is there."""
        name = _name(request)
        keys = await read_object(request, _MAX_BODY_BYTES, self._scheduler.config.timeouts.client)
        pool = pool_for(self._scheduler, keys.pop("pool", request.query.get("pool")))
        arm = _checked_arm(pool.fleet.config, keys.pop("arm", None))
        _check_keys(name, keys)
        if any(one.name == name and self._origin(pool, one) == "discovery" for one in pool.fleet.endpoints):
            raise _discovered()
        with changing():
            await self._keeper.put(pool.fleet.name, name, keys, arm)
        _log.info("The admin API has set endpoint %s of pool %s.", name, pool.fleet.name)
        for monitor in pool.monitors:
            if monitor.endpoint.name == name:
                with suppress(TimeoutError):
                    await asyncio.wait_for(monitor.has_checked.wait(), _FIRST_CHECK_S)
                return json_reply(self._describe(pool, monitor.endpoint))
        raise _unknown_endpoint()

    async def remove(self, request: web.BaseRequest) -> web.StreamResponse:
        pool, endpoint = self._find(request, _name(request))
        described = self._describe(pool, endpoint)
        if described["origin"] == "discovery":
            raise _discovered()
        with changing():
            await self._keeper.put(pool.fleet.name, endpoint.name, None)
        return json_reply(described | {"state": "removed"})

    async def drain(self, request: web.BaseRequest) -> web.StreamResponse:
        name, is_drained = _drain_of(request, "/v1/endpoints/")
        pool, endpoint = self._find(request, name)
        with changing():
            await self._keeper.drain(pool, endpoint, None, is_drained=is_drained)
        _log.info("Endpoint %s is %s.", name, "drained" if is_drained else "resumed")
        return json_reply(self._describe(pool, endpoint))

    async def drain_rank(self, request: web.BaseRequest) -> web.StreamResponse:
        rank_id, is_drained = _drain_of(request, "/v1/ranks/")
        found = [(pool, rank) for pool in self._pools(request) for rank in pool.fleet.ranks if rank.id == rank_id]
        if not found:
            raise RefusedError(404, "unknown_rank", "There is no such rank. /v1/ranks lists them.")
        if len(found) > 1:
            raise RefusedError(409, "ambiguous_rank", "Several pools have such a rank. Add ?pool=MODEL.")
        ((pool, rank),) = found
        with changing():
            await self._keeper.drain(pool, rank.endpoint, rank.number, is_drained=is_drained)
        _log.info("Rank %s is %s.", rank_id, "drained" if is_drained else "resumed")
        return json_reply(describe_rank(pool, rank, self._scheduler.telemetry.history.first_tokens))

    def _pools(self, request: web.BaseRequest) -> list[Pool]:
        model = request.query.get("pool")
        return self._scheduler.pools if model is None else [pool_for(self._scheduler, model)]

    def _find(self, request: web.BaseRequest, name: str) -> tuple[Pool, Endpoint]:
        found = [(pool, one) for pool in self._pools(request) for one in pool.fleet.endpoints if one.name == name]
        if not found:
            raise _unknown_endpoint()
        if len(found) > 1:
            raise RefusedError(409, "ambiguous_endpoint", "Several pools have such an endpoint. Add ?pool=MODEL.")
        return found[0]

    def _origin(self, pool: Pool, endpoint: Endpoint) -> str:
        if endpoint.name in self._keeper.roster.of(pool.fleet.name).changes:
            return "api"
        return "file" if any(entry is endpoint.config for entry in pool.fleet.config.endpoints) else "discovery"

    def _describe(self, pool: Pool, endpoint: Endpoint, requests: _Requests | None = None) -> dict[str, Any]:
        fleet, ranks = pool.fleet, endpoint.ranks
        requests = _requests_of(pool) if requests is None else requests
        in_service = [rank.health for rank in ranks if rank.health.state is not State.DRAINED]
        health = next(iter(in_service or [rank.health for rank in ranks]), None)
        is_up = any(fleet.available[rank.index] for rank in ranks)
        return {
            "name": endpoint.name,
            "pool": fleet.name,
            "url": endpoint.config.url,
            "engine": endpoint.config.engine,
            "version": next((rank.server.version for rank in ranks), None),
            "origin": self._origin(pool, endpoint),
            "arm": next((owner_of(fleet.arms, rank) for rank in ranks), None),
            "ranks": len(ranks),
            "state": "up" if is_up else "removed" if health is None else health.state,
            "passes_checks": endpoint.healthy,
            "reason": None if is_up or health is None else health.reason,
            "active_requests": requests[endpoint.name, endpoint.config.url],
        }


def _requests_of(pool: Pool) -> _Requests:
    """Also those that an engine has from before its endpoint's keys were replaced."""
    endpoints = Counter(job.lease.rank.endpoint for job in pool.dispatcher.leased if job.lease is not None)
    requests: _Requests = Counter()
    for endpoint, count in endpoints.items():
        requests[endpoint.name, endpoint.config.url] += count
    return requests


def _name(request: web.BaseRequest) -> str:
    return request.path.removeprefix("/v1/endpoints/")


def _drain_of(request: web.BaseRequest, prefix: str) -> tuple[str, bool]:
    name, _, action = request.path.removeprefix(prefix).rpartition("/")
    if action not in ("drain", "resume"):
        raise RefusedError(404, "unknown_route", "A POST to this route ends in /drain or /resume.")
    return name, action == "drain"


def _check_keys(name: str, keys: dict[str, Any]) -> None:
    """A token must not be a way to read the router's files or its environment."""
    if keys.pop("name", name) != name:
        raise bad_body("name: the path gives the name; remove this key")
    if b"${" in orjson.dumps(keys):
        raise bad_body("It may name no variable such as ${NAME}; send the value itself")
    if "discover" in keys:
        raise bad_body("discover: only the configuration file can hold a search")
    tls = checked(EndpointConfig, keys | {"name": name}).tls
    if tls is not None and files_of(tls):
        raise bad_body("tls: it may name no file; put an endpoint that needs one in the configuration file")


def _checked_arm(pool: PoolConfig, arm: object) -> str | None:
    names = [CONTROL, *(one.name for one in pool.arms if pool.time_slices is None)]
    if arm is not None and arm not in names:
        raise bad_body(f"arm: the pool has no such arm with a share; {suggest(arm, names)}")
    return None if arm is None else str(arm)


def _unknown_endpoint() -> RefusedError:
    return RefusedError(404, "unknown_endpoint", "There is no such endpoint. /v1/endpoints lists them.")


def _discovered() -> RefusedError:
    return RefusedError(409, "discovered", "Discovery has found this endpoint, and would find it again. Drain it.")
