"""Whatever a runtime returns, raises or reports fails its own run at worst."""

import dataclasses
import sys

import anyio
import pytest

from harness import events
from harness.runtimes import End, Ending, InvalidDelivery, SteerRefused
from protocol.tasks import foreign_code
from tests.sessions.toy import COMPLETED, Toy, answer, begin, taking, until_stopped
from tests.watching import virtual_time, watching

LONE = "half a pair: \ud83d"


async def beside_a_sound_run(play, steer=None):
    """Returns the watch, once all else has been seen to go on and the events to be readable."""
    async with watching(Toy(faulty=play, slow=taking(10))) as r:
        sound, r.faulty = await r.say("slow", "other"), await r.say("faulty")
        if steer:
            await anyio.sleep(1)
            r.steer = await r.say(steer)
            await r.settled(r.steer)
        await r.settled(r.faulty)
        assert await r.settled(sound, await r.say("again")) == ["answered"] * 2
        live = [event for event in r.events if event.seq]
        async with r.agent.events(after=0) as stored:
            assert [await anext(stored) for _ in live] == live
    return r


def doing(act):
    async def play(run):
        begin(run)
        acting = act(run)
        if acting:
            await acting
        return COMPLETED

    return play


def asking(**fields):
    request = {"kind": "command", "summary": "ls"} | fields
    return lambda run: run.ask(events.ApprovalRequested(**request))


class Unprintable(Exception):
    def __repr__(self):
        raise ValueError

    __str__ = __repr__


def raising(error):
    def act(_):
        raise error

    return act


@dataclasses.dataclass
class Homemade:
    text: str = "hello"


ENDINGS = {
    "none": None,
    "text": "completed",
    "surrogate": LONE,
    "status alone": End.COMPLETED,
    "unknown status": Ending("done"),
    "list as status": Ending([]),
    "surrogate in reason": Ending(End.FAILED, LONE),
    "error as reason": Ending(End.FAILED, OSError(LONE)),
    "resumes in milliseconds": Ending(End.BLOCKED, "limit", 1.8e12),
    "resumes at empty text": Ending(End.FAILED, "limit", ""),
    "resumes at nan": Ending(End.BLOCKED, "limit", float("nan")),
    "unprintable": Unprintable(),
    "unprintable reason": Ending(End.FAILED, Unprintable()),
}


@pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)
@virtual_time
async def test_a_bad_ending(ending):
    async def play(run):
        await answer(run)
        return ending

    r = await beside_a_sound_run(play)
    assert r.faulty.state == "failed" and r.faulty.reason


ACTS = {
    "exits": lambda run: sys.exit(3),
    "exits in a group": raising(BaseExceptionGroup("tasks", [SystemExit(3)])),
    "raises a surrogate": raising(ValueError(LONE)),
    "raises the unprintable": raising(Unprintable()),
    "reply surrogate": lambda run: run.reply(LONE),
    "reply none": lambda run: run.reply(None),
    "reply object": lambda run: run.reply(object()),
    "reply bytes": lambda run: run.reply(b"Done."),
    "delta number": lambda run: run.text(5),
    "delta bytes": lambda run: run.text(b"a"),
    "reasoning none": lambda run: run.reasoning(None),
    "event surrogate": lambda run: run.emit(events.Commentary(text=LONE)),
    "event number as text": lambda run: run.emit(events.Commentary(text=5)),
    "event nan": lambda run: run.emit(events.Usage(input_tokens=float("nan"))),
    "event status": lambda run: run.emit(events.ToolEnded(call="c", name="n", status="fine")),
    "event dict": lambda run: run.emit({"type": "commentary", "text": "hello"}),
    "event homemade": lambda run: run.emit(Homemade()),
    "event receipt": lambda run: run.emit(events.ReceiptChanged(id="m", state="answered")),
    "thread surrogate": lambda run: run.bind(LONE),
    "thread number": lambda run: run.bind(5),
    "approval surrogate": asking(summary=LONE),
    "approval kind": asking(kind="anything"),
    "approval none": lambda run: run.ask(None),
    "transcript text": lambda run: run.transcript.append(b"fine", "text"),
    "transcript number": lambda run: run.transcript.replace([5]),
    "attachment name": lambda run: run.attach(LONE, "image/png", b"data"),
    "attachment text": lambda run: run.attach("a.txt", "text/plain", "data"),
    "retry number": lambda run: run.retrying(5),
    "delivery list": lambda run: run.entered(run.pending()),
}


