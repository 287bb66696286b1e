"""Keeps tasks, and their cancellation, with their owners."""

import math
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

import anyio
from anyio.abc import TaskGroup


@asynccontextmanager
async def background(is_used: Callable[[], bool] = lambda: True) -> AsyncIterator[TaskGroup]:
    """A task group whose tasks end with the block, and which raises a lone error unwrapped.

    Cancelling is dear on asyncio, also with nothing to cancel. So a group that every run opens, and
    few use, says through `is_used` whether a task was started.
    """
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
            if is_used():
                tasks.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        error = group.exceptions[0]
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
