"""Work on a server that other clients share, and that outlives our connection."""

import shutil

import anyio
import pytest

from harness import Route
from harness.testing import Gate, Pause, ScriptedModel, shell
from protocol import connect
from protocol.transports.websocket import websocket
from tests.runtimes.codex.agents import Command, complete_goal, family, spawn, status_when
from tests.runtimes.remote.network import TOKEN, Server, codex_at, remote
from tests.watching import HOLD, watching

pytestmark = pytest.mark.anyio

DEV = Route(channel="slack", to="#dev")


@pytest.fixture
def anyio_backend():
    return "asyncio"


def another_client(server, **options):
    return connect(websocket(server.url, token=TOKEN), **options)


async def test_another_clients_turn_is_a_run_that_can_be_steered():
    async with remote("Hello.", HOLD, "For both.") as r, another_client(r.server) as other:
        await r.settled(await r.say("Hi.", route=DEV))
        await other.start_turn((await r.agent.status("s")).thread, "Theirs.", client_id="theirs")
        await r.hold.reached()
        assert ((await r.agent.status("s")).run_kind, r.agent.load().runs) == ("agent", 1)
        steer = await r.say("Ours.")
        await r.handed_over(steer)
        r.hold.release()
        assert await r.settled(steer) == ["answered"]
    assert (steer.via, steer.reply) == ("steer", "For both.")
    assert r.model.prompts[-1].user_texts[1:] == ["Theirs.", "Ours."]


async def test_its_reply_has_the_last_route_and_a_stop_ends_it():
    command = Command()
    async with remote("Hello.", "Theirs.", command.call) as r, another_client(r.server) as other:
        await r.settled(await r.say("Hi.", route=DEV))
        thread = (await r.agent.status("s")).thread
        await other.start_turn(thread, "One.")
        assert (await r.event("reply", text="Theirs.")).routes == (DEV,)
        await r.event("run.ended", 2)
        await other.start_turn(thread, "Two.")
        await command.started(r)
        assert (await r.agent.stop("s")).was_running
        await r.on_server("idle")
        await command.ended()


async def test_another_clients_review_ends_its_run():
    async with remote("Hello.", "Looks fine.") as r, another_client(r.server) as other:
        await r.settled(await r.say("Hi."))
        await other.start_review((await r.agent.status("s")).thread, "Look.")
        assert (await r.event("run.ended", 2)).status == "completed"
        await status_when(r, lambda status: status.state == "idle")


async def test_a_message_that_races_another_clients_turn_is_read_once():
    async with remote() as r, another_client(r.server) as other:
        await r.settled(await r.say("Hi."))
        thread = (await r.agent.status("s")).thread
        for number in range(12):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(other.start_turn, thread, "Theirs.")
                await anyio.sleep(number / 1000)
                receipt = await r.say(f"<{number}>")
            assert await r.settled(receipt) == ["answered"]
        await status_when(r, lambda status: status.state == "idle")
    assert [r.model.prompts[-1].count(f"<{number}>") for number in range(12)] == [1] * 12


async def test_another_clients_subagent_is_not_ours_and_its_request_is_left_to_that_client():
    write = shell("touch theirs", sandbox_permissions="require_escalated", justification="Why")

    async def approve(request):
        # Ours would answer first, if it answered at all.
        await r.agent.runtime.request("thread/loaded/list", {})
        return {"decision": "accept"}

    async with remote() as r, another_client(r.server, on_request=approve) as other:
        r.model.default = family([spawn("first"), "Delegated."], [write, "Done."])
        options = {"cwd": str(r.model.cwd), "approvalPolicy": "on-request"}
        await other.start_turn((await other.start_thread(**options)).id, "Go.")
        await r.model.prompt(3)
        assert ((r.model.cwd / "theirs").exists(), r.events) == (True, [])


async def test_subagents_are_found_again_after_the_connection_drops():
    command = Command()
    async with remote() as r:
        r.model.default = family([spawn("second"), "Delegated."], [command.call])
        await r.settled(await r.say("Go."))
        await command.started(r)
        await r.drop()
        r.network.mend()
        await r.event("run.ended", 2)
        assert len((await r.agent.status("s")).subagents) == 1
        assert not (await r.agent.stop("s")).unconfirmed
        await command.ended()


async def test_a_shutdown_leaves_no_subagent_running_on_the_server():
    command = Command()
    async with ScriptedModel() as model, Server(model) as server:
        model.default = family([spawn("second"), "Delegated."], [command.call])
        async with watching(codex_at(server.url, model)) as r:
            r.model = model
            await r.settled(await r.say("Go."))
            await command.started(r)
            [subagent] = (await r.agent.status("s")).subagents
        await server.wait_for(subagent.id, "idle")
        await command.ended()


async def test_what_went_on_while_the_host_was_dead_is_in_view_again(tmp_path):
    gate = Gate()
    parent = [spawn("second"), [gate, "One."], complete_goal, "Finished."]
    async with ScriptedModel(default=family(parent, [Pause()])) as model, Server(model) as server:
        with anyio.CancelScope() as life:
            async with watching(codex_at(server.url, model), state_dir=tmp_path / "live") as r:
                await r.say("/goal Paint the shed", route=DEV)
                await gate.reached()
                await status_when(r, lambda status: status.subagents)
                await r.say("/status")
                # What a kill would leave. A cancelled harness says nothing more to the server.
                shutil.copytree(tmp_path / "live", tmp_path / "left")
                life.cancel()
        async with watching(codex_at(server.url, model), state_dir=tmp_path / "left") as r:
            status = await status_when(r, lambda status: status.subagents)
            assert (status.state, status.goal.state) == ("running", "active")
            gate.release()
            assert (await r.event("reply", text="Finished.")).routes == (DEV,)
            await r.agent.stop("s")
            await server.wait_for(status.subagents[0].id, "idle")


async def test_stop_all_reaches_a_command_from_before_a_new_conversation_and_a_restart(tmp_path):
    command = Command(yield_time_ms=250)
    async with (
        ScriptedModel(command.call) as model,
        Server(model) as server,
        another_client(server) as other,
    ):
        async with watching(codex_at(server.url, model), state_dir=tmp_path) as r:
            await r.settled(await r.say("Start a server."))
            # Codex would otherwise unload the thread a minute after the host has gone.
            await other.resume_thread((await r.agent.status("s")).thread)
            await r.say("/new")
            await r.settled(await r.say("Afresh."))
        async with watching(codex_at(server.url, model), state_dir=tmp_path) as r:
            assert command.alive()
            report = await r.agent.stop("s", background=True)
            assert [command.marker in each.command for each in report.stopped_background] == [True]
            await command.ended()
