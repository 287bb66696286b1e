"""Opens the sessions of a harness, and closes them so that no message is left hanging."""

import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING

from harness.queue import facts
from harness.queue.settings import HostSettings
from harness.queue.state import QueueState
from harness.runtimes.host_calls import HostCalls
from harness.sessions.approvals import Approvals
from harness.sessions.journal import Journal, SessionJournal
from harness.sessions.lanes import Lanes
from harness.sessions.own_work import OwnWorkLine
from harness.sessions.registry import Sessions
from harness.sessions.session import Session
from harness.sessions.tasks import SessionTasks
from harness.sessions.workspace import Workspace
from harness.store.contract import Store
from harness.team import Team
from harness.validation.validator import Validator
from protocol.tasks import background

if TYPE_CHECKING:
    from harness.workspaces.worktrees import Worktrees


@asynccontextmanager
async def open_sessions(
    team: Team,
    worktrees: "Worktrees | None",
    store: Store,
    journal: Journal,
    lanes: Lanes,
    host_calls: HostCalls,
    validator: Validator,
    settings: HostSettings,
    approval_timeout_s: float,
) -> AsyncIterator[Sessions]:
    """Leaving stops the runs. Leaving by cancellation does not wait for them to end."""

    def make_session(own: SessionJournal, on_change: Callable[[Session], None]) -> Session:
        cap = settings.resolve(None, own.record.override).cap
        queue = QueueState(_new_id, team.max_input_chars, cap, own.record.work, team.roles.reach)
        approvals = Approvals(own, team.roles, approval_timeout_s)
        own_work = partial(OwnWorkLine, sessions)
        workspace = Workspace(own, team, worktrees)
        return Session(queue, own, approvals, team, workspace, lanes, tasks, own_work, on_change)

    try:
        async with background() as group:
            tasks = SessionTasks(group, host_calls, validator, journal.dispatch.trials)
            sessions = Sessions(journal, tasks, make_session)
            group.start_soon(sessions.stop_if_store_fails)
            try:
                yield sessions
            finally:
                await sessions.close()
    finally:
        if not store.durable:
            sessions.tell_all(facts.Abandon())


def _new_id() -> str:
    return secrets.token_hex(8)
