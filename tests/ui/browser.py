"""Headless Chromium on the local stack's Web UI."""

import os
import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def find_chromium():
    setting = os.environ.get("LONGWATCH_CHROMIUM")
    for name in [setting] if setting else _NAMES:
        if path := shutil.which(name):
            return path
    raise RuntimeError(
        f"found no {setting or 'chromium on PATH'}: install it (on Debian, `apt-get install chromium`), "
        "or set LONGWATCH_CHROMIUM to its path"
    )


@asynccontextmanager
async def open_page(width=1600, height=1600):
    executable = find_chromium()
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=executable, args=_FLAGS)
        page = await browser.new_page(viewport={"width": width, "height": height}, timezone_id="UTC")
        page.set_default_timeout(60_000)
        yield page
        await browser.close()


async def open_tab(page, name):
    await page.get_by_role("tab", name=name).click()


async def current_details(page):
    """The body of the frame in which the page renders the workflow's Markdown."""
    await open_tab(page, "User Metadata")
    body = page.frame_locator("iframe[src*='State']").locator("body")
    await body.get_by_text("State:").wait_for()
    return body
