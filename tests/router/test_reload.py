"""A running router takes on another configuration whole, or not at all."""

import asyncio
import json
import math
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from adp_router.cli.reloading import Reloader
from adp_router.config.document import Document
from adp_router.proxy.worker import SetupError
from adp_router.sim.emulator import Emulator
from tests.support.routers import configuration, ids, load, running
from tests.support.stubs import Stub
from tests.support.waiting import until


async def reload(router, *endpoints, **settings):
    await router.router.reload(load(configuration(*endpoints, **settings)))
    await until(router.is_healthy)


async def test_a_name_that_is_used_again_starts_from_nothing():
    async with Stub() as a, Stub() as b, running(a.url) as router:
        a.gate.clear()
        old = asyncio.gather(*(router.complete(ids(100)) for _ in range(5)))
        await until(lambda: a.active == 5)
        await reload(router, {"name": "b", "url": b.url})
        await reload(router, a.url)
        assert await router.is_idle()
        new = asyncio.create_task(router.complete(ids(100, 2)))
        await until(lambda: a.active == 6)
        assert await router.active() == [1]
        a.gate.set()
        assert {reply.status for reply in [*await old, await new]} == {200}
        assert await router.is_idle()


async def test_leases_and_mirrors_outlive_a_reload():
    async with (
        Emulator(ranks=2, speed=math.inf, events_port=0, replay_port=0) as ranks,
        Stub() as held,
        Stub() as added,
    ):
        mirrored = {"url": ranks.url, "cache": {"address": ranks.events_address, "replay": ranks.replay_address}}
        async with running(mirrored, held.url, trust_client_pins=True) as router:
            await router.complete(ids(100), {"x-data-parallel-rank": "a/1"})
            held.gate.clear()
            running_on = asyncio.create_task(router.complete("x", {"x-data-parallel-rank": "b/0"}))

            async def has_settled():
                return held.active and (await router.ranks())["a/1"]["known_blocks"]

            await until(has_settled)
            changed = (
                {"name": "c", "url": added.url},
                {**mirrored, "name": "a", "api_key": "new"},
                {"name": "b", "url": held.url},
            )
            await reload(router, *changed, pool={"policy": "trtllm"})
            assert await router.active() == [0, 0, 0, 1]
            reply = await router.complete(ids(100))
            assert (reply.rank, reply.matched) == ("a/1", 96)
            assert ranks.subscribers == [1, 1]
            held.gate.set()
            assert (await running_on).status == 200
            assert await router.is_idle()


async def test_a_pool_that_goes_finishes_what_runs_and_refuses_what_waits():
    async with Stub() as engine:

        def pools(model):
            return [{"model": model, "policy": {"max_active": 1}, "endpoints": [{"name": model, "url": engine.url}]}]

        async with running(pools=pools("old")) as router:
            engine.gate.clear()
            replies = asyncio.gather(*(router.complete("x", model="old") for _ in range(2)))
            await until(lambda: engine.active and router.router.scheduler.pools[0].dispatcher.waiting)
            await reload(router, pools=pools("new"))
            engine.gate.set()
            assert sorted(reply.status for reply in await replies) == [200, 404]
            assert [(await router.complete("x", model=model)).status for model in ("old", "new")] == [404, 200]
            router.router.scheduler.telemetry.prune([pool.dispatcher for pool in router.router.scheduler.pools])
            page = (await router.admin("/metrics")).body
            assert (b'"old' in page, b'"new/0"' in page) == (False, True)


@pytest.mark.parametrize("change", [{"listen": "127.0.0.1:1"}, {"limits": {"mirror_memory": "1MiB"}}, "tokenizer"])
async def test_a_configuration_that_cannot_be_taken_changes_nothing(change, tmp_path):
    (tmp_path / "tokenizer.json").write_text("broken")
    settings = {"pool": {"tokenizer": str(tmp_path)}} if change == "tokenizer" else change
    async with Stub() as a, Stub() as b, running(a.url) as router:
        with pytest.raises(SetupError):
            await reload(router, {"name": "b", "url": b.url}, **settings)
        assert (await router.complete("x")).rank == "a/0"


