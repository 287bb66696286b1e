"""What typed lines mean, against a real harness."""

from contextlib import asynccontextmanager

import anyio
import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input

from harness import Config, Tool
from harness.cli.conversation import Conversation
from harness.cli.display import Page
from harness.cli.scripted_trial import APPROVAL_PHRASE, QUESTION_PHRASE, scripted_trial
from harness.cli.terminal import Terminal
from harness.cli.transcript import Transcript
from harness.events import ApprovalRequested, Question
from harness.sessions.run import current_run
from harness.testing import Call, Gate, shell
from protocol.tasks import background
from tests.cli.terminals import chatting
from tests.watching import HOLD, WAIT_S, codex_on, eventually, loop_on, patch, scripted_harness

pytestmark = pytest.mark.anyio

FORM = (Question("size", "Which size?", ("2", "1", "many")), Question("pin", "PIN?", secret=True))


@asynccontextmanager
async def asking(*requests):
    """A run whose tools make these requests at once. `decisions` gets each as it is settled."""
    decisions = {}

    async def ask(arguments):
        request = requests[arguments["n"]]
        decisions[request.summary] = await current_run.get().ask(request)
        return "asked"

    calls = [Call("ask", {"n": n}) for n in range(len(requests))]
    tools = [Tool("ask", "Asks.", {"type": "object"}, ask)]
    async with scripted_harness(
        lambda model: loop_on(model, execution="parallel"), calls, tools=tools
    ) as r:
        yield r, decisions


def command(name):
    return ApprovalRequested(kind="command", summary=name, detail=f"run {name}")


async def test_a_file_change_shows_its_diff_and_is_made_only_when_approved():
    def careful(model):
        return codex_on(model, sandbox="read-only", approval_policy="on-request")

    script = shell(patch("a.txt", "alpha")), shell(patch("b.txt", "beta"))
    async with scripted_harness(careful, *script) as r, chatting(r.agent) as chat:
        await chat.type("edit")
        await chat.shows("│ +alpha")
        await chat.type(" N ")
        await chat.shows("│ +beta")
        await chat.type("/approve")
        await chat.shows("✓ #1 answered")
        assert [path.name for path in r.model.cwd.glob("*.txt")] == ["b.txt"]
        assert f"│ --- {r.model.cwd}/a.txt" in chat.lines


async def test_requests_come_one_at_a_time_and_a_late_yes_never_reaches_the_next():
    async with asking(command("a"), command("b")) as (r, decisions), chatting(r.agent) as chat:
        await chat.type("go")
        await r.event("approval.requested", 2)
        await chat.shows("│ run a")
        assert "│ run b" not in chat.lines
        first = chat.conversation.asking
        await r.agent.deny("s", first.request_id)
        await chat.shows("│ run b")
        for text, asked in ("y", first), ("/approve", first), ("/approve", None):
            await chat.conversation.enter(text, asked)
        assert sum(line.startswith("· Nothing changed") for line in chat.lines) == 3
        await chat.type("")
        await chat.type("yes, but")
        await chat.type("no")
        await chat.shows("✓ #2 answered as a steer")
    assert [decision.outcome for decision in decisions.values()] == ["denied", "denied"]
    assert r.model.prompts[-1].user_texts == ["go", "yes, but"]


@pytest.mark.parametrize(("typed", "meant"), [("3", "many"), ("1", "1"), ("y", "y")])
async def test_a_question_takes_an_option_its_number_or_other_words(typed, meant):
    request = ApprovalRequested(kind="question", summary="form", questions=FORM)
    async with asking(request) as (r, decisions), chatting(r.agent) as chat:
        await chat.type("go")
        await chat.shows("│ 3. many")
        await chat.type("/approve")
        await chat.type(typed)
        await chat.type("4711")
        await chat.shows("✓ #1 answered")
    assert decisions["form"].answers == {"size": [meant], "pin": ["4711"]}


