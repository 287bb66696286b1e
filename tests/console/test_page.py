"""The page as a whole: its token, its address, its size, and text that must stay text."""

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from harness.gateway import Gateway
from tests.console.browser import audit, click, enter, expect, say, set_hidden, turn_to
from tests.gateway.asking import ASK, ask_tool
from tests.gateway.clients import TOKEN, on_loopback, site
from tests.watching import loop_on, scripted_harness

pytestmark = [pytest.mark.anyio, pytest.mark.browser]


async def test_the_token_is_asked_for_checked_and_forgotten(console):
    async with site() as s, console(s.url, token=None) as page:
        urls = []
        page.on("request", lambda request: urls.append(request.url))
        await enter(page, "Token", "wrong")
        await expect(page.get_by_role("alert")).to_contain_text("not this server")
        await audit(page)
        await enter(page, "Token", TOKEN)
        await say(page, "Hi")
        await turn_to(page, "Sessions")
        await click(page, "Forget the token")
        await expect(page.locator("#token")).to_be_visible()
        assert await page.evaluate("sessionStorage.length + localStorage.length") == 0
        assert urls and not any(TOKEN in url for url in urls)


async def test_text_stays_text_in_every_view_and_in_the_dark(console):
    markup = "<img src=x onerror=alert(1)><b>bold</b>" + "x" * 80
    tool = ask_tool(summary=markup, detail=f"echo '{markup} \u202e'")
    async with site(ASK, markup, tools=[tool]) as s:
        await s.say(markup, markup, sender=markup, message_id=markup)
        await s.event("approval.requested")
        await s.say(markup, markup, mode="followup")
        async with console(s.url, session=markup, color_scheme="dark") as page:
            await expect(page.locator(".card pre")).to_contain_text("\\u{202e}")
            views = {
                "Timeline": ["#rows"],
                "Sessions": ["#session-list", "#inbox"],
                "Chat": ["#title", ".sender", ".bubble", ".card p", ".card pre", "#queue"],
            }
            for view, places in views.items():
                await turn_to(page, view)
                for place in places:
                    await expect(page.locator(place).first).to_contain_text(markup[:90])
                await audit(page)
            await click(page, "Deny")
            await expect(page.locator(".reply .prose").first).to_have_text(markup)
            assert await page.locator("b, img[src=x]").count() == 0


async def test_the_chat_keeps_most_of_the_screens_height(console):
    async with site() as s, console(s.url) as page:
        await expect(page.locator("#welcome")).to_be_in_viewport(ratio=1)
        await audit(page)
        chat = await page.locator("#scroller").bounding_box()
        assert chat["height"] > 0.7 * page.viewport_size["height"]


async def test_an_error_covers_neither_the_tabs_nor_stop_nor_a_card(console):
    async with site(ASK, tools=[ask_tool()]) as s, console(s.url) as page:
        await page.route("**/approvals/*", lambda route: route.abort())
        await say(page, "Deploy")
        await click(page, "Approve")
        await expect(page.locator("#toast")).to_contain_text("The server cannot be reached")
        await audit(page)
        for each in await page.locator("#views :visible, #stop, .card pre, .card button").all():
            await each.click(trial=True)


async def test_it_works_under_a_prefix(desktop):
    async with scripted_harness(loop_on, "Mounted") as r, Gateway(r.agent, token=TOKEN) as gateway:
        host = Starlette(routes=[Mount("/agent", gateway)])
        async with on_loopback(host) as url, desktop(f"{url}/agent") as page:
            await say(page, "Hi")
            await expect(page.locator(".reply .prose")).to_have_text("Mounted")


async def test_a_hidden_tab_gives_back_its_connection_and_catches_up(desktop):
    async with site("Missed") as s, desktop(s.url) as page:
        await expect(page.locator("#state")).to_have_text("Idle")
        await set_hidden(page, True)
        await s.http.open_streams_reach(0)
        await s.http.say("Meanwhile", wait_s=60)
        await set_hidden(page, False)
        await expect(page.locator(".reply .prose")).to_have_text("Missed")
