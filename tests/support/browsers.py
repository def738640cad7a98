"""The system's Chromium, which is kept from calling anywhere by itself."""

import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright

DASH = "\N{EN DASH}"
"""What the page shows for a figure that it does not know."""
OVERFLOWS = "document.documentElement.scrollWidth > innerWidth"

_FLAGS = [
    "--disable-gpu",
    "--disable-lcd-text",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@asynccontextmanager
async def chromium():
    path = shutil.which("chromium")
    assert path, "Chromium is missing; run scripts/browser/install"
    async with async_playwright() as playwright:
        async with await playwright.chromium.launch(executable_path=path, args=_FLAGS) as browser:
            yield browser
