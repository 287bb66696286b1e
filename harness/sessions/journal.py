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
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, aclosing, asynccontextmanager, nullcontext
from functools import cached_property, partial
from typing import NamedTuple, TypeAlias

import anyio
from msgspec import Struct
from msgspec.json import encode
from msgspec.structs import astuple, replace

from harness import traces
from harness.errors import ConfigError, HarnessClosed, MidturnError, StoreError
from harness.events import (
    ApprovalRequested,
    Attachment,
    DeliveryMade,
    Event,
    Notice,
    OutsideMessage,
    ReceiptChanged,
    Reply,
    RunEnded,
    RunStarted,
)
from harness.log import log_event, log_receipt
from harness.outbox.dispatch import Dispatch
from harness.outbox.subscriptions import DeltaKind, Subscribers
from harness.queue.entry import Entry
from harness.queue.message import Kind, Message, images_are_in_memory, with_image_references
from harness.queue.model import RunKind, State, Unanswered
from harness.queue.text import clip
from harness.receipts import PREVIEW_CHARS, Receipt, describe, work_of
from harness.runtimes.streaming import Items, Page, PagedTranscript, Snapshot
from harness.store.contract import Store
from harness.store.records import (
    TRANSCRIPT_PAGE_BYTES,
    TRANSCRIPT_PAGE_ITEMS,
    Activity,
    Batch,
    Edit,
    Forgotten,
    HeldThread,
    HistoryChange,
    HistoryCopy,
    HistoryItem,
    MessageChange,
    MovedMark,
    Pruned,
    Retention,
    SessionRecord,
    TranscriptChange,
    TranscriptPage,
    one_page,
)
from protocol.tasks import Signal, background, foreign_code

Key: TypeAlias = tuple[str, str]
"""A session and a message id."""
_CLOSE_WAIT_S = 30
_MAX_COMMIT_CHARS = 8 * 1024 * 1024
"""Of the new messages in one commit. The message that passes it is the commit's last."""
_MAX_SEARCHED_THREADS = 16
"""How many of a session's newest threads are searched for work. Each costs a slow query."""
_MAX_LEFT_THREADS = 100
"""Of how many threads that a session has left it remembers what is unanswered there."""
_MAX_MOVED_MARKS = 100
"""At how many runs that were taken out of the history a session can still be forked."""
_TITLE_CHARS = 100
_PRUNE_EVERY_S = 3600
_PRUNE_EVERY_EVENTS = (256, 2000)
"""The least and the most. Between them, it is a fiftieth of the events that are kept."""

log = logging.getLogger("midturn")
_NOT_CONVERSATION = (State.HANDLED, State.REJECTED)
_ACTIVITY = frozenset({Reply, ApprovalRequested, RunEnded, OutsideMessage, Notice})
"""With a message that arrives, these move a session to the top of a list."""


class _OpenReceipt(Struct):
    receipt: Receipt
    latest: ReceiptChanged
    arrival: ReceiptChanged
    message: Message


