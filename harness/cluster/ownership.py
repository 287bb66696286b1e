"""Which sessions this term owns. Each is in memory from its claim to its release.

- A session is claimed by the first host that is called for it, or that finds it orphaned.
- It is released when it has been idle for a while, when another host has a slot that it waits for,
  or when this host drains. It then has no run, no subagent and no caller here.
- All that this host has changed in it is stored before its release, and its runtime has let go.
"""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import anyio
from anyio.abc import TaskGroup

from harness import log
from harness.cluster.hints import ORPHANS, Hints, Wakeup
from harness.cluster.lease import Lease
from harness.errors import StoreError
from harness.runtimes import Runtime
from harness.runtimes.setup import LetsGo
from harness.sessions.journal import Journal
from harness.sessions.lanes import Lanes
from harness.sessions.registry import Sessions
from harness.store.contract import Store
from harness.store.hosts import Capacity, Claim, LeaseLost, StoreAway
from harness.store.records import Unsettled
from protocol.tasks import foreign_code

LINGER_S = 30
"""How long an idle session stays. Its next message then finds its thread loaded."""
_CLAIMS_AT_ONCE = 200
_LET_GO_WAIT_S = 30


class _Claiming:
    def __init__(self) -> None:
        self.done = anyio.Event()
        self.owner: str | None = None
        self.error: StoreError | None = None
        """Why the session could not be loaded."""


class Ownership:
    def __init__(
        self,
        lease: Lease,
        store: Store,
        journal: Journal,
        sessions: Sessions,
        runtimes: Iterable[Runtime],
        hints: Hints,
    ) -> None:
        self.owned: dict[str, float] = {}
        """By session, when it was last known to have work."""
        self._lease = lease
        self._store = store
        self._journal = journal
        self._sessions = sessions
        self._runtimes = [runtime for runtime in runtimes if isinstance(runtime, LetsGo)]
        self._hints = hints
        self._callers: Counter[str] = Counter()
        self._claiming: dict[str, _Claiming] = {}
        self._leaving: dict[str, anyio.Event] = {}
        self._wanted = Wakeup()

    @contextmanager
    def calling(self, key: str) -> Iterator[None]:
        """Keep the session from being released during the block."""
        self._callers[key] += 1
        try:
            yield
        finally:
            self._callers[key] -= 1
            if not self._callers[key]:
                del self._callers[key]
            if key in self._sessions.busy:
                self.owned[key] = anyio.current_time()

    async def find_owner(self, key: str) -> str:
        """Return the term that owns the session, after claiming it if none did.

        Call it inside `calling` and `Lease.while_held`.
        """
        while key not in self.owned:
            if key in self._leaving:
                await self._leaving[key].wait()
                continue
            claiming = self._want(key)
            await claiming.done.wait()
            if claiming.error:
                raise claiming.error
            if claiming.owner and claiming.owner != self._lease.term:
                return claiming.owner
        return self._lease.term

    def adopt(self, keys: Iterable[str]) -> None:
        for key in keys:
            if key not in self.owned and key not in self._leaving:
                self._want(key)

    def can_release(self, key: str) -> bool:
        session = self._sessions.find(key)
        if session is None or session.run or key in self._callers or key in self._claiming:
            return False
        if session.workspace.job:
            return False
        activity = session.queue.work.activity
        return not (activity.subagents or activity.turn or self._sessions.is_held(key))

    def release(self, new_owners: dict[str, str | None], tasks: TaskGroup) -> None:
        """Give up sessions for which `can_release` holds, each to the term named or to any."""
        if not new_owners:
            return
        gone = anyio.Event()
        have_work = [key for key in new_owners if key in self._sessions.busy]
        for key in new_owners:
            del self.owned[key]
            self._leaving[key] = gone
        self._sessions.unpin(new_owners)
        tasks.start_soon(self._lease.serve, self._finish_release, new_owners, have_work, gone)

    async def released(self) -> None:
        for gone in set(self._leaving.values()):
            await gone.wait()

    async def keep_claiming(self) -> None:
        """One statement serves all who ask while the last is on its way."""
        lease = self._lease
        while True:
            if not self._claiming:
                await self._wanted.wait()
                continue
            keys = list(self._claiming)[:_CLAIMS_AT_ONCE]
            claims = await lease.retry(lease.hosts.claim, lease.term, keys)
            await self._take(
                {key: each for key, each in claims.items() if each.owner == lease.term}
            )
            for key in keys:
                claim = claims.get(key)
                claiming = self._claiming.pop(key)
                if claim:
                    claiming.owner = claim.owner
                claiming.done.set()

    def _want(self, key: str) -> _Claiming:
        if key not in self._claiming:
            self._claiming[key] = _Claiming()
            self._wanted.set()
        return self._claiming[key]

    async def _take(self, claims: dict[str, Claim]) -> None:
        """Load the claimed sessions. No call reaches one before its messages have been loaded.

        One whose messages the store refuses to read is released untouched, and claimed again later.
        """
        lease = self._lease
        unreadable: dict[str, StoreError] = {}

        async def try_to_read(key: str, with_bodies: bool) -> list[Unsettled] | None:
            try:
                return await self._store.unsettled(key, with_bodies=with_bodies)
            except (StoreAway, LeaseLost):
                raise
            except StoreError as error:
                unreadable[key] = error
                return None

        async def read(key: str, *, with_bodies: bool) -> list[Unsettled] | None:
            return await lease.retry(try_to_read, key, with_bodies)

        pinned = {key: self._sessions.pin(key, claim.record) for key, claim in claims.items()}
        with_work = {key: pinned[key] for key, claim in claims.items() if claim.has_work}
        with lease.while_held():
            await self._sessions.resume_work(with_work, read)
        for key in claims:
            if key in unreadable:
                log.write(logging.ERROR, f"the session cannot be loaded: {unreadable[key]}", key)
                self._claiming[key].error = unreadable[key]
            elif key in with_work:
                log.write(logging.INFO, "session taken over, with its work", key)
                self.owned[key] = anyio.current_time()
            else:
                self.owned[key] = -math.inf
        if unreadable:
            self._sessions.unpin(unreadable)
            await self._journal.flush()
            await lease.retry(lease.hosts.release, lease.term, dict.fromkeys(unreadable))

    async def _finish_release(
        self, new_owners: dict[str, str | None], have_work: list[str], gone: anyio.Event
    ) -> None:
        lease = self._lease
        await self._journal.flush()
        self._journal.hand_over(set(have_work))
        async with anyio.create_task_group() as tasks:
            for runtime in self._runtimes:
                for key in new_owners:
                    tasks.start_soon(_let_go, runtime, key)
        await lease.retry(lease.hosts.release, lease.term, new_owners)
        for key in new_owners:
            del self._leaving[key]
        gone.set()
        for key in have_work:
            log.write(logging.INFO, "session handed over, with its work", key)
            self._hints.send(ORPHANS)


