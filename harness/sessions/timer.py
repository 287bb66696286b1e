"""A session's one timer. It has a task only while it is set."""

import math
from collections.abc import Callable

import anyio

from harness.sessions.tasks import SessionTasks


class Timer:
    """It rings by waking from a sleep: waking by a cancellation would delay every steer."""

    __slots__ = ("_at", "_has_task", "_sleep", "_tasks", "_wakes_at")

    def __init__(self, tasks: SessionTasks) -> None:
        self._tasks = tasks
        self._at = math.inf
        self._has_task = False
        self._sleep: anyio.CancelScope | None = None
        self._wakes_at = math.inf

    def set(self, at: float, ring: Callable[[float], object]) -> None:
        """`ring` gets the time for which it was set. Infinity is never."""
        self._at = at
        if not self._has_task and at < math.inf:
            self._has_task = True
            self._tasks.start_task(self._run, ring)
        # For a later time it simply sleeps on, once it has woken.
        elif self._sleep is not None and (at < self._wakes_at or at == math.inf):
            self._sleep.cancel()

    async def _run(self, ring: Callable[[float], object]) -> None:
        try:
            while self._at < math.inf:
                at = self._wakes_at = self._at
                with anyio.CancelScope() as self._sleep:
                    await anyio.sleep_until(at)
                slept, self._sleep = not self._sleep.cancelled_caught, None
                if slept and self._at <= at:
                    ring(self._at)
        finally:
            self._has_task, self._sleep = False, None
