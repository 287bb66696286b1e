"""Many sessions, roles and tokens, and what goes on beside a chat."""

import anyio
import pytest

from harness import Profile, Role, Route
from harness.gateway.rights import Rights
from harness.gateway.tokens import NamedTokens
from harness.testing import Fail, Gate, shell
from tests.console.browser import (
    audit,
    audit_each_size,
    button,
    click,
    enter,
    expect,
    field,
    middle,
    say,
    turn_to,
)
from tests.gateway.asking import ASK, ask_tool
from tests.gateway.clients import served, site
from tests.runtimes.codex.agents import Command, family, spawn
from tests.watching import HOLD, codex_on
from tests.workspaces.repos import make_repository, sh

pytestmark = [pytest.mark.anyio, pytest.mark.browser]

TOPIC = "telegram:-1001234567890123456789/a topic with a long name/"
SHOWS_ITS_END = """node =>
    node.getBoundingClientRect().right <= node.parentNode.getBoundingClientRect().right + 1"""


async def add_sessions(s, count):
    async def add(first):
        for n in range(first, count, 50):
            await s.say("/queue collect", f"{TOPIC}{n:05}")

    async with anyio.create_task_group() as tasks:
        for first in range(50):
            tasks.start_soon(add, first)


async def test_active_sessions_come_first_and_a_new_one_only_on_purpose(console):
    async with site(HOLD, ASK, tools=[ask_tool()]) as s:
        await add_sessions(s, 150)
        await s.say("Go", "y runs")
        await s.hold.reached()
        await s.say("Go", "z asks")
        await s.event("approval.requested")
        async with console(s.url) as page:
            await turn_to(page, "Sessions")
            rows = page.locator("#session-list a")
            await expect(rows).to_contain_text(["z asksNeeds you", "y runsRunning", TOPIC])
            key = rows.nth(2).locator(".key")
            assert await key.evaluate("node => node.scrollWidth <= node.clientWidth")
            await audit(page)
            await enter(page, "Search sessions", "nothing like it")
            await expect(page.get_by_text("No session found")).to_be_visible()
            await expect(page.locator("#title")).to_have_text("s")
            await enter(page, "Search sessions", "00149 ")
            await expect(page.locator("#title")).to_have_text(f"{TOPIC}00149")
            assert await page.locator("#title").evaluate(SHOWS_ITS_END)
            await turn_to(page, "Sessions")
            await click(page, "New session")
            await enter(page, "Session key", "fresh ")
            await expect(page.locator("#title")).to_have_text("fresh")
            await say(page, "Hello")
            await s.event("reply", session="fresh")


async def test_one_session_is_found_among_10_000_by_key_and_by_state(desktop):
    async with site(HOLD) as s:
        await add_sessions(s, 10_000)
        await s.say("Go", f"{TOPIC}07777")
        async with desktop(s.url) as page:
            keys = page.locator("#session-list .key")
            await click(page, "Show more")
            await expect(keys).to_have_count(100)
            await field(page, "State").select_option("Active")
            await expect(keys).to_have_text([f"{TOPIC}07777"])
            await field(page, "State").select_option("Idle")
            await field(page, "Search sessions").fill("TOPIC 09999")
            await expect(keys).to_have_text([f"{TOPIC}09999"])


async def test_a_reading_token_shows_everything_and_no_control(console, tmp_path):
    tokens = NamedTokens(tmp_path / "tokens")
    token = tokens.create(Rights(name="viewer", read_only=True))
    async with site(ASK, tools=[ask_tool()], token_dir=tokens.folder) as s:
        await s.say("Deploy")
        await s.event("approval.requested")
        await s.say("Later", mode="followup")
        async with console(s.url, token=token) as page:
            await expect(page.locator(".card")).to_contain_text("make deploy")
            await expect(page.locator("#queue")).to_contain_text("Later")
            await audit(page)
            shown = set()
            for view in ("Details", "Sessions", "Chat"):
                await turn_to(page, view)
                shown |= set(
                    await page.locator("button:visible, textarea:visible").all_inner_texts()
                )
            views = {"Sessions", "Chat", "Timeline", "Details"}
            assert shown - views <= {"1 to decide", "Forget the token", "↓ Newest"}


