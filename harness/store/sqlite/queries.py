"""The SQL of messages, events, sessions and history. Each query is one transaction.

`messages` has a row for each receipt, with the message's progress until it is settled. `bodies` has
the unsettled messages themselves. A row of `sessions` with no record only notes what was pruned.

A message gets its row in `history` when it is settled, and a reply when it is made. So rows are
in the order of their ages, while `seq` keeps the order in which people saw them.

`now` is always the store's own clock, in whole seconds.
"""

import math
from collections.abc import Sequence
from contextlib import closing
from sqlite3 import Connection

import msgspec
from msgspec.json import encode

from harness.events import Event, ReceiptChanged, Usage
from harness.store.encoding import (
    MOST_TOKENS,
    decode_entry,
    decode_event,
    decode_failed,
    decode_images,
    decode_receipt,
    decode_record,
    encode_body,
    encode_event,
    encode_failed,
    encode_progress,
    needs_body,
    stand_in_body,
)
from harness.store.records import (
    EVENT_PAGE_BYTES,
    USAGE_DAYS,
    Batch,
    EventPage,
    HeldThread,
    HistoryItem,
    Listing,
    PastMessage,
    Pruned,
    Retention,
    SessionRecord,
    TokenCount,
    Unsettled,
    alias_of,
    day_of,
    named_totals,
    one_page,
    payer_of,
)
from harness.store.sqlite import outbox, transcripts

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
_SAVE_ACTIVITY = """
    UPDATE sessions SET active_at = coalesce(:at, active_at),
        title = coalesce(CASE WHEN NOT :drops_title THEN title END, :title),
        titled_at = CASE WHEN :drops_title OR title IS NULL THEN :now ELSE titled_at END
    WHERE session = :session AND record NOT NULL"""
# The scan reads the index alone, so it passes over other prefixes without a look at their rows.
_RECENT_SESSIONS = """
    SELECT session, title, active_at FROM (
        SELECT session FROM sessions AS recent INDEXED BY recent_sessions
        WHERE (active_at, session) < (:active_at, :session)
            AND substr(CAST(session AS BLOB), 1, length(:prefix)) = :prefix
            AND (SELECT record NOT NULL FROM sessions WHERE session = recent.session)
        ORDER BY active_at DESC, session DESC LIMIT :limit)
    JOIN sessions USING (session) ORDER BY active_at DESC, session DESC"""
_decode_item = msgspec.json.Decoder(HistoryItem).decode

_ADD_USAGE = """
    INSERT INTO {table} VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE
    SET input = input + excluded.input, cached = cached + excluded.cached,
        output = output + excluded.output"""
# An empty `failed` is `SAME_AS_BODY`.
_SAVE_HISTORY = """
    INSERT INTO history VALUES (:session, :seq, :id, :run, :mark, :now, :item, CASE :failed
        WHEN x'' THEN (SELECT body FROM bodies WHERE session = :session AND id = :id)
        ELSE :failed END)"""
_COPY_HISTORY = """
    INSERT INTO history SELECT :to, seq, id, run, mark, :now, item, NULL FROM history
    WHERE session = :source AND rowid < coalesce(
        (SELECT min(rowid) FROM history WHERE session = :source AND run = :run), 1 << 62)
    ORDER BY rowid"""
_PRUNED_AT_ONCE = 20_000
"""Rows of each kind, so that a prune after a long quiet time holds no commit up for long."""

_NOTE_PRUNED_EVENTS = """
    INSERT INTO sessions (session, touched, pruned_seq)
    SELECT session, ?, max(seq) FROM events NOT INDEXED WHERE seq <= ? GROUP BY session
    ON CONFLICT (session) DO UPDATE SET pruned_seq = excluded.pruned_seq"""
_STALE_SESSIONS = """
    SELECT session, pruned_seq FROM sessions AS s WHERE touched < ? AND NOT busy
    AND NOT EXISTS (SELECT 1 FROM bodies WHERE session = s.session) LIMIT ?"""
_PRUNE_TITLES = """
    UPDATE sessions SET title = NULL WHERE session IN (
        SELECT session FROM sessions WHERE title NOT NULL AND titled_at < ? LIMIT ?)"""
