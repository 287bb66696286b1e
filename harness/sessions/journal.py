"""Store first, tell afterwards.

- Every change joins the open batch, and wakes the one task that commits. What is changed between
  two awaits is therefore committed together, and concurrent writers share a commit.
- Events and receipts are published only once their batch is committed, so nobody learns of
  something that a crash could undo. Whoever is about to act on a change awaits `flush` first.
- A waiter is told that its batch is stored only if the store said so. Whatever else ends the
  writer is a failure, be it an exception of any kind or a cancellation.
- A failure is final: memory and store now differ, and only a restart can reconcile them.
"""

import logging
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple, TypeAlias

import anyio
from msgspec.structs import astuple, replace

from harness import traces
from harness.errors import HarnessClosed, StoreError
from harness.events import Event, ReceiptChanged, Reply
from harness.outbox.dispatch import Dispatch
from harness.outbox.log import log_event
from harness.outbox.subscriptions import DeltaKind, Subscribers
from harness.queue import images
from harness.queue.entry import Entry
from harness.queue.message import Message
from harness.receipts import Receipt
from harness.sessions import history
from harness.sessions.open_receipts import OpenReceipts
from harness.store.contract import Store
from harness.store.records import (
    Batch,
    Forgotten,
    HeldThread,
    HistoryCopy,
    HistoryItem,
    MessageChange,
    Pruned,
    Retention,
    SessionRecord,
    TranscriptChange,
    TranscriptPage,
)
from protocol.tasks import background, foreign_code

_CLOSE_WAIT_S = 30
_MAX_COMMIT_CHARS = 8 * 1024 * 1024
"""Of the new messages in one commit. The message that passes it is the commit's last."""
_PRUNE_EVERY_S = 3600
_PRUNE_EVERY_EVENTS = (256, 2000)
"""The least and the most. Between them, it is a fiftieth of the events that are kept."""

log = logging.getLogger("midturn")


class _Delta(NamedTuple):
    kind: DeltaKind
    session: str
    run: str
    text: str


News: TypeAlias = Event | _Delta


class _Commit:
    def __init__(self) -> None:
        self.batch = Batch()
        self.news: list[News] = []
        self.is_stored = False
        self.done: anyio.Event | None = None
        """Set when it is stored, or never will be."""
        self.message_chars = 0
        self.with_images: list[Entry] = []


