import gc
import math
import random
import weakref
from contextlib import asynccontextmanager

import anyio

from harness.sessions.timer import Timer, Timers
from protocol.tasks import background
from tests.watching import virtual_time


@asynccontextmanager
async def running():
    timers = Timers()
    async with background() as tasks:
        tasks.start_soon(timers.keep_time)
        yield timers


@virtual_time
async def test_each_timer_rings_once_at_the_time_that_it_was_last_set_for():
    chance, due, rung = random.Random(1), {}, []

    def ringer(number):
        def ring(at):
            rung.append((at, anyio.current_time(), due.pop(number)))

        return ring

    async with running() as timers:
        clocks = [Timer(timers) for _ in range(50)]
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
async def test_a_timer_that_the_one_before_has_put_off_does_not_ring():
    rung = []
    async with running() as timers:
        first, second = Timer(timers), Timer(timers)
        at = anyio.current_time() + 1
        first.set(at, lambda _: second.set(at + 5, rung.append))
        second.set(at, rung.append)
        await anyio.sleep(10)
    assert rung == [at + 5]


@virtual_time
async def test_timers_that_are_no_longer_set_neither_pile_up_nor_keep_their_sessions():
    class Session:
        def tick(self, at):
            raise AssertionError("it rang")

    async with running() as timers:
        for _ in range(10_000):
            session, timer = Session(), Timer(timers)
            timer.set(anyio.current_time() + 3600, session.tick)
            timer.set(math.inf, session.tick)
        last = weakref.ref(session)
        del session
        gc.collect()
        assert last() is None
        assert len(timers._alarms) < 100
