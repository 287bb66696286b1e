"""The connection drops at each awkward moment, while the real Codex carries on behind it."""

import os
import shutil
from contextlib import nullcontext

import anyio
import pytest

from harness.testing import Fail, Gate, Say, shell
from tests.runtimes.remote.network import codex_at, remote, served
from tests.watching import HOLD, eventually, patch, watching

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


def replies(r):
    return [event.text for event in r.all("reply")]


def tools(r):
    started, ended = r.all("tool.started"), r.all("tool.ended")
    assert [tool.call for tool in started] == [tool.call for tool in ended]
    return [(tool.name, tool.status) for tool in ended]


async def cut_at(r, gate, text="A"):
    """Start a run, and drop the connection when the model has been asked."""
    receipt = await r.say(text)
    await gate.reached()
    await r.event("receipt", id=receipt.id, in_history=True)
    await r.drop()
    return receipt


async def test_a_turn_that_survives_is_picked_up_and_can_be_steered():
    async with remote(Say("To A.", gate=(gate := Gate())), "To both.") as r:
        a = await cut_at(r, gate)
        b = await r.say("B")
        r.network.mend()
        await r.reach(b, "sent")
        gate.release()
        assert await r.settled(a, b) == ["answered", "answered"]
    assert (b.via, b.reply, b.redelivered) == ("steer", "To both.", False)
    assert r.model.prompts[-1].user_texts == ["A", "B"]
    assert len(r.all("run.started")) == 1


async def test_a_turn_survives_any_number_of_drops():
    async with remote(Say("The whole answer.", gate=(gate := Gate()))) as r:
        a = await cut_at(r, gate)
        for _ in range(9):
            await r.network.mend_until_resumed()
            await r.agent.runtime.request("thread/loaded/list")
            await r.drop()
        await r.network.mend_until_resumed()
        gate.release()
        assert await r.settled(a) == ["answered"]
    assert (replies(r), len(r.model.prompts)) == (["The whole answer."], 1)


@pytest.mark.parametrize("phase", [None, "final_answer"])
async def test_a_turn_that_ended_meanwhile_gives_its_answer_once(phase):
    async with remote(Say("The whole answer.", phase, gate := Gate())) as r:
        a = await r.say("A")
        await r.event("text.delta")
        await r.drop()
        b = await r.say("B")
        gate.release()
        await r.on_server("idle")
        r.network.mend()
        assert await r.settled(a, b) == ["answered", "answered"]
    assert (replies(r), r.all("reply.superseded")) == (["The whole answer.", "OK"], [])
    assert (b.via, b.fallback, b.redelivered) == ("followup", "turn_ended", False)
    assert [prompt.user_texts for prompt in r.model.prompts] == [["A"], ["A", "B"]]


async def test_what_happened_meanwhile_is_told():
    async with remote([Say("Editing now.", gate=(gate := Gate())), shell(patch("a", "x"))]) as r:
        a = await r.say("A")
        await r.event("text.delta")
        await r.drop()
        gate.release()
        await r.on_server("idle")
        r.network.mend()
        ended = await r.event("run.ended")
    assert [event.text for event in r.all("commentary")] == ["Editing now."]
    assert (tools(r), ended.changed_files) == ([("edit", "completed")], (str(r.model.cwd / "a"),))
    assert (a.state, replies(r)) == ("answered", ["OK"])


async def test_a_turn_that_failed_meanwhile_fails_and_is_not_repeated():
    async with remote([gate := Gate(), Fail(400, "no such model")]) as r:
        a = await cut_at(r, gate)
        gate.release()
        await r.on_server("systemError")
        r.network.mend()
        assert await r.settled(a) == ["failed"]
    assert (a.code, len(r.model.prompts)) == ("run_failed", 1)
    stores_errors = b"no such model" in r.network.answers
    assert ("no such model" if stores_errors else "while the connection was down") in a.reason


@pytest.mark.parametrize("lost", ["requests", "answers"])
async def test_a_steer_in_flight_reaches_the_model_once(lost):
    async with remote([gate := Gate(), "To A."]) as r:
        a = await r.say("A")
        await gate.reached()
        await r.event("receipt", id=a.id, in_history=True)
        setattr(r.network, f"drops_{lost}", True)
        b = await r.say("B")
        await eventually(lambda: r.network.dropped)
        await eventually(lambda: lost == "requests" or b'"result"' in r.network.dropped)
        await r.drop()
        await r.network.mend_until_resumed()
        gate.release()
        assert await r.settled(a, b) == ["answered", "answered"]
    assert r.model.prompts[-1].user_texts == ["A", "B"]
    assert (b.reply, b.via) == ("OK", "followup" if lost == "requests" else "steer")
    # The one listing names the running turn, whose size is measured before the resume.
    listings = r.network.answers.count(b'"result":{"data":[{"id"')
    assert listings == 1, "the older turns were searched"