async def test_a_forms_field_is_asked_again_after_an_answer_outside_its_options():
    request = ApprovalRequested(kind="elicitation", summary="form", questions=FORM)
    async with asking(request) as (r, decisions), chatting(r.agent) as chat:
        await chat.type("go")
        await chat.shows("│ 3. many")
        await chat.type("some")
        await chat.shows(
            "· Nothing changed: the answer to 'Which size?' must be one of: 2, 1, many"
        )
        await chat.type("many")
        await chat.type("4711")
        await chat.shows("✓ #1 answered")
    assert decisions["form"].answers == {"size": ["many"], "pin": ["4711"]}


async def test_a_secret_answer_is_never_drawn_nor_recalled(capfd):
    drawn = []

    def shown(text):
        drawn.append(capfd.readouterr().out)
        return text in "".join(drawn)

    request = ApprovalRequested(kind="question", summary="form", questions=FORM[1:])
    async with asking(request) as (r, decisions), r.agent.events("s") as events:
        with create_pipe_input() as keys, create_app_session(input=keys):
            terminal = Terminal(Page())
            conversation = Conversation(r.agent, "s", Transcript(Page(), terminal.write))
            async with background() as tasks:
                tasks.start_soon(conversation.follow, events, 0, terminal.redraw)
                tasks.start_soon(terminal.run, conversation)
                keys.send_text("go\r")
                await eventually(lambda: shown("answer>"))
                keys.send_text("hunter")
                await eventually(lambda: shown("******"))
                keys.send_text("\r")
                await eventually(lambda: shown("✓ #1") and shown("Enter sends"))
                await eventually(lambda: terminal._buffer.history.get_strings())
                assert terminal._buffer.history.get_strings() == ["go"]
    assert decisions["form"].answers == {"pin": ["hunter"]}
    assert not shown("hunter")


async def test_leaving_denies_what_is_asked_and_waits_for_the_outcomes():
    async with asking(command("a"), command("b")) as (r, decisions), chatting(r.agent) as chat:
        await chat.type("go")
        with anyio.fail_after(WAIT_S):
            await chat.conversation.finish()
    assert [decision.outcome for decision in decisions.values()] == ["denied", "denied"]
    assert chat.lines[-1] == "✓ #1 answered"


async def test_a_message_is_cancelled_by_its_number():
    async with scripted_harness(loop_on, HOLD) as r, chatting(r.agent) as chat:
        await chat.type("one")
        await r.hold.reached()
        for text in "two", "three", "/cancel 2", "/help":
            await chat.type(text)
        await chat.shows("· Cancelled #2.")
        assert ("yellow", "#3 queued") in chat.conversation.transcript.activity()
        r.hold.release()
        await chat.shows("✓ #3 answered as a steer")
    assert r.model.prompts[-1].user_texts == ["one", "three"]


async def test_a_message_during_a_compaction_says_why_it_waits():
    gate = Gate()
    async with scripted_harness(loop_on, [gate, "Summary"]) as r, chatting(r.agent) as chat:
        await chat.type("/compact")
        await gate.reached()
        await chat.type("one")
        await chat.shows("· #1 waits for the next run: a compaction cannot be steered")
        gate.release()
        await chat.shows("✓ #1 answered as a followup, because a compaction cannot be steered")
    assert "✓ The compaction is done." in chat.lines


async def test_a_message_that_is_turned_away_unstored_still_gets_its_receipt():
    async with scripted_harness(loop_on) as r, chatting(r.agent) as chat:
        await r.agent.drain()
        await chat.type("one")
        assert chat.lines[-1].startswith("✗ #1 rejected: ")
        assert not chat.conversation.busy


@pytest.mark.parametrize("runtime", ["codex", "loop"])
async def test_the_scripted_trial_asks_for_approval_and_asks_a_question(runtime):
    async with (
        scripted_trial(Config(runtime=runtime)) as trial,
        trial.agent as agent,
        chatting(agent) as chat,
    ):
        await chat.type(APPROVAL_PHRASE)
        await chat.shows("└ Allow this?")
        await chat.type("y")
        await chat.shows("✓ #1 answered")
        assert (trial.folder / "approved.txt").read_text() == "approved\n"
        await chat.type(QUESTION_PHRASE)
        await chat.shows("│ 2. Blue")
        await chat.type("2")
        await chat.shows("✓ #2 answered")
    assert any("My tool said" in line and "Blue" in line for line in chat.lines)
