"""The tasks and the timers of a host's sessions.

All timers share one task. Every run and every steer sets time limits that it hardly ever reaches,
and to start and cancel a task for each would cost a short turn a twentieth of its CPU time.
"""

import bisect
import contextvars
import itertools
import math
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

import anyio
from anyio.abc import TaskGroup


class _Alarm(NamedTuple):
    at: float
    number: int
    """Alarms for the same time ring in the order in which they were set."""
    callback: Callable[[float], object]


class _Alarms:
    def __init__(self) -> None:
        self._pending: list[_Alarm] = []
        """The earliest comes first."""
        self._numbers = itertools.count()
        self._sleep = anyio.CancelScope()
        self._wakes_at = -math.inf

    def add(self, at: float, callback: Callable[[float], object]) -> _Alarm:
        alarm = _Alarm(at, next(self._numbers), callback)
        bisect.insort(self._pending, alarm)
        if at < self._wakes_at:
            self._sleep.cancel()
        return alarm

    def remove(self, alarm: _Alarm) -> bool:
        """Return whether it was still pending."""
        index = bisect.bisect_left(self._pending, alarm)
        is_pending = index < len(self._pending) and self._pending[index] is alarm
        if is_pending:
            del self._pending[index]
        return is_pending

    async def keep_ringing(self) -> None:
        while True:
            self._wakes_at = self._pending[0].at if self._pending else math.inf
            with anyio.CancelScope() as self._sleep:
                await anyio.sleep_until(self._wakes_at)
            slept_until, self._wakes_at = self._wakes_at, -math.inf
            if not self._sleep.cancelled_caught:
                self._ring_until(max(slept_until, anyio.current_time()))

    def _ring_until(self, time: float) -> None:
        """An alarm that a callback sets waits for the next round, so other tasks get their turn."""
        for alarm in self._pending[: bisect.bisect(self._pending, (time, math.inf))]:
            if self.remove(alarm):
                alarm.callback(alarm.at)


class SessionTasks:
    """Starts the tasks of sessions. Make it right after opening the runtimes.

    Every task gets the context variables of that moment, and not those of whoever happened to free
    a slot. So no caller's variables leak into another's run, and a runtime that is open in two
    harnesses can tell which one a run is from.
    """

    def __init__(self, group: TaskGroup) -> None:
        self._group = group
        self._context = contextvars.copy_context()
        self.alarms = _Alarms()
        self.start(self.alarms.keep_ringing)

    def start(self, function: Callable[..., Coroutine[Any, Any, None]], *arguments: object) -> None:
        self._context.run(self._group.start_soon, function, *arguments)


class Timer:
    """Calls a function at the time for which it was last set."""

    __slots__ = ("_alarm", "_alarms")

    def __init__(self, tasks: SessionTasks) -> None:
        self._alarms = tasks.alarms
        self._alarm: _Alarm | None = None

    def set(self, at: float, callback: Callable[[float], object]) -> None:
        """`callback` gets `at`, since a sleep can end a moment early. Infinity is never."""

        def ring(at: float) -> None:
            self._alarm = None
            callback(at)

        if self._alarm and self._alarm.at == at:
            return
        self.clear()
        if at < math.inf:
            self._alarm = self._alarms.add(at, ring)

    def clear(self) -> None:
        if self._alarm:
            self._alarms.remove(self._alarm)
            self._alarm = None