_PRUNE_ATTACHMENTS = """
    DELETE FROM attachments WHERE rowid IN (
        SELECT rowid FROM (
            SELECT *, sum(size) OVER (ORDER BY rowid DESC) AS with_newer
            FROM (SELECT rowid, session, id, stored_at, length(data) AS size FROM attachments)
        ) AS a WHERE (stored_at < :before OR with_newer > :bytes) AND NOT EXISTS (
            SELECT 1 FROM posts WHERE attachment = a.id AND session = a.session
            AND (state = 'waiting' OR state = 'given_up' AND with_newer <= :bytes)))"""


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
            outbox.forget(db, forgotten.session, now)
        encoded = _add_events(db, batch.events, last)
        if batch.history:
            _save_history(db, batch, now)  # First, since it may copy a body that is then deleted.
        if batch.events or batch.messages:
            _save_messages(db, batch, encoded, now)
            count_tokens(db, batch.events)
        for post in batch.posts:
            outbox.add(db, post, now)
        for resolved in batch.resolved:
            outbox.close_request(db, resolved, now)
        for copy in batch.history_copies:
            _copy_history(db, copy.source, copy.to, copy.before_run, now)
        if batch.sessions:
            rows = [(key, encode(rec), now, rec.busy) for key, rec in batch.sessions.items()]
            db.executemany(_SAVE_SESSION, rows)
        for owner, each in batch.activity.items():
            activity = msgspec.structs.asdict(each)
            db.execute(_SAVE_ACTIVITY, {**activity, "session": owner, "now": now})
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


def recent_sessions(
    db: Connection, prefix: str, after: Listing | None, limit: int
) -> list[Listing]:
    after = after or Listing("", active_at=math.inf)
    values = {"active_at": after.active_at, "session": after.session, "limit": limit}
    rows = db.execute(_RECENT_SESSIONS, {**values, "prefix": prefix.encode()})
    return [Listing(*row) for row in rows]


def listings(db: Connection, sessions: Sequence[str]) -> list[Listing]:
    query = "SELECT session, title, active_at FROM sessions WHERE session = ? AND record NOT NULL"
    return [Listing(*row) for session in sessions for row in db.execute(query, (session,))]


def session_of(db: Connection, thread: str) -> str | None:
    query = "SELECT session FROM sessions WHERE json_extract(CAST(record AS TEXT), '$.thread') = ?"
    for (session,) in db.execute(query, (thread,)).fetchall():
        return str(session)
    return None


def sessions_that_had(db: Connection, thread: str) -> list[str]:
    query = "SELECT session FROM threads WHERE thread = ?"
    return [session for (session,) in db.execute(query, (thread,))]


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


# History and token counts


def _save_history(db: Connection, batch: Batch, now: int) -> None:
    for change in batch.history:
        item = change.dated()
        key = {"session": change.event.session, "seq": item.seq, "id": item.id, "run": item.run}
        rest = {"mark": change.mark, "item": encode(item), "failed": encode_failed(change)}
        db.execute(_SAVE_HISTORY, {**key, **rest, "now": now})


def _copy_history(db: Connection, source: str, to: str, before_run: str | None, now: int) -> None:
    db.execute(_COPY_HISTORY, {"source": source, "to": to, "run": before_run, "now": now})


def count_tokens(db: Connection, events: list[Event]) -> None:
    for event in events:
        if isinstance(event, Usage):
            counts = event.input_tokens, event.cached_input_tokens, event.output_tokens
            values = [min(max(n, 0), MOST_TOKENS) for n in counts]
            sender, model, day = event.sender or "", event.model or "", day_of(event.at or 0)
            aliases = alias_of(payer_of(sender)), alias_of(model)
            db.execute(_ADD_USAGE.format(table="usage"), (event.session, sender, model, *values))
            db.execute(_ADD_USAGE.format(table="daily_usage"), (day, *aliases, *values))
            db.execute("DELETE FROM daily_usage WHERE day <= ?", (day - USAGE_DAYS,))


