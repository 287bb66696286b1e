"""Behaviour that Midturn works around. Present or absent, a quirk fails nothing."""

from collections.abc import Iterator
from contextlib import suppress

import anyio

from harness.conformance.bench import Bench
from harness.conformance.checks.steering import fail_after_a_steer, interrupt_a_steer
from harness.conformance.checks.turns import fail_login
from harness.conformance.suite import Checks, Race, poll
from harness.testing import Gate, Say
from protocol import NoActiveTurn, RpcError, ThreadBusy, ThreadGone

checks = Checks[Bench]()

TRIES = {"steers": 40, "interrupts": 10, "flood": 1000}


def _tries(b: Bench, what: str) -> Iterator[int]:
    """Count from 1. A busy machine gets fewer tries, so that the check keeps its deadline."""
    for number in range(1, TRIES[what] + 1):
        yield number
        if b.age_s > b.target.wait_s:
            return


async def _accepted(b: Bench, text: str) -> bool:
    with suppress(NoActiveTurn):
        await b.steer(text, text)
        return True
    return False


@checks.add("quirk.steer-discarded")
async def steer_discarded(b: Bench) -> bool:
    """An interrupt discards an accepted steer without a word."""
    await interrupt_a_steer(b)
    return "steer" not in b.echoes() and not (await b.run("second")).count("note")


@checks.add("quirk.steer-unseen")
async def steer_unseen(b: Bench) -> Race:
    """A steer in a turn's last moment is accepted and echoed, but the model is not called.

    The aim moves later after a steer that was seen, and earlier after one that was refused.
    """
    hits, delay_s = 0, 0.002
    for tries in _tries(b, "steers"):
        gate, text = Gate(), f"note {tries}."
        await b.start("go", ["answer", gate])
        await b.reach(gate)
        gate.release()
        await anyio.sleep(delay_s)
        accepted = await _accepted(b, text)
        await b.ended()
        if not accepted:
            delay_s *= 0.7
        elif b.model.prompts[-1].count(text):
            delay_s = min(1.4 * delay_s, 0.1)
        else:
            hits += text in b.echoes()
    return Race(hits, tries)


@checks.add("quirk.steer-repeated")
async def steer_repeated(b: Bench) -> bool:
    """A steer sent twice with one client id is in the prompt twice."""
    gate = await b.hold()
    await b.steer("note")
    with suppress(RpcError):
        await b.steer("note")
    gate.release()
    await b.ended()
    return b.model.prompts[-1].count("note") > 1


@checks.add("quirk.answer-cut-off")
async def answer_cut_off(b: Bench) -> bool:
    """A steer cuts off a streaming answer, whose item never completes."""
    gate = Gate()
    await b.start("first", Say("a long answer", gate=gate))
    deltas = await b.until(lambda: b.all("item/agentMessage/delta"), "the first delta")
    await b.steer("note")
    await b.happens(b.model.prompt(1))
    gate.release()
    await b.ended()
    return deltas[0]["itemId"] not in [item["id"] for item in b.items("agentMessage")]


@checks.add("quirk.failed-turn-echo")
async def failed_turn_echo(b: Bench) -> bool:
    """A turn that fails leaves its steer in the history, unanswered."""
    await fail_after_a_steer(b)
    return "steer" in b.echoes()


@checks.add("quirk.login-uncoded")
async def login_uncoded(b: Bench) -> bool:
    """A failed login is named only in the error's text."""
    coded, _ = await fail_login(b)
    return not coded


@checks.add("quirk.start-steers")
async def start_steers(b: Bench) -> bool:
    """turn/start on a busy thread starts nothing: it steers the running turn."""
    gate = await b.hold()
    with suppress(RpcError):
        await b.client.start_turn(b.thread, "note", client_id="note")
    gate.release()
    await b.ended(None)
    in_turn = [p["item"] for p in b.all("item/completed") if p["turnId"] == b.turn]
    return any(item.get("clientId") == "note" for item in in_turn)


@checks.add("quirk.review-two-ids")
async def review_two_ids(b: Bench) -> bool:
    """A review starts under one turn id and completes under another."""
    await b.hold("review")
    return bool(b.all("turn/started")[-1]["turn"]["id"] != b.turn)


@checks.add("quirk.compact-kills-turn")
async def compact_kills_turn(b: Bench) -> bool:
    """A compaction of a busy thread ends the running turn."""
    gate = await b.hold()
    with suppress(RpcError):
        await b.client.compact_thread(b.thread)
        await b.happens(b.ended(None))
    gate.release()
    return bool((await b.ended(None))["status"] != "completed")


@checks.add("quirk.early-interrupt")
async def early_interrupt(b: Bench) -> Race:
    """An interrupt right after the reply to turn/start is refused, and the turn runs on."""
    refusals = []
    b.model.default = [Gate()]
    for _ in _tries(b, "interrupts"):
        await b.new_thread()
        b.turn = (await b.client.start_turn(b.thread, "go")).id
        try:
            await b.client.interrupt_turn(b.thread, b.turn)
            refusals.append(False)
        except NoActiveTurn:
            refusals.append(True)
    return Race(sum(refusals), len(refusals))


@checks.add("quirk.second-interrupt")
async def second_interrupt(b: Bench) -> bool:
    """A second interrupt of the same turn gets no reply."""
    await b.hold()
    await b.interrupt()
    return not await b.happens(b.client.interrupt_turn(b.thread, b.turn))


@checks.add("quirk.command-outlives")
async def command_outlives(b: Bench) -> bool:
    """A command outlives the interrupt of its turn, and still writes its files."""
    await b.hold_command()
    await b.interrupt()
    b.file("hold").unlink()
    await b.happens(poll(b.file("done").exists))
    return b.file("done").exists()


@checks.add("quirk.unused-thread-lost")
async def unused_thread_lost(b: Bench) -> bool:
    """A thread that never had a turn cannot be resumed."""
    await b.new_thread()
    await b.restart()
    with suppress(ThreadGone):
        await b.client.resume_thread(b.thread)
        return False
    return True


@checks.add("quirk.thread-locked")
async def thread_locked(b: Bench) -> bool:
    """A thread that another live server holds cannot be resumed."""
    await b.run("first")
    await b.launch()
    with suppress(ThreadBusy):
        await b.client.resume_thread(b.thread)
        return False
    return True


async def _unanswered(b: Bench, thread: str, count: int) -> int:
    ids = {f"raw-{number}" for number in range(count)}
    await b.send_raw(
        [{"id": id, "method": "thread/read", "params": {"threadId": thread}} for id in ids]
    )
    # Silence counts from the last reply, so that a slow server is not taken for a lossy one.
    left = len(ids) + 1
    while 0 < len(ids - b.replied) < left:
        left = len(ids - b.replied)
        await b.happens(poll(lambda: ids <= b.replied))
    await b.client.read_thread(b.thread)
    return len(ids - b.replied)


@checks.add("quirk.bad-line-ignored")
async def bad_line_ignored(b: Bench) -> bool:
    """A request with a lone surrogate in a string gets no reply."""
    await b.new_thread()
    return await _unanswered(b, "\ud800", 1) > 0


@checks.add("quirk.flood-dropped")
async def flood_dropped(b: Bench) -> Race:
    """Of a thousand requests at once, some get no reply."""
    await b.new_thread()
    return Race(await _unanswered(b, b.thread, TRIES["flood"]), TRIES["flood"])
