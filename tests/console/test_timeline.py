"""The chart of what became of each message."""

import re
import time
from itertools import pairwise

import pytest

from harness import Role
from tests.console.browser import audit, audit_each_size, button, click, enter, expect, say, turn_to
from tests.gateway.asking import ASK, ask_tool
from tests.gateway.clients import served, site
from tests.watching import HOLD

pytestmark = [pytest.mark.anyio, pytest.mark.browser]

CLOCK = re.compile(r"\d\d:\d\d:\d\d")


async def boxes(locator):
    return await locator.evaluate_all("all => all.map((n) => n.getBoundingClientRect().toJSON())")


async def test_a_steer_is_set_against_the_tool_and_earlier_work_can_be_reached(console):
    async with site(HOLD) as s, console(s.url) as page:
        await s.say("Fix it")
        await s.hold.reached()
        note = await s.say("Plan first")
        await turn_to(page, "Timeline")
        await expect(page.locator(".of-message")).to_have_count(2)
        steer = page.locator(".of-message").last
        await expect(steer.locator(".mark.seen")).to_have_count(0)
        s.hold.release()
        await s.settled(note)
        await s.event("run.ended")
        await s.say("Another task")
        await expect(page.locator("#headline")).to_contain_text("1 message, 1 run")
        await click(page, "Earlier activity")
        await expect(page.locator("#headline")).to_contain_text("2 messages, 1 run, 1 steered")
        [tool], [seen] = await boxes(page.locator(".work")), await boxes(steer.locator(".bar.seen"))
        [waited] = await boxes(steer.locator(".bar.queued"))
        assert tool["left"] <= waited["left"] < tool["right"] <= seen["right"]
        await audit(page)


async def test_a_tool_that_awaits_a_decision_is_not_drawn_as_work(desktop):
    async with site(ASK, tools=[ask_tool()]) as s, desktop(s.url) as page:
        await say(page, "Deploy")
        await click(page, "Approve")
        await expect(page.locator("#rows .outcome")).to_be_visible()
        await expect(page.locator(".bar.run")).to_have_text("✓ Run 1")
        before, after = await boxes(page.locator(".bar.work"))
        [asking] = await boxes(page.locator(".bar.asking"))
        assert before["right"] - 3 <= asking["left"] < asking["right"] <= after["left"] + 1


async def test_hours_and_many_runs_fold_under_a_fixed_axis_with_details(console, monkeypatch):
    async with site(HOLD) as s:
        await s.say("Work")
        await s.hold.reached()
        for n in range(1, 16):
            monkeypatch.setattr(time, "time", lambda real=time.time: real() + 600)
            last = await s.say(f"Task {n}", mode="followup")
            await s.reach(last, "queued")
        s.hold.release()
        await s.settled(last)
        async with console(s.url) as page:
            await turn_to(page, "Timeline")
            await expect(page.locator("#folds .fold")).to_have_text(["10 min"] * 15)
            ticks = page.locator(".tick")
            await expect(ticks.first).to_have_text(CLOCK)
            for marks in (ticks, page.locator("#rows .arrived")):
                assert all(a["right"] <= b["left"] for a, b in pairwise(await boxes(marks)))
            row = page.locator(".of-message").last.get_by_role("button")
            await row.press("Enter")
            await expect(page.locator("#detail")).to_contain_text(re.compile(r"Task 15.*Answered"))
            await expect(row).to_be_in_viewport()
            await expect(ticks.first).to_be_in_viewport()
            await audit(page)
            await page.locator(".of-message").nth(14).get_by_role("button").click()
            await expect(page.locator("#detail")).to_contain_text("Task 14")
            [before] = await boxes(page.locator("#axis"))
            await click(page, "Zoom in")
            [after] = await boxes(page.locator("#axis"))
            assert after["width"] == pytest.approx(2 * before["width"], abs=1)


async def test_a_killed_servers_outage_is_not_work_and_its_run_has_failed(desktop, tmp_path):
    flags = "--scripted", "--runtime", "loop", "--debounce", "0"
    async with served(tmp_path, *flags) as server, desktop(server.url) as page:
        task = await say(page, "ask for approval")
        await expect(page.locator(".card")).to_be_visible()
        server.process.kill()
        await expect(page.locator("#state")).to_have_text("Connecting")
        await enter(page, "Message", "Still there? answer now")
        await expect(page.locator(".send")).to_contain_text("the server cannot be reached")
        async with served(tmp_path, *flags, port=server.url.rpartition(":")[2]):
            await expect(task).to_contain_text("Failed")
            await expect(page.locator(".reply")).to_contain_text("Still there?")
            await expect(page.locator(".card, .send")).to_have_count(0)
            # The message has a chart of its own only if it came after the recovery's end.
            if await button(page, "Earlier activity").is_enabled():
                await click(page, "Earlier activity")
            await expect(page.locator(".bar.run").first).to_have_text("✕ Run 1")
            await expect(page.locator("#troubles")).to_contain_text("the host ended during the run")
            await expect(page.locator(".bar.outage")).to_have_text("No news")
            [outage] = await boxes(page.locator(".bar.outage"))
            for work in await boxes(page.locator(".bar:is(.model, .work, .asking)")):
                assert work["right"] <= outage["left"] + 3 or work["left"] >= outage["right"] - 3
            await audit_each_size(page, "Timeline")


async def test_a_steer_that_fell_back_says_why(desktop):
    team = {"roles": {"lead": Role(), "guest": Role()}}
    async with site(HOLD, **team) as s, desktop(s.url) as page:
        await s.say("Work", role="lead")
        await s.hold.reached()
        await s.say("Me too", role="guest")
        why = "Could not steer: the run has another role"
        await expect(page.locator("#troubles")).to_have_text(f"↷ “Me too” · {why}")
        await page.locator(".of-message").last.get_by_role("button").click()
        await expect(page.locator("#detail")).to_contain_text(why)
