"""Each fault, as a bare client of the real Codex meets it. Every frame must fit Codex's schema."""

import json
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pytest

import protocol
from harness import CodexRuntime, Harness
from harness.conformance.suite import poll
from harness.testing import Gate, ScriptedModel, faults, shell
from harness.testing.stand_in import StandIn
from protocol import connect, stdio
from protocol.cassettes import Recorder
from protocol.cassettes.format import load
from protocol.processes import marked
from protocol.strict import FrameChecker, generate_schema
from protocol.tasks import background

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture(scope="module")
def schema():
    return anyio.run(generate_schema)


class Chat:
    def __init__(self, model, codex, client, thread):
        self.model, self.codex, self.client, self.thread = model, codex, client, thread

    async def start(self, input="first"):
        self.turn = (await self.client.start_turn(self.thread, input)).id

    async def steer(self, text="second"):
        await self.client.steer_turn(self.thread, self.turn, text, client_id=text)

    async def ended(self, index=0):
        return (await self.codex.frame("turn/completed", index))["params"]["turn"]["status"]

    def methods(self):
        return [frame.get("method") for _, frame in self.codex.frames]

    def items(self):
        done = [frame for _, frame in self.codex.frames if frame.get("method") == "item/completed"]
        return [frame["params"]["item"] for frame in done]

    def seen(self):
        return [prompt.user_texts for prompt in self.model.prompts]


@pytest.fixture
def chat(schema):
    @asynccontextmanager
    async def open(script, *armed):
        async with (
            ScriptedModel(*script) as model,
            StandIn(model, *armed) as codex,
            connect(stdio(codex.path)) as client,
        ):
            thread = await client.start_thread(cwd=str(model.cwd), sandbox="danger-full-access")
            yield Chat(model, codex, client, thread.id)
        checker = FrameChecker(schema)
        for side, frame in codex.frames:
            if frame.get("method") != "thread/sample/textDelta":
                assert checker.problem(side.title(), json.dumps(frame).encode()) is None

    return open


def recorded_error(name):
    frames = [
        json.loads(line).get("server", {}) for line in (FIXTURES / name).read_text().splitlines()
    ]
    return next(frame["error"] for frame in frames if "error" in frame)


@pytest.mark.parametrize(("text", "anyio_backend"), [("second", "asyncio"), ("first", "trio")])
async def test_an_unseen_steer_is_echoed_and_stored_and_an_empty_turn_cures_it(chat, text):
    gate = Gate()
    async with chat([["Done.", gate], "Cured."], faults.UnseenSteer(release=gate)) as c:
        await c.start()
        await c.codex.frame("item/completed", 1)
        await c.steer(text)
        assert await c.ended() == "completed"
        said = [item.get("clientId") or item["text"] for item in c.items()[1:]]
        assert (said, c.seen()) == (["Done.", text], [["first"]])
        [stored], _ = await c.client.list_turns(c.thread)
        assert stored.items[-1]["clientId"] == text
        await c.start([])
        await c.ended(1)
    assert (c.seen(), c.items()[-1]["text"]) == ([["first"], ["first", text]], "Cured.")


@asyncio_only
async def test_a_late_steer_and_those_behind_it_get_codexs_own_refusal(chat):
    gate, late, refused = Gate(), faults.LateSteer(), []

    async def steer(text):
        with pytest.raises(protocol.NoActiveTurn):
            await c.steer(text)
        refused.append(text)

    async with chat([[gate, "Done."]], late) as c, anyio.create_task_group() as tasks:
        await c.start()
        await gate.reached()
        tasks.start_soon(steer, "second")
        await late.reached()
        tasks.start_soon(steer, "third")
        await c.codex.frame("turn/steer", 1)
        gate.release()
    assert (sorted(refused), c.seen()) == (["second", "third"], [["first"]])


@asyncio_only
async def test_a_steer_with_no_turn_to_meet_is_no_occasion(chat):
    late = faults.LateSteer()
    async with chat(["Done."], late) as c:
        await c.start()
        await c.ended()
        with pytest.raises(protocol.NoActiveTurn):
            await c.steer()
    assert not late.struck


@asyncio_only
@pytest.mark.parametrize("kind", ["review", "compact"])
async def test_a_refusal_is_the_recorded_one_and_lasts_until_the_turn_ends(chat, kind):
    gate = Gate()
    async with chat([[gate, "Done."]], faults.RefusedSteer(kind=kind)) as c:
        await c.start()
        await gate.reached()
        with pytest.raises(protocol.NotSteerable) as steer:
            await c.steer()
        with pytest.raises(protocol.NotSteerable) as start:
            await c.start("second")
        gate.release()
        await c.ended()
        await c.start("third")
        await c.ended(1)
    made = {"code": steer.value.code, "message": steer.value.message, "data": steer.value.data}
    assert made == recorded_error(f"refused-{kind}.jsonl")
    assert (start.value.code, start.value.kind) == (-32603, kind)
    assert c.seen() == [["first"], ["first", "third"]]


