"""Subagents and the commands that runs leave running, on the real binary."""

import functools
import os
import signal

import pytest

from harness import Route
from harness.testing import Gate, Pause, shell
from tests.runtimes.codex.agents import (
    GENERATIONS,
    Command,
    create_goal,
    family,
    spawn,
    status_when,
)
from tests.watching import codex_children, codex_on, scripted_harness

pytestmark = pytest.mark.anyio

DEV = Route(channel="slack", to="#dev")
generations = pytest.mark.parametrize("generation", GENERATIONS)


@pytest.fixture
def anyio_backend():
    return "asyncio"


def with_family(generation, *scripts, runtime=(), **options):
    codex = functools.partial(GENERATIONS[generation], **dict(runtime))
    return scripted_harness(codex, default=family(*scripts), **options)


@generations
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_subagent_that_outlives_its_parents_turn_is_listed_and_stopped(
    generation, anyio_backend
):
    command = Command()
    async with with_family(generation, [spawn(generation), "Delegated."], [command.call]) as r:
        assert await r.settled(await r.say("Go.")) == ["answered"]
        await command.started(r)
        status = await r.agent.status("s")
        assert (status.state, status.run, len(status.subagents)) == ("running", None, 1)
        assert status.subagents[0].task in (await r.say("/status")).reply

        report = await r.agent.stop("s")
        assert (report.was_running, report.stopped_subagents) == (True, status.subagents)
        assert not report.unconfirmed
        status = await r.agent.status("s")
        assert (status.state, status.subagents, status.background) == ("idle", (), ())
        await command.ended()
        assert r.agent.runtime.restarts == 0
    assert [event.kind for event in r.all("run.started")] == ["turn", "stop"]
    assert [len(event.subagents) for event in r.all("activity")][:2] == [1, 0]


@generations
async def test_a_stop_reaches_every_depth_while_the_parent_runs(generation):
    command, spawns = Command(), [spawn(generation)]
    async with with_family(generation, spawns, spawns, [command.call]) as r:
        await r.say("Go.")
        await command.started(r)
        assert "Subagents being ended (2)" in (await r.say("/stop")).reply
        await status_when(r, lambda status: status.state == "idle")
        await command.ended()


async def test_a_stop_also_ends_the_turn_that_a_subagents_unread_task_starts():
    at_work, may_follow_up = Gate(), Gate()

    def follow_up(prompt):
        return [
            may_follow_up,
            prompt.call("followup_task", {"target": "helper", "message": "More"}),
        ]

    parent = [spawn("second"), follow_up, "Delegated."]
    async with with_family("second", parent, [at_work]) as r:
        # A recent Codex reads this through a sandbox before it announces each turn.
        (r.model.cwd / "AGENTS.md").write_text("Be brief.")
        message = await r.say("Go.")
        await at_work.reached()
        may_follow_up.release()
        await r.settled(message)
        [child] = (await r.agent.stop("s")).stopped_subagents
        turns = await r.agent.runtime.request("thread/turns/list", {"threadId": child.id})
        assert [turn["status"] for turn in turns["data"]] == ["interrupted", "interrupted"]


@generations
async def test_its_tokens_count_and_its_text_is_no_answer(generation):
    gate = Gate()
    parent = [spawn(generation), "Delegated."]
    async with with_family(generation, parent, [[gate, "The child's words."]]) as r:
        await r.settled(await r.say("Go."))
        await gate.reached()
        gate.release()
        await r.event("usage", 3)
        await status_when(r, lambda status: status.state == "idle")
    assert [reply.text for reply in r.all("reply")] == ["Delegated."]
    assert "".join(delta.text for delta in r.all("text.delta")) == "Delegated."
    assert sum(usage.input_tokens for usage in r.all("usage")) == 10 * len(r.model.prompts) == 30


@generations
async def test_its_request_belongs_to_the_sender_whose_run_started_it(generation):
    gate = Gate()
    write = shell("touch approved", sandbox_permissions="require_escalated", justification="Why")
    parent, child = [spawn(generation), "Delegated.", "Hello."], [[gate, write], "Done."]
    async with with_family(
        generation, parent, child, runtime={"approval_policy": "on-request"}
    ) as r:
        await r.settled(await r.say("Go.", sender="ana", route=DEV))
        await r.settled(await r.say("Hi.", sender="ben"))
        gate.release()
        request = await r.event("approval.requested")
        assert (request.sender, request.route) == ("ana", DEV)
        assert "not allowed" in (await r.say("/approve", sender="ben")).reply
        await r.say("/approve", sender="ana")
        await status_when(r, lambda status: status.state == "idle")
        assert (r.model.cwd / "approved").exists()


async def test_a_stop_withdraws_its_request():
    write = shell("touch approved", sandbox_permissions="require_escalated", justification="Why")
    parent, asking = [spawn("first"), "Delegated."], {"approval_policy": "on-request"}
    async with with_family("first", parent, [write], runtime=asking) as r:
        await r.settled(await r.say("Go."))
        await r.event("approval.requested")
        await r.agent.stop("s")
        assert (await r.event("approval.resolved")).outcome == "withdrawn"
        assert (len(r.model.prompts), (r.model.cwd / "approved").exists()) == (3, False)


