"""Roles on the real binary: a guest's run writes nothing, by any way."""

import os
import re
import signal
from dataclasses import replace

import pytest

from harness import Role, Tool
from harness.testing import Call, Fail, Gate, ScriptedModel, shell
from protocol import connect
from protocol.transports.websocket import websocket
from tests.runtimes.codex.agents import (
    GENERATIONS,
    complete_goal,
    create_goal,
    family,
    spawn,
    status_when,
)
from tests.runtimes.codex.hosts import answered, host, notices, on_asyncio, one_host, writes
from tests.runtimes.remote.network import TOKEN, codex_at, served
from tests.watching import codex_children, eventually, scripted_harness, texts, watching

pytestmark = on_asyncio

ROLES = {"lead": Role(), "guest": Role(sandbox="read-only")}
ESCALATED = {"sandbox_permissions": "require_escalated", "justification": "Why"}


def files(r):
    """Without the folders that a sandbox makes for a moment."""
    return sorted(path.name for path in r.model.cwd.glob("[!.]*"))


def begins_goals_turn(prompt):
    return "<codex_internal_context" in str(prompt.input[-1])


@pytest.mark.slow
@pytest.mark.parametrize("first", ROLES)
async def test_roles_alternate_on_one_thread_also_after_failed_turns_and_a_restart(first):
    order = sorted(ROLES, key=lambda role: role != first)
    async with ScriptedModel() as model:
        async with host(model, roles=ROLES) as r:
            for role in order:
                await writes(r, f"{role}-1", role=role)
            for failing, role in zip(order[::-1], order, strict=True):
                model.add(Fail(500))
                assert await r.settled(await r.say("fail", role=failing)) == ["failed"]
                await writes(r, f"{role}-2", role=role)
        async with host(model, roles=ROLES) as r:
            for role in order:
                await writes(r, f"{role}-3", role=role)
        assert files(r) == ["lead-1", "lead-2", "lead-3"]
    assert texts(model.prompts[-1]) == ["write"] * 6  # Neither role steers the other.


async def test_a_review_a_goal_and_a_subagent_have_their_runs_sandbox():
    async with one_host(roles=ROLES) as r:
        await answered(r, "hello", role="lead")
        r.model.add(shell("touch review"), "Fine.")
        await r.say("/review Look.", role="guest")
        await r.event("run.ended", 2)
        await answered(r, "hello", role="lead")
        r.model.add("Step.", shell("touch goal"), complete_goal)
        await r.say("/goal Write.", role="guest")
        await r.event("notice", code="goal_ended")
        await answered(r, "hello", role="lead")
        r.model.default = family([spawn("second"), "Delegated."], [shell("touch child"), "Done."])
        await answered(r, "delegate", role="guest")
        await eventually(lambda: any(p.subagent and p.tool_results for p in r.model.prompts))
        assert files(r) == []
    refused = {text for p in r.model.prompts for text in p.tool_results if "Read-only" in text}
    assert len(refused) == 3


async def test_a_guests_message_in_a_leads_goal_gets_a_run_of_its_own():
    gate = Gate()

    def respond(prompt):
        if "A guest asks." in str(prompt.input[-1]) and prompt.input[-1].get("role") == "user":
            return shell("touch guests")
        if begins_goals_turn(prompt) and prompt.count("A guest asks."):
            return [shell("touch leads"), complete_goal(prompt)]
        return "OK"

    async with one_host(roles=ROLES) as r:
        r.model.add([gate, "Step."])
        r.model.default = respond
        await r.say("/goal Tidy up.", role="lead")
        await gate.reached()
        guests = await r.say("A guest asks.", role="guest")
        gate.release()
        assert await r.settled(guests) == ["answered"]
        await r.event("notice", code="goal_ended")
        await status_when(r, lambda status: status.state == "idle")
        assert files(r) == ["leads"]
    assert any("Read-only" in text for text in r.model.prompts[-1].tool_results)


