"""The status page's figures are fresh or have their age, and compare like with like."""

import asyncio
import math
import re

import pytest
from playwright.async_api import expect

from adp_router.sim.emulator import Emulator
from tests.support.browsers import DASH
from tests.support.pages import step, step_after, taking
from tests.support.routers import ids, running, through
from tests.support.stubs import Stub
from tests.support.waiting import Clock, until

pytestmark = pytest.mark.browser

PROBED = {"source": "probe"}


def probe_with(**load):
    return {"ranks": [{"rank": 0, "matched_tokens": 0, **load}]}


async def test_a_probed_load_is_refreshed_without_traffic_and_else_has_its_age(page):
    clock = Clock()
    async with Stub(routes={"/v1/probe": probe_with(active_requests=7, kv_usage=0.5)}) as stub:
        async with running({"url": stub.url, "cache": PROBED}, clock=clock) as router:
            await router.complete(ids(20))
            await page.goto(router.admin_url)
            figures = page.locator("td.requests, td.in-use")
            await expect(figures).to_have_text(["7", "50%"])
            stub.routes["/v1/probe"] = probe_with(active_requests=2)
            clock.now_s += 1
            await expect(figures).to_have_text(["2", DASH])
            stub.routes["/v1/probe"] = "no longer JSON"
            clock.now_s += 90
            await expect(page.locator(".replica .remark")).to_have_text("/0: load as reported 90 s ago")
            assert (await router.ranks())["a/0"]["load_age_s"] == 90


async def test_the_load_behind_a_sidecar_follows_with_no_traffic_through_the_front(page):
    async with Stub() as stub, running(stub.url) as sidecar, running(through(sidecar)) as front:
        stub.gate.clear()
        replies = asyncio.gather(*(sidecar.complete(ids(20, start)) for start in range(3)))
        await page.goto(front.admin_url)
        await expect(page.locator("td.requests")).to_have_text("3")
        stub.gate.set()
        await replies
        await expect(page.locator("td.requests")).to_have_text("0")


@pytest.mark.usefixtures("by_hand")
async def test_the_real_and_the_predicted_hit_rate_are_of_the_same_requests(page):
    async with Emulator(ranks=1, speed=math.inf) as engine, running({"url": engine.url, "cache": PROBED}) as router:
        await router.complete(ids(65), stream=True)
        await step_after(router, 1)
        await page.goto(router.admin_url)
        chart = page.locator(".chart").first
        await expect(chart.locator(".readout")).to_have_text(f"{DASH}real{DASH}predicted0%predicted for all")
        await expect(chart).to_contain_text("No reply gave its cached tokens")
        await router.complete(ids(65))
        await step_after(router, 2)
        await expect(chart.locator(".readout")).to_have_text("98%real98%predicted49%predicted for all")
        await expect(chart).to_contain_text("Of the 50% of replies that gave cached tokens")
        step(router, 10)
        await expect(chart.locator(".readout")).to_have_text(f"{DASH}real{DASH}predicted{DASH}predicted for all")


async def test_a_router_that_has_stopped_leaves_a_stale_page_whose_age_stays_in_view(page):
    await page.set_viewport_size({"width": 400, "height": 400})
    await page.clock.install()
    async with Stub() as stub, running({"url": stub.url, "ranks": 10}) as router:
        step(router)
        await page.goto(router.admin_url)
        await expect(page.locator("#totals")).to_have_text("10 of 10 ranks up")
        await expect(page.locator(".times").first).to_contain_text("now")
    await expect(page.locator("#state")).to_have_text("stale")
    await page.clock.fast_forward("50:00")
    await page.locator("footer").scroll_into_view_if_needed()
    await expect(page.locator("#totals")).to_have_text(re.compile(r"All below is 5\d min old"))
    await expect(page.locator("#totals")).to_be_in_viewport()
    await expect(page.locator("body")).not_to_contain_text(re.compile("ranks up|now$"), use_inner_text=True)
    await expect(page.locator(".times").first).not_to_contain_text(re.compile("now|ago"))


async def test_a_router_that_hangs_is_stale_before_any_fetch_has_failed(page):
    await page.add_init_script("AbortSignal.timeout = () => new AbortController().signal")
    await page.clock.install()
    async with Stub() as stub, running(stub.url) as router:
        await page.goto(router.admin_url)
        await page.click("[data-rank]")
        unanswered = []
        await page.route("**/page/data", lambda route: unanswered.append(route))
        await until(lambda: unanswered)
        await page.clock.fast_forward(7000)
        await expect(page.locator("#state")).to_have_text("stale")
        await expect(page.locator("dialog")).to_contain_text("Stale: these figures are from")
        await unanswered[0].continue_()
        await expect(page.locator("#state")).to_have_text("ready")


@pytest.mark.usefixtures("by_hand")
async def test_a_slow_rank_is_named_and_blamed_for_the_rise_of_p99(page):
    clock, seconds = Clock(), [0.05] * 4
    async with Stub(taking(clock, seconds.__getitem__)) as stub:
        async with running({"url": stub.url, "ranks": 4}, pool={"policy": "round-robin"}, clock=clock) as router:
            for start in range(64):
                if start == 20:
                    await step_after(router, 20, 20)
                    seconds[2] = 2
                await router.complete(ids(65, start), stream=True)
            await step_after(router, 64)
            await page.goto(router.admin_url)
            await expect(page.locator("#standouts li")).to_contain_text(
                ["Rank a/2 is slow: its first tokens take 2.0 s, against 50 ms on its peers; its prefill takes"]
            )
            await expect(page.locator("#warnings li")).to_contain_text(
                ["rose from 50 ms to 2.0 s. Of 11 late streams, 11 ran on rank a/2, which had 25% of all."]
            )
            await expect(page.locator("td.first-token")).to_have_text(["50 ms", "50 ms", "2 s", "50 ms"])
            await expect(page.locator("td.slowness").first).to_have_text("1\N{MULTIPLICATION SIGN}")
            await expect(page.locator("td.slowness").nth(2)).not_to_have_text("1\N{MULTIPLICATION SIGN}")
