"""Finding and reading ranks on the status page: among many, with long names, and while it redraws."""

import asyncio
import math
import re

import pytest
from playwright.async_api import expect

from adp_router.sim.emulator import Emulator
from tests.support.browsers import DASH, OVERFLOWS
from tests.support.routers import ids, running
from tests.support.stubs import Stub
from tests.support.waiting import Clock, until

pytestmark = pytest.mark.browser

LONG = "llama70bprodeuwest1a7f9c6d5b4abcdef"
CUT_OFF = """[...document.querySelectorAll("#pools .card, #pools .card *")]
    .filter((node) => node.scrollWidth > node.clientWidth + 1 && node.clientWidth).map((node) => node.outerHTML)"""


async def test_one_overloaded_rank_of_256_is_named_at_the_top_and_opens_by_touch_and_keyboard(page):
    async with Stub() as stub:
        replicas = [{"name": f"r{at}", "url": stub.url, "ranks": 8} for at in range(32)]
        health = {"interval": "1s", "load_interval": "1s"}
        async with running(*replicas, health=health, trust_client_pins=True, clock=Clock()) as router:
            stub.gate.clear()
            replies = asyncio.gather(*(router.complete(ids(20), {"x-data-parallel-rank": "r30/5"}) for _ in range(20)))
            await until(lambda: stub.active == 20)
            await page.set_viewport_size({"width": 360, "height": 640})
            await page.goto(router.admin_url)
            named, dialog = page.locator("#standouts li"), page.locator("dialog")
            await expect(named).to_have_text(["Rank r30/5 is overloaded: it has 20 requests, against 0 on its peers."])
            await expect(named).to_be_in_viewport()
            await named.locator("button").tap()
            await expect(dialog).to_contain_text("requests from this router20")
            await page.tap("#close")
            cell = page.locator("[data-rank='r30/5']")
            await expect(cell.locator("small, b")).to_have_text(["/5", "20"])
            await cell.tap()
            await expect(dialog.locator("h2")).to_have_text("Rank r30/5")
            await page.keyboard.press("Escape")
            for key in ("Tab", "Enter"):
                await page.keyboard.press(key)
            await expect(dialog.locator("h2")).to_have_text("Rank r30/6")
            await page.keyboard.press("Escape")
            await page.select_option("#rank-order", "Most requests first")
            await expect(page.locator("[data-rank]").first).to_contain_text("r30/520")
            await expect(page.locator(".replica")).to_contain_text("And 224 more ranks")
            await page.fill("#rank-filter", "R17/")
            await expect(page.locator("[data-rank]")).to_contain_text([f"r17/{number}" for number in range(8)])
            await expect(page.locator("[data-rank]")).to_have_count(8)
            stub.gate.set()
            await replies


@pytest.mark.parametrize("ranks", [2, 16])
async def test_long_names_fit(page, ranks):
    async with Stub() as stub:
        shared = {"url": stub.url, "ranks": ranks, "cache": {"capacity_tokens": 128}}
        endpoints = [
            {"name": LONG + at, "replica": LONG + replica, **shared} for at, replica in ("00", "11", "2x", "3x")
        ]
        async with running(*endpoints) as router:
            await router.complete(ids(65))
            await router.admin(f"/v1/ranks/{LONG}2/1/drain", {})
            await page.goto(router.admin_url)
            await expect(page.locator(".replica .endpoint")).to_have_text([f"{LONG}2", f"{LONG}3"])
            await expect(page.locator(f"[data-rank='{LONG}3/1']")).to_contain_text("/1")
            for order in ("By replica", "Slowest first"):
                await page.select_option("#rank-order", order)
                for width in (1280, 900, 375):
                    await page.set_viewport_size({"width": width, "height": 800})
                    assert (await page.evaluate(CUT_OFF), await page.evaluate(OVERFLOWS)) == ([], False), (order, width)


async def test_a_filled_cache_and_a_cache_in_use_have_a_column_each(page):
    probe = {"ranks": [{"rank": 0, "matched_tokens": 0, "kv_usage": 0.25}]}
    async with Emulator(ranks=1, cache_blocks=8, speed=math.inf, events_port=0) as engine:
        async with Stub(routes={"/v1/probe": probe}) as stub:
            endpoints = [
                {"url": engine.url, "replica": "r", "cache": {"address": engine.events_address}},
                {"url": stub.url, "replica": "r", "cache": {"source": "probe"}},
            ]
            async with running(*endpoints, trust_client_pins=True) as router:
                await until(lambda: all(engine.subscribers))
                await router.complete(ids(65), {"x-data-parallel-rank": "a/0"})
                await page.goto(router.admin_url)
                await expect(page.locator("td.in-use")).to_have_text(["0%", "25%"])
                await expect(page.locator("td.filled")).to_have_text(["50%", DASH])
                await expect(page.locator("#pools .meter.good")).to_have_count(1)


async def test_a_drained_rank_shows_the_requests_that_it_still_has(page):
    async with Stub() as stub, running(stub.url) as router:
        stub.gate.clear()
        replies = asyncio.gather(*(router.complete(ids(20, start)) for start in range(3)))
        await until(lambda: stub.active == 3)
        await router.admin("/v1/ranks/a/0/drain", {})
        await page.goto(router.admin_url)
        await expect(page.locator("[data-rank] .state, td.requests")).to_have_text(["drained", "3"])
        await expect(page.locator("#warnings li")).to_have_count(0)
        stub.gate.set()
        await replies
        await expect(page.locator("td.requests")).to_have_text("0")


@pytest.mark.parametrize("part", ["#notes li", ".replica h3", "[data-request] button"])
async def test_a_selection_outlasts_redrawing(page, part):
    select = """(node) => getSelection().setBaseAndExtent(node.firstChild, 0, node.firstChild, 7)"""
    clock = Clock()
    async with Stub() as stub, running({"name": "replica", "url": stub.url, "ranks": 2}, clock=clock) as router:
        await router.admin("/v1/ranks/replica/1/drain", {})
        await router.complete(ids(20))
        await page.goto(router.admin_url)
        await page.locator(part).evaluate(select)
        selected = await page.evaluate("getSelection().toString()")
        await router.complete(ids(20, 2))
        clock.now_s += 30
        await expect(page.locator("#notes")).to_have_text(re.compile("for 30 s"))
        assert len(selected) == 7
        assert await page.evaluate("getSelection().toString()") == selected
