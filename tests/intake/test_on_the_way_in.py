"""What happens between the call of `submit` and the queue: permissions, duplicates and stops."""

import sys
from contextlib import asynccontextmanager

import anyio
import pytest

from harness import ConfigError, Harness
from harness.events import ApprovalRequested
from tests.sessions.toy import COMPLETED, Toy, Valve, begin, until_stopped
from tests.watching import picture, virtual_time, watching


async def ask(run):
    begin(run)
    run.reply((await run.ask(ApprovalRequested(kind="command", summary="rm"))).outcome)
    return COMPLETED


async def outcome_of_approving(asker, approver, **options):
    async with watching(Toy(ask=ask), **options) as r:
        receipt = await r.say("ask", sender=asker)
        await r.event("approval.requested")
        await r.say("/approve", sender=approver)
        return (await receipt.wait()).reply


@pytest.mark.parametrize(
    ("asker", "approver", "outcome"),
    [
        ("ana", "ana", "approved"),
        ("ana", "ben", "expired"),
        ("ana", None, "expired"),
        (None, "ben", "expired"),
        (None, None, "expired"),
        ("", "", "expired"),
    ],
)
@virtual_time
async def test_by_default_only_a_named_sender_approves_and_only_their_own(asker, approver, outcome):
    assert await outcome_of_approving(asker, approver) == outcome


async def is_ana(message, command):
    return message.sender == "ana"


async def forgets_to_await(message, command):
    return is_ana(message, command)


@pytest.mark.parametrize("authorize", [is_ana, lambda *given: is_ana(*given), forgets_to_await])
@virtual_time
async def test_a_coroutine_from_authorize_is_awaited(authorize):
    assert await outcome_of_approving("ana", "ben", authorize=authorize) == "expired"
    assert await outcome_of_approving("ben", "ana", authorize=authorize) == "approved"


@pytest.mark.parametrize(
    "authorize",
    [lambda *_: sys.exit(0), lambda *_: 1 / 0, lambda *_: anyio.sleep_forever(), lambda *_: None],
    ids=["exits", "raises", "hangs", "returns nothing"],
)
@virtual_time
async def test_an_authorize_that_gives_no_verdict_refuses(authorize):
    assert await outcome_of_approving("ana", "ana", authorize=authorize) == "expired"


@asynccontextmanager
async def submitting(**options):
    """`r.send` submits without waiting, and `r.receipts` collects what that returns."""

    async def submit(text, options):
        r.receipts.append(await r.say(text, **options))

    async def send(text, **options):
        tasks.start_soon(submit, text, options)
        await anyio.wait_all_tasks_blocked()

    async with watching(Toy(work=until_stopped), **options) as r:
        async with anyio.create_task_group() as tasks:
            r.send, r.receipts = send, []
            yield r
        await anyio.sleep(100)


@pytest.fixture(params=["receipt", "session", "images"])
def obstacle(request, monkeypatch):
    """Holds up a message that has an id and an image: at a lookup in the store, or at its image."""
    if request.param == "images":
        return Valve(monkeypatch, "harness.intake.submission.load_images")
    return Valve(monkeypatch, f"harness.store.sqlite.SqliteStore.{request.param}")


@virtual_time
async def test_a_stop_cancels_what_is_on_its_way_in_and_nothing_later(obstacle):
    async with submitting() as r:
        obstacle.shut()
        await r.send("held up", message_id="1", images=[picture()])
        await r.send("behind it")
        await r.send("elsewhere", session="other")
        await r.agent.stop("s")
        await r.send("later")
        obstacle.open()
    outcomes = {each.snapshot().preview: (each.state, each.code) for each in r.receipts}
    assert outcomes["held up"] == outcomes["behind it"] == ("cancelled", "stopped")
    assert sorted(r.agent.runtime.given) == ["elsewhere", "later"]


@virtual_time
async def test_a_message_that_is_held_up_is_not_overtaken(obstacle):
    async with submitting() as r:
        obstacle.shut()
        await r.send("first", message_id="1", images=[picture()])
        await r.send("second")
        obstacle.open()
    assert r.agent.runtime.given == ["first", "second"]


@virtual_time
async def test_a_submit_that_is_cancelled_on_its_way_in_leaves_nothing_behind(obstacle):
    async with submitting() as r:
        obstacle.shut()
        with anyio.move_on_after(1):
            await r.say("given up", message_id="1", images=[picture()])
        obstacle.open()
        await r.say("tried again", message_id="1")
    assert r.agent.runtime.given == ["tried again"]


@pytest.mark.parametrize("command", ["/steer Go on.", "/review", "/compact", "/goal Pass."])
@virtual_time
async def test_a_stop_cancels_the_work_of_a_command_that_waits_for_authorize(command, monkeypatch):
    monkeypatch.setattr(Toy, "has_goals", True, raising=False)

    async def slowly(*_):
        await anyio.sleep(1)
        return True

    async with submitting(authorize=slowly) as r:
        await r.send(command)
        await r.agent.stop("s")
    assert (len(r.receipts), r.all("run.started")) == (1, [])


@pytest.mark.anyio
@pytest.mark.parametrize("durable", [False, True])
async def test_concurrent_duplicates_give_one_receipt_and_one_run(durable, tmp_path):
    receipts = []

    async def submit(turns):
        for _ in range(turns):
            await anyio.lowlevel.checkpoint()
        receipts.append(await r.say(f"try {turns}", message_id="same", images=[picture()]))

    async with watching(Toy(), state_dir={True: tmp_path, False: None}[durable]) as r:
        async with anyio.create_task_group() as tasks:
            for turns in range(40):
                tasks.start_soon(submit, turns)
        assert await r.settled(*receipts) == ["answered"] * 40
    [given] = r.agent.runtime.given
    assert {receipt.snapshot().preview for receipt in receipts} == {given}
    assert len(r.all("receipt", state="answered")) == 1


POLLS = {
    "status": lambda agent: agent.status("s"),
    "status of a stranger": lambda agent: agent.status("nobody"),
    "submit a duplicate": lambda agent: agent.submit("s", "work", message_id="m"),
    "submit a command": lambda agent: agent.submit("s", "/status"),
    "submit nothing": lambda agent: agent.submit("s", ""),
    "receipt": lambda agent: agent.receipt("s", "m"),
    "receipt of a stranger": lambda agent: agent.receipt("s", "unknown"),
    "cancel": lambda agent: agent.cancel("s", "unknown"),
    "stop": lambda agent: agent.stop("nobody"),
    "sessions": lambda agent: agent.sessions(),
    "clear_lane": lambda agent: agent.clear_lane("cron"),
    "drain": lambda agent: agent.drain(0),
}


@pytest.mark.anyio
@pytest.mark.parametrize("poll", POLLS.values(), ids=POLLS)
async def test_polling_lets_other_tasks_run(poll):
    ran = []

    async def other():
        ran.append(True)

    async with watching(Toy(work=until_stopped)) as r, anyio.create_task_group() as tasks:
        await r.reach(await r.say("work", message_id="m"), "seen")
        tasks.start_soon(other)
        for _ in range(3):
            await poll(r.agent)
        starved = not ran
    assert not starved


@pytest.mark.parametrize("limit", [4.0, 2.5, "4", None, 0])
def test_a_limit_that_is_no_whole_number_is_named(limit):
    with pytest.raises(ConfigError, match="max_concurrent must be"):
        Harness(Toy(), max_concurrent=limit)
