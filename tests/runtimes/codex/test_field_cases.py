"""Faults that other Codex gateways have had, with the server's every move made by the test."""

import anyio

from harness import Lane, QueueSettings
from tests.puppet import Turn, puppeted
from tests.watching import virtual_time

COMMAND = "item/commandExecution/requestApproval"


@virtual_time
async def test_a_steer_refused_after_its_turn_ended_stays_ahead_of_later_messages():
    async with puppeted() as r:
        await r.say("A")
        turn = await r.codex.turn()
        b = await r.say("B")
        in_flight = await r.codex.expect("turn/steer")
        await turn.say("Done.")
        c = await r.say("C")
        await turn.end()
        await in_flight.refuse("no active turn to steer")
        turn = await r.codex.turn()
        d = await r.say("D")
        steer = await turn.steered()
        await turn.answer()
        assert await r.settled(b, c, d) == ["answered"] * 3
    assert (turn.request.texts, steer.texts) == (["B", "C"], ["D"])
    assert [(m.via, m.fallback) for m in (b, d)] == [("followup", "turn_ended"), ("steer", None)]


@virtual_time
async def test_a_message_that_arrives_before_the_turn_has_an_id_steers_once_it_has():
    async with puppeted() as r:
        await r.say("A")
        await anyio.sleep(0.01)
        b = await r.say("B")
        await anyio.sleep(0.8)
        assert not r.codex.all("turn/steer")
        turn = await r.codex.turn()
        steer = await turn.steered()
        await turn.answer()
        await r.settled(b)
    assert len(r.codex.all("turn/start")) == 1
    assert (steer.params["expectedTurnId"], b.via) == (turn.id, "steer")


@virtual_time
async def test_a_whole_turn_can_come_before_the_reply_that_starts_it():
    async with puppeted() as r:
        a = await r.say("A")
        turn = Turn(r.codex, await r.codex.expect("turn/start"))
        await turn.begin()
        await turn.answer("Early.")
        await anyio.sleep(1)
        await turn.accept()
        assert await r.settled(a) == ["answered"]
        await anyio.sleep(60)
        assert (await r.agent.status("s")).state == "idle"
    assert [reply.text for reply in r.all("reply")] == ["Early."]


@virtual_time
async def test_a_turn_that_answers_twice_gives_both_replies_and_commentary_is_none():
    async with puppeted() as r:
        a = await r.say("A")
        turn = await r.codex.turn()
        await turn.say("Looking.", phase="commentary")
        await turn.say("About to run it.")
        await turn.item("commandExecution", command="ls", status="completed")
        await turn.say("First.")
        b = await r.say("B")
        await turn.steered()
        await turn.answer("Second.")
        await r.settled(a, b)
    replies = [(reply.text, [m.id for m in reply.messages]) for reply in r.all("reply")]
    assert replies == [("First.", [a.id]), ("Second.", [b.id])]
    assert (a.reply, b.reply) == ("First.", "Second.")
    assert [said.text for said in r.all("commentary")] == ["Looking.", "About to run it."]


@virtual_time
async def test_a_subagents_turn_on_the_same_connection_does_not_end_its_parent():
    async with puppeted() as r:
        a = await r.say("A")
        parent = await r.codex.turn()
        child = Turn(r.codex, parent.request)
        child.thread = "child"
        await child.begin()
        await child.answer("From the subagent.")
        await anyio.sleep(60)
        assert (await r.agent.status("s")).state == "running"
        await parent.answer("From the parent.")
        await r.settled(a)
    assert [reply.text for reply in r.all("reply")] == ["From the parent."]


@virtual_time
async def test_errors_that_will_be_retried_neither_fail_the_run_nor_start_the_next():
    async with puppeted() as r:
        a, b = await r.say("A"), await r.say("B", mode="followup")
        turn = await r.codex.turn()
        for _ in range(2):
            await turn.notify("error", error={"message": "Reconnecting"}, willRetry=True)
            await anyio.sleep(5)
        assert (len(r.codex.all("turn/start")), b.state) == (1, "queued")
        await turn.answer()
        assert await r.settled(a) == ["answered"]
    assert len(r.all("reply")) == 1


@virtual_time
async def test_silence_alone_never_ends_a_turn():
    async with puppeted() as r:
        a = await r.say("A")
        turn = await r.codex.turn()
        await anyio.sleep(300)
        await turn.answer()
        assert await r.settled(a) == ["answered"]
    assert (r.codex.connections, r.codex.all("turn/interrupt")) == (1, [])


