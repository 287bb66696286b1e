"""The cassettes in fixtures/. Each test both records its cassette and replays it.

To record them all again, run this file with `--midturn-record=rewrite`.
"""

import random
import re
from pathlib import Path

import anyio
import pytest

import protocol
from harness import QueueSettings
from harness.testing import Fail, Gate, Pause, Say, shell
from protocol.messages import MAX_INPUT_CHARS
from tests.watching import WAIT_S, eventually, watching

pytestmark = pytest.mark.anyio

FIXTURES = Path(__file__).parents[3] / "fixtures"


def fixture(name, **options):
    return pytest.mark.codex_cassette(FIXTURES / f"{name}.jsonl", patience_s=WAIT_S, **options)


def waiting_command():
    """A tool call that lasts until the file `go` is there."""
    return shell("until [ -e go ]; do sleep 0.05; done", yield_time_ms=30_000)


def harness_on(codex, approval_policy="never", **options):
    runtime = codex.runtime(sandbox="workspace-write", approval_policy=approval_policy)
    return watching(runtime, **options)


def last_prompt_ends_with(codex, *texts):
    return codex.replaying or codex.model.prompts[-1].user_texts[-len(texts) :] == list(texts)


@fixture("burst")
async def test_a_burst_is_one_steer(codex_cassette):
    texts = "Use tabs.", "Keep the old name.", "Show me the plan first."
    async with (
        codex_cassette(waiting_command(), "Here is the plan.") as codex,
        harness_on(codex, queue=QueueSettings(debounce_ms=1000)) as chat,
    ):
        task = await chat.say("Refactor the parser.")
        await chat.event("tool.started")
        notes = [await chat.say(text) for text in texts]
        await chat.reach(notes[-1], "sent")
        (codex.cwd / "go").touch()
        assert await chat.settled(task, *notes) == ["answered"] * 4
    assert [one.messages for one in chat.all("delivery", via="steer")] == [
        tuple(note.id for note in notes)
    ]
    assert {note.reply for note in notes} == {"Here is the plan."}
    assert last_prompt_ends_with(codex, *texts)


async def refusal(codex_cassette, text, *, during="turn", turn_id=None):
    """The error for a steer. A harness knows better than to send most of these."""
    gate, turns = Gate(), {"turn/started": [], "turn/completed": []}

    def hear(notification):
        if notification.method in turns:
            turns[notification.method].append(notification.typed().turn.id)

    async with (
        codex_cassette("Hello.", [gate, "Done."]) as codex,
        codex.connect(on_notification=hear) as client,
    ):
        thread = (await client.start_thread(cwd=str(codex.cwd))).id
        await client.start_turn(thread, "Hello.")
        await eventually(lambda: turns["turn/completed"])
        if during == "turn":
            await client.start_turn(thread, "Fix the test.")
        elif during == "review":
            turn_id = (await client.start_review(thread, "Check the parser.")).id
        elif during == "compact":
            await client.compact_thread(thread)
        count = 2 if during else 1
        await eventually(lambda: len(turns["turn/started"]) == count)
        with pytest.raises(protocol.RpcError) as refused:
            await client.steer_turn(thread, turn_id or turns["turn/started"][-1], text)
        gate.release()
        await eventually(lambda: len(turns["turn/completed"]) == count)
    assert codex.replaying or len(codex.model.prompts) == count
    return refused.value


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("review", marks=fixture("refused-review")),
        pytest.param("compact", marks=fixture("refused-compact")),
    ],
)
async def test_a_review_or_a_compaction_refuses_a_steer(codex_cassette, kind):
    error = await refusal(codex_cassette, "Use tabs.", during=kind)
    assert (type(error), error.kind) == (protocol.NotSteerable, kind)


@fixture("refused-no-turn")
async def test_a_steer_after_the_turn_is_refused(codex_cassette):
    error = await refusal(codex_cassette, "Too late.", during=None)
    assert type(error) is protocol.NoActiveTurn


@fixture("refused-wrong-turn")
async def test_a_steer_for_another_turn_is_refused(codex_cassette):
    error = await refusal(codex_cassette, "Use tabs.", turn_id="an-earlier-turn")
    assert type(error) is protocol.WrongTurn


@fixture("refused-empty")
async def test_an_empty_steer_is_refused(codex_cassette):
    assert "must not be empty" in (await refusal(codex_cassette, [])).message


