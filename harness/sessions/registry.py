"""The sessions that are in memory.

- A session is in memory while it has work or a command left running, or while a caller holds it.
  Any other is a row in the store, so it costs no task and no timer.
- A key has one `Session` at a time, however many callers load it at once.
- Every session with work is in memory, from before the harness opens. So a stop or an approval
  never waits for the store.
"""

import logging
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from enum import Enum, auto
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import anyio

from harness import events, log
from harness.errors import StoreError
from harness.queue import facts
from harness.queue.settings import HostSettings
from harness.queue.state import QueueState
from harness.queue.work import Activity, Goal, Origin
from harness.runtimes import Decision
from harness.runtimes.host_calls import HostCalls
from harness.sessions.approvals import Approvals
from harness.sessions.crash_guard import MAX_FAILED_RECOVERIES
from harness.sessions.journal import Journal, SessionJournal
from harness.sessions.lanes import Lanes
from harness.sessions.run_output import spending, storable_copy, storable_event
from harness.sessions.session import Session, SessionTasks
from harness.sessions.workspace import Workspace
from harness.store.contract import Store
from harness.store.records import Forgotten, SessionRecord, Unsettled
from harness.team import Team
from harness.validation.validator import Validator
from protocol.tasks import background

if TYPE_CHECKING:
    from harness.workspaces.worktrees import Worktrees

_STOP_WAIT_S = 5
_RESTORED_AT_ONCE = 200

MakeSession: TypeAlias = Callable[[SessionJournal, Callable[[Session], None]], Session]


class Service(Enum):
    OPEN = auto()
    DRAINING = auto()
    """New work is refused. Commands are still carried out."""
    CLOSED = auto()
    """Every call is refused, and the runs are being stopped."""
    GONE = auto()


class Sessions:
    def __init__(self, journal: Journal, tasks: SessionTasks, make_session: MakeSession) -> None:
        self.service = Service.OPEN
        self.busy: dict[str, Session] = {}
        """Those that have work."""
        self.travel = journal.travels
        self._journal = journal
        self._tasks = tasks
        self._make_session = make_session
        self._loaded: dict[str, Session] = {}
        self._holders: Counter[str] = Counter()
        self._visits: dict[str, list[Callable[[Session], object]]] = {}
        """By session: what is to be done with it, in order, as soon as it has been loaded."""
        self._changed: anyio.Event | None = None

    @property
    def closed(self) -> bool:
        return self.service is Service.CLOSED or self.service is Service.GONE

    @asynccontextmanager
    async def hold(self, key: str) -> AsyncIterator[Session]:
        self._holders[key] += 1
        try:
            if key not in self._loaded:
                stored = await self._journal.session(key)
                if key not in self._loaded:
                    self._pay_visits(self._load(key, stored))
            yield self._loaded[key]
        finally:
            self._holders[key] -= 1
            if not self._holders[key]:
                del self._holders[key]
                self._forget_if_idle(key)

    def erase(self, session: Session, forgotten: Forgotten) -> None:
        """Delete all that is stored of an idle session. Hold it until that is committed."""
        self._journal.forget(forgotten)
        journal = self._load(session.key, None).journal
        journal.emit(events.Notice(code="forgotten", text="This session has been forgotten."))

    def find(self, key: str) -> Session | None:
        """`None` if it is not in memory, and so has nothing going on."""
        return self._loaded.get(key)

    def visit(self, key: str, action: Callable[[Session], object]) -> None:
        """For a caller that cannot wait. Nothing is done once the sessions' tasks are gone."""
        if self.service is Service.GONE:
            return
        if key in self._loaded:
            action(self._loaded[key])
        elif key in self._visits:
            self._visits[key].append(action)
        elif not (self.closed or self.travel):
            self._visits[key] = [action]
            self._tasks.start_task(self._load_for_visits, key)

    def _pay_visits(self, session: Session) -> None:
        for action in self._visits.pop(session.key, ()):
            if not self.closed:
                action(session)

    async def _load_for_visits(self, key: str) -> None:
        try:
            async with self.hold(key):
                pass
        except StoreError as error:
            self._visits.pop(key, None)
            log.write(logging.ERROR, f"the runtime's news was lost: {error}", key)

    async def restore(self, store: Store) -> None:
        keys = await store.sessions_with_work()
        for start in range(0, len(keys), _RESTORED_AT_ONCE):
            some = keys[start : start + _RESTORED_AT_ONCE]
            async with AsyncExitStack() as holds:
                held = {key: await holds.enter_async_context(self.hold(key)) for key in some}
                await self.take_up(held, store.unsettled)

    async def take_up(
        self, held: Mapping[str, Session], read: Callable[..., Awaitable[list[Unsettled]]]
    ) -> None:
        """Go on with these sessions' work. `read` is `Store.unsettled`.

        Reading may bring the host down, so it is counted in advance: see `crash_guard.py`.
        """

        async def take_up_together(sessions: list[Session]) -> None:
            for session in sessions:
                session.journal.update(failed_loads=session.journal.record.failed_loads + 1)
            await self._journal.catch_up()
            for session in sessions:
                with_bodies = session.journal.record.failed_loads <= MAX_FAILED_RECOVERIES
                unsettled = await read(session.key, with_bodies=with_bodies)
                self._resume(session, unsettled, lacks_bodies=not with_bodies)

        suspects = [each for each in held.values() if each.journal.record.failed_loads]
        others = [each for each in held.values() if not each.journal.record.failed_loads]
        if suspects:
            async with self._tasks.start_line.alone():
                for session in suspects:
                    await take_up_together([session])
                await self._journal.catch_up()
        if others:
            await take_up_together(others)

    def _resume(self, session: Session, unsettled: list[Unsettled], lacks_bodies: bool) -> None:
        """Close what the session's last owner left open, and go on with its messages."""
        journal = session.journal
        journal.update(failed_loads=0)
        _close_what_was_open(journal)
        for message in unsettled:
            if message.receipt and message.arrival:
                self._journal.receipts.add(message.entry.message, message.receipt, message.arrival)
        set_aside = lacks_bodies or journal.record.failed_recoveries >= MAX_FAILED_RECOVERIES
        if set_aside:
            # The cause may lie in its conversation, so its next run is a suspect too.
            journal.update(failed_recoveries=MAX_FAILED_RECOVERIES - 1)
        entries = [message.entry for message in unsettled]
        may_go_on = session.team.abilities(journal.record.choices).outlives_host
        session.apply(facts.Restored(entries, set_aside, may_go_on, lacks_bodies))

    def pin(self, key: str, stored: SessionRecord | None) -> Session:
        """With several hosts, a session is in memory for just as long as this one owns it."""
        self._holders[key] += 1
        return self._load(key, stored)

    def is_held(self, key: str) -> bool:
        """By more than its pin."""
        return self._holders[key] > 1

    def unpin(self, keys: Iterable[str]) -> None:
        """For sessions that have no run, and are not held. Their messages stay in the store."""
        for key in keys:
            if key in self.busy:
                self._loaded[key].apply(facts.ShutDown())
            del self._holders[key], self._loaded[key]
            self.busy.pop(key, None)
        self._announce_change()

    def _load(self, key: str, stored: SessionRecord | None) -> Session:
        journal = SessionJournal(self._journal, key, stored)
        self._loaded[key] = self._make_session(journal, self._note_change)
        return self._loaded[key]

    async def drain(self, timeout_s: float) -> None:
        """Refuse new work, and let what there is run for a time."""
        if self.service is Service.OPEN:
            self.service = Service.DRAINING
        await self._wait_while(self._will_move, timeout_s)

    async def close(self) -> None:
        self.service = Service.CLOSED
        try:
            self.tell_all(facts.ShutDown())
            await self._wait_while(lambda session: session.run is not None, _STOP_WAIT_S)
        finally:
            self.service = Service.GONE

    async def stop_if_store_fails(self) -> None:
        await self._journal.failed.wait()
        self.tell_all(facts.ShutDown())

    def tell_all(self, fact: facts.Fact) -> None:
        for session in list(self._loaded.values()):
            session.apply(fact)

    def _will_move(self, session: Session) -> bool:
        return session.run is not None or not (session.queue.paused or session.queue.closing)

    async def _wait_while(self, condition: Callable[[Session], bool], timeout_s: float) -> None:
        with anyio.move_on_after(timeout_s):
            while any(map(condition, self.busy.values())):
                self._changed = self._changed or anyio.Event()
                await self._changed.wait()

    def _note_change(self, session: Session) -> None:
        if session.queue.idle:
            self.busy.pop(session.key, None)
            self._forget_if_idle(session.key)
        else:
            self.busy[session.key] = session
            session.journal.ensure_stored()
        self._announce_change()

    def _announce_change(self) -> None:
        if self._changed:
            self._changed.set()
            self._changed = None

    def _forget_if_idle(self, key: str) -> None:
        session = self._loaded.get(key)
        if session is None or key in self.busy or key in self._holders:
            return
        if not session.queue.work.activity.background:
            del self._loaded[key]