def _prune_history(db: Connection, stored_before: float, up_to_seq: int, limit: int) -> int:
    """Looks no further than the first row that stays."""
    query = "SELECT rowid, stored_at, seq FROM history ORDER BY rowid LIMIT ?"
    last = -math.inf
    rows = db.execute(query, (limit,))
    for rowid, stored_at, seq in rows:
        if stored_at >= stored_before and seq > up_to_seq:
            break
        last = rowid
    rows.close()
    return db.execute("DELETE FROM history WHERE rowid <= ?", (last,)).rowcount


def history(db: Connection, session: str, after: int, limit: int) -> list[HistoryItem]:
    query = "SELECT item FROM history WHERE session = ? AND seq > ? ORDER BY seq LIMIT ?"
    with closing(db.execute(query, (session, after, limit))) as rows:
        return [_decode_item(item) for (item,) in one_page(rows, lambda row: len(row[0]))]


def past_message(db: Connection, session: str, message_id: str) -> PastMessage | None:
    query = """SELECT run, mark, failed, item FROM history WHERE session = ? AND id = ?
        ORDER BY seq DESC LIMIT 1"""
    for run, mark, failed, item in db.execute(query, (session, message_id)).fetchall():
        return PastMessage(run, mark, decode_failed(failed, item))
    return None


def usage(db: Connection, session: str) -> list[TokenCount]:
    query = "SELECT sender, model, input, cached, output FROM usage WHERE session = ? ORDER BY 1, 2"
    return [
        TokenCount(sender or None, model or None, *counts)
        for sender, model, *counts in db.execute(query, (session,))
    ]


def usage_since(db: Connection, day: int, payer: str | None) -> list[TokenCount]:
    query = """SELECT payer, model, sum(input), sum(cached), sum(output) FROM daily_usage
        WHERE day >= :day AND (:payer IS NULL OR payer = :payer) GROUP BY 1, 2"""
    if payer is not None:  # A budget needs no names.
        return named_totals(db.execute(query, {"day": day, "payer": alias_of(payer)}), ())
    spenders = db.execute("SELECT DISTINCT sender, model FROM usage")
    return named_totals(db.execute(query, {"day": day, "payer": None}), spenders)


# Pruning


def prune(db: Connection, retention: Retention, now: int, durable: bool) -> Pruned:
    db.execute("BEGIN IMMEDIATE")
    with db:
        up_to = min(last_seq(db) - retention.events, pruned_seq(db, None) + _PRUNED_AT_ONCE)
        db.execute(_NOTE_PRUNED_EVENTS, (now, up_to))
        events = db.execute("DELETE FROM events WHERE seq <= ?", (up_to,)).rowcount

        # Times are rounded down, so what seems old enough may be a second short of it.
        old = "SELECT rowid FROM messages WHERE settled_at < ? LIMIT ?"
        limits = now - retention.receipts_s - 1, _PRUNED_AT_ONCE
        receipts = db.execute(f"DELETE FROM messages WHERE rowid IN ({old})", limits).rowcount
        posts = outbox.prune(db, *limits)
        bounds = {"before": now - retention.receipts_s - 1, "bytes": retention.attachment_bytes}
        attachments = db.execute(_PRUNE_ATTACHMENTS, bounds).rowcount

        stored_before, with_events = now - retention.history_s - 1, 0
        if retention.history_s == 0:
            stored_before = math.inf
        if not durable:
            with_events = up_to  # Memory needs a tighter bound than age.
        items = _prune_history(db, stored_before, with_events, _PRUNED_AT_ONCE)
        db.execute(_PRUNE_TITLES, (stored_before, _PRUNED_AT_ONCE))

        limits = now - retention.sessions_s - 1, _PRUNED_AT_ONCE
        stale = db.execute(_STALE_SESSIONS, limits).fetchall()
        for session, last_pruned in stale:
            for table in ("transcripts", "hidden_items", "usage", "sessions"):
                db.execute(f"DELETE FROM {table} WHERE session = ?", (session,))
            db.execute("UPDATE store SET unowned_seq = max(unowned_seq, ?)", (last_pruned,))
    return Pruned(events, receipts, len(stale), attachments, items, posts)
