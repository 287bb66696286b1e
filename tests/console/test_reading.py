"""The chat: answers, tools, failures and a long past."""

import time
from functools import partial
from pathlib import Path

import anyio
import pytest

from harness import Profile, Quote, Tool
from harness.events import Commentary, OutsideMessage, TextDelta, ToolEnded, ToolStarted
from harness.sessions.run import current_run
from harness.testing import Call, Fail, Gate, Say, shell
from tests.console.browser import (
    audit,
    audit_each_size,
    button,
    click,
    enter,
    expect,
    middle,
    say,
    visit,
)
from tests.gateway.clients import served, site
from tests.watching import HOLD, WAIT_S, codex_on, loop_on, patch, picture
from tests.workspaces.repos import make_repository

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
SCROLL_BY = """async (pixels) => {
    document.getElementById("scroller").scrollBy(0, pixels);
    await new Promise(requestAnimationFrame);
}"""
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


WITHOUT_DETAIL = """all => all.map((li) =>
    `${li.className}: ${li.querySelector(".bubble, .prose, .words").textContent.trim()}`)"""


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
        await expect(page.locator(".superseded .prose")).to_have_text("Wrong")
        await expect(note).to_contain_text("Arrived while the model wrote")
        assert s.model.prompts[-1].user_texts == ["Go", "Turn around"]
        await expect(page.locator(".tool summary code")).to_have_text("edit notes.txt")
        await page.locator(".changes summary").click()
        await expect(page.locator(".changes .added")).to_have_text("+a line")
        await audit_each_size(page)


async def test_a_followup_that_fails_before_it_writes_ends_below_the_run_before_it(desktop):
    gate = Gate()
    async with site([gate, "Done"], Fail(400)) as s, desktop(s.url) as page:
        await s.say("/queue followup")
        await say(page, "First")
        await say(page, "Second")
        await expect(page.locator("#queue .text")).to_have_text("Second")
        gate.release()
        await expect(page.locator(".ending")).to_contain_text("The run failed")
        assert await page.locator(".reply ~ .ending").count() == 1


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
            await page.mouse.wheel(0, -1500)
            await expect(page.locator("#newest")).to_be_visible()
            # The wheel returns before it has scrolled, so its last turn could pass for a jump.
            for step, pixels in (("Step 9500.", -1500), ("Step 9900.", 1500)):
                with anyio.fail_after(WAIT_S):
                    while not await page.get_by_text(step).count():
                        await page.evaluate(SCROLL_BY, pixels)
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


async def order_before_and_after_a_reload(page):
    await expect(page.locator("#state")).to_have_text("Idle")
    entries = page.locator("#entries > li")
    before = await entries.evaluate_all(WITHOUT_DETAIL)
    await page.reload()
    await expect(entries).to_have_count(len(before))
    assert await entries.evaluate_all(WITHOUT_DETAIL) == before
    return before


STEERS_CUT_OFF = {"features.instant_interrupt": True, "suppress_unstable_features_warning": True}
WHOLE = ["reply: First answer"]
CUT_OFF = ["superseded: First"]
INTERRUPTED = [*CUT_OFF, "ending: ■ The run was interrupted"]


@pytest.mark.parametrize(
    ("runtime", "mode", "of_a"),
    [
        (loop_on, "steer", WHOLE),
        (loop_on, "followup", WHOLE),
        (codex_on, "interrupt", INTERRUPTED),
        (partial(codex_on, config=STEERS_CUT_OFF), "steer", CUT_OFF),
    ],
)
async def test_a_message_sent_in_mid_answer_keeps_its_place(desktop, runtime, mode, of_a):
    gate = Gate()
    script = Say("First answer", gate=gate), "Second answer"
    async with site(*script, runtime=runtime) as s, desktop(s.url) as page:
        await say(page, "A")
        await expect(page.locator(".draft")).to_have_text("First")
        await s.say("B", mode=mode)
        if of_a == WHOLE:
            kinds = ["message", "draft", "message"]
            await expect(page.locator("#entries > li")).to_have_class(kinds)
            gate.release()
        await expect(page.locator(".reply .prose").last).to_have_text("Second answer")
        order = await order_before_and_after_a_reload(page)
        expected = ["message: A", *of_a, "message: B", "reply: Second answer"]
        assert [line[: len(start)] for line, start in zip(order, expected, strict=True)] == expected
        named = ["Answer to “B”"] if mode == "followup" else []
        await expect(page.locator(".answers")).to_have_text(named)


async def test_answers_below_several_messages_name_their_own_also_in_a_fork(desktop):
    async with site(HOLD, "One", "Two", "Three") as s, desktop(s.url) as page:
        await say(page, "A")
        await s.hold.reached()
        waiting = [await s.say(text, mode="followup") for text in "BC"]
        s.hold.release()
        await s.settled(*waiting)
        await s.event("run.ended", 3)
        await expect(page.locator(".answers")).to_have_text([f"Answer to “{m}”" for m in "ABC"])
        await audit_each_size(page)
        await s.agent.fork("s", "copy")
        await visit(page, "copy")
        await expect(page.locator(".answers")).to_have_text(["Answer to “A”", "Answer to “B”"])


async def test_markdown_is_drawn_while_an_answer_streams_and_after_a_stop(console):
    async with site(Say("**Bold** and more", gate=Gate())) as s, console(s.url) as page:
        await expect(page.locator("#state")).to_have_text("Idle")
        await say(page, "Go")
        await expect(page.locator(".draft strong")).to_have_text("Bold")
        await audit(page)
        await click(page, "Stop")
        await expect(page.locator(".superseded strong")).to_have_text("Bold")
        await page.reload()
        await expect(page.locator(".superseded strong")).to_have_text("Bold")


