"""One supervised process for each session, for an agent whose commands do not name their session.

Invariants:

- A session has at most one process, and the last one is gone before the next is started.
- A process is never ended under a run. One without a run is ended after `idle_s`, and the one that
  has waited longest as soon as more than `max_idle` are waiting.
"""

from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager
from typing import Generic

import anyio
from anyio.abc import TaskGroup, TaskStatus

from harness.runtimes.supervision import L, Supervisor
from protocol.errors import AgentError


class _Kept(Generic[L]):
    def __init__(self, supervisor: Supervisor[L], basis: Hashable) -> None:
        self.supervisor = supervisor
        self.basis = basis
        self.scope = anyio.CancelScope()
        self.gone = anyio.Event()


class SessionProcesses(Generic[L]):
    def __init__(self, tasks: TaskGroup, idle_s: float, max_idle: float) -> None:
        """The processes end with `tasks`."""
        self._tasks = tasks
        self._idle_s = idle_s
        self._max_idle = max_idle
        self._kept: dict[str, _Kept[L]] = {}
        self._idle: dict[str, _Kept[L]] = {}

    @asynccontextmanager
    async def use(
        self, session: str, basis: Hashable, make: Callable[[], Supervisor[L]]
    ) -> AsyncIterator[Supervisor[L]]:
        """For one run. Raises an `AgentError` if a new process does not come up.

        `basis` is all that the process was started with, such as its folder. When that differs, the
        process is replaced.
        """
        kept = await self._claim(session, basis)
        if kept is None:
            kept = _Kept(make(), basis)
            await self._tasks.start(self._keep, session, kept)
        try:
            yield kept.supervisor
        finally:
            self._rest(session, kept)

    def link_of(self, session: str) -> L | None:
        """Of the session's process, if it has one. This starts none."""
        kept = self._kept.get(session)
        if kept is None:
            return None
        return kept.supervisor.current

    async def end_idle(self, is_wanted: Callable[[L], bool]) -> None:
        for kept in list(self._idle.values()):
            link = kept.supervisor.current
            if link and is_wanted(link):
                kept.scope.cancel()
                await kept.gone.wait()

    async def _claim(self, session: str, basis: Hashable) -> _Kept[L] | None:
        self._idle.pop(session, None)
        kept = self._kept.get(session)
        if kept is None:
            return None
        if kept.basis == basis and not kept.scope.cancel_called:
            kept.scope.deadline = float("inf")
            return kept
        kept.scope.cancel()
        await kept.gone.wait()
        return None

    def _rest(self, session: str, kept: _Kept[L]) -> None:
        if kept.gone.is_set():
            return
        kept.scope.deadline = anyio.current_time() + self._idle_s
        self._idle[session] = kept
        if len(self._idle) > self._max_idle:
            self._idle.pop(next(iter(self._idle))).scope.cancel()

    async def _keep(
        self, session: str, kept: _Kept[L], *, task_status: TaskStatus[AgentError | None]
    ) -> None:
        self._kept[session] = kept
        try:
            with kept.scope:
                await kept.supervisor.run(task_status=task_status)
        finally:
            del self._kept[session]
            self._idle.pop(session, None)
            kept.gone.set()
