"""The store's SQL. Each function is one transaction.

`messages` has a row for each receipt, with the message's progress until it is settled. `bodies` has
the unsettled messages themselves. A row of `sessions` with no record only notes what was pruned.
`now` is always the store's own clock, in whole seconds.
"""

from sqlite3 import Connection

import msgspec
from msgspec.json import encode

from harness.events import Event, ReceiptChanged
from harness.store.encoding import (
    decode_entry,
    decode_event,
    decode_images,
    decode_receipt,
    decode_record,
    encode_body,
    encode_event,
    encode_progress,
    needs_body,
    stand_in_body,
)
from harness.store.records import (
    EVENT_PAGE_BYTES,
    Batch,
    EventPage,
    HeldThread,
    SessionRecord,
    Unsettled,
)
from harness.store.sqlite import history, transcripts
from harness.store.sqlite.outbox import keeping

_TABLES_BY_SESSION = (
    "messages",
    "bodies",
    "sessions",
    "transcripts",
    "hidden_items",
    "attachments",
    "history",
    "usage",
    "threads",
)
_SAVE_SESSION = """
    INSERT INTO sessions (session, record, touched, busy) VALUES (?, ?, ?, ?)
    ON CONFLICT (session) DO UPDATE
    SET record = excluded.record, touched = excluded.touched, busy = excluded.busy"""


def identity(db: Connection) -> tuple[str, float]:
    """The store's id, and the time at which its clock was last read."""
    row: tuple[str, float] = db.execute(
        """SELECT id, max(
            coalesce((SELECT max(touched) FROM sessions), 0),
            coalesce((SELECT max(settled_at) FROM messages WHERE settled_at IS NOT NULL), 0),
            coalesce((SELECT max(settled_at) FROM posts WHERE settled_at IS NOT NULL), 0),
            coalesce((SELECT max(touched) FROM post_lines), 0)
        ) FROM store"""
    ).fetchone()
    return row


def commit(db: Connection, batch: Batch, now: int) -> None:
    db.execute("BEGIN IMMEDIATE")
    with db:
        last = last_seq(db)
        for forgotten in batch.forgotten:
            for table in (*_TABLES_BY_SESSION, "events"):
                db.execute(f"DELETE FROM {table} WHERE session = ?", (forgotten.session,))
            keeping.forget(db, forgotten.session, now)
        encoded = _add_events(db, batch.events, last)
        if batch.history:
            history.save(db, batch, now)  # First, since it may copy a body that is then deleted.
        if batch.events or batch.messages:
            _save_messages(db, batch, encoded, now)
            history.count_tokens(db, batch.events)
        for post in batch.posts:
            keeping.add(db, post, now)
        for resolved in batch.resolved:
            keeping.close_request(db, resolved, now)
        for copy in batch.history_copies:
            history.copy(db, copy.source, copy.to, copy.before_run, now)
        if batch.sessions:
            rows = [(key, encode(rec), now, rec.busy) for key, rec in batch.sessions.items()]
            db.executemany(_SAVE_SESSION, rows)
        for owner, held in batch.threads:
            query = "INSERT OR IGNORE INTO threads VALUES (NULL, ?, ?, ?)"
            db.execute(query, (owner, held.thread, held.held_by))
        for key, data in batch.attachments.items():
            db.execute("INSERT INTO attachments VALUES (?, ?, ?, ?)", (*key, now, data))
        for change in batch.transcripts:
            transcripts.change(db, change)


def _add_events(db: Connection, events: list[Event], last: int) -> dict[int | None, bytes]:
    """Returns their stored forms by `seq`, since most receipts are stored a second time."""
    rows = []
    encoded: dict[int | None, bytes] = {}
    for seq, event in enumerate(events, last + 1):
        event.seq = seq
        encoded[seq] = encode_event(event)
        rows.append((seq, event.session, encoded[seq]))
    db.executemany("INSERT INTO events VALUES (?, ?, ?)", rows)
    return encoded


def _save_messages(
    db: Connection, batch: Batch, encoded: dict[int | None, bytes], now: int
) -> None:
    rows: list[tuple[object, ...]] = []
    bodies, settled = [], []
    for key, change in batch.messages.items():
        entry, receipt = change.entry, None
        if change.receipt:
            receipt = encoded.get(change.receipt.seq) or encode_event(change.receipt)
        if entry.outcome:
            rows.append((*key, receipt, None, now))
            settled.append(key)
            continue
        rows.append((*key, receipt, encode_progress(entry), None))
        body = encode_body(change)
        if body and change.arrival:
            bodies.append((*key, body, change.arrival.seq, change.arrival.at))
        elif body:
            bodies.append((*key, body, None, None))
    if rows:
        db.executemany("REPLACE INTO messages VALUES (?, ?, ?, ?, ?)", rows)
    if bodies:
        db.executemany("REPLACE INTO bodies VALUES (?, ?, ?, ?, ?)", bodies)
    if settled:
        db.executemany("DELETE FROM bodies WHERE session = ? AND id = ?", settled)