async def test_a_name_a_role_and_a_profile_are_chosen_and_tokens_are_counted(console):
    team = {"roles": {"lead": Role(approves=["lead"])}, "profiles": {"docs": Profile()}}
    async with site(ASK, tools=[ask_tool()], **team) as s, console(s.url) as page:
        await turn_to(page, "Sessions")
        await click(page, "You: unnamed")
        await field(page, "Role").select_option("lead")
        await enter(page, "Your name", "ana")
        await turn_to(page, "Details")
        await click(page, "Change")
        await field(page, "Profile").select_option("docs")
        await audit(page)
        await click(page, "Save")
        await expect(field(page, "Setup")).to_contain_text("Profiledocs")
        await turn_to(page, "Chat")
        await expect(await say(page, "Deploy")).to_contain_text("ana · lead")
        await click(page, "Approve")
        await expect(page.locator(".request")).to_contain_text("Approved by ana")
        await turn_to(page, "Details")
        await expect(field(page, "Tokens").get_by_role("cell").first).to_have_text("ana")
        await audit(page)


TEAM = {
    "lead": Role(steers=["guest"], approves=["lead", "guest"]),
    "guest": Role(commands=["status", "stop", "usage"]),
}


async def test_a_role_is_chosen_before_the_first_message(console):
    async with site(roles=TEAM) as s, console(s.url) as page:
        await expect(field(page, "Choose a role to write as")).to_be_visible()
        await expect(field(page, "Message")).to_be_hidden()
        await audit(page)
        await click(page, "guest")
        await page.keyboard.type("Hi there\n")
        assert (await s.event("receipt", state="answered")).role == "guest"
        await expect(button(page, "Mode: steer")).to_be_disabled()
        await turn_to(page, "Sessions")
        await click(page, "You: guest")
        await field(page, "Role").select_option("lead")
        await click(page, "Save")
        await turn_to(page, "Chat")
        await expect(button(page, "Mode: steer")).to_be_enabled()


async def test_a_guest_is_offered_only_what_its_role_may_do(desktop, tmp_path):
    tokens = NamedTokens(tmp_path / "tokens")
    token = tokens.create(Rights(name="visitor", roles=("guest",)))
    script = ["Hm", Fail(400, "No luck", "other")], ASK
    async with site(*script, tools=[ask_tool()], roles=TEAM, token_dir=tokens.folder) as s:
        await s.settled(await s.say("Fail", role="lead"))
        await s.say("Deploy", role="lead")
        request = await s.event("approval.requested")
        await s.say("Later", role="lead", mode="followup")
        async with desktop(s.url, token=token) as page:
            offered = page.locator(":is(header, #chat) button:visible:enabled")
            await expect(page.locator(".card")).to_contain_text("Your role may not approve this.")
            await expect(page.locator("#queue")).to_contain_text("Later")
            await expect(page.locator(".state.bad")).to_have_text("Failed")
            await say(page, "Me too")
            await expect(offered).to_have_text(["Stop", "Edit", "Attach", "Send"])
            await audit_each_size(page)
            await click(page, "Stop")
            await expect(page.locator("li.stop")).to_contain_text("Cancelled: “Me too”")
            await expect(offered).to_have_text(["Attach", "Send"])
            assert (await s.agent.status("s")).approvals == (request,)


async def test_what_a_role_may_do_to_a_goal_and_a_worktree_decides_its_buttons(desktop, tmp_path):
    repo, gate = make_repository(tmp_path / "repo"), Gate()
    roles = TEAM | {"reader": Role(sandbox="read-only")}
    team = {"profiles": {"web": Profile(cwd=repo, worktree=True)}, "roles": roles}
    async with site("Done", [gate, "A step"], runtime=codex_on, **team) as s:
        await s.agent.configure("s", profile="web")
        await s.settled(await s.say("Work", role="lead"))
        await s.say("/goal Tidy up", role="lead")
        await gate.reached()
        async with desktop(s.url) as page:
            await turn_to(page, "Details")
            changes = ["Show the diff", "Undo the last run", "Sync", "Publish…"]
            expected = {"lead": ["Pause", "Clear", *changes], "reader": changes[:1], "guest": []}
            for role, labels in expected.items():
                await page.locator("#you").click()
                await field(page, "Role").select_option(role)
                async with page.expect_response(f"**/allowed?role={role}"):
                    await click(page, "Save")
                offered = page.locator("#details button:visible")
                await expect(offered).to_have_text(["Change", *labels])


