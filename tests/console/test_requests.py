"""Approvals and questions: seen in time, and never decided by accident."""

import json
import re
from functools import partial

import anyio
import pytest

from harness import Config
from harness.cli.scripted_trial import scripted_trial
from harness.events import Question
from harness.gateway import Gateway
from harness.testing import Call, shell
from tests.console.browser import (
    audit,
    audit_each_size,
    button,
    click,
    expect,
    field,
    middle,
    say,
    set_hidden,
    turn_to,
    visit,
)
from tests.gateway.asking import ASK, ask_tool
from tests.gateway.clients import TOKEN, at, on_loopback, refusal, site
from tests.watching import HOLD, codex_on, eventually, watch_of

pytestmark = [pytest.mark.anyio, pytest.mark.browser]

CLICK_WHAT_APPEARS = """() => new Promise((resolve) => {
    new MutationObserver((_, observer) => {
        const approve = document.querySelector(".card .primary");
        if (!approve) return;
        observer.disconnect();
        const click = new MouseEvent("click", { detail: 1, bubbles: true, cancelable: true });
        window.tookTheClick = approve.dispatchEvent(click);
    }).observe(document.body, { childList: true, subtree: true });
    resolve();
})"""


async def test_cancel_stays_put_while_a_request_comes_and_goes(console):
    asks = anyio.Event()
    async with site(ASK, HOLD, tools=[ask_tool(asks)]) as s, console(s.url) as page:
        await say(page, "Deploy")
        await s.event("tool.started")
        waiting = await s.say("Later", mode="followup")
        cancel = button(page, "Cancel")
        await cancel.hover()
        place = await middle(cancel)
        asks.set()
        await expect(button(page, "Approve")).to_be_enabled()
        assert await middle(cancel) == place
        await audit(page)
        await s.agent.deny("s", (await s.event("approval.requested")).request_id)
        await expect(page.locator(".card")).to_have_count(0)
        await page.mouse.click(*place)
        assert await s.settled(waiting) == ["cancelled"]


async def test_approve_stays_put_while_messages_and_requests_come_and_go(console):
    async with site(ASK, ASK, tools=[ask_tool()]) as s, console(s.url) as page:
        await say(page, "Deploy")
        approve = button(page, "Approve")
        await approve.hover()
        place = await middle(approve)
        await s.say("Later", mode="followup")
        await expect(button(page, "Cancel")).to_be_visible()
        assert await middle(approve) == place
        await s.agent.deny("s", (await s.event("approval.requested")).request_id, by="ben")
        await expect(page.locator(".card")).to_have_count(2)
        await expect(page.locator(".card").first).to_contain_text("Denied by ben")
        await page.mouse.click(*place)
        await page.mouse.move(0, 0)
        await expect(page.locator(".card")).to_have_count(1)
        await click(page, "Deny")
        assert (await s.event("approval.resolved", 2)).outcome == "denied"


async def test_a_button_that_has_just_appeared_takes_no_click(console):
    async with site(ASK, tools=[ask_tool()]) as s, console(s.url) as page:
        await page.evaluate(CLICK_WHAT_APPEARS)
        await say(page, "Deploy")
        await expect(page.locator(".tool")).to_contain_text("Waiting for a decision")
        await click(page, "Deny")
        assert (await s.event("approval.resolved")).outcome == "denied"
        assert await page.evaluate("window.tookTheClick") is False


async def test_another_sessions_request_shows_in_the_title_the_list_and_then_in_view(console):
    long = "\n\n".join(["A line."] * 100)
    async with site(long, ASK, tools=[ask_tool()]) as s, console(s.url) as page:
        await s.settled(await s.say("Talk", "other"))
        await set_hidden(page, True)
        await s.say("Deploy", "other")
        await expect(page).to_have_title("(1) s · Midturn")
        await set_hidden(page, False)
        await turn_to(page, "Sessions")
        await expect(page.locator("#inbox-list a")).to_have_text("TalkotherRun a command")
        await audit(page)
        await click(page, "1 to decide")
        await expect(page.locator(".reply")).to_be_visible()
        await page.locator("#scroller").evaluate("node => { node.scrollTop = 300 }")
        await expect(page.locator(".card")).to_be_in_viewport(ratio=1)
        await click(page, "Approve")
        await expect(page).to_have_title("Talk · Midturn")


async def test_a_late_decision_is_told_who_was_first(console):
    async def let_another_go_first(route):
        await s.agent.deny("s", (await s.event("approval.requested")).request_id, by="ben")
        await route.continue_()

    async with site(ASK, tools=[ask_tool()]) as s, console(s.url) as page:
        await page.route("**/approvals/*", let_another_go_first)
        await say(page, "Deploy")
        deadline = page.locator(".deadline")
        await expect(deadline).to_have_text(re.compile(r"Expires in \d+:\d\d"))
        await expect(deadline).not_to_have_text(await deadline.text_content())
        await click(page, "Approve")
        await expect(page.locator(".late")).to_contain_text("too late. Denied by ben.")
        await expect(page.locator("#toast")).to_be_hidden()


