"""The status page in Chromium."""

import asyncio
import math

import pytest
from playwright.async_api import expect

from adp_router.sim.emulator import Emulator
from tests.support.browsers import OVERFLOWS
from tests.support.routers import ids, running
from tests.support.split_stubs import NOTHING_HANDED, split_pool
from tests.support.stubs import Stub, usage
from tests.support.waiting import until

pytestmark = pytest.mark.browser

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


async def test_it_follows_the_traffic_and_a_decision_opens_into_its_explanation(page):
    async with Emulator(ranks=3, speed=math.inf) as engine:
        async with running({"url": engine.url, "cache": {"source": "probe"}}) as router:
            await page.goto(router.admin_url)
            await expect(page.locator("#decisions")).to_have_text("No request has come yet.")
            await router.admin("/v1/ranks/a/2/drain", {})
            for _ in range(2):
                reply = await router.complete(ids(65), stream=True, stream_options={"include_usage": True})
            await expect(page.locator(".readout").first).to_have_text("49%real49%predicted")
            await expect(page.locator(".readout").nth(1)).to_contain_text("median")
            await expect(page.locator("[data-rank='a/2']")).to_contain_text("drained")
            await expect(page.locator("#totals")).to_have_text("2 of 3 ranks up, 1 drained")
            await page.click(f"[data-request='{reply.headers['x-request-id']}']")
            rows = page.locator("dialog tbody tr")
            await expect(rows).to_contain_text([f"{reply.rank}chosen64", "runner-up", "excluded: drained"])
            await expect(page.locator(".replica .tag, dt:has-text('prefill'), th:text('prefill rank')")).to_have_count(
                0
            )
            await page.keyboard.press("Escape")
            await page.fill("#request-id", "../ranks")
            await page.keyboard.press("Enter")
            await expect(page.locator("dialog")).to_contain_text("No recent request has this id")


async def test_a_split_pool_shows_roles_and_both_legs_with_their_times(page, tmp_path):
    async with split_pool() as (router, prefill, _):
        paired = await router.complete(ids(65), stream=True)
        prefill.reply = NOTHING_HANDED
        await router.complete(ids(65, 2))
        await until(lambda: len(router.lines) == 2)
        await page.goto(router.admin_url)
        await expect(page.locator(".replica .tag")).to_have_text(["prefill", "decode"])
        await expect(page.locator("#pools")).to_contain_text("2 prefill, 2 decode")
        first = paired.headers["x-adp-prefill-rank"]
        await expect(page.locator("[data-request]")).to_contain_text(["no transfer", f"{first}{paired.rank}"])
        await page.screenshot(path=tmp_path / "split.png", full_page=True)
        await page.click(f"[data-request='{paired.headers['x-request-id']}']")
        await expect(page.locator("dialog p b")).to_have_text([f"Prefill on {first}.", f"Decode on {paired.rank}."])
        await expect(page.locator("dialog tbody tr")).to_contain_text(["a/", "a/", "b/", "b/"])
        await expect(page.locator("dialog tbody tr")).to_have_count(4)
        await expect(page.locator("dt")).to_contain_text(["prefill", "prefill to decode leg", "prefill to first token"])
        await page.screenshot(path=tmp_path / "legs.png")
        await page.set_viewport_size({"width": 320, "height": 800})
        assert not await page.evaluate(OVERFLOWS)


async def test_a_replica_with_two_roles_gives_each_ranks_own(page):
    async with Stub() as stub:
        endpoints = ({"url": stub.url, "replica": "r", "role": role} for role in ("prefill", "decode"))
        async with running(*endpoints) as router:
            await page.goto(router.admin_url)
            await expect(page.locator(".replica tbody tr")).to_contain_text(["a", "/0prefill", "b", "/0decode"])


