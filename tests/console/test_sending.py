"""Messages on a network that fails, the queue, the mode and Stop."""

import io
import random

import anyio
import PIL.Image
import pytest

from harness import QueueSettings, Role, Route
from harness.testing import Fail, Gate, ScriptedModel
from tests.console.browser import (
    audit,
    audit_each_size,
    button,
    click,
    enter,
    expect,
    field,
    say,
    turn_to,
    visit,
)
from tests.gateway.asking import ASK, ask_tool
from tests.gateway.clients import TOKEN, at, flags_for, served, site
from tests.watching import HOLD, WAIT_S, eventually, picture, texts

pytestmark = [pytest.mark.anyio, pytest.mark.browser]

FOLLOWUP = QueueSettings(mode="followup", debounce_ms=0)
IN_THE_DATABASE = """([method, ...values]) => new Promise((resolve) => {
    indexedDB.open("midturn").onsuccess = ({ target }) => {
        const transaction = target.result.transaction("values", "readwrite");
        const request = transaction.objectStore("values")[method](...values);
        transaction.oncomplete = () => resolve(request.result);
    };
})"""


def png(name, data):
    return {"name": name, "mimeType": "image/png", "buffer": data}


def noise(side):
    """A picture of three bytes a pixel, which no compression makes smaller."""
    data = io.BytesIO()
    pixels = random.Random(0).randbytes(3 * side * side)
    PIL.Image.frombytes("RGB", (side, side), pixels).save(data, "PNG", compress_level=0)
    return data.getvalue()


async def large_values_reach(page, count):
    with anyio.fail_after(WAIT_S):
        while await page.evaluate(IN_THE_DATABASE, ["count"]) != count:
            await anyio.sleep(0.05)


def changes_asked_for(page):
    """Grows by the last part of the path of each request that could change a session."""
    paths = []

    def note(request):
        if request.method != "GET" and "/sessions/" in request.url:
            paths.append(request.url.rpartition("/")[2].partition("?")[0])

    page.on("request", note)
    return paths


async def test_sends_that_fail_stay_apart_and_in_order_and_arrive_once(console):
    async def lose_the_reply(route):
        await route.fetch()
        await route.abort()

    async with site(queue=FOLLOWUP) as s, console(s.url) as page:
        await page.route("**/events?*", lambda route: route.abort())
        await page.route("**/messages", lose_the_reply)
        await page.reload()
        for text in ("One", "Two", "Three"):
            await enter(page, "Message", text)
        await field(page, "Message").fill("Half of four")
        await expect(page.locator(".send").first).to_contain_text("Not confirmed, trying again")
        await audit(page)
        await page.reload()
        await expect(page.locator(".send .words")).to_have_text(["One", "Two", "Three"])
        await page.unroute_all(behavior="ignoreErrors")
        await expect(page.locator(".state.good")).to_have_count(3)
        await expect(page.locator(".send")).to_have_count(0)
        await expect(page.locator("#toast")).to_be_hidden()
        await expect(field(page, "Message")).to_have_value("Half of four")
    assert texts(s.model.prompts[-1]) == ["One", "Two", "Three"]


async def test_stop_passes_a_hanging_send_which_then_starts_nothing(console):
    hanging = []

    async with site(HOLD) as s, console(s.url) as page:
        task = await say(page, "Work")
        await s.hold.reached()
        await page.route("**/messages", lambda route: hanging.append(route), times=1)
        await enter(page, "Message", "Delete it all")
        await eventually(lambda: hanging)
        await expect(page.locator(".send")).to_contain_text("Sending…")
        await click(page, "Stop")
        await expect(task).to_contain_text("Interrupted")
        await expect(page.locator(".send")).to_contain_text("Not sent: you withdrew it")
        late = await s.http.post(at("s", "messages"), json=hanging[0].request.post_data_json)
        await hanging[0].abort()
        assert late.json()["error"]["receipt"]["state"] == "rejected"
        assert (await s.agent.status("s")).state == "idle"
    assert len(s.model.prompts) == 1


async def test_a_message_that_a_full_queue_refused_can_be_sent_later(console):
    queue = QueueSettings(mode="followup", debounce_ms=0, cap=1, drop="new")
    async with site(HOLD, queue=queue) as s, console(s.url) as page:
        await say(page, "Work")
        await s.hold.reached()
        await say(page, "Fits")
        await enter(page, "Message", "Too many")
        await expect(page.locator(".send")).to_contain_text("Not sent")
        s.hold.release()
        await expect(page.locator(".state.good")).to_have_count(2)
        await click(page, "Send again")
        await expect(page.locator(".state.good")).to_have_count(3)
    assert texts(s.model.prompts[-1]) == ["Work", "Fits", "Too many"]


