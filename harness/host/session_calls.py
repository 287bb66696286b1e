"""The calls that need a session in memory, and so are carried out by its owner.

`Harness` has checked their arguments, and documents them. With several hosts, a call whose first
argument is a session may come from another process, so its annotations are its form on the wire.
"""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import anyio

from harness.conversations import Conversations, UndoReport, configure, start_undo
from harness.errors import ConfigError, HarnessClosed
from harness.host.options import Options
from harness.host.private import make_state_folders
from harness.intake.admission import Intake
from harness.intake.chat_commands import Permissions
from harness.intake.submission import check_edit
from harness.queue import facts
from harness.queue.work import Origin
from harness.runtimes.commands import end_predecessors, held_state_dir
from harness.runtimes.contract import abilities_of
from harness.runtimes.host_calls import open_host_calls
from harness.sessions.approvals import Approvals, Decider, unknown_request
from harness.sessions.budgets import Budgets
from harness.sessions.job import Job, Report
from harness.sessions.journal import Journal, writing
from harness.sessions.lanes import Lanes
from harness.sessions.publishing import PublishReport, SyncReport, start_publish, start_sync
from harness.sessions.registry import Lifecycle, Sessions, open_sessions
from harness.sessions.session import Services, Session
from harness.sessions.shell import Shell
from harness.sessions.status import Load, Status, status_of
from harness.sessions.stopping import Stopping, StopReport
from harness.sessions.workspace import WorktreeStatus
from harness.store.contract import Store
from harness.store.records import HistoryItem
from harness.store.undone import UndoneConversations
from harness.team import Team
from harness.validation.validator import Validator
from harness.workspaces.files import open_uploads
from harness.workspaces.root import check_sources, open_worktrees

if TYPE_CHECKING:
    from harness.workspaces.worktrees import Worktrees


