"""Discovery through a real API server, as the shipped front's account and with its selector."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from ruamel.yaml import YAML

from adp_router.discovery import searches, watch
from adp_router.sim.emulator import Emulator
from tests.kubernetes.acting import kubectl, set_status, start_pod
from tests.kubernetes.control_plane import NAMESPACE
from tests.support.discovering import A, B, C, engines_on_one_port, settles_on, template
from tests.support.paths import ROOT
from tests.support.routers import ids, running
from tests.support.waiting import until

pytestmark = pytest.mark.kubernetes

FRONT = YAML(typ="safe").load(ROOT / "configs" / "kubernetes" / "routers" / "front.yaml")
DISCOVER = FRONT["pools"][0]["endpoints"][0]["discover"]


@pytest.fixture(autouse=True)
def _as_a_front_pod(act_as):
    act_as("front")


async def test_pods_are_followed_through_their_lives(cluster, monkeypatch, caplog):
    monkeypatch.setattr(watch, "_PAGE_OBJECTS", 1)
    monkeypatch.setattr(watch, "_WATCH_S", 1)
    await start_pod(cluster, "a", A, ready=False)
    await start_pod(cluster, "b", B)
    await start_pod(cluster, "front", C, deployment="front")
    async with engines_on_one_port() as engines, running(template(engines, DISCOVER)) as client:
        await settles_on(client, "b")
        await set_status(cluster, "a", ready=True)
        await settles_on(client, "a", "b")
        await kubectl(cluster, "delete", "pod", "b", "--wait=false")
        await settles_on(client, "a")
        assert "Terminating" in await kubectl(cluster, "get", "pod", "b")
        assert (await client.complete(ids(64))).rank == "e.a/0"
        await set_status(cluster, "a", ready=False)
        await settles_on(client)
    assert [len(engine.seen) for engine in engines] == [1, 0, 0]
    assert "fails" not in caplog.text


async def test_a_front_sends_each_prompt_to_the_rank_of_the_pod_that_holds_it(cluster):
    async with AsyncExitStack() as stack:
        ports = 0, 0
        for name, address in (("a", A), ("b", B)):
            engine = await stack.enter_async_context(Emulator(ranks=2, speed=100, events_port=0, replay_port=0))
            cache = {"address": engine.events_address, "replay": engine.replay_address}
            listeners = {"listen": f"{address}:{ports[0]}", "admin": {"listen": f"{address}:{ports[1]}"}}
            sidecar = await stack.enter_async_context(running({"url": engine.url, "cache": cache}, **listeners))
            ports = [url.rpartition(":")[2] for url in (sidecar.url, sidecar.admin_url)]
            await until(lambda engine=engine: all(engine.subscribers))
            await start_pod(cluster, name, address)
        entry = {"name": "e", "url": f"http://pod:{ports[0]}", "cache": {"url": f"http://pod:{ports[1]}"}}
        front = await stack.enter_async_context(running({**entry, "engine": "adp-router", "discover": DISCOVER}))
        prompts = [ids(513, start) for start in range(16)]
        cold = await asyncio.gather(*(front.complete(prompt, max_tokens=50) for prompt in prompts))
        warm = [await front.complete(prompt) for prompt in prompts]
    assert {reply.rank for reply in cold} == {"e.a/0", "e.a/1", "e.b/0", "e.b/1"}
    assert [(reply.rank, reply.cached) for reply in warm] == [(reply.rank, 512) for reply in cold]


async def test_endpoints_outlast_a_restart_of_the_api_server(cluster, monkeypatch, caplog):
    monkeypatch.setattr(searches, "_LONGEST_RETRY_S", 1)
    await start_pod(cluster, "a", A)
    async with engines_on_one_port() as engines, running(template(engines, DISCOVER)) as client:
        cluster.stop("kube-apiserver")
        try:
            await until(lambda: "1 known endpoint(s) stay" in caplog.text)
            assert (await client.complete(ids(64))).rank == "e.a/0"
        finally:
            await asyncio.to_thread(cluster.start_api_server)
        await kubectl(cluster, "delete", "pod", "a", "--force")
        await start_pod(cluster, "b", B)
        await settles_on(client, "b")


@pytest.mark.parametrize(("account", "namespace"), [("replica", NAMESPACE), ("front", "default")])
async def test_an_account_without_the_role_is_told_what_it_lacks(cluster, caplog, account, namespace):
    kubeconfig = cluster.kubeconfig(account, await kubectl(cluster, "create", "token", account))
    discover = {**DISCOVER, "kubeconfig": kubeconfig, "namespace": namespace}
    async with running({"url": "http://pod:1", "discover": discover}, wait=False):
        await until(lambda: f"403 for the pods of namespace {namespace}; give the router's account" in caplog.text)
