"""`SqliteStore`, and how one is opened.

Age is counted on the store's own clock, which runs only while the store is open and goes on from
where it stood. It never reads the time of day, so no setting of that can make anything old.
"""

import logging
import os
import sqlite3
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing
from pathlib import Path
from typing import Self, TypeAlias

import anyio
from msgspec.structs import astuple

from harness.errors import StoreError
from harness.events import ReceiptChanged
from harness.store.records import (
    Batch,
    EventPage,
    Forgotten,
    HeldThread,
    HistoryItem,
    Listing,
    PastMessage,
    Pruned,
    Retention,
    SessionRecord,
    TokenCount,
    TranscriptPage,
    Unsettled,
)
from harness.store.sqlite import directory, queries, transcripts, wiping
from harness.store.sqlite.connections import FAILURES, FileConnection, MemoryConnection, explain
from harness.store.sqlite.migrations import FORMAT_VERSION, migrate
from harness.store.sqlite.notes import SqliteNotes
from harness.store.sqlite.outbox import SqlitePosts

_Connection: TypeAlias = FileConnection | MemoryConnection
_LARGE_COMMIT_CHARS = 256 * 1024

_READER_WAIT_S = 30

log = logging.getLogger("midturn")


class SqliteStore:
    """Implements `harness.store.contract.Store`. A read never waits for a write."""

    def __init__(
        self, reader: _Connection, writer: _Connection, files: directory.OpenFiles | None
    ) -> None:
        self.id = ""
        self.durable = isinstance(writer, FileConnection)
        self._reader = reader
        self._writer = writer
        self._files = files
        self._epoch = 0.0
        self.posts = SqlitePosts(reader, writer, self._check_in_place, self._clock)
        self.notes = SqliteNotes(reader, writer)

    async def start(self) -> Self:
        self.id, age_s = await self._reader.call(queries.identity)
        self._epoch = anyio.current_time() - age_s
        await self.posts.start()
        return self

    async def commit(self, batch: Batch) -> None:
        if isinstance(self._writer, MemoryConnection) and _is_large(batch):
            self._writer.move_to_thread()
        await self._writer.call(self._commit, batch, self._now())

    async def prune(self, retention: Retention) -> Pruned:
        return await self._writer.call(queries.prune, retention, self._now(), self.durable)

    async def sweep(self) -> bool:
        return await self._writer.call(transcripts.sweep)

    async def finish_forgetting(self, forgotten: Forgotten) -> None:
        if self._files is None:
            return
        start, give_up_at = 0, anyio.current_time() + _READER_WAIT_S
        # The first step empties the log, so only then does the file have its full size.
        while start < os.fstat(self._files.descriptor).st_size:
            if await self._writer.call(wiping.wipe, self._files, start):
                start += wiping.STEP_BYTES
            elif anyio.current_time() < give_up_at:
                await anyio.sleep(0.5)
            else:
                raise StoreError(
                    "the session is deleted, but its text is still in the database's files, which "
                    "another program is reading; forget it again once that has ended"
                )

    async def session(self, session: str) -> SessionRecord | None:
        return await self._reader.call(queries.session, session)

    async def sessions(self, after: str, limit: int) -> list[str]:
        return await self._reader.call(queries.sessions, after, limit)

    async def recent_sessions(
        self, prefix: str, after: Listing | None, limit: int
    ) -> list[Listing]:
        return await self._reader.call(queries.recent_sessions, prefix, after, limit)

    async def listings(self, sessions: Sequence[str]) -> list[Listing]:
        return await self._reader.call(queries.listings, sessions)

    async def sessions_with_work(self) -> list[str]:
        return await self._reader.call(queries.sessions_with_work)

    async def unsettled(self, session: str, *, with_bodies: bool = True) -> list[Unsettled]:
        return await self._reader.call(queries.unsettled, session, with_bodies)

    async def images(self, session: str, message_id: str) -> tuple[str, ...]:
        return await self._reader.call(queries.images, session, message_id)

    async def receipt(self, session: str, message_id: str) -> ReceiptChanged | None:
        return await self._reader.call(queries.receipt, session, message_id)

    async def transcript(self, session: str, after: int = 0) -> TranscriptPage:
        return await self._reader.call(transcripts.page, session, after)

    async def attachment(
        self, session: str, attachment_id: str, start: int = 0, size: int | None = None
    ) -> bytes | None:
        return await self._reader.call(queries.attachment, session, attachment_id, start, size)

    async def history(self, session: str, after: int, limit: int) -> list[HistoryItem]:
        return await self._reader.call(queries.history, session, after, limit)

    async def past_message(self, session: str, message_id: str) -> PastMessage | None:
        return await self._reader.call(queries.past_message, session, message_id)

    async def usage(self, session: str) -> list[TokenCount]:
        return await self._reader.call(queries.usage, session)

    async def usage_since(self, day: int, payer: str | None = None) -> list[TokenCount]:
        return await self._reader.call(queries.usage_since, day, payer)

    async def session_of(self, thread: str) -> str | None:
        return await self._reader.call(queries.session_of, thread)

    async def sessions_that_had(self, thread: str) -> list[str]:
        return await self._reader.call(queries.sessions_that_had, thread)

    async def threads(self, session: str) -> list[HeldThread]:
        return await self._reader.call(queries.threads, session)

    async def last_seq(self) -> int:
        return await self._reader.call(queries.last_seq)

    async def events(self, session: str | None, after: int, until: int, limit: int) -> EventPage:
        return await self._reader.call(queries.events, session, after, until, limit)

    def _commit(self, db: sqlite3.Connection, batch: Batch, now: int) -> None:
        queries.commit(db, batch, now)
        # Afterwards: only then is it known that the batch went into the files that will be read.
        self._check_in_place()

    def _check_in_place(self) -> None:
        if self._files:
            self._files.check_in_place()

    def _now(self) -> int:
        return int(self._clock())

    def _clock(self) -> float:
        return anyio.current_time() - self._epoch