@pytest.mark.parametrize("last", ["OK", Fail(500)], ids=["answered", "failed"])
async def test_a_terminal_that_the_lead_left_open_is_ended_for_a_guest(last):
    def type_in(name):
        def call(prompt):
            terminal = int(re.search(r"session ID (\d+)", prompt.tool_results[0])[1])
            keys = {"session_id": terminal, "chars": f"touch {name}\n", "yield_time_ms": 250}
            return Call("write_stdin", keys)

        return call

    async with one_host({"sandbox": "danger-full-access"}, roles=ROLES) as r:
        r.model.add(shell("sh", tty=True, yield_time_ms=250), "Open.", type_in("leads"), last)
        await answered(r, "open", role="lead")
        await r.settled(await r.say("type", role="lead"))
        await eventually(lambda: files(r))
        r.model.add(type_in("guests"))
        await answered(r, "type", role="guest")
        assert files(r) == ["leads"]
        assert (await r.agent.status("s")).background == ()
    assert "Unknown process" in r.model.prompts[-1].tool_results[-1]
    (notice,) = notices(r, "background_ended")
    assert "another role" in notice


@pytest.mark.slow
@pytest.mark.parametrize("generation", GENERATIONS)
async def test_a_finished_subagent_has_the_sandbox_of_the_run_that_wakes_it(generation):
    def child():
        return next(prompt.subagent for prompt in r.model.prompts if prompt.subagent)

    def wake(prompt):
        if generation == "second":
            return prompt.call("followup_task", {"target": "helper", "message": "Again"})
        return prompt.call("send_input", {"target": child(), "message": "Again"})

    steps = [wake, "Woken."]
    if generation == "first":
        steps.insert(0, lambda prompt: prompt.call("resume_agent", {"id": child()}))
    order = ["lead", "guest", "lead", "guest"]
    childs = [step for n, role in enumerate(order) for step in (shell(f"touch {role}{n}"), "Done.")]
    script = family([spawn(generation), "Spawned.", *steps * 3], childs)
    roles = ROLES
    if generation == "first":  # Only a role that approves its own requests has that generation.
        roles = {name: replace(role, approves=[name]) for name, role in ROLES.items()}
    async with scripted_harness(GENERATIONS[generation], default=script, roles=roles) as r:
        for n, role in enumerate(order, 1):
            await answered(r, "go", role=role)
            await eventually(lambda n=n: sum(bool(p.subagent) for p in r.model.prompts) == 2 * n)
            await status_when(r, lambda status: not status.subagents)
        assert files(r) == ["lead0", "lead2"]
    assert len({prompt.thread for prompt in r.model.prompts if not prompt.subagent}) == 1


async def test_what_was_approved_in_a_leads_run_is_asked_again_in_a_guests():
    async with one_host({"approval_policy": "on-request"}, roles=ROLES) as r:
        for number, (role, decide) in enumerate([("lead", "approve"), ("guest", "deny")], 1):
            r.model.add(shell("echo x >> log", prefix_rule=["echo"], **ESCALATED))
            receipt = await r.say("go", role=role)
            request = await r.event("approval.requested", number)
            await getattr(r.agent, decide)("s", request.request_id)
            await r.settled(receipt)
        assert (r.model.cwd / "log").read_text() == "x\n"


async def test_a_guests_message_is_still_a_guests_after_codex_has_crashed():
    gate = Gate()
    async with one_host(roles=ROLES) as r:
        await answered(r, "hello", role="lead")
        r.model.add(gate, shell("touch made"))
        receipt = await r.say("write", role="guest")
        await gate.reached()
        os.kill(*codex_children(), signal.SIGKILL)
        assert await r.settled(receipt) == ["answered"]
        assert files(r) == []
    assert "Read-only" in r.model.prompts[-1].tool_results[0]