class OpenReceipts:
    """The receipts of the messages whose outcome is not committed yet.

    A `Receipt` here shows what is committed, and `latest` what is about to be. It leaves only once
    its outcome is in the store, so a lookup that misses here can trust the store.
    """

    def __init__(self) -> None:
        self._open: dict[Key, _OpenReceipt] = {}

    def __contains__(self, key: Key) -> bool:
        return key in self._open

    def get(self, key: Key) -> Receipt | None:
        if key not in self._open:
            return None
        return self._open[key].receipt

    def add(self, message: Message, latest: ReceiptChanged, arrival: ReceiptChanged) -> None:
        self._open[latest.session, latest.id] = _OpenReceipt(
            Receipt(latest), latest, arrival, message
        )

    def arrival(self, key: Key) -> ReceiptChanged | None:
        """The message's first receipt."""
        if key not in self._open:
            return None
        return self._open[key].arrival

    def message_and_arrival(self, key: Key) -> tuple[Message, ReceiptChanged] | None:
        if key not in self._open:
            return None
        return self._open[key].message, self._open[key].arrival

    def replace_message(self, message: Message) -> None:
        """Swap in another form of the same message, without counting that as an edit."""
        known = self._open.get((message.session, message.id))
        if known:
            known.message = message

    def is_new(self, message: Message) -> bool:
        """Whether it has just come, or been edited."""
        known = self._open.get((message.session, message.id))
        return known is None or known.message is not message

    def describe(self, entry: Entry) -> tuple[ReceiptChanged | None, bool]:
        """The entry's latest receipt, and whether it has changed. A summary has none."""
        message = entry.message
        if message.kind is Kind.SUMMARY:
            return None, False
        known = self._open.get((message.session, message.id))
        if known is None:
            receipt = describe(entry)
            self.add(message, receipt, receipt)
            return receipt, True
        was = known.latest.state, known.latest.fallback, known.latest.redelivered
        if was == (entry.state, entry.fallback, entry.redelivered) and known.message is message:
            return known.latest, False
        known.latest, known.message = describe(entry), message
        return known.latest, True

    def show(self, committed: ReceiptChanged) -> None:
        key = committed.session, committed.id
        receipt = self._open[key].receipt
        if receipt.snapshot() is committed:
            log_receipt(committed, None)
        else:
            log_receipt(committed, receipt.snapshot())
        receipt._update(committed)
        if committed.state.final:
            del self._open[key]

    def drop(self, sessions: set[str]) -> None:
        """Drop the receipts of sessions that another host goes on with."""
        if sessions:
            self._open = {key: each for key, each in self._open.items() if key[0] not in sessions}

    def give_up(self, error: MidturnError) -> None:
        for known in self._open.values():
            known.receipt._update(known.receipt.snapshot(), error)


class _Delta(NamedTuple):
    kind: DeltaKind
    session: str
    run: str
    text: str


Publishable: TypeAlias = Event | _Delta


class _Commit:
    def __init__(self) -> None:
        self.batch = Batch()
        self.to_publish: list[Publishable] = []
        self.is_stored = False
        self.done: anyio.Event | None = None
        """Set when it is stored, or never will be."""
        self.message_chars = 0
        self.with_images: list[Entry] = []


