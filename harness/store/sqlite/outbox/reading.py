"""Looks posts and outboxes up."""

import math
from sqlite3 import Connection

import msgspec
from msgspec.structs import asdict

from harness.store.posts import Backlog, Content, PostState, PostStatus, Scope
from harness.store.records import one_page

_decode_content = msgspec.json.Decoder(Content).decode

_STATUS = "SELECT content, outbox, number, state, reason, tries, progress FROM posts"
_BACKLOGS = """
    SELECT name, channel, prefix, waiting,
        (SELECT count(*) FROM posts WHERE outbox = name AND state = 'given_up'),
        (SELECT min(since) FROM posts WHERE outbox = name AND state = 'waiting')
    FROM outboxes ORDER BY name"""


def _statuses(db: Connection, where: str, *values: object) -> list[PostStatus]:
    found = []
    rows = db.execute(f"{_STATUS} WHERE {where}", values).fetchall()
    for content, outbox, number, state, reason, tries, progress in rows:
        found.append(
            PostStatus(
                **asdict(_decode_content(content)),
                outbox=outbox,
                number=number,
                state=PostState(state),
                reason=reason,
                tries=tries,
                progress=progress,
            )
        )
    return found


def status(db: Connection, number: int) -> PostStatus:
    return _statuses(db, "number = ?", number)[0]


def of_message(db: Connection, session: str, message_id: str) -> list[PostStatus]:
    linked = "SELECT number FROM post_messages WHERE session = ? AND id = ?"
    return _statuses(db, f"number IN ({linked}) ORDER BY number", session, message_id)


def given_up(db: Connection, outbox: str, after: int, limit: int) -> list[PostStatus]:
    query = """SELECT number, length(content) FROM posts
        WHERE outbox = ? AND state = 'given_up' AND number > ? ORDER BY number LIMIT ?"""
    db.execute("BEGIN")
    with db:
        rows = db.execute(query, (outbox, after, limit)).fetchall()
        return [status(db, number) for number, _ in one_page(rows, lambda row: row[1])]


def backlogs(db: Connection) -> list[Backlog]:
    return [Backlog(*row) for row in db.execute(_BACKLOGS).fetchall()]


def scopes(db: Connection) -> dict[str, Scope]:
    rows = db.execute("SELECT name, channel, prefix FROM outboxes").fetchall()
    return {name: Scope(channel, prefix) for name, channel, prefix in rows}


def ready_at(db: Connection, outbox: str, retries: bool) -> float | None:
    """When its first line is ready. `None` if there is no such outbox."""
    first = "SELECT min(ready_at) FROM post_lines WHERE outbox = name"
    if not retries:
        first += " AND held_s IS NULL"
    query = f"SELECT coalesce(({first}), ?) FROM outboxes WHERE name = ?"
    for (at,) in db.execute(query, (math.inf, outbox)).fetchall():
        return float(at)
    return None


def has_given_up_counts(db: Connection) -> bool:
    return bool(db.execute("SELECT 1 FROM given_up_counts LIMIT 1").fetchall())
