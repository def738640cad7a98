"""The router takes each endpoint's role from its engine, and keeps out one whose role is still to come."""

import asyncio

import pytest
from aiohttp import web

from adp_router.engines.parts import Part, of_sglang, of_vllm
from adp_router.health import monitor
from tests.support.routers import running, through
from tests.support.sides import PARAMS, sides, vllm_info
from tests.support.stubs import Stub, never
from tests.support.waiting import until

DEVELOPMENT = {"/is_sleeping": {"is_sleeping": False}}
CONSUMER = vllm_info("MooncakeConnector", "kv_consumer")
PRODUCER = vllm_info("MooncakeConnector", "kv_producer")
STORE = {"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_producer"}


def mooncake_at(address):
    return vllm_info("MooncakeConnector", "kv_producer", bootstrap_server_address=address)


def roles(router):
    return [endpoint.ranks[0].role for endpoint in router.router.scheduler.pools[0].fleet.endpoints]


class Counted:
    """A route that gives `reply`, once `gate` is open."""

    def __init__(self, reply):
        self.reply, self.calls, self.gate = reply, 0, asyncio.Event()
        self.gate.set()

    async def __call__(self, request):
        self.calls += 1
        await self.gate.wait()
        return web.Response(text=self.reply) if isinstance(self.reply, str) else web.json_response(self.reply)

    async def await_calls(self, more):
        goal = self.calls + more
        await until(lambda: self.calls >= goal)


