"""Stops a session, and says what the stop found."""

from msgspec import Struct

from harness.queue import facts
from harness.queue.message import Kind
from harness.queue.model import State
from harness.sessions.session import Session
from harness.sessions.tool_activity import describe_tool


class StopReport(Struct, frozen=True):
    was_running: bool
    cancelled: tuple[str, ...] = ()
    """The ids of the messages that will never reach the model."""
    finished_tools: tuple[str, ...] = ()
    stopped_tools: tuple[str, ...] = ()
    changed_files: tuple[str, ...] = ()
    unconfirmed: bool = False
    """The runtime could not be reached, or a tool ignored the stop, so work may still go on."""


class Stopping:
    """Making one stops the session at once."""

    def __init__(self, session: Session) -> None:
        entries = session.queue.entries
        self.entries = [e for e in (*entries.delivered, *entries.waiting) if e.kind != Kind.SUMMARY]
        self._run = session.run
        self._open_tools: list[str] = []
        if self._run:
            self._open_tools += map(describe_tool, self._run.tools.open.values())
        session.apply(facts.Stop())

    async def wait(self) -> None:
        """Until what was stopped has really ended."""
        if self._run:
            await self._run.over.wait()

    async def report(self) -> StopReport:
        run = self._run
        if run is None:
            return StopReport(False, self._cancelled())
        files = await run.tools.changed_files()
        finished = tuple(run.tools.finished)
        stopped = tuple(tool for tool in self._open_tools if tool not in finished)
        return StopReport(True, self._cancelled(), finished, stopped, files, bool(run.unconfirmed))

    def _cancelled(self) -> tuple[str, ...]:
        return tuple(entry.id for entry in self.entries if entry.state is State.CANCELLED)