class Journal:
    """Collects the changes of all sessions, commits them in batches, and then publishes them."""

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
        self._work_added = Signal()
        # Shielded, so that a cancelled harness still stores how its runs ended.
        self._writer = anyio.CancelScope(shield=True)
        self._events_to_prune = 0
        self._prune_at = 0.0

    # Writing

    async def wait_for_room(self) -> None:
        """Wait while the open batch is large. Record the new message before the next await."""
        while self._open.message_chars >= _MAX_COMMIT_CHARS and self._pending():
            await self.catch_up()

    def record(self, entry: Entry) -> None:
        """Store a message's progress, and announce its receipt if that has changed."""
        key = entry.message.session, entry.message.id
        is_new = self.receipts.is_new(entry.message)
        receipt, changed = self.receipts.describe(entry)
        if receipt and changed:
            self.emit(receipt)
            if is_new and receipt.state is not State.REJECTED:
                self._activity(receipt.session).at = receipt.at
        if entry.outcome or self._store.durable:
            if is_new and not entry.outcome:
                self._open.message_chars += entry.message.chars
                if images_are_in_memory(entry.message.images):
                    self._open.with_images.append(entry)
            earlier = self._open.batch.messages.get(key)
            is_new = is_new or (earlier is not None and earlier.is_new)
            arrival = self.receipts.arrival(key)
            self._open.batch.messages[key] = MessageChange(replace(entry), receipt, is_new, arrival)
            if entry.outcome and arrival and self._retention.history_s:
                self._open.batch.history += filter(None, [message_in_history(entry, arrival)])
            self._work_added.notify()

    def emit(self, event: Event) -> None:
        event.at = time.time()
        self._open.batch.events.append(event)
        self._open.to_publish.append(event)
        if type(event) in _ACTIVITY:
            self._activity(event.session).at = event.at
        if self._retention.history_s:
            self._keep_texts(event)
        self._work_added.notify()

    def _keep_texts(self, event: Event) -> None:
        if type(event) is Reply:
            self._open.batch.history.append(_reply_in_history(event))
        elif type(event) is OutsideMessage:
            self._open.batch.history.append(_outside_message_in_history(event))
            self._offer_title(event.session, event.text)
        elif type(event) is DeliveryMade:
            # Not on arrival, since a message that waits may still be edited or cancelled.
            for message_id in event.messages:
                found = self.receipts.message_and_arrival((event.session, message_id))
                if found and found[0].kind is Kind.CHAT:
                    self._offer_title(event.session, found[0].text)

    def _activity(self, session: str) -> Activity:
        return self._open.batch.activity.setdefault(session, Activity())

    def _offer_title(self, session: str, text: str) -> None:
        activity = self._activity(session)
        if activity.title is None:
            activity.title = clip(" ".join(text[:PREVIEW_CHARS].split()), _TITLE_CHARS) or None

    def drop_title(self, session: str) -> None:
        """Let the session's next message name it. Save the session's record with this."""
        activity = self._activity(session)
        activity.drops_title, activity.title = True, None

    def delta(self, kind: DeltaKind, session: str, run: str, text: str) -> None:
        """Deltas are not stored, but they must not pass an event that is still being written."""
        if self._writing is None and not self._open.to_publish:
            self._subscribers.publish_delta(kind, session, run, text)
        else:
            self._open.to_publish.append(_Delta(kind, session, run, text))

    def mark_undo(self, session: str, run: str, text: str, by: str | None) -> None:
        """Add the mark of an undo to the history. Its place there is that of its notice."""
        notice = Notice(session=session, run=run, code="undone", text=text)
        self.emit(notice)
        if self._retention.history_s:
            item = HistoryItem(kind="undo", text=text, run=run, sender=by)
            self._open.batch.history.append(HistoryChange(item, notice))

    def save_session(self, session: str, record: SessionRecord) -> None:
        self._open.batch.sessions[session] = replace(record)
        self._work_added.notify()

    def change_transcript(self, change: TranscriptChange) -> None:
        self._open.batch.transcripts.append(change)
        self._work_added.notify()

    def save_attachment(self, session: str, attachment_id: str, data: bytes) -> None:
        self._open.batch.attachments[session, attachment_id] = data
        # These are large, so their bound cannot wait for the next round of events.
        self._events_to_prune = 0

    def copy_history(self, copy: HistoryCopy) -> None:
        self._open.batch.history_copies.append(copy)
        self._activity(copy.to).at = time.time()

    def save_thread(self, session: str, thread: HeldThread) -> None:
        """Note that the session has had this thread. Save the session's record with it."""
        self._open.batch.threads.append((session, thread))

    def forget(self, forgotten: Forgotten) -> None:
        """Delete a session. Nothing of it may be uncommitted, and an event must come with it."""
        self._open.batch.forgotten.append(forgotten)

    def hand_over(self, sessions: set[str]) -> None:
        """Leave these sessions to another host. Nothing of theirs may be uncommitted."""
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
        """As `flush`, but without yielding if there is nothing to wait for."""
        commit = self._pending()
        if commit and not self._writer.cancel_called:
            commit.done = commit.done or anyio.Event()
            await commit.done.wait()
        if self.failure:
            raise self.failure
        if commit and not commit.is_stored:
            raise HarnessClosed("the harness closed before the change was stored")

    def fail(self, error: StoreError) -> None:
        """Stop storing for good. The sessions then stop their runs."""
        self.failure = self.failure or error
        self.failed.set()
        self._writer.deadline = anyio.current_time() + 1
        self._work_added.notify()

    # Reading, with what is not committed yet

    async def receipt(self, session: str, message_id: str) -> Receipt | None:
        """Find a receipt, which may not be committed yet. Flush before showing it to anyone."""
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

    async def left_threads(self, session: str) -> list[str]:
        """The newest of the threads that the session has had, and that no session goes on in."""
        await self.flush()
        threads = (await self._store.threads(session))[:_MAX_SEARCHED_THREADS]
        return [it.thread for it in threads if await self._store.session_of(it.thread) is None]

    async def transcript(self, session: str, after: int) -> TranscriptPage:
        """Read one page of a transcript. Flush before the first."""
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
                changes.append(message_in_history(entry, arrival))
        await self.flush()
        stored = await self._store.history(session, after, limit)
        return _merge_history(stored, [each.dated() for each in changes if each], after, limit)

    # The writer

    def _pending(self) -> _Commit | None:
        if self._open.batch:
            return self._open
        return self._writing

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
                await self._work_added.wait()

    def _has_work(self) -> bool:
        return bool(self._open.batch or self._open.to_publish)

    async def _commit(self) -> None:
        commit = self._writing = self._open
        self._open = _Commit()
        self.dispatch.add_posts(commit.batch)
        await self._write(commit.batch)
        self._writing, commit.is_stored = None, True
        for entry in commit.with_images:
            entry.message = with_image_references(entry.message)
            self.receipts.replace_message(entry.message)
        if commit.done:
            # First, so that a steer is on its way before the subscribers have their turn.
            commit.done.set()
        for item in commit.to_publish:
            self._publish(item)
        self.dispatch.committed(commit.batch)
        self._events_to_prune -= len(commit.batch.events)
        if self._events_to_prune < 0 or anyio.current_time() >= self._prune_at:
            await self._prune()

    async def _write(self, batch: Batch) -> None:
        if batch:
            await self._store.commit(batch)

    def _publish(self, item: Publishable) -> None:
        if isinstance(item, _Delta):
            self._subscribers.publish_delta(*item)
            return
        if self.spans:
            self.spans.note(item)
        if isinstance(item, ReceiptChanged):
            self.receipts.show(item)
        else:
            log_event(item)
        self._subscribers.publish(item)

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