@pytest.mark.parametrize("lost", ["requests", "answers"])
async def test_a_start_in_flight_reaches_the_model_once(lost):
    async with remote("To A.", [gate := Gate(), "To B."]) as r:
        await r.settled(await r.say("A"))
        await r.event("run.ended")
        setattr(r.network, f"drops_{lost}", True)
        b = await r.say("B")
        await (eventually(lambda: r.network.dropped) if lost == "requests" else gate.reached())
        await r.drop()
        await r.network.mend_until_resumed()
        gate.release()
        assert await r.settled(b) == ["answered"]
    assert [prompt.user_texts for prompt in r.model.prompts] == [["A"], ["A", "B"]]
    assert replies(r) == ["To A.", "To B."]


@pytest.mark.parametrize("approved", ["into the void", "while away", "afterwards"])
async def test_an_open_approval_is_asked_once(approved):
    async with remote(shell("echo ran >> log"), approval_policy="untrusted") as r:
        a = await r.say("A")
        request = await r.event("approval.requested")
        if approved == "into the void":
            r.network.drops_requests = True
            await r.agent.approve("s", request.request_id)
            await eventually(lambda: r.network.dropped)
        await r.drop()
        if approved == "while away":
            await r.agent.approve("s", request.request_id)
        await r.network.mend_until_resumed()
        if approved == "afterwards":
            assert not (r.model.cwd / "log").exists()
            await r.agent.approve("s", request.request_id)
        assert await r.settled(a) == ["answered"]
        assert (r.model.cwd / "log").read_text() == "ran\n"
    assert (len(r.all("approval.requested")), tools(r)) == (1, [("shell", "completed")])


async def test_a_stop_takes_back_an_approval_that_had_not_reached_codex(tmp_path):
    wire = tmp_path / "wire.jsonl"
    async with remote(shell("touch ran"), approval_policy="untrusted", record=wire) as r:
        a = await r.say("A")
        request = await r.event("approval.requested")
        await r.drop()
        await r.agent.approve("s", request.request_id)
        await r.event("approval.resolved")
        await r.say("/stop")
        r.network.mend()
        assert await r.settled(a) == ["interrupted"]
        assert not (r.model.cwd / "ran").exists()
    assert wire.read_text().count("commandExecution/requestApproval") == 2
    assert '"decision"' not in wire.read_text()


async def test_an_edit_that_was_proposed_meanwhile_is_shown_with_its_diff():
    script = [gate := Gate(), shell(patch("a", "new line"))]
    async with remote(script, approval_policy="untrusted") as r:
        a = await cut_at(r, gate)
        gate.release()
        await r.on_server("active", "waitingOnApproval")
        r.network.mend()
        request = await r.event("approval.requested")
        assert ("new line" in request.detail, a.state) == (True, "seen")
        await r.agent.deny("s", request.request_id)
        assert await r.settled(a) == ["answered"]
        assert not (r.model.cwd / "a").exists()
    assert tools(r) == [("edit", "declined")]


@pytest.mark.parametrize("ends", ["while away", "afterwards"])
async def test_a_host_tool_runs_once(ends):
    async with remote(HOLD) as r:
        a = await cut_at(r, r.hold)
        if ends == "afterwards":
            await r.network.mend_until_resumed()
        r.hold.release()
        r.network.mend()
        assert await r.settled(a) == ["answered"]
    assert (len(r.calls), tools(r)) == (1, [("hold", "completed")])
    assert "held" in r.model.prompts[1].tool_results[0]


@pytest.mark.parametrize("ends", ["while away", "afterwards"])
async def test_a_review_is_picked_up(ends):
    async with remote([before := Gate(), Say("Looks fine.", gate=(gate := Gate()))]) as r:
        review = await r.agent.review("s", "Look.")
        await before.reached()
        await r.agent.runtime.request("thread/loaded/list")
        await r.drop()
        before.release()
        await gate.reached()
        if ends == "afterwards":
            await r.network.mend_until_resumed()
        gate.release()
        await r.on_server("idle")
        r.network.mend()
        assert await r.settled(review) == ["answered"]
        await r.drop()
        r.network.mend()
        assert await r.settled(await r.say("A")) == ["answered"]
    assert ("Looks fine." in review.reply, len(replies(r)), len(r.model.prompts)) == (True, 2, 2)


async def test_a_compaction_that_ended_meanwhile_is_not_repeated():
    async with remote("OK", [gate := Gate(), "A summary."]) as r:
        await r.settled(await r.say("A"))
        compaction = await r.agent.compact("s")
        await gate.reached()
        await r.agent.runtime.request("thread/loaded/list")
        await r.drop()
        gate.release()
        await r.on_server("idle")
        r.network.mend()
        assert await r.settled(compaction) == ["answered"]
    assert (len(r.model.prompts), replies(r)) == (2, ["OK"])


