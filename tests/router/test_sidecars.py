"""A front and its sidecars together behave as one router would."""

import asyncio
import json
import math

import pytest
from aiohttp import web

from adp_router.dispatch.forecast import Forecast
from adp_router.sim.emulator import Emulator
from tests.support.routers import configuration, ids, load, running, through
from tests.support.stubs import RawStub, Stub, never
from tests.support.topologies import await_states, states
from tests.support.waiting import Clock, until
from tests.support.wire import CHUNKED_HEAD, chunk, exchange, post_head

IN_TURN = {"policy": "round-robin"}
SOON_FROZEN = {"timeout": "300ms", "down_after": 1}
BASE = {"/v1/models": {"data": [{"id": "emulated"}]}}
TUNED = {"/v1/models": {"data": [{"id": "emulated"}, {"id": "tuned", "parent": "emulated"}]}}
TENANTS = {"secret": "a-long-secret", "keys": [{"name": "acme", "api_key": "acme-key", "adapters": ["tuned"]}]}
KEY = {"x-api-key": "acme-key"}


def pools(**engines):
    return [{"model": model, "endpoints": [{"name": "a", "url": engine.url}]} for model, engine in engines.items()]


class Probed(Stub):
    """Its probe says `healthy`, or fails while that is None."""

    def __init__(self, healthy=True, routes=None):
        super().__init__(routes={"/v1/probe": self._probe, **(routes or {})})
        self.healthy, self.probes = healthy, 0

    @property
    def endpoint(self):
        return {"url": self.url, "cache": {"source": "probe", "url": self.url}}

    async def is_probed_again(self):
        """Twice, so that the first answer has been taken in."""
        enough = self.probes + 2
        await until(lambda: self.probes >= enough)

    async def _probe(self, request):
        self.probes += 1
        if self.healthy is None:
            return web.Response(status=500)
        return web.json_response({"ranks": [{"rank": 0, "matched_tokens": 0, "healthy": self.healthy}]})


async def test_a_front_is_ready_again_when_its_sidecar_is_though_no_request_comes():
    async with Stub() as engine, running(engine.url) as sidecar:
        async with running(through(sidecar), health={"interval": "1h"}) as front:
            await sidecar.admin("/v1/ranks/a/0/drain", {})
            assert ((await front.complete("x")).status, (await front.admin("/readyz")).status) == (503, 503)
            await sidecar.admin("/v1/ranks/a/0/resume", {})
            await until(front.is_healthy)
            assert (await front.admin("/readyz")).status == 200


async def test_a_rank_stays_down_while_its_probe_fails_but_not_for_ever():
    clock = Clock()
    async with Probed(healthy=False) as engine, running(engine.endpoint, clock=clock) as front:
        assert (await front.complete("x")).status == 503
        engine.healthy = None
        await engine.is_probed_again()
        assert (await front.complete("x")).status == 503
        clock.now_s += 6
        await until(front.is_healthy)


async def test_only_an_endpoint_with_a_rank_down_is_probed_between_requests_and_no_failure_is_counted():
    async with Probed(healthy=False) as down, Probed() as up:
        async with running(down.endpoint, up.endpoint, clock=Clock()) as front:
            await front.complete("x")
            down.healthy = None
            await down.is_probed_again()
            assert (up.probes, await front.metric("adp_probe_failures_total")) == (1, 0)


async def test_a_request_leaves_the_queue_when_that_of_another_front_ends():
    async with Stub() as engine, running(engine.url) as sidecar:
        one_at_a_time = {"policy": {"max_active": 1}}
        async with running(through(sidecar)) as one, running(through(sidecar), pool=one_at_a_time) as other:
            engine.gate.clear()
            first = asyncio.create_task(one.complete("x"))
            await until(lambda: engine.active)
            second = asyncio.create_task(other.complete("y"))
            await until(lambda: other.metric("adp_waiting_requests"))
            engine.gate.set()
            assert [(await reply).status for reply in (first, second)] == [200, 200]


async def test_a_request_leaves_a_sidecars_frozen_engine_for_a_replica_that_came_up_later():
    async with Stub(never) as frozen, Stub() as good:
        async with running(frozen.url, health=SOON_FROZEN) as sidecar:
            async with running(through(sidecar), good.url, pool={"model": "emulated"}) as front:
                await front.admin("/v1/ranks/b/0/drain", {})
                request = asyncio.create_task(front.complete("x"))
                await until(lambda: frozen.active)
                await front.admin("/v1/ranks/b/0/resume", {})
                frozen.routes["/health"] = never
                reply = await request
    assert (reply.status, reply.rank) == (200, "b/0")


