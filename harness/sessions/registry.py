"""The sessions that are in memory, from the harness's opening to its close.

- A session is in memory while it has work or a command left running, or while a caller holds it.
  Any other is a row in the store, so it costs no task and no timer.
- A key has one `Session` at a time, however many callers load it at once.
- Every session with work is in memory, from before the harness opens. So a stop or an approval
  never waits for the store.
"""

import logging
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from enum import Enum, auto
from functools import partial
from typing import Self, TypeAlias

import anyio

from harness import events, log
from harness.errors import HarnessClosed, StoreError
from harness.queue import facts
from harness.queue.work import Activity, Goal, Origin
from harness.runtimes import Decision
from harness.sessions.crash_guard import MAX_FAILED_RECOVERIES
from harness.sessions.journal import Journal, SessionJournal
from harness.sessions.publishing import report_cut_off_publish
from harness.sessions.run_output import spending, storable_copy, storable_event
from harness.sessions.session import Services, Session
from harness.sessions.tasks import SessionTasks
from harness.store.contract import Store
from harness.store.records import Forgotten, SessionRecord, Unsettled
from protocol.tasks import Signal, background

_STOP_WAIT_S = 5
_RESTORED_AT_ONCE = 200

_ReadUnsettled: TypeAlias = Callable[..., Awaitable[list[Unsettled] | None]]
"""`Store.unsettled`, or a function around it that returns `None` to leave a session as it is."""


class Lifecycle(Enum):
    OPEN = auto()
    DRAINING = auto()
    """New work is refused. Commands are still carried out."""
    CLOSING = auto()
    """Every call is refused, and the runs are being stopped."""
    CLOSED = auto()
    """The sessions' tasks have been cancelled."""


class SessionLock:
    """One caller's use of a session's lock.

    It is a class because every message takes one, and a generator's block costs several times more.
    """

    __slots__ = ("_queues", "_session", "_turn", "role", "stopped")

    def __init__(
        self, queues: dict[str, deque["SessionLock"]], session: str, role: str | None
    ) -> None:
        self.role = role
        self.stopped = False
        """Whether the session was stopped after this caller asked for the lock."""
        self._queues = queues
        self._session = session
        self._turn: anyio.Event | None = None

    async def __aenter__(self) -> Self:
        callers = self._queues.setdefault(self._session, deque())
        callers.append(self)
        if callers[0] is not self:
            self._turn = anyio.Event()
            try:
                await self._turn.wait()
            except BaseException:
                await self.__aexit__()
                raise
        return self

    async def __aexit__(self, *_: object) -> None:
        callers = self._queues[self._session]
        callers.remove(self)
        if not callers:
            del self._queues[self._session]
        elif callers[0]._turn:
            callers[0]._turn.set()


class SessionLocks:
    """A lock for each session, which callers get in the order in which they ask.

    On its way in a message may wait for the store, for its images or for `authorize`. A later one
    must not pass it meanwhile, and a stop must not miss it.
    """

    def __init__(self) -> None:
        self._queues: dict[str, deque[SessionLock]] = {}

    def lock(self, session: str, role: str | None = None) -> SessionLock:
        return SessionLock(self._queues, session, role)

    def stop(self, session: str, may_end: Callable[[str | None], bool] = lambda role: True) -> None:
        """Mark the callers that hold or await the lock as stopped, if `may_end` their role."""
        for caller in self._queues.get(session, ()):
            caller.stopped |= may_end(caller.role)


