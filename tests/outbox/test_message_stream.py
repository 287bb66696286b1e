"""`receipt.stream()`: what concerns one message, from its arrival to its outcome."""

import anyio
import pytest

from harness import EventsMissed, Fallback, Harness, HarnessClosed
from harness.events import ApprovalRequested, ToolStarted
from harness.outbox import subscriptions
from harness.runtimes import End, Ending, SteerRefused
from harness.testing import Gate, Say, shell
from tests.runtimes.codex.test_supervision import kill
from tests.sessions.toy import COMPLETED, Toy, begin, until_stopped
from tests.watching import WAIT_S, busy, codex_on, scripted_harness, virtual_time, watching


async def rest_of(events):
    with anyio.fail_after(WAIT_S):
        return [event async for event in events]


async def streamed(receipt):
    async with receipt.stream() as events:
        return await rest_of(events)


def story(events):
    """Each event in a few words, with deltas that follow each other joined."""
    lines = []
    for event in events:
        if event.type == "receipt":
            lines.append(str(event.state))
        elif event.type.endswith("delta") and lines[-1].startswith(event.type):
            lines[-1] += event.text
        elif event.type != "usage":
            lines.append(f"{event.type} {event.text}" if hasattr(event, "text") else event.type)
    return lines


def text_of(events):
    return "".join(event.text for event in events if event.type == "text.delta")


def saying(*words, pause_s=1):
    async def play(run):
        begin(run)
        run.reasoning("Hm.")
        for word in words:
            run.text(word)
            await anyio.sleep(pause_s)
        run.reply("".join(words))
        return COMPLETED

    return play


WHOLE = ["queued", "run.started", "delivery", "sent", "seen", "reasoning.delta Hm."]
WHOLE += ["text.delta Één two", "reply Één two", "answered"]


@pytest.mark.parametrize("late_s", [0, 0.5, 1.5, 10])
@virtual_time
async def test_nothing_is_missed_however_late_the_call(late_s):
    async with watching(Toy(hi=saying("Één", " two"), other=saying("no"))) as r:
        await r.say("other", "elsewhere")
        receipt = await r.say("hi")
        await anyio.sleep(late_s)
        assert story(await streamed(receipt)) == WHOLE
        assert receipt.reply == "Één two"
        assert story(await streamed(receipt)) == WHOLE


@virtual_time
async def test_text_comes_while_it_is_written():
    async with watching(Toy(hi=saying("a", "b", "c"))) as r:
        receipt, began = await r.say("hi"), anyio.current_time()
        await anyio.sleep(0.5)
        async with receipt.stream() as events:
            times = [anyio.current_time() - began async for e in events if e.type == "text.delta"]
    assert times == [0.5, 1, 2]


@virtual_time
async def test_a_followup_gets_nothing_of_the_run_before_it():
    async with watching(Toy(first=saying("not", " mine"), hi=saying("Één", " two"))) as r:
        await r.say("first")
        receipt = await r.say("hi", mode="followup")
        await r.say("first", mode="followup")
        assert story(await streamed(receipt)) == WHOLE


@virtual_time
async def test_a_steer_that_falls_back_is_followed_into_its_own_run():
    async def refuse(delivery):
        await anyio.sleep(1.2)
        raise SteerRefused(Fallback.REFUSED)

    async def first(run):
        run.accept_steers(refuse)
        return await saying("not", " at", " all", " mine")(run)

    async with watching(Toy(first=first, hi=saying("Één", " two"))) as r:
        await r.say("first")
        await anyio.sleep(0.5)
        receipt = await r.say("hi")
        assert story(await streamed(receipt)) == ["queued", "delivery", *WHOLE]
        assert receipt.fallback == "refused"


@virtual_time
async def test_a_message_is_followed_into_a_continuation():
    async def unseen(run):
        run.entered(run.input.id)
        return COMPLETED

    async def continued(run):
        run.emit(ToolStarted(call="1", name="look"))
        await run.ask(ApprovalRequested(kind="command", summary="ls"))
        return await saying("late")(run)

    async with watching(Toy(hi=unseen, **{"": continued})) as r:
        receipt, seen = await r.say("hi"), []
        async with receipt.stream() as events:
            async for event in events:
                seen.append(event)
                if event.type == "approval.requested":
                    await r.agent.approve("s", event.request_id)
    assert story(seen).count("run.started") == 2 and "tool.started" in story(seen)
    assert (text_of(seen), receipt.state) == ("late", "answered")


@virtual_time
async def test_a_redelivery_is_followed_and_takes_back_the_text_that_was_cut_off():
    async def lost(run):
        toy.plays["hi"] = saying("whole")
        run.text("ha")
        run.doubtful(run.input.id)
        return Ending(End.LOST)

    toy = Toy(hi=lost)
    async with watching(toy) as r:
        receipt = await r.say("hi")
        told = story(await streamed(receipt))
    assert receipt.redelivered and toy.given == ["hi", "hi"]
    texts = [line for line in told if line.startswith(("text", "reply"))]
    assert texts == ["text.delta ha", "reply.superseded ha", "text.delta whole", "reply whole"]


