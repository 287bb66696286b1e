"""One session's part of the journal."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager, aclosing, asynccontextmanager, nullcontext
from functools import cached_property, partial

import anyio

from harness.errors import ConfigError
from harness.events import Attachment, Event
from harness.runtimes.streaming import Items, Page, PagedTranscript, Snapshot
from harness.sessions.journal import Journal
from harness.store.records import (
    TRANSCRIPT_PAGE_BYTES,
    TRANSCRIPT_PAGE_ITEMS,
    Edit,
    HeldThread,
    SessionRecord,
    TranscriptChange,
    TranscriptPage,
)


class SessionJournal:
    def __init__(self, journal: Journal, key: str, stored: SessionRecord | None) -> None:
        self.key = key
        self.record = stored or SessionRecord()
        """Change it through `update`."""
        self.travels = journal.travels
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
        """So that `forget` has it deleted, by the runtime that has the conversation now."""
        if thread:
            self._journal.save_thread(self.key, HeldThread(thread, self.record.held_by))
            self.update()

    def ensure_stored(self) -> None:
        if not self.is_stored:
            self.update()

    def emit(self, event: Event) -> None:
        event.session, event.run = self.key, self.record.run
        self._journal.emit(event)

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
    """Raises `TypeError` for what is no buffer. An item can be large, so it is not copied idly."""
    if type(item) is bytes:
        return item
    return memoryview(item).tobytes()
