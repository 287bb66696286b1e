"""What docs/operations.md says of logs. Pruning is in test_retention.py."""

import logging
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from harness import QueueSettings, Tool
from harness.events import ApprovalRequested
from harness.runtimes import End, Ending
from harness.testing import Call
from tests.puppet import puppeted
from tests.sessions.toy import COMPLETED, Toy, begin, until_stopped
from tests.watching import HOLD, scripted_harness, virtual_time, watching

PRIVATE = "private-words"


@pytest.fixture(autouse=True)
def log_keeps_confidence(caplog):
    """Whatever a test here does, ids are in the text too, and no private word is above DEBUG."""
    caplog.set_level(logging.DEBUG, "midturn")
    yield
    for record in caplog.get_records("call"):
        line = logging.Formatter().format(record)
        if record.levelno > logging.DEBUG:
            assert PRIVATE not in line + repr(vars(record))
        for name in ("session", "run", "message_id"):
            value = getattr(record, name, None)
            assert value is None or repr(value) in line


def lines(caplog):
    """Level, words, session, run and message of each line above DEBUG."""
    return [
        (r.levelname, r.getMessage().partition(" (session=")[0], r.session, r.run, r.message_id)
        for r in caplog.records
        if r.name == "midturn" and r.levelno > logging.DEBUG
    ]


def runs(r):
    return [event.run for event in r.all("run.started")]


def ending(status, reason):
    async def play(run):
        begin(run)
        return Ending(status, reason)

    return play


@virtual_time
async def test_a_run_its_delivery_and_its_end(caplog):
    async with watching(Toy(work=until_stopped)) as r:
        await r.settled(await r.say(PRIVATE, message_id="1"))
        await r.reach(await r.say("work", message_id="2"), "seen")
        await r.agent.stop("s")
        await r.event("run.ended", 2)
    first, second = runs(r)
    assert lines(caplog) == [
        ("INFO", "run started: turn", "s", first, None),
        ("INFO", "delivering via start: ['1']", "s", first, None),
        ("INFO", "run completed", "s", first, None),
        ("INFO", "run started: turn", "s", second, None),
        ("INFO", "delivering via start: ['2']", "s", second, None),
        ("INFO", "run interrupted", "s", second, None),
    ]
    assert f"message arrived: '{PRIVATE}' (session='s' message_id='1')" in caplog.messages


@virtual_time
async def test_a_failed_run_is_a_warning_with_its_reason_even_if_only_warnings_are_logged(caplog):
    caplog.set_level(logging.WARNING, "midturn")
    async with watching(Toy(**{PRIVATE: ending(End.FAILED, "out of\ncheese")})) as r:
        await r.settled(await r.say(PRIVATE))
    assert lines(caplog) == [("WARNING", r"run failed: 'out of\ncheese'", "s", *runs(r), None)]


@virtual_time
async def test_a_runtime_that_raises_leaves_its_traceback(caplog):
    async with watching(Toy(divide=lambda run: 1 / 0)) as r:
        await r.settled(await r.say("divide", message_id="m"))
    assert ("ERROR", "the runtime raised", "s", *runs(r), None) in lines(caplog)
    assert ("INFO", "message failed: unverified", "s", None, "m") in lines(caplog)
    assert "Traceback" in caplog.text and "ZeroDivisionError" in caplog.text


@virtual_time
async def test_a_pause(caplog):
    async with watching(Toy(**{PRIVATE: ending(End.BLOCKED, "usage limit")})) as r:
        await r.settled(await r.say(PRIVATE))
    [(level, words, *ids)] = [line for line in lines(caplog) if "paused" in line[1]]
    assert (level, ids) == ("WARNING", ["s", *runs(r), None])
    assert words.startswith("notice paused: 'usage limit")


@virtual_time
async def test_a_fallback_and_a_redelivery(caplog):
    async with puppeted() as r:
        await r.say(PRIVATE)
        turn = await r.codex.turn()
        await r.say(PRIVATE, message_id="m")
        await (await r.codex.expect("turn/steer")).reply(turnId=turn.id)
        await turn.say(PRIVATE)
        await anyio.sleep(1)
        r.codex.crash()
        await (await r.codex.turn()).answer()
        await r.event("receipt", id="m", state="answered")
    assert [line for line in lines(caplog) if line[-1] == "m"] == [
        ("INFO", "message will be redelivered", "s", None, "m"),
        ("INFO", "steer falls back: runtime_lost", "s", None, "m"),
    ]
    assert ("INFO", "delivering via followup: ['m']", "s", runs(r)[-1], None) in lines(caplog)