@fixture("refused-too-large", filters=[re.compile("x{1000,}")])
async def test_an_oversized_steer_is_refused(codex_cassette):
    error = await refusal(codex_cassette, "x" * (MAX_INPUT_CHARS + 1))
    assert type(error) is protocol.InputTooLarge


@fixture("steer-discarded")
async def test_an_interrupt_discards_a_buffered_steer(codex_cassette):
    async with codex_cassette(waiting_command(), "Nothing.") as codex, harness_on(codex) as chat:
        task = await chat.say("Run the migration.")
        await chat.event("tool.started")
        note = await chat.say("Drop the old table too.")
        await chat.reach(note, "sent")
        await chat.agent.stop("s")
        after = await chat.say("What changed?")
        assert await chat.settled(task, note, after) == ["interrupted", "cancelled", "answered"]
    assert not note.in_history
    assert last_prompt_ends_with(codex, "Run the migration.", "What changed?")


@fixture("steer-unseen")
@pytest.mark.timeout(900)
async def test_an_unseen_steer_gets_a_continuation(codex_cassette):
    """Only a steer in a turn's last milliseconds goes unseen, so recording tries until one does."""
    aim_s, rng = 0.005, random.Random(0)
    for _ in range(150):
        gate = Gate()
        async with codex_cassette(["Done.", gate], "Added.") as codex, harness_on(codex) as chat:
            task = await chat.say("Fix the test.")
            await chat.event("text.delta")
            if not codex.replaying:
                await gate.reached()
                await anyio.sleep(0.05)
                gate.release()
                await anyio.sleep(aim_s * rng.uniform(0.7, 1.3))
            note = await chat.say("Add a comment too.")
            assert await chat.settled(task, note) == ["answered"] * 2
        continued = note.via == "steer" and len(chat.all("run.started")) == 2
        if continued or codex.replaying:
            break
        aim_s = min(0.2, aim_s * (1.25 if note.via == "steer" else 0.8))
    assert continued, "no steer went unseen; Codex 0.167.0 has that race, and 0.169.0 has not"
    assert (task.reply, note.reply) == ("Done.", "Added.")
    assert last_prompt_ends_with(codex, "Fix the test.", "Add a comment too.")


@fixture("answer-cut-off")
async def test_a_steer_cuts_off_a_streaming_answer(codex_cassette):
    script = Say("First, install the compiler.", gate=Gate()), "Zuerst den Compiler installieren."
    async with codex_cassette(*script) as codex, harness_on(codex) as chat:
        task = await chat.say("How do I build it?")
        await chat.event("text.delta")
        note = await chat.say("In German, please.")
        assert await chat.settled(task, note) == ["answered"] * 2
    assert [event.text for event in chat.all("reply.superseded")] == ["First, "]
    assert [event.text for event in chat.all("reply")] == [script[1]]


@fixture("approval")
async def test_a_command_waits_for_its_approval(codex_cassette):
    call = shell("echo built", sandbox_permissions="require_escalated", justification="To build.")
    async with codex_cassette(call, "It builds.") as codex, harness_on(codex, "on-request") as chat:
        task = await chat.say("Build it.")
        request = await chat.event("approval.requested")
        assert "echo built" in request.detail
        assert not chat.all("tool.ended")
        await chat.agent.approve("s", request.request_id)
        assert await chat.settled(task) == ["answered"]
    assert [(tool.status, tool.output) for tool in chat.all("tool.ended")] == [
        ("completed", "built\n")
    ]


@fixture("interrupt")
async def test_an_interrupt_ends_the_turn(codex_cassette):
    script = [Say("I will start with the lexer.", phase="commentary"), Pause()], "Stopped."
    async with codex_cassette(*script) as codex, harness_on(codex) as chat:
        task = await chat.say("Rewrite everything.")
        await chat.event("commentary")
        urgent = await chat.say("No, leave it.", mode="interrupt")
        assert await chat.settled(task, urgent) == ["interrupted", "answered"]
    assert (task.in_history, urgent.reply) == (True, "Stopped.")


@fixture("failure")
async def test_the_queue_moves_on_after_a_failed_turn(codex_cassette):
    script = Fail(400, "the model is unwell"), "Better now."
    async with codex_cassette(*script) as codex, harness_on(codex) as chat:
        task = await chat.say("Fix the test.")
        retry = await chat.say("Try again.", mode="followup")
        assert await chat.settled(task, retry) == ["failed", "answered"]
    assert "the model is unwell" in task.reason
    assert retry.reply == "Better now."
