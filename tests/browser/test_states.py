"""Each state on the status page has its reason, and each failure a warning."""

import asyncio
import re

import pytest
from aiohttp import web
from playwright.async_api import expect

from tests.support.browsers import DASH
from tests.support.pages import step_after
from tests.support.routers import configuration, ids, load, running, through
from tests.support.split_stubs import NOTHING_HANDED, split_pool
from tests.support.stubs import Stub, never
from tests.support.waiting import Clock, until

pytestmark = pytest.mark.browser


async def test_ranks_that_are_down_have_their_reason_and_age_and_no_cache(page):
    async def reasons():
        return [rank["reason"] for rank in (await router.ranks()).values()]

    async def are_down():
        return await reasons() == ["unreachable"] * 2 + ["frozen", "sibling_frozen", None]

    clock, cache = Clock(), {"capacity_tokens": 128}
    async with Stub() as stopped, Stub() as frozen, Stub() as well:
        endpoints = [
            {"url": stopped.url, "ranks": 2},
            {"url": frozen.url, "replica": "r"},
            {"url": well.url, "replica": "r", "cache": cache},
            {"url": well.url, "cache": cache},
        ]
        async with running(*endpoints, clock=clock, health={"timeout": "1s"}, trust_client_pins=True) as router:
            for rank in ("c/0", "d/0"):
                await router.complete(ids(65), {"x-data-parallel-rank": rank})
            await page.goto(router.admin_url)
            await expect(page.locator("td.filled")).to_have_text([DASH, "50%", "50%"])
            clock.now_s += 100
            await stopped.close()
            frozen.routes["/health"] = never
            await until(are_down)
            clock.now_s += 40
            await expect(page.locator("#warnings li")).to_have_text(
                [
                    "Down in pool *: endpoint a (no connection), for 40 s.",
                    "Down in pool *: endpoint b (frozen: its health check gets no answer), for 40 s.",
                    "Down in pool *: endpoint c (another endpoint of its replica is frozen), for 40 s.",
                ]
            )
            await expect(page.locator(".replica").first).to_contain_text("/0, /1: down for 40 s (no connection)")
            await expect(page.locator("td.filled")).to_have_text(["50%"])
            ranks = await router.ranks()
            assert ranks["a/0"]["since"] - ranks["d/0"]["since"] == pytest.approx(100, abs=0.01)


async def test_a_rank_that_its_sidecar_has_drained_is_no_failure(page):
    async with Stub() as stub, running({"url": stub.url, "ranks": 2}) as sidecar, running(through(sidecar)) as front:
        await sidecar.admin("/v1/ranks/a/1/drain", {})
        await page.goto(front.admin_url)
        await expect(page.locator("#notes li")).to_contain_text(["Drained in pool *: a/1"])
        await expect(page.locator("#state")).to_have_text("ready")
        await expect(page.locator("#totals")).to_have_text("1 of 2 ranks up, 1 drained")


async def test_a_pause_is_a_note_and_its_requests_are_shown_as_queued(page):
    async with Stub() as stub, running(stub.url, clock=Clock()) as router:
        await router.broadcast("pause")
        request = asyncio.create_task(router.complete("x"))
        await page.goto(router.admin_url)
        note = "Paused in pool *: endpoint a (requests wait until the pool is resumed), for 0 s."
        await expect(page.locator("#notes li")).to_have_text([note])
        await expect(page.locator("#state")).to_have_text("paused")
        await expect(page.locator("#pools")).to_contain_text("1 queued")
        await expect(page.locator("#warnings li")).to_have_count(0)
        await router.broadcast("resume")
        assert (await request).status == 200
        await expect(page.locator("#state")).to_have_text("ready")


async def test_an_unknown_reason_is_shown_by_its_name(page):
    async with Stub() as stub, running(stub.url, stub.url, clock=Clock()) as router:
        fleet = router.router.scheduler.pools[0].fleet
        fleet.ranks[0].report = "on_fire"
        fleet.refresh_health()
        await page.goto(router.admin_url)
        await expect(page.locator("#warnings li")).to_have_text(["Down in pool *: endpoint a (on fire), for 0 s."])
        await expect(page.locator("#warnings li, #notes li")).to_have_count(1)


async def test_a_pool_with_no_endpoints_does_not_blame_discovery(page):
    async with running(wait=False) as router:
        await page.goto(router.admin_url)
        await expect(page.locator("#notes li")).to_contain_text(["has no endpoints yet"])
        await expect(page.locator("#state")).to_have_text("not ready")
        await expect(page.locator("#pools .card")).to_have_text("It has no ranks.")
        await expect(page.locator("#warnings li")).to_have_count(0)