class Sessions:
    def __init__(self, journal: Journal, services: Services, tasks: SessionTasks) -> None:
        self.lifecycle = Lifecycle.OPEN
        self.busy: dict[str, Session] = {}
        """The sessions that have work."""
        self.locks = SessionLocks()
        self.travel = journal.travels
        """Whether a session may move to another host."""
        self._journal = journal
        self._services = services
        self._tasks = tasks
        self._loaded: dict[str, Session] = {}
        self._holders: Counter[str] = Counter()
        self._deferred: dict[str, list[Callable[[Session], object]]] = {}
        """By session: what is to be done with it, in order, as soon as it has been loaded."""
        self._changed = Signal()

    @property
    def closed(self) -> bool:
        return self.lifecycle is Lifecycle.CLOSING or self.lifecycle is Lifecycle.CLOSED

    # Getting a session

    def find(self, key: str) -> Session | None:
        """Return `None` if the session is not in memory, and so has nothing going on."""
        return self._loaded.get(key)

    @asynccontextmanager
    async def hold(self, key: str) -> AsyncIterator[Session]:
        """Load the session if need be, and keep it in memory for the length of the block."""
        self._holders[key] += 1
        try:
            if key not in self._loaded:
                stored = await self._journal.session(key)
                if key not in self._loaded:
                    self._run_deferred(self._load(key, stored))
            yield self._loaded[key]
        finally:
            self._holders[key] -= 1
            if not self._holders[key]:
                del self._holders[key]
                self._unload_if_idle(key)

    @asynccontextmanager
    async def hold_locked(self, key: str) -> AsyncIterator[Session]:
        """Hold it after every earlier message, and let none in. Leaving waits for the store."""
        async with self.locks.lock(key), self.hold(key) as session:
            if self.closed:
                raise HarnessClosed("the harness has closed")
            yield session
            await self._journal.flush()

    def when_loaded(self, key: str, action: Callable[[Session], object]) -> None:
        """Call `action` now, or once the session is loaded. It is for a caller that cannot wait."""
        if self.lifecycle is Lifecycle.CLOSED:
            return
        if key in self._loaded:
            action(self._loaded[key])
        elif key in self._deferred:
            self._deferred[key].append(action)
        elif not (self.closed or self.travel):
            self._deferred[key] = [action]
            self._tasks.start(self._load_for_deferred, key)

    def erase(self, session: Session, forgotten: Forgotten) -> None:
        """Delete all that is stored of an idle session. Hold it until that is committed."""
        self._journal.forget(forgotten)
        journal = self._load(session.key, None).journal
        journal.emit(events.Notice(code="forgotten", text="This session has been forgotten."))

    def _load(self, key: str, stored: SessionRecord | None) -> Session:
        self._loaded[key] = Session(
            SessionJournal(self._journal, key, stored),
            self._services,
            self._tasks,
            own_work=partial(_OwnWork, self, key),
            on_change=self._note_change,
            on_usage=partial(self.count_usage, key),
        )
        return self._loaded[key]

    def _run_deferred(self, session: Session) -> None:
        for action in self._deferred.pop(session.key, ()):
            if not self.closed:
                action(session)

    async def _load_for_deferred(self, key: str) -> None:
        try:
            async with self.hold(key):
                pass
        except StoreError as error:
            self._deferred.pop(key, None)
            log.write(logging.ERROR, f"what the runtime reported was lost: {error}", key)

    def _note_change(self, session: Session) -> None:
        if session.idle:
            self.busy.pop(session.key, None)
            self._unload_if_idle(session.key)
        else:
            self.busy[session.key] = session
            session.journal.ensure_stored()
        self._changed.notify()

    def _unload_if_idle(self, key: str) -> None:
        session = self._loaded.get(key)
        if session is None or key in self.busy or key in self._holders:
            return
        if not session.queue.work.activity.background:
            del self._loaded[key]

    # With several hosts, a session is in memory for just as long as this one owns it.

    def pin(self, key: str, stored: SessionRecord | None) -> Session:
        self._holders[key] += 1
        return self._load(key, stored)

    def is_held(self, key: str) -> bool:
        """Whether a caller holds the session, besides its pin."""
        return self._holders[key] > 1

    def unpin(self, keys: Iterable[str]) -> None:
        """Unload sessions that have no run and are not held. Their messages stay in the store."""
        for key in keys:
            if key in self.busy:
                self._loaded[key].apply(facts.ShutDown())
            del self._holders[key], self._loaded[key]
            self.busy.pop(key, None)
        self._changed.notify()

    # Going on with the work that another process has left

    async def restore(self, store: Store) -> None:
        """Resume every session that has work. It is for a host that has the store to itself."""
        keys = await store.sessions_with_work()
        for start in range(0, len(keys), _RESTORED_AT_ONCE):
            some = keys[start : start + _RESTORED_AT_ONCE]
            async with AsyncExitStack() as holds:
                held = {key: await holds.enter_async_context(self.hold(key)) for key in some}
                await self.resume_work(held, store.unsettled)

    async def resume_work(self, held: Mapping[str, Session], read: _ReadUnsettled) -> None:
        """Load these sessions' unsettled messages, and go on with their work."""
        suspects = [each for each in held.values() if each.journal.record.failed_loads]
        others = [each for each in held.values() if not each.journal.record.failed_loads]
        if suspects:
            async with self._services.quarantine.loading_suspects():
                for session in suspects:
                    await self._resume_together([session], read)
                await self._journal.catch_up()
        if others:
            await self._resume_together(others, read)

    async def _resume_together(self, sessions: list[Session], read: _ReadUnsettled) -> None:
        """Reading may bring the host down, so it is counted in advance: see `crash_guard.py`."""
        _count_failed_load(sessions, +1)
        await self._journal.catch_up()
        for number, session in enumerate(sessions):
            with_bodies = session.journal.record.failed_loads <= MAX_FAILED_RECOVERIES
            try:
                unsettled = await read(session.key, with_bodies=with_bodies)
            except StoreError:
                # The host has lived, and the fault is the store's rather than these messages'.
                _count_failed_load(sessions[number:], -1)
                raise
            if unsettled is None:
                _count_failed_load([session], -1)
            else:
                self._resume(session, unsettled, with_bodies)

    def _resume(self, session: Session, unsettled: list[Unsettled], with_bodies: bool) -> None:
        """Close what the session's last owner left open, and go on with its messages."""
        journal = session.journal
        journal.update(failed_loads=0)
        _close_what_was_open(journal)
        for message in unsettled:
            if message.receipt and message.arrival:
                self._journal.receipts.add(message.entry.message, message.receipt, message.arrival)
        crashed_in = None
        if not with_bodies:
            crashed_in = facts.CrashedIn.LOADING
        elif journal.record.failed_recoveries >= MAX_FAILED_RECOVERIES:
            crashed_in = facts.CrashedIn.RECOVERY
        if crashed_in:
            # The cause may lie in its conversation, so its next run is a suspect too.
            journal.update(failed_recoveries=MAX_FAILED_RECOVERIES - 1)
        entries = [message.entry for message in unsettled]
        outlives_host = session.team.abilities(journal.record.choices).outlives_host
        session.apply(facts.Restored(entries, crashed_in, outlives_host))

    # Closing

    async def drain(self, timeout_s: float) -> None:
        """Refuse new work, and let what there is run for a time."""
        if self.lifecycle is Lifecycle.OPEN:
            self.lifecycle = Lifecycle.DRAINING
        await self._wait_while(_will_make_progress, timeout_s)

    async def close(self) -> None:
        self.lifecycle = Lifecycle.CLOSING
        try:
            self._shut_down()
            await self._wait_while(_is_running, _STOP_WAIT_S)
        finally:
            self.lifecycle = Lifecycle.CLOSED

    async def stop_if_store_fails(self) -> None:
        await self._journal.failed.wait()
        self._shut_down()

    def _shut_down(self) -> None:
        self.apply_to_all(facts.ShutDown())
        for session in self.busy.values():
            if session.workspace.job:
                session.workspace.job.stop()

    def withdraw_revoked(self) -> None:
        """Withdraw the work of the senders who may have none done any more."""
        for session in list(self.busy.values()):
            session.withdraw_revoked()

    def count_usage(self, key: str, origin: Origin, usage: events.Usage) -> None:
        budgets = self._services.budgets
        budgets.add(usage)
        if budgets.limit(origin.role) is not None and not self.closed:
            # A task lets the runtime first pass on the answer that came with this report.
            self._tasks.start(self._enforce_budget, key, origin)

    async def _enforce_budget(self, key: str, origin: Origin) -> None:
        budgets = self._services.budgets
        if budgets.refusal(origin) is None:
            with suppress(StoreError):  # The journal deals with a store that has failed.
                await budgets.refresh(origin)
        if self.closed or budgets.refusal(origin) is None:
            return
        self.withdraw_revoked()
        for session in list(self.busy.values()):
            # The subagents that spent this may be older than the session's latest run.
            if session.key == key:
                session.stop_overspending(origin)
            else:
                session.stop_overspending(session.queue.work.origin)

    def apply_to_all(self, fact: facts.Fact) -> None:
        for session in list(self._loaded.values()):
            session.apply(fact)

    async def _wait_while(self, condition: Callable[[Session], bool], timeout_s: float) -> None:
        with anyio.move_on_after(timeout_s):
            await self._changed.until(lambda: not any(map(condition, self.busy.values())))


