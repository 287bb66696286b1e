"""0.2.0 left a guest's unanswered message in the history, and its recordings of that still replay.

With that release on PYTHONPATH, running this file makes the recordings.
"""

from pathlib import Path

import anyio
import pytest

from harness import AcpRuntime, CodexRuntime, PiRuntime, Role
from harness.testing import Fail, Gate, Say, ScriptedModel
from protocol.cassettes import Player
from tests.agents import codex_acp_on, pi_on
from tests.watching import WAIT_S, codex_on, watching

FOLDER = Path(__file__).parent / "0.2.0" / "unanswered"
MAKERS = {"acp": codex_acp_on, "pi": pi_on, "codex": codex_on}


async def story(runtime, **role):
    """The guest's first message is stopped, and its second fails."""
    async with watching(runtime, roles={"lead": Role(**role), "guest": Role(**role)}) as chat:
        stopped = await chat.say("Write.", role="guest")
        await chat.event("text.delta")
        await chat.agent.stop("s")
        first = await chat.say("Look.", role="lead")
        await chat.settled(stopped, first)
        await chat.settled(await chat.say("Write again.", role="guest"))
        second = await chat.say("Look again.", role="lead")
        await chat.settled(second)
    assert (stopped.state, first.reply, second.reply) == ("interrupted", "Looked.", "Once more.")
    assert chat.all("notice", code="context_lost") == []


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("match", ["exact", "prompt"])
@pytest.mark.parametrize("name", MAKERS)
async def test_a_lead_goes_on_in_the_recorded_conversation(name, match, anyio_backend):
    paths = {"work": Path("/no/folder")}
    player = Player(FOLDER / f"{name}.jsonl", match=match, paths=paths, patience_s=WAIT_S)
    options = {"cwd": "/no/folder", "replay": player}
    if name == "acp":
        await story(AcpRuntime(["agent"], **options), reads="host")
    elif name == "pi":
        await story(PiRuntime(model="scripted", **options), reads="host")
    else:
        await story(CodexRuntime(sandbox="workspace-write", approval_policy="never", **options))


async def record():
    for name, make in MAKERS.items():
        script = Say("One moment.", gate=Gate()), "Looked.", Fail(400), "Once more."
        async with ScriptedModel(*script) as model:
            await story(make(model, record=FOLDER / f"{name}.jsonl"))


if __name__ == "__main__":
    anyio.run(record)
