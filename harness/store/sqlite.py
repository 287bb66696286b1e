"""The store, on SQLite. Without a state directory the same tables live in memory.

Its interface is one write (`commit`) and a few reads by key, and no transaction spans calls.
"""

import fcntl
import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from harness.errors import StoreError
from harness.events import Event, ReceiptChanged
from harness.queue.entry import Entry
from harness.store.records import Batch, SessionRecord

FORMAT_VERSION = 1
FILE_NAME = "state.sqlite3"
SESSION_KEPT_DAYS = 180

_APPLICATION_ID = int.from_bytes(b"Mdtn")
_PRUNE_EVERY_EVENTS = 256
_SCHEMA = f"""
BEGIN;
CREATE TABLE messages (
    session TEXT, id TEXT, receipt BLOB, progress BLOB, settled_seq INTEGER,
    PRIMARY KEY (session, id));
CREATE INDEX messages_by_settling ON messages (settled_seq) WHERE settled_seq IS NOT NULL;
CREATE TABLE bodies (session TEXT, id TEXT, body BLOB NOT NULL, PRIMARY KEY (session, id));
CREATE TABLE sessions (session TEXT PRIMARY KEY, record BLOB NOT NULL, touched REAL NOT NULL);
CREATE INDEX sessions_by_age ON sessions (touched);
CREATE TABLE events (seq INTEGER PRIMARY KEY, session TEXT NOT NULL, data BLOB NOT NULL);
CREATE INDEX events_by_session ON events (session);
CREATE TABLE transcripts (position INTEGER PRIMARY KEY, session TEXT NOT NULL, item BLOB NOT NULL);
CREATE INDEX transcripts_by_session ON transcripts (session);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_Stored = TypeVar("_Stored")
_decode_event = msgspec.json.Decoder(Event).decode


class Store:
    """`commit` may run on another thread. Reads use their own connection and never wait for it."""

    def __init__(self, writer: sqlite3.Connection, reader: sqlite3.Connection, place: str) -> None:
        self._writer = writer
        self._reader = reader
        self._place = place
        self._pruned_at = 0

    def commit(self, batch: Batch, keep_events: int) -> None:
        db, now = self._writer, time.time()
        bodies, rows, settled = [], [], []
        for key, row in batch.messages.items():
            rows.append((*key, row.receipt, row.progress, None if row.progress else row.seq))
            if row.progress is None:
                settled.append(key)
            elif row.body:
                bodies.append((*key, row.body))
        sessions = [(*item, now) for item in batch.sessions.items()]
        with _Translated(self._place), db:
            for statement, values in (
                ("REPLACE INTO bodies VALUES (?, ?, ?)", bodies),
                ("DELETE FROM bodies WHERE session = ? AND id = ?", settled),
                ("REPLACE INTO messages VALUES (?, ?, ?, ?, ?)", rows),
                ("REPLACE INTO sessions VALUES (?, ?, ?)", sessions),
                ("INSERT INTO events VALUES (?, ?, ?)", batch.events),
            ):
                if values:
                    db.executemany(statement, values)
            for session, item in batch.transcripts:
                if item is None:
                    db.execute("DELETE FROM transcripts WHERE session = ?", (session,))
                else:
                    db.execute("INSERT INTO transcripts VALUES (NULL, ?, ?)", (session, item))
            if batch.events and batch.events[-1][0] >= self._pruned_at + _PRUNE_EVERY_EVENTS:
                self._pruned_at = batch.events[-1][0]
                self._prune(self._pruned_at - keep_events, now - SESSION_KEPT_DAYS * 86_400)

    def _prune(self, up_to_seq: int, idle_before: float) -> None:
        db = self._writer
        db.execute("DELETE FROM events WHERE seq <= ?", (up_to_seq,))
        db.execute("DELETE FROM messages WHERE settled_seq <= ?", (up_to_seq,))
        stale = """SELECT session FROM sessions AS s WHERE touched < ?
            AND NOT EXISTS (SELECT 1 FROM bodies WHERE session = s.session)"""
        for table in ("transcripts", "sessions"):
            db.execute(f"DELETE FROM {table} WHERE session IN ({stale})", (idle_before,))

    def seq_range(self) -> tuple[int, int]:
        """The last event that is gone, and the last that is stored."""
        query = "SELECT (SELECT min(seq) FROM events), (SELECT max(seq) FROM events)"
        [(first, last)] = self._read(query)
        return (first or 1) - 1, last or 0

    def events(self, session: str | None, after: int, until: int, limit: int) -> list[Event]:
        where, keys = ("", ()) if session is None else ("session = ? AND", (session,))
        query = f"SELECT data FROM events WHERE {where} seq > ? AND seq <= ? ORDER BY seq LIMIT ?"
        with _Translated(self._place):
            return [
                _decode_event(data) for (data,) in self._read(query, *keys, after, until, limit)
            ]

    def receipt(self, session: str, message_id: str) -> ReceiptChanged | None:
        query = "SELECT receipt FROM messages WHERE session = ? AND id = ? AND receipt NOT NULL"
        rows = self._read(query, session, message_id)
        return self._decode(rows[0][0], ReceiptChanged) if rows else None

    def session(self, session: str) -> SessionRecord | None:
        rows = self._read("SELECT record FROM sessions WHERE session = ?", session)
        return self._decode(rows[0][0], SessionRecord) if rows else None

    def sessions(self, after: str, limit: int) -> list[str]:
        query = "SELECT session FROM sessions WHERE session > ? ORDER BY session LIMIT ?"
        return [session for (session,) in self._read(query, after, limit)]

    def transcript(self, session: str) -> list[bytes]:
        query = "SELECT item FROM transcripts WHERE session = ? ORDER BY position"
        return [item for (item,) in self._read(query, session)]

    def unsettled(self) -> dict[str, list[Entry]]:
        """The messages that have no outcome yet, by session, in queue order."""
        query = "SELECT session, progress, body FROM bodies JOIN messages USING (session, id)"
        found: dict[str, list[Entry]] = {}
        for session, progress, body in self._read(query):
            with _Translated(self._place):
                fields = msgspec.json.decode(progress) | {"message": msgspec.json.decode(body)}
                found.setdefault(session, []).append(msgspec.convert(fields, Entry))
        return {key: sorted(entries, key=lambda e: e.order) for key, entries in found.items()}

    def _read(self, query: str, *values: object) -> list[Any]:
        with _Translated(self._place):
            return self._reader.execute(query, values).fetchall()

    def _decode(self, data: bytes, kind: type[_Stored]) -> _Stored:
        with _Translated(self._place):
            return msgspec.json.decode(data, type=kind)


class _Translated:
    """Turns failures into `StoreError`. A generator would slow every `submit`, which reads."""

    def __init__(self, place: str) -> None:
        self._place = place

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, (sqlite3.OperationalError, OSError)):
            text = f"cannot use {self._place}: {error}; check its disk and permissions"
            raise StoreError(text) from error
        if isinstance(error, (sqlite3.Error, msgspec.DecodeError)):
            raise _corrupt(self._place, error) from error


def _corrupt(place: str, why: object) -> StoreError:
    return StoreError(
        f"{place} is corrupt ({why}); restore a backup, or move it away to start anew"
    )


@contextmanager
def open_store(state_dir: Path | None) -> Iterator[Store]:
    """Raises `StoreError` for a directory in use, a newer format and a corrupt file."""
    with ExitStack() as stack:

        def connect(target: str) -> sqlite3.Connection:
            return stack.enter_context(closing(sqlite3.connect(target, check_same_thread=False)))

        if state_dir is None:
            db = connect(":memory:")
            db.executescript(_SCHEMA)
            yield Store(db, db, "the in-memory store")
            return
        place = str(state_dir / FILE_NAME)
        with _Translated(place):
            state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            try:
                lock = stack.enter_context((state_dir / "lock").open("a"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                text = (
                    f"{state_dir} is in use by another Midturn; stop it, or use another directory"
                )
                raise StoreError(text) from None
            Path(place).touch(0o600)
            writer = connect(place)
            _prepare(writer, place)
            store = Store(writer, connect(place), place)
        yield store


def _prepare(db: sqlite3.Connection, place: str) -> None:
    def pragma(text: str) -> Any:
        return db.execute(f"PRAGMA {text}").fetchone()

    (version,), (application,) = pragma("user_version"), pragma("application_id")
    if version > FORMAT_VERSION:
        raise StoreError(
            f"{place} has format version {version}, which is newer than this Midturn reads "
            f"({FORMAT_VERSION}); upgrade Midturn"
        )
    empty = pragma("schema_version") == (0,)
    if not empty and application != _APPLICATION_ID:
        raise StoreError(f"{place} is not a Midturn database; use another directory")
    if (verdict := pragma("quick_check(1)")[0]) != "ok":
        raise _corrupt(place, verdict)
    pragma("journal_mode = WAL")
    pragma("synchronous = FULL")
    pragma("journal_size_limit = 8388608")
    if empty:
        db.executescript(_SCHEMA)
