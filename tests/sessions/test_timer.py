import gc
import math
import random
import weakref
from contextlib import asynccontextmanager

import anyio
import pytest
import trio

from harness.sessions.tasks import SessionTasks, Timer
from protocol.tasks import background
from tests.watching import virtual_time


@asynccontextmanager
async def running():
    async with background() as group:
        yield SessionTasks(group)


@virtual_time
async def test_each_timer_rings_once_at_the_time_that_it_was_last_set_for():
    chance, due, rung = random.Random(1), {}, []

    def ringer(number):
        def ring(at):
            rung.append((at, anyio.current_time(), due.pop(number)))

        return ring

    async with running() as tasks:
        clocks = [Timer(tasks) for _ in range(50)]
        for _ in range(5000):
            number = chance.randrange(50)
            due[number] = anyio.current_time() + chance.choice([1, 5, 40, 3600, math.inf])
            clocks[number].set(due[number], ringer(number))
            await anyio.sleep(chance.choice([0, 0.25]))
        await anyio.sleep(3601)
    assert len(rung) > 1000
    assert all(at == now == wanted for at, now, wanted in rung)
    assert set(due.values()) == {math.inf}


@virtual_time
async def test_a_timer_that_is_put_off_when_it_is_already_due_does_not_ring():
    rung = []
    async with running() as tasks:
        timer, at = Timer(tasks), anyio.current_time() + 1
        timer.set(at, rung.append)
        await anyio.wait_all_tasks_blocked()
        trio.lowlevel.current_clock().jump(2)
        timer.set(at + 5, rung.append)
        await anyio.sleep(10)
    assert rung == [at + 5]


@virtual_time
async def test_a_timer_that_an_earlier_callback_clears_does_not_ring():
    rung = []
    async with running() as tasks:
        first, second, third = (Timer(tasks) for _ in range(3))
        at = anyio.current_time() + 1
        first.set(at, lambda _: second.clear())
        second.set(at, lambda _: rung.append("second"))
        third.set(at, lambda _: rung.append("third"))
        await anyio.sleep(2)
    assert rung == ["third"]


@pytest.mark.slow
@virtual_time
async def test_timers_that_are_no_longer_set_neither_pile_up_nor_keep_their_sessions():
    class Session:
        def tick(self, at):
            raise AssertionError("it rang")

    async with running() as tasks:
        for _ in range(10_000):
            session, timer = Session(), Timer(tasks)
            timer.set(anyio.current_time() + 3600, session.tick)
            timer.set(math.inf, session.tick)
        await anyio.wait_all_tasks_blocked()
        last = weakref.ref(session)
        del session
        gc.collect()
        assert last() is None
        assert len(anyio.get_running_tasks()) < 100
