"""The journal of one term: its commits pass the fence, and other hosts hear of them."""

from contextlib import suppress

import anyio

from harness.cluster.feed import Feed
from harness.cluster.hints import EVENTS, POSTS, Hints, Wakeup
from harness.cluster.lease import Lease
from harness.errors import HarnessClosed, StoreError
from harness.events import Event, TextDelta
from harness.outbox.dispatch import Dispatch
from harness.outbox.subscriptions import DeltaKind
from harness.sessions.journal import Journal, Publishable
from harness.store.hosts import Delta, LeaseLost, SharedStore
from harness.store.records import Batch, Retention

_DELTAS_EVERY_S = 0.05
_MAX_DELTA_CHARS = 1024 * 1024
"""Of one commit. Other hosts' subscribers miss the rest."""


class SharedDispatch(Dispatch):
    """Consumers on other hosts may wait for the same outbox."""

    def __init__(self, hints: Hints) -> None:
        super().__init__()
        self.in_use = True
        self._hints = hints

    def wake(self) -> None:
        super().wake()
        self._hints.send(POSTS)

    async def keep_waking(self) -> None:
        wakeup = self._hints.wakeups[POSTS] = Wakeup()
        while True:
            # Each waiting consumer asks the store when it is woken.
            await wakeup.wait(max(self._hints.poll_s, 0.25))
            super().wake()


class SharedJournal(Journal):
    travels = True

    def __init__(
        self,
        store: SharedStore,
        feed: Feed,
        dispatch: Dispatch,
        retention: Retention,
        lease: Lease,
        hints: Hints,
    ) -> None:
        super().__init__(store, feed.subscribers, dispatch, retention)
        self._feed = feed
        self._lease = lease
        self._hints = hints
        self._commits = 0
        self._deltas: list[Delta] = []
        """Of the open batch."""
        self._last_deltas: dict[str, Delta] = {}
        self._delta_chars = 0
        self._streaming = Wakeup()

    def delta(self, kind: DeltaKind, session: str, run: str, text: str) -> None:
        super().delta(kind, session, run, text)
        if not self._lease.membership.others or self._delta_chars > _MAX_DELTA_CHARS:
            return
        self._delta_chars += len(text)
        piece = Delta("reasoning", session, run, text, len(self._open.batch.events))
        if kind is TextDelta:
            piece.kind = "text"
        last = self._last_deltas.get(session)
        if last and last.kind == piece.kind:
            last.text += text
            return
        self._deltas.append(piece)
        self._last_deltas[session] = piece
        self._streaming.set()

    def emit(self, event: Event) -> None:
        self._last_deltas.pop(event.session, None)
        super().emit(event)

    async def catch_up(self) -> None:
        try:
            await super().catch_up()
        except HarnessClosed:
            raise LeaseLost("this host left the store before the change was stored") from None
        self._lease.check()

    def fail(self, error: StoreError) -> None:
        """The term ends with its journal, and the next begins from what is stored."""
        self._lease.lose(error)
        super().fail(self._lease.lost or error)

    async def keep_sending_deltas(self) -> None:
        while True:
            await self._streaming.wait()
            await anyio.sleep(_DELTAS_EVERY_S)
            self._work_added.notify()

    def _has_work(self) -> bool:
        return super()._has_work() or bool(self._deltas)

    async def _write(self, batch: Batch) -> None:
        deltas, self._deltas, self._delta_chars = self._deltas, [], 0
        self._last_deltas.clear()
        if not (batch or deltas):
            return
        self._commits += 1
        lease = self._lease
        # The journal publishes the batch before it next awaits, and so before the feed reads on.
        with lease.while_held():
            async with self._feed.turn:
                await lease.retry(lease.hosts.commit, lease.term, self._commits, batch, deltas)
                if batch.events:
                    await lease.retry(self._feed.publish_up_to, (batch.events[0].seq or 1) - 1)
        if lease.membership.others:
            self._hints.send(EVENTS)

    def _publish(self, item: Publishable) -> None:
        if not isinstance(item, tuple):
            self._feed.note(item)
        super()._publish(item)

    async def _prune(self) -> None:
        """It can wait, so its failure is no reason to end the term."""
        with suppress(StoreError), self._lease.while_held():
            await super()._prune()

    def _end_waits(self) -> None:
        """Receipts, subscribers and consumers outlive a term."""
