"""The outbox's part of a commit and of a prune. These run inside their caller's transaction."""

from sqlite3 import Connection

from msgspec.json import encode

from harness.events import ApprovalRequested, ApprovalResolved, Attachment
from harness.store.posts import NewPost, PostState, no_longer_open
from harness.store.sqlite.outbox import lines, reading
from harness.store.sqlite.outbox.lines import Place

_ADD = """
    INSERT INTO posts (outbox, key, session, line, request, attachment, content)
    VALUES (?, ?, ?, ?, ?, ?, ?) RETURNING number"""


def add(db: Connection, post: NewPost, now: float) -> None:
    content, event = post.content, post.content.event
    request = attachment = None
    if isinstance(event, ApprovalRequested):
        request = event.request_id
    if isinstance(event, Attachment):
        attachment = event.id
    for outbox, scope in reading.scopes(db).items():
        if not scope.takes(content):
            continue
        row = outbox, content.key, content.session, post.line, request, attachment, encode(content)
        [(number,)] = db.execute(_ADD, row).fetchall()
        links = [(number, content.session, message_id) for message_id in content.messages]
        db.executemany(
            "INSERT OR IGNORE INTO post_messages (number, session, id) VALUES (?, ?, ?)", links
        )
        place = Place(outbox, post.line, number)
        lines.make_room(db, place, now)
        lines.join(db, place, content.at, now)


def close_request(db: Connection, event: ApprovalResolved, now: float) -> None:
    """A post that is out may be in the chat by now. `lapsed` stops it if it comes back."""
    reason = no_longer_open(event.outcome)
    query = "UPDATE posts SET lapsed = ? WHERE request = ? AND session = ?"
    db.execute(query, (reason, event.request_id, event.session))
    query = """SELECT outbox, line, number FROM posts
        WHERE request = ? AND session = ? AND state = 'waiting'"""
    for place in map(Place._make, db.execute(query, (event.request_id, event.session)).fetchall()):
        if not lines.is_out(db, place, now):
            lines.leave(db, place, PostState.GIVEN_UP, reason, now)


def forget(db: Connection, session: str, now: float) -> None:
    query = "SELECT outbox, line, number FROM posts WHERE session = ? AND state = 'waiting'"
    for place in map(Place._make, db.execute(query, (session,)).fetchall()):
        lines.leave(db, place, PostState.GIVEN_UP, None, now)
    for table in ("posts", "post_messages"):
        db.execute(f"DELETE FROM {table} WHERE session = ?", (session,))


def prune(db: Connection, settled_before: float, limit: int) -> int:
    query = "SELECT number FROM posts WHERE settled_at < ? LIMIT ?"
    return delete(db, db.execute(query, (settled_before, limit)).fetchall())


def delete(db: Connection, numbers: list[tuple[int]]) -> int:
    for table in ("posts", "post_messages"):
        db.executemany(f"DELETE FROM {table} WHERE number = ?", numbers)
    return len(numbers)
