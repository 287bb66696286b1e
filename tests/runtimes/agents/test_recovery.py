"""A killed agent, a killed host, and a conversation that is gone."""

import os
import shutil
import signal
import subprocess
import sys
import uuid

import anyio
import pytest

from harness.testing import ScriptedModel
from tests.agents import MAKERS, hold, pi_on, run_command
from tests.watching import agent_children, eventually, processes, scripted_harness, watching

pytestmark = [pytest.mark.agents, pytest.mark.anyio]

HOST = """
import sys, anyio
from pathlib import Path
from types import SimpleNamespace
from tests.agents import MAKERS
from tests.watching import watching

async def main(name, url, home, cwd, state):
    model = SimpleNamespace(base_url=url, home=Path(home), cwd=Path(cwd))
    async with watching(MAKERS[name](model), state_dir=state) as r:
        await r.settled(await r.say("<earlier>"))
        await r.say("<work>", message_id="work")
        await r.event("tool.started")
        note = await r.say("<note>", message_id="note")
        if name != "opencode":
            await r.reach(note, "sent")
        print("ready", flush=True)
        await anyio.sleep_forever()

anyio.run(main, *sys.argv[1:])
"""


async def test_a_killed_agent_goes_on_with_its_history_and_a_waiting_steer(agent_name):
    async with scripted_harness(MAKERS[agent_name], "Noted.", hold) as r:
        await r.settled(await r.say("<earlier>"))
        work = await r.say("<work>")
        await r.hold.reached()
        await r.reach(work, "seen")
        note = await r.say("<note>")
        if agent_name != "opencode":
            await r.reach(note, "sent")
        [pid] = agent_children()
        os.kill(pid, signal.SIGKILL)
        assert await r.settled(work, note) == ["failed", "answered"]
    assert work.code == "runtime_lost"
    assert [r.model.prompts[-1].count(t) for t in ("<earlier>", "<work>", "<note>")] == [1, 1, 1]
    assert not r.all("notice", code="context_lost")


async def test_the_next_host_ends_a_killed_hosts_commands_and_goes_on(agent_name, tmp_path):
    marker = f"midturn-{uuid.uuid4().hex}"

    def running():
        return processes(lambda _, line: line == f"sh -c sleep 300; : {marker} ")

    command = run_command(f"setsid sh -c 'sleep 300; :' {marker} & sleep 300")
    async with ScriptedModel("Noted.", command) as model:
        runtime = MAKERS[agent_name](model)
        words = [agent_name, model.base_url, model.home, model.cwd, tmp_path]
        async with await anyio.open_process(
            [sys.executable, "-c", HOST, *map(str, words)], stderr=None, stdin=subprocess.DEVNULL
        ) as host:
            try:
                assert b"ready" in await host.stdout.receive()
                await eventually(running)
            finally:
                host.kill()
        async with watching(runtime, state_dir=tmp_path) as r:
            await r.event("receipt", id="work", state="failed", code="runtime_lost")
            assert not running()
            await r.event("receipt", id="note", state="answered")
    assert [model.prompts[-1].count(t) for t in ("<earlier>", "<work>", "<note>")] == [1, 1, 1]


async def test_a_conversation_that_is_gone_is_replaced_with_a_notice(agent_name, tmp_path):
    async with ScriptedModel() as model:
        kept = {path.name for path in model.home.iterdir()}
        async with watching(MAKERS[agent_name](model), state_dir=tmp_path) as r:
            await r.settled(await r.say("<first>"))
        for path in model.home.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name not in kept:
                path.unlink()
        async with watching(MAKERS[agent_name](model), state_dir=tmp_path) as r:
            second = await r.say("<second>")
            assert await r.settled(second) == ["answered"], second.reason
    assert len(r.all("notice", code="context_lost")) == 1
    assert [model.prompts[-1].count(t) for t in ("<first>", "<second>")] == [0, 1]


async def test_a_sessions_idle_process_is_ended_and_its_history_stays(monkeypatch):
    monkeypatch.setattr("harness.runtimes.child.runtime.MAX_IDLE", 1)
    async with scripted_harness(pi_on) as r:
        for session in "aba":
            await r.settled(await r.say(f"<{session}>", session))
            await eventually(lambda: len(processes(lambda parent, _: parent == os.getpid())) == 1)
    assert [r.model.prompts[-1].count(text) for text in ("<a>", "<b>")] == [2, 0]
