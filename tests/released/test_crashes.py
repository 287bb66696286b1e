"""0.2.0 recovered with other requests than today's, and its recordings of that still replay.

With that release on PYTHONPATH, running this file makes the recordings.
"""

import os
import signal
from pathlib import Path

import anyio
import pytest

from harness import CodexRuntime
from harness.testing import Gate, Say, ScriptedModel, shell
from protocol.cassettes import Player
from tests.runtimes.remote.network import codex_at, served
from tests.watching import WAIT_S, codex_children, codex_on, eventually, watching

FOLDER = Path(__file__).parent / "0.2.0" / "crashes"


async def killed(runtime, kill):
    """The steer dies with Codex, and the recovery finds that it is missing."""
    async with watching(runtime) as chat:
        for text in ("One.", "Two."):
            await chat.settled(await chat.say(text))
        task = await chat.say("Wait.")
        await chat.event("tool.started")
        steer = await chat.say("Also this.")
        await chat.reach(steer, "sent")
        await kill()
        assert await chat.settled(task, steer) == ["failed", "answered"]
    assert (task.code, steer.reply) == ("runtime_lost", "Also done.")


async def dropped(runtime, drop):
    """The turn is still running when the connection is back."""
    async with watching(runtime) as chat:
        task = await chat.say("Think.")
        await chat.reach(task, "seen")
        await drop()
        assert await chat.settled(task) == ["answered"]
        assert (task.reply, runtime.restarts) == ("Thought it over.", 1)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("story", "url", "match"),
    [(killed, None, "exact"), (killed, None, "prompt"), (dropped, "ws://127.0.0.1:1", "prompt")],
)
async def test_a_recorded_recovery_replays(story, url, match):
    path, paths = FOLDER / f"{story.__name__}.jsonl", {"work": Path("/no/folder")}
    player = Player(path, match=match, paths=paths, patience_s=WAIT_S)
    settings = {"sandbox": "workspace-write", "approval_policy": "never", "cwd": "/no/folder"}
    await story(CodexRuntime(replay=player, url=url, **settings), anyio.lowlevel.checkpoint)


async def record():
    async def kill():
        os.kill(*codex_children(), signal.SIGKILL)

    async with ScriptedModel("1", "2", shell("sleep 30"), "Also done.") as model:
        await killed(codex_on(model, record=FOLDER / "killed.jsonl"), kill)

    async def drop():
        network.cut()
        await eventually(lambda: runtime.restarts)
        await network.mend_until_resumed()
        gate.release()

    async with served(Say("Thought it over.", gate=(gate := Gate()))) as (model, _, network):
        runtime = codex_at(network.url, model, record=FOLDER / "dropped.jsonl")
        await dropped(runtime, drop)


if __name__ == "__main__":
    anyio.run(record)
