"""The last defence against work that kills or stalls each host that resumes it.

A dead host cannot say what killed it, so the count is stored in advance. A run that resumes work
adds one to its session's `failed_recoveries` as it starts, and takes that back when its start-up is
over. The next host then finds the count raised if this one did not get that far.

- After one failed recovery the session is a suspect, as are all that were resumed beside it.
- A suspect starts alone (`harness/quarantine.py`), so a second failure is its own doing.
- After two failures, `Sessions.resume_work` sets its work aside.

Start-up lasts until the run has ended, and `START_UP_S` at most. The model's first output does not
end it, since a tool that is called later could then bring the host down in another's trial.

`Sessions.resume_work` counts the loading of stored messages in the same way, as `failed_loads`.
"""

from collections.abc import Callable
from enum import Enum, auto

import anyio

from harness.quarantine import Quarantine
from harness.queue.model import RunKind
from harness.sessions.journal import SessionJournal
from harness.sessions.tasks import Timer

MAX_FAILED_RECOVERIES = 2
START_UP_S = 30


class _Work(Enum):
    """What a run starts on."""

    NEW = auto()
    RECOVERY = auto()
    """The run looks up what became of a run that was cut off."""
    RESUMED = auto()
    """The run follows a recovery that has left the session with work, for whichever message."""


class CrashGuard:
    """Watches the start-up of one session's runs."""

    def __init__(self, journal: SessionJournal, quarantine: Quarantine, timer: Timer) -> None:
        self._journal = journal
        self._quarantine = quarantine
        self._timer = timer
        self._next = _Work.NEW
        self._starting: _Work | None = None

    @property
    def is_suspect(self) -> bool:
        return self._journal.record.failed_recoveries > 0

    def may_start(self, on_turn: Callable[[], None]) -> bool:
        """Return whether a run may start now. If none may, `on_turn` is called when one may."""
        return self._quarantine.request(self, on_turn)

    def start_now(self) -> None:
        """A run starts without waiting for its turn, and a crash still counts against it."""
        self._quarantine.admit_now(self)

    def withdraw(self) -> None:
        """The session no longer waits for its turn."""
        self._quarantine.leave(self)

    def run_started(self, kind: RunKind) -> None:
        if not self._quarantine.has_admitted(self):
            return  # The run could not wait for its turn, so a crash now would prove nothing.
        self._starting = self._next
        if kind is RunKind.RECOVER:
            self._starting = _Work.RECOVERY
        elif self.is_suspect:
            self._starting = _Work.RESUMED
        if self._starting is not _Work.NEW:
            self._store_count(self._journal.record.failed_recoveries + 1)
        self._timer.set(anyio.current_time() + START_UP_S, lambda _: self._end_start_up())

    def run_ended(self, kind: RunKind, *, is_idle: bool) -> None:
        self._end_start_up()
        if kind is RunKind.RECOVER and not is_idle:
            self._next = _Work.RESUMED
        else:
            self._next = _Work.NEW
            self._store_count(0)

    def _end_start_up(self) -> None:
        """The host has lived through the start-up, so the count is taken back."""
        work, self._starting = self._starting, None
        if work is None:
            return
        if work is _Work.RECOVERY:
            # It may be the next run that kills the host, so a suspect stays one until then.
            self._store_count(self._journal.record.failed_recoveries - 1)
        else:
            self._store_count(0)
        self._timer.clear()
        self._quarantine.leave(self)

    def _store_count(self, count: int) -> None:
        if count != self._journal.record.failed_recoveries:
            self._journal.update(failed_recoveries=count)