async def test_a_revoked_peer_token_loses_its_stream():
    async with Stub() as engine, running(engine.url, admin={"tokens": {"peer": ["old"], "admin": ["a"]}}) as sidecar:
        async with running({"url": engine.url, "cache": {"url": sidecar.admin_url, "token": "old"}}) as front:
            await reload(sidecar, engine.url, admin={"tokens": {"peer": ["new"], "admin": ["a"]}})

            async def is_cut_off():
                return not (await front.ranks())["a/0"]["connected"]

            await until(is_cut_off)
            await front.complete(ids(100))
            assert await front.metric("adp_probe_failures_total", reason="refused") == 1


@asynccontextmanager
async def watching(router, path):
    reloader = Reloader(router.router, Document.read(path), interval_s=0.005)
    task = asyncio.create_task(reloader.run())
    yield reloader
    task.cancel()
    await asyncio.wait([task])


async def test_files_are_followed_through_a_swap_of_links_and_a_bad_one_is_refused(tmp_path, caplog):
    def publish(version, name, policy):
        """As Kubernetes updates a ConfigMap."""
        (folder := tmp_path / version).mkdir()
        data = configuration({"name": name, "url": engine.url, "ranks": 2}, pool={"policy": "policy.yaml"})
        (folder / "router.yaml").write_text(json.dumps(data))
        (folder / "policy.yaml").write_text(policy)
        (tmp_path / "next").symlink_to(version)
        (tmp_path / "next").replace(tmp_path / "data")

    async def await_reloads(outcome, count):
        async def have_come():
            return await router.metric("adp_reloads_total", outcome=outcome) == count

        await until(have_come)
        await until(router.is_healthy)
        warnings = (await router.admin("/page/data")).json["warnings"]
        shown = await router.metric("adp_reload_refused"), any("was refused" in text for text in warnings)
        assert shown == (outcome == "refused",) * 2

    async with Stub() as engine, running(engine.url) as router:
        publish("1", "a", "preset: default")
        for name in ("router.yaml", "policy.yaml"):
            (tmp_path / name).symlink_to(f"data/{name}")
        async with watching(router, tmp_path / "router.yaml") as reloader:
            publish("2", "b", "preset: default")
            await await_reloads("applied", 1)
            publish("3", "c", "preset: nonsense")
            await await_reloads("refused", 1)
            assert list(await router.ranks()) == ["b/0", "b/1"]
            assert "policy.yaml:1: preset: there is no such preset" in caplog.text
            (tmp_path / "3" / "policy.yaml").write_text("preset: round-robin")
            await await_reloads("applied", 2)
            assert {(await router.complete(ids(5000))).rank for _ in range(2)} == {"c/0", "c/1"}
            reloader.asked.set()
            await await_reloads("applied", 3)


async def test_a_reload_that_fails_in_an_unforeseen_way_does_not_end_reloading(tmp_path, monkeypatch):
    async def fail(config):
        raise ZeroDivisionError

    async with Stub() as engine, running(engine.url) as router:
        (path := tmp_path / "router.yaml").write_text(json.dumps(configuration(engine.url)))
        async with watching(router, path) as reloader:
            monkeypatch.setattr(router.router, "reload", fail)
            reloader.asked.set()
            await until(lambda: router.metric("adp_reload_refused"))
            monkeypatch.undo()
            reloader.asked.set()
            await until(lambda: router.metric("adp_reloads_total", outcome="applied"))


@pytest.mark.parametrize(("endpoint", "pool"), [({"ranks": 1}, {}), ({}, {"model": "emulated"})])
async def test_a_request_waits_for_the_first_check_of_an_endpoint_that_was_replaced(endpoint, pool):
    answer = asyncio.Event()

    async def health(request):
        await answer.wait()
        return web.Response()

    async with Stub() as engine, running(engine.url) as router:
        engine.routes["/health"] = health
        await router.router.reload(load(configuration({"url": engine.url, **endpoint}, pool=pool)))
        reply = asyncio.create_task(router.complete("x"))
        await until(lambda: router.router.http_worker.reception.active or reply.done())
        answer.set()
        assert (await reply).status == 200
