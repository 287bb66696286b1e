"""Copies a state directory into an empty database, in one transaction.

The store's id, its clock and every `seq` stay, so cursors hold and nothing ages by the move.
"""

import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import msgspec
import psycopg
from psycopg import sql

from harness.errors import StoreError
from harness.store.encoding import decode_receipt, decode_record
from harness.store.postgres.address import Address
from harness.store.postgres.columns import key
from harness.store.postgres.database import Connection, connect
from harness.store.postgres.migrations import upgrade
from harness.store.posts import Content
from harness.store.sqlite import queries
from harness.store.sqlite.directory import snapshot
from harness.store.sqlite.outbox import end_leases
from harness.store.sqlite.transcripts import IS_SHOWN

Note: TypeAlias = tuple[str, str, bytes]
"""Its book, its key and its value."""

_Row: TypeAlias = Sequence[object]

_IS_USED = """SELECT last_seq > 0 OR EXISTS (SELECT FROM midturn.sessions)
    OR EXISTS (SELECT FROM midturn.outboxes) OR EXISTS (SELECT FROM midturn.notes)
    OR EXISTS (SELECT FROM midturn.hosts WHERE expires_at > midturn.clock()) FROM midturn.store"""


def copy_state(
    folder: Path,
    url: str,
    more_notes: Iterable[Note] = (),
    items_of_thread: Callable[[str], Iterable[bytes]] | None = None,
) -> dict[str, int]:
    """It blocks. Returns the number of rows by table, and raises `StoreError`.

    `items_of_thread` gives what a runtime has kept in its own files, to add to the transcript.
    """
    address = Address(url)
    try:
        with snapshot(folder) as source, connect(address) as target, target.own_transaction():
            upgrade(target)
            # A host that starts meanwhile waits, before it has learnt the store's id.
            target.execute("LOCK midturn.store, midturn.hosts, midturn.notes")
            if target.execute(_IS_USED).fetchone() != (False,):
                raise StoreError(
                    "the database holds a store already, and nothing was copied; use another, "
                    "or stop its hosts and drop the schema midturn"
                )
            if items_of_thread:
                _extend_transcripts(source, items_of_thread)
            return _copy(source, target, more_notes)
    except psycopg.Error as error:
        raise StoreError(f"cannot copy to the database: {address.explain(error)}") from None


def _extend_transcripts(
    db: sqlite3.Connection, items_of_thread: Callable[[str], Iterable[bytes]]
) -> None:
    for session, record in db.execute("SELECT session, record FROM sessions"):
        if thread := record and decode_record(record).thread:
            rows = ((session, item) for item in items_of_thread(thread))
            db.executemany("INSERT INTO transcripts VALUES (NULL, ?, ?)", rows)


def _copy(source: sqlite3.Connection, target: Connection, notes: Iterable[Note]) -> dict[str, int]:
    store_id, age_s = queries.identity(source)
    [(unowned_seq,)] = source.execute("SELECT unowned_seq FROM store")
    target.execute(
        "UPDATE midturn.store SET id = %s, last_seq = %s, pruned_seq = %s, unowned_seq = %s",
        (store_id, queries.last_seq(source), queries.pruned_seq(source, None), unowned_seq),
    )
    target.execute("UPDATE midturn.clock SET age_s = %s, set_at = clock_timestamp()", [age_s])
    end_leases(source, age_s)
    for book, name, value in notes:
        source.execute("REPLACE INTO notes VALUES (?, ?, ?, 0)", (book, name.encode(), value))
    counts = {name: _write(target, name, rows) for name, rows in _tables(source).items()}
    for table in ("transcripts", "attachments", "history", "posts", "threads"):
        query = "SELECT setval(pg_get_serial_sequence(%s, 'number'), max(number)) FROM midturn.{}"
        target.execute(sql.SQL(query).format(sql.Identifier(table)), [f"midturn.{table}"])
    return counts


def _write(target: Connection, table: str, rows: Iterable[_Row]) -> int:
    statement = sql.SQL("COPY midturn.{} FROM STDIN").format(sql.Identifier(table))
    with target.cursor() as cursor:
        with cursor.copy(statement) as copy:
            for row in rows:
                copy.write_row(row)
        return cursor.rowcount


def _tables(db: sqlite3.Connection) -> dict[str, Iterable[_Row]]:
    """Each table's rows, with its columns in the order of version_1."""
    db.create_function("bytes", 1, _bytes)
    db.create_function("key", 1, _key)
    db.create_function("spender", 2, lambda *names: key(msgspec.json.encode(names).decode()))
    db.create_function("thread_of", 1, lambda data: _key(data and decode_record(data).thread))
    db.create_function("seq_of", 1, lambda data: data and decode_receipt(data).seq)

    def select(columns: str, source: str) -> Iterator[Any]:
        yield from db.execute(f"SELECT {columns} FROM {source}")

    # The rows of an outbox that was being removed may still be there.
    in_use = "WHERE outbox IN (SELECT name FROM outboxes)"
    posts = """number, outbox, key(key), bytes(session), key(line), key(request), key(attachment),
        content, state, bytes(reason), bytes(lapsed), turn, since, joined_at, settled_at, tries,
        progress"""
    return {
        "sessions": select(
            """bytes(session), record, thread_of(record), busy, touched, pruned_seq,
            bytes(title), active_at, titled_at""",
            "sessions",
        ),
        "messages": select(
            "bytes(session), key(id), receipt, seq_of(receipt), progress, settled_at", "messages"
        ),
        "bodies": select("bytes(session), key(id), body, seq, at", "bodies"),
        "events": select("seq, bytes(session), data", "events"),
        "transcripts": select("bytes(session), position, item", f"transcripts WHERE {IS_SHOWN}"),
        "attachments": select("bytes(session), key(id), rowid, stored_at, data", "attachments"),
        "history": select(
            "rowid, bytes(session), seq, key(id), bytes(run), bytes(mark), stored_at, item, failed",
            "history",
        ),
        "usage": select(
            """bytes(session), spender(sender, model), bytes(sender), bytes(model),
            input, cached, output""",
            "usage",
        ),
        "daily_usage": select(
            "day, spender(payer, model), bytes(payer), bytes(model), input, cached, output",
            "daily_usage",
        ),
        "threads": select(
            "bytes(session), key(thread), number, bytes(thread), bytes(held_by)", "threads"
        ),
        "notes": select("book, key, value, number", "notes"),
        "outboxes": select("name, bytes(channel), bytes(prefix), waiting", "outboxes"),
        "posts": map(_with_links, select(posts, f"posts {in_use}")),
        "post_lines": select(
            "outbox, key(line), waiting, ready_at, key(lease), held_s, abandoned",
            f"post_lines {in_use}",
        ),
        # With no owner, so that the first host takes them up.
        "owners": [(session.encode(), None, None) for session in queries.sessions_with_work(db)],
    }


def _with_links(row: tuple[Any, ...]) -> _Row:
    """Adds the post's messages and its event's `seq`, which are columns here."""
    content = msgspec.json.decode(row[7], type=Content)
    messages = [key(message_id) for message_id in content.messages]
    return *row[:5], messages, *row[5:7], content.event.seq or 0, *row[7:]


def _bytes(text: str | None) -> bytes | None:
    if text is None:
        return None
    return text.encode()


def _key(text: str | None) -> bytes | None:
    if text is None:
        return None
    return key(text)
