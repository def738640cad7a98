"""What the router finds out of vLLM, SGLang and llama.cpp: ranks, block size, event addresses, load and tokens."""

from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import pytest
from aiohttp import web

from adp_router.engines.addresses import EventSource, event_source
from adp_router.engines.base import Facts, Load
from adp_router.engines.client import CallError, Client
from adp_router.engines.registry import ENGINES
from adp_router.prompts.apis import Api
from tests.support.mirrors import recorded, until_matches, until_ranks
from tests.support.publishers import Publisher, stored
from tests.support.routers import ids, open_session, running
from tests.support.stubs import Stub

VLLM, LLAMACPP = recorded("vllm-0.32.0-routes.json"), recorded("llama.cpp-b9222-routes.json")
CHAT = {"model": "smol", "messages": [{"role": "user", "content": "Hi"}]}


async def missing(request):
    return web.Response(status=404)


@asynccontextmanager
async def engine_with(kind, routes):
    async with Stub(missing, routes) as stub, open_session() as session:
        yield ENGINES[kind](Client(session, stub.url, None, 30))


def vllm_metrics(waiting):
    return "".join(
        f'vllm:num_requests_running{{engine="{rank}"}} 0.0\nvllm:num_requests_waiting{{engine="{rank}"}} {count}\n'
        for rank, count in waiting.items()
    )


async def test_recorded_vllm_tells_of_itself():
    async with engine_with("vllm", VLLM) as vllm:
        sources = (EventSource("tcp://127.0.0.1:18110", "tcp://127.0.0.1:18120", bind=True),)
        assert await vllm.discover() == Facts(2, 32, 5824, sources, version="0.32.0")
        assert await vllm.adapters() == {"adapter-a": "smol"}
        assert await vllm.loads() == {0: Load(0), 1: Load(0)}
        assert len(await vllm.tokenize(Api.CHAT, CHAT)) == 31


async def test_recorded_llamacpp_has_load_and_no_adapters():
    busy = LLAMACPP["/metrics"].replace("requests_processing 0", "requests_processing 2")
    async with engine_with("llamacpp", LLAMACPP | {"/metrics": busy}) as llamacpp:
        assert (await llamacpp.loads(), await llamacpp.adapters()) == ({0: Load(2)}, {})


@pytest.mark.parametrize("kind", ["vllm", "sglang", "llamacpp"])
@pytest.mark.parametrize("status", [403, 404])
async def test_an_engine_with_no_render_route_tokenizes_for_the_router(kind, status):
    async def refusing(request):
        return web.Response(status=status)

    routes = {
        "/tokenize": {"tokens": ids(40)},
        "/apply-template": {"prompt": "Hi"},
        "/v1/chat/completions/render": refusing,
    }
    async with (
        Stub(routes=routes) as stub,
        running({"url": stub.url, "engine": kind}, pool={"tokenizer": "engine"}) as router,
    ):
        await router.post(CHAT)
        assert (await router.complete(ids(40), model="smol")).matched == 32


@pytest.mark.parametrize("kind", ["vllm", "sglang", "trtllm", "llamacpp"])
@pytest.mark.parametrize("reply", ["", "[1]", '{"dp_size": -1, "loads": 3, "0": {}}', 'vllm:cache_config_info{a="\n'])
async def test_nonsense_from_an_engine_is_an_error_or_nothing(kind, reply):
    routes = dict.fromkeys(("/metrics", "/server_info", "/v1/loads", "/kv_event_sources", "/version"), reply)
    async with engine_with(kind, routes) as engine:
        for call, nothing in ((engine.discover, [Facts()]), (engine.loads, [None, {}, {0: Load(0)}])):
            try:
                assert await call() in nothing
            except CallError:
                continue


@pytest.mark.parametrize(
    ("host", "events", "engine_binds", "expected"),
    [
        ("10.0.0.1", "tcp://*:5557", True, "tcp://10.0.0.1:5557"),
        ("[fd00::1]", "tcp://[::]:5557", True, "tcp://[fd00::1]:5557"),
        ("localhost", "tcp://127.0.0.1:5557", False, "tcp://127.0.0.1:5557"),
        ("10.0.0.1", "tcp://10.9.9.9:5557", True, "tcp://10.0.0.1:5557"),
        ("10.0.0.1", "tcp://127.0.0.1:5557", False, None),
        ("127.0.0.1", "tcp://10.0.0.2:5557", False, None),
        ("127.0.0.1", "ipc:///run/events", True, None),
        ("127.0.0.1", "tcp://*:99999", True, None),
    ],
)
def test_an_announced_address_is_always_on_the_endpoints_host(host, events, engine_binds, expected):
    source = event_source(f"http://{host}:8000", events, None, engine_binds=engine_binds)
    assert source == (expected and EventSource(expected, None, bind=not engine_binds))


