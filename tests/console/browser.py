"""Chromium on the console. playwright is imported late, since only the `dev` extra has it."""

import shutil
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import quote

import anyio

from tests.gateway.clients import TOKEN
from tests.watching import WAIT_S

_TOUCH = {"is_mobile": True, "has_touch": True}
SIZES = {
    "desktop": {"viewport": {"width": 1280, "height": 800}},
    "upright": {"viewport": {"width": 390, "height": 844}, **_TOUCH},
    "sideways": {"viewport": {"width": 844, "height": 390}, **_TOUCH},
}
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
]
_AXE = Path(__file__).parents[2] / "node_modules" / "axe-core" / "axe.min.js"
_SERIOUS_FINDINGS = """async () => {
    const { violations } = await axe.run({ preload: false, resultTypes: ["violations"] });
    return violations
        .filter(({ impact }) => impact === "serious" || impact === "critical")
        .flatMap(({ id, nodes }) => nodes.map((n) => `${id} ${n.html} ${n.failureSummary}`));
}"""
_WATCH_FOR_A_CLICK = """() => {
    window.clicked = false;
    addEventListener("click", () => { window.clicked = true }, { once: true });
}"""
_HIDE = """hidden => {
    Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
}"""


def expect(subject):
    from playwright.async_api import expect

    expect.set_options(timeout=WAIT_S * 1000)
    return expect(subject)


@asynccontextmanager
async def chromium():
    from playwright.async_api import async_playwright

    # The whole browser would start a renderer for its own window with every test.
    binary = shutil.which("chromium-headless-shell")
    assert binary, "the browser tests need chromium-headless-shell on PATH"
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=binary, args=_OFFLINE) as browser,
    ):
        yield browser


@asynccontextmanager
async def open_console(browser, url, *, size, session="s", token=TOKEN, **options):
    """An open page. It fails on any script error, breach of the policy, or request elsewhere."""
    faults, own = [], (url, f"blob:{url}")
    async with await browser.new_context(**SIZES[size], **options) as context:
        page = await context.new_page()
        page.set_default_timeout(WAIT_S * 1000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda m: "Failed to load" in m.text or faults.append(m.text))
        page.on("request", lambda r: r.url.startswith(own) or faults.append(r.url))
        await page.goto(f"{url}#session={quote(session)}")
        if token:
            await enter(page, "Token", token)
            await expect(page.locator("#app")).to_be_visible()
        yield page
    assert not faults


async def audit(page):
    """What is on show has no serious finding of axe-core's, and is no wider than the screen."""
    assert _AXE.exists(), "the browser tests need `npm install`"
    if not await page.evaluate("'axe' in window"):
        await page.evaluate(_AXE.read_text())
    assert await page.evaluate(_SERIOUS_FINDINGS) == []
    too_wide = "nodes => nodes.filter((n) => n.scrollWidth > n.clientWidth).map((n) => n.id)"
    frames = page.locator("html, header, #scroller, #requests, #timeline, #details, #sessions")
    assert await frames.evaluate_all(too_wide) == []


async def audit_each_size(page, view="Chat"):
    for size in reversed(SIZES.values()):
        await page.set_viewport_size(size["viewport"])
        await turn_to(page, view)
        await audit(page)


async def turn_to(page, view):
    """A wide screen always shows the sessions and the chat, and has no tab for them."""
    tab = page.locator("#views").get_by_text(view)
    if await tab.is_visible():
        await tab.click()
        await expect(tab).to_have_attribute("aria-pressed", "true")


async def visit(page, session):
    await page.evaluate("session => { location.hash = new URLSearchParams({ session }) }", session)
    await expect(page.locator("#title")).to_have_text(session)


async def set_hidden(page, hidden):
    """A headless browser has no background tabs, so the page is told that it is in one."""
    await page.evaluate(_HIDE, hidden)


def field(within, label):
    return within.get_by_label(label, exact=True)


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


async def click(within, name):
    """A guarded button drops a click if it has just moved. A person would then click again."""
    target = button(within, name)
    if await target.get_attribute("aria-disabled") is None:
        await target.click()
        return
    with anyio.fail_after(WAIT_S):
        await target.evaluate(_WATCH_FOR_A_CLICK)
        while not await target.page.evaluate("window.clicked"):
            await target.click()


async def enter(page, label, text):
    await field(page, label).fill(text)
    await field(page, label).press("Enter")


async def say(page, text):
    """Returns the message's place in the chat."""
    await enter(page, "Message", text)
    message = page.locator("#entries .message", has_text=text)
    await expect(message).to_be_visible()
    return message


async def middle(locator):
    box = await locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
