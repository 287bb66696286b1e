"""The host that has its store to itself, and so owns every session."""

import logging
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress

import anyio

from harness.errors import StoreError
from harness.host.contract import Answer, Arguments, Method
from harness.host.options import Options
from harness.host.session_calls import SessionCalls, open_calls
from harness.host.sweeping import keep_sweeping
from harness.intake.submission import Submission
from harness.outbox.dispatch import Dispatch
from harness.outbox.outboxes import Outboxes
from harness.outbox.subscriptions import Subscribers
from harness.receipts import Receipt
from harness.sessions.journal import Journal
from harness.store.contract import Store
from harness.store.records import Batch
from harness.store.sqlite import open_store
from protocol.tasks import background

log = logging.getLogger("midturn")


class SoleHost:
    """Implements `harness.host.contract.Host`."""

    def __init__(
        self, store: Store, subscribers: Subscribers, journal: Journal, calls: SessionCalls
    ) -> None:
        self.store = store
        self.subscribers = subscribers
        self.outboxes = Outboxes(store.posts, journal.dispatch, journal.flush)
        self.flush = journal.flush
        self.clear_lane = calls.clear_lane
        self.load = calls.load
        self._journal = journal
        self._calls = calls
        self._duties: defaultdict[str, anyio.Semaphore] = defaultdict(lambda: anyio.Semaphore(1))

    @property
    def closed(self) -> bool:
        return self._calls.sessions.closed

    @property
    def own_calls(self) -> SessionCalls:
        return self._calls

    async def accept(self, submission: Submission) -> Receipt:
        try:
            return await self._calls.intake.accept(submission)
        except StoreError:
            if not self._journal.failure:
                await self._try_to_write()
            raise

    async def _try_to_write(self) -> None:
        """After a failed read, fail the journal if the store cannot be written either."""
        try:
            await self.store.commit(Batch())
        except StoreError as error:
            log.error("the store has failed: %s", error)
            self._journal.fail(error)

    async def call(
        self,
        method: Method[Arguments, Answer],
        session: str,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Answer:
        return await method(self._calls, session, *args, **kwargs)

    async def receipt(self, session: str, message_id: str) -> Receipt | None:
        receipt = await self._journal.receipt(session, message_id)
        await self._journal.flush()
        return receipt

    async def hear_others(self) -> None:
        """There are no other hosts to hear from."""

    async def drain(self, timeout_s: float) -> None:
        await self._calls.sessions.drain(timeout_s)
        with suppress(StoreError):
            await self._journal.flush()

    def duty(self, name: str) -> AbstractAsyncContextManager[object]:
        return self._duties[name]


@asynccontextmanager
async def open_sole_host(options: Options) -> AsyncIterator[SoleHost]:
    async with open_store(options.state_dir) as store:
        subscribers = Subscribers(store, await store.last_seq())
        dispatch = Dispatch()
        dispatch.in_use = await store.posts.any_registered()
        journal = Journal(store, subscribers, dispatch, options.retention)
        async with open_calls(options, store, journal) as calls, background() as tasks:
            await calls.sessions.restore(store)
            host = SoleHost(store, subscribers, journal, calls)
            tasks.start_soon(host.outboxes.keep_logging)
            tasks.start_soon(keep_sweeping, calls.worktrees, store, calls.remove_idle_worktree)
            yield host
            await calls.sessions.drain(options.drain_s)
