"""Goals, on the real binary."""

import functools
import json

import pytest

from harness import Route
from harness.testing import Call, Fail, Gate, Pause, ScriptedModel, shell
from tests.runtimes.codex.agents import codex_goal, complete_goal, create_goal, status_when
from tests.watching import HOLD, codex_on, loop_on, scripted_harness, texts, watching

pytestmark = pytest.mark.anyio

DEV = Route(channel="slack", to="#dev")


@pytest.fixture
def anyio_backend():
    return "asyncio"


def kinds(r):
    return [event.kind for event in r.all("run.started")]


def notices(r):
    return [event.code for event in r.all("notice")]


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_each_turn_of_the_models_goal_is_a_run_with_its_reply(anyio_backend):
    script = create_goal(), "Planned.", "Step one.", complete_goal, "Finished."
    async with scripted_harness(codex_on, *script) as r:
        first = await r.say("Go.", sender="ana", route=DEV)
        await r.event("run.ended", 3)
        status = await r.agent.status("s")
    assert (first.reply, kinds(r)) == ("Planned.", ["turn", "agent", "agent"])
    replies = [(reply.text, len(reply.messages), reply.routes) for reply in r.all("reply")]
    assert replies == [("Planned.", 1, (DEV,)), ("Step one.", 0, (DEV,)), ("Finished.", 0, (DEV,))]
    assert [(n.code, n.routes) for n in r.all("notice")] == [
        ("goal_started", (DEV,)),
        ("goal_ended", (DEV,)),
    ]
    assert (status.state, status.goal.objective, status.goal.state) == (
        "idle",
        "Tidy up",
        "complete",
    )
    assert sum(usage.output_tokens for usage in r.all("usage")) == 5 * len(r.model.prompts) == 25


async def test_a_stop_pauses_the_goal_until_it_is_resumed():
    gate = Gate()
    async with scripted_harness(codex_on, create_goal(), "Planned.", gate, "Hello.") as r:
        await r.say("Go.")
        await gate.reached()
        report = await r.agent.stop("s")
        assert (report.was_running, report.paused_goal) == (True, "Tidy up")
        assert (await codex_goal(r))["status"] == "paused"

        # Codex would go on with an active goal after any turn.
        assert await r.settled(await r.say("Hi.")) == ["answered"]
        assert ((await r.agent.status("s")).state, len(r.model.prompts)) == ("idle", 4)

        r.model.add(complete_goal, "Finished.")
        assert "active" in (await r.say("/goal resume")).reply
        await r.event("reply", text="Finished.")


async def test_the_goal_command_sets_shows_replaces_and_clears():
    gate = Gate()
    async with scripted_harness(codex_on, [gate, "One."], default=Pause()) as r:
        assert "no goal" in (await r.say("/goal")).reply
        await r.say("/goal Paint the shed", route=DEV)
        await gate.reached()
        assert "Paint the shed" in (await r.say("/goal")).reply
        assert "Paint the shed" in (await r.say("/status")).reply

        await r.say("/goal Mow the lawn")
        gate.release()
        # A newer Codex gives the objective in an item of its own, before the call to go on.
        assert "Mow the lawn" in json.dumps((await r.model.prompt(1)).input[-2:])
        assert "Paint the shed" in json.dumps(r.model.prompts[0].input[-2:])
        assert (await r.event("reply")).routes == (DEV,)

        await r.say("/goal clear")
        await r.agent.stop("s")
        r.model.add("Hello.")
        await r.settled(await r.say("Hi."))
        assert ((await r.agent.status("s")).goal, await codex_goal(r)) == (None, None)


async def test_a_paused_goal_finishes_its_turn_and_starts_no_other():
    gate = Gate()
    async with scripted_harness(codex_on, [gate, "One."]) as r:
        await r.say("/goal Paint the shed")
        await gate.reached()
        await r.say("/goal pause")
        assert (await codex_goal(r))["status"] == "paused"
        gate.release()
        assert (await r.event("run.ended")).status == "completed"
        assert ((await r.agent.status("s")).state, len(r.model.prompts)) == ("idle", 1)


async def test_a_goals_run_takes_steers_host_tools_and_approvals():
    runtime = functools.partial(codex_on, approval_policy="on-request")
    write = shell("touch approved", sandbox_permissions="require_escalated", justification="Why")
    async with scripted_harness(runtime, "One.", HOLD, write, complete_goal, "Two.") as r:
        await r.say("/goal Paint the shed", sender="ana", route=DEV)
        await r.hold.reached()
        steer = await r.say("In blue.", sender="ben")
        await r.handed_over(steer)
        r.hold.release()
        request = await r.event("approval.requested")
        assert (request.sender, request.route) == ("ana", DEV)
        assert "not allowed" in (await r.say("/approve", sender="ben")).reply
        await r.say("/approve", sender="ana")
        assert await r.settled(steer) == ["answered"]
        assert (r.model.cwd / "approved").exists()
    assert (steer.via, steer.reply, r.model.prompts[-1].count("In blue.")) == ("steer", "Two.", 1)


async def test_the_guard_holds_in_a_goals_run():
    gate, runtime = Gate(), functools.partial(codex_on, guard=True)
    script = "One.", [gate, shell("touch edited")], complete_goal, "Fine."
    async with scripted_harness(runtime, *script) as r:
        await r.say("/queue debounce:10m")
        await r.say("/goal Paint the shed")
        await gate.reached()
        steer = await r.say("Do not edit.")
        gate.release()
        assert await r.settled(steer) == ["answered"]
        assert not (r.model.cwd / "edited").exists()