async def test_a_decision_shows_as_on_its_way_and_goes_once(console):
    slow = []
    async with site(ASK, tools=[ask_tool()]) as s, console(s.url) as page:
        await page.route("**/approvals/*", lambda route: slow.append(route))
        await say(page, "Deploy")
        await click(page, "Approve")
        await page.mouse.click(*await middle(button(page, "Approve")))
        await expect(page.locator(".deadline")).to_have_text("Approving…")
        await expect(button(page, "Deny")).to_be_disabled()
        await (await eventually(lambda: slow))[0].continue_()
        await expect(page.locator(".reply")).to_be_visible()
        assert (len(slow), await page.locator(".late").count()) == (1, 0)


async def test_a_decision_whose_answer_was_lost_is_not_late_for_itself(desktop):
    async def lose_the_answer(route):
        await page.route("**/status", lambda route: route.abort())
        await route.fetch()
        await route.abort()

    async with site(ASK, tools=[ask_tool()]) as s:
        await s.say("Deploy")
        await s.event("approval.requested")
        async with desktop(s.url) as page:
            await expect(button(page, "Approve")).to_be_visible()
            await page.route("**/events?*", lambda route: route.abort())
            await page.reload()
            await page.route("**/approvals/*", lose_the_answer, times=1)
            await click(page, "Approve")
            await expect(page.locator("#toast")).to_contain_text("cannot be reached")
            await click(page, "Approve")
            await expect(page.locator(".card:not(.gone)")).to_have_count(0)
            await expect(page.locator(".late")).to_have_count(0)


async def test_a_form_offers_only_its_choices_and_the_server_refuses_a_blank(desktop):
    questions = Question("day", "Day", ("Monday", "Thursday")), Question("note", "Note")
    tool = ask_tool(kind="elicitation", questions=questions, detail="")
    async with site(ASK, tools=[tool]) as s, desktop(s.url) as page:
        await say(page, "Book it")
        await expect(page.locator(".card input:visible")).to_have_count(1)
        await click(field(page, "Day").first, "Monday")
        await field(page, "Note").fill("   ")
        await click(page, "Answer")
        await expect(page.locator("#toast")).to_contain_text("The answer to 'Note' is blank")
        await audit_each_size(page)
        path = at("s", f"approvals/{(await s.event('approval.requested')).request_id}")
        other = await s.http.post(path, json={"decision": "answer", "answers": {"day": "Someday"}})
        assert refusal(other) == (422, "invalid")
        await field(page, "Note").fill("")
        await click(page, "Answer")
        assert (await s.event("approval.resolved")).answers == {"day": ["Monday"]}


async def test_a_forms_list_takes_several_choices_and_keeps_them_over_a_reload(desktop):
    teams = Question("teams", "Teams", ("Web", "API", "Docs"), type="array")
    tool = ask_tool(kind="elicitation", questions=(teams,), detail="")
    async with site(ASK, tools=[tool]) as s, desktop(s.url) as page:
        await say(page, "Book it")
        for choice in ("Web", "API", "Docs", "API"):
            await click(page, choice)
        await page.reload()
        await expect(page.locator(".card [aria-pressed=true]")).to_have_text(["Web", "Docs"])
        await click(page, "Answer")
        assert (await s.event("approval.resolved")).answers == {"teams": ["Web", "Docs"]}


async def test_an_expired_request_says_so(console):
    async with site(ASK, tools=[ask_tool()], approval_timeout_s=0.1) as s, console(s.url) as page:
        await say(page, "Deploy")
        await expect(page.locator(".request")).to_contain_text("Expired: nobody decided in time")
        await expect(page.locator(".card")).to_have_count(0)


async def test_answers_keep_their_drafts_and_focus_and_show_unless_secret(console):
    questions = Question("who", "Who?"), Question("pin", "PIN?", secret=True)
    tool = ask_tool(kind="question", questions=questions, detail="")
    async with site(Call("ask"), tools=[tool]) as s, console(s.url) as page:
        await say(page, "Log in")
        await field(page, "Who?").fill("Half a na")
        await s.say("Later", mode="followup", commands=False)  # Or it could be the secret.
        await expect(page.locator("#queue")).to_contain_text("Later")
        await expect(field(page, "Who?")).to_be_focused()
        await page.reload()
        await field(page, "PIN?").fill("swordfish")
        await visit(page, "other")
        await visit(page, "s")
        await expect(field(page, "Who?")).to_have_value("Half a na")
        await expect(field(page, "PIN?")).to_have_value("swordfish")
        assert "swordfish" not in await page.evaluate("JSON.stringify(sessionStorage)")
        await audit(page)
        await click(page, "Answer")
        await expect(page.locator(".answer")).to_have_text(["Who? Half a na", "PIN? (secret)"])