@asynccontextmanager
async def writing(journal: Journal) -> AsyncIterator[None]:
    """Run the journal's writer. Leaving commits what is left, and ends every wait for it."""
    async with background() as tasks:
        tasks.start_soon(journal._keep_writing)
        try:
            yield
        finally:
            journal._writer.deadline = anyio.current_time() + _CLOSE_WAIT_S
            journal._work_added.notify()


# One session's part


class SessionJournal:
    """One session's view of the journal, with that session's record."""

    def __init__(self, journal: Journal, key: str, stored: SessionRecord | None) -> None:
        self.key = key
        self.record = stored or SessionRecord()
        """Change it through `update`."""
        self.travels = journal.travels
        self.store = journal._store
        self.delta = journal.delta
        self.flush = journal.catch_up
        self.record_entry = journal.record
        self._journal = journal
        self._transcript: StoredTranscript | None = None
        self.is_stored = stored is not None

    def update(self, **fields: object) -> None:
        for name, value in fields.items():
            setattr(self.record, name, value)
        self.is_stored = True
        self._journal.save_session(self.key, self.record)

    def note_thread(self, thread: str | None) -> None:
        """Note the thread with its runtime, so that `forget` can have it deleted."""
        if thread:
            self._journal.save_thread(self.key, HeldThread(thread, self.record.held_by))
            self.update()

    def move_to_thread(self, thread: str | None, cut_at: str | None = None) -> None:
        """`thread` is a new one, or a copy of the session's own up to the mark `cut_at`."""
        self.note_thread(self.record.thread)  # An earlier release may have stored the record.
        self.note_thread(thread)
        owed = self.record.unanswered_in_copy(thread, cut_at) | self.record.unanswered
        owed.pop("", None)  # A conversation with no name cannot be returned to.
        if thread and self.record.thread is None:
            owed.pop(thread, None)  # It is a new one, even if its runtime has used the name before.
        self.update(thread=thread, unanswered=owed)

    @property
    def unanswered(self) -> tuple[Unanswered, ...]:
        """What must leave the history of the session's thread."""
        return self.record.unanswered.get(self.record.thread or "", ())

    def set_unanswered(self, deliveries: tuple[Unanswered, ...]) -> None:
        thread = self.record.thread or ""
        others = [each for each in self.record.unanswered.items() if each[0] != thread]
        owed = dict(others[-_MAX_LEFT_THREADS:])
        if deliveries:
            owed[thread] = deliveries
        self.update(unanswered=owed)

    def move_marks(self, places: Mapping[str, str]) -> None:
        moved = dict(self.record.moved_marks)
        for mark, place in places.items():
            moved[mark] = MovedMark(place, self.record.thread, self.unanswered)
        self.update(moved_marks=dict(list(moved.items())[-_MAX_MOVED_MARKS:]))

    def start_conversation(self) -> None:
        """Leave the thread and the transcript behind, so that the next run begins afresh."""
        self.move_to_thread(None)
        self.update(fresh=False, checkpoints=())
        self._journal.drop_title(self.key)
        self.transcript().replace([])

    def ensure_stored(self) -> None:
        if not self.is_stored:
            self.update()

    def emit(self, event: Event) -> None:
        event.session, event.run = self.key, self.record.run
        self._journal.emit(event)

    def run_started(self, kind: RunKind, provider_name: str) -> None:
        """Emit `run.started` for the run in the record. `provider_name` is for its span."""
        if self._journal.spans and self.record.run:
            self._journal.spans.expect_run(self.key, self.record.run, provider_name)
        self.emit(RunStarted(kind=kind))

    def mark_undo(self, run: str, text: str, by: str | None) -> None:
        self._journal.mark_undo(self.key, run, text, by)

    def attach(self, event: Attachment, data: bytes) -> None:
        self._journal.save_attachment(self.key, event.id, data)
        self.emit(event)

    def in_span(self, run_id: str, tool: str | None = None) -> AbstractContextManager[object]:
        """Spans that begin in this block belong to the run's, or the tool's. Flush first."""
        if self._journal.spans is None:
            return nullcontext()
        return self._journal.spans.within(self.key, run_id, tool)

    async def images(self, message_id: str) -> tuple[str, ...]:
        return await self._journal.images(self.key, message_id)

    async def left_threads(self) -> list[str]:
        return await self._journal.left_threads(self.key)

    def transcript(self) -> "StoredTranscript":
        if self._transcript is None:
            self._transcript = StoredTranscript(self._journal, self.key)
        return self._transcript


