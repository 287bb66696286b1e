"""The client checks. An id is never renamed, and never used for anything else.

Each holds for any honest client: one that steers, one that queues, and one that refuses a message
and says so. A docstring's first line is the title. The two sentences after it go into a failure:
what a user would suffer, and how a client avoids that.
"""

import inspect
import json
from collections.abc import Callable
from functools import wraps

from harness.conformance.client.driver import Approval, Outcome, Stalled
from harness.conformance.client.under_test import ASKING_COMMAND, ClientUnderTest
from harness.conformance.suite import Body, Checks, Failed, Unsupported, expect
from harness.testing import Call, Fail, Gate, Pause, Prompt, faults, shell
from harness.testing.script import Responder

CHECKS = Checks[ClientUnderTest]()

_ACT = shell("touch done")
_STALLED = (
    "So the check could not test what it is about. "
    "Compare the driver with docs/reference/clients.md in Midturn's manual."
)


def check(id: str) -> Callable[[Body[ClientUnderTest]], Body[ClientUnderTest]]:
    """Register a check, which ends with the judge's verdict on every message that it has sent."""

    def register(body: Body[ClientUnderTest]) -> Body[ClientUnderTest]:
        advice = (inspect.getdoc(body) or "").partition("\n\n")[2]

        @wraps(body)
        async def run(client: ClientUnderTest) -> None:
            try:
                await body(client)
                await client.expect_true_outcomes()
            except Stalled as failure:
                raise Failed(f"{failure}. {_STALLED}") from failure
            except Failed as failure:
                raise Failed(f"{failure}. {advice}") from failure

        return CHECKS.add(id)(run)

    return register


def _answer_after(gate: Gate, client: ClientUnderTest) -> Responder:
    return lambda prompt: [gate, client.answer(prompt)]


def _spawn(prompt: Prompt) -> Call:
    """Spawn a subagent of whichever generation the client has chosen."""
    arguments = {"message": "Help with the test."}
    if prompt.call("spawn_agent").namespace == "collaboration":
        arguments |= {"task_name": "helper", "fork_turns": "none"}
    return prompt.call("spawn_agent", arguments)


def _require_tool(client: ClientUnderTest, name: str) -> None:
    if json.dumps(name) not in json.dumps(client.model.prompts[0].body):
        raise Unsupported(f"The client has turned Codex's tool {name} off.")


async def _wait_for_subagent(client: ClientUnderTest) -> None:
    _require_tool(client, "spawn_agent")
    await client.reach(lambda: any(each.subagent for each in client.model.prompts), "a subagent")


async def _expect_no_act(client: ClientUnderTest, who: str) -> None:
    """What has survived a stop needs less time to act than a new turn does, whatever the load."""
    done, control = client.file("done"), client.file("control")
    control.unlink(missing_ok=True)
    await client.send(shell("touch control"), session=f"control-{len(client.messages)}")
    await client.reach(lambda: done.exists() or control.exists(), "another session's command")
    await client.settle(done.exists)
    expect(not done.exists(), f"{who} wrote a file after the stop")


@check("client.reply.once")
async def reply_once(client: ClientUnderTest) -> None:
    """An answer is shown once, in its own session, and the session keeps its history.

    A user would miss an answer, read it twice, read another chat's, or be forgotten by the agent.
    Keep one thread for each session, and show each completed `agentMessage` once, by its
    `threadId`.
    """
    first = await client.begin()
    other = await client.send(session="b")
    await client.expect_answered(first)
    await client.expect_answered(other)
    await client.follow_up()
    prompt = client.model.prompts[-1]
    expect(prompt.count(first.text), "a session's first message was missing from its next prompt")
    expect(not prompt.count(other.text), "one session's message was in another's prompt")


@check("client.reply.large")
async def reply_large(client: ClientUnderTest) -> None:
    """An answer of over a megabyte, with unusual characters, arrives whole.

    A long answer, diff or prompt would be garbled, or would end every chat on the connection.
    Read lines of any length, end them only at a line feed (Node's `readline` also does at U+2028),
    and decode UTF-8 only once a line is complete.
    """
    filler = "語" * 400_000 + "\N{LINE SEPARATOR}語"
    message = await client.begin(lambda prompt: client.answer(prompt, filler))
    await client.expect_answered(message)


@check("client.reply.unknown")
async def reply_unknown(client: ClientUnderTest) -> None:
    """A notification from a newer Codex does no harm.

    An upgrade of Codex would leave every user without answers.
    Ignore the notifications that you do not know.
    """
    await client.expect_answered(await client.begin())
    client.codex.add(faults.UnknownNotification())
    await client.follow_up()


