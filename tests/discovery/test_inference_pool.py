"""A router that follows an InferencePool and its pods through a mock API server."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from aiohttp import web

from adp_router.discovery import searches
from adp_router.discovery.searches import look
from adp_router.doctor.examination import examine
from adp_router.doctor.findings import Grade
from adp_router.fleet.sources import event_sources
from tests.support.apiserver import inference_pool, pod
from tests.support.discovering import A, B, C, settles_on
from tests.support.routers import configuration, ids, load, running
from tests.support.stubs import Stub
from tests.support.waiting import until

ACTIVE, FORMER = "llm-d.ai/active-ports", "inference.networking.k8s.io/active-ports"
EVENTS = {"address": "tcp://pod:5557", "replay": "tcp://pod:5600"}


@pytest.fixture
def pools(api):
    return api.serve_inference_pools()


@pytest.fixture
async def ranks():
    """Three servers of one pod, from the lowest port."""
    async with AsyncExitStack() as stack:
        yield sorted([await stack.enter_async_context(Stub()) for _ in range(3)], key=lambda stub: stub.port)


def entry(api, discover=(), **keys):
    return {"name": "e", "url": "http://pod", "discover": api.discover(inference_pool="llm", **dict(discover)), **keys}


async def found(api, discover=(), **keys):
    return await look(load(configuration(entry(api, discover, **keys))).pools[0].endpoints[0])


async def test_the_ports_of_a_pod_are_one_replica_and_get_no_pin(api, pools, ranks):
    pools.put(inference_pool(*(rank.port for rank in ranks), labels={"tier": "", "app": "engine"}))
    api.put(pod("a", A), pod("starting", B, ready=False))
    async with running(entry(api, engine="openai"), pool={"policy": "round-robin"}) as client:
        await settles_on(client, *(f"a:{rank.port}" for rank in ranks))
        assert {rank["replica"] for rank in (await client.ranks()).values()} == {"e.a"}
        await asyncio.gather(*(client.complete(ids(64, start)) for start in range(3)))
    assert [[seen.pin for seen in rank.seen] for rank in ranks] == [[None]] * 3
    assert {query["labelSelector"] for query in api.queries} == {"app=engine,tier="}
    assert {query["fieldSelector"] for query in pools.queries} == {"metadata.name=llm"}


async def test_each_rank_has_its_own_event_ports_across_the_pods_of_a_replica(api, pools):
    pools.put(inference_pool(8003, 8002, 8001, 8000))
    for name, address, index, active in (("a0", A, "0", "8000,8001"), ("a1", B, "1", "8001")):
        api.put(pod(name, address, labels={"group": "a", "index": index}, annotations={ACTIVE: active}))
    labels = {"replica_label": "group", "index_label": "index"}
    endpoints = await found(api, labels, ranks=1, cache=EVENTS)
    assert [(one.url, *event_sources(one, 1, ())[0][:2]) for one in endpoints] == [
        (f"http://{A}:8000", f"tcp://{A}:5557", f"tcp://{A}:5600"),
        (f"http://{A}:8001", f"tcp://{A}:5558", f"tcp://{A}:5601"),
        (f"http://{B}:8001", f"tcp://{B}:5560", f"tcp://{B}:5603"),
    ]
    assert {(one.replica, one.first_rank) for one in endpoints} == {("e.a", None)}
    assert [one.first_rank for one in await found(api, labels, ranks=1, first_rank=0)] == [0, 1, 3]


async def test_a_pod_that_gives_up_its_last_port_keeps_the_ranks_of_its_others(api, pools):
    pools.put(inference_pool(8000, 8001, 8002))
    api.put(pod("a0", A, labels={"group": "a", "index": "0"}))
    api.put(pod("a1", B, labels={"group": "a", "index": "1"}, annotations={ACTIVE: "8000,8001"}))
    api.put(pod("b1", C, labels={"group": "b", "index": "1"}, annotations={ACTIVE: "8000"}))
    endpoints = await found(api, {"replica_label": "group", "index_label": "index"}, ranks=1, cache=EVENTS)
    assert [one.cache.address for one in endpoints[3:]] == [f"tcp://{B}:5560", f"tcp://{B}:5561", f"tcp://{C}:5558"]


async def test_at_the_limit_a_change_of_ports_displaces_no_endpoint_that_is_in_use(api, pools, ranks):
    first, second, _ = (rank.port for rank in ranks)
    pools.put(inference_pool(first))
    api.put(pod("z", A))
    async with running(entry(api, {"max_endpoints": 2}, engine="openai")) as client:
        await until(lambda: pools.watches and api.watches)
        api.put(pod("b", B))

        async def has(*names):
            return {rank.removeprefix("e.").removesuffix("/0") for rank in await client.ranks()} == set(names)

        await until(lambda: has(f"b:{first}", f"z:{first}"))
        pools.put(inference_pool(first, second))
        await until(lambda: api.lists == 2 and "watch" in api.queries[-1])
        await asyncio.sleep(2 * searches._BETWEEN_CHANGES_S)
        assert await has(f"b:{first}", f"z:{first}")


async def test_pods_keep_their_port_while_a_pool_that_replaces_their_selector_is_missing(api, pools, ranks, caplog):
    port = ranks[0].port
    api.put(pod("a", A))
    discovery = searches.Discovery(lambda: None)
    selecting = {"name": "e", "url": f"http://pod:{port}", "discover": api.discover()}
    discovery.start()
    try:
        for template in (selecting, entry(api)):
            discovery.configure(load(configuration(template)).pools[0].endpoints)
            await discovery.await_first_answers()
            assert [endpoint.url for endpoint, _ in discovery.endpoints()] == [f"http://{A}:{port}"]
    finally:
        await discovery.close()
    assert "1 known endpoint(s) stay: there is no InferencePool" in caplog.text


async def test_with_one_port_pods_are_found_as_by_a_selector(api, pools):
    pools.put(inference_pool(9000))
    api.put(pod("a1", A, labels={"group": "a", "index": "1"}))
    labels, keys = {"replica_label": "group", "index_label": "index"}, {"ranks": 4, "cache": EVENTS}
    (by_pool,) = await found(api, labels, url="http://pod:8000", **keys)
    selecting = {"name": "e", "url": "http://pod:9000", "discover": api.discover(**labels), **keys}
    (by_selector,) = await look(load(configuration(selecting)).pools[0].endpoints[0])
    assert by_pool == by_selector.model_copy(update={"name": "e.a1:9000"})


@pytest.mark.parametrize(
    ("keys", "probes"),
    [
        ({"cache": {"source": "probe"}}, [8000, 8002]),
        ({"url": "http://pod:1", "cache": {"url": "http://pod:1"}}, [8000, 8002]),
        ({"cache": {"url": "http://pod:9000"}}, [9000, 9001]),
        ({"engine": "adp-router"}, [8001, 8003]),
    ],
)
async def test_each_port_has_its_own_probe(api, pools, keys, probes):
    pools.put(inference_pool(8000, 8002))
    api.put(pod("a", A))
    assert [one.probe_url for one in await found(api, **keys)] == [f"http://{A}:{port}" for port in probes]


@pytest.mark.parametrize(
    ("annotations", "ports", "is_warned"),
    [
        ({ACTIVE: " 8002, 8000 ,9999,"}, [8000, 8002], False),
        ({FORMER: "8001"}, [8001], False),
        ({ACTIVE: "8002", FORMER: "8001"}, [8002], False),
        ({ACTIVE: ""}, [], False),
        ({ACTIVE: "8000-8001"}, [8000, 8001, 8002], True),
        ({ACTIVE: "9" * 5000}, [8000, 8001, 8002], True),
    ],
)
async def test_an_annotation_narrows_a_pods_ports(api, pools, caplog, annotations, ports, is_warned):
    pools.put(inference_pool(8000, 8001, 8002))
    api.put(pod("a", A, annotations=annotations))
    assert [one.name for one in await found(api)] == [f"e.a:{port}" for port in ports]
    assert ("write it like 8000,8001" in caplog.text) == is_warned


async def test_changes_of_the_pool_and_its_pods_are_followed_and_keep_what_was_learned(api, pools, ranks):
    first, second, _ = (rank.port for rank in ranks)
    pools.put(inference_pool(first))
    api.put(one := pod("a", A))
    async with running(entry(api, engine="openai")) as client:
        await client.complete(ids(256))
        await until(lambda: pools.watches and api.watches)
        pools.put(inference_pool(first, endpointPickerRef={"name": "other"}))
        pools.put(inference_pool(first, second, labels={"app": "new"}))
        await settles_on(client, f"a:{first}", f"a:{second}")
        assert (await client.ranks())[f"e.a:{first}/0"]["known_blocks"]
        await until(lambda: "watch" in api.queries[-1] and len(api.watches) == 1)
        api.put(pod("a", A, uid=one["metadata"]["uid"], annotations={ACTIVE: str(second)}))
        await settles_on(client, f"a:{second}")
    assert (pools.lists, api.lists, api.queries[-1]["labelSelector"]) == (1, 2, "app=new")


@pytest.mark.parametrize(
    ("broken", "advice"),
    [
        (None, "there is no InferencePool llm; create it"),
        (inference_pool(1, appProtocol="kubernetes.io/h2c"), "set appProtocol: http"),
        (inference_pool(), "$.targetPorts"),
        (inference_pool(*range(1, 10)), "1 to 8 targetPorts"),
        (inference_pool(65536), "$.targetPorts[0].number"),
        (inference_pool(1, selector={"matchLabels": {}}), "$.selector.matchLabels"),
        (inference_pool(1, selector={"matchLabels": {"a": "b"}, "matchExpressions": []}), "matchExpressions"),
        (inference_pool(1, labels={"a": "b,c"}), "which is no label"),
        ({"metadata": {"name": "llm"}, "spec": None}, "is malformed"),
        ({"metadata": {"name": "llm"}}, "is malformed"),
    ],
)
async def test_endpoints_stay_while_the_pool_is_unusable_and_the_same_watch_hears_of_its_repair(
    api, pools, ranks, caplog, broken, advice
):
    first, second, _ = (rank.port for rank in ranks)
    pools.put(inference_pool(first))
    api.put(pod("a", A))
    async with running(entry(api, engine="openai")) as client:
        await until(lambda: pools.watches)
        pools.put(broken) if broken else pools.delete("llm")
        await until(lambda: advice in caplog.text)
        assert (await client.complete(ids(64))).rank == f"e.a:{first}/0"
        pools.put(inference_pool(second))
        await settles_on(client, f"a:{second}")
    assert (pools.lists, caplog.text.count("1 known endpoint(s) stay")) == (1, 1)


async def test_a_router_may_start_before_its_pool(api, pools, ranks, caplog):
    api.put(pod("a", A))
    async with running(entry(api, engine="openai"), wait=False) as client:
        await until(lambda: "there is no InferencePool" in caplog.text and pools.watches)
        assert (await client.complete(ids(64))).status == 503
        pools.put(inference_pool(ranks[0].port))
        await settles_on(client, f"a:{ranks[0].port}")


@pytest.mark.parametrize(
    ("kind", "status", "advice"),
    [
        ("pools", 404, "install the CustomResourceDefinition of inferencepools"),
        ("pools", 403, "list and watch inferencepools"),
        ("pods", 403, "list and watch pods"),
    ],
)
async def test_a_refusal_is_explained_and_outlasted(api, pools, ranks, caplog, kind, status, advice):
    port, refusing = ranks[0].port, pools if kind == "pools" else api
    pools.put(inference_pool(port))
    api.put(pod("a", A))
    async with running(entry(api, engine="openai")) as client:
        await until(lambda: refusing.watches)
        refusing.fault = lambda query: web.Response(status=status)
        refusing.send("end")
        await until(lambda: refusing.lists > 3)
        assert (await client.complete(ids(64))).status == 200
        api.delete("a")
        refusing.fault = None
        await settles_on(client)
    assert caplog.text.count(advice) == 1
    await until(lambda: not pools.watches and not api.watches)


async def test_doctor_names_a_missing_pool_and_an_empty_one(api, pools):
    config = load(configuration(entry(api)))
    ((_, missing),) = [pair async for pair in examine(config)]
    pools.put(inference_pool(8000))
    ((_, empty),) = [pair async for pair in examine(config)]
    assert (missing.grade, missing.verdict) == (Grade.FAILURE, "there is no InferencePool llm")
    assert (empty.grade, "the InferencePool's selector" in empty.fix) == (Grade.FAILURE, True)
