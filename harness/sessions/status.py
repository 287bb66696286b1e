"""Snapshots of a session, and of what a stop found."""

from typing import Literal, TypeAlias

from msgspec import Struct

from harness.events import ApprovalRequested
from harness.queue.entry import Entry, Kind, Reason
from harness.queue.model import Fallback, Priority, Route, RunKind, State
from harness.queue.settings import Mode, QueueSettings
from harness.receipts import preview
from harness.sessions.run import describe_tool
from harness.sessions.session import Session

STOPPED = Reason("stopped", "the user stopped the run")

Why: TypeAlias = Literal["quiet_window", "run_active", "runtime", "lane", "earlier", "paused"]


class WaitingMessage(Struct, frozen=True):
    id: str
    preview: str
    sender: str | None
    mode: Mode
    lane: str
    priority: Priority
    fallback: Fallback | None
    why: Why


class Status(Struct, frozen=True):
    session: str
    state: Literal["idle", "waiting", "running", "stopping", "paused"]
    settings: QueueSettings
    thread: str | None = None
    run: str | None = None
    run_kind: RunKind | None = None
    lane: str | None = None
    """The lane in which it runs, or waits for a slot."""
    ahead_in_lane: int | None = None
    paused: str | None = None
    waiting: tuple[WaitingMessage, ...] = ()
    in_flight: tuple[str, ...] = ()
    approvals: tuple[ApprovalRequested, ...] = ()


class Load(Struct, frozen=True):
    """The whole harness at a glance."""

    accepting: bool
    active_sessions: int
    runs: int
    waiting: int


class StopReport(Struct, frozen=True):
    was_running: bool
    cancelled: tuple[str, ...] = ()
    """The ids of the messages that will never reach the model."""
    finished_tools: tuple[str, ...] = ()
    stopped_tools: tuple[str, ...] = ()
    changed_files: tuple[str, ...] = ()
    unconfirmed: bool = False
    """The runtime could not be reached, so the run and its tools may still go on."""


def status_of(session: Session, route: Route | None = None) -> Status:
    machine, run, ticket = session.machine, session.run, session.ticket
    in_lane = ticket is not None and not ticket.granted

    def why(entry: Entry) -> Why:
        if machine.paused:
            return "paused"
        if machine.run is None:
            if entry is not machine.waiting.first and not in_lane:
                return "earlier"
            return "lane" if in_lane else "quiet_window"
        if entry.id not in machine.waiting.steers:
            return "run_active"
        return "quiet_window" if machine.window_open else "runtime"

    def waiting(entry: Entry) -> WaitingMessage:
        m = entry.message
        return WaitingMessage(
            m.id, preview(m), m.sender, entry.mode, m.lane, m.priority, entry.fallback, why(entry)
        )

    return Status(
        session.key,
        _state(session),
        session.settings(route),
        thread=None if session.record.fresh else session.record.thread,
        run=run.id if run else None,
        run_kind=run.kind if run else None,
        lane=ticket.slot.lane if ticket else None,
        ahead_in_lane=session.hub.lanes.ahead_of(ticket) if ticket and in_lane else None,
        paused=machine.paused,
        waiting=tuple(map(waiting, machine.waiting)),
        in_flight=tuple(entry.id for entry in machine.flight if entry.kind is not Kind.SUMMARY),
        approvals=tuple(run.approvals.requests) if run else (),
    )


def _state(session: Session) -> Literal["idle", "waiting", "running", "stopping", "paused"]:
    if session.run:
        return "stopping" if session.run.stopping else "running"
    if session.machine.idle:
        return "idle"
    return "paused" if session.machine.paused else "waiting"


class Stopping:
    """Stops a session at once, and can then say what that found."""

    def __init__(self, session: Session) -> None:
        machine = session.machine
        self.run = session.run
        self.entries = [
            e for e in (*machine.flight, *machine.waiting) if e.kind is not Kind.SUMMARY
        ]
        self._tools = tuple(map(describe_tool, self.run.open_tools.values())) if self.run else ()
        machine.stop(STOPPED)
        session.step()

    async def report(self) -> StopReport:
        files = await self.run.changed_files() if self.run else ()
        cancelled = tuple(entry.id for entry in self.entries if entry.outcome is State.CANCELLED)
        finished = tuple(self.run.finished_tools) if self.run else ()
        stopped = tuple(tool for tool in self._tools if tool not in finished)
        unconfirmed = bool(self.run and self.run.unconfirmed)
        return StopReport(self.run is not None, cancelled, finished, stopped, files, unconfirmed)
