"""0.2.0 did less with its agents than today's code, and its recordings still replay.

Each story asserts what that release did. With it on PYTHONPATH, running this file makes the
recordings.
"""

import json
import sys
from pathlib import Path

import anyio
import pytest

from harness import AcpRuntime, CodexRuntime, PiRuntime
from harness.testing import Gate, Say, ScriptedModel
from protocol.cassettes import Player
from tests.agents import pi_on
from tests.watching import WAIT_S, codex_on, eventually, watching

FOLDER = Path(__file__).parent / "0.2.0" / "agents"
STAND_IN = Path(__file__).parents[1] / "runtimes" / "agents" / "stand_in.py"
WATCHER = """import { existsSync, rmSync } from "node:fs";
export default (pi) => {
    setInterval(() => {
        if (!existsSync("go")) return;
        rmSync("go");
        const message = { customType: "build", content: "The build ended.", display: true };
        pi.sendMessage(message, { triggerTurn: true });
    }, 10).unref();
};"""


async def reply_to(chat, text):
    receipt = await chat.say(text)
    await chat.settled(receipt)
    return receipt.reply


async def blocked_login(runtime, log_in):
    """The process that refused the conversation twice was asked a third time."""
    async with watching(runtime) as chat:
        receipt = await chat.say("hello")
        await chat.event("notice", code="paused")
        await chat.say("/resume")
        await chat.event("notice", 2, code="paused")
        await log_in()
        await chat.say("/resume")
        assert (await chat.settled(receipt), receipt.reply) == (["answered"], "OK")


async def acp_between_turns(runtime, let_it_go_on):
    """Its text was dropped, and its request for approval was refused unseen."""
    async with watching(runtime) as chat:
        for text in ("later", "later-edit"):
            assert await reply_to(chat, text) == "OK"
            await let_it_go_on()
        assert await reply_to(chat, "hello") == "OK"
    assert [event.kind for event in chat.all("run.started")] == ["turn"] * 3
    assert chat.all("tool.started") + chat.all("approval.requested") == []


async def pi_between_turns(runtime, let_it_go_on):
    """The turn that an extension began was dropped."""
    async with watching(runtime) as chat:
        assert await reply_to(chat, "Build it.") == "Building."
        await let_it_go_on()
        assert await reply_to(chat, "Thanks.") == "Bye."
    assert [event.text for event in chat.all("reply")] == ["Building.", "Bye."]


async def only_resume(runtime, _):
    """The next process began a new conversation."""
    async with watching(runtime) as chat:
        assert await reply_to(chat, "hello") == "OK"
        await reply_to(chat, "die")
        assert await reply_to(chat, "hello") == "OK"
    assert len(chat.all("notice", code="context_lost")) == 1


async def skill_in_steer(runtime, let_it_answer):
    """The steer went to Codex as it was written."""
    async with watching(runtime) as chat:
        await chat.reach(await chat.say("Draw it."), "seen")
        steer = await chat.say("Use $imagegen.")
        await chat.reach(steer, "sent")
        await let_it_answer()
        assert (await chat.settled(steer), steer.via) == (["answered"], "steer")


@pytest.mark.anyio
@pytest.mark.parametrize(
    "story", [blocked_login, acp_between_turns, pi_between_turns, only_resume, skill_in_steer]
)
async def test_a_recorded_agent_replays(story):
    path = FOLDER / f"{story.__name__}.jsonl"
    player = Player(path, paths={"work": Path("/no/folder")}, patience_s=WAIT_S)
    runtime = AcpRuntime(["agent"], cwd="/no/folder", replay=player)
    if story is pi_between_turns:
        runtime = PiRuntime(model="scripted", cwd="/no/folder", replay=player)
    elif story is skill_in_steer:
        settings = {"sandbox": "workspace-write", "approval_policy": "never", "cwd": "/no/folder"}
        runtime = CodexRuntime(replay=player, **settings)
    await story(runtime, anyio.lowlevel.checkpoint)


async def record():
    async with ScriptedModel("Building.", "It passed.", "Bye.") as model:
        go, login = model.cwd / "go", model.cwd / "login"

        async def on_stand_in(story, step, **env):
            path = FOLDER / f"{story.__name__}.jsonl"
            command = [sys.executable, STAND_IN]
            await story(AcpRuntime(command, cwd=model.cwd, env=env, record=path), step)

        async def log_in():
            login.touch()

        methods = json.dumps({"authMethods": [{"id": "web", "name": "web"}]})
        await on_stand_in(
            blocked_login, log_in, GUARDED="session/new", LOGIN=str(login), HELLO=methods
        )

        async def let_stand_in_go_on():
            go.touch()
            await eventually(lambda: not go.exists())
            await anyio.sleep(0.5)

        await on_stand_in(acp_between_turns, let_stand_in_go_on, GO=str(go))

        resumes = json.dumps({"agentCapabilities": {"sessionCapabilities": {"resume": {}}}})
        await on_stand_in(only_resume, None, HELLO=resumes)

        async def let_pi_go_on():
            go.touch()
            await model.prompt(1)
            await anyio.sleep(1)

        (model.home / "extension.js").write_text(WATCHER)
        extensions = [str(model.home / "extension.js")]
        runtime = pi_on(model, FOLDER / "pi_between_turns.jsonl", extensions=extensions)
        await pi_between_turns(runtime, let_pi_go_on)

    async def let_it_answer():
        gate.release()

    async with ScriptedModel(Say("Drawing.", gate=(gate := Gate())), "Drawn.") as model:
        await skill_in_steer(codex_on(model, record=FOLDER / "skill_in_steer.jsonl"), let_it_answer)


if __name__ == "__main__":
    anyio.run(record)
