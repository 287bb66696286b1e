"""A user's tests, with the cassettes that 0.2.0 recorded for them: see ../README.md."""

import anyio
import pytest

from harness import AcpRuntime, PiRuntime, Tool
from harness.testing import Gate, Say, shell
from tests.agents import codex_acp_on, pi_on
from tests.watching import picture, watching

pytestmark = pytest.mark.anyio


def call_deploy(prompt):
    return prompt.call("deploy", {"to": "production"})


def make_runtime(name, codex):
    if name == "codex":
        return codex.runtime(sandbox="workspace-write", approval_policy="never")
    if not codex.replaying:
        return {"pi": pi_on, "acp": codex_acp_on}[name](
            codex.model, record=codex.cassette["record"]
        )
    if name == "pi":
        return PiRuntime(model="scripted", cwd=codex.cwd, **codex.cassette)
    return AcpRuntime(["codex-acp"], cwd=codex.cwd, **codex.cassette)


@pytest.mark.parametrize("name", ["codex", "pi", "acp"])
async def test_a_steer_during_a_tool(codex_cassette, name):
    calls, called, steered = [], anyio.Event(), anyio.Event()

    async def deploy(arguments):
        calls.append(arguments)
        called.set()
        await steered.wait()
        return "Done."

    tools = [Tool("deploy", "Deploys.", {"type": "object"}, deploy)]
    async with (
        codex_cassette(call_deploy, default="Deployed.") as codex,
        watching(make_runtime(name, codex), tools=tools) as chat,
    ):
        task = await chat.say("Deploy this.", sender="ana", images=[picture()])
        await called.wait()
        steer = await chat.say("Skip the docs.", sender="ben")
        await chat.reach(steer, "sent")
        steered.set()
        assert await chat.settled(task, steer) == ["answered", "answered"]
    assert (calls, steer.via, steer.reply) == ([{"to": "production"}], "steer", "Deployed.")


async def test_an_approval_and_a_stop(codex_cassette):
    ask = shell("true", sandbox_permissions="require_escalated", justification="To test")
    async with (
        codex_cassette(ask, Say("Working on it.", gate=Gate())) as codex,
        watching(codex.runtime(sandbox="read-only", approval_policy="on-request")) as chat,
    ):
        task = await chat.say("Run it.")
        request = await chat.event("approval.requested")
        await chat.agent.approve("s", request.request_id)
        await chat.event("text.delta")
        report = await chat.agent.stop("s")
        assert await chat.settled(task) == ["interrupted"]
    assert (report.was_running, chat.all("tool.ended")[0].status) == (True, "completed")
