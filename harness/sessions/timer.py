"""Each session has one timer, and all of them share one task.

Every run sets a time limit that it hardly ever reaches. Here that costs an entry in a heap, where a
task of its own would be started and cancelled with each run.
"""

import heapq
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import anyio

_LEAST_TIDIED = 64


class _Alarm(NamedTuple):
    at: float
    number: int
    """Alarms for the same time ring in the order in which they were set."""
    timer: "Timer"


class Timers:
    def __init__(self) -> None:
        self._alarms: list[_Alarm] = []
        """A heap. An alarm whose timer has been set anew stays until it is due, or tidied away."""
        self._numbers = itertools.count()
        self._tidy_at = _LEAST_TIDIED
        self._sleep: anyio.CancelScope | None = None
        self._wakes_at = -math.inf

    async def keep_time(self) -> None:
        """It rings by waking from a sleep: waking by a cancellation would delay every steer."""
        while True:
            self._wakes_at = self._next_time()
            with anyio.CancelScope() as self._sleep:
                await anyio.sleep_until(self._wakes_at)
            slept_until, self._wakes_at = self._wakes_at, -math.inf
            if not self._sleep.cancelled_caught:
                # A sleep can end a moment early.
                self._ring_until(max(slept_until, anyio.current_time()))

    def add(self, at: float, timer: "Timer") -> _Alarm:
        if len(self._alarms) >= self._tidy_at:
            self._alarms = sorted(filter(_stands, self._alarms))
            self._tidy_at = 2 * len(self._alarms) + _LEAST_TIDIED
        alarm = _Alarm(at, next(self._numbers), timer)
        heapq.heappush(self._alarms, alarm)
        if self._sleep and at < self._wakes_at:
            self._sleep.cancel()
        return alarm

    def _next_time(self) -> float:
        while self._alarms:
            if _stands(self._alarms[0]):
                return self._alarms[0].at
            heapq.heappop(self._alarms)
        return math.inf

    def _ring_until(self, now: float) -> None:
        # Taken out first, so that a timer that is set for the past again cannot starve other tasks.
        due = []
        while self._next_time() <= now:
            due.append(heapq.heappop(self._alarms))
        for alarm in filter(_stands, due):
            alarm.timer.ring()


class Timer:
    __slots__ = ("_at", "_on_ring", "_timers", "alarm")

    def __init__(self, timers: Timers) -> None:
        self.alarm: _Alarm | None = None
        self._timers = timers
        self._at = math.inf
        self._on_ring: Callable[[float], object] | None = None

    def set(self, at: float, on_ring: Callable[[float], object]) -> None:
        """`on_ring` gets the time for which it was set. Infinity is never."""
        if at == self._at:
            return
        self.clear()
        if at < math.inf:
            self._at, self._on_ring = at, on_ring
            self.alarm = self._timers.add(at, self)

    def ring(self) -> None:
        at, on_ring = self._at, self._on_ring
        assert on_ring
        self.clear()
        on_ring(at)

    def clear(self) -> None:
        """An old alarm in the heap must not keep the session in memory."""
        self._at, self._on_ring, self.alarm = math.inf, None, None


def _stands(alarm: _Alarm) -> bool:
    return alarm.timer.alarm is alarm