@virtual_time
async def test_an_approval_and_who_was_refused(caplog):
    async def ask(run):
        begin(run)
        await run.ask(ApprovalRequested(kind="command", summary=PRIVATE, detail=PRIVATE))
        return COMPLETED

    async with watching(Toy(ask=ask)) as r:
        receipt = await r.say("ask", sender="ana")
        request = await r.event("approval.requested")
        await r.say(f"/approve {request.request_id}", sender="ben", message_id="m")
        await r.say("/approve", sender="ana")
        await r.settled(receipt)
    assert lines(caplog)[2:-1] == [
        ("INFO", f"approval {request.request_id} requested: command", "s", request.run, None),
        ("INFO", "/approve refused to 'ben'", "s", None, "m"),
        ("INFO", f"approval {request.request_id} approved by 'ana'", "s", request.run, None),
    ]


@virtual_time
async def test_refusals(caplog):
    queue = QueueSettings("followup", cap=1, drop="old")
    async with watching(Toy(work=until_stopped), queue=queue) as r:
        await r.say(PRIVATE + "\ud800", message_id="unencodable")
        await r.say("work")
        await r.say(PRIVATE, message_id="dropped")
        await r.say(PRIVATE, message_id="waits")
        await r.agent.drain(0)
        await r.say(PRIVATE, message_id="late")
    assert [line for line in lines(caplog) if line[-1]] == [
        ("INFO", "message rejected: unencodable", "s", None, "unencodable"),
        ("INFO", "message dropped: queue_full", "s", None, "dropped"),
        ("INFO", "message rejected: shutdown", "s", None, "late"),
        ("INFO", "message rejected: shutdown", "s", None, "waits"),
    ]


@virtual_time
async def test_no_key_that_a_user_chose_can_forge_a_line(caplog):
    forged = "x\nWARNING %s \x1b[2J"
    async with watching(Toy(), authorize=lambda *_: False) as r:
        await r.settled(await r.say(forged, forged, message_id=forged, sender=forged))
        await r.say("/stop", forged, sender=forged)
    assert len(lines(caplog)) == 4 and all(line.isprintable() for line in caplog.messages)


@pytest.mark.anyio
async def test_a_whole_conversation_on_either_runtime_keeps_its_words_out(runtime, caplog):
    async def fail(arguments):
        raise ValueError(PRIVATE)

    script = [PRIVATE, HOLD], Call("fail", {"about": PRIVATE})
    options = {"default": PRIVATE, "tools": [Tool("fail", "", {}, fail)]}
    async with scripted_harness(runtime, *script, **options) as r:
        receipts = [await r.say(PRIVATE)]
        await r.hold.reached()
        receipts.append(await r.say(f"/steer {PRIVATE}"))
        await r.handed_over(receipts[-1])
        receipts.append(await r.say(PRIVATE, mode="followup"))
        receipts.append(await r.agent.report("s", PRIVATE, metadata={PRIVATE: PRIVATE}))
        receipts.append(await r.agent.compact("s"))
        for command in ("/status", f"/queue {PRIVATE}", f"/cancel {PRIVATE}"):
            assert PRIVATE in (await r.say(command)).reply
        r.hold.release()
        assert await r.settled(*receipts) == ["answered"] * 5
    assert len(lines(caplog)) >= 10 and PRIVATE in caplog.text


def test_the_library_adds_no_handler_and_sets_no_level():
    program = """
import logging, anyio, harness, harness.conformance, harness.gateway, harness.testing, protocol
from tests.sessions.toy import Toy

async def main():
    async with harness.Harness(Toy()) as agent:
        await (await agent.submit("s", "Hello.")).wait()

anyio.run(main)
ours = [logging.getLogger(n) for n in logging.root.manager.loggerDict if n.startswith("midturn")]
assert ours and not any(log.hasHandlers() or log.level or not log.propagate for log in ours)
"""
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], check=True)