async def test_it_asks_for_a_token_and_works_with_a_read_token(page):
    tokens = {"peer": ["peer"], "read": ["reader"], "admin": ["keeper"]}
    async with Stub() as stub, running(stub.url, admin={"tokens": tokens}) as router:
        await router.complete(ids(20))
        for wrong in ("wrong", "peer", "🙂"):
            await page.goto(router.admin_url)
            await page.fill("#token", wrong)
            await page.keyboard.press("Enter")
            await expect(page.locator("#token-problem")).to_contain_text("does not open")
            await expect(page.locator("main")).to_be_hidden()
        await page.fill("#token", "reader")
        await page.keyboard.press("Enter")
        await expect(page.locator("#state")).to_have_text("ready")
        await page.reload()
        await page.click("[data-request]")
        await expect(page.locator("dialog")).to_contain_text("Sent to a/0")
        assert "reader" not in page.url + await page.content()


async def test_text_stays_text(page):
    tenants = {"secret": "s" * 32, "gateway": {"tokens": ["gateway"]}}
    async with Stub() as stub, running(stub.url, pool={"model": MARKUP}, tenants=tenants) as router:
        headers = {"authorization": "Bearer gateway", "x-tenant": "<b>acme</b>", "x-request-id": MARKUP}
        await router.complete(ids(20), headers, model=MARKUP)
        await until(lambda: router.lines)
        await page.goto(router.admin_url)
        await expect(page.locator("#pools h2")).to_have_text(MARKUP)
        await page.click("td:text-is('<b>acme</b>')")
        await expect(page.locator("dd")).to_contain_text([MARKUP, "<b>acme</b>", MARKUP])
        assert await page.locator("img, dd b, td b, h2 b").count() == 0
        # Should a later change write markup after all, the browser refuses it.
        with pytest.raises(Exception, match="TrustedHTML"):
            await page.evaluate("document.body.innerHTML = '<b></b>'")
        await until(lambda: page.problems)
        page.problems.clear()


async def test_256_ranks_fit_wide_and_narrow_windows_in_both_themes(page, tmp_path):
    async with Stub() as stub:
        replicas = [{"name": f"replica-{at}", "url": stub.url, "ranks": 8} for at in range(32)]
        async with running(*replicas, health={"interval": "1s", "load_interval": "1s"}) as router:
            stub.gate.clear()
            await router.admin("/v1/ranks/replica-5/3/drain", {})
            replies = asyncio.gather(*(router.complete(ids(600, start % 40)) for start in range(100)))
            await until(lambda: stub.active == 100)
            await page.goto(router.admin_url)
            await expect(page.locator(".replica")).to_have_count(32)
            cells = await page.locator("[data-rank] b").all_text_contents()
            assert (len(cells), sum(map(int, cells))) == (256, 100)
            brightness = {}
            for theme in ("light", "dark"):
                await page.emulate_media(color_scheme=theme)
                brightness[theme] = await page.evaluate(
                    "+getComputedStyle(document.body).backgroundColor.match(/\\d+/)"
                )
                for width in (1440, 800, 320):
                    await page.set_viewport_size({"width": width, "height": 800})
                    assert not await page.evaluate(OVERFLOWS)
                    await page.screenshot(path=tmp_path / f"{theme}-{width}.png", full_page=True)
            assert brightness["dark"] < 50 < 200 < brightness["light"]
            await page.locator("[data-request] button").first.click()
            await expect(page.locator("dialog tbody tr")).to_have_count(256)
            assert not await page.evaluate(OVERFLOWS)
            stub.gate.set()
            await replies


async def test_it_warns_of_drift_of_ranks_that_are_down_and_of_a_router_that_is_gone(page, tmp_path):
    probe = {"ranks": [{"rank": 0, "matched_tokens": 64}]}
    async with Stub({"usage": usage(65, 0)}, {"/v1/probe": probe}) as stub, Stub() as other:
        async with running({"url": stub.url, "cache": {"source": "probe"}}, other.url) as router:
            await other.close()
            for start in range(20):
                await router.complete(ids(65, start))
            await page.goto(router.admin_url)
            await expect(page.locator("#warnings li")).to_contain_text(["drift", "Down in pool *: endpoint b ("])
            await page.screenshot(path=tmp_path / "warnings.png", full_page=True)
    await expect(page.locator("#state")).to_have_text("stale")
    await expect(page.locator("[data-rank]")).to_have_count(2)