def last_seq(db: Connection) -> int:
    """Pruning always leaves the last event."""
    return int(db.execute("SELECT max(seq) FROM events").fetchone()[0] or 0)


def events(db: Connection, session: str | None, after: int, until: int, limit: int) -> EventPage:
    where = "seq > :after AND seq <= :until"
    if session is not None:
        where += " AND session = :session"
    values = {"session": session, "after": after, "until": until, "limit": limit}
    db.execute("BEGIN")
    with db:
        rows = db.execute(
            f"SELECT data FROM events WHERE {where} ORDER BY seq LIMIT :limit", values
        )
        found: list[Event] = []
        size = 0
        for (data,) in rows:
            size += len(data)
            if found and size > EVENT_PAGE_BYTES:
                break
            found.append(decode_event(data))
        rows.close()
        return EventPage(found, pruned_seq(db, session))


def pruned_seq(db: Connection, session: str | None) -> int:
    """A pruned event whose session is no longer known may have been any session's."""
    if session is None:
        (seq,) = db.execute("SELECT coalesce(min(seq), 1) - 1 FROM events").fetchone()
    else:
        own = "SELECT pruned_seq FROM sessions WHERE session = ?"
        query = f"SELECT max(unowned_seq, coalesce(({own}), 0)) FROM store"
        (seq,) = db.execute(query, (session,)).fetchone()
    return int(seq)


def receipt(db: Connection, session: str, message_id: str) -> ReceiptChanged | None:
    query = "SELECT receipt FROM messages WHERE session = ? AND id = ? AND receipt NOT NULL"
    for (data,) in db.execute(query, (session, message_id)).fetchall():
        return decode_receipt(data)
    return None


def session(db: Connection, session: str) -> SessionRecord | None:
    query = "SELECT record FROM sessions WHERE session = ? AND record NOT NULL"
    for (data,) in db.execute(query, (session,)).fetchall():
        return decode_record(data)
    return None


def sessions(db: Connection, after: str, limit: int) -> list[str]:
    query = "SELECT session FROM sessions WHERE session > ? AND record NOT NULL ORDER BY 1 LIMIT ?"
    return [session for (session,) in db.execute(query, (after, limit))]


def session_of(db: Connection, thread: str) -> str | None:
    query = "SELECT session FROM sessions WHERE json_extract(CAST(record AS TEXT), '$.thread') = ?"
    for (session,) in db.execute(query, (thread,)).fetchall():
        return str(session)
    return None


def threads(db: Connection, session: str) -> list[HeldThread]:
    query = "SELECT thread, held_by FROM threads WHERE session = ? ORDER BY number DESC"
    return [HeldThread(*row) for row in db.execute(query, (session,))]


def sessions_with_work(db: Connection) -> list[str]:
    query = "SELECT session FROM bodies UNION SELECT session FROM sessions WHERE busy"
    return [session for (session,) in db.execute(query)]


def unsettled(db: Connection, session: str, with_bodies: bool) -> list[Unsettled]:
    # CROSS fixes the order of the join: a session has few bodies, and may have many receipts.
    query = """SELECT id, progress, receipt, seq, at FROM bodies
        CROSS JOIN messages USING (session, id) WHERE bodies.session = ?"""
    found = []
    for message_id, progress, latest, seq, at in db.execute(query, (session,)).fetchall():
        body = None
        if latest and not with_bodies:
            body = stand_in_body(session, latest)
        elif needs_body(progress):
            body = _body(db, session, message_id)
        receipt = arrival = latest and decode_receipt(latest)
        if receipt and seq:
            arrival = msgspec.structs.replace(receipt, seq=seq, at=at)
        found.append(Unsettled(decode_entry(progress, body), receipt, arrival))
    return found


def images(db: Connection, session: str, message_id: str) -> tuple[str, ...]:
    return decode_images(_body(db, session, message_id))


def _body(db: Connection, session: str, message_id: str) -> bytes | None:
    query = "SELECT body FROM bodies WHERE session = ? AND id = ?"
    for (body,) in db.execute(query, (session, message_id)).fetchall():
        return bytes(body)
    return None


def attachment(
    db: Connection, session: str, attachment_id: str, start: int, size: int | None
) -> bytes | None:
    query = "SELECT rowid FROM attachments WHERE session = ? AND id = ?"
    db.execute("BEGIN")
    with db:
        for (rowid,) in db.execute(query, (session, attachment_id)).fetchall():
            # `substr` would load all of it first.
            with db.blobopen("attachments", "data", rowid, readonly=True) as blob:
                blob.seek(min(start, len(blob)))
                return blob.read(min(size or len(blob), len(blob)))
    return None
