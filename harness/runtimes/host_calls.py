"""Calls the host's own code: tools, hooks and `authorize`.

Such code may wait on a thread, or shield itself, and then no cancellation reaches it. So each call
has a task of its own, which its caller can leave behind. A stop or a time limit is then held up by
`GRACE_S` at most. The task still has an owner: the harness waits for it as the last thing it does.
"""

import inspect
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup

from protocol.tasks import background, foreign_code

GRACE_S = 2
MAX_THREADS = 256

on_left_running: ContextVar[Callable[[str], None] | None] = ContextVar("left_running", default=None)
"""Set by the run that calls, which a runtime's hooks cannot name. It is given the call's name."""

log = logging.getLogger("midturn")


class _Call:
    def __init__(self) -> None:
        self.scope = anyio.CancelScope()
        self.done = anyio.Event()
        self.result: Any = None
        self.error: Exception | None = RuntimeError("the harness closed during the call")

    async def make(self, function: Callable[[], Any]) -> None:
        try:
            with self.scope, foreign_code():
                await anyio.lowlevel.checkpoint_if_cancelled()
                result = function()
                # A coroutine is true, so one that nobody awaited would pass for a yes.
                while inspect.isawaitable(result):
                    result = await result
                self.result, self.error = result, None
        except Exception as error:
            self.error = error
        finally:
            self.done.set()


class HostCalls:
    def __init__(self, tasks: TaskGroup) -> None:
        self._tasks = tasks
        self._threads = anyio.CapacityLimiter(MAX_THREADS)
        """Not anyio's own, which slow tools would take from the store and from a web framework."""

    async def call_off_loop(self, name: str, function: Callable[[Any], Any], argument: Any) -> Any:
        """As `call`, but a function that is not async runs in a worker thread."""
        if any(map(inspect.iscoroutinefunction, (function, type(function).__call__))):
            return await self.call(name, partial(function, argument))

        async def in_thread() -> Any:
            # In a list, since trio refuses a bare coroutine, such as a lambda may return.
            boxed = await anyio.to_thread.run_sync(
                lambda: [function(argument)], limiter=self._threads
            )
            return boxed[0]

        return await self.call(name, in_thread)

    async def call(self, name: str, function: Callable[[], Any]) -> Any:
        """Return what `function` returns, awaited, or raise what it raises as an `Exception`."""
        call = _Call()
        self._tasks.start_soon(call.make, function)
        try:
            await call.done.wait()
        finally:
            if not call.done.is_set():
                call.scope.cancel()
                with anyio.move_on_after(GRACE_S, shield=True):
                    await call.done.wait()
            if not call.done.is_set():
                log.warning("%s ignored its cancellation, and is left running", name)
                left_running = on_left_running.get()
                if left_running:
                    left_running(name)
        if call.error is not None:
            raise call.error
        return call.result


@asynccontextmanager
async def open_host_calls() -> AsyncIterator[HostCalls]:
    async with background() as tasks:
        yield HostCalls(tasks)