async def _let_go(runtime: LetsGo, key: str) -> None:
    try:
        with anyio.fail_after(_LET_GO_WAIT_S), foreign_code():
            await runtime.let_go(key)
    except Exception as error:
        log.write(logging.ERROR, "the runtime did not let go of the session", key, error=error)


# Which sessions to release. Each function maps them to their new owners, where `None` is any host.


def idle_sessions(owner: Ownership, sessions: Sessions) -> dict[str, str | None]:
    """Find those that have long been idle. One with a command left running on this host stays."""
    now, found = anyio.current_time(), []
    for key, busy_at in owner.owned.items():
        session = sessions.find(key)
        if session is None or key in sessions.busy or session.queue.work.activity.background:
            owner.owned[key] = now
        elif now - busy_at >= LINGER_S and owner.can_release(key):
            found.append(key)
    return dict.fromkeys(found)


def releasable_sessions(owner: Ownership) -> dict[str, str | None]:
    return dict.fromkeys(filter(owner.can_release, owner.owned))


def sessions_for_free_slots(
    owner: Ownership, sessions: Sessions, lanes: Lanes, others: Mapping[str, Capacity]
) -> dict[str, str | None]:
    """Find those that have waited longest for a slot, as many as other hosts can start at once."""
    waiting = []
    for key, session in sessions.busy.items():
        ticket, queue = session.ticket, session.queue
        is_tied_here = queue.entries.delivered or queue.work.activity.background
        if ticket and not ticket.granted and not is_tied_here and owner.can_release(key):
            waiting.append((ticket.rank, key, ticket.slot.lane))
    free = {term: dict(capacity.free) for term, capacity in others.items() if capacity.accepting}
    new_owners: dict[str, str | None] = {}
    for _, key, lane in sorted(waiting):
        for term, slots in free.items():
            if slots.setdefault(lane, lanes.limit(lane)) > 0:
                slots[lane] -= 1
                new_owners[key] = term
                break
    return new_owners
