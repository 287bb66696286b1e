"""How a profile's `setup` and `publish` commands are run."""

import secrets

import anyio
import pytest

from harness.sessions.shell import MAX_OUTPUT_CHARS, CommandFailed, Shell
from tests.watching import eventually, processes

pytestmark = pytest.mark.anyio


@pytest.fixture
def sleep():
    """A command line that no other test has."""
    return f"sleep 600.{secrets.randbelow(10**9)}"


def running(line):
    return processes(lambda _, command: command.startswith(line))


async def test_output_is_one_stream_of_which_only_the_end_is_kept(tmp_path):
    run = Shell({}).run
    assert await run("x", "echo a; echo b >&2; cat; pwd", tmp_path, 60) == f"a\nb\n{tmp_path}"
    with pytest.raises(CommandFailed, match="the x command failed with status 3, and") as failed:
        await run("x", "yes | head -c 20000000; echo last; exit 3", tmp_path, 60)
    assert str(failed.value).endswith("y\nlast")
    assert len(str(failed.value)) < MAX_OUTPUT_CHARS + 100
    with pytest.raises(CommandFailed, match="could not be started"):
        await run("x", "true", tmp_path / "missing", 60)


async def test_it_gets_no_secret_of_midturns_and_shows_none_of_the_operators(tmp_path, monkeypatch):
    monkeypatch.setenv("MIDTURN_TOKEN", "the gateway's")
    monkeypatch.setenv("GH_TOKEN", "made-up-for-a-test")
    command = 'echo "[$MIDTURN_TOKEN] ${#GH_TOKEN} $GH_TOKEN $MIDTURN_TITLE"'
    said = await Shell({}).run("x", command, tmp_path, 60, {"MIDTURN_TITLE": "$(pwd)"})
    assert said == "[] 18 [redacted] $(pwd)"


@pytest.mark.parametrize("ending", ["exit", "time limit", "cancellation"])
async def test_nothing_that_it_started_outlives_it(tmp_path, sleep, ending):
    """One child leaves the process group and ignores SIGTERM, and one drops its environment."""
    command = f"""
        setsid sh -c 'trap "" TERM; touch one; exec {sleep}' &
        env -i sh -c 'touch two; exec {sleep}' &
        until [ -e one ] && [ -e two ]; do sleep 0.01; done; echo begun; touch begun"""
    run = Shell({}).run
    if ending == "exit":
        assert await run("x", command, tmp_path, 60) == "begun"
    elif ending == "time limit":
        with pytest.raises(CommandFailed, match="the x command took over"):
            await run("x", f"{command}; wait", tmp_path, 0.5)
    else:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(run, "x", f"{command}; wait", tmp_path, 60)
            await eventually(lambda: len(running(sleep)) == 2)
            tasks.cancel_scope.cancel()
    await eventually(lambda: not running(sleep))