def _close_what_was_open(journal: SessionJournal) -> None:
    for request_id in journal.record.approvals:
        journal.emit(events.ApprovalResolved(request_id=request_id, outcome="withdrawn"))
    if journal.record.run:
        journal.emit(events.RunEnded(status="failed", reason="the host ended during the run"))
    journal.update(run=None, approvals=())


class OwnWorkLine:
    """Implements `harness.runtimes.OwnWork`."""

    __slots__ = ("_key", "_origin", "_sessions")

    def __init__(self, sessions: Sessions, key: str, origin: Origin) -> None:
        self._sessions = sessions
        self._key = key
        self._origin = origin

    def report(self, activity: Activity) -> None:
        checked = storable_copy(activity, Activity, self._warn)
        if checked is None:
            return

        def note(session: Session) -> None:
            run = session.run
            if run and run.ends_background:
                run.found_background |= {each.id: each for each in checked.background}
            session.apply(facts.ActivityChanged(checked))

        self._sessions.visit(self._key, note)

    def lost_sight(self) -> None:
        self._tell(facts.LostSight())

    def goal_changed(self, goal: Goal) -> None:
        checked = storable_copy(goal, Goal, self._warn)
        if checked:
            self._tell(facts.GoalChanged(checked))

    def emit(self, event: events.Notice | events.Usage) -> None:
        checked = storable_event(event, self._warn)
        if checked is None:
            return
        if isinstance(checked, events.Notice):
            checked.routes = self._origin.routes
        if isinstance(checked, events.Usage):
            checked.sender = self._origin.sender

        def publish(session: Session) -> None:
            session.journal.emit(checked)
            if isinstance(checked, events.Usage):
                session.apply(spending(checked))

        self._sessions.visit(self._key, publish)

    async def ask(self, request: events.ApprovalRequested) -> Decision:
        checked = storable_copy(request, events.ApprovalRequested, self._warn)
        session = self._sessions.busy.get(self._key)
        if checked is None or session is None:
            return Decision("denied")
        if session.run and session.run.stopping:
            return Decision("withdrawn")
        return await session.approvals.ask(checked, self._origin)

    def _tell(self, fact: facts.Fact) -> None:
        self._sessions.visit(self._key, lambda session: session.apply(fact))

    def _warn(self, fault: str) -> None:
        log.write(logging.WARNING, fault, self._key)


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
