"""Chromium on the console. playwright is imported late, since only the `dev` extra has it."""

import shutil
from contextlib import asynccontextmanager

from tests.gateway.clients import TOKEN
from tests.watching import WAIT_S

DESKTOP = {"viewport": {"width": 1200, "height": 720}}
PHONE = {"viewport": {"width": 375, "height": 700}, "is_mobile": True, "has_touch": True}
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
]


def expect(locator):
    from playwright.async_api import expect

    expect.set_options(timeout=WAIT_S * 1000)
    return expect(locator)


@asynccontextmanager
async def console(url, *, token=TOKEN, device=DESKTOP, **options):
    """An open page. It fails on any script error, breach of the policy, or request elsewhere."""
    from playwright.async_api import async_playwright

    binary = shutil.which("chromium") or shutil.which("chromium-browser")
    assert binary, "the browser tests need chromium on PATH"
    faults = []
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=binary, args=_OFFLINE) as browser,
    ):
        page = await browser.new_page(**device, **options)
        page.set_default_timeout(WAIT_S * 1000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda m: "Failed to load" in m.text or faults.append(m.text))
        page.on("request", lambda r: r.url.startswith(url) or faults.append(r.url))
        await page.goto(url)
        if token:
            await enter(page, "Token", token)
            await expect(page.locator("#app")).to_be_visible()
        yield page
    assert not faults


async def enter(page, label, text):
    field = page.get_by_label(label, exact=True)
    await field.fill(text)
    await field.press("Enter")


async def say(page, text):
    """Returns the message's place in the chat."""
    await enter(page, "Message", text)
    message = page.locator("#entries .message", has_text=text)
    await expect(message).to_be_visible()
    return message


async def click(within, name):
    await within.get_by_role("button", name=name, exact=True).click()
