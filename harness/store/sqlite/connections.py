"""Runs queries on a SQLite connection without holding up the event loop, and explains failures."""

import json
import logging
import sqlite3
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar

import anyio
import msgspec

from harness.errors import StoreError

_BAD_CALLS = (sqlite3.ProgrammingError, UnicodeEncodeError, OverflowError)
"""The store was closed, or given what it cannot hold. Nothing is wrong with the file."""

FAILURES = (sqlite3.Error, OSError, msgspec.MsgspecError, json.JSONDecodeError, *_BAD_CALLS)
LOCK_WAIT_S = 300
"""How long another program, such as a backup tool, may hold the write lock."""

_LOCK_RETRY_S = 0.05
_IN_MEMORY = "the in-memory store"

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Query: TypeAlias = Callable[Concatenate[sqlite3.Connection, _Arguments], _Result]

log = logging.getLogger("midturn")


def explain(error: Exception, place: object) -> StoreError:
    """Say what a failure of SQLite's or the system's means for the user. A remedy follows `; `."""
    if is_locked(error):
        return StoreError(f"another program holds the write lock of {place}; end that program")
    if isinstance(error, sqlite3.OperationalError | OSError):
        return StoreError(f"cannot use {place}: {error}; check its disk and permissions")
    if isinstance(error, _BAD_CALLS):
        return StoreError(f"{place} cannot take the call: {error}")
    return corrupt(place, error)


def corrupt(place: object, why: object) -> StoreError:
    return StoreError(
        f"{place} is corrupt ({why}); restore a backup, or move it away to start anew"
    )


def is_locked(error: Exception) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")


class MemoryConnection:
    """It does no I/O, so a query of small rows is over sooner than a thread could take it up."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._on_thread = FileConnection(db, _IN_MEMORY)
        self._has_moved = False

    async def call(
        self, query: _Query[_Arguments, _Result], *args: _Arguments.args, **kw: _Arguments.kwargs
    ) -> _Result:
        if self._has_moved:
            return await self._on_thread.call(query, *args, **kw)
        try:
            return query(self._db, *args, **kw)
        except FAILURES as error:
            raise explain(error, _IN_MEMORY) from error

    def move_to_thread(self) -> None:
        """Run every later query on a thread, since any may touch the large row that is coming."""
        self._has_moved = True

    def close(self) -> None:
        self._on_thread.close()


class _Job:
    def __init__(self, work: Callable[[], Any]) -> None:
        self.work = work
        self.done = False
        self.result: Any = None
        self.error: BaseException | None = None

    def run(self) -> None:
        if self.done:
            return
        try:
            self.result = self.work()
        except BaseException as error:  # It belongs to this job's caller, not to the thread's.
            self.error = error
        self.done = True


class FileConnection:
    """Queries run on a worker thread. Switching to it is slow, so queries share a switch."""

    def __init__(self, db: sqlite3.Connection, path: Path | str) -> None:
        self._db = db
        self._path = path
        self._jobs: deque[_Job] = deque()
        self._in_use = anyio.Lock(fast_acquire=True)
        # Its own, so that the host's threads cannot starve the store.
        self._thread = anyio.CapacityLimiter(1)
        # asyncio's `Task.cancel` passes every shield. It frees both of the above while the thread
        # still works, perhaps on another caller's query.
        self._working = threading.Lock()

    async def call(
        self, query: _Query[_Arguments, _Result], *args: _Arguments.args, **kw: _Arguments.kwargs
    ) -> _Result:
        give_up_at = None
        while True:
            job = _Job(partial(query, self._db, *args, **kw))
            await self._run(job)
            if job.error is None:
                result: _Result = job.result
                return result
            if not isinstance(job.error, FAILURES):
                raise job.error
            if give_up_at is None and is_locked(job.error):
                log.warning("another program has locked %s; waiting for it", self._path)
                give_up_at = anyio.current_time() + LOCK_WAIT_S
            if not (is_locked(job.error) and give_up_at and anyio.current_time() < give_up_at):
                raise explain(job.error, self._path) from job.error
            await anyio.sleep(_LOCK_RETRY_S)

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            async with self._in_use:
                await anyio.to_thread.run_sync(self.close, limiter=self._thread)

    async def _run(self, job: _Job) -> None:
        self._jobs.append(job)
        try:
            async with self._in_use:
                if not job.done:
                    await anyio.to_thread.run_sync(self._work_off, limiter=self._thread)
        finally:
            job.done = True  # One whose caller was cancelled is not begun.

    def _work_off(self) -> None:
        with self._working:
            for _ in range(len(self._jobs)):
                self._jobs.popleft().run()

    def close(self) -> None:
        """Blocks until no query runs."""
        with self._working:
            self._db.close()
