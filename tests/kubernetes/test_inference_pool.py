"""Discovery from the shipped InferencePool through a real API server, as the shipped picker's account."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from ruamel.yaml import YAML

from adp_router.discovery import searches, watch
from adp_router.sim.emulator import Emulator
from tests.kubernetes.acting import kubectl, set_status, start_pod
from tests.support.discovering import A, B, C, engines_on_one_port, settles_on, template
from tests.support.paths import ROOT
from tests.support.routers import ids, running
from tests.support.waiting import until

pytestmark = pytest.mark.kubernetes

FOLDER = ROOT / "configs" / "kubernetes" / "gateway"
DISCOVER = YAML(typ="safe").load(FOLDER / "routers" / "picker.yaml")["pools"][0]["endpoints"][0]["discover"]
(POOL,) = (one for one in YAML(typ="safe").load_all(FOLDER / "pool.yaml") if one["kind"] == "InferencePool")


@pytest.fixture(autouse=True)
def _as_a_picker_pod(act_as):
    act_as("picker")


async def apply_pool(cluster, *ports, **spec):
    spec = {**POOL["spec"], "targetPorts": [{"number": port} for port in ports], **spec}
    await kubectl(cluster, "apply", "-f-", given={**POOL, "spec": spec})


async def test_the_pool_and_its_pods_are_followed_through_their_lives(cluster, monkeypatch, caplog):
    monkeypatch.setattr(watch, "_WATCH_S", 1)
    await start_pod(cluster, "a", A, ready=False)
    await start_pod(cluster, "b", B)
    await start_pod(cluster, "c", C, deployment="picker")
    async with engines_on_one_port() as engines, engines_on_one_port() as others:
        one, two = engines[0].port, others[0].port
        await apply_pool(cluster, one)
        async with running(template(engines, DISCOVER, url="http://pod")) as client:
            await settles_on(client, f"b:{one}")
            await set_status(cluster, "a", ready=True)
            await apply_pool(cluster, one, two)
            await settles_on(client, f"a:{one}", f"a:{two}", f"b:{one}", f"b:{two}")
            await kubectl(cluster, "annotate", "pod", "a", f"llm-d.ai/active-ports={two}")
            await kubectl(cluster, "delete", "pod", "b", "--wait=false")
            await settles_on(client, f"a:{two}")
            await apply_pool(cluster, one, selector={"matchLabels": {"app.kubernetes.io/component": "picker"}})
            await settles_on(client, f"c:{one}")
            assert "fails" not in caplog.text

            await kubectl(cluster, "delete", "inferencepool", POOL["metadata"]["name"])
            await until(lambda: "1 known endpoint(s) stay: there is no InferencePool" in caplog.text)
            await apply_pool(cluster, two, appProtocol="kubernetes.io/h2c")
            await until(lambda: "set appProtocol: http" in caplog.text)
            assert (await client.complete(ids(64))).rank == f"e.c:{one}/0"
            await apply_pool(cluster, two)
            await settles_on(client, f"a:{two}")


async def test_each_prompt_returns_to_the_port_that_holds_it(cluster):
    async with AsyncExitStack() as stack:
        engines = [await stack.enter_async_context(Emulator(ranks=1, speed=100)) for _ in range(2)]
        ports = [int(engine.url.rpartition(":")[2]) for engine in engines]
        await apply_pool(cluster, *ports)
        await start_pod(cluster, "a", A)
        entry = {"name": "e", "url": "http://pod", "cache": {"source": "probe"}, "discover": DISCOVER}
        client = await stack.enter_async_context(running(entry))
        prompts = [ids(513, start) for start in range(8)]
        cold = await asyncio.gather(*(client.complete(prompt, max_tokens=50) for prompt in prompts))
        warm = [await client.complete(prompt) for prompt in prompts]
        assert {rank["replica"] for rank in (await client.ranks()).values()} == {"e.a"}
    assert {reply.rank for reply in cold} == {f"e.a:{port}/0" for port in ports}
    assert [(reply.rank, reply.cached) for reply in warm] == [(reply.rank, 512) for reply in cold]


@pytest.mark.parametrize(("account", "pool"), [("front", POOL["metadata"]["name"]), ("picker", "another")])
async def test_an_account_that_may_not_read_the_pool_is_told_so(act_as, caplog, account, pool):
    await asyncio.to_thread(act_as, account)
    async with running({"url": "http://pod", "discover": {"inference_pool": pool}}, wait=False):
        await until(lambda: "403 for the inferencepools of namespace adp-router; give the router's" in caplog.text)


async def test_a_router_waits_for_the_pools_definition(cluster, monkeypatch, caplog):
    monkeypatch.setattr(searches, "_LONGEST_RETRY_S", 1)
    await start_pod(cluster, "a", A)
    name = "inferencepools.inference.networking.k8s.io"
    await kubectl(cluster, "delete", "customresourcedefinition", name)
    async with engines_on_one_port() as engines, running(template(engines, DISCOVER), wait=False) as client:
        try:
            await until(lambda: "install the CustomResourceDefinition of inferencepools" in caplog.text)
        finally:
            await asyncio.to_thread(cluster.define_gateway_kinds)
        await apply_pool(cluster, engines[0].port)
        await settles_on(client, f"a:{engines[0].port}")