class StoredTranscript(PagedTranscript):
    """Implements `harness.runtimes.Transcript`."""

    def __init__(self, journal: Journal, session: str) -> None:
        self._journal = journal
        self._session = session
        self._replacements = 0
        """A reader of several pages tells by this count that they no longer belong together."""

    async def load(self) -> list[bytes]:
        return [item async for item in await self.snapshot()]

    def append(self, *items: bytes) -> None:
        self._change(Edit.APPEND, items)

    def replace(self, items: Sequence[bytes]) -> None:
        self._change(Edit.REPLACE, items)

    async def flush(self) -> None:
        await self._journal.flush()

    async def snapshot(self) -> Snapshot:
        replacements = self._replacements
        await self._journal.flush()
        first = await self._journal.transcript(self._session, 0)

        def up_to_the_end(stored: TranscriptPage) -> Page:
            items = [item for position, item in stored.items.items() if position <= first.end]
            last = max(stored.items, default=first.end)
            if last >= first.end:
                return Page(items)
            return Page(items, partial(read_after, last))

        async def read_after(position: int) -> Page:
            await anyio.lowlevel.checkpoint()  # A store in memory would never yield.
            stored = await self._journal.transcript(self._session, position)
            if self._replacements != replacements or not stored.items:
                raise ConfigError("the conversation was rewritten while it was read; try again")
            return up_to_the_end(stored)

        return Snapshot(up_to_the_end(first))

    async def rewrite(self, items: Items) -> None:
        async with self.draft(items) as adopt:
            adopt()

    @asynccontextmanager
    async def draft(self, items: Items) -> AsyncIterator[Callable[[], None]]:
        """Store the items out of sight, a page to a commit, and give a function that adopts them.

        Adopting is one small change, so it is committed with whatever else is changed just then.
        """
        async with aclosing(items), self._drafting:
            self._change(Edit.DROP_DRAFT)  # A host that died may have left one.
            try:
                await self._write_draft(items)
                yield partial(self._change, Edit.ADOPT_DRAFT)
            finally:
                self._change(Edit.DROP_DRAFT)

    @cached_property
    def _drafting(self) -> anyio.Lock:
        return anyio.Lock()

    async def _write_draft(self, items: Items) -> None:
        page: list[bytes] = []
        size = 0
        async for item in items:
            page.append(item)
            size += len(item)
            if size >= TRANSCRIPT_PAGE_BYTES or len(page) == TRANSCRIPT_PAGE_ITEMS:
                self._change(Edit.ADD_TO_DRAFT, page)
                page, size = [], 0
                await self._journal.flush()
        self._change(Edit.ADD_TO_DRAFT, page)

    def _change(self, edit: Edit, items: Sequence[bytes] = ()) -> None:
        # Here it fails the runtime's own call. In a commit, it would fail every session.
        checked = tuple(map(_as_bytes, items))
        if edit in (Edit.REPLACE, Edit.ADOPT_DRAFT):
            self._replacements += 1
        self._journal.change_transcript(TranscriptChange(self._session, edit, checked))