class SessionCalls:
    def __init__(
        self,
        options: Options,
        sessions: Sessions,
        lanes: Lanes,
        journal: Journal,
        intake: Intake,
        conversations: Conversations,
        worktrees: "Worktrees | None",
    ) -> None:
        self.worktrees = worktrees
        self.sessions = sessions
        self.lanes = lanes
        self.intake = intake
        self._team = options.team
        self._settings = options.settings
        self._journal = journal
        self.conversations = conversations

    async def edit(self, session: str, message_id: str, text: str) -> bool:
        """Hosts of 0.2.0 know only this form of `edit_as`."""
        return await self.edit_as(session, message_id, text, None, None)

    async def edit_as(
        self, session: str, message_id: str, text: str, by: str | None, role: str | None
    ) -> bool:
        edit = facts.Edit(message_id, text, by, role)
        async with self.sessions.hold_locked(session) as held:
            # Nothing here awaits, so the message is either changed or on its way, and not both.
            entry = held.queue.entries.editable(message_id)
            if entry is None:
                return False
            check_edit(edit.applied_to(entry.message), self._team.max_input_chars)
            held.apply(edit)
            return True

    async def promote(self, session: str, message_id: str) -> bool:
        async with self.sessions.hold_locked(session) as held:
            if held.queue.entries.waiting.get(message_id) is None:
                return False
            held.apply(facts.Promote(message_id))
            return True

    async def stop(self, session: str, background: bool, role: str | None) -> StopReport:
        self.sessions.locks.stop(session, partial(self._team.roles.reach.may_end, role))
        starts_turns = any(abilities_of(each).starts_turns for each in self._team.runtimes)
        if self.sessions.find(session) is None and not (background or starts_turns):
            await self._journal.flush()
            return StopReport(was_running=False)
        async with self.sessions.hold(session) as held:
            if self.sessions.closed:
                raise HarnessClosed("the harness has closed")
            background &= self._team.abilities(held.journal.record.choices).has_background
            stopping = Stopping(held, background=background, role=role)
        await stopping.wait()
        await self._journal.flush()
        return await stopping.report()

    async def cancel(self, session: str, message_id: str) -> bool:
        """Hosts of 0.2.0 know only this form of `cancel_as`."""
        return await self.cancel_as(session, message_id, None)

    async def cancel_as(self, session: str, message_id: str, by: str | None) -> bool:
        found = self.sessions.find(session)
        waits = found is not None and found.queue.entries.waiting.get(message_id) is not None
        if found and waits:
            found.apply(facts.Cancel(message_id, by))
        await self._journal.flush()
        return waits

    async def approve(self, session: str, request_id: str, decider: Decider) -> None:
        self._approvals(session, request_id).approve(request_id, decider)
        await self._journal.flush()

    async def deny(self, session: str, request_id: str, decider: Decider) -> None:
        self._approvals(session, request_id).deny(request_id, decider)
        await self._journal.flush()

    async def approve_for_session(self, session: str, request_id: str, decider: Decider) -> None:
        self._approvals(session, request_id).approve(request_id, decider, for_session=True)
        await self._journal.flush()

    async def deny_with_reason(
        self, session: str, request_id: str, decider: Decider, reason: str
    ) -> None:
        found = self.sessions.find(session)
        if found is None:
            raise unknown_request(request_id)
        self.intake.deny_with_reason(found, request_id, decider, reason)
        await self._journal.flush()

    async def answer(
        self,
        session: str,
        request_id: str,
        answers: dict[str, str | Sequence[str]],
        decider: Decider,
    ) -> None:
        self._approvals(session, request_id).answer(request_id, answers, decider)
        await self._journal.flush()

    async def configure(self, session: str, changes: dict[str, str | None]) -> None:
        async with self.sessions.hold_locked(session) as held:
            granted = held.journal.record.choices.granted
            configure(held, changes)
            if held.journal.record.choices.granted != granted:
                held.apply(facts.Outdated())

    async def fork(self, session: str, new_session: str, before: str | None) -> None:
        await self.conversations.fork(session, new_session, before)

    async def attach(self, session: str, thread: str) -> None:
        await self.conversations.attach(session, thread)

    async def forget(self, session: str) -> None:
        await self.conversations.forget(session)

    async def undo(self, session: str, role: str | None) -> UndoReport:
        async with self.sessions.hold_locked(session) as held:
            return await start_undo(held, _origin(held, None, role)).result()

    async def sync(self, session: str, role: str | None) -> SyncReport:
        return await self._do_job(session, lambda held: start_sync(held, _origin(held, None, role)))

    async def publish(
        self, session: str, title: str, by: str | None, role: str | None
    ) -> PublishReport:
        def start(held: Session) -> Job[PublishReport]:
            return start_publish(held, title, _origin(held, by, role))

        return await self._do_job(session, start)

    async def worktree(self, session: str) -> WorktreeStatus:
        async with self.sessions.hold(session) as held:
            return await held.workspace.status()

    async def remove_idle_worktree(self, session: str) -> None:
        async with self.sessions.hold_locked(session) as held:
            if held.idle:
                await held.workspace.remove_if_idle()

    async def diff(self, session: str) -> str:
        async with self.sessions.hold(session) as held:
            return await held.workspace.diff()

    async def status(self, session: str) -> Status:
        await anyio.lowlevel.checkpoint()
        async with self.sessions.hold(session) as held:
            return status_of(held, self._settings.resolve(None, held.journal.record.override))

    async def history(self, session: str, after: int, limit: int) -> list[HistoryItem]:
        found, unsettled = self.sessions.find(session), []
        if found:
            unsettled = [*found.queue.entries.delivered, *found.queue.entries.waiting]
        return await self._journal.history(session, unsettled, after, limit)

    # For all of this host's sessions

    async def clear_lane(self, lane: str) -> int:
        before = self.load().waiting
        self.sessions.apply_to_all(facts.ClearLane(lane))
        cleared = before - self.load().waiting
        await self._journal.flush()
        return cleared

    async def reload(self, team: Team) -> None:
        """Finish the checks of a start, and then change to `team` in one step."""
        team.check_folders()
        await team.check_limits()
        if team.worktree_sources:
            if self.worktrees is None:
                raise ConfigError("the first profile with worktrees needs a restart")
            await check_sources(self.worktrees, team.worktree_sources.values())
        await _check_git_configs(team, self.worktrees)
        plans = {session: session.run_plan_now() for session in self.sessions.busy.values()}
        self._team.adopt(team)
        # Outdated runs come first, so that no steer gets into one on the way.
        for session, before in plans.items():
            if session.run_plan_now() != before:
                session.apply(facts.Outdated())
        self.sessions.withdraw_revoked()

    def load(self) -> Load:
        busy = self.sessions.busy.values()
        return Load(
            accepting=self.sessions.lifecycle is Lifecycle.OPEN and not self._journal.failure,
            active_sessions=len(busy),
            runs=sum(session.run is not None for session in busy),
            waiting=sum(len(session.queue.entries.waiting) for session in busy),
            paused=sum(session.queue.paused is not None for session in busy),
        )

    async def _do_job(self, session: str, start: Callable[[Session], Job[Report]]) -> Report:
        """The session is locked only for the start, so that a `/stop` can get in."""
        async with self.sessions.locks.lock(session), self.sessions.hold(session) as held:
            if self.sessions.lifecycle is not Lifecycle.OPEN:
                raise HarnessClosed("the harness is closing, and takes no new work")
            job = start(held)
        try:
            return await job.result()
        finally:
            await self._journal.flush()

    def _approvals(self, session: str, request_id: str) -> Approvals:
        found = self.sessions.find(session)
        if found is None:
            raise unknown_request(request_id)
        return found.approvals