@pytest.mark.parametrize(
    ("info", "part"),
    [
        (vllm_info("NixlConnector", "kv_producer"), Part("prefill", "nixl")),
        (vllm_info("NixlPushConnector", "kv_consumer"), Part("decode", "nixl")),
        (vllm_info("NixlConnector", "kv_both"), Part("both", "nixl")),
        (vllm_info("MooncakeConnector", "kv_producer", 9001), Part("prefill", "mooncake", None, 9001)),
        (vllm_info("MooncakeConnector", "kv_producer", 70000), Part("prefill", "mooncake")),
        (CONSUMER, Part("decode", "mooncake")),
        (mooncake_at("meet.example:7"), Part("prefill", "mooncake", "meet.example", 7)),
        (mooncake_at("127.0.0.1:7"), Part("prefill", "mooncake", None, 7)),
        (mooncake_at("a/b c:7"), Part("prefill", "mooncake")),
        (vllm_info("MooncakeStoreConnector", "kv_producer"), Part()),
        (vllm_info("LMCacheConnectorV1", "kv_consumer"), Part()),
        (vllm_info("OffloadingConnector", "kv_both"), Part()),
        (vllm_info("MultiConnector", "kv_producer", connectors=[STORE]), Part()),
        (
            vllm_info(
                "MultiConnector",
                "kv_both",
                connectors=[STORE, 7, {"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}],
            ),
            Part("decode", "nixl"),
        ),
        (vllm_info(["NixlConnector"], {}), Part()),
        ({"vllm_config": {"kv_transfer_config": None}}, Part("both")),
        ({"vllm_config": "kv_role='kv_producer'"}, Part()),
    ],
)
def test_vllm_has_a_role_only_by_a_connector_that_hands_over(info, part):
    assert of_vllm(info) == part


@pytest.mark.parametrize(
    ("mode", "part"),
    [
        ("prefill", Part("prefill", "sglang", None, 9001)),
        ("decode", Part("decode", "sglang")),
        ("null", Part("both")),
        (None, Part("both")),
        ("encode", Part()),
    ],
)
def test_sglang_has_the_role_of_its_mode(mode, part):
    assert of_sglang({"disaggregation_mode": mode, "disaggregation_bootstrap_port": 9001}) == part


@pytest.mark.parametrize("protocol", ["nixl", "mooncake", "sglang"])
async def test_engines_that_tell_their_roles_are_paired_with_no_key(protocol):
    async with sides(protocol) as (prefill, decode):
        async with running(prefill.endpoint(), decode.endpoint(), pool={"transfer": {"conditional": False}}) as router:
            reply = await router.complete("one two three")
    assert (reply.status, reply.rank[0], len(prefill.seen)) == (200, "b", 1)
    assert decode.seen[0].json.keys() & {PARAMS, "bootstrap_room"}


async def test_vllm_is_asked_again_only_when_it_has_restarted():
    info, metrics, health = Counted(PRODUCER), Counted("process_start_time_seconds 1.7e9\n"), Counted("")
    async with (
        Stub(routes={"/server_info": info, "/metrics": metrics, "/health": health}) as engine,
        running(engine.url) as router,
    ):
        await until(lambda: info.calls >= 4)  # three are for its lockstep
        calls = info.calls
        await health.await_calls(16)
        assert (roles(router), info.calls) == (["prefill"], calls)
        info.reply, metrics.reply = CONSUMER, "process_start_time_seconds 1.8e9\n"
        await until(lambda: roles(router) == ["decode"])


async def test_a_failed_call_does_not_withdraw_a_role():
    failures = []

    async def fail(request):
        failures.append(request)
        return web.Response(status=500)

    async with Stub(routes={"/server_info": PRODUCER, "/metrics": ""}) as engine, running(engine.url) as router:
        engine.routes |= {"/server_info": fail, "/metrics": "process_start_time_seconds 1.8e9\n"}
        await until(lambda: len(failures) > 4)  # three may be for its lockstep
        assert roles(router) == ["prefill"]


@pytest.mark.parametrize(("routes", "role"), [({"/server_info": CONSUMER}, "decode"), ({}, "both")])
async def test_an_engine_that_comes_back_has_its_new_role_before_it_serves(routes, role):
    async with Stub(routes={"/server_info": PRODUCER}) as engine, running(engine.url) as router:
        await engine.close()
        await until(lambda: not router.router.scheduler.pools[0].fleet.is_ready)
        engine.routes = {"/health": "", **routes}
        await engine.start()
        await until(router.is_healthy)
        assert roles(router) == [role]


@pytest.mark.parametrize(
    ("kind", "routes", "pool"), [("vllm", DEVELOPMENT, {}), ("vllm", {}, {"transfer": {}}), ("sglang", {}, {})]
)
async def test_an_engine_that_is_slow_to_tell_stays_out_until_it_has(monkeypatch, kind, routes, pool):
    monkeypatch.setattr(monitor, "_PART_TRIES", 1000)
    (info := Counted(CONSUMER if kind == "vllm" else {"disaggregation_mode": "decode"})).gate.clear()
    async with (
        Stub(routes=routes | {"/server_info": info}) as engine,
        running({"url": engine.url, "engine": kind}, pool=pool, health={"timeout": "200ms"}, wait=False) as router,
    ):
        await info.await_calls(5)
        assert not await router.is_healthy()
        info.gate.set()
        await until(router.is_healthy)
        assert roles(router) == ["decode"]


@pytest.mark.parametrize(("routes", "keys"), [({}, {}), (DEVELOPMENT, {"role": "decode"})])
async def test_no_role_is_awaited_that_is_unlikely_or_already_known(monkeypatch, routes, keys):
    monkeypatch.setattr(monitor, "_DISCOVERY_WAIT_S", 0.05)
    async with Stub(routes=routes | {"/server_info": never}) as engine:
        async with running({"url": engine.url, **keys}, health={"timeout": "1h"}) as router:
            assert roles(router) == [keys.get("role", "both")]


async def test_an_engine_that_never_tells_is_let_in_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(monitor, "_PART_TRIES", 2)
    async with Stub(routes=DEVELOPMENT | {"/server_info": never}) as engine:
        async with running(engine.url, health={"timeout": "200ms"}):
            assert "Endpoint a does not answer when asked for its role" in caplog.text


@pytest.mark.parametrize(
    ("info", "protocol", "words"),
    [
        (CONSUMER, "mooncake", "it has the role prefill, but the engine was started to decode"),
        (PRODUCER, "nixl", "the pool's protocol is nixl, but the engine's is mooncake"),
        ({"vllm_config": {"kv_transfer_config": None}}, "nixl", "was not started to transfer"),
        (vllm_info("NixlConnector", "kv_both"), "nixl", None),
        (vllm_info("LMCacheConnectorV1", "kv_consumer"), "nixl", None),
    ],
)
async def test_a_contradiction_is_logged_once_and_the_file_wins(caplog, info, protocol, words):
    async with (
        Stub(routes={"/server_info": info, "/health": (health := Counted(""))}) as engine,
        running({"url": engine.url, "role": "prefill"}, pool={"transfer": {"protocol": protocol}}) as router,
    ):
        await health.await_calls(7)
        assert roles(router) == ["prefill"]
    logged = [message for message in caplog.messages if message.startswith("Endpoint a: ")]
    assert [words in message for message in logged] == [True] * bool(words)


async def test_a_front_warns_when_its_sidecar_has_another_role(caplog):
    async with Stub(routes={"/server_info": CONSUMER}) as engine, running(engine.url) as sidecar:
        async with running(through(sidecar) | {"role": "prefill"}):
            await until(lambda: "Endpoint a: it has the role prefill" in caplog.text)