async def test_a_post_that_did_not_go_out_is_listed_and_sent_again(console):
    async with site("Lost words") as s, s.agent.outbox("shop") as posts, console(s.url) as page:
        await s.say("Hi", route=Route(to="a"))
        await (await anext(posts)).give_up("the chat is gone")
        await turn_to(page, "Sessions")
        await click(page, "1 post did not go out")
        await expect(page.locator(".post")).to_contain_text("Lost wordsThe chat is gone")
        await audit(page)
        await click(page, "Send again")
        assert (await anext(posts)).text == "Lost words"


async def test_a_worktree_is_reviewed_synced_published_and_undone(desktop, tmp_path):
    repo = make_repository(tmp_path / "repo")
    profiles = {"web": Profile(cwd=repo, worktree=True, publish="echo See $MIDTURN_BRANCH")}
    async with site(shell("echo hi > made"), runtime=codex_on, profiles=profiles) as s:
        await s.agent.configure("s", profile="web")
        await s.say("Make it")
        await s.event("run.ended")
        sh(repo, "git commit -q --allow-empty -m second")
        async with desktop(s.url) as page:
            await turn_to(page, "Details")
            changes = field(page, "Changes")
            await expect(changes).to_contain_text("1 commit behind mainmade +1 \u22120")
            await audit(page)
            await click(page, "Sync")
            await expect(changes).to_contain_text("Up to date with main")
            await click(page, "Publish…")
            await enter(page, "Title", "Say hi")
            await expect(page.get_by_text("See midturn/say-hi")).to_be_visible()
            await click(page, "Show the diff")
            await expect(page.locator("dialog .added")).to_have_text("+hi")
            await audit(page)
            await click(page, "Close")
            await click(page, "Undo the last run")
            await click(page, "Undo")
            await expect(page.locator("li.notice").last).to_contain_text("- made")
            await expect(changes).to_contain_text("Nothing has changed.")
            assert await s.agent.diff("s") == ""


async def test_subagents_and_background_commands_are_listed_and_stopped(desktop):
    server, helper = Command(yield_time_ms=250), Command()
    model = family([server.call, spawn("second"), "Delegated."], [helper.call])
    async with site(default=model, runtime=codex_on) as s, desktop(s.url) as page:
        await say(page, "Go")
        await helper.started(s)
        await click(page, "1 subagent, 1 background command")
        await expect(field(page, "Subagents")).to_contain_text("helper")
        await audit_each_size(page, "Details")
        await click(page, "Stop them and the run")
        await helper.ended()
        assert server.alive()
        await click(page, "Stop everything")
        await server.ended()


async def test_a_goal_is_shown_paused_and_cleared(desktop):
    gate = Gate()
    async with site([gate, "A step"], runtime=codex_on) as s, desktop(s.url) as page:
        await enter(page, "Message", "/goal Tidy up")
        await gate.reached()
        await turn_to(page, "Details")
        goal = field(page, "Goal")
        await expect(goal).to_contain_text("Tidy upActive")
        await click(goal, "Pause")
        await expect(button(goal, "Resume")).to_be_visible()
        await click(goal, "Clear")
        await expect(goal).to_contain_text("None")


async def test_pause_takes_a_click_during_which_the_goals_turn_changes(desktop):
    gates = Gate(), Gate()
    script = [[gate, f"Step {n}"] for n, gate in enumerate(gates)]
    async with site(*script, runtime=codex_on) as s, desktop(s.url) as page:
        await enter(page, "Message", "/goal Tidy up")
        await gates[0].reached()
        await turn_to(page, "Details")
        goal = field(page, "Goal")
        await expect(button(goal, "Pause")).to_be_enabled()
        await page.mouse.move(*await middle(button(goal, "Pause")))
        await page.mouse.down()
        before = await goal.text_content()
        gates[0].release()
        await expect(goal).not_to_have_text(before)
        await page.mouse.up()
        await expect(goal).to_contain_text("Paused")


async def test_another_hosts_session_names_its_host_and_takes_a_decision(
    desktop, tmp_path, postgres_server
):
    with postgres_server.database() as database:
        flags = "--store", database, "--scripted", "--runtime", "loop"
        async with served(tmp_path, *flags) as owner, served(tmp_path, *flags) as other:
            receipt = await owner.http.say("ask for approval")
            async with desktop(other.url) as page:
                await expect(page).to_have_title("(1) ask for approval · Midturn")
                await turn_to(page, "Details")
                host = await owner.printed(r"Host: +(\S+)\n")
                await expect(field(page, "Setup")).to_contain_text(f"Host{host}")
                await click(page, "Approve")
                await expect(page.locator(".reply")).to_contain_text("My tool said: approved")
            assert (await owner.http.outcome(receipt))["state"] == "answered"
