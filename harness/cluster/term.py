"""One term of a host: from joining the store until it leaves, or loses its lease.

All that a term holds in memory ends with it, and its runtimes are closed. So a host that comes back
begins as a new process would, and whatever it left is taken up by the rules for a crash.
"""

from collections.abc import Callable
from enum import Enum, auto
from functools import partial

import anyio
from anyio.abc import TaskGroup

from harness.cluster.feed import Feed
from harness.cluster.forgetting import keep_forgetting
from harness.cluster.hints import ORPHANS, Hints, Wakeup
from harness.cluster.inbox import Inbox
from harness.cluster.lease import Lease
from harness.cluster.ownership import (
    Ownership,
    idle_sessions,
    releasable_sessions,
    sessions_for_free_slots,
)
from harness.cluster.routing import Router
from harness.cluster.shared_journal import SharedJournal
from harness.cluster.watchdog import watching_programs
from harness.host.options import Options
from harness.host.session_calls import SessionCalls, open_calls
from harness.host.sweeping import keep_sweeping
from harness.outbox.dispatch import Dispatch
from harness.store.hosts import Capacity, LeaseLost, SharedStore
from protocol.tasks import background

_HAND_OVER_EVERY_S = 0.05


class Stage(Enum):
    STARTING = auto()
    SERVING = auto()
    HANDING_OVER = auto()
    """It drains, and other hosts take its work. It starts no run, and still takes every call."""
    FINISHING = auto()
    """It drains, and no other host accepts work. It does as a host on its own would."""


class Term:
    def __init__(
        self,
        name: str,
        options: Options,
        store: SharedStore,
        feed: Feed,
        dispatch: Dispatch,
        hints: Hints,
    ) -> None:
        self.lease = Lease(store.hosts, options.lease_s)
        self.journal = SharedJournal(store, feed, dispatch, options.retention, self.lease, hints)
        self.stage = Stage.STARTING
        self.over = anyio.Event()
        """Set it to end the term."""
        self.calls: SessionCalls
        self.router: Router
        self._name = name
        self._options = options
        self._store = store
        self._hints = hints
        self._inbox = Inbox(self.lease, hints)
        self._ownership: Ownership
        self._tasks: TaskGroup | None = None
        """Set while it takes calls."""

    async def serve(self, on_serving: Callable[[], None]) -> None:
        """Serve until `over` is set, which also happens when the lease is lost."""
        lease, options = self.lease, self._options
        work = anyio.CancelScope()

        def stop_working(error: LeaseLost) -> None:
            work.deadline = lease.stopped_by
            if lease.stopped_by <= anyio.current_time():
                work.cancel()  # Before any run is told to stop: its turn may be another's now.
            self.journal.fail(error)
            self.over.set()

        lease.on_lost = stop_working
        await lease.begin(self._name)
        try:
            async with background() as keeping:
                keeping.start_soon(lease.watch)
                keeping.start_soon(lease.serve, self._keep_renewing)
                with watching_programs(lease, keeping), work:
                    async with open_calls(options, self._store, self.journal) as self.calls:
                        await self._take_calls(on_serving)
        except* LeaseLost:
            pass  # That is how a term ends. Raised beside the cancellation, it comes in a group.
        finally:
            lease.close()

    async def _take_calls(self, on_serving: Callable[[], None]) -> None:
        lease, calls, team = self.lease, self.calls, self._options.team
        self._ownership = ownership = Ownership(
            lease, self._store, self.journal, calls.sessions, team.runtimes, self._hints
        )
        async with background() as tasks:
            self.router = Router(self._name, lease, ownership, self._inbox, calls, team, tasks)
            tasks.start_soon(lease.serve, ownership.keep_claiming)
            tasks.start_soon(lease.serve, self._inbox.keep_collecting, self.router.serve, tasks)
            tasks.start_soon(self.journal.keep_sending_deltas)
            delete = partial(calls.conversations.delete_leftovers, team)
            tasks.start_soon(lease.serve, keep_forgetting, lease, self._hints, self._inbox, delete)
            remove = partial(self.router.call, SessionCalls.remove_idle_worktree, arguments=())
            tasks.start_soon(keep_sweeping, calls.worktrees, self._store, remove)
            self.stage, self._tasks = Stage.SERVING, tasks
            try:
                await self._renew()
                on_serving()
                await self.over.wait()
            finally:
                self._tasks = None

    async def drain(self, timeout_s: float) -> None:
        """Hand the work to other hosts, or finish it if none accepts any. Raises `LeaseLost`."""
        with self.lease.while_held():
            if self.stage is Stage.SERVING:
                self.stage = Stage.FINISHING
                await self.lease.renew(self._capacity)
                if any(capacity.accepting for capacity in self.lease.membership.others.values()):
                    self.stage = Stage.HANDING_OVER
                    self.calls.lanes.close()
            if self.stage is Stage.FINISHING:
                await self.calls.sessions.drain(timeout_s)
                return
            self._spread()
            with anyio.move_on_after(timeout_s):
                while self.calls.sessions.busy:
                    await anyio.sleep(_HAND_OVER_EVERY_S)
                    self._spread()
                await self._ownership.released()

    def _capacity(self) -> Capacity:
        if self.stage is not Stage.SERVING:
            return Capacity(accepting=False)
        return Capacity(accepting=True, free=self.calls.lanes.free())

    async def _keep_renewing(self) -> None:
        wakeup = self._hints.wakeups[ORPHANS] = Wakeup()
        while True:
            await wakeup.wait(self.lease.renew_every_s)
            await self._renew()

    async def _renew(self) -> None:
        before = self.lease.membership.others.keys()
        await self.lease.renew(self._capacity)
        if before - self.lease.membership.others.keys():
            self._inbox.look()  # Calls may wait for a host that has gone.
        if self.stage is Stage.SERVING:
            self._ownership.adopt(self.lease.membership.orphans)
        self._spread()

    def _spread(self) -> None:
        if self._tasks is None:
            return
        ownership, sessions = self._ownership, self.calls.sessions
        if self.stage is Stage.HANDING_OVER:
            ownership.release(releasable_sessions(ownership), self._tasks)
            return
        new_owners = idle_sessions(ownership, sessions)
        others = self.lease.membership.others
        new_owners |= sessions_for_free_slots(ownership, sessions, self.calls.lanes, others)
        ownership.release(new_owners, self._tasks)