class Journal:
    travels = False
    """Whether other hosts share the store, so that a session may move to one of them."""

    def __init__(
        self, store: Store, subscribers: Subscribers, dispatch: Dispatch, retention: Retention
    ) -> None:
        self.receipts = OpenReceipts()
        self.spans = traces.make_spans(self.receipts.message_and_arrival)
        self.dispatch = dispatch
        self.failure: StoreError | None = None
        self.failed = anyio.Event()
        self._store = store
        self._subscribers = subscribers
        self._retention = retention
        self._open = _Commit()
        self._writing: _Commit | None = None
        self._work: anyio.Event | None = None
        """Set while the writer sleeps."""
        # Shielded, so that a cancelled harness still stores how its runs ended.
        self._writer = anyio.CancelScope(shield=True)
        self._events_to_prune = 0
        self._prune_at = 0.0

    # Writing

    async def wait_for_room(self) -> None:
        """Keeps commits small. Record the new message before the next await."""
        while self._open.message_chars >= _MAX_COMMIT_CHARS and self._pending():
            await self.catch_up()

    def record(self, entry: Entry) -> None:
        """Store a message's progress, and announce its receipt if that has changed."""
        key = entry.message.session, entry.message.id
        is_new = self.receipts.is_new(entry.message)
        receipt, changed = self.receipts.describe(entry)
        if receipt and changed:
            self.emit(receipt)
        if entry.outcome or self._store.durable:
            if is_new and not entry.outcome:
                self._open.message_chars += _chars(entry.message)
                if images.are_in_memory(entry.message.images):
                    self._open.with_images.append(entry)
            earlier = self._open.batch.messages.get(key)
            is_new = is_new or (earlier is not None and earlier.is_new)
            arrival = self.receipts.arrival(key)
            self._open.batch.messages[key] = MessageChange(replace(entry), receipt, is_new, arrival)
            if entry.outcome and arrival and self._retention.history_s:
                self._open.batch.history += filter(None, [history.of_message(entry, arrival)])
            self._wake_writer()

    def emit(self, event: Event) -> None:
        event.at = time.time()
        self._open.batch.events.append(event)
        self._open.news.append(event)
        if type(event) is Reply and self._retention.history_s:
            self._open.batch.history.append(history.of_reply(event))
        self._wake_writer()

    def delta(self, kind: DeltaKind, session: str, run: str, text: str) -> None:
        """Deltas are not stored, but they must not pass an event that is still being written."""
        if self._writing is None and not self._open.news:
            self._subscribers.publish_delta(kind, session, run, text)
        else:
            self._open.news.append(_Delta(kind, session, run, text))

    def save_session(self, session: str, record: SessionRecord) -> None:
        self._open.batch.sessions[session] = replace(record)
        self._wake_writer()

    def change_transcript(self, change: TranscriptChange) -> None:
        self._open.batch.transcripts.append(change)
        self._wake_writer()

    def save_attachment(self, session: str, attachment_id: str, data: bytes) -> None:
        self._open.batch.attachments[session, attachment_id] = data
        # These are large, so their bound cannot wait for the next round of events.
        self._events_to_prune = 0

    def copy_history(self, copy: HistoryCopy) -> None:
        self._open.batch.history_copies.append(copy)

    def save_thread(self, session: str, thread: HeldThread) -> None:
        """Save the session's record with it."""
        self._open.batch.threads.append((session, thread))

    def forget(self, forgotten: Forgotten) -> None:
        """Call it with nothing of the session uncommitted, and emit an event with it."""
        self._open.batch.forgotten.append(forgotten)

    def hand_over(self, sessions: set[str]) -> None:
        """Another host goes on with their messages. Call it with nothing of theirs uncommitted."""
        self.receipts.drop(sessions)
        if self.spans and sessions:
            self.spans.leave(sessions)

    async def flush(self) -> None:
        """Return once everything so far is committed and published.

        Raises `StoreError`, and `HarnessClosed` for a change that came after the last commit.
        It always yields, so that a caller who polls cannot starve the rest.
        """
        if self._pending() is None or self._writer.cancel_called:
            await anyio.lowlevel.checkpoint()
        await self.catch_up()

    async def catch_up(self) -> None:
        """The same, without a pause if there is nothing to wait for."""
        commit = self._pending()
        if commit and not self._writer.cancel_called:
            commit.done = commit.done or anyio.Event()
            await commit.done.wait()
        if self.failure:
            raise self.failure
        if commit and not commit.is_stored:
            raise HarnessClosed("the harness closed before the change was stored")

    def fail(self, error: StoreError) -> None:
        """Nothing more is stored, and the sessions stop their runs."""
        self.failure = self.failure or error
        self.failed.set()
        self._writer.deadline = anyio.current_time() + 1
        self._wake_writer()

    # Reading, with what is not committed yet

    async def receipt(self, session: str, message_id: str) -> Receipt | None:
        """Flush before showing it to anyone."""
        key = session, message_id
        if key not in self.receipts:
            stored = await self._store.receipt(*key)
            if stored and not stored.state.final and key not in self.receipts:
                # The message came, and got its outcome, during that read.
                stored = await self._store.receipt(*key)
            if stored and key not in self.receipts:
                return Receipt(stored)
        return self.receipts.get(key)

    async def session(self, session: str) -> SessionRecord | None:
        for commit in (self._open, self._writing):
            if commit and session in commit.batch.sessions:
                return replace(commit.batch.sessions[session])
        return await self._store.session(session)

    async def images(self, session: str, message_id: str) -> tuple[str, ...]:
        return await self._store.images(session, message_id)

    async def transcript(self, session: str, after: int) -> TranscriptPage:
        """Flush before the first page."""
        return await self._store.transcript(session, after)

    async def history(
        self, session: str, unsettled: list[Entry], after: int, limit: int
    ) -> list[HistoryItem]:
        if not self._retention.history_s:
            return []
        changes = []
        for entry in unsettled:
            arrival = self.receipts.arrival((session, entry.id))
            if arrival:
                changes.append(history.of_message(entry, arrival))
        await self.flush()
        stored = await self._store.history(session, after, limit)
        return history.merged(stored, [each.dated() for each in changes if each], after, limit)

    # The writer

    def _pending(self) -> _Commit | None:
        if self._open.batch:
            return self._open
        return self._writing

    def _wake_writer(self) -> None:
        if self._work:
            self._work.set()
            self._work = None

    async def _keep_writing(self) -> None:
        try:
            with self._writer, foreign_code():
                await self._write_until_closed()
            if self._writer.cancelled_caught:
                raise StoreError(f"the store did not take its last changes in {_CLOSE_WAIT_S} s")
        except StoreError as error:
            log.error("the store has failed: %s", error)
            self.fail(error)
        except BaseException as error:
            self.fail(StoreError(f"a commit was cut short by {type(error).__name__}"))
            log.exception("the store has failed: %s", self.failure)
            if not isinstance(error, Exception):
                raise
        finally:
            self._writer.cancel()
            self._end_waits()
            if self.spans:
                self.spans.leave()
            for commit in (self._writing, self._open):
                if commit and commit.done:
                    commit.done.set()

    def _end_waits(self) -> None:
        kept = HarnessClosed("the harness closed; the message is kept for its next start")
        self.receipts.give_up(self.failure or kept)
        self._subscribers.close(self.failure)
        self.dispatch.close(self.failure)

    async def _write_until_closed(self) -> None:
        while True:
            if self._has_work():
                await self._commit()
            elif self._writer.deadline < math.inf:
                return
            else:
                self._work = anyio.Event()
                await self._work.wait()

    def _has_work(self) -> bool:
        return bool(self._open.batch or self._open.news)

    async def _commit(self) -> None:
        commit = self._writing = self._open
        self._open = _Commit()
        self.dispatch.add_posts(commit.batch)
        await self._write(commit.batch)
        self._writing, commit.is_stored = None, True
        for entry in commit.with_images:
            entry.message = images.left_in_store(entry.message)
            self.receipts.replace_message(entry.message)
        if commit.done:
            # First, so that a steer is on its way before the subscribers have their turn.
            commit.done.set()
        for news in commit.news:
            self._publish(news)
        self.dispatch.committed(commit.batch)
        self._events_to_prune -= len(commit.batch.events)
        if self._events_to_prune < 0 or anyio.current_time() >= self._prune_at:
            await self._prune()

    async def _write(self, batch: Batch) -> None:
        if batch:
            await self._store.commit(batch)

    def _publish(self, news: News) -> None:
        if isinstance(news, _Delta):
            self._subscribers.publish_delta(*news)
            return
        if self.spans:
            self.spans.note(news)
        if isinstance(news, ReceiptChanged):
            self.receipts.show(news)
        else:
            log_event(news)
        self._subscribers.publish(news)

    async def _prune(self) -> None:
        least, most = _PRUNE_EVERY_EVENTS
        self._events_to_prune = min(max(least, self._retention.events // 50), most)
        self._prune_at = anyio.current_time() + _PRUNE_EVERY_S
        pruned = await self._store.prune(self._retention)
        if pruned != Pruned():
            text = (
                "pruned %d events, %d receipts, %d idle sessions, %d attachments, %d old texts "
                "and %d posts"
            )
            log.info(text, *astuple(pruned))
        if await self._store.sweep():
            self._events_to_prune = -1  # It goes on after the next commit.


def _chars(message: Message) -> int:
    return len(message.text) + sum(map(len, message.images))


@asynccontextmanager
async def writing(journal: Journal) -> AsyncIterator[None]:
    """Leaving commits what is left, and then ends every subscription and every wait."""
    async with background() as tasks:
        tasks.start_soon(journal._keep_writing)
        try:
            yield
        finally:
            journal._writer.deadline = anyio.current_time() + _CLOSE_WAIT_S
            journal._wake_writer()
