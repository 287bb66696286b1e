"""Starts the tasks of sessions."""

import contextvars
from collections.abc import Callable, Coroutine
from typing import Any

from anyio.abc import TaskGroup

from harness.outbox.trials import Trials
from harness.runtimes.host_calls import HostCalls
from harness.sessions.crash_guard import StartLine
from harness.sessions.run import LiveRun
from harness.sessions.timer import Timers
from harness.validation.validator import Validator


class SessionTasks:
    """Make it right after opening the runtime.

    Every task gets the context variables of that moment, and not those of whoever happened to free
    a slot. So no caller's variables leak into another's run, and a runtime that is open in two
    harnesses can tell which one a run is from.
    """

    def __init__(
        self, tasks: TaskGroup, host_calls: HostCalls, validator: Validator, trials: Trials
    ) -> None:
        self.host_calls = host_calls
        self.validator = validator
        self._tasks = tasks
        self._context = contextvars.copy_context()
        self.timers = Timers()
        self.start_line = StartLine(self.timers, trials)
        self.start_task(self.timers.keep_time)

    def start_run(self, run: LiveRun) -> None:
        self.start_task(run.execute)

    def start_task(
        self, function: Callable[..., Coroutine[Any, Any, None]], *arguments: object
    ) -> None:
        self._context.run(self._tasks.start_soon, function, *arguments)
