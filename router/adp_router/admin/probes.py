"""The probe routes, which make this router the sidecar of its ranks."""

import asyncio

from aiohttp import web

from adp_router.admin import probe_answers
from adp_router.cache.keys import Prompt
from adp_router.fleet.matching import match
from adp_router.messages.errors import RefusedError
from adp_router.probe import frames, json_form
from adp_router.probe.stream_server import ServedStream
from adp_router.proxy.http import read_body
from adp_router.proxy.replies import Relayed, json_reply
from adp_router.request.headers import bearer_token, is_among
from adp_router.scheduler.pool import Pool
from adp_router.scheduler.scheduler import Scheduler

_MAX_STREAMS = 1024


class ProbeRoutes:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._own_peer_token: str | None = None
        self._streams: dict[ServedStream, tuple[Pool, bytes]] = {}
        """Each with its pool, and the token that opened it."""
        scheduler.watchers.append(self._greet)

    def configure(self, own_peer_token: str | None) -> None:
        """`own_peer_token` is told to every router that probes, where the configuration names no tokens."""
        self._own_peer_token = own_peer_token
        tokens = self._scheduler.config.admin.tokens
        for stream, (pool, token) in list(self._streams.items()):
            is_revoked = tokens.are_set and not is_among(token, tokens.of_peers)
            if is_revoked or pool not in self._scheduler.pools or pool.prober.targets:
                stream.close()
        self._greet()

    async def answer(self, request: web.BaseRequest) -> web.StreamResponse:
        config = self._scheduler.config
        body = await read_body(request, config.limits.body, config.timeouts.client)
        try:
            prompt = json_form.read_query(body)
        except json_form.MalformedError as error:
            raise RefusedError(422, "invalid_probe", f"The probe is malformed: {error}.") from None
        model = self._scheduler.catalog.resolve(prompt.scope.model or None)
        is_router = frames.ROUTER_HEADER in request.headers and "origin" not in request.headers  # a web page is none
        token = self._own_peer_token if is_router else None
        if model is None and len(self._scheduler.pools) > 1:
            if token is not None and not (prompt.scope.model or prompt.known):  # it asks for the token alone
                return json_reply({"ranks": [], "peer_token": token})
            raise RefusedError(404, "model_not_found", "No pool serves the probe's model.")
        pool = self._scheduler.pools[0] if model is None else self._scheduler.pool_named[model.pool]
        if model is None:
            prompt = Prompt.unread(prompt.scope, 0)
        elif model.adapter is not None and prompt.scope.adapter is None:  # the asker took an adapter for a model
            prompt.scope = prompt.scope._replace(model=model.base, adapter=model.adapter)
        report = (await pool.prober.probe(prompt))[1] if pool.prober.targets else None
        found = match(pool.fleet, prompt, report)
        answer = json_form.write_answer(probe_answers.rows(pool.dispatcher, found, None), found.reuse, token)
        return web.Response(body=answer, content_type="application/json")

    async def stream(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.headers.get("upgrade") != frames.PROTOCOL or request.transport is None:
            raise RefusedError(426, "upgrade_required", f"This route needs an upgrade to {frames.PROTOCOL}.")
        name = request.query.get("model")
        model = self._scheduler.catalog.resolve(name)
        pool = None if model is None else self._scheduler.pool_named[model.pool]
        if pool is None or pool.prober.targets or (name is None and len(self._scheduler.pools) > 1):
            raise RefusedError(404, "no_stream", "No stream is offered for that model. Use the JSON probe.")
        if len(self._streams) >= _MAX_STREAMS:
            raise RefusedError(503, "too_many_streams", "Too many routers have a stream open.")
        router = request.headers.get(frames.ROUTER_HEADER, "")[:64]

        def answer(ticket: int, prompt: Prompt) -> bytes:
            self._scheduler.probed_prompts.keep(router, ticket, prompt)
            found = match(pool.fleet, prompt, None)
            if found.reuse is not None and found.reuse.any():
                stream.report_reuse(ticket, found.reuse)
            return probe_answers.rows(pool.dispatcher, found, router).tobytes()

        stream = ServedStream(request.transport, answer)
        self._streams[stream] = pool, bearer_token(request.raw_headers)
        try:
            self._greet()
            await asyncio.Event().wait()  # the server cancels this when the connection ends
        finally:
            del self._streams[stream]
            stream.close()
        return Relayed(keep_alive=False)

    def _greet(self) -> None:
        hellos: dict[Pool, frames.Hello] = {}
        for stream, (pool, _) in self._streams.items():
            if pool.fleet.ranks:
                if pool not in hellos:
                    table = pool.listing().table
                    hellos[pool] = probe_answers.hello(pool.fleet, table, self._own_peer_token)
                stream.greet(hellos[pool])
            else:
                stream.close()
