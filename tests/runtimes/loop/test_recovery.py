"""A host is killed in the middle of a run, and another takes up its state directory."""

import json
import sqlite3
import sys
from contextlib import closing

import anyio
import pytest

from harness.runtimes.loop.conversation_log import LOST
from harness.store.sqlite import FILE_NAME
from harness.testing import Call, Gate, Say
from tests.runtimes.loop.scripted_loop import hold, scripted_harness, shape, work

pytestmark = pytest.mark.anyio

HOST = """
import os, sys, anyio
from harness import Harness, LoopRuntime, ResponsesModel, Tool

async def work(arguments):
    return arguments["name"]

async def main(base_url, state_dir):
    runtime = LoopRuntime(ResponsesModel("m", base_url=base_url), execution="parallel")
    tools = [Tool("work", "", {}, work), Tool("hold", "", {}, lambda _: anyio.sleep_forever())]
    tools.append(Tool("die", "", {}, lambda _: os._exit(9)))
    async with Harness(runtime, tools=tools, state_dir=state_dir) as agent:
        async with agent.events("s") as events:
            await agent.submit("s", "go", message_id="task")
            async for event in events:
                if event.type in ("tool.ended", "text.delta"):
                    break
        await agent.submit("s", "steer", message_id="steer")
        print("stored", flush=True)
        await anyio.sleep_forever()

anyio.run(main, *sys.argv[1:])
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def crash_and_restart(state_dir, *script, before_kill=None):
    """The two receipts after the restart, and the prompt that answered the steer."""
    async with scripted_harness(*script) as old:
        command = [sys.executable, "-c", HOST, old.model.base_url, str(state_dir)]
        async with await anyio.open_process(command, stderr=None) as host:
            try:
                await host.stdout.receive()
                if before_kill:
                    await before_kill()
            finally:
                host.kill()
    async with scripted_harness(state_dir=state_dir) as new:
        task, steer = [await new.agent.receipt("s", name) for name in ("task", "steer")]
        await steer.wait()
    [prompt] = new.model.prompts
    assert prompt.thread == old.model.prompts[0].thread
    assert new.ran == []
    return task, steer, shape(prompt)


async def test_a_kill_among_tools_keeps_finished_results_and_pairs_the_rest(tmp_path):
    task, steer, prompt = await crash_and_restart(tmp_path, [hold("a"), work("b")])
    assert prompt == ["go", "call", "call", f"result:{LOST}", "result:b", "steer"]
    assert (task.state, task.in_history, steer.state) == ("failed", True, "answered")


async def test_a_call_is_on_disk_before_its_tool_starts(tmp_path):
    async with scripted_harness(Call("die")) as old:
        command = [sys.executable, "-c", HOST, old.model.base_url, str(tmp_path)]
        assert (await anyio.run_process(command, check=False)).returncode == 9
    async with scripted_harness(state_dir=tmp_path) as new:
        await (task := await new.agent.receipt("s", "task")).wait()
        await new.ask("next")
    assert (task.state, new.last) == ("failed", ["go", "call", f"result:{LOST}", "next"])


async def test_a_steer_that_entered_before_the_kill_is_read_once_and_answered(tmp_path):
    first, second = Gate(), Gate()

    async def let_the_steer_enter():
        first.release()
        await second.reached()

    script = Say("first answer", gate=first), second
    _, steer, prompt = await crash_and_restart(tmp_path, *script, before_kill=let_the_steer_enter)
    assert prompt == ["go", "said:first answer", "steer"]
    assert (steer.state, steer.reply) == ("answered", "OK")


async def test_a_message_unseen_at_shutdown_is_continued_as_it_stands(tmp_path):
    gate = Gate()
    async with scripted_harness(gate, state_dir=tmp_path) as old:
        await old.send("go", message_id="task")
        await gate.reached()
    async with scripted_harness(state_dir=tmp_path) as new:
        await (task := await new.agent.receipt("s", "task")).wait()
    assert (task.reply, new.last) == ("OK", ["go"])


async def test_a_transcript_from_a_later_version_is_refused_until_new(tmp_path):
    async with scripted_harness(state_dir=tmp_path) as old:
        await old.ask("one")
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as store, store:
        record = json.dumps({"version": 2, "entry": {}}).encode()
        store.execute("UPDATE transcripts SET item = ?", [record])
    async with scripted_harness(state_dir=tmp_path) as new:
        refused = await new.ask("two")
        await new.ask("/new")
        assert (await new.ask("three")).reply == "OK"
    assert refused.state == "failed" and "format version 2" in refused.reason
