"""One supervised process for each session, for an agent whose commands do not name their session.

Invariants:

- A session has at most one process, and the last one is gone before the next is started.
- A process is never ended under a run. One without a run is ended after `idle_s`, and the one that
  has waited longest as soon as more than `max_idle` are waiting.
"""

from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Generic

import anyio
from anyio.abc import TaskGroup, TaskStatus

from harness.runtimes.supervision import L, Supervisor
from protocol.errors import AgentError


class _Slot(Generic[L]):
    def __init__(self, supervisor: Supervisor[L], settings: Hashable) -> None:
        self.supervisor = supervisor
        self.settings = settings
        self.scope = anyio.CancelScope()
        self.gone = anyio.Event()


class ProcessPool(Generic[L]):
    def __init__(self, tasks: TaskGroup, idle_s: float, max_idle: float) -> None:
        """The processes end with `tasks`."""
        self._tasks = tasks
        self._idle_s = idle_s
        self._max_idle = max_idle
        self._slots: dict[str, _Slot[L]] = {}
        self._idle: dict[str, _Slot[L]] = {}

    @asynccontextmanager
    async def use(
        self, session: str, settings: Hashable, make: Callable[[], Supervisor[L]]
    ) -> AsyncIterator[Supervisor[L]]:
        """Hold the session's process for one run. Raises an `AgentError` if it cannot start.

        `settings` is all that the process was started with, such as its folder. When that differs,
        the process is replaced by one that `make` supervises.
        """
        slot = await self._claim(session, settings)
        if slot is None:
            slot = _Slot(make(), settings)
            await self._tasks.start(self._supervise, session, slot)
        try:
            yield slot.supervisor
        finally:
            self._release(session, slot)

    @contextmanager
    def hold(self, session: str) -> Iterator[Supervisor[L] | None]:
        """Hold the session's process as it is, whatever its settings. This starts none."""
        slot = self._slots.get(session)
        if slot is None:
            yield None
            return
        self._idle.pop(session, None)
        slot.scope.deadline = float("inf")
        try:
            yield slot.supervisor
        finally:
            self._release(session, slot)

    def link_of(self, session: str) -> L | None:
        """The link to the session's process, if it has one. This starts none."""
        slot = self._slots.get(session)
        if slot is None:
            return None
        return slot.supervisor.current

    async def end_idle(self, is_wanted: Callable[[L], bool]) -> None:
        for slot in list(self._idle.values()):
            link = slot.supervisor.current
            if link and is_wanted(link):
                slot.scope.cancel()
                await slot.gone.wait()

    async def _claim(self, session: str, settings: Hashable) -> _Slot[L] | None:
        self._idle.pop(session, None)
        slot = self._slots.get(session)
        if slot is None:
            return None
        if slot.settings == settings and not slot.scope.cancel_called:
            slot.scope.deadline = float("inf")
            return slot
        slot.scope.cancel()
        await slot.gone.wait()
        return None

    def _release(self, session: str, slot: _Slot[L]) -> None:
        if slot.gone.is_set():
            return
        slot.scope.deadline = anyio.current_time() + self._idle_s
        self._idle[session] = slot
        if len(self._idle) > self._max_idle:
            self._idle.pop(next(iter(self._idle))).scope.cancel()

    async def _supervise(
        self, session: str, slot: _Slot[L], *, task_status: TaskStatus[AgentError | None]
    ) -> None:
        self._slots[session] = slot
        try:
            with slot.scope:
                await slot.supervisor.run(task_status=task_status)
        finally:
            del self._slots[session]
            self._idle.pop(session, None)
            slot.gone.set()