@pytest.mark.parametrize("other_is", ["in_another_pool", "drained"])
@pytest.mark.parametrize("model", ["emulated", None])
async def test_a_request_leaves_a_frozen_engine_though_its_sidecar_has_one_that_answers(other_is, model):
    async with Stub(never) as frozen, Stub() as other, Stub() as good:
        settings = {} if other_is == "drained" else {"pools": pools(emulated=frozen, other=other)}
        async with running(frozen.url, other.url, health=SOON_FROZEN, **settings) as sidecar:
            await sidecar.admin("/v1/ranks/b/0/drain", {})
            async with running(through(sidecar), good.url, pool={"model": model}, wait=False) as front:
                await front.admin("/v1/ranks/b/0/drain", {})
                await until(lambda: front.router.scheduler.catalog.is_ready)
                reply = asyncio.create_task(front.complete("x"))
                await until(lambda: frozen.active)
                await front.admin("/v1/ranks/b/0/resume", {})
                frozen.routes["/health"] = never
                assert ((await reply).status, (await reply).rank) == (200, "b/0")


@pytest.mark.parametrize("source", ["probe", "learned"])
@pytest.mark.parametrize("token", [None, "of-another-sidecar"])
async def test_a_sidecar_with_no_tokens_follows_the_fronts_choice(source, token):
    async with Emulator(ranks=2, speed=math.inf) as engine:
        async with running({"url": engine.url, "cache": {"source": source}}) as sidecar:
            async with running(through(sidecar, token=token) | {"ranks": 2}, pool=IN_TURN) as front:
                replies = [await front.complete(ids(500)) for _ in range(4)]
    assert [f"a/{reply.headers['x-emulated-rank']}" for reply in replies] == [reply.rank for reply in replies]
    assert {reply.rank for reply in replies} == {"a/0", "a/1"}


async def test_the_token_is_offered_to_routers_alone_and_never_once_tokens_are_set():
    query, as_router = {"model": "m", "tokens_b64": ""}, {"x-adp-router": "r", "authorization": "Bearer root"}
    async with Stub() as engine, running(engine.url) as open_one:
        async with running(engine.url, admin={"tokens": {"admin": ["root"]}}) as guarded:
            calls = (
                (open_one, as_router),
                (open_one, {}),
                (open_one, as_router | {"origin": "null"}),
                (open_one, as_router | {"origin": "http://localhost:3000"}),
                (guarded, as_router),
            )
            answers = [(await router.admin("/v1/probe", query, headers)).json for router, headers in calls]
    assert [list(answer) for answer in answers] == [["ranks", "peer_token"], ["ranks"], ["error"], ["ranks"], ["ranks"]]


@pytest.mark.parametrize("token", [None, "peer"])
@pytest.mark.parametrize("has_stream", [False, True])
async def test_models_are_known_through_a_sidecar_that_has_tenants_too(has_stream, token):
    settings = {"tenants": TENANTS, "pool": {"model": "emulated"}}
    admin = {"tokens": {"peer": [token], "admin": ["root"]}} if token else {}
    async with Probed(routes=TUNED) as engine:
        async with (
            running(engine.url if has_stream else engine.endpoint, admin=admin, **settings) as sidecar,
            running(through(sidecar, token=token), health={"interval": "1h"}, **settings) as front,
        ):
            assert (await front.complete("x", KEY, model="tuned")).status == 200
            listed = await front.call("GET", f"{front.url}/v1/models", headers=KEY)
            assert listed.json == {"object": "list"} | TUNED["/v1/models"]
            for headers in ({}, {"x-adp-peer-token": ""}, {"x-adp-peer-token": "wrong"}):
                assert (await sidecar.call("GET", f"{sidecar.url}/v1/models", headers=headers)).status == 401


async def test_an_adapter_that_one_engine_of_a_sidecar_has_is_served_there():
    base, tuned = {"id": "emulated"}, {"id": "tuned ü", "parent": "emulated"}
    async with Stub(routes={"/v1/models": {"data": [base]}}) as a, Stub(routes={"/v1/models": {"data": [tuned]}}) as b:
        async with running(a.url, b.url) as sidecar, running(through(sidecar), pool=IN_TURN) as front:
            for model in ("emulated", "emulated", "tuned ü", "tuned ü"):
                assert (await front.complete(ids(100), model=model)).status == 200
            assert await sidecar.is_idle()
    assert [seen.json["model"] for seen in a.seen] == ["emulated"]
    assert [seen.json["model"] for seen in b.seen] == ["emulated", "tuned ü", "tuned ü"]