async def test_a_guest_gets_no_run_while_another_client_keeps_the_leads_sandbox_in_force():
    async with (
        served() as (model, server, _),
        watching(codex_at(server.url, model), roles=ROLES) as r,
        connect(websocket(server.url, token=TOKEN)) as other,
    ):
        await answered(r, "hello", role="lead")
        await other.resume_thread((await r.agent.status("s")).thread)
        refused = await r.say("write", role="guest")
        assert await r.settled(refused) == ["failed"]
    assert "keeps its old sandbox" in refused.reason
    assert len(model.prompts) == 1


def goal_writer(objective, tries):
    """In each turn of that goal, try a write. Complete the goal after `tries` of them."""
    made = []

    def respond(prompt):
        if not (begins_goals_turn(prompt) and objective in str(prompt.input)):
            return "OK"
        made.append(shell(f"touch goal{len(made)}"))
        if len(made) < tries:
            return made[-1]
        return [made[-1], complete_goal(prompt)]

    return respond


def refusals(r):
    return [text for text in r.model.prompts[-1].tool_results if "Read-only" in text]


@pytest.mark.parametrize("restart", [False, True], ids=["at once", "after a restart"])
async def test_a_guests_goal_is_still_a_guests_after_a_leads_run(restart):
    gate = Gate()
    async with ScriptedModel([gate, "Step."]) as model:
        if restart:
            async with host(model, roles=ROLES) as r:
                await r.say("/goal Count the stars.", role="guest")
                await gate.reached()
        async with host(model, roles=ROLES) as r:
            model.default = goal_writer("Count the stars", 3)
            if not restart:
                await r.say("/goal Count the stars.", role="guest")
                await gate.reached()
            leads = await r.say("Hello.", role="lead", mode="followup")
            gate.release()
            assert await r.settled(leads) == ["answered"]
            if restart:
                await r.say("/goal resume", role="guest")
            await r.event("notice", code="goal_ended")
            await status_when(r, lambda status: status.state == "idle")
            assert (files(r), len(refusals(r))) == ([], 3)


async def test_a_guests_run_cannot_replace_a_goal_that_the_lead_sets_meanwhile():
    gate = Gate()
    async with one_host(roles=ROLES) as r:
        r.model.add([gate, shell("true")], create_goal("Count the stars"), "To the guest.")
        r.model.default = goal_writer("Tidy up.", 1)
        await r.say("A guest asks.", role="guest")
        await gate.reached()
        await r.say("/goal Tidy up.", role="lead")
        gate.release()
        ended = await r.event("notice", code="goal_ended")
        assert (ended.text, files(r)) == ("The goal is complete: Tidy up.", ["goal0"])
    assert "Count the stars" in r.model.prompts[2].tool_results[-1]
    assert not notices(r, "goal_started")


async def test_a_guests_run_cannot_complete_the_leads_goal():
    gate = Gate()
    async with one_host(roles=ROLES) as r:
        r.model.add([gate, "Step."], "To the guest.", complete_goal, "Finished.")
        await r.say("/goal Tidy up.", role="lead")
        await gate.reached()
        asked = await r.say("A guest asks.", role="guest")
        gate.release()
        await r.event("notice", code="goal_ended")
    assert asked.reply == "To the guest."
    offered = ["update_goal" in str(prompt.body["tools"]) for prompt in r.model.prompts[:3]]
    assert offered == [True, False, True]


async def test_a_guest_cannot_call_the_host_tools_that_its_thread_offers_to_the_lead():
    calls = []

    async def deploy(_):
        calls.append("deploy")

    roles = {"lead": Role(), "guest": Role(tools=[])}
    tools = [Tool("deploy", "", {"type": "object"}, deploy)]
    async with one_host(roles=roles, tools=tools) as r:
        for role, count in (("guest", 0), ("lead", 1), ("guest", 1)):
            r.model.add(Call("deploy"))
            await answered(r, "go", role=role)
            assert len(calls) == count