async def test_arrow_keys_choose_one_mode_and_a_double_click_stops_once(console):
    async with site(HOLD) as s, console(s.url) as page:
        stops = []
        page.on("request", lambda request: "/stop" in request.url and stops.append(request))
        await say(page, "Work")
        await s.hold.reached()
        await click(page, "Mode: steer")
        await audit(page)
        for key in ("ArrowDown", "ArrowDown", "ArrowDown", "Enter"):
            await page.keyboard.press(key)
        await expect(button(page, "Mode: followup")).to_be_visible()
        assert [each.preview for each in s.all("receipt", state="handled")] == ["/queue followup"]
        await say(page, "Then this")
        await button(page, "Stop").dblclick()
        await expect(page.locator("li.stop")).to_contain_text("Cancelled: “Then this”")
        await expect(button(page, "Stop")).to_be_disabled()
        assert len(stops) == 1


async def test_waiting_rows_name_their_senders_and_can_be_edited_and_promoted(console):
    roles = {"lead": Role(), "guest": Role()}
    async with site(HOLD, roles=roles) as s, console(s.url) as page:
        await s.say("Work", role="lead")
        await s.hold.reached()
        await s.say("Typo", sender="ana", role="lead", mode="followup")
        last = await s.say("Me too", sender="ben", role="guest")
        rows = page.locator("#queue li")
        await expect(rows.first).to_contain_text("ana · lead · Waits until this run ends")
        await expect(rows.last).to_contain_text("ben · guest · Waits")
        await audit(page)
        await click(rows.first, "Edit")
        await field(page, "New text").fill("Mended")
        await click(page, "Save")
        await expect(rows.first).to_contain_text("Mended")
        for place in (rows.first, page.locator("li.message .sender").nth(1)):
            await expect(place).to_contain_text("ana · lead · edited by console")
        async with page.expect_response("**/promote"):
            await click(rows.first, "Send now")
        s.hold.release()
        await s.settled(last)
    assert texts(s.model.prompts[1]) == ["Work", "Mended"]


async def test_files_are_attached_and_a_failed_message_is_retried(console):
    files = [
        {"name": "shot.png", "mimeType": "image/png", "buffer": picture()},
        {"name": "build.log", "mimeType": "text/plain", "buffer": b"it is red"},
    ]
    async with site(["Hm", Fail(400, "No luck", "other")], "Better") as s, console(s.url) as page:
        await page.locator("#files").set_input_files(files)
        await expect(button(page, "Remove build.log")).to_be_visible()
        message = await say(page, "Look")
        await expect(message.locator(".chips")).to_have_text("build.log1 image")
        await click(message, "Retry")
        await expect(page.locator(".reply").last).to_contain_text("Better")
    assert s.model.prompts[0].images and s.model.prompts[0].count("build.log")


async def test_a_draft_stays_with_its_session_and_over_a_reload(console):
    async with site() as s, console(s.url) as page:
        await field(page, "Message").fill("Half a thought")
        await visit(page, "other")
        await expect(field(page, "Message")).to_have_value("")
        await page.reload()
        await expect(page.locator("#title")).to_have_text("other")
        await visit(page, "s")
        await expect(field(page, "Message")).to_have_value("Half a thought")


async def test_a_stop_outlasts_a_killed_server_and_ends_what_was_queued(desktop, tmp_path):
    gate = Gate()
    async with ScriptedModel([gate, "Cut off"], default=[Gate(), "It ran"]) as model:
        flags = flags_for(model, tmp_path)
        async with served(tmp_path, *flags) as first, desktop(first.url) as page:
            await say(page, "Work")
            await gate.reached()
            queued = await first.http.say("Delete it all", mode="followup")
            await expect(page.locator("#queue")).to_contain_text("Delete it all")
            first.process.kill()
            await first.exit_status()
            await click(page, "Stop")
            await expect(page.locator("#stops")).to_contain_text("not confirmed, trying again")
            async with served(tmp_path, *flags, port=first.url.rpartition(":")[2]) as second:
                outcome = await second.http.outcome(queued)
                assert outcome["code"] == "stopped"
                await expect(page.locator("#stops")).to_be_empty()


