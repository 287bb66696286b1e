"""Behaviour that Midturn works around. Present or absent, a quirk fails nothing."""

from collections.abc import Iterator
from contextlib import suppress

import anyio

from harness.conformance.checks.steering import fail_after_a_steer, interrupt_a_steer
from harness.conformance.checks.turns import fail_login
from harness.conformance.suite import Checks, Race, poll
from harness.conformance.under_test import CodexUnderTest
from harness.testing import Gate, Say
from protocol import NoActiveTurn, RpcError, ThreadBusy, ThreadGone

checks = Checks[CodexUnderTest]()

TRIES = {"steers": 40, "interrupts": 10, "flood": 1000}


def _tries(codex: CodexUnderTest, what: str) -> Iterator[int]:
    """Count from 1. A busy machine gets fewer tries, so that the check keeps its deadline."""
    for number in range(1, TRIES[what] + 1):
        yield number
        if codex.age_s > codex.target.wait_s:
            return


async def _accepted(codex: CodexUnderTest, text: str) -> bool:
    with suppress(NoActiveTurn):
        await codex.steer(text, text)
        return True
    return False


@checks.add("quirk.steer-discarded")
async def steer_discarded(codex: CodexUnderTest) -> bool:
    """An interrupt discards an accepted steer without a word."""
    await interrupt_a_steer(codex)
    return "steer" not in codex.echoes() and not (await codex.run("second")).count("note")


@checks.add("quirk.steer-unseen")
async def steer_unseen(codex: CodexUnderTest) -> Race:
    """A steer in a turn's last moment is accepted and echoed, but the model is not called.

    The aim moves later after a steer that was seen, and earlier after one that was refused.
    """
    hits, delay_s = 0, 0.002
    for tries in _tries(codex, "steers"):
        gate, text = Gate(), f"note {tries}."
        await codex.start("go", ["answer", gate])
        await codex.reach(gate)
        gate.release()
        await anyio.sleep(delay_s)
        accepted = await _accepted(codex, text)
        await codex.ended()
        if not accepted:
            delay_s *= 0.7
        elif codex.model.prompts[-1].count(text):
            delay_s = min(1.4 * delay_s, 0.1)
        else:
            hits += text in codex.echoes()
    return Race(hits, tries)


@checks.add("quirk.steer-repeated")
async def steer_repeated(codex: CodexUnderTest) -> bool:
    """A steer sent twice with one client id is in the prompt twice."""
    gate = await codex.hold()
    await codex.steer("note")
    with suppress(RpcError):
        await codex.steer("note")
    gate.release()
    await codex.ended()
    return codex.model.prompts[-1].count("note") > 1


@checks.add("quirk.answer-cut-off")
async def answer_cut_off(codex: CodexUnderTest) -> bool:
    """A steer cuts off a streaming answer, whose item never completes."""
    gate = Gate()
    await codex.start("first", Say("a long answer", gate=gate))
    deltas = await codex.until(lambda: codex.all("item/agentMessage/delta"), "the first delta")
    await codex.steer("note")
    await codex.happens_soon(codex.model.prompt(1))
    gate.release()
    await codex.ended()
    return deltas[0]["itemId"] not in [item["id"] for item in codex.items("agentMessage")]


@checks.add("quirk.failed-turn-echo")
async def failed_turn_echo(codex: CodexUnderTest) -> bool:
    """A turn that fails leaves its steer in the history, unanswered."""
    await fail_after_a_steer(codex)
    return "steer" in codex.echoes()


@checks.add("quirk.login-uncoded")
async def login_uncoded(codex: CodexUnderTest) -> bool:
    """A failed login is named only in the error's text."""
    coded, _ = await fail_login(codex)
    return not coded


@checks.add("quirk.start-steers")
async def start_steers(codex: CodexUnderTest) -> bool:
    """turn/start on a busy thread starts nothing: it steers the running turn."""
    gate = await codex.hold()
    with suppress(RpcError):
        await codex.client.start_turn(codex.thread, "note", client_id="note")
    gate.release()
    await codex.ended(None)
    in_turn = [p["item"] for p in codex.all("item/completed") if p["turnId"] == codex.turn]
    return any(item.get("clientId") == "note" for item in in_turn)