def entry(access, **path):
    return {"access": access, "path": path}


ASKED = {
    "network": {"enabled": True},
    "fileSystem": {
        "read": None,
        "write": ["/srv/<b>data</b>"],
        "globScanMaxDepth": 3,
        "entries": [
            entry("write", type="path", path="/srv/<b>data</b>"),
            entry("read", type="path", path="/a\nNo access to /b\u202e"),
            entry("deny", type="glob_pattern", pattern="**/.env"),
            entry("read", type="special", value={"kind": "root"}),
            entry("write", type="special", value={"kind": "project_roots", "subpath": ".git"}),
        ],
    },
}
LINES = [
    "Use the network",
    'Write "/srv/<b>data</b>"',
    r'Read "/a\nNo access to /b\u{202e}"',
    'No access to whatever matches "**/.env"',
    "Read the whole file system",
    """Write ".git" in the project's folders""",
    "Match patterns to a depth of 3",
]
NOT_ALL_KNOWN = [
    ASKED | {"devices": ["camera"]},
    ASKED | {"network": True},
    ASKED | {"network": {"enabled": True, "listen": [22]}},
    ASKED | {"fileSystem": {"write": "/"}},
    ASKED | {"fileSystem": {"entries": [entry("execute", type="path", path="/")]}},
    ASKED | {"fileSystem": {"entries": [entry("read", type="path", path="/a", also="/b")]}},
    ASKED | {"fileSystem": {"entries": [entry("read", type="special", value={"kind": "new"})]}},
    {},
]


async def test_permissions_show_as_lines_on_the_card_and_in_the_chat(console):
    tool = ask_tool(kind="permissions", detail=json.dumps(ASKED))
    async with site(ASK, tools=[tool]) as s, console(s.url) as page:
        await say(page, "Deploy")
        assert (await page.locator(".card pre").text_content()).split("\n") == LINES
        assert (await page.locator(".request pre").text_content()).split("\n") == LINES
        await expect(page.locator(".card pre *")).to_have_count(0)
        await audit(page)


async def test_permissions_with_a_part_that_is_not_known_show_as_they_came(desktop):
    details = [*map(json.dumps, NOT_ALL_KNOWN), "May I go on?"]
    word = "async (all) => all.map((await import('/console/permissions.js')).permissionLines)"
    async with site() as s, desktop(s.url) as page:
        assert await page.evaluate(word, details) == details


CARDS = {
    "ask for approval": ("Run this command?", "tee approved.txt", []),
    "ask to edit": ("Make this change?", "+A note", []),
    "ask for permissions": ("Grant these permissions?", "Use the network", []),
    "ask me several questions": ("The agent asks", "How large", ["Blue", "Small"]),
    "ask me a secret": ("The agent asks", "password", ["Skip"]),
    "ask for a form": ("A tool asks", "the release", ["Monday", "true"]),
}


async def test_each_card_that_codex_can_bring(desktop):
    async with (
        scripted_trial(Config()) as trial,
        watch_of(trial.agent) as r,
        Gateway(r.agent, token=TOKEN) as gateway,
        on_loopback(gateway) as url,
        desktop(url) as page,
    ):
        for phrase, (title, shown, choices) in CARDS.items():
            await visit(page, phrase)
            message = await say(page, phrase)
            card = page.locator(".card")
            await expect(card.get_by_role("heading")).to_have_text(title)
            await expect(card).to_contain_text(shown)
            await expect(message.locator(".state")).to_have_text("Seen")
            await audit_each_size(page)
            for choice in choices:
                await click(card, choice)
            await expect(card.locator("[aria-pressed=true]")).to_have_text(choices)
            await expect(card.locator("[type=password]")).to_have_count(int("secret" in phrase))
            await click(card, "Answer" if choices else "Approve")
            await r.event("approval.resolved", session=phrase)
        for phrase in CARDS:
            await r.event("receipt", session=phrase, state="answered")
        assert "Monday" in (await r.event("reply", session="ask for a form")).text
        assert (trial.folder / "approved.txt").exists()
        assert (trial.folder / ".codex" / "notes.txt").exists()


async def test_a_reason_is_sent_and_an_approval_can_last(console):
    runtime = partial(codex_on, approval_policy="untrusted")
    async with site(*[shell("touch x")] * 3, runtime=runtime) as s, console(s.url) as page:
        await say(page, "Deploy")
        reason = page.get_by_label("Reason for denying")
        await reason.fill("not yet")
        await page.reload()
        await reason.press("Enter")
        await audit_each_size(page)
        await click(page, "Deny")
        assert (await s.event("approval.resolved")).reason == "not yet"
        await s.event("approval.requested", 2)
        await page.mouse.move(0, 0)
        await expect(page.locator(".card.gone")).to_have_count(0)
        await click(page, "Allow for session")
        await s.event("run.ended")
        await expect(page.locator(".request").last).to_contain_text("Approved for this session")
        assert len(s.all("approval.requested")) == 2
