"""Steers, their refusals, and interrupts."""

from collections.abc import Awaitable

from harness.conformance.suite import Checks, expect, same
from harness.conformance.under_test import CodexUnderTest, refused
from harness.testing import Fail, Gate, Say
from protocol import NoActiveTurn, NotSteerable, RpcError, TextInput, WrongTurn
from protocol.client import Input

checks = Checks[CodexUnderTest]()


async def steered(codex: CodexUnderTest, *inputs: Input) -> list[str]:
    """Steer a held turn, let it end, and return what its last prompt held after the opening."""
    gate = await codex.hold()
    for number, input in enumerate(inputs):
        await codex.steer(input, f"steer-{number}")
    gate.release()
    await codex.ended()
    return codex.model.prompts[-1].user_texts[1:]


async def interrupt_a_steer(codex: CodexUnderTest) -> None:
    """A running command keeps the steer buffered until the interrupt."""
    await codex.hold_command()
    await codex.steer("note")
    await codex.interrupt()


async def fail_after_a_steer(codex: CodexUnderTest) -> None:
    """Every model call fails, so the turn does whether or not the steer cuts the first one off."""
    gate = Gate()
    await codex.start("first", [gate, Fail(400)])
    codex.model.default = Fail(400)
    await codex.reach(gate)
    await codex.steer("note")
    gate.release()
    await codex.ended("failed")
    codex.model.default = "OK"


async def _echo_is_true(codex: CodexUnderTest) -> None:
    echoes = codex.echoes().count("steer")
    copies = (await codex.run("second")).count("note")
    expect(echoes == copies, f"{echoes} echoes of the steer, but {copies} in the next prompt")


async def _never_delivered(codex: CodexUnderTest, ending: Awaitable[object] | None = None) -> None:
    if ending:
        await ending
    await codex.run("second")
    expect(
        not any(p.count("note") for p in codex.model.prompts), "a refused steer reached the model"
    )


@checks.add("steer.delivered")
async def delivered(codex: CodexUnderTest) -> None:
    """An accepted steer reaches the model once, within the same turn."""
    same("the steers in the prompt", await steered(codex, "note"), ["note"])
    same("turns started", len(codex.all("turn/started")), 1)


@checks.add("steer.order")
async def order(codex: CodexUnderTest) -> None:
    """Steers reach the model in the order in which they were accepted."""
    same("the steers in the prompt", await steered(codex, "A", "B", "C"), ["A", "B", "C"])


@checks.add("steer.batch")
async def batch(codex: CodexUnderTest) -> None:
    """A steer of several parts enters whole, with one echo that carries the client's id."""
    same(
        "the parts in the prompt",
        await steered(codex, [TextInput("A"), TextInput("B")]),
        ["A", "B"],
    )
    same("the echoes", codex.echoes(), ["first", "steer-0"])


@checks.add("steer.echo-position")
async def echo_position(codex: CodexUnderTest) -> None:
    """Output that starts after a steer's echo was made with the steer in view."""
    gate = Gate()
    await codex.start("first", [Say("without it", gate=gate), "still without"], "with it")
    await codex.until(lambda: codex.all("item/agentMessage/delta"), "the first delta")
    await codex.steer("note")
    gate.release()
    await codex.ended()
    ids = [each.params.get("item", {}).get("clientId") for each in codex.notifications]
    expect("steer" in ids, "the steer was never echoed")
    after = codex.notifications[ids.index("steer") :]
    deltas = [each.params["delta"] for each in after if each.method == "item/agentMessage/delta"]
    same("the output after the echo", "".join(deltas), "with it")
    same("the second prompt", codex.model.prompts[1].user_texts, ["first", "note"])


@checks.add("steer.during-command")
async def during_command(codex: CodexUnderTest) -> None:
    """A steer lets a running command finish, and follows its result."""
    await codex.hold_command()
    await codex.steer("note")
    codex.file("hold").unlink()
    await codex.ended()
    prompt = codex.model.prompts[-1]
    expect("finished" in "".join(prompt.tool_results), "the command's output is not in the prompt")
    same("the prompt", prompt.user_texts, ["first", "note"])
    same("the role of the prompt's last item", prompt.input[-1].get("role"), "user")


@checks.add("steer.failed-turn")
async def failed_turn(codex: CodexUnderTest) -> None:
    """After a failed turn, a steer is in the history exactly if it was echoed."""
    await fail_after_a_steer(codex)
    await _echo_is_true(codex)


@checks.add("refusal.idle")
async def idle(codex: CodexUnderTest) -> None:
    """A steer for a turn that has ended is refused, and never delivered."""
    await codex.run("first")
    await refused(NoActiveTurn, codex.steer("note"))
    await _never_delivered(codex)


@checks.add("refusal.wrong-turn")
async def wrong_turn(codex: CodexUnderTest) -> None:
    """A steer that names another turn is refused, and never delivered."""
    gate = await codex.hold()
    await refused(WrongTurn, codex.client.steer_turn(codex.thread, "another-turn", "note"))
    gate.release()
    await _never_delivered(codex, codex.ended())


async def _not_steerable(codex: CodexUnderTest, kind: str) -> None:
    gate = await codex.hold(kind)
    same("the kind of turn", (await refused(NotSteerable, codex.steer("note"))).kind, kind)
    gate.release()
    await _never_delivered(codex, codex.ended())


@checks.add("refusal.review")
async def review(codex: CodexUnderTest) -> None:
    """A review refuses a steer, says that it is a review, and goes on."""
    await _not_steerable(codex, "review")


@checks.add("refusal.compact")
async def compact(codex: CodexUnderTest) -> None:
    """A compaction refuses a steer, says that it is a compaction, and goes on."""
    await _not_steerable(codex, "compact")


@checks.add("refusal.empty")
async def empty(codex: CodexUnderTest) -> None:
    """An empty steer is refused, and the turn goes on."""
    gate = await codex.hold()
    await refused(RpcError, codex.steer([]))
    gate.release()
    await codex.ended()


@checks.add("interrupt.turn")
async def interrupt(codex: CodexUnderTest) -> None:
    """An interrupt ends the turn as interrupted, and its input stays in the history."""
    await codex.hold()
    await codex.interrupt()
    same("the next prompt", (await codex.run("second")).user_texts, ["first", "second"])


@checks.add("interrupt.no-id")
async def interrupt_without_id(codex: CodexUnderTest) -> None:
    """An interrupt with an empty turn id ends whichever turn runs, and is harmless if none does."""
    await codex.hold()
    await codex.call("turn/interrupt", turnId="")
    await codex.ended("interrupted")
    await codex.call("turn/interrupt", turnId="")
    await codex.run("second")


@checks.add("interrupt.steer")
async def interrupted_steer(codex: CodexUnderTest) -> None:
    """After an interrupt, a steer is in the history exactly if it was echoed."""
    await interrupt_a_steer(codex)
    await _echo_is_true(codex)


@checks.add("interrupt.review")
async def interrupted_review(codex: CodexUnderTest) -> None:
    """A review can be interrupted by the id in turn/started."""
    await codex.hold("review")
    await codex.interrupt()