async def test_an_unconfirmed_stop_stays_in_view_and_goes_before_all_else(desktop):
    async with site(ASK, tools=[ask_tool()], queue=FOLLOWUP) as s, desktop(s.url) as page:
        await say(page, "Deploy")
        queued = await s.say("Delete it all")
        await expect(button(page, "Approve")).to_be_enabled()
        asked = changes_asked_for(page)
        await page.route("**/stop?*", lambda route: route.abort())
        await click(page, "Stop")
        await click(page, "Approve")
        await enter(page, "Message", "Start over")
        await expect(page.locator(".send")).to_contain_text("Waits for what came before it")
        await visit(page, "other")
        await page.reload()
        warning = page.locator("#stops")
        await expect(warning).to_contain_text("The stop of “s” is not confirmed")
        await audit_each_size(page, "Details")
        await expect(warning).to_be_in_viewport(ratio=1)
        assert set(asked) == {"stop"}
        await page.unroute_all(behavior="ignoreErrors")
        await expect(warning).to_be_empty()
        await visit(page, "s")
        await expect(page.locator("li.stop")).to_contain_text("Cancelled: “Delete it all”")
        await s.event("reply")
        assert await s.settled(queued) == ["cancelled"]
    assert texts(s.model.prompts[-1])[-1] == "Start over"
    assert not s.model.prompts[-1].count("Delete it all")


async def test_a_stop_waits_for_a_new_token_and_can_be_given_up(desktop):
    refusal = {"error": {"code": "unauthorized", "message": "wrong token"}}
    async with site(HOLD) as s, desktop(s.url) as page:
        task = await say(page, "Work")
        await s.hold.reached()
        await page.route("**/stop?*", lambda route: route.abort())
        await click(page, "Stop")
        await enter(page, "Message", "Go on after all")
        await click(page, "Give up")
        await expect(page.locator("#entries .message")).to_have_count(2)
        await page.unroute_all(behavior="ignoreErrors")
        await page.route("**/stop?*", lambda r: r.fulfill(status=401, json=refusal), times=1)
        assert (await s.agent.status("s")).state == "running"
        await click(page, "Stop")
        await enter(page, "Token", TOKEN)
        await expect(task).to_contain_text("Interrupted")


async def test_a_session_that_cannot_be_read_can_be_stopped(desktop):
    async with site(HOLD) as s, desktop(s.url) as page:
        work = await s.say("Work", "other")
        await s.hold.reached()
        await page.route("**/v1/sessions/other/*", lambda route: route.abort())
        await visit(page, "other")
        await click(page, "Stop")
        await expect(page.locator("#stops")).to_contain_text("is not confirmed")
        await page.unroute_all(behavior="ignoreErrors")
        assert await s.settled(work) == ["interrupted"]


async def test_unsent_messages_and_drafts_keep_their_files_over_a_reload(desktop):
    async with site(queue=FOLLOWUP) as s, desktop(s.url, session="other") as page:
        await page.route("**/messages", lambda route: route.abort())
        await enter(page, "Message", "Elsewhere")
        await visit(page, "s")
        await enter(page, "Message", "A text")
        await page.locator("#files").set_input_files(png("large.png", noise(1250)))
        await enter(page, "Message", "An image")
        await expect(page.locator(".send")).to_have_count(2)
        await page.locator("#files").set_input_files(png("draft.png", noise(100)))
        await field(page, "Message").fill("A draft")
        await large_values_reach(page, 2)
        await page.reload()
        await expect(page.locator(".send .bubble")).to_have_text(["A text", "An imagelarge.png"])
        await expect(button(page, "Remove draft.png")).to_be_visible()
        await page.unroute_all(behavior="ignoreErrors")
        await field(page, "Message").press("Enter")
        await expect(page.locator(".state.good")).to_have_count(3)
        await s.event("reply", session="other")
        await large_values_reach(page, 0)
        last = [each for each in s.model.prompts if each.count("A draft")][-1]
    assert (texts(last), len(last.images)) == (["A text", "An image", "A draft"], 2)


