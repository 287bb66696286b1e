"""Transcripts' SQL.

A session's transcript is its rows of `transcripts`, less those that `hidden_items` lists: a draft's
items, and discarded ones that wait for `sweep`. So replacing a transcript touches no large row.
"""

from sqlite3 import Connection

from harness.store.records import (
    SWEPT_BYTES,
    TRANSCRIPT_PAGE_BYTES,
    TRANSCRIPT_PAGE_ITEMS,
    Edit,
    TranscriptChange,
    TranscriptPage,
)

IS_SHOWN = "NOT EXISTS (SELECT 1 FROM hidden_items WHERE position = transcripts.position)"

_DISCARD_SHOWN = """
    INSERT OR IGNORE INTO hidden_items
    SELECT position, session, false FROM transcripts WHERE session = ?"""
_DISCARDED = """
    SELECT position, length(item) FROM hidden_items CROSS JOIN transcripts USING (position)
    WHERE NOT is_draft"""


def change(db: Connection, change: TranscriptChange) -> None:
    session = (change.session,)
    if change.edit is Edit.DROP_DRAFT:
        db.execute("UPDATE hidden_items SET is_draft = false WHERE session = ?", session)
    if change.edit in (Edit.REPLACE, Edit.ADOPT_DRAFT):
        db.execute(_DISCARD_SHOWN, session)
        _delete_some(db, f"{_DISCARDED} AND hidden_items.session = ?", *session)
    if change.edit is Edit.ADOPT_DRAFT:
        db.execute("DELETE FROM hidden_items WHERE session = ? AND is_draft", session)
    for item in change.items:
        added = db.execute("INSERT INTO transcripts VALUES (NULL, ?, ?)", (*session, item))
        if change.edit is Edit.ADD_TO_DRAFT:
            db.execute("INSERT INTO hidden_items VALUES (?, ?, true)", (added.lastrowid, *session))


def page(db: Connection, session: str, after: int) -> TranscriptPage:
    shown = f"FROM transcripts WHERE session = ? AND position > ? AND {IS_SHOWN} ORDER BY position"
    db.execute("BEGIN")
    with db:
        last = db.execute(f"SELECT position {shown} DESC LIMIT 1", (session, after)).fetchall()
        if not last:
            return TranscriptPage({}, after)
        values = session, after, TRANSCRIPT_PAGE_ITEMS
        rows = db.execute(f"SELECT position, item {shown} LIMIT ?", values)
        items, size = {}, 0
        for position, item in rows:
            items[position] = item
            size += len(item)
            if size >= TRANSCRIPT_PAGE_BYTES:
                break
        rows.close()
        return TranscriptPage(items, last[0][0])


def sweep(db: Connection) -> bool:
    if not db.execute(f"{_DISCARDED} LIMIT 1").fetchall():
        return False
    db.execute("BEGIN IMMEDIATE")
    with db:
        _delete_some(db, _DISCARDED)
    return True


def drop_drafts(db: Connection) -> None:
    """For when the store is opened: the process that was writing them has ended."""
    if db.execute("SELECT 1 FROM hidden_items WHERE is_draft LIMIT 1").fetchall():
        db.execute("UPDATE hidden_items SET is_draft = false")


def _delete_some(db: Connection, discarded: str, *values: object) -> None:
    rows = db.execute(f"{discarded} LIMIT ?", (*values, TRANSCRIPT_PAGE_ITEMS)).fetchall()
    size = 0
    for position, length in rows:
        if size >= SWEPT_BYTES:
            break
        size += length
        db.execute("DELETE FROM transcripts WHERE position = ?", (position,))
        db.execute("DELETE FROM hidden_items WHERE position = ?", (position,))