@virtual_time
async def test_a_text_whose_deltas_are_gone_comes_whole_and_never_as_a_tail(monkeypatch):
    monkeypatch.setattr(subscriptions, "MAX_RECENT_DELTA_BYTES", 2000)
    async with watching(Toy(hi=saying("a" * 3000, "b", "c"))) as r:
        receipt = await r.say("hi")
        await anyio.sleep(0.5)
        assert r.agent._host.subscribers.recent_deltas.of("s", 0) is None
        assert text_of(await streamed(receipt)) == "a" * 3000 + "bc"


@virtual_time
async def test_only_the_latest_ended_runs_keep_their_deltas_and_a_running_one_stays(monkeypatch):
    monkeypatch.setattr(subscriptions, "MAX_RECENT_ENDED_RUNS", 2)
    async with Harness(Toy(hi=saying("a", "b"), slow=saying("x", "y", pause_s=10))) as agent:
        receipts = [await agent.submit("running", "slow")]
        for session in "abc":
            receipts.append(await (await agent.submit(session, "hi")).wait())
        stories = [story(await streamed(receipt)) for receipt in receipts[::-1]][::-1]
    assert ["reasoning.delta Hm." in each for each in stories] == [True, False, True, True]
    assert "text.delta ab" in stories[1]


@virtual_time
async def test_a_reader_that_stalls_holds_nobody_up_and_can_begin_again(monkeypatch):
    monkeypatch.setattr(subscriptions, "MAX_BUFFERED_DELTA_CHARS", 5)
    async with Harness(Toy(hi=saying(*"abcdefgh"))) as agent:
        receipt = await agent.submit("s", "hi")
        async with receipt.stream() as events:
            await receipt.wait()
            with pytest.raises(EventsMissed):
                await rest_of(events)
        assert text_of(await streamed(receipt)) == "abcdefgh"


@virtual_time
async def test_a_command_a_rejection_and_a_forgotten_message_give_their_outcome():
    async with watching(Toy(long=until_stopped)) as r:
        assert story(await streamed(await r.say("/status"))) == ["handled"]
        assert story(await streamed(await r.say(""))) == ["rejected"]
        receipt = await r.say("long")
        await r.reach(receipt, "seen")
        await r.agent.forget("s")
        assert story(await streamed(receipt)) == ["interrupted"]
    assert story(await streamed(await r.say("too late"))) == ["rejected"]


@pytest.mark.anyio
async def test_a_duplicate_and_a_receipt_found_after_a_restart_begin_at_the_arrival(tmp_path):
    toy = Toy(hi=saying("Één", " two", pause_s=0))
    async with watching(toy, state_dir=tmp_path) as r:
        await r.settled(await r.say("before"))
        await r.settled(await r.say("hi", message_id="m"))
        assert story(await streamed(await r.say("hi", message_id="m"))) == WHOLE
    async with watching(toy, state_dir=tmp_path) as r:
        told = story(await streamed(await r.agent.receipt("s", "m")))
    assert told == [line for line in WHOLE if not line.startswith("reasoning")]


@pytest.mark.anyio
async def test_a_close_that_keeps_the_message_ends_its_stream_with_an_error(tmp_path):
    async def read(receipt, task_status):
        async with receipt.stream() as events:
            await anext(events)
            task_status.started()
            with pytest.raises(HarnessClosed, match="kept"):
                await rest_of(events)

    async with (
        anyio.create_task_group() as tasks,
        watching(Toy(long=until_stopped), state_dir=tmp_path) as r,
    ):
        await r.say("long")
        await tasks.start(read, await r.say("waits", mode="followup"))


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_steer_gets_its_own_answer_and_none_of_the_one_that_it_met(runtime):
    gate = Gate()
    script = Say("Not yours at all.", gate=gate), "This is yours."
    async with scripted_harness(runtime, *script) as r:
        first = await r.say("one")
        await r.event("text.delta")
        steer = await r.say("two")
        async with steer.stream() as events:
            await r.handed_over(steer)
            gate.release()
            assert text_of(await rest_of(events)) == "This is yours."
        assert steer.via == "steer"
        assert text_of(await streamed(steer)) == "This is yours."
        assert text_of(await streamed(first)).startswith("Not ")


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_stream_has_the_tools_and_requests_of_codex():
    def asking(model):
        return codex_on(model, approval_policy="untrusted")

    async with scripted_harness(asking, shell("touch made"), "It is made.") as r:
        receipt, seen = await r.say("make it"), []
        async with receipt.stream() as events:
            async for event in events:
                seen.append(event)
                if event.type == "approval.requested":
                    await r.agent.approve("s", event.request_id)
        assert (r.model.cwd / "made").exists()
    assert {"tool.started", "approval.resolved", "tool.ended"} < set(story(seen))
    assert story(seen)[-3:] == ["text.delta It is made.", "reply It is made.", "answered"]


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_steer_is_followed_to_the_codex_that_replaces_a_killed_one():
    async with busy(codex_on, "After the crash.") as r:
        steer = await r.say("steer")
        async with steer.stream() as events:
            await r.reach(steer, "sent")
            await kill(r)
            told = story(await rest_of(events))
    assert (steer.redelivered, steer.fallback) == (True, "runtime_lost")
    assert told.count("delivery") == 2
    assert told[-3:] == ["text.delta After the crash.", "reply After the crash.", "answered"]
