"""Lets a host try its suspects one at a time, so that its next crash points to one of them.

A suspect is a session or a post that a host was working on when it died. `sessions/crash_guard.py`
and `outbox/consumer.py` keep the counts that make one a suspect. This module only orders them:

- No suspect is tried until the host has been up for `HOST_START_UP_S`, in case the host dies at
  each start for another reason.
- A suspect session starts alone. It waits for the start-up of earlier runs, and later runs wait
  for its own.
- A session that the last host was stopping goes first, since its work runs on until it does.
- A suspect post waits for every suspect session, since other runs wait behind those. It holds up
  no ordinary run.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Protocol

import anyio

from protocol.tasks import Signal, background

HOST_START_UP_S = 3


class Starter(Protocol):
    """Something of a session that wants to start: a run, or the loading of stored messages."""

    @property
    def is_suspect(self) -> bool: ...


class _SuspectLoad:
    is_suspect = True


class Quarantine:
    def __init__(self) -> None:
        self._host_has_started = False
        self._waiting: dict[Starter, Callable[[], None]] = {}
        self._starting: set[Starter] = set()
        self._suspect: Starter | None = None
        """The suspect among those that are starting."""
        self._post_is_on_trial = False
        self._one_post = anyio.Semaphore(1)
        self._changed = Signal()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Enter it with the host's sessions. One of several hosts does so anew for each term."""

        async def wait_for_host() -> None:
            await anyio.sleep(HOST_START_UP_S)
            self._host_has_started = True
            self._admit_waiting()

        async with background() as tasks:
            tasks.start_soon(wait_for_host)
            try:
                yield
            finally:
                self._host_has_started, self._suspect = False, None
                self._waiting.clear()
                self._starting.clear()

    def request(self, starter: Starter, on_turn: Callable[[], None]) -> bool:
        """Return whether it may start now. If it may not, `on_turn` is called when it may."""
        if self.has_admitted(starter):
            return True
        if self._waiting or not self._admit(starter):
            self._waiting[starter] = on_turn
            return False
        return True

    def admit_now(self, starter: Starter) -> None:
        """Let it pass those that wait. They then wait for its start-up too."""
        self._waiting.pop(starter, None)
        self._starting.add(starter)

    def has_admitted(self, starter: Starter) -> bool:
        return starter in self._starting

    def leave(self, starter: Starter) -> None:
        """Its start-up is over, or it no longer wants to start."""
        self._waiting.pop(starter, None)
        self._starting.discard(starter)
        if self._suspect is starter:
            self._suspect = None
        self._admit_waiting()

    @asynccontextmanager
    async def loading_suspects(self) -> AsyncIterator[None]:
        """Wait for a turn to load suspect sessions. No run starts during the block."""
        load, turn = _SuspectLoad(), anyio.Event()
        try:
            if not self.request(load, turn.set):
                await turn.wait()
            yield
        finally:
            self.leave(load)

    @asynccontextmanager
    async def sending_suspect_post(self) -> AsyncIterator[None]:
        """Wait for a turn to send a suspect post. No other suspect starts during the block."""
        async with self._one_post:
            await self._changed.until(self._may_try_post)
            self._post_is_on_trial = True
            try:
                yield
            finally:
                self._post_is_on_trial = False
                self._admit_waiting()

    def _may_try_post(self) -> bool:
        return self._host_has_started and not (self._suspect or self._waiting)

    def _admit_waiting(self) -> None:
        while self._waiting and self._admit(first := next(iter(self._waiting))):
            on_turn = self._waiting.pop(first)
            on_turn()
        self._changed.notify()

    def _admit(self, starter: Starter) -> bool:
        if self._suspect:
            return False
        if starter.is_suspect:
            if self._starting or self._post_is_on_trial or not self._host_has_started:
                return False
            self._suspect = starter
        self._starting.add(starter)
        return True
