"""A sync, an undo or a publish: work that the host does for a session, outside any run.

It can wait for the network or for a shell command, so it has a task of its own: a stop can reach
it, and the chat is not held up. The chat gets its result as the reply to its command if it is
quick, and otherwise as a notice.
"""

import logging
from collections.abc import Awaitable, Callable
from enum import Enum, auto
from typing import Generic, TypeVar

import anyio

from harness import log
from harness.errors import ConfigError, MidturnError, NotAllowed
from harness.events import Notice
from harness.queue.commands import Command
from harness.queue.text import encodable
from harness.queue.work import Origin
from harness.sessions.journal import SessionJournal

Report = TypeVar("Report")


class Unfinished(ConfigError):
    """A job has changed something, and could not do the rest. Any other error changes nothing."""


class _Waiter(Enum):
    NOBODY = auto()
    CHAT_COMMAND = auto()
    CALLER = auto()


class Job(Generic[Report]):
    def __init__(
        self, command: Command, origin: Origin, work: Callable[[], Awaitable[tuple[Report, str]]]
    ) -> None:
        """`work` returns a report for a caller, and the same in words for the chat."""
        self.command = command
        self.origin = origin
        self.over = anyio.Event()
        self._work = work
        self._scope = anyio.CancelScope()
        self._outcome: tuple[Report, str] | MidturnError = Unfinished(
            f"the {command} was stopped, and what it had done by then is not taken back"
        )
        self._waiter = _Waiter.NOBODY

    def stop(self) -> None:
        self._scope.cancel()

    async def execute(self, journal: SessionJournal) -> None:
        """The session calls this in a task, and sets `over` once it has let go of the job."""
        try:
            with self._scope:
                self._outcome = await self._work()
        except MidturnError as error:
            self._outcome = error
        except Exception as error:
            # It must not end the task group, which all sessions share.
            log.write(logging.ERROR, f"/{self.command} failed", journal.key, error=error)
            self._outcome = Unfinished(f"the {self.command} met an error, which is in the log")
        finally:
            if self._needs_notice():
                journal.emit(self._notice())

    async def result(self) -> Report:
        """Wait for its end, and raise what it raised. Cancelling the wait does not stop it."""
        await self._wait(_Waiter.CALLER)
        if isinstance(self._outcome, MidturnError):
            raise self._outcome
        return self._outcome[0]

    async def reply(self, wait_s: float) -> str:
        """Return its result in words, or else say that a notice will have it."""
        with anyio.move_on_after(wait_s):
            await self._wait(_Waiter.CHAT_COMMAND)
        if self.over.is_set():
            return self._text()
        return f"The {self.command} is under way, and its result will follow. /stop ends it."

    async def _wait(self, waiter: _Waiter) -> None:
        self._waiter = waiter
        try:
            await self.over.wait()
        finally:
            self._waiter = _Waiter.NOBODY

    def _needs_notice(self) -> bool:
        """A refusal that a caller gets is no news for the chat."""
        if self._waiter is _Waiter.CALLER:
            return not self._was_refused()
        return self._waiter is _Waiter.NOBODY

    def _notice(self) -> Notice:
        code = f"{self.command}_done"
        if isinstance(self._outcome, MidturnError):
            code = f"{self.command}_failed"
        return Notice(code=code, text=self._text(), routes=self.origin.routes)

    def _was_refused(self) -> bool:
        is_refusal = isinstance(self._outcome, ConfigError | NotAllowed)
        return is_refusal and not isinstance(self._outcome, Unfinished)

    def _text(self) -> str:
        if self._was_refused():
            return encodable(f"Nothing changed: {self._outcome}.")
        if isinstance(self._outcome, MidturnError):
            return encodable(f"Half done: {self._outcome}")
        return encodable(self._outcome[1])
