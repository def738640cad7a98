"""Finding a request on the status page, and reading why it went to its rank."""

import pytest
from playwright.async_api import expect

from adp_router.observe import decisions
from tests.support.routers import ids, running
from tests.support.stubs import Stub
from tests.support.waiting import until

pytestmark = pytest.mark.browser


async def search(page, text):
    await page.keyboard.press("Escape")
    await page.fill("#request-id", text)
    await page.keyboard.press("Enter")


@pytest.mark.parametrize(
    ("policy", "tag", "reason", "costs"),
    [
        ("round-robin", "rotation", "The policy has no costs, and it was next in turn.", []),
        ("threshold", "longest match", "It had the longest match, which covered more than", ["cost, requests"]),
        ("default", "best match", "It had the lowest cost. No rank held more", ["cost, seconds"]),
    ],
)
async def test_the_reason_is_the_pickers_own_and_costs_have_their_unit(page, policy, tag, reason, costs):
    async with Stub() as stub, running({"url": stub.url, "ranks": 3}, pool={"policy": policy}) as router:
        await router.complete(ids(2000))
        idle = next(name for name, rank in reversed((await router.ranks()).items()) if not rank["known_blocks"])
        await router.admin(f"/v1/ranks/{idle}/drain", {})
        await router.complete(ids(2000))
        await page.goto(router.admin_url)
        await expect(page.locator("[data-request] .tag").first).to_have_text(tag)
        await page.locator("[data-request]").first.click()
        await expect(page.locator("dialog p")).to_contain_text(reason)
        await expect(page.locator("dialog th:has-text('cost')")).to_have_text(costs)
        await expect(page.locator("dialog .tag:text('runner-up')")).to_have_count(int(policy == "default"))
        await expect(page.locator("dialog tbody tr").last).to_contain_text("excluded: drained")
        await expect(page.locator("dialog")).not_to_contain_text("Another rank held more")


async def test_a_request_is_found_by_its_short_id_and_the_clients_until_it_has_expired(page, monkeypatch):
    monkeypatch.setattr(decisions, "MAX_DECISIONS", 2)
    async with Stub() as stub, running(stub.url) as router:
        request_id = (await router.complete(ids(20), {"x-request-id": "job 7/step?1"})).headers["x-request-id"]
        await until(lambda: router.lines)
        await page.goto(router.admin_url)
        names, title = (
            (await page.text_content("[data-request] button"), "job 7/step?1"),
            page.locator("dialog[open] h2"),
        )
        for name in names:
            await search(page, name)
            await expect(title).to_have_text(f"Request {request_id}")
        for start in range(2):
            await router.complete(ids(20, start))
        for name in (*names, request_id):
            await search(page, name)
            await expect(title).to_have_text("Expired")
            await expect(page.locator("dialog p")).to_contain_text("went to a/0, ended with status 200")
