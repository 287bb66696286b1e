"""The tasks and the timers of a host's sessions."""

import contextvars
import math
from collections.abc import Callable, Coroutine
from typing import Any

import anyio
from anyio.abc import TaskGroup


class SessionTasks:
    """Starts the tasks of sessions. Make it right after opening the runtimes.

    Every task gets the context variables of that moment, and not those of whoever happened to free
    a slot. So no caller's variables leak into another's run, and a runtime that is open in two
    harnesses can tell which one a run is from.
    """

    def __init__(self, group: TaskGroup) -> None:
        self._group = group
        self._context = contextvars.copy_context()

    @property
    def are_cancelled(self) -> bool:
        return self._group.cancel_scope.cancel_called

    def start(self, function: Callable[..., Coroutine[Any, Any, None]], *arguments: object) -> None:
        self._context.run(self._group.start_soon, function, *arguments)


class Timer:
    """Calls a function at the time for which it was last set. It has a task only until then."""

    __slots__ = ("_at", "_sleep", "_tasks")

    def __init__(self, tasks: SessionTasks) -> None:
        self._tasks = tasks
        self._at = math.inf
        self._sleep: anyio.CancelScope | None = None

    def set(self, at: float, callback: Callable[[float], object]) -> None:
        """`callback` gets `at`, since a sleep can end a moment early. Infinity is never."""
        if at == self._at:
            return
        self.clear()
        if at < math.inf and not self._tasks.are_cancelled:
            self._at, self._sleep = at, anyio.CancelScope()
            self._tasks.start(self._call_at, at, callback, self._sleep)

    def clear(self) -> None:
        if self._sleep:
            self._sleep.cancel()
        self._at, self._sleep = math.inf, None

    async def _call_at(
        self, at: float, callback: Callable[[float], object], sleep: anyio.CancelScope
    ) -> None:
        with sleep:
            await anyio.sleep_until(at)
        if sleep is self._sleep:
            self._at, self._sleep = math.inf, None
            callback(at)