@pytest.mark.parametrize("act", ACTS.values(), ids=ACTS)
@virtual_time
async def test_a_bad_report(act):
    r = await beside_a_sound_run(doing(act))
    assert r.faulty.state == "failed" and "the runtime" in r.faulty.reason
    assert not r.all("approval.requested")


@pytest.mark.parametrize("kind", ["text", "reasoning"])
@virtual_time
async def test_a_lone_surrogate_in_a_delta_is_replaced(kind):
    r = await beside_a_sound_run(doing(lambda run: getattr(run, kind)(LONE)))
    assert [delta.text for delta in r.all(f"{kind}.delta")] == ["half a pair: ?"]


def steered_through(send):
    async def play(run):
        run.accept_steers(send)
        with anyio.move_on_after(5):
            return await until_stopped(run)
        return await answer(run)

    return play


SENDS = {
    "exits": raising(SystemExit(3)),
    "raises a surrogate": raising(ValueError(LONE)),
    "unknown fallback": raising(SteerRefused("busy")),
    "not async": lambda delivery: None,
    "not a function": "send",
}


@pytest.mark.parametrize("send", SENDS.values(), ids=SENDS)
@virtual_time
async def test_a_bad_steer_callback_and_the_steer_gets_a_run_of_its_own(send):
    r = await beside_a_sound_run(steered_through(send), steer="Also this.")
    assert (r.faulty.state, r.steer.state) == ("failed", "answered")
    assert r.agent.runtime.given.count("Also this.") == 1


@virtual_time
async def test_a_lone_surrogate_in_the_refusal_of_a_steer_is_replaced():
    r = await beside_a_sound_run(steered_through(raising(InvalidDelivery(LONE))), steer="Also.")
    assert (r.faulty.state, r.steer.state) == ("answered", "rejected")
    assert r.steer.reason == "half a pair: ?"


@pytest.mark.parametrize("report", ["entered", "missing"])
@virtual_time
async def test_an_unknown_delivery_is_logged(report, caplog):
    r = await beside_a_sound_run(doing(lambda run: getattr(run, report)("typo")))
    [record] = caplog.records
    assert (record.levelname, record.run) == ("WARNING", r.all("run.started", session="s")[0].run)
    assert "'typo'" in record.getMessage()


LATE = {
    "reply": lambda run: run.reply("Late."),
    "delta": lambda run: run.text("Late."),
    "event": lambda run: run.emit(events.Commentary(text="Late.")),
    "approval": asking(),
    "thread": lambda run: run.bind("late"),
}


@pytest.mark.parametrize("act", LATE.values(), ids=LATE)
@virtual_time
async def test_what_a_run_reports_after_its_end_is_ignored(act):
    runs = []
    async with watching(Toy(first=doing(runs.append))) as r:
        await r.settled(await r.say("first"))
        await r.say("/queue collect")
        await anyio.sleep(1)
        before = len(r.events)
        await doing(act)(runs[0])
        await anyio.sleep(1)
        status = await r.agent.status("s")
    assert (r.events[before:], status.thread, status.settings.mode) == ([], None, "collect")


@pytest.mark.anyio
async def test_an_error_that_comes_with_a_cancellation_ends_with_it():
    with anyio.CancelScope() as scope, foreign_code():
        scope.cancel()
        try:
            await anyio.sleep_forever()
        except anyio.get_cancelled_exc_class() as cancellation:
            raise BaseExceptionGroup("its tasks", [cancellation, OSError()]) from None
    assert scope.cancelled_caught
