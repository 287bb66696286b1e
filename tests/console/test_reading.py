"""The chat: answers, tools, failures and a long past."""

from functools import partial
from pathlib import Path

import anyio
import pytest

from harness import Tool
from harness.events import Commentary, OutsideMessage, ToolEnded, ToolStarted
from harness.sessions.run import current_run
from harness.testing import Call, Fail, Gate, Say, shell
from tests.console.browser import audit, audit_each_size, button, click, expect, middle, say, visit
from tests.gateway.clients import served, site
from tests.watching import HOLD, WAIT_S, codex_on, patch, picture

pytestmark = [pytest.mark.anyio, pytest.mark.browser]

REPORT = f"""## Found it

It is **this**, see [the docs](https://example.org/docs). ![cat](https://example.org/cat.png)
<script>alert(1)</script> [run](javascript:alert(1))

```diff
-old
+new {"wide " * 60}
```

| Suite | Failed |
| --- | ---: |
| dates | 1 |
"""
SHIFT_AT_THE_TOP = """async () => {
    const [scroller, entries] = ["scroller", "entries"].map((id) => document.getElementById(id));
    const frame = () => new Promise(requestAnimationFrame);
    while (entries.querySelector(".commentary > .words")) await frame();
    const read = entries.firstChild;
    scroller.scrollTop = 0;
    const before = read.getBoundingClientRect().top;
    await frame();
    await frame();
    const shift = Math.abs(Math.trunc(read.getBoundingClientRect().top - before));
    return { turned: read !== entries.firstChild, shift };
}"""


def tool_that(act):
    async def run(_):
        await act(current_run.get())
        return "done"

    return Tool("act", "Acts.", {"type": "object"}, run)


@pytest.mark.parametrize("theme", ["light", "dark"])
async def test_markdown_is_drawn_and_can_neither_run_nor_load_anything(console, theme):
    options = {"color_scheme": theme, "permissions": ["clipboard-read", "clipboard-write"]}
    async with site(REPORT) as s, console(s.url, **options) as page:
        await say(page, "Report")
        reply = page.locator(".reply")
        await expect(reply.get_by_role("heading")).to_have_text("Found it")
        await expect(reply.get_by_role("cell")).to_have_text(["dates", "1"])
        await expect(reply.get_by_role("link")).to_have_text(["the docs", "Image: cat"])
        await expect(reply).to_contain_text("<script>alert(1)</script>")
        await expect(reply.locator(".removed")).to_have_text("-old")
        assert "monospace" in await reply.locator("pre").evaluate("n => getComputedStyle(n).font")
        await click(reply, "Copy")
        await expect(button(reply, "Copied")).to_be_visible()
        assert (await page.evaluate("navigator.clipboard.readText()")).startswith("-old\n+new")
        await audit(page)


async def test_the_agents_image_shows_and_its_other_files_are_only_saved(console):
    drawing = b"<svg xmlns='http://www.w3.org/2000/svg'><script>alert(1)</script></svg>"

    async def attach(run):
        run.attach("plot.png", "image/png", picture())
        run.attach("plot.svg", "image/svg+xml", drawing)

    async with site(Call("act"), tools=[tool_that(attach)]) as s, console(s.url) as page:
        await say(page, "Plot it")
        await expect(page.locator(".reply")).to_be_visible()
        await expect(page.locator(".attachment img")).to_have_js_property("naturalWidth", 8)
        async with page.expect_download() as download:
            await click(page.locator(".attachment", has_text="plot.svg"), "Download")
        assert Path(await (await download.value).path()).read_bytes() == drawing


async def test_a_reload_in_mid_answer_marks_the_fragment_until_it_is_whole(console):
    first, second = Gate(), Gate()
    script = [Say("One two three", gate=first), second]
    async with site(script) as s, console(s.url) as page:
        await expect(page.locator("#state")).to_have_text("Idle")
        await say(page, "Count")
        await expect(page.locator(".draft")).to_have_text("One")
        await page.reload()
        await expect(page.locator("#state")).to_have_text("Running")
        first.release()
        await expect(page.locator(".draft")).to_contain_text("A part may be missing")
        second.release()
        await expect(page.locator(".reply .prose")).to_have_text("One two three")
        await expect(page.locator(".draft")).to_have_count(0)


async def test_an_opened_tool_stays_open_and_long_texts_are_whole(console):
    long = "\n\n".join(f"Paragraph {n}. {'y' * 300}" for n in range(400))
    async with site(HOLD, long) as s, console(s.url) as page:
        await say(page, "x" * 3000 + " the end")
        await page.locator(".tool summary").click()
        s.hold.release()
        await expect(page.locator(".tool pre")).to_contain_text("held")
        await expect(page.locator(".tool pre")).to_be_visible()
        await expect(page.locator(".reply .prose p")).to_have_count(400)


async def test_another_clients_message_and_a_command_that_goes_on_are_shown_as_such(desktop):
    async def act(run):
        run.emit(OutsideMessage(id="theirs", text="<b>Use port 80</b>"))
        run.emit(ToolStarted(call="server", name="shell", detail="npm run dev"))
        run.emit(ToolEnded(call="server", name="shell", status="left_running"))

    async with site(Call("act"), tools=[tool_that(act)]) as s, desktop(s.url) as page:
        await say(page, "Serve")
        await expect(page.locator(".tool .result").last).to_contain_text("Left running")
        theirs = page.locator("li.message").last
        await expect(theirs.locator(".bubble")).to_have_text("<b>Use port 80</b>")
        await expect(theirs.locator(".receipt")).to_have_text("From another client")


