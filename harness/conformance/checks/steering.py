"""Steers, their refusals, and interrupts."""

from collections.abc import Awaitable

from harness.conformance.bench import Bench, refused
from harness.conformance.suite import Checks, expect, same
from harness.testing import Fail, Gate, Say
from protocol import NoActiveTurn, NotSteerable, RpcError, TextInput, WrongTurn
from protocol.client import Input

checks = Checks[Bench]()


async def steered(b: Bench, *inputs: Input) -> list[str]:
    """Steer a held turn, let it end, and return what its last prompt held after the opening."""
    gate = await b.hold()
    for number, input in enumerate(inputs):
        await b.steer(input, f"steer-{number}")
    gate.release()
    await b.ended()
    return b.model.prompts[-1].user_texts[1:]


async def interrupt_a_steer(b: Bench) -> None:
    """A running command keeps the steer buffered until the interrupt."""
    await b.hold_command()
    await b.steer("note")
    await b.interrupt()


async def fail_after_a_steer(b: Bench) -> None:
    """Every model call fails, so the turn does whether or not the steer cuts the first one off."""
    gate = Gate()
    await b.start("first", [gate, Fail(400)])
    b.model.default = Fail(400)
    await b.reach(gate)
    await b.steer("note")
    gate.release()
    await b.ended("failed")
    b.model.default = "OK"


async def _echo_is_true(b: Bench) -> None:
    echoes = b.echoes().count("steer")
    copies = (await b.run("second")).count("note")
    expect(echoes == copies, f"{echoes} echoes of the steer, but {copies} in the next prompt")


async def _never_delivered(b: Bench, ending: Awaitable[object] | None = None) -> None:
    if ending:
        await ending
    await b.run("second")
    expect(not any(p.count("note") for p in b.model.prompts), "a refused steer reached the model")


@checks.add("steer.delivered")
async def delivered(b: Bench) -> None:
    """An accepted steer reaches the model once, within the same turn."""
    same("the steers in the prompt", await steered(b, "note"), ["note"])
    same("turns started", len(b.all("turn/started")), 1)


@checks.add("steer.order")
async def order(b: Bench) -> None:
    """Steers reach the model in the order in which they were accepted."""
    same("the steers in the prompt", await steered(b, "A", "B", "C"), ["A", "B", "C"])


@checks.add("steer.batch")
async def batch(b: Bench) -> None:
    """A steer of several parts enters whole, with one echo that carries the client's id."""
    same("the parts in the prompt", await steered(b, [TextInput("A"), TextInput("B")]), ["A", "B"])
    same("the echoes", b.echoes(), ["first", "steer-0"])


@checks.add("steer.echo-position")
async def echo_position(b: Bench) -> None:
    """Output that starts after a steer's echo was made with the steer in view."""
    gate = Gate()
    await b.start("first", [Say("without it", gate=gate), "still without"], "with it")
    await b.until(lambda: b.all("item/agentMessage/delta"), "the first delta")
    await b.steer("note")
    gate.release()
    await b.ended()
    ids = [p.get("item", {}).get("clientId") for _, p in b.notes]
    expect("steer" in ids, "the steer was never echoed")
    after = [p["delta"] for m, p in b.notes[ids.index("steer") :] if m == "item/agentMessage/delta"]
    same("the output after the echo", "".join(after), "with it")
    same("the second prompt", b.model.prompts[1].user_texts, ["first", "note"])


@checks.add("steer.during-command")
async def during_command(b: Bench) -> None:
    """A steer lets a running command finish, and follows its result."""
    await b.hold_command()
    await b.steer("note")
    b.file("hold").unlink()
    await b.ended()
    prompt = b.model.prompts[-1]
    expect("finished" in "".join(prompt.tool_results), "the command's output is not in the prompt")
    same("the prompt", prompt.user_texts, ["first", "note"])
    same("the role of the prompt's last item", prompt.input[-1].get("role"), "user")


@checks.add("steer.failed-turn")
async def failed_turn(b: Bench) -> None:
    """After a failed turn, a steer is in the history exactly if it was echoed."""
    await fail_after_a_steer(b)
    await _echo_is_true(b)


@checks.add("refusal.idle")
async def idle(b: Bench) -> None:
    """A steer for a turn that has ended is refused, and never delivered."""
    await b.run("first")
    await refused(NoActiveTurn, b.steer("note"))
    await _never_delivered(b)


@checks.add("refusal.wrong-turn")
async def wrong_turn(b: Bench) -> None:
    """A steer that names another turn is refused, and never delivered."""
    gate = await b.hold()
    await refused(WrongTurn, b.client.steer_turn(b.thread, "another-turn", "note"))
    gate.release()
    await _never_delivered(b, b.ended())


async def _not_steerable(b: Bench, kind: str) -> None:
    gate = await b.hold(kind)
    same("the kind of turn", (await refused(NotSteerable, b.steer("note"))).kind, kind)
    gate.release()
    await _never_delivered(b, b.ended())


@checks.add("refusal.review")
async def review(b: Bench) -> None:
    """A review refuses a steer, says that it is a review, and goes on."""
    await _not_steerable(b, "review")


@checks.add("refusal.compact")
async def compact(b: Bench) -> None:
    """A compaction refuses a steer, says that it is a compaction, and goes on."""
    await _not_steerable(b, "compact")


@checks.add("refusal.empty")
async def empty(b: Bench) -> None:
    """An empty steer is refused, and the turn goes on."""
    gate = await b.hold()
    await refused(RpcError, b.steer([]))
    gate.release()
    await b.ended()


@checks.add("interrupt.turn")
async def interrupt(b: Bench) -> None:
    """An interrupt ends the turn as interrupted, and its input stays in the history."""
    await b.hold()
    await b.interrupt()
    same("the next prompt", (await b.run("second")).user_texts, ["first", "second"])


@checks.add("interrupt.steer")
async def interrupted_steer(b: Bench) -> None:
    """After an interrupt, a steer is in the history exactly if it was echoed."""
    await interrupt_a_steer(b)
    await _echo_is_true(b)


@checks.add("interrupt.review")
async def interrupted_review(b: Bench) -> None:
    """A review can be interrupted by the id in turn/started."""
    await b.hold("review")
    await b.interrupt()
