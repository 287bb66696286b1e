"""Profiles, roles and forks on the loop, judged by the requests that the model gets."""

import functools

import pytest

from harness import ConfigError, Harness, LoopRuntime, Profile, Role, Tool
from harness.runtimes.loop import AssistantMessage
from harness.testing import Call
from tests.runtimes.codex.hosts import answered, on_asyncio
from tests.watching import HOLD, loop_on, scripted_harness, texts

pytestmark = on_asyncio

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}


async def test_a_profile_holds_for_its_session_and_its_compaction_until_it_is_taken_away():
    profiles = {"web": Profile(model="big", effort="high", instructions="Use pnpm.")}
    runtime = functools.partial(loop_on, instructions="Be brief.")
    async with scripted_harness(runtime, '{"n": 7}', profiles=profiles) as r:
        await r.agent.configure("s", profile="web")
        receipt = await answered(r, "one", output_schema=SCHEMA)
        await r.say("/compact")
        await r.event("run.ended", 2)
        await r.agent.configure("s", profile=None)
        await answered(r, "two")
    first, _, last = (prompt.body for prompt in r.model.prompts)
    assert (first["reasoning"], first["instructions"]) == ({"effort": "high"}, "Use pnpm.")
    assert (first["text"]["format"]["schema"], receipt.output) == (SCHEMA, {"n": 7})
    assert (last.keys() & {"reasoning", "text"}, last["instructions"]) == (set(), "Be brief.")
    models = [prompt.body["model"] for prompt in r.model.prompts]
    assert [usage.model for usage in r.all("usage")] == models == ["big", "big", "scripted"]


async def test_a_run_is_offered_only_its_roles_tools():
    ran = []

    async def deploy(_):
        ran.append("deploy")

    options = {
        "tools": [Tool("deploy", "", {"type": "object"}, deploy)],
        "roles": {"lead": Role(), "guest": Role(tools=["hold"])},
    }
    async with scripted_harness(loop_on, "OK", Call("deploy"), **options) as r:
        await answered(r, "one", role="lead")
        await answered(r, "two", role="guest")
    offered = [[tool["name"] for tool in prompt.body["tools"]] for prompt in r.model.prompts]
    assert (offered, ran) == ([["hold", "deploy"], ["hold"], ["hold"]], [])


async def test_copies_begin_where_they_were_cut_until_a_compaction():
    async with scripted_harness(loop_on, "OK", "OK", HOLD) as r:
        _, two = [await answered(r, text) for text in ("one", "two")]
        three = await r.say("three")
        await r.hold.reached()
        await r.agent.fork("s", "copy")
        await r.agent.fork("copy", "twice", before=two.id)
        for session in ("copy", "twice"):
            await answered(r, "next", session)
        copy, twice = r.model.prompts[-2:]
        r.hold.release()
        await r.settled(three)
        await r.say("/compact")
        await r.event("run.ended", 4, session="s")
        await answered(r, "four")  # The log is now longer again than it was at the mark.
        with pytest.raises(ConfigError, match="compacted"):
            await r.agent.fork("s", "late", before=two.id)
    assert (texts(copy), texts(twice)) == (["one", "two", "next"], ["one", "next"])
    assert len({copy.thread, twice.thread, r.model.prompts[0].thread}) == 3


async def test_a_model_of_ones_own_is_given_no_setting_that_it_has_not_declared():
    class Own:
        takes = ("effort",)

        async def respond(self, request, stream):
            return AssistantMessage("OK")

    Harness(LoopRuntime(Own()), profiles={"web": Profile(effort="low")})
    for setting in ({"model": "big"}, {"sandbox": "read-only"}):
        with pytest.raises(ConfigError, match="cannot enforce"):
            Harness(LoopRuntime(Own()), profiles={"web": Profile(**setting)})