@virtual_time
async def test_the_time_limit_ends_a_turn_and_its_slot_is_freed_only_once_it_has_ended():
    async with puppeted(lanes={"main": Lane(1, timeout_s=100)}) as r:
        a, b = await r.say("A"), await r.say("B", "other")
        turn = await r.codex.turn()
        interrupt = await r.codex.expect("turn/interrupt")
        await interrupt.reply()
        await anyio.sleep(5)
        assert (await r.agent.status("other")).state == "waiting"
        await turn.end("interrupted")
        await (await r.codex.turn()).answer()
        assert await r.settled(a, b) == ["failed", "answered"]
    assert (a.code, interrupt.at - turn.request.at) == ("timeout", 100)


@virtual_time
async def test_interrupt_mode_runs_only_the_newest_and_only_after_the_old_run_has_ended():
    async with puppeted(queue=QueueSettings("interrupt")) as r:
        a = await r.say("A")
        turn = await r.codex.turn()
        await turn.say("An earlier answer.", phase="final_answer")
        await r.event("reply")
        b = await r.say("B")
        await (await r.codex.expect("turn/interrupt")).reply()
        await anyio.sleep(1)
        c = await r.say("C")
        await anyio.sleep(1)
        assert len(r.codex.all("turn/start")) == 1
        await turn.end("interrupted")
        turn = await r.codex.turn()
        await turn.answer("To C.")
        assert await r.settled(a, b, c) == ["interrupted", "cancelled", "answered"]
    assert (turn.request.texts, len(r.codex.all("turn/interrupt"))) == (["C"], 1)
    assert [reply.text for reply in r.all("reply")] == ["An earlier answer.", "To C."]


@virtual_time
async def test_an_ignored_interrupt_restarts_the_server_after_other_runs_have_finished():
    async with puppeted() as r:
        stuck = await r.say("A")
        await r.codex.turn()
        innocent = await r.say("B", "other")
        other = await r.codex.turn()
        await r.say("/stop")
        following = await r.say("C")
        await anyio.sleep(60)
        assert r.codex.connections == 1
        await other.answer()
        await (await r.codex.turn()).answer()
        states = await r.settled(stuck, innocent, following)
    assert (states, r.codex.connections) == (["interrupted", "answered", "answered"], 2)


@virtual_time
async def test_another_run_cannot_put_off_that_restart_for_ever():
    async with puppeted({"restart_wait_s": 100}) as r:
        for session in ("s", "other"):
            await r.say("A", session)
            await r.codex.turn()
        await r.agent.stop("s")
        assert 100 <= anyio.current_time() < 120


@virtual_time
async def test_commands_act_at_once_with_the_queue_and_the_lanes_full():
    async with puppeted(max_concurrent=2, queue=QueueSettings("followup", cap=1, drop="new")) as r:
        await r.say("A", sender="ana")
        turn = await r.codex.turn()
        answer = await r.codex.ask(COMMAND, threadId=turn.thread, command="rm x")
        request = await r.event("approval.requested")
        other, late = await r.say("B", "other"), await r.say("C", "third")
        waiting, refused = await r.say("D"), await r.say("E")
        assert request.request_id in (await r.say("/status")).reply
        assert (await r.say("/approve", sender="ana")).reply == f"Approved {request.request_id}."
        assert (await answer())["result"] == {"decision": "accept"}
        assert "Stopping the run." in (await r.say("/stop")).reply
        for _ in (other, late):
            await (await r.codex.turn()).answer()
        states = await r.settled(waiting, refused, other, late)
        assert anyio.current_time() == 0
    assert states == ["cancelled", "rejected", "answered", "answered"]


@virtual_time
async def test_a_slow_subscriber_gets_merged_deltas_and_slows_nobody():
    async with puppeted() as r, r.agent.events("s") as slow:
        a = await r.say("A")
        turn = await r.codex.turn()
        words = [f"{number} " for number in range(10_000)]
        for word in words:
            await turn.notify("item/agentMessage/delta", itemId="i", delta=word)
        await turn.answer("".join(words))
        await r.settled(a)
        assert anyio.current_time() == 0
        got = []
        async for event in slow:
            got.append(event)
            await anyio.sleep(2)
            if event.type == "run.ended":
                break
    assert [e.text for e in got if e.type in ("text.delta", "reply")] == ["".join(words)] * 2


@virtual_time
async def test_unknown_fields_values_items_and_notifications_pass_and_can_be_read_raw():
    heard = []
    async with puppeted({"on_notification": heard.append}) as r:
        a = await r.say("A")
        turn = await r.codex.turn()
        await turn.notify("hologram/updated", colour="blue")
        await turn.item("hologram", text={"not": "text"}, status=7)
        answer = await r.codex.ask("hologram/approve", threadId=turn.thread)
        assert (await answer())["error"]["code"] == -32601
        await turn.say("Done.", phase="encore", mood="calm")
        await turn.end("completedEarly", cost=3)
        assert (await r.settled(a), a.reply) == (["answered"], "Done.")
    assert [n.params["colour"] for n in heard if n.method == "hologram/updated"] == ["blue"]
