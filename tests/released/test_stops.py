"""0.2.0 ended work with other requests than today's, and its recordings of that still replay.

With that release on PYTHONPATH, running this file makes the recordings.
"""

from pathlib import Path

import anyio
import pytest

from harness import CodexRuntime, Role
from harness.testing import Gate, Pause, Say, ScriptedModel, shell
from protocol.cassettes import Player
from tests.runtimes.codex.agents import FIRST, SECOND, complete_goal, family, spawn, status_when
from tests.watching import WAIT_S, codex_on, watching

FOLDER = Path(__file__).parent / "0.2.0" / "stops"
SERVER = shell("sleep 100", yield_time_ms=250)


async def goal(runtime):
    async with watching(runtime) as chat:
        await chat.say("/goal Paint the shed")
        await chat.event("text.delta")
        assert (await chat.agent.stop("s")).paused_goal == "Paint the shed"
        await chat.say("/goal resume")
        await chat.event("notice", code="goal_ended")
        await status_when(chat, lambda status: status.state == "idle")
    assert chat.all("reply")[-1].text == "Finished."


async def subagent(runtime):
    async with watching(runtime) as chat:
        assert await chat.settled(await chat.say("Delegate.")) == ["answered"]
        await chat.event("usage", 3)
        assert len((await chat.agent.stop("s")).stopped_subagents) == 1
        status = await chat.agent.status("s")
    assert (status.state, status.subagents, status.background) == ("idle", (), ())


async def background(runtime):
    async with watching(runtime) as chat:
        await chat.settled(await chat.say("Serve."))
        for calls, everything in ((3, False), (4, True)):
            await chat.say("Serve once more.")
            await chat.event("usage", calls)
            report = await chat.agent.stop("s", background=everything)
            left = (await chat.agent.status("s")).background
            assert (report.unconfirmed, len(left)) == (False, not everything)


async def roles(runtime):
    async with watching(
        runtime, roles={"lead": Role(), "guest": Role(sandbox="read-only")}
    ) as chat:
        await chat.settled(await chat.say("Serve.", role="lead"))
        assert await chat.settled(await chat.say("Look.", role="guest")) == ["answered"]
    assert [notice.code for notice in chat.all("notice")] == ["background_ended"]


async def unanswered(runtime):
    roles = {"lead": Role(), "guest": Role(sandbox="read-only")}
    async with watching(runtime, roles=roles) as chat:
        await chat.say("Write.", role="guest")
        await chat.event("text.delta")
        await chat.agent.stop("s")
        assert await chat.settled(await chat.say("Look.", role="lead")) == ["answered"]


def serve_and_wait(prompt):
    is_asked = prompt.body["input"][-1].get("role") == "user"
    return SERVER if is_asked else Pause()


def delegating(generation):
    return {"default": family([spawn(generation), "Delegated."], [SERVER])}


STORIES = {
    "goal": (goal, codex_on, [Say("One coat.", gate=Gate()), complete_goal, "Finished."], {}),
    "subagent-1": (subagent, FIRST, [], delegating("first")),
    "subagent-2": (subagent, SECOND, [], delegating("second")),
    "background": (background, codex_on, [SERVER, "Up."], {"default": serve_and_wait}),
    "roles": (roles, codex_on, [SERVER, "Up.", "Looked."], {}),
    "unanswered": (unanswered, codex_on, [Say("One moment.", gate=Gate()), "Looked."], {}),
}


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("match", ["exact", "prompt"])
@pytest.mark.parametrize("name", STORIES)
async def test_a_recorded_stop_replays(name, match, anyio_backend):
    story, make, *_ = STORIES[name]
    paths = {"work": Path("/no/folder")}
    player = Player(FOLDER / f"{name}.jsonl", match=match, paths=paths, patience_s=WAIT_S)
    settings = {"sandbox": "workspace-write", "approval_policy": "never", "cwd": "/no/folder"}
    await story(CodexRuntime(replay=player, **settings, **getattr(make, "keywords", {})))


async def record():
    for name, (story, make, script, options) in STORIES.items():
        async with ScriptedModel(*script, **options) as model:
            await story(make(model, record=FOLDER / f"{name}.jsonl"))


if __name__ == "__main__":
    anyio.run(record)
