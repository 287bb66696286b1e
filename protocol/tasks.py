"""Small tools for tasks: a group that ends with its block, a signal, and a guard for user code."""

import math
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

import anyio
from anyio.abc import TaskGroup


class Signal:
    """Wakes the tasks that wait for some state to change.

    Whoever changes the state calls `notify`, which never waits and needs no lock, unlike that of
    `anyio.Condition`. A signal remembers nothing, so a waiter checks the state before it waits.
    """

    __slots__ = ("_event",)

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def notify(self) -> None:
        if self._event:
            self._event.set()
            self._event = None

    async def wait(self) -> None:
        """Wait for the next `notify`."""
        if self._event is None:
            self._event = anyio.Event()
        await self._event.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        """Return once `condition` holds, and without yielding if it holds already."""
        while not condition():
            await self.wait()


@asynccontextmanager
async def background() -> AsyncIterator[TaskGroup]:
    """A task group whose tasks end with the block, and which raises a lone error unwrapped."""
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
            tasks.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        # Trio adds a cancellation that met the error. The next checkpoint raises that again.
        cancelled = anyio.get_cancelled_exc_class()
        errors = [each for each in group.exceptions if not isinstance(each, cancelled)]
        if len(errors) != 1:
            raise
        error = errors[0]
    else:
        return
    raise error


@contextmanager
def foreign_code() -> Iterator[None]:
    """For a task of ours that calls a user's code.

    What passes every `except Exception` would take our whole task group down, so it becomes an
    ordinary error: a `SystemExit`, and on asyncio the cancellation that comes of awaiting a task
    which someone else cancelled. Only our own cancellation and Ctrl-C pass.
    """
    try:
        yield
    except anyio.get_cancelled_exc_class() as error:
        if anyio.current_effective_deadline() == -math.inf:
            raise
        raise RuntimeError("it awaited something that was cancelled") from error
    except (Exception, KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        passing = KeyboardInterrupt, anyio.get_cancelled_exc_class()
        if isinstance(error, BaseExceptionGroup) and (ours := error.subgroup(passing)):
            # Errors that came with it would pass `except Exception` in its company.
            raise ours from error
        raise RuntimeError(f"it raised {error!r}") from error
