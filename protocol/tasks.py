"""Keeps tasks, and their cancellation, with their owners."""

import math
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import anyio
from anyio.abc import TaskGroup


@asynccontextmanager
async def background() -> AsyncIterator[TaskGroup]:
    """A task group whose tasks end with the block, and which raises a lone error unwrapped."""
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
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

    On asyncio, awaiting a task that someone else cancelled raises a cancellation. It would pass
    every `except Exception` and take our whole task group down, so it becomes an ordinary error.
    """
    try:
        yield
    except anyio.get_cancelled_exc_class() as error:
        if anyio.current_effective_deadline() == -math.inf:
            raise
        raise RuntimeError("it awaited something that was cancelled") from error
