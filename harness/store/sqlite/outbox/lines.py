"""How a post joins its line and leaves it. These run inside their caller's transaction.

`post_lines` has a row for each line in which posts wait. Its `ready_at` is the end of the head's
lease or pause, so finding work reads only the lines that have some. Its `held_s` is null until the
head has been handed out.
"""

from sqlite3 import Connection
from typing import NamedTuple

from harness.store import posts
from harness.store.posts import PostState

_JOIN = """
    INSERT INTO post_lines (outbox, line, waiting, ready_at, touched)
    VALUES (:outbox, :line, 1, :now, :now)
    ON CONFLICT DO UPDATE SET waiting = waiting + 1, touched = :now"""
_WAIT = """
    UPDATE posts SET state = 'waiting', reason = NULL, settled_at = NULL, tries = 0,
        joined_at = :now, since = :since, turn = 1 + coalesce((
            SELECT max(turn) FROM posts
            WHERE outbox = :outbox AND line = :line AND state = 'waiting'), 0)
    WHERE number = :number"""
_HEAD = """
    SELECT number FROM posts WHERE outbox = ? AND line = ? AND state = 'waiting'
    ORDER BY turn LIMIT 1"""
_LAST_OF_LONGEST = """
    SELECT outbox, line, number FROM posts
    WHERE outbox = :outbox AND state = 'waiting' AND line = (
        SELECT line FROM post_lines WHERE outbox = :outbox AND waiting > 1 + coalesce((
            SELECT waiting FROM post_lines WHERE outbox = :outbox AND line = :line), 0)
        ORDER BY waiting DESC LIMIT 1)
    ORDER BY turn DESC LIMIT 1"""
_COUNT = "INSERT INTO given_up_counts VALUES (?, ?, 1) ON CONFLICT DO UPDATE SET count = count + 1"


class Place(NamedTuple):
    outbox: str
    line: str
    number: int


def head(db: Connection, outbox: str, line: str) -> Place:
    (number,) = db.execute(_HEAD, (outbox, line)).fetchone()
    return Place(outbox, line, number)


def make_room(db: Connection, place: Place, now: float) -> None:
    """In a full outbox, give up the last post of a line that is longer than this one will be."""
    if _why_full(db, place) != posts.OUTBOX_FULL:
        return
    for last in map(Place._make, db.execute(_LAST_OF_LONGEST, place._asdict()).fetchall()):
        leave(db, last, PostState.GIVEN_UP, posts.OUTBOX_FULL, now)
        count_given_up(db, last, posts.OUTBOX_FULL)


def count_given_up(db: Connection, place: Place, reason: str) -> None:
    db.execute(_COUNT, (place.outbox, reason))


def join(db: Connection, place: Place, since: float, now: float) -> None:
    """For a post that is not waiting. Where there is no room, it is given up."""
    full = _why_full(db, place)
    if full:
        mark(db, place, PostState.GIVEN_UP, full, now)
        count_given_up(db, place, full)
        return
    values = place._asdict() | {"since": since, "now": now}
    db.execute(_WAIT, values)
    db.execute(_JOIN, values)
    db.execute("UPDATE outboxes SET waiting = waiting + 1 WHERE name = :outbox", values)


def leave(db: Connection, place: Place, state: PostState, reason: str | None, now: float) -> None:
    """For a post that is waiting."""
    line = place.outbox, place.line
    if head(db, *line) == place:
        query = """UPDATE post_lines SET lease = NULL, held_s = NULL, ready_at = ?, touched = ?
            WHERE outbox = ? AND line = ?"""
        db.execute(query, (now, now, *line))
    mark(db, place, state, reason, now)
    db.execute("UPDATE post_lines SET waiting = waiting - 1 WHERE outbox = ? AND line = ?", line)
    db.execute("DELETE FROM post_lines WHERE outbox = ? AND line = ? AND waiting = 0", line)
    db.execute("UPDATE outboxes SET waiting = waiting - 1 WHERE name = ?", (place.outbox,))


def mark(db: Connection, place: Place, state: PostState, reason: str | None, now: float) -> None:
    query = "UPDATE posts SET state = ?, reason = ?, settled_at = ? WHERE number = ?"
    db.execute(query, (state.value, reason, now, place.number))


def hold_line(db: Connection, place: Place, lease: str | None, for_s: float, now: float) -> None:
    """With no lease, it is a pause."""
    query = """UPDATE post_lines
        SET lease = :lease, held_s = :for_s, ready_at = :now + :for_s, touched = :now,
            abandoned = CASE WHEN lease IS NULL THEN 0
                WHEN abandoned < :suspect THEN abandoned + 1 ELSE abandoned END
        WHERE outbox = :outbox AND line = :line"""
    terms = {"lease": lease, "for_s": for_s, "now": now, "suspect": posts.SUSPECT}
    db.execute(query, place._asdict() | terms)


def is_out(db: Connection, place: Place, now: float) -> bool:
    query = """SELECT 1 FROM post_lines
        WHERE outbox = ? AND line = ? AND lease NOT NULL AND ready_at > ?"""
    leased = db.execute(query, (place.outbox, place.line, now)).fetchone()
    return bool(leased) and head(db, place.outbox, place.line) == place


def _why_full(db: Connection, place: Place) -> str | None:
    query = "SELECT 1 FROM outboxes WHERE name = ? AND waiting >= ?"
    if db.execute(query, (place.outbox, posts.MAX_WAITING)).fetchone():
        return posts.OUTBOX_FULL
    query = "SELECT 1 FROM post_lines WHERE outbox = ? AND line = ? AND waiting >= ?"
    if db.execute(query, (place.outbox, place.line, posts.MAX_WAITING_IN_LINE)).fetchone():
        return posts.LINE_FULL
    return None
