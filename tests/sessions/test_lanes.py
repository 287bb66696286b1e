import itertools

import anyio
import pytest

from harness import ConfigError, Lane, Tool, current_session
from tests.puppet import puppeted
from tests.watching import virtual_time


async def served(r, count, seconds=0):
    order = []
    for _ in range(count):
        turn = await r.codex.turn()
        order += turn.request.texts
        await anyio.sleep(seconds)
        await turn.answer()
    return order


@virtual_time
async def test_priority_comes_first_and_then_arrival_and_status_says_where_one_waits():
    async with puppeted(max_concurrent=1) as r:
        await r.say("running")
        for name in ("background", "normal", "foreground", "foreground 2"):
            await r.say(name, name, priority=name.split()[0])
        status = await r.agent.status("normal")
        order = await served(r, 5)
    assert order == ["running", "foreground", "foreground 2", "normal", "background"]
    assert (status.lane, status.ahead_in_lane, status.waiting[0].why) == ("main", 2, "lane")


@virtual_time
async def test_background_work_starts_under_endless_foreground_load():
    async with puppeted(max_concurrent=1) as r:
        for number in range(3):
            await r.say("chat", f"chat {number}")
        await r.say("chore", "cron", priority="background")
        for number in itertools.count(3):
            await r.say("chat", f"chat {number}")
            if await served(r, 1, seconds=1) == ["chore"]:
                break
            assert number < 100
        assert 60 <= anyio.current_time() <= 66


@virtual_time
async def test_a_session_that_waits_for_itself_holds_no_slot_and_failure_frees_one():
    async with puppeted(max_concurrent=2) as r:
        for text in ("A", "A later", "A last"):
            await r.say(text, mode="followup")
        await r.say("B", "b")
        await r.say("C", "c")
        turns = {(turn := await r.codex.turn()).request.texts[0]: turn for _ in range(2)}
        await turns["B"].end("failed")
        assert (await r.codex.turn()).request.texts == ["C"]


@virtual_time
async def test_a_full_lane_does_not_hold_up_another_and_clearing_spares_running_work():
    async with puppeted() as r:
        running, waiting = [await r.say(name, name, lane="cron") for name in ("one", "two")]
        turn = await r.codex.turn()
        await r.say("chat")
        assert await served(r, 1) == ["chat"]
        assert await r.agent.clear_lane("cron") == 1
        await turn.answer()
        assert await r.settled(running, waiting) == ["answered", "rejected"]
    assert waiting.code == "lane_cleared"


@virtual_time
async def test_nested_work_never_waits_for_its_parents_slot():
    async def delegate(_):
        child = await r.say(f"for {current_session()}", "child", lane="cron")
        return (await child.wait()).reply

    async with puppeted(tools=[Tool("delegate", "", {}, delegate)]) as r:
        await r.say("job", "parent", lane="cron")
        parent = await r.codex.turn()
        answer = await r.codex.ask(
            "item/tool/call", threadId=parent.thread, tool="delegate", arguments={}
        )
        child = await r.codex.turn()
        assert (await r.agent.status("child")).lane == "cron-nested"
        await child.answer("Nested.")
        assert (await answer())["result"]["contentItems"][0]["text"] == "Nested."
    assert child.request.texts == ["for parent"]


@virtual_time
async def test_a_draining_harness_refuses_new_work_and_finishes_the_old():
    async with puppeted() as r, anyio.create_task_group() as tasks:
        old = [await r.say("A"), await r.say("B", mode="followup")]
        tasks.start_soon(r.agent.drain, 100)
        await anyio.sleep(1)
        new = await r.say("C")
        assert not r.agent.load().accepting
        assert "Running" in (await r.say("/status")).reply
        await served(r, 2)
        assert await r.settled(*old) == ["answered"] * 2
    assert (new.state, new.code, anyio.current_time()) == ("rejected", "shutdown", 1)


def test_a_lane_needs_room():
    with pytest.raises(ConfigError, match="1 or more"):
        Lane(0)


@virtual_time
async def test_an_urgent_message_keeps_the_time_that_its_session_has_waited():
    async with puppeted(max_concurrent=1) as r:
        await r.say("running")
        await r.say("chore", "old", priority="background")
        await anyio.sleep(10)
        await r.say("chat", "newer")
        await anyio.sleep(10)
        assert (await r.agent.status("old")).ahead_in_lane == 1
        await r.say("urgent", "old", priority="foreground")
        assert (await r.agent.status("old")).ahead_in_lane == 0
        assert await served(r, 3) == ["running", "chore", "urgent", "chat"]
