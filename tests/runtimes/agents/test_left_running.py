"""What an agent's finished runs leave running is in view, and `/stop all` ends it."""

import os
import signal
import sys
import uuid
from pathlib import Path

import anyio
import pytest

from harness import AcpRuntime
from harness.runtimes.child import runtime as child_runtime
from harness.testing import Pause, ScriptedModel, shell
from tests.agents import MAKERS, pi_on, run_command
from tests.runtimes.codex.agents import status_when
from tests.watching import eventually, processes, scripted_harness, watching

pytestmark = [pytest.mark.agents, pytest.mark.anyio]


class Server:
    """A command that outlives the tool call which starts it."""

    def __init__(self, argument=""):
        self.marker = f"midturn-{uuid.uuid4().hex}"
        program = f"setsid sh -c 'touch $0; sleep 300; :' {self.marker} {argument}"
        wait = f"until [ -e {self.marker} ]; do sleep 0.05; done"
        self.call = run_command(f"{program} >/dev/null 2>&1 </dev/null & {wait}")

    def running(self):
        return processes(lambda _, line: line.startswith("sh -c touch") and self.marker in line)

    async def ended(self):
        await eventually(lambda: not self.running())


async def leave_running(r, session="s", argument=""):
    server = Server(argument)
    r.model.add(server.call, "It is up.")
    assert await r.settled(await r.say("Start a server.", session)) == ["answered"]
    return server


async def test_a_call_that_the_agent_leaves_in_progress_ends_as_left_running():
    serve = shell("sleep 300", yield_time_ms=250)
    async with scripted_harness(MAKERS["codex-acp"], serve, "It is up.") as r:
        assert await r.settled(await r.say("Start a server.")) == ["answered"]
        assert len((await r.agent.status("s")).background) == 1
    assert [event.status for event in r.all("tool.ended")] == ["left_running"]


async def test_it_is_listed_and_only_stop_all_ends_it(agent_name):
    async with scripted_harness(MAKERS[agent_name], run_command("true")) as r:
        await r.settled(await r.say("<first>"))
        assert (await r.say("/stop all")).reply == "Nothing was running."
        assert r.all("activity") == []
        server = await leave_running(r)
        status = await r.agent.status("s")
        [listed] = status.background
        assert (status.state, server.marker in listed.command) == ("idle", True)
        assert "Left running, until /stop all" in (await r.say("/stop")).reply
        assert server.running()

        reply = (await r.say("/stop all")).reply
        assert reply.startswith("Stopping.\nCommands being ended") and "sleep 300" in reply
        await server.ended()
        await status_when(r, lambda status: status.state == "idle" and not status.background)
        assert await r.settled(await r.say("Go on.")) == ["answered"]
        assert r.model.prompts[-1].count("<first>") == 1
    assert r.all("notice", code="background_ended") == []


async def test_stop_all_in_a_run_reports_it_and_spares_other_sessions(agent_name):
    async with scripted_harness(MAKERS[agent_name]) as r:
        ours, theirs = await leave_running(r), await leave_running(r, "other")
        asked = len(r.model.prompts)
        r.model.add(Pause())
        await r.say("Work.")
        await r.model.prompt(asked)
        report = await r.agent.stop("s", background=True)
        assert [ours.marker in each.command for each in report.stopped_background] == [True]
        assert (report.was_running, report.unconfirmed) == (True, False)
        assert (ours.running(), bool(theirs.running())) == ([], True)
        assert (await r.agent.status("s")).background == ()


async def test_one_that_ends_by_itself_leaves_the_list():
    async with scripted_harness(pi_on) as r:
        [pid] = (await leave_running(r)).running()
        assert (await r.agent.status("s")).background
        os.killpg(pid, signal.SIGKILL)
        await status_when(r, lambda status: not status.background)
        assert (await r.agent.stop("s", background=True)).stopped_background == ()


