"""The console in Chromium: `pytest -m browser`."""

from functools import partial

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from harness.gateway import Gateway
from harness.testing import Call, Gate, Say, ScriptedModel, shell
from tests.gateway.browser import PHONE, click, console, enter, expect, say
from tests.gateway.clients import TOKEN, flags_for, on_loopback, served, site
from tests.watching import HOLD, codex_on, loop_on, scripted_harness

pytestmark = [pytest.mark.anyio, pytest.mark.browser]

ESCALATED = {"sandbox_permissions": "require_escalated", "justification": "To test"}


async def left_edge(locator):
    return (await locator.bounding_box())["x"]


async def test_steer_approve_and_outlive_a_killed_server(tmp_path):
    async with ScriptedModel(shell("touch made", **ESCALATED), "The plan", "Again") as model:
        flags = flags_for(model, tmp_path)
        async with served(tmp_path, *flags) as server, console(server.url) as page:
            await say(page, "Fix it")
            card = page.get_by_role("form", name="Approval")
            await expect(card).to_contain_text("touch made")
            note = await say(page, "Plan first")
            await expect(note.locator(".receipt")).to_have_text("SteeringSent")
            await click(card, "Approve")
            await expect(note.locator(".receipt")).to_have_text("SteeredAnswered")
            await expect(note).to_contain_text("Arrived while an approval was open")
            await expect(card).to_have_count(0)
            await expect(page.locator("#state")).to_have_text("Idle")

            server.process.kill()
            await expect(page.locator("#state")).to_have_text("Connecting")
            await enter(page, "Message", "Still there?")
            await expect(page.locator("#error")).to_have_text("The server cannot be reached")
            await expect(page.get_by_label("Message", exact=True)).to_have_value("Still there?")
            async with served(tmp_path, *flags, port=server.url.rpartition(":")[2]):
                await expect(page.locator("#error")).to_have_text("")
                await click(page, "Send")
                await expect(page.locator(".reply .words")).to_have_text(["The plan", "Again"])
                await expect(page.locator("#entries .message")).to_have_count(3)
        assert (model.cwd / "made").exists()
    assert [prompt.count("Plan first") for prompt in model.prompts] == [0, 1, 1]


async def test_typing_while_the_answer_streams_cuts_it_off():
    script = Say("Wrong way round", gate=Gate()), "Right way"
    runtime = partial(codex_on, config={"features.instant_interrupt": True})
    async with site(*script, runtime=runtime) as s, console(s.url) as page:
        await say(page, "Go")
        await expect(page.locator(".draft")).to_have_text("Wrong")
        note = await say(page, "Turn around")
        await expect(page.locator(".reply .words")).to_have_text("Right way")
        await expect(page.locator(".superseded .words")).to_have_text("Wrong")
        await expect(note).to_contain_text("Arrived while the model wrote")
        assert s.model.prompts[1].user_texts == ["Go", "Turn around"]


async def test_the_timeline_sets_a_steer_against_the_tool_and_survives_a_reload():
    async with site(HOLD, runtime=codex_on) as s, console(s.url) as page:
        await say(page, "Fix it")
        await expect(page.locator(".bar.work")).to_be_visible()
        await say(page, "Plan first")
        steer = page.locator(".of-message.steer")
        await expect(steer.locator(".bar.sent")).to_be_visible()
        await expect(steer.locator(".mark.seen")).to_have_count(0)
        s.hold.release()
        await expect(page.locator("#state")).to_have_text("Idle")
        await say(page, "Another task")
        await expect(page.locator(".state.good")).to_have_count(3)
        await page.reload()
        await expect(page.locator(".state.good")).to_have_count(3)
        await expect(page.locator("#headline")).to_have_text("1 message, 1 run")
        await click(page, "Earlier activity")
        await expect(page.locator("#headline")).to_contain_text("2 messages, 1 run, 1 steered")
        shapes = [
            page.locator(".bar.work"),
            steer.locator(".bar.queued"),
            steer.locator(".bar.sent"),
            page.locator(".bar.model").nth(1),
            steer.locator(".bar.seen"),
        ]
        edges = [await left_edge(shape) for shape in shapes]
        assert edges == sorted(edges) and edges[0] < edges[-1]
        await expect(steer.locator(".outcome")).to_have_attribute("title", "Answered")


async def test_mode_switch_queue_cancel_and_stop():
    async with site(HOLD) as s, console(s.url) as page:
        task = await say(page, "Work")
        await s.event("tool.started")
        await page.get_by_label("Mode", exact=True).select_option("followup")
        first, second = await say(page, "First"), await say(page, "Second")
        queue = page.get_by_role("list", name="Waiting messages").get_by_role("listitem")
        await expect(queue).to_have_count(2)
        await expect(queue.first).to_contain_text("until this run ends")
        await queue.first.get_by_role("button").click()
        await expect(first).to_contain_text("Cancelled")
        await expect(queue).to_have_count(1)
        second_click = "node => node.dispatchEvent(new MouseEvent('click', {detail: 2}))"
        await queue.first.get_by_role("button").evaluate(second_click)
        await say(page, "Third")
        await expect(second).to_contain_text("Queued")
        await click(page, "Stop")
        await expect(task).to_contain_text("Interrupted")
        await expect(second).to_contain_text("Cancelled")
        await expect(page.locator("#stop")).to_be_disabled()
        await s.http.say("/queue collect", "console")
        await expect(page.get_by_label("Mode", exact=True)).to_have_value("collect")
        assert len(s.model.prompts) == 1


