"""One engine in four fails with a green health check, and then heals. Each way of failing has a router of its own.

Four stub engines of two ranks take 1.5 s for a reply, and get about 20 requests a second, half of them streamed. The
engine's share is back when each of its ranks has had 10% of the requests of the last 10 s.
"""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from random import Random
from typing import Any

import aiohttp
from aiohttp import web

from ..ports import HOST, free_ports
from .stage import Findings, Router, Stage

_REQUESTS_PER_S = 20
_WELL_S, _FAILING_S, _HEALING_S = 5, 90, 60
_FIRST_TOKEN_S, _REPLY_S = 0.2, 1.5
_PATIENCE_S, _IMPATIENCE_S, _TRIES_WHEN_IMPATIENT = 30, 2, 3
_WINDOW_S, _FULL_SHARE = 10, 0.2
_MOST_FAILED = 0.01
_IMPATIENT = "silent, to clients that try again after 2 s"
_STATUSES = {"400": 400, "401": 401, "429": 429, "500": 500, "503": 503, "503 on one rank": 503, "lost adapter": 404}
_WAYS = ("error event", *_STATUSES, "silent", _IMPATIENT, "asleep")


class _Engine:
    def __init__(self) -> None:
        self.way: str | None = None
        self.failed = 0

    async def start(self, stage: Stage) -> str:
        runner = web.ServerRunner(web.Server(self._answer, handler_cancellation=True), shutdown_timeout=0.1)
        await runner.setup()
        stage.stack.push_async_callback(runner.cleanup)
        (port,) = free_ports(1)
        await web.TCPSite(runner, HOST, port).start()
        return f"http://{HOST}:{port}"

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        with suppress(ConnectionError):  # the router has taken the request back
            return await self._handle(request)
        return web.Response()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        way = self.way
        if request.method == "GET":
            adapters = [] if way == "lost adapter" else [{"id": "tuned", "parent": "m"}]
            pages = {"/health": {}, "/is_sleeping": {"is_sleeping": way == "asleep"}, "/v1/models": {"data": adapters}}
            return web.json_response(pages.get(request.path), status=200 if request.path in pages else 404)
        streams = (await request.json())["stream"]
        if way == "503 on one rank" and request.headers["x-data-parallel-rank"] != "0":
            way = None
        self.failed += way is not None
        if way in _STATUSES or (way == "error event" and not streams):
            return web.json_response({"error": {"message": way}}, status=_STATUSES.get(way, 500))
        reply = web.StreamResponse(headers={"content-type": "text/event-stream" if streams else "application/json"})
        if streams:
            await reply.prepare(request)
        if way == "error event":
            await reply.write(b'data: {"error": {"message": "dead", "code": 500}}\n\ndata: [DONE]\n\n')
            return reply
        await (asyncio.sleep(_FIRST_TOKEN_S) if way is None else asyncio.Event().wait())
        if streams:
            await reply.write(b'data: {"choices": [{"text": "a"}]}\n\n')
        await asyncio.sleep(_REPLY_S - _FIRST_TOKEN_S)
        await reply.prepare(request)
        await reply.write(
            b'data: {"choices": [{"text": "end"}]}\n\ndata: [DONE]\n\n' if streams else b'{"text": "end"}'
        )
        return reply


async def outliers(stage: Stage) -> Findings:
    return await _try_all(stage, behind_sidecar=False)


async def outliers_behind_sidecars(stage: Stage) -> Findings:
    return await _try_all(stage, behind_sidecar=True)


async def _try_all(stage: Stage, *, behind_sidecar: bool) -> Findings:
    pools = [await _start(stage, str(number), behind_sidecar=behind_sidecar) for number in range(len(_WAYS))]
    return list(await asyncio.gather(*(_try(stage, way, *pool) for way, pool in zip(_WAYS, pools, strict=True))))


async def _start(stage: Stage, name: str, *, behind_sidecar: bool) -> tuple[Router, _Engine]:
    engines = [_Engine() for _ in range(4)]
    endpoints: list[dict[str, Any]] = [
        {"name": letter, "url": await engine.start(stage), "ranks": 2}
        for letter, engine in zip("abcd", engines, strict=True)
    ]
    if behind_sidecar:
        sidecar = Router(stage, f"sidecar-{name}", {"pools": [{"model": "m", "endpoints": endpoints[:1]}]})
        await sidecar.start()
        endpoints[0] = {"name": "a", "url": sidecar.url, "engine": "adp-router", "cache": {"url": sidecar.admin_url}}
    front = Router(stage, f"front-{name}", {"pools": [{"model": "m", "endpoints": endpoints}]})
    await front.start()
    return front, engines[0]


async def _try(stage: Stage, way: str, front: Router, engine: _Engine) -> tuple[str, bool]:
    rng, failing_s = Random(f"{stage.seed} {way}"), _FAILING_S * stage.scale
    sent: list[tuple[float, asyncio.Task[str | None]]] = []
    start_s = time.monotonic() + _WELL_S
    while (at_s := time.monotonic() - start_s) < failing_s + _HEALING_S:
        engine.way = way if 0 <= at_s < failing_s else None
        prompt = [rng.randrange(1, 30_000) for _ in range(200)]
        body = {"model": "tuned", "prompt": prompt, "max_tokens": 64, "stream": rng.random() < 0.5}
        sent.append((at_s, asyncio.create_task(_send(stage.session, front.url, body, is_patient=way != _IMPATIENT))))
        await asyncio.sleep(rng.expovariate(_REQUESTS_PER_S))
    served = [(at_s, await rank) for at_s, rank in sent]
    during = Counter(rank is None for at_s, rank in served if 0 <= at_s < failing_s)
    failed = sum(rank is None for _, rank in served)
    back_s = next((s for s in range(_WINDOW_S, _HEALING_S + 1) if _has_its_share(served, failing_s + s)), None)
    line = f"{way}: {failed} of {during.total():,} requests failed, and {engine.failed} met the fault; "
    line += "its share did not come back" if back_s is None else f"its share was back {back_s} s after it healed"
    return line, failed < _MOST_FAILED * during.total() and back_s is not None


def _has_its_share(served: list[tuple[float, str | None]], until_s: float) -> bool:
    """Each of its ranks has, over the window that ends then."""
    ranks = Counter(rank for at_s, rank in served if until_s - _WINDOW_S <= at_s < until_s)
    return min(ranks["a/0"], ranks["a/1"]) >= _FULL_SHARE / 2 * ranks.total()


async def _send(session: aiohttp.ClientSession, url: str, body: dict[str, Any], *, is_patient: bool) -> str | None:
    """The rank that served it, or None if it failed."""
    for _ in range(1 if is_patient else _TRIES_WHEN_IMPATIENT):
        try:
            async with asyncio.timeout(_PATIENCE_S if is_patient else _IMPATIENCE_S):
                async with session.post(f"{url}/v1/completions", json=body) as reply:
                    return reply.headers["x-adp-rank"] if b'"end"' in await reply.read() else None
        except (TimeoutError, aiohttp.ClientError):
            continue
    return None
