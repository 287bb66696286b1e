"""Forking, attaching and deleting threads, on the real binary."""

import os

import pytest

from harness import ConfigError, Profile
from harness.testing import Gate, ScriptedModel
from protocol import connect, stdio
from tests.runtimes.codex.agents import codex_goal, family, spawn, status_when
from tests.runtimes.codex.hosts import answered, host, on_asyncio, one_host, told
from tests.watching import eventually, texts

pytestmark = on_asyncio


async def thread_of(r, session="s"):
    return (await r.agent.status(session)).thread


async def reads(r, session):
    await answered(r, "next", session)
    return texts(r.model.prompts[-1])[:-1]


def stored(model):
    return "".join(path.read_text() for path in model.home.rglob("rollout-*.jsonl"))


async def test_copies_begin_where_they_were_cut_and_survive_a_restart():
    async with ScriptedModel() as model:
        async with host(model) as r:
            one, two, three = [await answered(r, text) for text in ("one", "two", "three")]
            await r.agent.fork("s", "whole")
            await r.agent.fork("s", "cut", before=three.id)
            await r.agent.fork("cut", "twice", before=two.id)
            await r.agent.fork("s", "empty", before=one.id)
            assert await thread_of(r, "empty") is None
            assert await reads(r, "s") == ["one", "two", "three"]
        async with host(model) as r:
            found = [await reads(r, session) for session in ("whole", "cut", "twice", "empty")]
    assert found == [["one", "two", "three"], ["one", "two"], ["one"], []]


@pytest.mark.parametrize("command", ["/review Look.", "/compact"])
async def test_a_copy_leaves_out_the_review_or_compaction_that_is_going(command):
    gate = Gate()
    async with one_host() as r:
        await answered(r, "one")
        r.model.add([gate, "Held."])
        await r.say(command)
        await gate.reached()
        await r.agent.fork("s", "copy")
        assert await reads(r, "copy") == ["one"]
        gate.release()
        assert (await r.event("run.ended", 2, session="s")).status == "completed"


async def test_a_copy_of_a_running_goal_has_neither_the_turn_nor_the_goal():
    gate = Gate()
    async with one_host() as r:
        await answered(r, "one")
        r.model.add(gate)
        await r.say("/goal Count the stars")
        await gate.reached()
        await r.agent.fork("s", "copy")
        assert await reads(r, "copy") == ["one"]
        assert (await codex_goal(r, "copy"), (await codex_goal(r))["status"]) == (None, "active")
    assert "Count the stars" not in str(r.model.prompts[-1].input)


async def test_a_copy_from_before_a_change_of_instructions_is_told_of_it():
    profiles = {name: Profile(instructions=f"Use {name}.") for name in ("npm", "yarn")}
    async with one_host(profiles=profiles) as r:
        await r.agent.configure("s", profile="npm")
        await answered(r, "one")
        two = await answered(r, "two")
        await r.agent.configure("s", profile="yarn")
        await answered(r, "three")
        await r.agent.fork("s", "copy", before=two.id)
        assert await reads(r, "copy") == ["one"]
    assert "Use yarn." in told(r.model.prompts[-1])


async def test_a_thread_is_attached_once_it_is_free_and_its_goal_is_paused():
    async with one_host() as r:
        binary = os.environ.get("MIDTURN_TEST_CODEX")
        heard = []
        opener = stdio(binary, home=r.model.home)
        async with connect(opener, on_notification=lambda each: heard.append(each.method)) as other:
            thread = (await other.start_thread(cwd=str(r.model.cwd))).id
            await other.start_turn(thread, "elsewhere")
            await eventually(lambda: "turn/completed" in heard)
            with pytest.raises(ConfigError, match="open in another Codex"):
                await r.agent.attach("s", thread)
        goal = {"threadId": thread, "objective": "Tidy up", "status": "active"}
        await r.agent.runtime.request("thread/goal/set", goal)
        await r.agent.attach("s", thread)
        assert await reads(r, "s") == ["elsewhere"]
        status = await status_when(r, lambda status: status.state == "idle")
        assert (status.goal.state, (await codex_goal(r))["status"]) == ("paused", "paused")
    assert len(r.model.prompts) == 2


async def test_unknown_running_and_subagents_threads_are_refused():
    gate = Gate()
    async with one_host() as r:
        r.model.default = family([spawn("second"), gate], ["Done."])
        await r.say("go")
        await gate.reached()
        child = await eventually(
            lambda: next((p.subagent for p in r.model.prompts if p.subagent), 0)
        )
        refusals = {
            "nonsense": "has no thread",
            "019e0000-0000-7000-8000-000000000000": "has no thread",
            child: "is a subagent's",
            await thread_of(r): "is running",
        }
        for thread, reason in refusals.items():
            with pytest.raises(ConfigError, match=reason):
                await r.agent.runtime.check_thread(thread)


async def test_a_thread_that_one_session_has_left_goes_on_in_another():
    async with one_host() as r:
        await answered(r, "one")
        thread = await thread_of(r)
        await r.settled(await r.say("/new"))
        await answered(r, "fresh")
        await r.agent.attach("other", thread)
        assert (await reads(r, "other"), await reads(r, "s")) == (["one"], ["fresh"])


async def test_forgetting_deletes_all_threads_but_leaves_a_copy_whole_until_that_goes_too():
    async with ScriptedModel() as model:
        async with host(model) as r:
            model.default = family([spawn("second"), "Delegated."], ["Done."])
            await answered(r, "before-new")
            await eventually(lambda: any(prompt.subagent for prompt in model.prompts))
            model.default = "OK"
            await r.settled(await r.say("/new"))
            await answered(r, "shared")
            await r.agent.fork("s", "copy")
            await r.agent.forget("s")
            assert "before-new" not in stored(model)
            assert await reads(r, "s") == []
            await r.agent.forget("s")
        async with host(model) as r:
            assert await reads(r, "copy") == ["shared"]
            thread = await thread_of(r, "copy")
            await r.agent.forget("copy")
            await r.agent.runtime.delete_threads([thread])
        assert stored(model) == ""