@pytest.mark.usefixtures("by_hand")
async def test_refusals_are_shown_and_warned_of_for_a_minute(page):
    settings = {"pool": {"policy": {"preset": "default", "max_active": 1}}, "limits": {"queue": 1}}
    async with Stub() as stub, running(stub.url, **settings) as router:
        stub.gate.clear()
        held = asyncio.gather(*(router.complete(ids(20, start)) for start in range(2)))
        await until(lambda: router.metric("adp_waiting_requests"))
        assert {(await router.complete(ids(20))).status for _ in range(9)} == {429}
        await step_after(router, 9)
        await page.goto(router.admin_url)
        warning = "In the last minute, 9 of 9 requests to pool * were refused with 429 (queue_full)."
        await expect(page.locator("#warnings li")).to_have_text([warning])
        await expect(page.locator("#state.warn")).to_have_text("ready, with 1 warning")
        await expect(page.locator(".readout").nth(2)).to_have_text(
            re.compile(r"^0served[\d.]*[1-9][\d.]*refused0failed$")
        )
        stub.gate.set()
        await held
        await step_after(router, 11, 60)
        await expect(page.locator("#state.good")).to_have_text("ready")


async def test_a_probe_at_a_closed_port_is_warned_of_until_it_answers(page):
    async with Stub() as stub, Stub(routes={"/v1/probe": {"ranks": [{"rank": 0, "matched_tokens": 0}]}}) as probe:
        await probe.close()
        async with running({"url": stub.url, "cache": {"source": "probe", "url": probe.url}}) as router:
            await page.goto(router.admin_url)
            await expect(page.locator("#warnings li")).to_contain_text(["the probe of a cannot be reached"])
            await probe.start()
            await expect(page.locator("#state")).to_have_text("ready")
            await router.complete(ids(20))
            await probe.close()
            await expect(page.locator("#warnings li")).to_contain_text(["the probe of a cannot be reached"])


async def test_a_probe_that_is_always_late_is_warned_of_for_a_minute(page):
    clock = Clock()
    async with Stub(routes={"/v1/probe": never}) as stub:
        endpoint = {"url": stub.url, "cache": {"source": "probe"}}
        async with running(endpoint, pool={"probe_timeout": "1ms"}, clock=clock) as router:
            for start in range(3):
                await router.complete(ids(20, start))
            (target,) = (prober := router.router.scheduler.pools[0].prober).targets
            await page.goto(router.admin_url)
            await expect(page.locator("#warnings li")).to_contain_text(["the probe of a often misses its deadline"])
            clock.now_s += 60
            assert prober.problem_of(target) != "late"


async def test_one_pool_of_two_that_is_down_is_not_called_ready(page):
    async with Stub() as one, Stub() as other:
        pools = [{"model": name, "endpoints": [stub.url]} for name, stub in (("one", one), ("other", other))]
        async with running(pools=pools) as router:
            await other.close()
            await page.goto(router.admin_url)
            await expect(page.locator("#state.bad")).to_have_text("1 of 2 pools not ready")
            await expect(page.locator("#warnings li").first).to_contain_text("Pool other is down")


async def test_failures_that_a_retry_or_a_whole_run_hides_are_warned_of(page):
    async def fail_once(request):
        decode.reply = {"choices": []}
        return web.Response(status=429)

    async with split_pool() as (router, prefill, decode):
        await router.complete(ids(65))
        await until(lambda: router.lines)
        await page.goto(router.admin_url)
        await expect(page.locator("#state")).to_have_text("ready")
        decode.reply = fail_once
        assert (await router.complete(ids(65, 2))).status == 200
        prefill.reply = NOTHING_HANDED
        assert (await router.complete(ids(65, 3))).status == 200
        await expect(page.locator("#warnings li")).to_contain_text(
            ["only after a retry", "not as a pair (no_transfer)"]
        )


async def test_what_is_otherwise_only_logged_is_on_the_page(page):
    async with Stub(routes={"/v1/probe": "<b>no JSON</b>"}) as stub, running(stub.url) as router:
        await router.router.reload(load(configuration({"url": stub.url, "cache": {"source": "probe"}})))
        await router.complete(ids(20))
        await page.goto(router.admin_url)
        await page.click("#logged summary.warn")
        await expect(page.locator("#logged li").first).to_contain_text("The probe of a fails")