async def test_files_go_with_the_token_or_with_age_and_a_loss_is_told(desktop):
    async with site() as s, desktop(s.url) as page:
        await page.route("**/messages", lambda route: route.abort())
        await page.locator("#files").set_input_files(png("sent.png", noise(100)))
        await enter(page, "Message", "Look")
        await expect(page.locator(".send")).to_be_visible()
        await page.locator("#files").set_input_files(png("draft.png", noise(100)))
        await large_values_reach(page, 2)
        await page.evaluate(IN_THE_DATABASE, ["clear"])
        await page.evaluate(IN_THE_DATABASE, ["put", "Of a closed tab", "1000000000000 0.5"])
        await page.reload()
        await expect(page.locator(".send")).to_contain_text("LookNot sent: the browser has lost")
        await expect(page.locator("#toast")).to_contain_text("has lost this draft")
        await large_values_reach(page, 0)
        await page.locator("#files").set_input_files(png("private.png", noise(100)))
        await enter(page, "Message", "Private")
        await large_values_reach(page, 1)
        await click(page, "Forget the token")
        await expect(page.locator("#token")).to_be_visible()
        assert await page.evaluate("sessionStorage.length") == 0
        assert await page.evaluate(IN_THE_DATABASE, ["count"]) == 0


async def test_a_refused_message_is_edited_in_the_composer(console):
    async with site() as s, console(s.url) as page:
        files = [png("broken.png", b"not a picture"), png("good.png", picture())]
        await page.locator("#files").set_input_files(files)
        await enter(page, "Message", "Look at these")
        await expect(page.locator(".send")).to_contain_text("Not sent")
        await audit(page)
        await click(page, "Edit")
        await expect(page.locator(".send")).to_have_count(0)
        await click(page, "Remove broken.png")
        await page.keyboard.type(" now")
        await page.keyboard.press("Enter")
        await s.event("reply")
    [prompt] = s.model.prompts
    assert (texts(prompt), len(prompt.images)) == (["Look at these now"], 1)


async def test_after_new_and_after_a_mode_the_keys_go_to_the_composer(console):
    async with site() as s, console(s.url) as page:
        await turn_to(page, "Sessions")
        await click(page, "New session")
        await page.keyboard.type("fresh\nFix the login page\n")
        await s.event("reply", session="fresh")
        await click(page, "Mode: steer")
        await page.keyboard.type("\nAnd the tests\n")
        await s.event("reply", 2, session="fresh")
        assert await s.agent.sessions() == ["fresh"]
        await page.go_back()
        await expect(page.locator("#title")).to_have_text("s")
    assert texts(s.model.prompts[-1]) == ["Fix the login page", "And the tests"]


async def test_a_message_overtakes_neither_a_mode_nor_a_cancel(desktop):
    slow = []
    async with site(HOLD) as s, desktop(s.url) as page:
        await say(page, "Work")
        await s.hold.reached()
        await page.route("**/messages", lambda route: slow.append(route), times=1)
        await click(page, "Mode: steer")
        await page.locator(".choice", has=page.get_by_text("followup", exact=True)).click()
        await enter(page, "Message", "Afterwards")
        await expect(button(page, "Mode: followup…")).to_be_visible()
        await expect(page.locator(".send").last).to_contain_text("Waits for what came before it")
        await (await eventually(lambda: slow)).pop().continue_()
        await expect(page.locator("#queue")).to_contain_text("Afterwards")
        assert [each.mode for each in (await s.agent.status("s")).waiting] == ["followup"]

        await page.route("**/messages/*", lambda route: slow.append(route))
        await click(page, "Cancel")
        await expect(button(page, "Cancel")).to_have_attribute("aria-busy", "true")
        await click(page, "Cancel")
        await enter(page, "Message", "Instead")
        await expect(page.locator(".send")).to_contain_text("Waits for what came before it")
        [cancel] = slow
        await cancel.continue_()
        await s.event("receipt", preview="Instead")
        assert [each.preview for each in (await s.agent.status("s")).waiting] == ["Instead"]


async def test_a_chats_session_says_that_its_room_will_not_see_the_message(desktop):
    route = Route(channel="slack", to="C1")
    async with (
        site("To the room", "To the console", "To the room again") as s,
        s.agent.outbox("slack", channel="slack") as posts,
        desktop(s.url) as page,
    ):
        note = page.locator("#room-note")
        await expect(note).to_be_hidden()
        await s.settled(await s.say("Hi", route=route))
        await expect(note).to_contain_text("will not appear in this session\u2019s Slack chat")
        await audit_each_size(page)
        await expect(await say(page, "From here")).to_contain_text("Answered")
        await s.say("Hi again", route=route)
        for text in ("To the room", "To the room again"):
            post = await anext(posts)
            assert post.text == text
            await post.ack()
        await visit(page, "other")
        await expect(note).to_be_hidden()
