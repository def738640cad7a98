"""Arms and the shadow policy on the status page, in Chromium."""

import pytest
from playwright.async_api import expect

from tests.support.experimenting import CANARY, against_round_robin, reported
from tests.support.routers import running
from tests.support.stubs import Stub

pytestmark = pytest.mark.browser


async def test_it_compares_the_arms_and_a_disagreement_opens_into_its_explanation(page, tmp_path):
    async with against_round_robin(shadow="least-load") as router:
        await page.goto(router.admin_url)
        control = (await reported(router))["arms"][0]["figures"]["hit_rate"]["value"]
        row = page.locator("[data-figure=hit_rate]")
        await expect(row.first).to_contain_text(f"hit rate{100 * control:.1f}%")
        await expect(row.last.locator(".tag")).to_have_text("worse")
        await expect(page.locator(".shadow p")).to_contain_text("of 300 placements")
        for width in (320, 1280):
            await page.set_viewport_size({"width": width, "height": 800})
            assert not await page.evaluate("document.documentElement.scrollWidth > innerWidth")
            await page.screenshot(path=tmp_path / f"experiments-{width}.png", full_page=True)
        await page.locator(".shadow [data-request]").first.click()
        await expect(page.locator("dialog")).to_contain_text("The shadow policy would take")
        await expect(page.locator("dt")).to_contain_text(["arm"])


async def test_with_no_traffic_it_is_too_early_and_unequal_load_is_noted(page):
    pool = {"model": "<b>m</b>", "arms": [{**CANARY, "share": 0.05}]}
    async with Stub() as a, Stub() as b, running(a.url, b.url, pool=pool) as router:
        await page.goto(router.admin_url)
        await expect(page.locator("#experiments h2")).to_have_text("Arms of <b>m</b>")
        await expect(page.locator("[data-arm=canary] .tag")).to_have_text(["too early to tell"] * 6)
        await expect(page.locator("#experiments .warn")).to_contain_text("less traffic for each rank")
