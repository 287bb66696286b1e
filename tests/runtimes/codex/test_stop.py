"""Stop means stop, on the real binary."""

import functools
import os
import subprocess
import uuid
from contextlib import asynccontextmanager

import pytest

from harness import QueueSettings
from harness.testing import ScriptedModel, shell
from tests.runtimes.codex.agents import Command
from tests.watching import codex_on, eventually, patch, processes, scripted_harness, texts, watching

pytestmark = pytest.mark.anyio


async def test_stop_ends_the_command_and_says_what_was_cancelled_finished_and_changed():
    command = Command()
    script = shell(patch("edited.txt", "x")), shell("echo x > written.txt"), command.call
    async with scripted_harness(codex_on, *script) as r:
        first = await r.say("start")
        await command.started(r)
        await r.event("tool.started", 3)
        buffered = await r.say("buffered")
        await r.reach(buffered, "sent")
        waiting = await r.say("waiting", mode="followup")
        reply = (await r.say("/stop")).reply
        assert await r.settled(first, buffered, waiting) == ["interrupted", *["cancelled"] * 2]
        await command.ended()
        await r.settled(await r.say("next"))
    assert texts(r.model.prompts[-1]) == ["start", "next"]
    cancelled, _, rest = reply.partition("Being ended (1):")
    stopped, _, rest = rest.partition("Already finished (2):")
    finished, _, changed = rest.partition("Files changed")
    assert '"waiting"' in cancelled and '"buffered"' in cancelled and "sleep 100" in stopped
    assert all(
        name in part for name in ("edited.txt", "written.txt") for part in (finished, changed)
    )


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_in_a_repository_a_stop_also_reports_deletions_and_hidden_folders():
    command = Command()
    work = "rm -r src; echo y > .github/ci/old.yml; echo y > .github/ci/new.yml; echo y > .cache/a"
    async with scripted_harness(codex_on, shell(work), command.call) as r:
        cwd = r.model.cwd
        for name in ("src/deep/a.py", ".github/ci/old.yml", "docs/earlier.md", ".cache/a"):
            (cwd / name).parent.mkdir(parents=True)
            (cwd / name).write_text("x")
        for words in ("init -q", "add src .github docs"):
            subprocess.run(["git", *words.split()], cwd=cwd, check=True)
        (cwd / "docs/earlier.md").unlink()
        await r.say("start")
        await command.started(r)
        report = await r.agent.stop("s")
    changed = {os.path.relpath(path, cwd) for path in report.changed_files}
    assert changed == {"src/deep/a.py", ".github/ci/old.yml", ".github/ci/new.yml", command.marker}


@pytest.mark.parametrize("how", ["interrupt mode", "review", "leaving"])
async def test_every_way_of_stopping_ends_the_command(how):
    command = Command()
    mode = QueueSettings("interrupt")
    async with scripted_harness(codex_on, command.call, queue=mode) as r:
        first = await (r.agent.review("s", "Look.") if how == "review" else r.say("start"))
        await command.started(r)
        if how == "interrupt mode":
            assert await r.settled(await r.say("instead")) == ["answered"]
        if how == "review":
            assert (await r.agent.stop("s")).was_running
        if how != "leaving":
            await command.ended()
    await command.ended()
    assert first.state == "interrupted"
    assert len(r.all("reply")) == (how == "interrupt mode")


async def test_stop_spares_other_sessions_and_what_earlier_runs_left_running():
    server, others, ours = Command(yield_time_ms=250), Command(), Command()
    async with scripted_harness(codex_on, server.call, "Serving.", others.call, ours.call) as r:
        await r.settled(await r.say("serve"))
        await server.started(r)
        await r.say("work", "other")
        await others.started(r)
        await r.say("work")
        await ours.started(r)
        await r.agent.stop("s")
        await ours.ended()
        assert server.alive() and others.alive()


@asynccontextmanager
async def detached_earlier(*script):
    """A session whose finished run has left a command that Codex does not know of."""
    marker = uuid.uuid4().hex
    detach = f"setsid sh -c 'touch up; sleep 100; : {marker}' >/dev/null 2>&1 &"
    start = shell(f"{detach} until [ -e up ]; do sleep 0.05; done")
    unsandboxed = functools.partial(codex_on, sandbox="danger-full-access")
    async with scripted_harness(unsandboxed, start, "It is up.", *script) as r:
        r.running = lambda: processes(lambda _, line: marker in line)
        await r.settled(await r.say("start"))
        yield r


async def test_stop_all_ends_and_reports_a_command_that_detached_itself_in_an_earlier_run():
    async with detached_earlier() as r:
        assert (await r.agent.stop("s")).stopped_background == ()
        assert r.running()
        [ended] = (await r.agent.stop("s", background=True)).stopped_background
        assert ended.command.startswith("sh -c 'touch up; sleep 100;")
        await eventually(lambda: not r.running())
        assert (await r.agent.status("s")).background == ()


async def test_the_reply_to_stop_all_names_a_detached_command():
    async with detached_earlier() as r:
        reply = (await r.say("/stop all")).reply
        assert reply.startswith("Stopping.\nCommands being ended") and "touch up" in reply
        await eventually(lambda: not r.running())
        assert (await r.say("/stop all")).reply == "Nothing was running."


async def test_stop_all_reports_each_command_once_whether_or_not_codex_knew_it():
    server, ours = Command(yield_time_ms=250), Command()
    async with detached_earlier(server.call, "Serving.", ours.call) as r:
        await r.settled(await r.say("serve"))
        await r.say("work")
        await ours.started(r)
        await r.event("tool.started", 3)
        report = await r.agent.stop("s", background=True)
    listed, detached = report.stopped_background
    assert server.marker in listed.command and "touch up" in detached.command
    assert len(report.stopped_tools) == 1


async def test_stop_ends_a_command_that_detached_itself():
    marker = uuid.uuid4().hex
    detached = shell(f"setsid sh -c 'touch up; sleep 100; : {marker}' >/dev/null 2>&1 & sleep 100")
    async with scripted_harness(
        functools.partial(codex_on, sandbox="danger-full-access"), detached
    ) as r:
        await r.say("start")
        await eventually((r.model.cwd / "up").exists)
        await r.agent.stop("s")
        await eventually(lambda: not processes(lambda _, line: marker in line))


async def test_a_stop_leaves_no_mount_point_beside_a_state_directory_in_the_working_folder():
    async with ScriptedModel(shell("touch begun; sleep 60")) as model:
        data = model.cwd / "data"
        runtime = codex_on(model, sandbox="workspace-write")
        async with watching(runtime, state_dir=data / "state") as r:
            await r.say("work")
            await eventually((model.cwd / "begun").exists)
            await r.agent.stop("s")
        assert os.listdir(data) == ["state"]
