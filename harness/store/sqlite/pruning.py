"""Deletes what is too old. `now` is the store's own clock, in whole seconds."""

import math
from sqlite3 import Connection

from harness.store.records import Pruned, Retention
from harness.store.sqlite import history, queries
from harness.store.sqlite.outbox import keeping

_PRUNED_AT_ONCE = 20_000
"""Rows of each kind, so that a prune after a long quiet time holds no commit up for long."""

_NOTE_PRUNED_EVENTS = """
    INSERT INTO sessions (session, touched, pruned_seq)
    SELECT session, ?, max(seq) FROM events NOT INDEXED WHERE seq <= ? GROUP BY session
    ON CONFLICT (session) DO UPDATE SET pruned_seq = excluded.pruned_seq"""
_STALE_SESSIONS = """
    SELECT session, pruned_seq FROM sessions AS s WHERE touched < ? AND NOT busy
    AND NOT EXISTS (SELECT 1 FROM bodies WHERE session = s.session) LIMIT ?"""
_PRUNE_ATTACHMENTS = """
    DELETE FROM attachments WHERE rowid IN (
        SELECT rowid FROM (
            SELECT *, sum(size) OVER (ORDER BY rowid DESC) AS with_newer
            FROM (SELECT rowid, session, id, stored_at, length(data) AS size FROM attachments)
        ) AS a WHERE (stored_at < :before OR with_newer > :bytes) AND NOT EXISTS (
            SELECT 1 FROM posts WHERE attachment = a.id AND session = a.session
            AND (state = 'waiting' OR state = 'given_up' AND with_newer <= :bytes)))"""


def prune(db: Connection, retention: Retention, now: int, durable: bool) -> Pruned:
    db.execute("BEGIN IMMEDIATE")
    with db:
        up_to = min(
            queries.last_seq(db) - retention.events, queries.pruned_seq(db, None) + _PRUNED_AT_ONCE
        )
        db.execute(_NOTE_PRUNED_EVENTS, (now, up_to))
        events = db.execute("DELETE FROM events WHERE seq <= ?", (up_to,)).rowcount

        # Times are rounded down, so what seems old enough may be a second short of it.
        old = "SELECT rowid FROM messages WHERE settled_at < ? LIMIT ?"
        limits = now - retention.receipts_s - 1, _PRUNED_AT_ONCE
        receipts = db.execute(f"DELETE FROM messages WHERE rowid IN ({old})", limits).rowcount
        posts = keeping.prune(db, *limits)
        bounds = {"before": now - retention.receipts_s - 1, "bytes": retention.attachment_bytes}
        attachments = db.execute(_PRUNE_ATTACHMENTS, bounds).rowcount

        stored_before, with_events = now - retention.history_s - 1, 0
        if retention.history_s == 0:
            stored_before = math.inf
        if not durable:
            with_events = up_to  # Memory needs a tighter bound than age.
        items = history.prune(db, stored_before, with_events, _PRUNED_AT_ONCE)

        limits = now - retention.sessions_s - 1, _PRUNED_AT_ONCE
        stale = db.execute(_STALE_SESSIONS, limits).fetchall()
        for session, pruned_seq in stale:
            for table in ("transcripts", "hidden_items", "usage", "sessions"):
                db.execute(f"DELETE FROM {table} WHERE session = ?", (session,))
            db.execute("UPDATE store SET unowned_seq = max(unowned_seq, ?)", (pruned_seq,))
    return Pruned(events, receipts, len(stale), attachments, items, posts)
