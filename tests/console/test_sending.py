"""Messages on a network that fails, the queue, the mode and Stop."""

import pytest

from harness import QueueSettings, Role
from harness.testing import Fail
from tests.console.browser import audit, button, click, enter, expect, field, say, visit
from tests.gateway.clients import at, site
from tests.watching import HOLD, eventually, picture, texts

pytestmark = [pytest.mark.anyio, pytest.mark.browser]

FOLLOWUP = QueueSettings(mode="followup", debounce_ms=0)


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