async def test_a_draft_shows_what_has_not_been_parsed_yet_on_its_last_line(desktop):
    more = anyio.Event()

    async def write(run):
        run.emit(TextDelta(text="- **One** "))
        await more.wait()
        run.emit(TextDelta(text="two"))
        await anyio.sleep_forever()

    async with site(Call("act"), tools=[tool_that(write)]) as s, desktop(s.url) as page:
        await expect(page.locator("#state")).to_have_text("Idle")
        await say(page, "Go")
        await expect(page.locator(".draft strong")).to_have_text("One")
        await page.route("**/v1/markdown", lambda route: route.abort())
        more.set()
        await expect(page.locator(".draft li")).to_have_text("One two")


async def test_a_link_to_a_file_shows_its_path(desktop):
    text = "[dates.py](/app/src/dates.py:12), [a b.md](<a b.md>) and ![plot](out/plot.png)"
    async with site(text) as s, desktop(s.url) as page:
        await say(page, "Where?")
        shown = "dates.py (/app/src/dates.py:12), a b.md and Image: plot (out/plot.png)"
        await expect(page.locator(".reply .prose")).to_have_text(shown)
        await expect(page.locator(".reply a")).to_have_count(0)


async def test_todays_times_get_their_date_when_the_day_is_over(desktop, monkeypatch):
    noon = 1_592_222_400
    monkeypatch.setattr(time, "time", lambda: float(noon))
    async with site("Hi") as s, desktop(s.url, locale="en-US", timezone_id="UTC") as page:
        await say(page, "Hello")
        for days, day in ((0, ""), (1, "Yesterday "), (2, "Jun 15 "), (300, "Jun 15, 2020 ")):
            await page.clock.set_fixed_time(noon + days * 86_400)
            await page.evaluate("dispatchEvent(new Event('resize'))")
            await expect(page.locator("#entries time")).to_have_text([f"{day}12:00:00"] * 2)


async def test_a_message_shows_its_quotes_and_a_command_its_sender(console):
    quotes = [Quote("Is it <b>down</b>?", sender="cy"), Quote("502 " * 200, sender_name="Ben")]
    async with site() as s, console(s.url) as page:
        await s.say("Why?", context=quotes)
        await s.say("/status", sender="ana")
        await expect(page.locator(".command .sender")).to_have_text("ana")
        await expect(page.locator(".quotes summary")).to_contain_text("Quote · Ben: 502")
        await audit(page)
        await page.locator(".quotes summary").click()
        await expect(page.locator(".quotes blockquote").first).to_have_text(
            "Quote · cyIs it <b>down</b>?"
        )


async def test_an_undone_run_is_marked_once_and_for_good(desktop, tmp_path):
    profiles = {"web": Profile(cwd=make_repository(tmp_path / "repo"), worktree=True)}
    script = "Kept", shell("echo hi > made"), "Made"
    async with site(*script, runtime=codex_on, profiles=profiles) as s, desktop(s.url) as page:
        await s.agent.configure("s", profile="web")
        for count, text in enumerate(("Keep this", "Make it"), 1):
            await s.say(text)
            await s.event("run.ended", count)
        await s.say("/undo")
        for _ in ("live", "reloaded"):
            undone = ["message undone", "tool undone", "reply undone"]
            await expect(page.locator("#entries > .undone")).to_have_class(undone)
            await expect(page.locator(".message").last).to_contain_text("Undone")
            await expect(page.locator("#entries")).to_contain_text("New files deleted")
            assert (await page.locator("#entries").inner_text()).count("Took back") == 1
            await page.reload()
        await audit_each_size(page)
        await expect(page.locator(".bar.run")).to_have_text("✓ Run 1, undone")
        await s.agent.fork("s", "copy")
        await visit(page, "copy")
        await expect(page.locator("#entries > .undone")).to_have_count(2)


async def test_the_scripted_model_gives_a_diff_an_undo_and_work_beside_the_run(desktop, tmp_path):
    async with served(tmp_path, "--scripted") as server, desktop(server.url) as page:
        await enter(page, "Message", "/profile worktree")
        await expect(page.locator(".command")).to_contain_text("Profile: worktree")
        await say(page, "change a file")
        await expect(page.locator(".changes .added")).to_have_text("+A note")
        await expect(page.locator(".reply")).to_be_visible()
        await expect(page.locator("#state")).to_have_text("Idle")
        await enter(page, "Message", "/undo")
        await expect(page.locator(".reply")).to_contain_text("Undone")
        await say(page, "start a server")
        await expect(page.locator("#beside")).to_have_text("1 background command")
        await say(page, "use a subagent")
        await expect(page.locator("#beside")).to_have_text("1 subagent, 1 background command")


async def test_a_review_and_a_compaction_are_named_while_they_wait_and_once_cancelled(desktop):
    async with site(Gate(), runtime=codex_on) as s, desktop(s.url) as page:
        await say(page, "Work")
        await s.say("/review the dates")
        await s.say("/compact")
        names = ["Work", "Review: the dates", "Compaction"]
        await expect(page.locator(".message .bubble")).to_have_text(names)
        await expect(page.locator("#queue .text")).to_have_text(names[1:])
        await expect(button(page.locator("#queue"), "Edit")).to_have_count(1)
        await s.agent.stop("s")
        await page.reload()
        await expect(page.locator(".message .bubble")).to_have_text(names)
        await expect(page.locator(".of-message bdi")).to_have_text(names)
        assert [item.work for item in await s.agent.history("s")] == [None, "review", "compact"]