@checks.add("quirk.review-two-ids")
async def review_two_ids(codex: CodexUnderTest) -> bool:
    """A review starts under one turn id and completes under another."""
    await codex.hold("review")
    return bool(codex.all("turn/started")[-1]["turn"]["id"] != codex.turn)


@checks.add("quirk.compact-kills-turn")
async def compact_kills_turn(codex: CodexUnderTest) -> bool:
    """A compaction of a busy thread ends the running turn."""
    gate = await codex.hold()
    with suppress(RpcError):
        await codex.client.compact_thread(codex.thread)
        await codex.happens_soon(codex.ended(None))
    gate.release()
    return bool((await codex.ended(None))["status"] != "completed")


@checks.add("quirk.early-interrupt")
async def early_interrupt(codex: CodexUnderTest) -> Race:
    """An interrupt right after the reply to turn/start is refused, and the turn runs on."""
    refusals = []
    codex.model.default = [Gate()]
    for _ in _tries(codex, "interrupts"):
        await codex.new_thread()
        codex.turn = (await codex.client.start_turn(codex.thread, "go")).id
        try:
            await codex.client.interrupt_turn(codex.thread, codex.turn)
            refusals.append(False)
        except NoActiveTurn:
            refusals.append(True)
    return Race(sum(refusals), len(refusals))


@checks.add("quirk.second-interrupt")
async def second_interrupt(codex: CodexUnderTest) -> bool:
    """A second interrupt of the same turn gets no reply."""
    await codex.hold()
    await codex.interrupt()
    return not await codex.happens_soon(codex.client.interrupt_turn(codex.thread, codex.turn))


@checks.add("quirk.command-outlives")
async def command_outlives(codex: CodexUnderTest) -> bool:
    """A command outlives the interrupt of its turn, and still writes its files."""
    await codex.hold_command()
    await codex.interrupt()
    codex.file("hold").unlink()
    await codex.happens_soon(poll(codex.file("done").exists))
    return codex.file("done").exists()


@checks.add("quirk.unused-thread-lost")
async def unused_thread_lost(codex: CodexUnderTest) -> bool:
    """A thread that never had a turn cannot be resumed."""
    await codex.new_thread()
    await codex.restart()
    with suppress(ThreadGone):
        await codex.client.resume_thread(codex.thread)
        return False
    return True


@checks.add("quirk.thread-locked")
async def thread_locked(codex: CodexUnderTest) -> bool:
    """A thread that another live server holds cannot be resumed."""
    await codex.run("first")
    await codex.launch()
    with suppress(ThreadBusy):
        await codex.client.resume_thread(codex.thread)
        return False
    return True


async def _unanswered(codex: CodexUnderTest, thread: str, count: int) -> int:
    ids = {f"raw-{number}" for number in range(count)}
    await codex.send_raw(
        [{"id": id, "method": "thread/read", "params": {"threadId": thread}} for id in ids]
    )
    # Silence counts from the last reply, so that a slow server is not taken for a lossy one.
    left = len(ids) + 1
    while 0 < len(ids - codex.replied) < left:
        left = len(ids - codex.replied)
        await codex.happens_soon(poll(lambda: ids <= codex.replied))
    await codex.client.read_thread(codex.thread)
    return len(ids - codex.replied)


@checks.add("quirk.bad-line-ignored")
async def bad_line_ignored(codex: CodexUnderTest) -> bool:
    """A request with a lone surrogate in a string gets no reply."""
    await codex.new_thread()
    return await _unanswered(codex, "\ud800", 1) > 0


@checks.add("quirk.flood-dropped")
async def flood_dropped(codex: CodexUnderTest) -> Race:
    """Of a thousand requests at once, some get no reply."""
    await codex.new_thread()
    return Race(await _unanswered(codex, codex.thread, TRIES["flood"]), TRIES["flood"])