async def test_after_a_restart_of_the_server_only_what_the_model_never_saw_is_repeated():
    async with remote(HOLD) as r:
        a = await r.say("A")
        await r.hold.reached()
        b = await r.say("B")
        await r.reach(b, "sent")
        await r.drop()
        await r.server.kill()
        await r.server.start()
        r.network.mend()
        assert await r.settled(a, b) == ["failed", "answered"]
    assert (a.code, b.redelivered, len(r.calls)) == ("runtime_lost", True, 1)
    assert r.model.prompts[-1].user_texts == ["A", "B"]


async def test_a_connection_that_goes_silent_is_replaced():
    async with remote([gate := Gate(), "Done."], probe_s=0.1, request_timeout_s=3) as r:
        a = await r.say("A")
        await gate.reached()
        r.network.stall()
        gate.release()
        assert await r.settled(a) == ["answered"]
    assert (replies(r), len(r.model.prompts)) == (["Done."], 1)


async def waiting_command(r, text="A"):
    """Run a command that reads a pipe. Return the receipt, the writer, and a test for its end."""
    os.mkfifo(pipe := r.model.cwd / "pipe")
    r.model.add(shell("cat pipe"))

    def opened():
        try:
            return os.fdopen(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0)
        except OSError:
            return None

    def gone():
        with (again := opened()) or nullcontext():
            return again is None

    receipt = await r.say(text)
    return receipt, await eventually(opened), gone


@pytest.mark.parametrize("asked", ["connected", "while away", "afterwards"])
async def test_stop_ends_the_turn_and_its_command(asked):
    async with remote() as r:
        a, writer, gone = await waiting_command(r)
        with writer:
            await r.event("tool.started")
            if asked != "connected":
                await r.drop()
            if asked == "afterwards":
                await r.network.mend_until_resumed()
            stop = await r.say("/stop")
            r.network.mend()
            assert await r.settled(a) == ["interrupted"]
            await eventually(gone)
        assert "cat pipe" in stop.reply
        await r.settled(await r.say("B"))
    assert [prompt.user_texts for prompt in r.model.prompts] == [["A"], ["A", "B"]]


async def test_a_turn_that_was_given_up_on_is_stopped_before_the_next_run():
    async with remote(reconnect_s=0) as r:
        a, writer, gone = await waiting_command(r)
        with writer:
            await r.event("tool.started")
            r.network.refuses = True
            await r.drop()
            r.network.mend()
            assert await r.settled(a) == ["failed"]
            assert "failed 5 times in a row" in a.reason and not gone()
            r.network.refuses = False
            assert await r.settled(await r.say("B")) == ["answered"]
            await eventually(gone)
    assert r.model.prompts[-1].user_texts == ["A", "B"]


async def test_a_stop_that_never_reached_the_server_says_so():
    async with remote(reconnect_s=0) as r:
        a, writer, gone = await waiting_command(r)
        with writer:
            await r.event("tool.started")
            r.network.refuses = True
            await r.drop()
            r.network.mend()
            report = await r.agent.stop("s")
            assert (report.unconfirmed, gone()) == (True, False)
            await r.event("notice", code="stop_unconfirmed")
    assert (a.state, a.code, "may still go on" in a.reason) == ("failed", "unverified", True)


@pytest.mark.parametrize("work", ["A", "/goal Read the pipe"])
async def test_work_that_is_set_aside_is_stopped_on_the_server(tmp_path, work):
    async with served() as (model, _, network):
        with anyio.CancelScope() as host:
            async with watching(codex_at(network.url, model), state_dir=tmp_path / "live") as r:
                r.model = model
                _, writer, gone = await waiting_command(r, work)
                await r.event("tool.started")
                r.agent._host._calls.sessions.find("s").journal.update(failed_recoveries=2)
                await r.agent._host.flush()
                killed = shutil.copytree(tmp_path / "live", tmp_path / "killed")
                network.cut()
                host.cancel()
                await anyio.sleep_forever()
        network.mend()
        with writer:
            assert not gone()
            async with watching(codex_at(network.url, model), state_dir=killed) as r:
                await r.event("notice", code="set_aside")
                await eventually(gone)
                b = await r.say("B")
                assert await r.settled(b) == ["answered"]
    assert len(model.prompts) == 2 and model.prompts[-1].user_texts[-1] == "B"
    assert "stop_unconfirmed" not in [notice.code for notice in r.all("notice")]


async def test_a_new_host_picks_up_the_turn_of_one_that_was_killed(tmp_path):
    async with served(Say("The whole answer.", gate=(gate := Gate()))) as (model, _, network):
        with anyio.CancelScope() as host:
            async with watching(codex_at(network.url, model), state_dir=tmp_path) as r:
                await r.reach(await r.say("A", message_id="a"), "seen")
                network.cut()
                host.cancel()
                await anyio.sleep_forever()
        network.mend()
        async with watching(codex_at(network.url, model), state_dir=tmp_path) as r:
            b = await r.say("B", mode="followup")
            await eventually(lambda: b'"initialTurnsPage":{' in network.answers)
            gate.release()
            assert await r.settled(await r.agent.receipt("s", "a"), b) == ["answered", "answered"]
    assert (replies(r), len(model.prompts)) == (["The whole answer.", "OK"], 2)
