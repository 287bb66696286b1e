"""A host that is one of several. It serves term after term, for as long as its harness is open."""

import logging
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import cast

import anyio
from anyio.abc import TaskStatus
from msgspec.structs import replace

from harness.cluster.feed import Feed
from harness.cluster.hints import ORPHANS, Hints
from harness.cluster.shared_journal import SharedDispatch
from harness.cluster.term import Stage, Term
from harness.errors import HarnessClosed, MidturnError, StoreError
from harness.host.contract import Answer, Arguments, Method
from harness.host.options import Options
from harness.host.session_calls import SessionCalls
from harness.intake.admission import reject_unstored
from harness.intake.submission import Submission, with_default_role
from harness.outbox.outboxes import Outboxes
from harness.queue.message import SHUTDOWN
from harness.receipts import Receipt
from harness.sessions.status import Load
from harness.store.hosts import LeaseLost, SharedStore, StoreAway
from protocol.backoff import Backoff
from protocol.tasks import Signal, background

_REJOIN_PAUSES = Backoff(0.1, 2, jitter=0.3)
_LEAVE_WAIT_S = 3

log = logging.getLogger("midturn")


class Member:
    """Implements `harness.host.contract.Host`."""

    def __init__(self, options: Options, store: SharedStore, last_seq: int) -> None:
        self.name = f"{socket.gethostname()}-{secrets.token_hex(3)}"
        self.store = store
        self.hints = Hints(store.hosts)
        self.feed = Feed(store, last_seq)
        self.dispatch = SharedDispatch(self.hints)
        self.subscribers = self.feed.subscribers
        self.outboxes = Outboxes(store.posts, self.dispatch, self.flush)
        self.closed = False
        self._options = options
        self._term: Term | None = None
        """The one that takes calls, or did last."""
        self._joined = Signal()
        self._retired = anyio.Event()
        """Set when no further term is to begin."""
        self._duties: set[str] = set()

    # The host's calls

    @property
    def own_calls(self) -> SessionCalls:
        assert self._term  # The harness opens only once the first term serves.
        return self._term.calls

    async def call(
        self,
        method: Method[Arguments, Answer],
        session: str,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Answer:
        assert not kwargs
        term = await self._current_term()
        return cast(Answer, await term.router.call(method, session, args))

    async def accept(self, submission: Submission) -> Receipt:
        submission.message = with_default_role(submission.message, self._options.team)
        if self.closed:
            return reject_unstored(submission.message, SHUTDOWN)
        term = await self._current_term()
        latest, is_own = await term.router.submit(submission)
        return self.feed.follow(latest, is_current=is_own)

    async def receipt(self, session: str, message_id: str) -> Receipt | None:
        await self.flush()
        stored = await self.store.receipt(session, message_id)
        if stored is None:
            return None
        return self.feed.follow(stored, is_current=False)

    async def flush(self) -> None:
        """What a lost term had not stored does not matter, since nobody was told of it."""
        await anyio.lowlevel.checkpoint()
        if self._term:
            with suppress(LeaseLost):
                await self._term.journal.catch_up()

    async def hear_others(self) -> None:
        await self.feed.catch_up()

    async def clear_lane(self, lane: str) -> int:
        term = await self._current_term()
        return await term.router.clear_lane(lane)

    async def drain(self, timeout_s: float) -> None:
        self._retired.set()
        if self._term and not self.closed:
            with suppress(LeaseLost):
                await self._term.drain(timeout_s)
        await self.flush()

    def load(self) -> Load:
        term = self._term
        if term is None or term.lease.lost:
            return Load(accepting=False, active_sessions=0, runs=0, waiting=0, host=self.name)
        accepting = term.stage is Stage.SERVING and not self.closed
        return replace(term.calls.load(), accepting=accepting, host=self.name)

    @asynccontextmanager
    async def duty(self, name: str) -> AsyncIterator[None]:
        lease = (await self._take_duty(name)).lease
        try:
            with lease.while_held():
                yield
        finally:
            with anyio.CancelScope(shield=True), suppress(LeaseLost):
                await lease.retry(lease.hosts.give_duty_back, lease.term, name)
            self._duties.remove(name)

    async def _take_duty(self, name: str) -> Term:
        while not self.closed:
            term = self._term
            if term and term.stage is Stage.SERVING and name not in self._duties:
                lease, taken = term.lease, False
                self._duties.add(name)
                # Shielded, or a cancelled caller might leave it taken for the rest of the term.
                with anyio.CancelScope(shield=True), suppress(LeaseLost):
                    taken = await lease.retry(lease.hosts.take_duty, lease.term, name)
                if taken:
                    return term
                self._duties.remove(name)
            await anyio.sleep(min(self._options.lease_s / 10, 1))
        raise HarnessClosed("the harness has closed")

    async def _current_term(self) -> Term:
        """Between two terms, a call waits for as long as a lease."""
        if self._term and not self._term.lease.lost:
            return self._term
        with anyio.move_on_after(self._options.lease_s):
            while not self._retired.is_set():
                await self._joined.wait()
                if self._term and not self._term.lease.lost:
                    return self._term
        raise StoreAway("this host cannot reach the store, so nothing was done; try again")

    # Its terms

    async def serve(self, task_status: TaskStatus[None]) -> None:
        """What goes wrong in the first term's start is the harness's to raise."""
        await self._serve_term(task_status)
        failures = 0
        while not self._retired.is_set():
            await anyio.sleep(_REJOIN_PAUSES.pause_s(failures))
            try:
                if not self._retired.is_set():
                    await self._serve_term(anyio.TASK_STATUS_IGNORED)
                failures = 0
            except* MidturnError as errors:
                failures += 1
                log.warning("this host cannot join the store again yet: %s", errors.exceptions[0])

    def close(self) -> None:
        self.closed = True
        self._retired.set()
        if self._term:
            self._term.over.set()

    async def _serve_term(self, task_status: TaskStatus[None]) -> None:
        term = Term(self.name, self._options, self.store, self.feed, self.dispatch, self.hints)
        self.feed.term = term.lease.term

        def on_serving() -> None:
            self._term = term
            self._joined.notify()
            log.info("this host has joined the store as %s", self.name)
            task_status.started()
            if self._retired.is_set():
                term.over.set()

        try:
            await term.serve(on_serving)
        finally:
            # Its runs have ended, so others need not wait for the lease to run out.
            with anyio.move_on_after(_LEAVE_WAIT_S, shield=True), suppress(StoreError):
                await self.store.hosts.leave(term.lease.term)
                await self.store.hosts.hint([ORPHANS])
        if term.lease.lost and self._term is not term:
            raise term.lease.lost


@asynccontextmanager
async def open_member(options: Options, store: SharedStore) -> AsyncIterator[Member]:
    member = Member(options, store, await store.last_seq())
    try:
        async with background() as tasks:
            tasks.start_soon(member.hints.keep_sending)
            tasks.start_soon(member.hints.keep_listening)
            tasks.start_soon(member.feed.keep_reading, member.hints)
            tasks.start_soon(member.dispatch.keep_waking)
            tasks.start_soon(member.outboxes.keep_logging)
            async with background() as terms:
                left = anyio.Event()

                async def serve(task_status: TaskStatus[None]) -> None:
                    await member.serve(task_status)
                    left.set()

                await terms.start(serve)
                try:
                    yield member
                    await member.drain(options.drain_s)
                finally:
                    member.close()
                    await left.wait()
    finally:
        member.feed.close(HarnessClosed("the harness closed; the message is kept in the store"))
        member.dispatch.close(None)
