import pytest
from playwright.async_api import expect

from tests.support.browsers import chromium
from tests.support.waiting import PATIENCE_S

expect.set_options(timeout=1000 * PATIENCE_S)


@pytest.fixture
async def page():
    """Fails the test if the page throws, breaks its security policy, or asks anyone but the router for anything."""
    problems, origins = [], set()
    async with chromium() as browser:
        page = await browser.new_page(viewport={"width": 1280, "height": 800}, has_touch=True)
        page.set_default_timeout(1000 * PATIENCE_S)
        page.on("pageerror", problems.append)
        page.on("console", lambda line: "Failed to load resource" in line.text or problems.append(line.text))
        page.on("request", lambda request: origins.add(request.url.split("/")[2]))
        page.problems = problems
        yield page
    assert not problems
    assert len(origins) == 1
