"""Snapshots of a session, and of the whole harness."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from harness.events import ApprovalRequested
from harness.queue.entry import Entry
from harness.queue.message import Kind
from harness.queue.model import Fallback, Priority, RunKind
from harness.queue.settings import Mode, QueueSettings
from harness.queue.work import BackgroundCommand, Goal, GoalState, Subagent
from harness.receipts import preview
from harness.sessions.session import Session
from harness.team import PLAIN

SessionState: TypeAlias = Literal["idle", "waiting", "running", "stopping", "paused"]
Why: TypeAlias = Literal[
    "quiet_window", "run_active", "runtime", "lane", "earlier", "paused", "permissions"
]


class WaitingMessage(Struct, frozen=True):
    id: str
    preview: str
    sender: str | None
    mode: Mode
    lane: str
    priority: Priority
    fallback: Fallback | None
    why: Why
    role: str | None = None
    edited_by: str | None = None
    editor_role: str | None = None


class Status(Struct, frozen=True):
    """A snapshot of one session.

    Attributes:
        session: Its key.
        state: What it is doing.
        settings: Its queue settings, without any channel's overrides.
        thread: The runtime's id of its conversation.
        run: The id of the run that is going.
        run_kind: The kind of that run.
        lane: The lane in which it runs, or waits for a slot.
        ahead_in_lane: While it waits for a slot, how many sessions are before it.
        paused: Why its queue is paused, if it is.
        waiting: The messages that wait, each with the reason.
        in_flight: The ids of the messages that the runtime has been given, and that have no
            outcome.
        approvals: The requests that are open.
        retrying: Why the run cannot reach the model, while it tries again.
        goal: What the agent works toward by itself.
        subagents: The subagents that are going.
        background: The commands that runs have left running.
        profile: The profile of its next run.
        model: The model of its next run. `None` leaves the choice to the runtime.
        effort: The reasoning effort of its next run, likewise.
        cwd: The working folder of its next run, likewise.
        role: The role of the run that is going.
        owner: With several hosts, the one that has its work.
        worktree: Whether its profile gives it a worktree, as `diff` and `undo` need.
    """

    session: str
    state: SessionState
    settings: QueueSettings
    thread: str | None = None
    run: str | None = None
    run_kind: RunKind | None = None
    lane: str | None = None
    ahead_in_lane: int | None = None
    paused: str | None = None
    waiting: tuple[WaitingMessage, ...] = ()
    in_flight: tuple[str, ...] = ()
    approvals: tuple[ApprovalRequested, ...] = ()
    retrying: str | None = None
    goal: Goal | None = None
    subagents: tuple[Subagent, ...] = ()
    background: tuple[BackgroundCommand, ...] = ()
    profile: str | None = None
    model: str | None = None
    effort: str | None = None
    cwd: str | None = None
    role: str | None = None
    owner: str | None = None
    worktree: bool = False


class Load(Struct, frozen=True):
    """The whole harness at a glance."""

    accepting: bool
    active_sessions: int
    runs: int
    waiting: int
    paused: int = 0
    """Sessions whose work waits for a usage limit or a login."""
    host: str | None = None
    """With several hosts, this one's name. The counts are its own."""


def status_of(session: Session, settings: QueueSettings) -> Status:
    queue, record = session.queue, session.journal.record
    delivered = (entry for entry in queue.entries.delivered if entry.kind is not Kind.SUMMARY)
    status = Status(
        session.key,
        _state(session),
        settings,
        ahead_in_lane=session.ahead_in_lane,
        paused=queue.paused,
        waiting=tuple(_describe(entry, _why(session, entry)) for entry in queue.entries.waiting),
        in_flight=tuple(entry.id for entry in delivered),
        approvals=tuple(session.approvals.requests),
        subagents=queue.work.activity.subagents,
        background=queue.work.activity.background,
        **_chosen(session),
    )
    if queue.work.goal and queue.work.goal.state is not GoalState.CLEARED:
        status = replace(status, goal=queue.work.goal)
    if not record.fresh:
        status = replace(status, thread=record.thread)
    if session.run:
        run = session.run
        status = replace(status, run=run.id, run_kind=run.kind, role=run.origin.role)
        status = replace(status, retrying=run.output.retry_reason)
    if session.ticket:
        status = replace(status, lane=session.ticket.slot.lane)
    return status


def _chosen(session: Session) -> dict[str, Any]:
    choices, team = session.journal.record.choices, session.team
    profile = team.profiles.get(choices.profile or "", PLAIN)
    own = team.abilities(choices).own_setup
    return {
        "profile": choices.profile,
        "model": choices.model or profile.model or own.model,
        "effort": choices.effort or profile.effort or own.effort,
        "cwd": session.workspace.cwd or profile.cwd or own.cwd,
        "worktree": session.workspace.source is not None,
    }


def _state(session: Session) -> SessionState:
    if session.run and session.run.stopping:
        return "stopping"
    if session.run or session.queue.work.activity.subagents or session.workspace.job:
        return "running"
    if session.queue.idle:
        return "idle"
    if session.queue.paused:
        return "paused"
    return "waiting"


def _why(session: Session, entry: Entry) -> Why:
    queue, waiting = session.queue, session.queue.entries.waiting
    if queue.paused:
        return "paused"
    if queue.role_holds and not queue.reach.may_enter(entry.role, queue.role):
        return "permissions"
    if queue.run is None and queue.work.activity.subagents and entry.role != queue.role:
        return "permissions"
    if queue.run is None and session.ticket:
        return "lane"
    if queue.run is None and entry is waiting.first:
        return "quiet_window"
    if queue.run is None:
        return "earlier"
    if entry.id not in waiting.steers:
        return "run_active"
    if queue.window_open:
        return "quiet_window"
    return "runtime"


def _describe(entry: Entry, why: Why) -> WaitingMessage:
    message = entry.message
    return WaitingMessage(
        id=message.id,
        preview=preview(message),
        sender=message.sender,
        mode=entry.mode,
        lane=message.lane,
        priority=message.priority,
        fallback=entry.fallback,
        why=why,
        role=message.role,
        edited_by=message.edited_by,
        editor_role=message.editor_role,
    )