def _as_bytes(item: bytes) -> bytes:
    """Copy an item only if it is not `bytes`. Raises `TypeError` unless it is a buffer."""
    if type(item) is bytes:
        return item
    return memoryview(item).tobytes()


# What goes into the history


def message_in_history(entry: Entry, arrival: ReceiptChanged) -> HistoryChange | None:
    """Make a message's row in the history. `arrival` is its first receipt.

    Commands and rejected messages get none.
    """
    message = entry.message
    if entry.state in _NOT_CONVERSATION:
        return None
    item = HistoryItem(
        kind="message",
        text=message.text,
        id=message.id,
        sender=message.sender,
        role=message.role,
        state=entry.state,
        run=entry.run,
        files=tuple(file.name for file in message.files),
        images=len(message.images),
        edited_by=message.edited_by,
        editor_role=message.editor_role,
        work=work_of(message),
        context=message.context,
    )
    change = HistoryChange(item, arrival, entry.mark)
    if entry.state is State.FAILED:
        change.failed = message
    return change


def _outside_message_in_history(event: OutsideMessage) -> HistoryChange:
    """Readers expect a message to have a state. This one is final, and claims no answer."""
    item = HistoryItem(
        kind="message", text=event.text, id=event.id, state=State.HANDLED, run=event.run
    )
    return HistoryChange(item, event)


def _reply_in_history(reply: Reply) -> HistoryChange:
    answers = tuple(message.id for message in reply.messages)
    return HistoryChange(
        HistoryItem(kind="reply", text=reply.text, run=reply.run, answers=answers), reply
    )


def _merge_history(
    stored: list[HistoryItem], unsettled: list[HistoryItem], after: int, limit: int
) -> list[HistoryItem]:
    """A message that was settled while the store was read is in both, and the store's is newer.

    It is measured as the store measures, so it never goes on past a stored page that is full.
    """
    by_seq = {item.seq: item for item in (*unsettled, *stored) if item.seq > after}
    items = (by_seq[seq] for seq in sorted(by_seq)[:limit])
    return one_page(items, lambda item: len(encode(item)))
