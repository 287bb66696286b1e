"""`CodexRuntime(record=)` on the real Codex, and `CodexRuntime(replay=)` without it."""

import os
import random
import re
import signal
import traceback

import anyio
import pytest

from harness import CodexRuntime, Harness, Tool, current_session
from harness.testing import Call, ScriptedModel, shell
from protocol.cassettes import CassetteError, Player, Recorder, ReplayMismatch
from tests.protocol.cassettes.small_cassettes import BURST, ROOT, frames_of, lines_of
from tests.watching import WAIT_S, codex_children, codex_on, eventually, virtual_time, watching

SESSIONS = [f"s{number}" for number in range(6)]
SETTINGS = {"sandbox": "workspace-write", "approval_policy": "never"}


def replaying(path, **options):
    """Neither the binary nor the folder exists."""
    return CodexRuntime(replay=path, binary="/no/codex", cwd="/no/folder", **SETTINGS | options)


def patient(path):
    return replaying(Player(path, patience_s=WAIT_S))


async def crowd(runtime, sessions, pause=anyio.lowlevel.checkpoint):
    """All say the same at first. Then each has its own tool result, steer and second run."""
    released, replies = {session: anyio.Event() for session in sessions}, {}

    async def whose(_):
        await released[current_session()].wait()
        return current_session()

    async def talk(session):
        await pause()
        first = await chat.say("Hello.", session)
        await chat.event("tool.started", session=session)
        await pause()
        steer = await chat.say(f"Steer of {session}.", session)
        await chat.reach(steer, "sent")
        released[session].set()
        await chat.settled(first, steer)
        await pause()
        last = await chat.say(f"Last of {session}.", session)
        await chat.settled(last)
        replies[session] = steer.via, steer.reply, last.reply

    tools = [Tool("whose", "Names the session.", {"type": "object"}, whose)]
    async with watching(runtime, tools=tools) as chat, anyio.create_task_group() as tasks:
        for session in sessions:
            tasks.start_soon(talk, session)
    assert replies == {s: ("steer", f"Re: Steer of {s}.", f"Re: Last of {s}.") for s in sessions}


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    def answer(prompt):
        return f"Re: {prompt.user_texts[-1]}" if prompt.tool_results else Call("whose")

    async def record():
        async with ScriptedModel(default=answer) as model:
            await crowd(codex_on(model, record=path), SESSIONS)

    path = tmp_path_factory.mktemp("crowd") / "crowd.jsonl"
    anyio.run(record)
    return path


@pytest.mark.anyio
@pytest.mark.parametrize("order", [1, -1])
async def test_concurrent_sessions_each_get_their_own_answers(crowded, order):
    await crowd(patient(crowded), SESSIONS[::order])


@pytest.mark.parametrize("seed", range(12))
@virtual_time
async def test_concurrent_sessions_replay_in_any_order(crowded, seed):
    rng = random.Random(seed)
    pause_s = [0, 0.001, 0.01, 0.5, 3]
    await crowd(patient(crowded), SESSIONS, lambda: anyio.sleep(rng.choice(pause_s)))


@pytest.mark.anyio
async def test_a_recording_names_no_folder_and_replays_in_another(tmp_path):
    async def where(runtime):
        async with watching(runtime) as chat:
            await chat.settled(await chat.say("Where are we?"))
        return chat.all("tool.ended")[0].output

    path = tmp_path / "c.jsonl"
    async with ScriptedModel(shell("pwd")) as model:
        assert await where(codex_on(model, record=path)) == f"{model.cwd}\n"
    assert re.fullmatch(r"\d+\.\d+\.\d+", lines_of(path)[0]["codex"])
    assert model.cwd.parent.name not in path.read_text()
    assert await where(replaying(path)) == "/no/folder\n"


@pytest.mark.anyio
async def test_a_crash_and_the_recovery_are_replayed(tmp_path):
    async def survive(runtime, crash):
        async with watching(runtime) as chat:
            await chat.settled(await chat.say("One."))
            crash()
            await eventually(lambda: runtime.restarts)
            return (await (await chat.say("Two.")).wait()).reply

    def kill():
        [child] = codex_children()
        os.kill(child, signal.SIGKILL)

    path = tmp_path / "c.jsonl"
    async with ScriptedModel("First.", "Second.") as model:
        assert await survive(codex_on(model, record=path), kill) == "Second."
    assert frames_of(path, "closed") == ["Codex exited with status -9"]
    assert await survive(patient(path), lambda: None) == "Second."


@pytest.mark.anyio
async def test_probes_stay_out_of_a_recording_with_filters(tmp_path):
    async def talk(runtime, ticket):
        async with watching(runtime) as chat:
            if runtime is recording:
                await runtime.request("thread/loaded/list", {"limit": 1})
            assert await chat.settled(await chat.say(f"Close {ticket}.")) == ["answered"]

    path = tmp_path / "c.jsonl"
    async with ScriptedModel() as model:
        recording = codex_on(model, record=Recorder(path, filters=[re.compile(r"ACME-\d+")]))
        await talk(recording, "ACME-17")
    assert "ACME" not in path.read_text()
    await talk(replaying(path), "ACME-4")


@pytest.mark.anyio
async def test_a_mismatch_ends_the_harness_block_whatever_it_waits_for():
    difference = 'recorded: "Refactor the parser."\n  actual:   "Refactor the lexer."'
    with pytest.raises(ReplayMismatch, match=difference):
        async with watching(replaying(BURST)) as chat:
            await chat.say("Refactor the lexer.")
            with anyio.fail_after(WAIT_S) as deadline:
                await anyio.sleep_forever()
    assert not deadline.cancel_called


@pytest.mark.anyio
async def test_a_mismatch_is_not_buried_under_our_traceback():
    with pytest.raises(ReplayMismatch) as caught:
        async with Harness(replaying(BURST)) as agent:
            await (await agent.submit("s", "Something else.")).wait()
    printed = "".join(traceback.format_exception(caught.value))
    assert printed.count('  File "') <= 4


@virtual_time
async def test_a_steer_that_never_comes_fails_the_replay():
    with pytest.raises(ReplayMismatch, match=r"^turn/steer was not sent\n.*\n.*patience of 5 s"):
        async with watching(replaying(BURST)) as chat:
            await chat.settled(await chat.say("Refactor the parser."))


@pytest.mark.anyio
async def test_a_conversation_that_stops_short_fails_the_replay():
    with pytest.raises(ReplayMismatch, match=r"^turn/start was not sent\n.*Try again"):
        async with watching(replaying(ROOT / "fixtures/failure.jsonl")) as chat:
            assert await chat.settled(await chat.say("Fix the test.")) == ["failed"]


@pytest.mark.anyio
async def test_a_missing_cassette_is_named():
    with pytest.raises(CassetteError, match="cannot read the cassette nowhere"):
        async with watching(replaying("nowhere.jsonl")):
            pass
