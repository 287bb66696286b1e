"""Lost replies, lost steers and dead servers, with the server's every move made by the test."""

import anyio
import pytest

from harness import QueueSettings
from harness.runtimes.codex.launch import PROBE
from harness.runtimes.codex.server import MAX_IDLE_THREADS
from tests.puppet import Turn, puppeted
from tests.watching import virtual_time


@virtual_time
async def test_a_steer_that_was_accepted_and_never_echoed_is_delivered_again():
    async with puppeted() as r:
        await r.say("A")
        turn = await r.codex.turn()
        b = await r.say("B")
        await (await r.codex.expect("turn/steer")).reply()
        await r.reach(b, "sent")
        await turn.answer()
        turn = await r.codex.turn()
        await turn.answer()
        assert await r.settled(b) == ["answered"]
    assert (turn.request.texts, b.via, b.fallback) == (["B"], "followup", "turn_ended")
    states = [event.state for event in r.all("receipt", id=b.id)]
    assert states[:3] == ["queued", "sent", "queued"]


@virtual_time
async def test_a_steer_that_was_echoed_and_never_seen_gets_a_continuation_and_no_copy():
    async with puppeted() as r:
        a = await r.say("A")
        turn = await r.codex.turn()
        await turn.say("To A.")
        b = await r.say("B")
        await turn.steered()
        await turn.end()
        turn = await r.codex.turn()
        await turn.answer("To B.")
        await r.settled(a, b)
    assert (turn.request.texts, a.reply, b.reply, b.via) == ([], "To A.", "To B.", "steer")


@virtual_time
async def test_a_message_that_uses_up_its_continuations_fails_with_the_reason():
    async with puppeted() as r:
        await r.say("A")
        turn = await r.codex.turn()
        b = await r.say("B")
        await turn.steered()
        for _ in range(3):
            await turn.end("failed", error={"message": "the model is down"})
            turn = await r.codex.turn()
        await turn.end("failed", error={"message": "the model is down"})
        assert await r.settled(b) == ["failed"]
    assert (b.code, b.in_history) == ("tries_exhausted", True)
    assert "the model is down" in b.reason


@pytest.mark.parametrize("taken", [True, False])
@virtual_time
async def test_a_steer_that_got_no_reply_is_never_repeated_while_its_turn_runs(taken):
    async with puppeted() as r:
        await r.say("A")
        turn = await r.codex.turn()
        b = await r.say("B")
        steer = await r.codex.expect("turn/steer")
        await anyio.sleep(600)
        if taken:
            await turn.echo(steer)
        await turn.answer()
        if not taken:
            await (await r.codex.turn()).answer()
        assert await r.settled(b) == ["answered"]
    assert len(r.codex.all("turn/steer")) == 1
    assert [start.texts for start in r.codex.all("turn/start")] == [["A"], ["B"]][: 2 - taken]


@virtual_time
async def test_a_start_that_got_no_reply_is_followed_by_its_events_and_not_repeated():
    async with puppeted() as r:
        a = await r.say("A")
        turn = Turn(r.codex, await r.codex.expect("turn/start"))
        await turn.begin()
        await anyio.sleep(600)
        await turn.answer()
        assert await r.settled(a) == ["answered"]
    assert len(r.codex.all("turn/start")) == 1


@virtual_time
async def test_a_start_that_left_no_trace_is_repeated_only_after_the_items_were_read():
    async with puppeted() as r:
        a = await r.say("A")
        await r.codex.expect("turn/start")
        await (await r.codex.turn()).answer()
        assert (await r.settled(a), a.redelivered) == (["answered"], True)
    methods = [request.method for request in r.codex.requests]
    assert "thread/turns/list" in methods[methods.index("turn/start") : -1]


@pytest.mark.parametrize("kind", ["review", "compact"])
@virtual_time
async def test_after_one_refusal_a_run_is_not_tried_again(kind):
    async with puppeted(queue=QueueSettings("queue", debounce_ms=0)) as r:
        await r.say("A")
        turn = await r.codex.turn()
        later = [await r.say(text) for text in "BC"]
        info = {"activeTurnNotSteerable": {"turnKind": kind}}
        await (await r.codex.expect("turn/steer")).refuse("cannot steer", codexErrorInfo=info)
        await anyio.sleep(10)
        later.append(await r.say("D"))
        await turn.answer()
        for _ in later:
            await (await r.codex.turn()).answer()
        await r.settled(*later)
    assert len(r.codex.all("turn/steer")) == 1
    assert [start.texts for start in r.codex.all("turn/start")] == [[text] for text in "ABCD"]
    assert {(m.via, m.fallback) for m in later} == {("followup", kind)}