async def test_an_interrupts_notice_stands_under_the_run_that_it_ended(console):
    async with site(HOLD) as s, console(s.url) as page:
        await say(page, "Old task")
        await s.hold.reached()
        await s.say("New task", mode="interrupt")
        order = ["message", "tool", "ending", "message", "reply"]
        await expect(page.locator("#entries > li")).to_have_class(order)


FAILURES = {
    "refuse this": "refuses this request",
    "overflow the context": "context window",
    "hit the usage limit": "usage limit.",
    "fail the login": "The key is not valid",
}


async def test_the_scripted_models_answers_and_failures_are_told_once_and_in_words(
    desktop, tmp_path
):
    async with served(tmp_path, "--scripted") as server, desktop(server.url) as page:
        assert '"write a report"' in server.output
        await say(page, "write a report")
        await expect(page.locator(".reply table")).to_be_visible()
        await say(page, "write a long answer")
        await expect(page.locator(".prose p", has_text="Paragraph 400 of")).to_be_in_viewport()
        for phrase, reason in FAILURES.items():
            await visit(page, phrase)
            await say(page, phrase)
            await expect(page.locator(".ending").first).to_contain_text("The run failed")
            chat = await page.locator("#entries").inner_text()
            assert "{" not in chat and chat.count(reason) == 1, chat
            await audit(page)


async def test_json_that_a_proxy_quotes_in_its_refusal_shows_as_its_sentence(desktop):
    quoted = Fail(400, '{"error": {"message": "No such model."}}', "invalid_prompt")
    async with site(quoted) as s, desktop(s.url) as page:
        await say(page, "Go")
        await expect(page.locator(".ending")).to_contain_text("(HTTP 400): No such model.")


async def test_a_paused_queue_says_why_and_is_resumed(desktop):
    gate = Gate()
    script = [gate, Fail(429, "The usage limit is reached.", "usage_limit_reached")], "Back"
    async with site(*script, runtime=codex_on) as s, desktop(s.url) as page:
        await say(page, "Work")
        await gate.reached()
        held = await s.say("Then this", mode="followup")
        gate.release()
        await expect(page.locator("#state")).to_have_text("Paused")
        await expect(page.locator("#waiting")).to_contain_text("usage limit")
        await audit_each_size(page)
        await click(page, "Resume")
        assert await s.settled(held) == ["answered"]


async def test_on_codex_an_edit_shows_its_diff_and_a_steer_cuts_an_answer_off(desktop):
    script = shell(patch("notes.txt", "a line")), Say("Wrong way round", gate=Gate()), "Right way"
    runtime = partial(codex_on, config={"features.instant_interrupt": True})
    async with site(*script, runtime=runtime) as s, desktop(s.url) as page:
        await say(page, "Go")
        await expect(page.locator(".draft")).to_have_text("Wrong")
        note = await say(page, "Turn around")
        await expect(page.locator(".reply .prose")).to_have_text("Right way")
        await expect(page.locator(".superseded .words")).to_have_text("Wrong")
        await expect(note).to_contain_text("Arrived while the model wrote")
        assert s.model.prompts[-1].user_texts == ["Go", "Turn around"]
        await page.locator(".changes summary").click()
        await expect(page.locator(".changes .added")).to_have_text("+a line")
        await audit_each_size(page)


async def test_of_10_000_events_a_few_are_drawn_and_scrolling_brings_the_rest_with_no_jump(desktop):
    async def talk(run):
        for n in range(10_000):
            run.emit(Commentary(text=f"Step {n}."))
            await anyio.lowlevel.checkpoint()

    async with site(Call("act"), tools=[tool_that(talk)]) as s:
        await s.settled(await s.say("Go"))
        async with desktop(s.url) as page:
            entries = page.locator("#entries > li")
            await expect(entries.last).to_be_in_viewport()
            await expect(entries.first).to_have_text("Step 9951.")
            await page.mouse.move(*await middle(page.locator("#scroller")))
            for step, wheel_px in (("Step 9500.", -1500), ("Step 9900.", 1500)):
                with anyio.fail_after(WAIT_S):
                    while not await page.get_by_text(step).count():
                        await page.mouse.wheel(0, wheel_px)
                await expect(entries).to_have_count(200)
            for _ in range(3):
                assert await page.evaluate(SHIFT_AT_THE_TOP) == {"turned": True, "shift": 0}
            await click(page, "↓ Newest")
            await expect(page.locator(".reply")).to_be_in_viewport()


async def test_history_shows_where_there_are_no_events(console):
    async with site("**Then**", "Now") as s:
        await s.settled(await s.say("Before the fork", "source"))
        await s.agent.fork("source", "s")
        async with console(s.url) as page:
            await expect(page.locator(".reply strong")).to_have_text("Then")
            await say(page, "After it")
            await expect(page.locator(".reply .prose")).to_have_text(["Then", "Now"])
            await expect(page.locator(".bubble")).to_have_text(["Before the fork", "After it"])
