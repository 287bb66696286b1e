"""The quiet window and the size of a batch, in virtual time."""

import anyio
import pytest

from harness import CodexRuntime, QueueSettings, Route
from tests.puppet import puppeted
from tests.watching import virtual_time


def steers(r):
    return [(round(request.at, 3), request.texts) for request in r.codex.all("turn/steer")]


@virtual_time
async def test_the_window_counts_from_the_last_arrival_and_an_idle_session_has_none():
    async with puppeted(queue=QueueSettings()) as r:
        await r.say("start")
        turn = await r.codex.turn()
        for text in "ABC":
            await anyio.sleep(0.4)
            await r.say(text)
        await turn.steered()
    assert (turn.request.at, steers(r)) == (0, [(1.7, ["A", "B", "C"])])


@pytest.mark.parametrize(("max_wait_ms", "leaves_s"), [(None, 2.5), (1000, 1)])
@virtual_time
async def test_a_steady_stream_cannot_hold_a_batch_back(max_wait_ms, leaves_s):
    async with puppeted(queue=QueueSettings(max_wait_ms=max_wait_ms)) as r:
        await r.say("start")
        await r.codex.turn()
        for _ in range(12):
            await r.say("more")
            await anyio.sleep(0.3)
    assert steers(r)[0][0] == leaves_s


@virtual_time
async def test_a_followup_waits_for_the_window_after_the_run():
    async with puppeted(queue=QueueSettings("followup")) as r:
        await r.say("start")
        turn = await r.codex.turn()
        await r.say("A")
        await anyio.sleep(0.2)
        await turn.answer()
        assert (await r.codex.turn()).request.at == 0.5


@virtual_time
async def test_the_steer_command_skips_the_window_and_stop_empties_it():
    async with puppeted(queue=QueueSettings(debounce_ms=9000)) as r:
        await r.say("start")
        turn = await r.codex.turn()
        await r.say("A")
        await r.say("/steer B")
        await turn.steered()
        c = await r.say("C")
        assert 'Cancelled (1):\n- "C"' in (await r.say("/stop")).reply
        await anyio.sleep(9)
    assert (steers(r), c.state) == ([(0, ["A", "B"])], "cancelled")


@virtual_time
async def test_a_batch_is_split_to_stay_under_the_input_limit():
    third = "x" * (CodexRuntime.max_input_chars // 3 + 1)
    async with puppeted(queue=QueueSettings()) as r:
        await r.say("start")
        turn = await r.codex.turn()
        for _ in range(3):
            await r.say(third)
        assert [len((await turn.steered()).texts) for _ in range(2)] == [2, 1]


@virtual_time
async def test_at_most_five_caps_of_messages_are_sent_and_unseen():
    async with puppeted(queue=QueueSettings(cap=1, debounce_ms=0)) as r:
        await r.say("start")
        turn = await r.codex.turn()
        await turn.say("Working.")
        for _ in range(5):
            await r.say("sent")
            await turn.steered()
        await r.say("held")
        await anyio.sleep(60)
        assert [m.why for m in (await r.agent.status("s")).waiting] == ["runtime"]
        await turn.say("Read them.")
        assert (await turn.steered()).texts == ["held"]


@virtual_time
async def test_results_past_the_merged_limit_wait_for_the_next_delivery():
    async with puppeted(queue=QueueSettings()) as r:
        await r.say("start")
        turn = await r.codex.turn()
        for number in range(5):
            await r.agent.report("s", "x" * 6000, ended_at=number, metadata={"k": "v" * 900})
        merged = [(await turn.steered()).texts[0] for _ in range(2)]
    assert [text.count("[midturn result") for text in merged] == [3, 2]
    assert len(merged[0]) <= 24_000
    assert {len(line) for line in merged[0].splitlines() if "metadata" in line} == {500}


@virtual_time
async def test_precedence_is_message_session_channel_global_default():
    slack = Route(channel="slack")
    options = {"queue": QueueSettings("collect", cap=9), "channels": {"slack": {"mode": "queue"}}}
    async with puppeted(**options) as r:
        await r.say("start")
        await r.say("global")
        await r.say("channel", route=slack)
        shown = (await r.say("/queue debounce:2s", route=slack)).reply
        await r.say("/queue followup")
        await r.say("session", route=slack)
        await r.say("own", route=slack, mode="steer")
        await r.say("/queue reset")
        await r.say("global")
        modes = [m.mode for m in (await r.agent.status("s")).waiting]
    assert modes == ["collect", "queue", "followup", "steer", "collect"]
    assert shown.splitlines() == [
        "mode: queue (channel)",
        "debounce: 2000ms (session)",
        "max_wait: 10000ms (default)",
        "cap: 9 (global)",
        "drop: summarize (default)",
    ]
