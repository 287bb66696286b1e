"""Lets the answers to a server's requests outlive the connection on which they were asked for.

Codex puts every request that is still open to a client that resumes the thread, under its old id.
To start afresh on it would run a host tool twice, and put the same approval to people again.
"""

from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from anyio.abc import TaskGroup

from protocol import ServerRequest
from protocol.connection import Connection

_MAX_KEPT = 256
"""Finished answers, any of which may have been lost on its way."""


class _Answer:
    def __init__(self) -> None:
        self.scope = anyio.CancelScope()
        self.ready = anyio.Event()
        self.value: Any = None
        self.error: Exception | None = None

    async def work_out(self, respond: Callable[[], Awaitable[Any]]) -> None:
        with self.scope:
            try:
                self.value = await respond()
            except Exception as error:
                self.error = error
            self.ready.set()


class Answers:
    """Those of one run. `tasks` ends with the run."""

    def __init__(self, tasks: TaskGroup, wait_stopping: Callable[[], Awaitable[None]]) -> None:
        self._tasks = tasks
        self._wait_stopping = wait_stopping
        self.have_begun = False
        self._answers: dict[tuple[int | str, str], _Answer] = {}

    async def get(
        self, request: ServerRequest, connection: Connection, respond: Callable[[], Awaitable[Any]]
    ) -> Any:
        """Cancelling this cancels `respond`, unless it is for the loss of `connection`."""
        if not self.have_begun:
            self.have_begun = True
            self._tasks.start_soon(self._cancel_on_stop)
        key = request.id, request.method
        if key not in self._answers:
            finished = [old for old, answer in self._answers.items() if answer.ready.is_set()]
            for old in finished[:-_MAX_KEPT]:
                del self._answers[old]
            self._answers[key] = _Answer()
            self._tasks.start_soon(self._answers[key].work_out, respond)
        answer = self._answers[key]
        try:
            await answer.ready.wait()
        finally:
            if not (answer.ready.is_set() or connection.failure):
                answer.scope.cancel()
                self._answers.pop(key, None)
        if answer.error:
            raise answer.error
        return answer.value

    async def _cancel_on_stop(self) -> None:
        """An approval that has not reached the server yet is taken back, too."""
        await self._wait_stopping()
        for answer in self._answers.values():
            answer.scope.cancel()
        self._answers.clear()