async def test_stop_all_reaches_one_from_before_a_new_conversation():
    async with scripted_harness(pi_on) as r:
        server = await leave_running(r)
        await r.say("/new")
        await r.settled(await r.say("Afresh."))
        assert len((await r.agent.stop("s", background=True)).stopped_background) == 1
        await server.ended()


async def test_its_end_with_the_agents_process_is_announced(monkeypatch):
    monkeypatch.setattr(child_runtime, "IDLE_S", 0.01)
    async with scripted_harness(pi_on) as r:
        server = await leave_running(r)
        assert server.marker in (await r.event("notice", code="background_ended")).text
        assert (await r.agent.status("s")).background == ()
        await server.ended()


async def test_it_ends_when_the_session_may_move_to_another_host():
    async with scripted_harness(pi_on) as r:
        server = await leave_running(r)
        await r.agent.runtime.let_go("s")
        await r.agent.runtime.let_go("one that never had a run")
        await server.ended()


async def test_its_command_line_shows_no_secret(monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", secret := uuid.uuid4().hex)
    async with scripted_harness(pi_on) as r:
        server = await leave_running(r, argument="$DEPLOY_TOKEN")
        assert processes(lambda _, line: secret in line)
        [listed] = (await r.agent.status("s")).background
    assert server.marker in listed.command and secret not in listed.command


async def test_an_agents_own_helper_is_no_command_and_an_orphan_beside_it_is():
    program = Path(__file__).with_name("stand_in.py")
    async with watching(AcpRuntime([sys.executable, program])) as r:
        receipt = await r.say("spawn")
        await r.settled(receipt)
        helper, orphan = map(int, receipt.reply.split())
        report = await r.agent.stop("s", background=True)
        alive = processes(lambda *_: True)
    assert [each.id for each in report.stopped_background] == [str(orphan)]
    assert (helper in alive, orphan in alive) == (True, False)


HOST = """
import sys, types, anyio
from pathlib import Path
from tests.agents import pi_on
from tests.watching import watching

async def main(url, home, cwd, state):
    model = types.SimpleNamespace(base_url=url, home=Path(home), cwd=Path(cwd))
    async with watching(pi_on(model), state_dir=state) as r:
        await r.settled(await r.say("Start a server."))
        print("ready", flush=True)
        await anyio.sleep_forever()

anyio.run(main, *sys.argv[1:])
"""


async def kill_a_host_that_left_a_command(model, state_dir):
    words = map(str, [model.base_url, model.home, model.cwd, state_dir])
    async with await anyio.open_process(
        [sys.executable, "-c", HOST, *words], stderr=None, cwd=Path(__file__).parents[3]
    ) as host:
        try:
            with anyio.fail_after(60):
                assert b"ready" in await host.stdout.receive()
        finally:
            host.kill()


async def test_the_next_host_ends_what_an_idle_one_left_when_it_was_killed(tmp_path):
    server = Server()
    async with ScriptedModel(server.call) as model:
        await kill_a_host_that_left_a_command(model, tmp_path / "state")
        async with watching(pi_on(model), state_dir=tmp_path / "another"):
            assert server.running()
        async with watching(pi_on(model), state_dir=tmp_path / "state"):
            await server.ended()


@pytest.mark.parametrize("then", ["/stop all", "Go on."])
async def test_the_sessions_next_run_ends_what_the_next_host_could_not_find(tmp_path, then):
    server = Server()
    async with ScriptedModel(server.call) as model:
        await kill_a_host_that_left_a_command(model, tmp_path / "state")
        moved = (tmp_path / "state").rename(tmp_path / "moved")
        async with watching(pi_on(model), state_dir=moved) as r:
            assert server.running()
            receipt = await r.say(then)
            await server.ended()
            if then == "/stop all":
                assert "sleep 300" in receipt.reply
            else:
                assert server.marker in (await r.event("notice", code="background_ended")).text
