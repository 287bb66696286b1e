"""One session's part of the journal."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from harness.events import Attachment, Event
from harness.sessions.journal import Journal
from harness.store.records import SessionRecord, TranscriptChange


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
        self.is_stored = stored is not None

    def update(self, **fields: object) -> None:
        for name, value in fields.items():
            setattr(self.record, name, value)
        self.is_stored = True
        self._journal.save_session(self.key, self.record)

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
        return StoredTranscript(self._journal, self.key)


class StoredTranscript:
    """Implements `harness.runtimes.Transcript`."""

    def __init__(self, journal: Journal, session: str) -> None:
        self._journal = journal
        self._session = session

    async def load(self) -> list[bytes]:
        return await self._journal.transcript(self._session)

    def append(self, *items: bytes) -> None:
        self._change(items, replaces=False)

    def replace(self, items: Sequence[bytes]) -> None:
        self._change(items, replaces=True)

    async def flush(self) -> None:
        await self._journal.flush()

    def _change(self, items: Sequence[bytes], *, replaces: bool) -> None:
        # Here it fails the runtime's own call. In a commit, it would fail every session.
        checked = tuple(memoryview(item).tobytes() for item in items)
        self._journal.change_transcript(TranscriptChange(self._session, checked, replaces))
