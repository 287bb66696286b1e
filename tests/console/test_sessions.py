"""The list of sessions: their titles, their order, and what is unread."""

import re
import time

import pytest

from harness.gateway.rights import Rights
from harness.gateway.tokens import NamedTokens
from tests.console.browser import audit, enter, expect, set_hidden, turn_to, visit
from tests.gateway.clients import TOKEN, site

pytestmark = [pytest.mark.anyio, pytest.mark.browser]

ROOM = "matrix:@a-bot-with-a-long-name:example.org/!AbCdEfGhIjKlMnOpQrStUvWxYz:example.org/thread "


async def talk(s, text, session):
    receipt = await s.say(text, session)
    await s.event("run.ended", run=(await receipt.wait()).run)


def unread_titles(page):
    return page.locator("#session-list a:has(.unread) .name")


async def test_sessions_show_by_title_and_last_activity_and_are_found_by_title(
    console, monkeypatch
):
    async with site(default="Done") as s:
        with monkeypatch.context() as patched:
            patched.setattr(time, "time", lambda: 1_592_222_400.0)
            await talk(s, "Rename the package", f"{ROOM}1")
        await talk(s, "Fix the <b>login</b> " + "and more " * 20, f"{ROOM}3")
        await talk(s, "Write the docs", f"{ROOM}2")
        async with console(s.url, locale="en-US", timezone_id="UTC") as page:
            await turn_to(page, "Sessions")
            rows = page.locator("#session-list a")
            newest = re.compile(r"Write the docs.*thread 2\d\d:\d\d$")
            await expect(rows).to_contain_text([newest, "<b>login</b>", "thread 1Jun 15, 2020"])
            await expect(unread_titles(page)).to_have_count(0)
            await audit(page)
            await enter(page, "Search sessions", "RENAME")
            await expect(page.locator("#topic")).to_have_text("Rename the package")
            await expect(page).to_have_title("Rename the package · Midturn")
            await expect(page.locator(".message time")).to_have_text("Jun 15, 2020 12:00:00")
            await audit(page)


async def test_what_came_while_nobody_read_is_marked_until_it_is_read_also_in_a_new_tab(console):
    async with site(default="Done") as s, console(s.url) as page:
        await talk(s, "Here", "s")
        await expect(page.locator(".reply")).to_be_visible()
        for text in ("One", "Two"):
            await talk(s, text, text.lower())
        await expect(unread_titles(page)).to_have_text(["Two", "One"])
        await expect(page.locator("#views")).to_have_class("has-unread")
        await visit(page, "one")
        await expect(unread_titles(page)).to_have_text(["Two"])
        await set_hidden(page, True)
        await talk(s, "Again", "one")

        later = await page.context.new_page()
        await later.goto(f"{s.url}#session=s")
        await enter(later, "Token", TOKEN)
        await turn_to(later, "Sessions")
        await expect(unread_titles(later)).to_have_text(["One", "Two"])
        await audit(later)
        await set_hidden(page, False)
        await expect(unread_titles(later)).to_have_text(["Two"])


async def test_a_token_with_a_prefix_learns_nothing_of_other_sessions(desktop, tmp_path):
    tokens = NamedTokens(tmp_path / "tokens")
    token = tokens.create(Rights(name="shop", prefix="shop:"))
    async with (
        site(default="Done", token_dir=tokens.folder) as s,
        desktop(s.url, session="shop:", token=token) as page,
    ):
        await talk(s, "Salaries", "staff:1")
        await talk(s, "Opening hours", "shop:1")
        await expect(page.locator("#session-list .name")).to_have_text(["Opening hours"])
        await enter(page, "Search sessions", "salaries")
        await expect(page.get_by_text("No session found")).to_be_visible()