async def test_a_front_names_and_charges_the_rank_that_has_the_adapter():
    async with Stub(routes=BASE) as a, Stub(routes=TUNED) as b, Stub(routes=BASE) as c:
        async with running(a.url, b.url) as sidecar, running(through(sidecar), c.url, pool=IN_TURN) as front:
            assert {(await front.complete("x", model="tuned")).rank for _ in range(6)} == {"a/1"}
            await sidecar.admin("/v1/ranks/b/0/drain", {})
            assert {(await front.complete("x", model="tuned")).error_code for _ in range(6)} == {"no_healthy_rank"}
            assert {(await front.complete("x")).rank for _ in range(4)} == {"a/0", "b/0"}


async def test_a_rank_that_a_sidecar_lacks_is_down_and_its_others_serve():
    async with Stub() as a, Stub() as b, running(a.url) as sidecar:
        settings = {"pool": IN_TURN, "health": {"eject_after": 1}, "wait": False}
        async with running(through(sidecar) | {"ranks": 2}, b.url, **settings) as front:
            await await_states(front, None, "absent", None, field="reason")
            assert {(await front.complete("x")).rank for _ in range(6)} == {"a/0", "b/0"}
            assert await front.metric("adp_retries_total") == 0


@pytest.mark.parametrize("has_stream", [False, True])
async def test_a_front_follows_its_sidecars_ranks_as_they_go_and_come(has_stream):
    async with Probed() as a, Probed() as b, Probed() as c:
        a, b, c = (
            {"name": name, "url": one.url} | ({} if has_stream else one.endpoint)
            for name, one in zip("abc", (a, b, c), strict=True)
        )
        async with running(a, b, c) as sidecar:
            async with running(
                through(sidecar), pool=IN_TURN, retry={"attempts": 1}, health={"interval": "1h"}
            ) as front:
                await sidecar.router.reload(load(configuration(c)))
                assert {(await front.complete("x")).status for _ in range(9)} == {200}
                await await_states(front, "up")
            async with running(through(sidecar)) as front:
                await sidecar.router.reload(load(configuration(a, b, c)))
                await await_states(front, "up", "up", "up")


async def test_first_rank_does_not_shift_the_ranks_of_a_sidecar():
    async with Stub() as engine, running({"url": engine.url, "ranks": 2, "first_rank": 4}) as sidecar:
        async with running(through(sidecar) | {"first_rank": 4}, pool=IN_TURN) as front:
            assert [(await front.complete("x")).status for _ in range(4)] == [200] * 4
    assert sorted(seen.pin for seen in engine.seen) == ["4", "4", "5", "5"]


async def test_a_sidecars_own_refusals_eject_nothing_and_cost_no_attempt():
    full = {"pool": {"policy": {"max_active": 1}}, "limits": {"queue": 0}}
    async with Stub(never) as busy, Stub() as idle, running(busy.url, **full) as sidecar:
        async with running(through(sidecar), idle.url, pool=IN_TURN, retry={"attempts": 1, "burst": 0}) as front:
            holder = asyncio.create_task(sidecar.complete("x"))
            await until(lambda: busy.active)
            assert {(await front.complete("x")).rank for _ in range(30)} == {"b/0"}
            assert await front.metric("adp_retries_total", reason="refused") >= 5
            assert await states(front) == ["up", "up"]
            holder.cancel()


async def test_the_table_of_ranks_is_shown_only_to_a_peer():
    async with (
        Stub() as engine,
        running(engine.url, admin={"tokens": {"peer": ["peer"], "admin": ["root"]}}) as sidecar,
    ):
        tables = [
            (await sidecar.call("GET", f"{sidecar.url}/health", headers={"x-adp-table": "", **token})).json
            for token in ({}, {"x-adp-peer-token": "wrong"}, {"x-adp-peer-token": "peer"})
        ]
    assert [table["servers"] for table in tables[:2]] == [None, None]
    assert tables[2]["servers"][0]["ranks"] == [{"id": "a/0", "outage": None, "number": 0}]


async def test_a_sidecars_hold_is_not_learned_as_prefill(monkeypatch):
    clock, seconds = Clock(), []
    monkeypatch.setattr(Forecast, "_sample", lambda forecast, index, counts, took_s: seconds.append(took_s))
    async with Stub() as engine, running(engine.url, pool={"policy": {"max_active": 1}}, clock=clock) as sidecar:
        async with running(through(sidecar), clock=clock) as front:
            engine.gate.clear()
            first = asyncio.create_task(sidecar.complete("x"))
            await until(lambda: engine.active)
            monkeypatch.setattr(
                Forecast, "start_prefill", lambda forecast, job, lease: setattr(lease, "runs_alone", True) or 0
            )
            held = asyncio.create_task(front.complete("y"))
            await until(lambda: sidecar.metric("adp_waiting_requests"))
            clock.now_s += 2
            engine.gate.set()
            await asyncio.gather(first, held)
            await until(lambda: front.lines)
    assert seconds == [2, 0, 0], "the first request at the sidecar, then the held one at both routers"