def _is_running(session: Session) -> bool:
    return bool(session.run or session.workspace.job)


def _will_make_progress(session: Session) -> bool:
    return _is_running(session) or not (session.queue.paused or session.queue.closing)


def _count_failed_load(sessions: list[Session], step: int) -> None:
    for session in sessions:
        session.journal.update(failed_loads=session.journal.record.failed_loads + step)


def _close_what_was_open(journal: SessionJournal) -> None:
    for request_id in journal.record.approvals:
        journal.emit(events.ApprovalResolved(request_id=request_id, outcome="withdrawn"))
    if journal.record.run:
        journal.emit(events.RunEnded(status="failed", reason="the host ended during the run"))
    journal.update(run=None, approvals=())
    report_cut_off_publish(journal)


@asynccontextmanager
async def open_sessions(
    journal: Journal, services: Services, *, is_durable: bool
) -> AsyncIterator[Sessions]:
    """Leaving stops the runs. Leaving by cancellation does not wait for them to end."""
    async with services.quarantine.open():
        try:
            async with background() as group:
                sessions = Sessions(journal, services, SessionTasks(group))
                group.start_soon(sessions.stop_if_store_fails)
                try:
                    yield sessions
                finally:
                    await sessions.close()
        finally:
            if not is_durable:
                sessions.apply_to_all(facts.Abandon())  # No later process could settle them.


