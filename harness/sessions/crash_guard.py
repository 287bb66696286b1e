"""The last defence against work that kills or stalls each host that resumes it.

A dead host cannot say what killed it, so the count is stored in advance. A run that resumes work
adds one to its session's `failed_recoveries` as it starts, and takes that back when its start-up is
over. The next host then finds the count raised if this one did not get that far.

- After one failed recovery the session is a suspect, as are all that were resumed beside it.
- A suspect starts alone: it waits for the start-up of earlier runs, and later runs wait for its
  own. It also waits until the host has been up for `HOST_START_UP_S`, in case that dies at each
  start for another reason. So a second failure is the suspect's own doing.
- After two, `Sessions.take_up` sets its work aside.

Start-up lasts until the run has ended, and `START_UP_S` at most. The model's first output does not
end it, since a tool that is called later could then bring the host down in another's trial.

Loading a session's stored messages is counted in the same way, as `failed_loads`, by
`Sessions.take_up`. Posts are counted by their outbox, and `Trials` keeps its suspects from these.
"""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from enum import Enum, auto
from typing import TypeAlias

import anyio

from harness.outbox.trials import Trials
from harness.queue.model import RunKind
from harness.sessions.journal import SessionJournal
from harness.sessions.timer import Timer, Timers

MAX_FAILED_RECOVERIES = 2
START_UP_S = 30
HOST_START_UP_S = 3


class _Loading:
    is_suspect = True


_Starter: TypeAlias = "CrashGuard | _Loading"


class StartLine:
    """Lets a host's runs start in the order in which they ask: together, or a suspect alone."""

    def __init__(self, timers: Timers, trials: Trials) -> None:
        trials.next_at = anyio.current_time() + HOST_START_UP_S
        trials.sessions_have_suspect = lambda: bool(self._suspect or self._waiting)
        self._trials = trials
        self._timer = Timer(timers)
        self._waiting: dict[_Starter, Callable[[], None]] = {}
        self._starting: set[_Starter] = set()
        self._suspect: _Starter | None = None

    def request(self, guard: _Starter, on_turn: Callable[[], None]) -> bool:
        """Whether its run may start now. If not, `on_turn` is called when it may."""
        if self.has_admitted(guard):
            return True
        if self._waiting or not self._admit(guard):
            self._waiting[guard] = on_turn
            return False
        return True

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        """For the loading of suspects. No run starts during the block."""
        loading, turn = _Loading(), anyio.Event()
        try:
            if not self.request(loading, turn.set):
                await turn.wait()
            yield
        finally:
            self.leave(loading)

    def has_admitted(self, guard: _Starter) -> bool:
        return guard in self._starting

    def leave(self, guard: _Starter) -> None:
        self._waiting.pop(guard, None)
        self._starting.discard(guard)
        if self._suspect is guard:
            self._suspect = None
        self._admit_waiting()

    def _admit_waiting(self) -> None:
        while self._waiting and self._admit(first := next(iter(self._waiting))):
            self._waiting.pop(first)()

    def _admit(self, guard: _Starter) -> bool:
        if self._suspect or (guard.is_suspect and self._starting):
            return False
        if guard.is_suspect and anyio.current_time() < self._trials.next_at:
            self._timer.set(self._trials.next_at, self._next_trial_is_due)
            return False
        self._starting.add(guard)
        if guard.is_suspect:
            self._suspect = guard
        return True

    def _next_trial_is_due(self, at: float) -> None:
        if self._trials.next_at == at:
            self._trials.next_at = -math.inf  # A timer can ring a moment early.
        self._admit_waiting()


class _Work(Enum):
    """What a run starts on."""

    NEW = auto()
    RECOVERY = auto()
    """It looks up what became of a run that was cut off."""
    RESUMED = auto()
    """It follows a recovery that has left the session with work, whichever message it is for."""


class CrashGuard:
    """Watches the start-up of one session's runs."""

    def __init__(self, journal: SessionJournal, line: StartLine, timers: Timers) -> None:
        self._journal = journal
        self._line = line
        self._timer = Timer(timers)
        self._next = _Work.NEW
        self._starting: _Work | None = None

    @property
    def is_suspect(self) -> bool:
        return self._journal.record.failed_recoveries > 0

    def may_start(self, on_turn: Callable[[], None]) -> bool:
        """If not, `on_turn` is called when it may."""
        return self._line.request(self, on_turn)

    def withdraw(self) -> None:
        """The session no longer waits for its turn."""
        self._line.leave(self)

    def run_started(self, kind: RunKind) -> None:
        if not self._line.has_admitted(self):
            return  # It could not wait for its turn, so a crash now would prove nothing.
        self._starting = self._next
        if kind is RunKind.RECOVER:
            self._starting = _Work.RECOVERY
        elif self.is_suspect:
            self._starting = _Work.RESUMED
        if self._starting is not _Work.NEW:
            self._store_count(self._journal.record.failed_recoveries + 1)
        self._timer.set(anyio.current_time() + START_UP_S, lambda _: self._end_start_up())

    def _end_start_up(self) -> None:
        """The host has lived through it."""
        work, self._starting = self._starting, None
        if work is None:
            return
        if work is _Work.RECOVERY:
            # It may be the next run that kills the host, so a suspect stays one until then.
            self._store_count(self._journal.record.failed_recoveries - 1)
        else:
            self._store_count(0)
        self._timer.clear()
        self._line.leave(self)

    def run_ended(self, kind: RunKind, *, is_idle: bool) -> None:
        self._end_start_up()
        if kind is RunKind.RECOVER and not is_idle:
            self._next = _Work.RESUMED
        else:
            self._next = _Work.NEW
            self._store_count(0)

    def _store_count(self, count: int) -> None:
        if count != self._journal.record.failed_recoveries:
            self._journal.update(failed_recoveries=count)