def _is_large(batch: Batch) -> bool:
    size = sum(map(len, batch.attachments.values()))
    for edit in batch.transcripts:
        size += sum(map(len, edit.items))
    for change in batch.messages.values():
        size += change.entry.message.chars
    for event in batch.events:
        for value in astuple(event):
            if isinstance(value, str):
                size += len(value)
    return size > _LARGE_COMMIT_CHARS


@asynccontextmanager
async def open_store(state_dir: Path | None) -> AsyncIterator[SqliteStore]:
    """Raises `StoreError` for a directory in use, a newer format and a damaged file."""
    async with AsyncExitStack() as stack:
        if state_dir is None:
            memory = stack.enter_context(closing(MemoryConnection(directory.connect(":memory:"))))
            await memory.call(migrate)
            yield await SqliteStore(memory, memory, None).start()
            return

        path = state_dir.absolute() / directory.FILE_NAME
        stack.enter_context(directory.locked(state_dir))
        try:
            directory.create_if_missing(path)
            directory.check_size(path)
            descriptor = stack.enter_context(path.open("r+b", buffering=0)).fileno()
            reader, writer = [
                await stack.enter_async_context(
                    aclosing(FileConnection(directory.connect(path), path))
                )
                for _ in range(2)
            ]
        except FAILURES as error:
            raise explain(error, path) from error
        files = await writer.call(_prepare, path, descriptor)
        yield await SqliteStore(reader, writer, files).start()


def _prepare(db: sqlite3.Connection, path: Path, descriptor: int) -> directory.OpenFiles:
    directory.check_contents(db, path)
    db.execute("PRAGMA journal_mode = WAL")
    db.execute("PRAGMA synchronous = FULL")
    db.execute("PRAGMA secure_delete = ON")
    db.execute("PRAGMA journal_size_limit = 8388608")
    found = migrate(db)
    if found < FORMAT_VERSION:
        log.info("migrated %s from format version %d to %d", path, found, FORMAT_VERSION)
    transcripts.drop_drafts(db)
    return directory.OpenFiles(path, descriptor)