async def test_a_sidecars_adapters_are_known_though_its_probe_hangs():
    async with Stub(routes=TUNED | {"/v1/probe": never, "/v1/probe/stream": never}) as sidecar:
        endpoint = {"url": sidecar.url, "engine": "adp-router", "cache": {"url": sidecar.url}}
        async with running(
            endpoint, pool={"model": "emulated", "probe_timeout": "10ms"}, health={"interval": "1h"}
        ) as front:
            assert (await front.complete("x", model="tuned")).status == 200


async def test_a_front_with_no_model_gets_the_token_of_a_sidecar_with_several_pools():
    async with (
        Stub(routes=BASE) as a,
        Stub() as b,
        running(pools=pools(emulated=a, other=b), tenants=TENANTS) as sidecar,
    ):
        async with running(through(sidecar), tenants=TENANTS) as front:
            listed = await front.call("GET", f"{front.url}/v1/models", headers=KEY)
    assert [model["id"] for model in listed.json["data"]] == ["emulated", "other"]


async def test_a_sidecar_searches_past_an_unreachable_engine_for_a_stored_response():
    async def missing(request):
        return web.json_response({}, status=404)

    async with Stub(missing) as a, Stub() as b, Stub() as c:
        async with running(a.url, b.url, c.url, pool=IN_TURN, health={"interval": "1h"}) as sidecar:
            async with running(through(sidecar), pool=IN_TURN) as front:
                await b.close()
                body = {"model": "m", "input": "x", "previous_response_id": "resp_1"}
                assert [(await front.post(body, "/v1/responses")).status for _ in range(3)] == [200] * 3


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/messages", "/v1/responses"])
async def test_a_cut_stream_says_so_once(route):
    async def reply(writer):
        writer.write(CHUNKED_HEAD + chunk(b'data: {"delta": "a"}\n\n'))

    body = json.dumps({"stream": True}).encode()
    async with RawStub(reply) as engine, running(engine.url) as sidecar, running(through(sidecar)) as front:
        received = await exchange(front.url, post_head(len(body), path=route) + body)
    assert sum(b"broke off" in event for event in received.split(b"\n\n")) == 1
    assert not received.endswith(chunk(b""))


async def test_a_forwarded_request_that_a_stopping_sidecar_ends_is_not_sent_again():
    forwarding = {"forward_routes": ["/pause"], "trust_client_pins": True}
    async with Stub(never) as a, Stub() as b, running(a.url, **forwarding) as sidecar:
        async with running(through(sidecar), b.url, **forwarding) as front:
            reply = asyncio.create_task(front.post({}, "/pause", {"x-data-parallel-rank": "0"}))
            await until(lambda: a.active)
            sidecar.router.http_worker.listener.end_all()
            assert ((await reply).error_code, b.seen) == ("shutting_down", [])


@pytest.mark.parametrize(
    "body",
    ["ok", {"status": "ok"}, {"version": 1}, {"version": 2, "instance": "a", "servers": []}],
    ids=["text", "JSON", "no instance", "a later version"],
)
async def test_a_sidecar_whose_health_check_holds_no_table_that_is_known_still_serves(body):
    async with (
        Probed(routes={"/health": body}) as sidecar,
        running(sidecar.endpoint | {"engine": "adp-router"}) as front,
    ):
        assert (await front.complete("x")).status == 200


@pytest.mark.parametrize("has_stream", [False, True])
async def test_a_front_keeps_tenants_messages_to_those_of_a_sidecars_engines_that_salt_them(has_stream):
    async with (
        Probed(routes={"/version": {"version": "0.26.0"}}) as old,
        Probed(routes={"/version": {"version": "0.32.0"}}) as new,
    ):
        async with running(*(one.url if has_stream else one.endpoint for one in (old, new))) as sidecar:
            async with running(through(sidecar), pool=IN_TURN, tenants=TENANTS) as front:
                replies = [await front.post({"messages": []}, "/v1/messages", KEY) for _ in range(4)]
                assert await front.metric("adp_retries_total") == 0
    assert ({(reply.status, reply.rank) for reply in replies}, old.seen) == ({(200, "a/1")}, [])


async def test_a_sidecar_with_no_stream_and_no_table_is_followed_as_it_shrinks():
    async def probe(request):
        return web.json_response({"ranks": [{"rank": rank, "matched_tokens": 0} for rank in range(count)]})

    count = 4
    async with Stub(routes={"/v1/probe": probe}) as sidecar:
        async with running({"url": sidecar.url, "engine": "adp-router", "cache": {"url": sidecar.url}}) as front:
            for count in (4, 2):
                for _ in range(9):
                    await front.complete("x")
                assert await states(front) == ["up"] * count
