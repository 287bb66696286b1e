"""The sessions that are in memory.

- A session is in memory while it has work, or while a caller holds it. An idle one is a row in the
  store, so it costs no task and no timer.
- A key has one `Session` at a time, however many callers load it at once.
- Every session with work is in memory, from before the harness opens. So a stop or an approval
  never waits for the store.
"""

from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from enum import Enum, auto
from typing import TypeAlias

import anyio

from harness import events
from harness.queue import facts
from harness.sessions.journal import Journal
from harness.sessions.session import Session
from harness.sessions.session_journal import SessionJournal
from harness.store.contract import Store

_STOP_WAIT_S = 5

MakeSession: TypeAlias = Callable[[SessionJournal, Callable[[Session], None]], Session]


class Service(Enum):
    OPEN = auto()
    DRAINING = auto()
    """New work is refused. Commands are still carried out."""
    CLOSED = auto()


class Sessions:
    def __init__(self, journal: Journal, make_session: MakeSession) -> None:
        self.service = Service.OPEN
        self.busy: dict[str, Session] = {}
        """Those that have work."""
        self._journal = journal
        self._make_session = make_session
        self._loaded: dict[str, Session] = {}
        self._holders: Counter[str] = Counter()
        self._changed: anyio.Event | None = None

    @asynccontextmanager
    async def hold(self, key: str) -> AsyncIterator[Session]:
        self._holders[key] += 1
        try:
            if key not in self._loaded:
                stored = await self._journal.session(key)
                if key not in self._loaded:
                    journal = SessionJournal(self._journal, key, stored)
                    self._loaded[key] = self._make_session(journal, self._note_change)
            yield self._loaded[key]
        finally:
            self._holders[key] -= 1
            if not self._holders[key]:
                del self._holders[key]
                self._forget_if_idle(key)

    async def restore(self, store: Store) -> None:
        """Close what the last process left open, and take up its messages."""
        for key in await store.sessions_with_work():
            unsettled = await store.unsettled(key)
            async with self.hold(key) as session:
                _close_what_was_open(session.journal)
                for message in unsettled:
                    if message.receipt:
                        self._journal.receipts.add(message.receipt)
                session.apply(facts.Restored([message.entry for message in unsettled]))

    async def drain(self, timeout_s: float) -> None:
        """Refuse new work, and let what there is run for a time."""
        if self.service is Service.OPEN:
            self.service = Service.DRAINING
        await self._wait_while(self._will_move, timeout_s)

    async def close(self) -> None:
        self.service = Service.CLOSED
        self.tell_all(facts.ShutDown())
        await self._wait_while(lambda session: session.run is not None, _STOP_WAIT_S)

    async def stop_if_store_fails(self) -> None:
        await self._journal.failed.wait()
        self.tell_all(facts.ShutDown())

    def tell_all(self, fact: facts.Fact) -> None:
        for session in list(self.busy.values()):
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
        if self._changed:
            self._changed.set()
            self._changed = None

    def _forget_if_idle(self, key: str) -> None:
        if key not in self.busy and key not in self._holders:
            self._loaded.pop(key, None)


def _close_what_was_open(journal: SessionJournal) -> None:
    for request_id in journal.record.approvals:
        journal.emit(events.ApprovalResolved(request_id=request_id, outcome="withdrawn"))
    if journal.record.run:
        journal.emit(events.RunEnded(status="failed", reason="the host ended during the run"))
    journal.update(run=None, approvals=())