async def test_a_subagent_with_a_goal_of_its_own_is_stopped_too():
    child = [create_goal(), *["More."] * 10_000]
    async with with_family("first", [spawn("first"), "Delegated."], child) as r:
        await r.settled(await r.say("Go."))
        await r.model.prompt(8)
        await r.agent.stop("s")
        status = await r.agent.status("s")
        thread = {"threadId": next(p.subagent for p in r.model.prompts if p.subagent)}
        goal = await r.agent.runtime.request("thread/goal/get", thread)
        child = await r.agent.runtime.request("thread/read", thread)
    assert (status.state, status.goal, goal["goal"]["status"]) == ("idle", None, "paused")
    assert child["thread"]["status"]["type"] == "idle"


@pytest.mark.slow
async def test_subagents_have_a_time_limit():
    async with with_family("first", [spawn("first"), "Delegated."], [], run_timeout_s=8) as r:
        await r.say("Go.", route=DEV)
        assert (await r.event("notice", code="subagents_stopped")).routes == (DEV,)
        await status_when(r, lambda status: status.state == "idle")


async def test_a_stop_ends_the_command_that_a_finished_subagent_left():
    command = Command(yield_time_ms=250)
    async with with_family("first", [spawn("first"), "Delegated."], [command.call, "Done."]) as r:
        await r.settled(await r.say("Go."))
        status = await status_when(r, lambda status: status.background)
        assert (await r.agent.stop("s")).stopped_background == status.background
        await command.ended()


async def test_a_command_left_running_is_listed_and_ended_only_by_stop_all():
    server = Command(yield_time_ms=250)
    async with scripted_harness(codex_on, server.call, "Started.") as r:
        await r.settled(await r.say("Serve."))
        await r.say("/new")
        await r.settled(await r.say("Something else."))
        status = await r.agent.status("s")
        assert (status.state, server.marker in status.background[0].command) == ("idle", True)

        assert "until /stop all (1)" in (await r.say("/stop")).reply
        assert server.alive()
        assert "Commands being ended (1)" in (await r.say("/stop all")).reply
        await server.ended()
        await status_when(r, lambda status: status.state == "idle" and not status.background)


async def test_a_command_that_ends_by_itself_leaves_the_list():
    waits = shell("while [ ! -e done ]; do sleep .05; done", yield_time_ms=250)
    async with scripted_harness(codex_on, waits, "Started.") as r:
        await r.settled(await r.say("Serve."))
        assert (await r.agent.status("s")).background
        (r.model.cwd / "done").touch()
        await status_when(r, lambda status: not status.background)
    assert r.all("notice") == []


@pytest.mark.slow
async def test_it_keeps_its_thread_past_the_idle_time_and_then_ends_with_a_notice():
    server, runtime = Command(yield_time_ms=250), functools.partial(codex_on, idle_s=0.05)
    async with scripted_harness(
        functools.partial(runtime, background_s=2), server.call, "Started."
    ) as r:
        await r.settled(await r.say("Serve.", route=DEV))
        notice = await r.event("notice", code="background_ended")
        assert notice.at - r.all("run.ended")[0].at > 1.5
        assert (notice.routes, server.marker in notice.text) == ((DEV,), True)
        await server.ended()
        assert (await r.agent.status("s")).background == ()


async def test_what_dies_with_codex_leaves_the_status_with_a_notice():
    command = Command()
    async with with_family("first", [spawn("first"), "Delegated."], [command.call, Pause()]) as r:
        await r.settled(await r.say("Go."))
        await command.started(r)
        os.kill(codex_children()[0], signal.SIGKILL)
        await r.event("notice", code="background_ended")
        assert (await r.agent.status("s")).state == "idle"
        await command.ended()


@pytest.mark.parametrize("whose", ["its own", "a subagent's"])
async def test_a_command_that_had_to_be_approved_is_listed_too(whose):
    """Codex announces it before it has a process, and not again."""
    server = Command(yield_time_ms=250, sandbox_permissions="require_escalated", justification="?")
    scripts = [[server.call, "Started."]]
    if whose == "a subagent's":
        scripts.insert(0, [spawn("first"), "Delegated."])
    async with with_family("first", *scripts, runtime={"approval_policy": "on-request"}) as r:
        await r.say("Serve.")
        await r.agent.approve("s", (await r.event("approval.requested")).request_id)
        status = await status_when(r, lambda status: status.state == "idle")
        assert [server.marker in each.command for each in status.background] == [True]
        await r.agent.stop("s", background=whose == "its own")
        await server.ended()


@generations
async def test_what_the_model_says_as_it_spawns_one_is_no_answer(generation):
    def delegate(prompt):
        return ["I will delegate.", spawn(generation)(prompt)]

    async with with_family(generation, [delegate, "Delegated."], []) as r:
        await r.settled(await r.say("Go."))
    assert [reply.text for reply in r.all("reply")] == ["Delegated."]