@asyncio_only
async def test_an_early_interrupt_fails_and_the_turn_runs_on(chat):
    gate = Gate()
    async with chat([[gate, "Done."]], faults.EarlyInterrupt(seconds=600)) as c:
        await c.start()
        await gate.reached()
        assert "turn/started" not in c.methods()
        with pytest.raises(protocol.NoActiveTurn):
            await c.client.interrupt_turn(c.thread, c.turn)
        gate.release()
        assert await c.ended() == "completed"
    assert c.methods().index("turn/started") < c.methods().index("item/started")


async def test_a_client_that_waits_for_the_turn_to_start_can_interrupt_it(chat):
    async with chat([Gate()], faults.EarlyInterrupt(seconds=0.2)) as c:
        await c.start()
        await c.codex.frame("turn/started")
        await c.client.interrupt_turn(c.thread, c.turn)
        assert await c.ended() == "interrupted"


@asyncio_only
async def test_the_nth_request_is_lost_and_no_other(chat):
    lost = faults.NoReply(method="turn/start", nth=2)
    async with chat([], lost) as c, background() as tasks:
        await c.start()
        await c.ended()
        tasks.start_soon(c.start, "lost")
        await lost.reached()
        await c.start("third")
        await c.ended(1)
    id = (await c.codex.frame("turn/start", 1))["id"]
    assert [side for side, frame in c.codex.frames if frame.get("id") == id] == ["client"]
    assert c.seen() == [["first"], ["first", "third"]]


@asyncio_only
async def test_a_request_that_was_turned_away_can_be_sent_again(chat):
    async with chat([], faults.Overloaded(method="turn/start")) as c:
        await c.start()
        await c.ended()
    assert [frame["error"]["code"] for _, frame in c.codex.frames if "error" in frame] == [-32001]
    assert (c.methods().count("turn/start"), c.seen()) == (2, [["first"]])


@asyncio_only
async def test_two_faults_share_an_occasion(chat):
    async with chat([], faults.HugeFrame(size=3_000_000), faults.UnknownNotification()) as c:
        await c.start()
        assert await c.ended() == "completed"
    assert 3_000_000 < len((await c.codex.frame("turn/diff/updated"))["params"]["diff"]) < 3_001_000
    assert c.methods().count("thread/sample/textDelta") == 1


async def test_after_a_crash_the_next_codex_has_the_thread_and_the_rest_of_the_script(tmp_path):
    crash, recorder = faults.Crash(after="turn/steer"), Recorder(tmp_path / "c.jsonl")
    command = shell("setsid sh -c 'touch began; sleep 600' & sleep 600", yield_time_ms=30_000)
    async with ScriptedModel(command, "Back.") as model:
        async with StandIn(model, crash, recorder=recorder) as codex:
            async with connect(stdio(codex.path)) as client:
                thread = await client.start_thread(cwd=str(model.cwd), sandbox="danger-full-access")
                turn = await client.start_turn(thread.id, "first")
                await poll((model.cwd / "began").exists)
                await client.steer_turn(thread.id, turn.id, "buffered")
                await crash.reached()
                with pytest.raises(protocol.ConnectionClosed, match="status -9"):
                    await client.read_thread(thread.id)
            async with connect(stdio(codex.path)) as client:
                await client.resume_thread(thread.id)
                await client.start_turn(thread.id, "again")
                await codex.frame("turn/completed")
            assert list(marked([f"CODEX_HOME={model.home}"])), "the command outlives Codex"
        assert not list(marked([f"CODEX_HOME={model.home}"]))
    assert (codex.launches, model.prompts[-1].user_texts) == (2, ["first", "again"])
    closures = [entry.closed for entry in load(recorder.path).entries.values() if entry.closed]
    assert closures == ["Codex was killed"]


@asyncio_only
async def test_nothing_follows_the_notification_after_which_codex_crashed(chat):
    crash = faults.Crash(after="item/agentMessage/delta")
    async with chat(["One two three."], crash) as c:
        await c.start()
        await crash.reached()
        await poll(lambda: not c.codex.pids)
    assert c.codex.frames[-1][1]["params"]["delta"] == "One "


@asyncio_only
@pytest.mark.parametrize("fault", [faults.UnseenSteer, faults.LateSteer, faults.RefusedSteer])
async def test_midturn_gets_a_steer_to_the_model_once(fault):
    gate = Gate()
    armed = fault(release=gate)
    async with (
        ScriptedModel(["Done.", gate], "Noted.") as model,
        StandIn(model, armed) as codex,
        Harness(CodexRuntime(binary=codex.path, home=model.home, cwd=model.cwd)) as agent,
    ):
        await agent.submit("chat", "first")
        await codex.frame("item/completed", 1)
        outcome = await (await agent.submit("chat", "second")).wait()
    assert (armed.struck, outcome.reply) == (True, "Noted.")
    assert [prompt.count("second") for prompt in model.prompts] == [0, 1]
