"""The SQL of what a session can be asked later: its history, and its token counts.

A message gets its row in `history` when it is settled, and a reply when it is made. So rows are
in the order of their ages, while `seq` keeps the order in which people saw them.
"""

import math
from contextlib import closing
from sqlite3 import Connection

import msgspec
from msgspec.json import encode

from harness.events import Event, Usage
from harness.store.encoding import MOST_TOKENS, decode_failed, encode_failed
from harness.store.records import Batch, HistoryItem, PastMessage, TokenCount, one_page

_decode_item = msgspec.json.Decoder(HistoryItem).decode

_ADD_USAGE = """
    INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE
    SET input = input + excluded.input, cached = cached + excluded.cached,
        output = output + excluded.output"""
# An empty `failed` is `SAME_AS_BODY`.
_SAVE = """
    INSERT INTO history VALUES (:session, :seq, :id, :run, :mark, :now, :item, CASE :failed
        WHEN x'' THEN (SELECT body FROM bodies WHERE session = :session AND id = :id)
        ELSE :failed END)"""
_COPY = """
    INSERT INTO history SELECT :to, seq, id, run, mark, :now, item, NULL FROM history
    WHERE session = :source AND rowid < coalesce(
        (SELECT min(rowid) FROM history WHERE session = :source AND run = :run), 1 << 62)
    ORDER BY rowid"""


def save(db: Connection, batch: Batch, now: int) -> None:
    for change in batch.history:
        item = change.dated()
        key = {"session": change.event.session, "seq": item.seq, "id": item.id, "run": item.run}
        rest = {"mark": change.mark, "item": encode(item), "failed": encode_failed(change)}
        db.execute(_SAVE, {**key, **rest, "now": now})


def copy(db: Connection, source: str, to: str, before_run: str | None, now: int) -> None:
    db.execute(_COPY, {"source": source, "to": to, "run": before_run, "now": now})


def count_tokens(db: Connection, events: list[Event]) -> None:
    for event in events:
        if isinstance(event, Usage):
            key = event.session, event.sender or "", event.model or ""
            counts = event.input_tokens, event.cached_input_tokens, event.output_tokens
            db.execute(_ADD_USAGE, (*key, *(min(max(n, 0), MOST_TOKENS) for n in counts)))


def prune(db: Connection, stored_before: float, up_to_seq: int, limit: int) -> int:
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


def page(db: Connection, session: str, after: int, limit: int) -> list[HistoryItem]:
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