@pytest.mark.parametrize("session", ["s", "other"], ids=["followup", "slot"])
async def test_a_goal_lets_whoever_waits_go_first_and_then_goes_on(session):
    gate = Gate()
    script = [gate, "One."], "For you.", complete_goal, "Finished."
    async with scripted_harness(codex_on, *script, max_concurrent=1) as r:
        await r.say("/goal Paint the shed")
        await gate.reached()
        waiting = await r.say("Me next.", session, mode="followup")
        assert (await r.agent.status("s")).goal.state == "active"
        assert (await codex_goal(r))["status"] == "paused"
        gate.release()
        await r.event("reply", text="Finished.")
    assert (waiting.reply, kinds(r)) == ("For you.", ["agent", "turn", "agent"])
    starts_and_ends = [event.type for event in r.events if event.type.startswith("run.")]
    assert starts_and_ends[:5] == ["run.started", "run.ended"] * 2 + ["run.started"]


async def test_a_budget_ends_a_goal_that_is_held_back_at_every_turn():
    def respond(prompt):
        if prompt.count("Go.") and not prompt.tool_results:
            return create_goal(token_budget=100)(prompt)
        return f"Step {len(prompt.input)}."

    async with scripted_harness(codex_on, default=respond, max_concurrent=1) as r:
        await r.say("/goal For ever", "rival")
        await r.say("Go.")
        await r.event("notice", session="s", code="goal_ended")
        goal = (await r.agent.status("s")).goal
    assert (goal.state, goal.token_budget) == ("budget_limited", 100)
    assert 100 <= goal.tokens_used <= 130


@pytest.mark.parametrize(
    ("text", "options", "state"),
    [("Change of plan.", {"mode": "interrupt"}, "paused"), ("/new Change of plan.", {}, None)],
)
async def test_interrupt_mode_and_new_leave_no_goal_running(text, options, state):
    gate = Gate()
    async with scripted_harness(codex_on, gate, "Understood.") as r:
        await r.say("/goal Paint the shed")
        await gate.reached()
        thread = (await r.agent.status("s")).thread
        assert await r.settled(await r.say(text, **options)) == ["answered"]
        status = await r.agent.status("s")
        left = await r.agent.runtime.request("thread/goal/get", {"threadId": thread})
    assert (status.state, status.goal and status.goal.state) == ("idle", state)
    assert (left["goal"]["status"], len(r.model.prompts)) == ("paused", 2)
    assert texts(r.model.prompts[-1]) == ["Change of plan."]


async def test_a_time_limit_pauses_the_goal_with_a_notice():
    async with scripted_harness(codex_on, Pause(), run_timeout_s=1) as r:
        await r.say("/goal Paint the shed")
        assert (await r.event("run.ended")).status == "failed"
        status = await status_when(r, lambda status: status.state == "idle")
    assert (status.goal.state, notices(r)) == ("paused", ["goal_paused"])


async def test_a_failing_turn_blocks_the_goal_with_a_notice():
    async with scripted_harness(codex_on, default=Fail(500)) as r:
        await r.say("/goal Paint the shed")
        await r.event("run.ended")
        status = await r.agent.status("s")
    assert (status.state, status.goal.state, notices(r)) == ("idle", "blocked", ["goal_paused"])


@pytest.mark.parametrize("stopped", [True, False])
async def test_after_a_restart_a_goal_is_as_it_was_left(tmp_path, stopped):
    gate = Gate()
    async with ScriptedModel(gate) as model:
        async with watching(codex_on(model), state_dir=tmp_path) as r:
            await r.say("/goal Paint the shed", route=DEV)
            await gate.reached()
            if stopped:
                await r.agent.stop("s")
        if not stopped:
            model.add(complete_goal, "Finished.")
        async with watching(codex_on(model), state_dir=tmp_path) as r:
            if stopped:
                await r.settled(await r.say("Hi."))
                status = await r.agent.status("s")
                assert (status.state, status.goal.state, len(model.prompts)) == (
                    "idle",
                    "paused",
                    2,
                )
            else:
                assert (await r.event("reply", text="Finished.")).routes == (DEV,)


async def test_an_active_goal_that_nobody_knew_of_is_paused_with_a_notice(tmp_path):
    async with ScriptedModel() as model:
        async with watching(codex_on(model), state_dir=tmp_path) as r:
            await r.settled(await r.say("Hi."))
        async with watching(codex_on(model), state_dir=tmp_path) as r:
            # The thread is not loaded, so this starts nothing yet.
            goal = {"threadId": (await r.agent.status("s")).thread, "objective": "Left behind"}
            await r.agent.runtime.request("thread/goal/set", goal)
            await r.settled(await r.say("Again."))
            status = await r.agent.status("s")
    assert (status.state, status.goal.state, len(model.prompts)) == ("idle", "paused", 2)
    assert "Left behind" in r.all("notice", code="goal_paused")[0].text


@pytest.mark.slow
async def test_where_there_are_no_goals_the_chat_is_told():
    async with scripted_harness(loop_on) as r:
        assert (await r.say("/goal X")).reply == "Nothing changed: this runtime has no goals."
    runtime = functools.partial(codex_on, config={"features.goals": False})
    async with scripted_harness(runtime, default=Call("none")) as r:
        await r.say("/goal X")
        ended = await r.event("run.ended")
        assert (await r.agent.status("s")).goal.state == "paused"
    assert (ended.status, "goal" in ended.reason, r.model.prompts) == ("failed", True, [])
