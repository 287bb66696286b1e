"""Store first, tell afterwards.

Every change joins the open batch. Events and receipts are published only once their batch has been
committed, so nobody learns of something that a crash could undo. While one batch is being written
on a worker thread the next one fills, which is how concurrent writers share a commit.

A failed commit is final: memory and disk now differ, and only a restart can reconcile them.
"""

import logging
import time
from collections.abc import Callable, Sequence

import anyio
import msgspec
from msgspec.json import encode

from harness.errors import HarnessClosed, MidturnError, StoreError
from harness.events import Event, ReceiptChanged
from harness.outbox.subscriptions import Bus, DeltaKind
from harness.queue.entry import Entry, Kind
from harness.receipts import Receipt, describe
from harness.store.records import Batch, MessageRow, SessionRecord
from harness.store.sqlite import Store

log = logging.getLogger("midturn")


class _Commit:
    def __init__(self) -> None:
        self.batch = Batch()
        self.news: list[Event | tuple[DeltaKind, str, str, str]] = []
        self.done: anyio.Event | None = None


class _Tracked(msgspec.Struct):
    """A message that has no committed outcome yet."""

    receipt: Receipt
    shown: tuple[object, ...]
    stored: bytes | None


def _shown(entry: Entry) -> tuple[object, ...]:
    return entry.state, entry.fallback, entry.redelivered


class Journal:
    def __init__(
        self, store: Store, *, durable: bool, keep_events: int, on_failure: Callable[[], None]
    ) -> None:
        self.store = store
        self.bus = Bus(store)
        self.failure: StoreError | None = None
        self._durable = durable
        self._keep_events = keep_events
        self._on_failure = on_failure
        self._seq = store.seq_range()[1]
        self._open = _Commit()
        self._writing: _Commit | None = None
        self._work = anyio.Event()
        self._thread = anyio.CapacityLimiter(1)
        self._tracked: dict[tuple[str, str], _Tracked] = {}

    def receipt(self, session: str, message_id: str) -> Receipt | None:
        if tracked := self._tracked.get((session, message_id)):
            return tracked.receipt
        stored = self.store.receipt(session, message_id)
        return Receipt(stored) if stored else None

    def session(self, session: str) -> SessionRecord | None:
        for commit in (self._open, self._writing):
            if commit and (data := commit.batch.sessions.get(session)):
                return msgspec.json.decode(data, type=SessionRecord)
        return self.store.session(session)

    def adopt(self, entry: Entry) -> None:
        """Follow an entry that an earlier process stored."""
        key = entry.message.session, entry.id
        if stored := self.store.receipt(*key):
            self._tracked[key] = _Tracked(Receipt(stored), _shown(entry), encode(stored))

    def record(self, entry: Entry) -> None:
        """Store an entry, and announce its receipt if that has changed."""
        key = entry.message.session, entry.id
        tracked = self._tracked.get(key)
        first = tracked is None
        if entry.kind is not Kind.SUMMARY and not (tracked and tracked.shown == _shown(entry)):
            event = describe(entry)
            tracked = self._tracked[key] = _Tracked(
                tracked.receipt if tracked else Receipt(event), _shown(entry), self.emit(event)
            )
        row = MessageRow(tracked.stored if tracked else None, None, self._seq)
        if not entry.outcome:
            if not self._durable:
                return
            row.progress = encode(msgspec.structs.replace(entry, message=None))
            earlier = self._open.batch.messages.get(key)
            row.body = encode(entry.message) if first else earlier.body if earlier else None
        self._open.batch.messages[key] = row

    def emit(self, event: Event) -> bytes:
        self._seq += 1
        event.seq, event.at = self._seq, time.time()
        data = encode(event)
        self._open.batch.events.append((self._seq, event.session, data))
        self._open.news.append(event)
        return data

    def delta(self, kind: DeltaKind, session: str, run: str, text: str) -> None:
        """Deltas are not stored, but they must not pass an event that is still being written."""
        if self._writing is None and not self._open.news:
            self.bus.publish_delta(kind, session, run, text)
        else:
            self._open.news.append((kind, session, run, text))

    def save_session(self, session: str, record: SessionRecord) -> None:
        self._open.batch.sessions[session] = encode(record)

    def write_transcript(self, session: str, items: Sequence[bytes], *, replace: bool) -> None:
        if replace:
            self._open.batch.transcripts.append((session, None))
        self._open.batch.transcripts.extend((session, item) for item in items)

    def commit_soon(self) -> None:
        if self._durable:
            self._work.set()
        else:
            self.commit_now()

    def commit_now(self) -> None:
        """Write on this thread: for memory, and for the last batch after `keep_writing`."""
        commit, self._open = self._open, _Commit()
        self._announce(commit, self._write(commit.batch) if commit.batch else None)

    async def flush(self) -> None:
        """Return once everything so far is committed and published. Raises `StoreError`."""
        self.commit_soon()
        commit = self._open if self._open.batch else self._writing
        if commit and not self.failure:
            commit.done = commit.done or anyio.Event()
            await commit.done.wait()
        if self.failure:
            raise self.failure

    async def keep_writing(self) -> None:
        while True:
            await self._work.wait()
            self._work = anyio.Event()
            with anyio.CancelScope(shield=True):
                commit = self._writing = self._open
                self._open, error = _Commit(), None
                if commit.batch:
                    error = await anyio.to_thread.run_sync(
                        self._write, commit.batch, limiter=self._thread
                    )
                self._writing = None
                self._announce(commit, error)
                if self._open.news:
                    self._work.set()

    def close(self) -> None:
        self.commit_now()
        self._give_up(HarnessClosed("the harness closed; the message is kept for its next start"))
        self.bus.close()

    def _write(self, batch: Batch) -> StoreError | None:
        try:
            if not self.failure:
                self.store.commit(batch, self._keep_events)
        except StoreError as error:
            return error
        return None

    def _announce(self, commit: _Commit, error: StoreError | None) -> None:
        if error:
            log.error("%s", error)
            self.failure = error
            self._give_up(error)
            self.bus.close(error)
            self._on_failure()
        for news in () if self.failure else commit.news:
            if isinstance(news, tuple):
                self.bus.publish_delta(*news)
                continue
            if isinstance(news, ReceiptChanged):
                key = news.session, news.id
                tracked = self._tracked.pop(key) if news.state.final else self._tracked[key]
                tracked.receipt._update(news)
            self.bus.publish(news)
        if commit.done:
            commit.done.set()

    def _give_up(self, error: MidturnError) -> None:
        for tracked in self._tracked.values():
            tracked.receipt._update(tracked.receipt.snapshot(), self.failure or error)