@pytest.mark.parametrize(
    ("host", "flag", "bind"), [("*", None, False), ("127.0.0.1", "{}", True), ("127.0.0.1", '{"bind": true}', False)]
)
async def test_sglang_has_a_port_for_each_rank(host, flag, bind):
    events = {"endpoint_host": host, "endpoint_port_base": 5557, "replay_endpoint_port_base": 5600, "dp_size": 2}
    info = {"page_size": 64, "max_total_num_tokens": 9000, "kv_events": events, "kv_events_config": flag}
    async with engine_with("sglang", {"/server_info": info}) as sglang:
        sources = tuple(
            EventSource(f"tcp://127.0.0.1:{5557 + at}", f"tcp://127.0.0.1:{5600 + at}", bind) for at in (0, 1)
        )
        assert await sglang.discover() == Facts(2, 64, 9000, sources)


async def test_sglang_is_mirrored_from_what_it_announces():
    async with Publisher(topic_in_replay=False) as rank:
        ports = {"endpoint_port_base": rank.address, "replay_endpoint_port_base": rank.replay_address}
        info = {"kv_events": {name: urlsplit(address).port for name, address in ports.items()}}
        await rank.publish(stored(ids(49), extra_keys=None, cache_salt="red", lora_name="tuned"))
        async with (
            Stub(routes={"/server_info": info}) as sglang,
            running({"url": sglang.url, "engine": "sglang"}, pool={"model": "base"}) as router,
        ):
            await until_matches(router, ids(49), [48], adapter="tuned", cache_salt="red")
            named = {"model": "base:tuned"}
            scopes = [
                named,
                {"model": "base", "lora_path": "tuned"},
                {"model": "base"},
                *[named | {"extra_key": "k"}] * 2,
            ]
            replies = [await router.complete(ids(49), cache_salt="red", **scope) for scope in scopes]
    assert [reply.matched for reply in replies] == [48, 48, 0, 0, 48]


QUEUES = dict(enumerate((0, 0, 11, 0)))
LOAD_ROUTES = {
    "vllm": {"/metrics": vllm_metrics(QUEUES)},
    "sglang": {
        "/server_info": {"dp_size": 1, "attn_dp_size": 4},
        "/v1/loads": {"loads": [{"dp_rank": rank, "num_waiting_reqs": count} for rank, count in QUEUES.items()]},
    },
    "sglang with metrics alone": {
        "/server_info": {"dp_size": 4},
        "/metrics": "".join(
            f'sglang:{name}{{dp_rank="{rank}",tp_rank="{worker}"}} {count * (name == "num_queue_reqs")}\n'
            for name in ("num_running_reqs", "num_queue_reqs")
            for rank, count in QUEUES.items()
            for worker in (0, 1)
        ),
    },
}


@pytest.mark.parametrize("case", LOAD_ROUTES)
async def test_cold_work_avoids_the_one_rank_with_a_queue(case):
    async with Stub(routes=LOAD_ROUTES[case]) as stub, running({"url": stub.url, "engine": case.split()[0]}) as router:
        await until_ranks(router, "other_requests", [0, 0, 11, 0])
        for start in range(30):
            await router.complete(ids(40, start))
    assert {seen.pin for seen in stub.seen} == {"0", "1", "3"}


@pytest.mark.parametrize(("first_rank", "accepted"), [(4, range(4, 8)), (None, range(4))])
async def test_a_second_node_is_pinned_by_the_numbers_that_it_accepts(first_rank, accepted):
    """Either way its metrics name the ranks by their global numbers."""

    async def reply(request):
        return web.json_response({}, status=200 if int(request.headers["x-data-parallel-rank"]) in accepted else 400)

    async with (
        Stub(reply, {"/metrics": vllm_metrics({4: 0, 5: 9, 6: 0, 7: 0})}) as node,
        running({"url": node.url, "first_rank": first_rank}) as router,
    ):
        await until_ranks(router, "other_requests", [0, 9, 0, 0])
        assert {(await router.complete(ids(40, start))).status for start in range(30)} == {200}
    assert {int(seen.pin) for seen in node.seen} == set(accepted) - {accepted[1]}


async def test_the_feed_of_a_rank_that_has_gone_stops():
    async with Publisher() as first, Publisher() as second:

        def announce(*ranks):
            return {at: {"endpoint": rank.address.replace("127.0.0.1", "*")} for at, rank in enumerate(ranks)}

        async with Stub(routes={"/kv_event_sources": announce(first, second)}) as vllm, running(vllm.url) as router:
            await until_ranks(router, "connected", [True, True])
            vllm.routes["/kv_event_sources"] = announce(first)
            await until_ranks(router, "connected", [True])
            await second.unsubscribed()