@virtual_time
async def test_only_the_culprit_of_an_invalid_batch_is_rejected():
    async with puppeted(queue=QueueSettings(debounce_ms=100)) as r:
        await r.say("A")
        turn = await r.codex.turn()
        batch = [await r.say(text) for text in ("B", "bad", "C")]
        for _ in range(4):
            steer = await r.codex.expect("turn/steer")
            if "bad" in steer.texts:
                await steer.refuse("too long", -32602, input_error_code="input_too_large")
            else:
                await turn.echo(steer)
        await turn.answer()
        assert await r.settled(*batch) == ["answered", "rejected", "answered"]


@virtual_time
async def test_an_overflow_summary_does_not_shield_the_culprit():
    async with puppeted(queue=QueueSettings(debounce_ms=100, cap=1)) as r:
        await r.say("A")
        await r.codex.turn()
        _, bad = await r.say("removed"), await r.say("bad")
        for parts in (2, 1):
            steer = await r.codex.expect("turn/steer")
            assert len(steer.texts) == parts
            await steer.refuse("too long", -32602, input_error_code="input_too_large")
        assert await r.settled(bad) == ["rejected"]


@virtual_time
async def test_an_interrupt_that_comes_too_early_is_made_again_and_one_that_was_taken_is_not():
    async with puppeted() as r:
        a = await r.say("A")
        turn = Turn(r.codex, await r.codex.expect("turn/start"))
        await turn.accept()
        await r.say("/stop")
        await (await r.codex.expect("turn/interrupt")).refuse("no active turn to interrupt")
        await turn.begin()
        await r.codex.expect("turn/interrupt")
        for _ in range(3):
            await r.say("/stop")
            await anyio.sleep(1)
        await turn.end("interrupted")
        assert await r.settled(a) == ["interrupted"]
    assert len(r.codex.all("turn/interrupt")) == 2
    assert r.codex.all("thread/backgroundTerminals/clean")


@virtual_time
async def test_an_old_turns_command_is_no_output_of_the_new_turn():
    async with puppeted() as r:
        await r.say("A")
        old = await r.codex.turn()
        await old.answer()
        b = await r.say("B", mode="followup")
        await r.codex.turn()
        await old.item("commandExecution", command="sleep 9", status="completed")
        await anyio.sleep(1)
        assert (b.state, r.all("tool.ended")) == ("sent", [])


@virtual_time
async def test_after_a_crash_each_message_in_flight_gets_what_the_stored_items_call_for():
    async with puppeted() as r:
        seen = await r.say("seen")
        turn = await r.codex.turn()
        await turn.item("commandExecution", command="make", status="completed")
        unseen = await r.say("unseen")
        await turn.steered()
        absent = await r.say("absent")
        await (await r.codex.expect("turn/steer")).reply()
        await r.reach(absent, "sent")
        r.codex.crash()
        turn = await r.codex.turn()
        await turn.answer()
        assert await r.settled(seen, unseen, absent) == ["failed", "answered", "answered"]
    assert turn.request.texts == ["absent"]
    assert [m.redelivered for m in (seen, unseen, absent)] == [False, False, True]
    assert "its tools may have run" in seen.reason


@pytest.mark.parametrize("stop_first", [True, False])
@virtual_time
async def test_a_message_that_a_crash_may_have_left_in_the_history_is_never_cancelled(stop_first):
    async with puppeted(queue=QueueSettings(debounce_ms=60_000)) as r:
        await r.say("A")
        await r.codex.turn()
        b = await r.say("/steer B")
        await (await r.codex.expect("turn/steer")).reply()
        await r.reach(b, "sent")
        if stop_first:
            await r.say("/stop")
        r.codex.crash()
        await r.event("run.ended")
        await r.say("/stop")
        assert await r.settled(b) == ["interrupted"]
    assert "may stand in the history" in b.reason


@virtual_time
async def test_a_server_that_fails_a_probe_is_restarted_and_resumes_with_the_same_policy():
    policy = {"sandbox": "read-only", "approval_policy": "untrusted"}
    async with puppeted(policy) as r:
        a = await r.say("A")
        first = await r.codex.turn()
        await first.answer()
        await r.settled(a)
        r.codex.manual.add(PROBE)
        await r.codex.expect(PROBE)
        r.codex.manual.remove(PROBE)
        await anyio.sleep(31)
        await r.say("B")
        assert (await r.codex.turn()).thread == first.thread
        assert r.agent.runtime.restarts == 1
    [resumed] = [request.params for request in r.codex.all("thread/resume")]
    assert resumed["permissions"].startswith("midturn-read-only-")
    assert resumed["approvalPolicy"] == "untrusted"