class _OwnWork:
    """Implements `harness.runtimes.OwnWork`, by which a runtime reports what it starts by itself.

    It names the session and does not hold it, so an idle session can leave memory while its runtime
    keeps this. It remembers whose run it came with: a subagent's request is that sender's to
    approve, whoever has started a run since.
    """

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
            if run and run.stopping:
                run.found_subagents |= {each.id: each for each in checked.subagents}
            if run and run.ends_background:
                run.found_background |= {each.id: each for each in checked.background}
            session.apply(facts.ActivityChanged(checked, session.journal.record.stopped))

        self._sessions.when_loaded(self._key, note)

    def lost_sight(self) -> None:
        self._apply(facts.LostSight())

    def goal_changed(self, goal: Goal) -> None:
        checked = storable_copy(goal, Goal, self._warn)
        if checked:
            self._apply(facts.GoalChanged(checked))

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
                self._sessions.count_usage(self._key, self._origin, checked)

        self._sessions.when_loaded(self._key, publish)

    async def ask(self, request: events.ApprovalRequested) -> Decision:
        checked = storable_copy(request, events.ApprovalRequested, self._warn)
        session = self._sessions.busy.get(self._key)
        if checked is None or session is None:
            return Decision("denied")
        if session.run and session.run.stopping:
            return Decision("withdrawn")
        return await session.approvals.ask(checked, self._origin)

    def _apply(self, fact: facts.Fact) -> None:
        self._sessions.when_loaded(self._key, lambda session: session.apply(fact))

    def _warn(self, fault: str) -> None:
        log.write(logging.WARNING, fault, self._key)