def _origin(session: Session, sender: str | None, role: str | None) -> Origin:
    """A call comes from no chat, so its news goes to that of the session's last run."""
    return Origin(sender, session.queue.work.origin.route, role=role)


async def _check_git_configs(team: Team, worktrees: "Worktrees | None") -> None:
    git_dirs = []
    if worktrees:
        for folder in team.worktree_sources.values():
            git_dirs.append((await worktrees.find(Path(folder))).git_dir)
    team.check_git_configs(git_dirs)


@asynccontextmanager
async def open_calls(
    options: Options, store: Store, journal: Journal
) -> AsyncIterator[SessionCalls]:
    """Opens the runtimes and the sessions, of which none is in memory yet. Leaving stops runs."""
    team, settings, state_dir = options.team, options.settings, options.state_dir
    lanes = Lanes(options.lanes, options.run_timeout_s, options.ageing_s)
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        host_calls = await enter(open_host_calls())
        validator = await enter(aclosing(Validator()))
        if state_dir:
            make_state_folders(state_dir)
        uploads = await enter(open_uploads(state_dir))
        worktrees = await enter(open_worktrees(state_dir, team.worktree_sources.values()))
        token = held_state_dir.set(None if journal.travels else state_dir)
        try:
            host_mark = {}
            if worktrees:  # A reload can give any of their profiles a shell command.
                host_mark = await end_predecessors()
            for runtime in team.runtimes:
                await enter(runtime.open(options.tools))
        finally:
            held_state_dir.reset(token)
        await team.check_limits()
        await _check_git_configs(team, worktrees)
        await enter(writing(journal))
        undone = None
        if journal.travels and state_dir:
            undone = UndoneConversations(state_dir)
        services = Services(
            team=team,
            settings=settings,
            lanes=lanes,
            quarantine=journal.dispatch.quarantine,
            uploads=uploads,
            worktrees=worktrees,
            undone=undone,
            shell=Shell(host_mark),
            budgets=Budgets(team.roles, journal, store),
            host_calls=host_calls,
            validator=validator,
            approval_timeout_s=options.approval_timeout_s,
        )
        sessions = await enter(open_sessions(journal, services, is_durable=store.durable))
        allowed = Permissions(options.authorize, host_calls)
        intake = Intake(
            sessions, journal, settings, allowed, team, uploads, validator, options.bot_name
        )
        conversations = Conversations(sessions, journal, store, uploads)
        yield SessionCalls(options, sessions, lanes, journal, intake, conversations, worktrees)