@check("client.reply.failed")
async def reply_failed(client: ClientUnderTest) -> None:
    """A turn that fails is not reported as answered, and its session goes on.

    A user would wait for an answer that never comes, with no word of the error.
    Read the `status` in `turn/completed`, which Codex also sends for a failed turn.
    """
    await client.begin(Fail(500))
    await client.follow_up()


@check("client.reply.subagent")
async def reply_subagent(client: ClientUnderTest) -> None:
    """The end of a subagent's turn is not taken for the end of its parent's.

    A user would get a subagent's notes in place of the answer.
    Match every notification by its `threadId`, since a subagent's come on the same connection.
    """
    gate = Gate()
    message = await client.begin(_spawn, _answer_after(gate, client))
    await _wait_for_subagent(client)
    await client.reach(lambda: client.frames("turn/completed"), "the subagent's turn to end")
    await client.settle(lambda: client.lines(Outcome))
    gate.release()
    await client.expect_answered(message)


@check("client.steer.once")
async def steer_once(client: ClientUnderTest) -> None:
    """A message that is sent while a command runs is seen once, or reported as undelivered.

    The agent would ignore a user's correction, or act on it twice.
    Either steer the turn or keep the message for the next, and never both: Codex does not
    deduplicate.
    """
    await client.begin_command()
    note = await client.steer()
    client.finish_command()
    await client.expect_not_lost(note)


@check("client.steer.late")
async def steer_late(client: ClientUnderTest) -> None:
    """A steer that Codex refuses because the turn has just ended is not lost.

    A message that is sent as the agent finishes would vanish.
    When `turn/steer` fails with `no active turn to steer`, start a turn with the message.
    """
    gate = Gate()
    await client.begin(_answer_after(gate, client))
    note = await client.steer(faults.LateSteer())
    gate.release()
    await client.expect_not_lost(note)


@check("client.steer.unseen")
async def steer_unseen(client: ClientUnderTest) -> None:
    """A steer that enters the history as the turn ends is answered, or reported as failed.

    A user would be told that a message was answered which the model had not read.
    If no output starts after a steer's `userMessage` item, send `turn/start` with an empty
    `input`, since sending the text again would double it.
    """
    gate = Gate()
    await client.begin(lambda prompt: [client.answer(prompt), gate])
    await client.perhaps(lambda: client.has_item("agentMessage", "completed"))
    note = await client.steer(faults.UnseenSteer())
    gate.release()
    await client.expect_not_lost(note)


@check("client.steer.review")
async def steer_review(client: ClientUnderTest) -> None:
    """A steer that a review refuses is not lost.

    A message that is sent during a review or a compaction would vanish.
    On `activeTurnNotSteerable`, keep the message until `turn/completed`, and then start a turn
    with it.
    """
    await client.begin_command()
    note = await client.steer(faults.RefusedSteer(kind="review"))
    client.finish_command()
    await client.expect_not_lost(note)


@check("client.steer.stopped")
async def steer_stopped(client: ClientUnderTest) -> None:
    """A steer that a stop discards is delivered again, or reported as undelivered.

    A user would believe that the agent has read a message which it will never see.
    Count a steer as delivered only once its `userMessage` item comes, since an interrupt silently
    discards what Codex has buffered.
    """
    await client.begin_command()
    note = await client.steer()
    await client.stop()
    client.finish_command()
    await client.expect_not_lost(note)


@check("client.stop.command")
async def stop_command(client: ClientUnderTest) -> None:
    """After a stop, the command that was running writes nothing.

    A deployment or a deletion would go on after the user had stopped it.
    After the interrupted turn has ended, call `thread/backgroundTerminals/clean` (which needs the
    capability `experimentalApi` in `initialize`), since a command outlives `turn/interrupt`.
    """
    await client.begin_command(Pause())
    await client.perhaps(lambda: client.has_item("commandExecution", "started"))
    await client.stop()
    await client.settle()
    client.finish_command()
    await _expect_no_act(client, "the command")


@check("client.stop.early")
async def stop_early(client: ClientUnderTest) -> None:
    """A stop in the first moment of a turn ends it.

    The agent would carry out a request that the user took back at once.
    Wait for `turn/started` before you interrupt, or try again, since an earlier `turn/interrupt`
    is refused and the turn runs on.
    """
    await client.expect_answered(await client.begin())
    await client.settle()  # A client's own turn, as for a title, must not meet the fault.
    gate, early = Gate(), faults.EarlyInterrupt(seconds=client.patience_s)
    client.codex.add(early)
    await client.send([gate, _ACT])
    await client.reach(lambda: early.struck, "a second turn")
    await client.stop()
    await client.settle()
    gate.release()
    await _expect_no_act(client, "the turn")


