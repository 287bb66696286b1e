"""A runtime hears of nothing that is not stored, and of nothing that a stop has overtaken."""

import math
from contextlib import asynccontextmanager, suppress

import anyio
import pytest

from harness import Harness, QueueSettings, StoreError
from harness.events import ApprovalRequested
from tests.sessions.toy import COMPLETED, Toy, Valve, answer, begin, until_stopped
from tests.watching import virtual_time, watching


@pytest.fixture
def commits(monkeypatch):
    return Valve(monkeypatch, "harness.store.sqlite.SqliteStore.commit")


@asynccontextmanager
async def asking(**options):
    heard = []

    async def ask(run):
        begin(run)
        heard.append((await run.ask(ApprovalRequested(kind="command", summary="rm"))).outcome)
        return COMPLETED

    async with watching(Toy(ask=ask), **options) as r, anyio.create_task_group() as r.tasks:
        await r.say("ask", sender="ana")
        r.request, r.heard = await r.event("approval.requested"), heard
        yield r


async def by_call(r):
    with suppress(StoreError):
        await r.agent.approve("s", r.request.request_id)


async def by_command(r):
    with suppress(StoreError):
        await r.say("/approve", sender="ana")


@pytest.mark.parametrize("approve", [by_call, by_command])
@virtual_time
async def test_an_approval_is_stored_before_the_runtime_hears_it(commits, approve):
    async with asking() as r:
        commits.shut()
        r.tasks.start_soon(approve, r)
        await anyio.sleep(10)
        early = list(r.heard)
        commits.open()
        await r.event("run.ended")
    assert (early, r.heard) == ([], ["approved"])


@pytest.mark.parametrize("approve", [by_call, by_command])
@virtual_time
async def test_an_approval_that_cannot_be_stored_is_not_granted(commits, approve):
    with pytest.raises(StoreError):
        async with asking() as r:
            commits.shut()
            r.tasks.start_soon(approve, r)
            await anyio.sleep(10)
            commits.fail()
            await anyio.sleep(10)
    assert (r.heard, r.all("approval.resolved")) == (["withdrawn"], [])


@virtual_time
async def test_a_stop_overtakes_an_approval_that_is_being_stored(commits):
    async with asking() as r:
        commits.shut()
        r.tasks.start_soon(by_call, r)
        await anyio.sleep(10)
        r.tasks.start_soon(r.agent.stop, "s")
        await anyio.sleep(10)
        commits.open()
        await r.event("run.ended")
    assert r.heard == ["withdrawn"]


@virtual_time
async def test_a_request_without_a_time_limit_can_be_read_again():
    async with asking(approval_timeout_s=math.inf) as r, r.agent.events(after=0) as stored:
        assert r.request in [await anext(stored) for _ in range(r.request.seq)]


class Steered:
    """A run that takes steers until `finish` is set, and notes when each came."""

    def __init__(self):
        self.finish, self.returned, self.sent_after_return = anyio.Event(), False, []

    async def send(self, delivery):
        self.sent_after_return.append(self.returned)
        await anyio.sleep_forever()

    async def play(self, run):
        await answer(run)
        run.accept_steers(self.send)
        await self.finish.wait()
        self.returned = True
        return COMPLETED


@pytest.mark.parametrize("stored", ["before the end", "after the end"])
@virtual_time
async def test_a_steer_is_sent_once_it_is_stored_and_only_if_its_run_is_still_there(
    commits, stored
):
    first = Steered()
    async with watching(Toy(first=first.play)) as r, anyio.create_task_group() as tasks:
        await r.reach(await r.say("first"), "seen")
        commits.shut()
        tasks.start_soon(r.say, "steer")
        await anyio.sleep(1)
        early = list(first.sent_after_return)
        if stored == "after the end":
            first.finish.set()
            await anyio.sleep(1)
        commits.open()
        await anyio.sleep(1)
        first.finish.set()
        await r.event("receipt", preview="steer", state="answered", fallback="turn_ended")
    assert (early, r.agent.runtime.given) == ([], ["first", "steer"])
    assert first.sent_after_return == {"before the end": [False], "after the end": []}[stored]


@pytest.mark.anyio
@pytest.mark.parametrize("head_start", range(-6, 7))
async def test_a_steer_that_races_the_end_of_its_run_is_delivered_once(head_start):
    first = Steered()

    async def pass_turns(count):
        for _ in range(count):
            await anyio.lowlevel.checkpoint()

    async def finish():
        await pass_turns(head_start)
        first.finish.set()

    async with watching(Toy(first=first.play)) as r, anyio.create_task_group() as tasks:
        await r.reach(await r.say("first"), "seen")
        tasks.start_soon(finish)
        await pass_turns(-head_start)
        assert await r.settled(await r.say("steer")) == ["answered"]
    assert r.agent.runtime.given == ["first", "steer"]
    assert True not in first.sent_after_return


@pytest.mark.anyio
@pytest.mark.parametrize("turns", range(8))
async def test_a_steer_that_races_the_cancellation_of_its_harness_gets_an_outcome(turns):
    first = Steered()
    agent = Harness(Toy(first=first.play), queue=QueueSettings(debounce_ms=0))

    async def host(task_status):
        with anyio.CancelScope() as scope:
            async with agent:
                task_status.started(scope)
                # As a web server does, when it finishes its requests.
                with anyio.CancelScope(shield=True):
                    await submitted.wait()

    submitted = anyio.Event()
    async with anyio.create_task_group() as tasks:
        scope = await tasks.start(host)
        await agent.submit("s", "first")
        await anyio.wait_all_tasks_blocked()
        scope.cancel()
        for _ in range(turns):
            await anyio.lowlevel.checkpoint()
        try:
            steer = await agent.submit("s", "steer")
        finally:
            submitted.set()
    assert steer.state.final


@virtual_time
async def test_a_stop_acts_while_the_store_is_held_up_and_returns_once_it_is_stored(commits):
    ended = []

    async def work(run):
        ended.append(await until_stopped(run))
        return ended[0]

    async with watching(Toy(work=work)) as r, anyio.create_task_group() as tasks:
        await r.reach(await r.say("work"), "seen")
        commits.shut()
        tasks.start_soon(r.say, "unstored", "other")
        tasks.start_soon(r.agent.stop, "other")
        with anyio.move_on_after(10) as waited:
            await r.agent.stop("s")
        acted, told = bool(ended), r.all("run.ended")
        commits.open()
        await r.event("run.ended", session="s", status="interrupted")
    assert (acted, waited.cancelled_caught, told) == (True, True, [])