@virtual_time
async def test_an_idle_thread_is_released_and_a_passing_error_does_not_lose_it():
    async with puppeted({"idle_s": 60}) as r:
        await r.say("A")
        first = await r.codex.turn()
        await first.answer()
        await anyio.sleep(70)
        assert r.codex.all("thread/unsubscribe")[0].params == {"threadId": first.thread}
        r.codex.manual.add("thread/resume")
        b = await r.say("B")
        await (await r.codex.expect("thread/resume")).refuse("disk I/O error", -32603)
        assert await r.settled(b) == ["failed"]
        r.codex.manual.remove("thread/resume")
        await r.say("C")
        assert (await r.codex.turn()).thread == first.thread
    assert ("disk I/O error" in b.reason, r.all("notice")) == (True, [])


@virtual_time
async def test_the_threads_past_the_limit_are_released_together_and_no_others():
    async with puppeted() as r:
        r.codex.manual.add("thread/unsubscribe")
        threads = []
        for number in range(MAX_IDLE_THREADS + 3):
            receipt = await r.say("A", f"s{number}")
            turn = await r.codex.turn()
            await turn.answer()
            await r.settled(receipt)
            threads.append(turn.thread)
        await anyio.sleep(10)
        unanswered = r.codex.all("thread/unsubscribe")
        assert {request.params["threadId"] for request in unanswered} == set(threads[:3])


@virtual_time
async def test_a_result_that_is_not_acknowledged_in_five_minutes_is_offered_again():
    async with puppeted() as r:
        await r.say("A")
        turn = await r.codex.turn()
        result = await r.agent.report("s", "42")
        first = await r.codex.expect("turn/steer")
        second = await turn.steered()
        await turn.answer()
        assert (await r.settled(result), result.redelivered) == (["answered"], True)
    assert (second.at - first.at, second.texts) == (300, first.texts)


@virtual_time
async def test_interrupts_cost_a_result_none_of_its_tries():
    async with puppeted() as r:
        result = await r.agent.report("s", "42")
        for _ in range(5):
            turn = await r.codex.turn()
            await r.say("Instead.", mode="interrupt")
            await r.codex.expect("turn/interrupt")
            await turn.end("interrupted")
        await (await r.codex.turn()).answer()
        assert await r.settled(result) == ["answered"]


@virtual_time
async def test_the_withdrawal_of_a_culprit_does_not_get_its_neighbour_rejected():
    async with puppeted(queue=QueueSettings(debounce_ms=100)) as r:
        await r.say("A")
        turn = await r.codex.turn()
        await r.say("bad")
        result = await r.agent.report("s", "42")
        steer = await r.codex.expect("turn/steer")
        await r.say("Instead.", mode="interrupt")
        await steer.refuse("too long", -32602, input_error_code="input_too_large")
        await r.codex.expect("turn/interrupt")
        await turn.end("interrupted")
        for _ in range(2):
            await (await r.codex.turn()).answer()
        assert await r.settled(result) == ["answered"]


@virtual_time
async def test_a_slow_reply_does_not_use_up_the_time_for_ending_a_command():
    clean, listing = "thread/backgroundTerminals/clean", "thread/backgroundTerminals/list"
    async with puppeted() as r:
        r.codex.manual |= {clean, listing}
        await r.say("A")
        turn = await r.codex.turn()
        item = {"type": "commandExecution", "id": "c", "processId": "1"}
        await turn.notify("item/started", item=item)
        await r.say("/stop")
        await r.codex.expect("turn/interrupt")
        await turn.end("interrupted")
        await (await r.codex.expect(clean)).reply()
        # Codex answers this while the command is still starting, and the reply is slow to come.
        too_early = await r.codex.expect(listing)
        await anyio.sleep(3)
        await too_early.reply(data=[])
        await (await r.codex.expect(listing)).reply(data=[{"itemId": "c", "processId": "1"}])
        await (await r.codex.expect(clean)).reply()
        assert not r.all("run.ended")
        r.codex.manual.remove(listing)
        await r.event("run.ended")


@virtual_time
async def test_on_a_shared_server_a_request_of_a_turn_that_no_run_follows_is_left_to_others():
    async with puppeted({"url": "ws://puppet.invalid"}) as r:
        turns = []
        for _ in range(2):
            receipt = await r.say("A")
            turns.append(await r.codex.turn())
            await turns[-1].answer()
            await r.settled(receipt, await r.say("/new"))
        await r.codex.ask("item/fileChange/requestApproval", threadId=turns[0].thread, turnId="x")
        await anyio.sleep(60)
        assert r.codex.answers == {}


@virtual_time
async def test_sessions_that_recover_together_look_up_each_of_a_servers_threads_once():
    async with puppeted({"url": "ws://puppet.invalid", "probe_s": 0}) as r:
        for session in "abc":
            await r.say("A", session)
            await r.codex.turn()
        r.codex.manual.add(PROBE)
        r.codex.crash()
        for _ in "abc":
            await (await r.codex.expect(PROBE)).reply(data=["theirs"])
        await anyio.sleep(1)
        reads = [each.params["threadId"] for each in r.codex.all("thread/read")]
        assert reads.count("theirs") == 1
        r.codex.manual.clear()
