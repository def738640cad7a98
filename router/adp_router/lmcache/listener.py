"""The listener that LMCache's servers take for their coordinator. Their clients send no token, so it checks none."""

import asyncio
import re
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import msgspec
from aiohttp import web

from adp_router.lmcache.bodies import ChunkSize, Registration, decode_small
from adp_router.lmcache.fingerprints import Fingerprints
from adp_router.lmcache.placements import MAX_INSTANCES, Placements
from adp_router.messages.errors import RefusedError
from adp_router.proxy.http import read_body
from adp_router.proxy.replies import json_reply
from adp_router.request.buffers import BodyReservation, Buffers
from adp_router.reuse.bodies import MalformedError, decode
from adp_router.reuse.chunks import ChunkDirectory

MAX_BODY_BYTES = 16 * 2**20
INSTANCE_TIMEOUT_S = 30.0
_BODY_TIMEOUT_S = 10.0
_SWEEP_INTERVAL_S = 1.0
_MAX_REQUESTS = 256
_MAX_HELD_BYTES = 8 * MAX_BODY_BYTES
_INSTANCE_PATH = re.compile(r"/instances/(?P<id>[^/]+)(?P<rest>/heartbeat)?")

_Call = Callable[[bytes], Awaitable[dict[str, object]]]


@dataclass(slots=True)
class _Instance:
    registration: Registration
    registered_unix_s: float
    heard_s: float


class LmcacheListener:
    """`ranks_of` gives the ids of the ranks that can load from an instance: none, one, or all those of its node."""

    def __init__(
        self,
        directory: ChunkDirectory,
        ranks_of: Callable[[str], Sequence[str]],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._directory = directory
        self._clock = clock
        self._placements = Placements(directory, ranks_of)
        self._instances: dict[str, _Instance] = {}
        self._in_order = asyncio.Lock()
        self._requests = 0
        self._buffers = Buffers(_MAX_HELD_BYTES)
        fingerprints = Fingerprints(directory)
        self._routes: dict[str, dict[str, _Call]] = {
            "/healthz": {"GET": self._healthz},
            "/instances": {"GET": self._list, "POST": self._register},
            "/config/chunk-size": {"PUT": self._bind_chunk_size},
            "/blend/fingerprints": {"POST": fingerprints.publish, "DELETE": fingerprints.withdraw},
            "/blend/match": {"POST": fingerprints.match},
            "/events": {"POST": self._events},
            "/directory/blend-lookup": {"POST": self._placements.lookup},
        }

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        """Errors have the shape that LMCache's coordinator gives them."""
        self._requests += 1
        reservation = BodyReservation(self._buffers)
        try:
            if self._requests > _MAX_REQUESTS:
                raise RefusedError(503, "overloaded", "Too many requests are under way.")
            return await self._answer(request, reservation)
        except MalformedError as error:
            return json_reply({"detail": [{"type": "value_error", "loc": ["body"], "msg": str(error)}]}, 422)
        except RefusedError as error:
            reply = json_reply({"detail": str(error)}, error.status)
            if error.status in (408, 413, 503):
                reply.force_close()
            return reply
        finally:
            self._requests -= 1
            reservation.release()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_INTERVAL_S)
            await self.sweep()

    async def sweep(self) -> None:
        """Drop the instances whose heartbeats have stopped, and clear away the directory's tombstones."""
        deadline_s = self._clock() - INSTANCE_TIMEOUT_S
        for name in [name for name, instance in self._instances.items() if instance.heard_s < deadline_s]:
            await self._deregister(name)
        while self._directory.compact():  # noqa: ASYNC110 - each call does a part of the work
            await asyncio.sleep(0)

    async def _answer(self, request: web.BaseRequest, reservation: BodyReservation) -> web.StreamResponse:
        if calls := self._routes.get(request.path):
            _check_method(request, list(calls))
            body = await read_body(request, MAX_BODY_BYTES, _BODY_TIMEOUT_S, reservation)
            return json_reply(await calls[request.method](body))
        path = _INSTANCE_PATH.fullmatch(request.path)
        if path is None:
            raise RefusedError(404, "unknown_route", "The LMCache listener does not serve this route.")
        _check_method(request, ["PUT" if path["rest"] else "DELETE"])
        if path["rest"]:
            return self._heartbeat(path["id"])
        await self._deregister(path["id"])
        return web.Response(status=204)

    async def _healthz(self, body: bytes) -> dict[str, object]:
        return {"status": "healthy"}

    async def _events(self, body: bytes) -> dict[str, object]:
        async with self._in_order:
            return await self._placements.apply(body)

    async def _bind_chunk_size(self, body: bytes) -> dict[str, object]:
        self._check_chunk_size(decode(body, ChunkSize).chunk_size)
        return {"chunk_size": self._directory.chunk_tokens}

    def _check_chunk_size(self, tokens: int | None) -> None:
        if tokens not in (None, self._directory.chunk_tokens):
            message = f"The router is configured for chunks of {self._directory.chunk_tokens} tokens, not {tokens}."
            raise RefusedError(409, "chunk_size_conflict", message)

    async def _register(self, body: bytes) -> dict[str, object]:
        registration = decode_small(body, Registration)
        self._check_chunk_size(registration.chunk_size)
        name = registration.instance_id = registration.instance_id or f"mp-{uuid.uuid4().hex}"
        is_known = name in self._instances
        if not is_known and len(self._instances) == MAX_INSTANCES:
            raise RefusedError(503, "too_many_instances", f"{MAX_INSTANCES} instances are registered already.")
        self._instances[name] = _Instance(registration, time.time(), self._clock())
        self._placements.join(name)
        return {"instance_id": name, "re_registered": is_known}

    def _heartbeat(self, name: str) -> web.Response:
        if name not in self._instances:
            return json_reply({"error": "This instance is not registered."}, 404)
        self._instances[name].heard_s = self._clock()
        self._placements.assign(name)
        return json_reply({"instance_id": name})

    async def _deregister(self, name: str) -> None:
        async with self._in_order:
            self._instances.pop(name, None)
            self._placements.leave(name)

    async def _list(self, body: bytes) -> dict[str, object]:
        described = [
            msgspec.structs.asdict(instance.registration) | {"registration_time": instance.registered_unix_s}
            for instance in self._instances.values()
        ]
        return {"instances": described}


def _check_method(request: web.BaseRequest, methods: list[str]) -> None:
    if request.method not in methods:
        raise RefusedError(405, "method_not_allowed", f"This route takes {' or '.join(methods)}.")