async def test_text_stays_text_in_every_place_and_a_denial_denies():
    markup = "<img src=x onerror=alert(1)><b>bold</b>"
    command = f"echo '{markup} \u202e' > made"
    script = shell(command, **ESCALATED | {"justification": markup}), markup
    runtime = partial(codex_on, approval_policy="on-request")
    async with site(*script, runtime=runtime) as s:
        await s.http.say(markup, markup, sender=markup, message_id=markup)
        async with console(s.url) as page:
            await s.http.say(markup, markup, mode="followup")
            places = "#title", "#session-list", ".sender", ".bubble", ".card p", "#queue", "#rows"
            for place in (*places, ".card pre"):
                await expect(page.locator(place).first).to_contain_text(markup)
            await expect(page.locator(".card pre")).to_contain_text("\\u{202e}")
            assert await page.locator("b, img[src=x]").count() == 0
            await click(page, "Deny")
            await expect(page.locator(".reply .words").first).to_have_text(markup)
            await expect(page.locator(".request")).to_contain_text("Denied")
            assert await page.locator("b, img[src=x]").count() == 0
        assert not (s.model.cwd / "made").exists()


async def test_a_question_keeps_its_half_typed_answer_while_events_arrive():
    options = [{"label": name, "description": name} for name in ("Green", "Blue")]
    asked = {"id": "c", "header": "Colour", "question": "Which colour?", "options": options}
    runtime = partial(codex_on, config={"features.default_mode_request_user_input": True})
    async with (
        site(Call("request_user_input", {"questions": [asked]}), runtime=runtime) as s,
        console(s.url) as page,
    ):
        await say(page, "Paint it")
        await click(page, "Blue")
        await s.http.say("Later", "console", mode="followup")
        await expect(page.locator("#queue")).to_contain_text("Later")
        await expect(page.get_by_label("Which colour?")).to_have_value("Blue")
        await click(page, "Answer")
        assert "Blue" in (await s.model.prompt(1)).tool_results[0]


async def test_the_token_is_asked_for_checked_and_forgotten():
    async with site() as s, console(s.url, token=None) as page:
        urls = []
        page.on("request", lambda request: urls.append(request.url))
        await enter(page, "Token", "wrong")
        await expect(page.get_by_role("alert")).to_contain_text("not this server")
        await enter(page, "Token", TOKEN)
        await say(page, "Hi")
        await click(page, "Forget the token")
        await expect(page.get_by_label("Token")).to_be_visible()
        assert await page.evaluate("sessionStorage.length + localStorage.length") == 0
        assert urls and not any(TOKEN in url for url in urls)


async def test_on_a_phone_in_the_dark_every_view_fits_and_sessions_stay_apart():
    key, long = "telegram:-100123/topic 7 " + "x" * 80, "y" * 300
    async with site(long) as s, console(s.url, device=PHONE, color_scheme="dark") as page:
        await expect(page.locator("body")).to_have_css("background-color", "rgb(20, 21, 26)")
        await click(page, "Sessions")
        await enter(page, "Session key", key)
        await expect(page.locator("#title")).to_have_text(key)
        await say(page, long)
        assert (await s.event("reply")).session == key
        for name, content in (("Chat", ".reply"), ("Timeline", "#chart"), ("Sessions", "nav a")):
            await click(page, name)
            await expect(page.locator(content).first).to_be_visible()
            for frame in await page.locator("html, #scroller, #timeline, #session-list").all():
                assert await frame.evaluate("node => node.scrollWidth <= node.clientWidth")
        await enter(page, "Session key", "other")
        await expect(page.locator("#welcome")).to_be_visible()
        await click(page, "Sessions")
        await page.get_by_role("link", name=key).click()
        await expect(page.locator(".reply")).to_have_text(long)


async def test_a_draft_stays_with_its_session():
    async with site() as s, console(s.url) as page:
        box = page.get_by_label("Message", exact=True)
        await box.fill("Half a thought")
        for session, draft in (("other", ""), ("console", "Half a thought")):
            await page.evaluate("session => { location.hash = `session=${session}` }", session)
            await expect(page.locator("#title")).to_have_text(session)
            await expect(box).to_have_value(draft)


async def test_it_works_under_a_prefix():
    async with scripted_harness(loop_on, "Mounted") as r, Gateway(r.agent, token=TOKEN) as gateway:
        host = Starlette(routes=[Mount("/agent", gateway)])
        async with on_loopback(host) as url, console(f"{url}/agent") as page:
            await say(page, "Hi")
            await expect(page.locator(".reply")).to_have_text("Mounted")


async def test_a_hidden_tab_gives_back_its_connection_and_catches_up():
    hide = """hidden => {
        Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    async with site("Missed") as s, console(s.url) as page:
        await expect(page.locator("#state")).to_have_text("Idle")
        await page.evaluate(hide, True)
        await s.http.open_streams_reach(0)
        await s.http.say("Meanwhile", "console", wait_s=60)
        await page.evaluate(hide, False)
        await expect(page.locator(".reply")).to_have_text("Missed")
