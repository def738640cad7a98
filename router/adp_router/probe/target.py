"""One probe endpoint as the router sees it: asked over its stream where it offers one, and else by JSON."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import orjson

from adp_policies import IntArray
from adp_router.engines.client import CallError, Client
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.lockstep import Basis
from adp_router.fleet.ranks import Endpoint
from adp_router.peer import legacy, table
from adp_router.probe import frames, json_form
from adp_router.probe.misses import Misses
from adp_router.probe.rounds import Round
from adp_router.probe.stream_client import Stream
from adp_router.telemetry.tasks import Tasks

_log = logging.getLogger(__name__)

_CONNECT_TIMEOUT_S = 2.0
_RECONNECT_S = 0.5
_ASK_AGAIN_S = 30.0
_MAX_CALLS = 512
_MAX_CALLS_WHILE_SILENT = 8
_SILENT_AFTER_QUERIES = 8
_SILENT_AFTER_S = 1.0
_DEAD_AFTER_S = 10.0


class Target:
    """Answers for the ranks of `endpoints`, in that order."""

    def __init__(
        self,
        fleet: Fleet,
        endpoints: list[Endpoint],
        client: Client,
        router_id: str,
        deliver: Callable[["Target", int, int, bytes | str], None],
        deliver_reuse: Callable[["Target", int, IntArray], None],
    ) -> None:
        self.endpoints = endpoints
        self.name = endpoints[0].name
        self.stream: Stream | None = None
        self.problem: str | None = None
        """Why its last call failed, until one succeeds."""
        self.misses = Misses()
        self._fleet = fleet
        self._client = client
        self._router_id = router_id
        self._deliver = deliver
        """Takes a first ticket and a number of queries, with their rows, or with the reason why there are none."""
        self._take_reuse = partial(deliver_reuse, self)
        self._calls = Tasks()
        self._connecting = asyncio.Lock()
        self._retry_s = _RECONNECT_S
        self._is_closed = False
        self._unanswered = 0
        self._silent_since_s = 0.0
        self._has_answered = False
        self._count = legacy.RankCount()

    @property
    def hello(self) -> frames.Hello | None:
        return None if self.stream is None else self.stream.hello

    def ask(self, round_: Round, now_s: float) -> str | None:
        """Send the round's queries. Gives the reason if no answer should be waited for."""
        stream, silent_s, is_silent = self.stream, 0.0, False
        if not self._unanswered:
            self._silent_since_s = now_s
        elif self._unanswered + round_.queries > _SILENT_AFTER_QUERIES:
            silent_s = now_s - self._silent_since_s
            is_silent = silent_s > _SILENT_AFTER_S and silent_s > self._fleet.config.probe_timeout
        self._unanswered += round_.queries
        if stream is not None and stream.hello is not None:
            if is_silent and silent_s > _DEAD_AFTER_S:
                stream.close()
            elif stream.is_backed_up:
                return "backed_up"
            else:
                stream.send(round_.as_frames(stream.hello))
        elif len(self._calls) + round_.queries <= (_MAX_CALLS_WHILE_SILENT if is_silent else _MAX_CALLS):
            for at in range(round_.queries):
                self._calls.start(self._call(round_.first_ticket + at, round_.as_json(at)))
        else:
            return "backed_up"
        return "silent" if is_silent else None

    async def keep_stream(self) -> None:
        while True:
            if self.stream is not None:
                await self.stream.closed.wait()
                self.stream = None
            await asyncio.sleep(self._retry_s)
            if any(endpoint.healthy for endpoint in self.endpoints):
                await self.connect()

    async def prepare(self, endpoint: Endpoint) -> None:
        await self.connect()
        if self._offers_token_by_json(endpoint):
            model = self._fleet.config.model
            endpoint.offered_token = await json_form.ask_for_peer_token(self._client, self._router_id, model)

    async def connect(self) -> None:
        async with self._connecting:
            if self.hello is not None:
                return
            stream = Stream(self._greet, self._take_rows, self._take_reuse)
            client, token = self._client, self.endpoints[0].config.probe_token
            self._retry_s = _RECONNECT_S
            try:
                async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                    await stream.open(client.url, self._fleet.config.model, self._router_id, token, client.ssl)
                self.stream = None if self._is_closed else stream
            except (CallError, TimeoutError) as error:
                status = error.status if isinstance(error, CallError) else None
                if status is not None and status < 500:
                    self._retry_s = _ASK_AGAIN_S
                # One that answers by JSON may well hang up on a request for the stream.
                if status in (401, 403) or (status is None and not self._has_answered):
                    self._fail(status, str(error) or "no answer")
                elif status is not None and self.problem == "unreachable":
                    self.problem = None
            finally:
                if self.stream is not stream:
                    stream.close()

    async def close(self) -> None:
        self._is_closed = True
        await self._calls.close()
        if self.stream is not None:
            self.stream.close()
            with suppress(TimeoutError):
                await asyncio.wait_for(self.stream.closed.wait(), _CONNECT_TIMEOUT_S)

    def _offers_token_by_json(self, endpoint: Endpoint) -> bool:
        return endpoint.is_sidecar and self.hello is None

    def _greet(self, hello: frames.Hello) -> None:
        if self._is_closed:
            return
        self._unanswered, self.problem = 0, None
        first = self.endpoints[0]
        if first.is_sidecar and len(self.endpoints) == 1:
            table.follow(self._fleet, first, hello.table)
        self._follow_count(hello.ranks)
        for endpoint in self.endpoints:
            endpoint.block_size = hello.block_size or endpoint.block_size
            endpoint.offered_token = hello.peer_token
            endpoint.lockstep_signs.pop(Basis.SIDECAR, None)
            if hello.lockstep or hello.is_independent:
                endpoint.lockstep_signs[Basis.SIDECAR] = hello.lockstep
            endpoint.probe_reports_load = True
            self._fleet.add_adapters(endpoint, hello.adapters)
        self._fleet.refresh()

    def _take_rows(self, ticket: int, queries: int, rows: bytes) -> None:
        self._unanswered = 0
        self.problem = None
        self._deliver(self, ticket, queries, rows)

    async def _call(self, ticket: int, query: orjson.Fragment) -> None:
        try:
            answer = await self._client.post_json(json_form.ROUTE, query, {frames.ROUTER_HEADER: self._router_id})
            rows = json_form.read_answer(answer, partial(self._take_reuse, ticket))
        except (CallError, json_form.MalformedError) as error:
            status = error.status if isinstance(error, CallError) else 200
            if status is not None:
                self._unanswered = 0
            self._deliver(self, ticket, 1, self._fail(status, str(error)))
        else:
            self._has_answered = True
            for endpoint in self.endpoints:
                if self._offers_token_by_json(endpoint):
                    endpoint.offered_token = json_form.read_peer_token(answer)
            first, answered = self.endpoints[0], len(rows) // frames.ROW_BYTES
            known = len(first.ranks)  # any other probe may leave out ranks that are there
            self._follow_count(self._count.follow(known, answered) if first.is_sidecar else max(known, answered))
            self._take_rows(ticket, 1, rows)

    def _follow_count(self, count: int) -> None:
        endpoint = self.endpoints[0]
        if not endpoint.ranks or endpoint.has_table:
            return
        if len(self.endpoints) == 1 and endpoint.config.ranks is None and endpoint.config.can_be_pinned:
            self._fleet.resize(endpoint, count)

    def _fail(self, status: int | None, detail: str) -> str:
        """Name the failure, and log it unless it is the one that was logged last."""
        reason = "unreachable" if status is None else "refused" if status in (401, 403) else "bad_reply"
        if reason != self.problem:
            self.problem = reason
            if reason == "refused":
                _log.error("The probe of %s is refused (%s); set cache.token to a peer token.", self.name, detail)
            else:
                _log.warning("The probe of %s fails: %s.", self.name, detail)
        return reason