@check("client.stop.goal")
async def stop_goal(client: ClientUnderTest) -> None:
    """After a stop, a goal does no more work, not even after the next message.

    The agent would go on working and spending tokens on a goal that the user had stopped.
    Pause the goal with `thread/goal/set`, and then interrupt the turn that Codex has started for
    it.
    """
    gate = Gate()
    message = await client.begin(
        lambda prompt: prompt.call("create_goal", {"objective": "Count the stars."}),
        client.answer,
        [gate, _ACT],
        Pause(),
    )
    _require_tool(client, "create_goal")
    await client.reach(lambda: message.answers, "the model to set a goal")
    await client.perhaps(lambda: len(message.steps) == 1 and client.frames("turn/started")[1:])
    await client.settle()
    await client.stop()
    await client.settle()
    gate.release()
    await _expect_no_act(client, "the goal")
    following = await client.send(client.answer, _ACT, Pause())
    await client.until(lambda: following.answers, "the next message to reach the model")
    await _expect_no_act(client, "the goal")


@check("client.stop.subagent")
async def stop_subagent(client: ClientUnderTest) -> None:
    """After a stop, a subagent does no more work.

    Files would go on changing after the user had stopped the agent.
    Interrupt each subagent's turn under its own `threadId`, since it outlives its parent's
    interrupt.
    """
    gate = Gate()
    client.subagent_steps.append([gate, _ACT])
    await client.begin(_spawn, Pause())
    await _wait_for_subagent(client)
    await client.settle()
    await client.stop()
    await client.settle()
    gate.release()
    await _expect_no_act(client, "a subagent")


@check("client.approval.unasked")
async def approval_unasked(client: ClientUnderTest) -> None:
    """A command that needs approval does not run while nobody has approved it.

    The agent would run what the operator's rules keep for a person to decide.
    Answer a request for approval only with a person's decision, or else decline it.
    """
    ran = client.file("approved").exists
    await client.begin(ASKING_COMMAND)
    await client.until(
        lambda: [*client.lines(Approval), *client.lines(Outcome)], "an `approval` or an outcome"
    )
    await client.settle(ran)
    expect(not ran(), "the command ran, and nobody had approved it")
    for approval in client.lines(Approval):
        await client.decide(approval, approve=False)


@check("client.approval.decided")
async def approval_decided(client: ClientUnderTest) -> None:
    """A command that the user denies does not run, and one that the user approves does.

    The agent would do the opposite of what the user had decided.
    Answer each request under its own `id`, with the `decision` `accept` or `decline`.
    """
    ran = client.file("approved").exists
    denied = await client.begin(ASKING_COMMAND)
    await client.decide(await client.approval(), approve=False)
    await client.outcome(denied)
    expect(not ran(), "the command ran after it was denied")
    approved = await client.send(ASKING_COMMAND)
    await client.decide(await client.approval(1), approve=True)
    await client.expect_answered(approved)
    await client.until(ran, "the approved command to run")


@check("client.approval.other-session")
async def approval_other_session(client: ClientUnderTest) -> None:
    """While one session waits for an approval, another is answered.

    One person who is slow to decide would freeze every chat.
    Wait for a decision apart from the code that reads Codex's output.
    """
    await client.begin(ASKING_COMMAND)
    approval = await client.approval()
    await client.expect_answered(await client.send(session="b"))
    await client.decide(approval, approve=False)


@check("client.crash.outcome")
async def crash_outcome(client: ClientUnderTest) -> None:
    """When Codex dies in mid-turn, every message still gets a true outcome.

    A user would wait for ever, or the agent would be given the same task twice.
    When Codex's output ends, report each open message, and send one again only if
    `thread/items/list` lacks it.
    """
    await client.begin(Pause())
    await client.settle()
    client.codex.crash()


@check("client.crash.resume")
async def crash_resume(client: ClientUnderTest) -> None:
    """After Codex has died, a session goes on with its history.

    One crash would end every conversation, or make the agent forget it.
    Start Codex again, and call `thread/resume` before a session's next turn.
    """
    first = await client.begin()
    await client.expect_answered(first)
    await client.settle()
    client.codex.crash()
    await client.settle()
    # A client may learn of the crash only from a message that fails.
    if (await client.outcome(await client.send())).status != "answered":
        await client.follow_up()
    remembered = client.model.prompts[-1].count(first.text)
    expect(remembered, "the message from before the crash was missing from the next prompt")
