"""What consumers and hosts do to an outbox. These run inside their caller's transaction."""

from sqlite3 import Connection

from harness.store import posts
from harness.store.posts import (
    TOO_OLD,
    GivenUpCount,
    Hold,
    PostState,
    PostStatus,
    Scope,
    Taken,
    Terms,
)
from harness.store.records import PAGE_BYTES
from harness.store.sqlite.outbox import keeping, lines, reading
from harness.store.sqlite.outbox.lines import Place

_AT_ONCE = 200
"""Posts that one transaction looks at, so that it holds no commit up for long."""

_NEXT_LINE = """
    SELECT line FROM (
        SELECT * FROM (
            SELECT line, ready_at - :head_start_s AS due FROM post_lines
            WHERE outbox = :outbox AND ready_at <= :now AND held_s IS NULL
            ORDER BY ready_at LIMIT 1)
        UNION ALL SELECT * FROM (
            SELECT line, ready_at FROM post_lines
            WHERE outbox = :outbox AND ready_at <= :now AND :retries ORDER BY ready_at LIMIT 1))
    ORDER BY due LIMIT 1"""


def register(db: Connection, now: float, outbox: str, scope: Scope) -> Scope | None:
    known = reading.scopes(db)
    owners = [posts.owner_of(*each) for each in known.items()]
    if outbox in known or owners.count(posts.owner_of(outbox, scope)) >= posts.MAX_OUTBOXES:
        return known.get(outbox)
    # What a crash has left of an earlier outbox of that name may lie outside this scope.
    while sweep(db, now, outbox):
        pass
    query = "INSERT INTO outboxes (name, channel, prefix) VALUES (?, ?, ?)"
    db.execute(query, (outbox, scope.channel, scope.prefix))
    return scope


def remove(db: Connection, now: float, outbox: str) -> bool:
    """It leaves the settled posts, which can be many, to `sweep`."""
    query = "SELECT number FROM posts WHERE outbox = ? AND state = 'waiting'"
    keeping.delete(db, db.execute(query, (outbox,)).fetchall())
    db.execute("DELETE FROM post_lines WHERE outbox = ?", (outbox,))
    return db.execute("DELETE FROM outboxes WHERE name = ?", (outbox,)).rowcount > 0


def sweep(db: Connection, now: float, outbox: str) -> bool:
    """Delete some posts of a removed outbox. False when none is left, or the name is in use."""
    if outbox in reading.scopes(db):
        return False
    query = "SELECT number FROM posts WHERE outbox = ? LIMIT ?"
    return keeping.delete(db, db.execute(query, (outbox, 10 * _AT_ONCE)).fetchall()) > 0


def end_leases(db: Connection, now: float) -> None:
    db.execute("UPDATE post_lines SET ready_at = 0 WHERE lease NOT NULL")


def take(db: Connection, now: float, outbox: str, terms: Terms) -> Taken | None:
    taken: list[PostStatus] = []
    size = 0
    wanted = {"outbox": outbox, "now": now, "retries": terms.retries}
    wanted["head_start_s"] = posts.HEAD_START_S
    for _ in range(_AT_ONCE):
        ready = db.execute(_NEXT_LINE, wanted).fetchone()
        if ready is None or len(taken) == terms.limit or size >= PAGE_BYTES:
            break
        place = lines.head(db, outbox, ready[0])
        reason = _why_not(db, now, place, terms)
        if reason == TOO_OLD:
            lines.count_given_up(db, place, reason)
        if reason:
            lines.leave(db, place, PostState.GIVEN_UP, reason, now)
            continue
        taken.append(reading.status(db, place.number))
        query = "UPDATE posts SET tries = tries + 1 WHERE number = ? RETURNING length(content)"
        size += db.execute(query, (place.number,)).fetchall()[0][0]
        lines.hold_line(db, place, terms.lease, terms.lease_s, now)
    ready_at = reading.ready_at(db, outbox, terms.retries)
    if ready_at is None:
        return None
    return Taken(taken, ready_at - now)


def _why_not(db: Connection, now: float, place: Place, terms: Terms) -> str | None:
    query = "SELECT lapsed, since, joined_at FROM posts WHERE number = ?"
    lapsed, since, joined_at = db.execute(query, (place.number,)).fetchone()
    if lapsed:
        return str(lapsed)
    # The store's clock stands still while it is closed, and the time of day can be set back.
    if max(terms.unix_time - since, now - joined_at) > terms.max_age_s:
        return TOO_OLD
    return None


def ack(db: Connection, now: float, outbox: str, key: str) -> bool:
    place, state = _find(db, outbox, key)
    if place is None:
        return False
    if state == PostState.WAITING:
        lines.leave(db, place, PostState.POSTED, None, now)
    else:
        lines.mark(db, place, PostState.POSTED, None, now)
    return True


def put_back(db: Connection, now: float, hold: Hold, after_s: float) -> bool:
    place = _held(db, hold)
    if place:
        lines.hold_line(db, place, None, after_s, now)
    return place is not None


def give_up(db: Connection, now: float, hold: Hold, reason: str) -> bool:
    place = _held(db, hold)
    if place:
        lines.leave(db, place, PostState.GIVEN_UP, reason, now)
    return place is not None


def advance(db: Connection, now: float, hold: Hold, progress: int) -> bool:
    place = _held(db, hold)
    if place is None:
        return False
    db.execute("UPDATE posts SET progress = ? WHERE number = ?", (progress, place.number))
    query = """UPDATE post_lines SET ready_at = :now + held_s, touched = :now
        WHERE outbox = :outbox AND line = :line"""
    db.execute(query, place._asdict() | {"now": now})
    return True


def abandoned(db: Connection, now: float, hold: Hold) -> int:
    place = _held(db, hold)
    if place is None:
        return 0
    query = "SELECT abandoned FROM post_lines WHERE outbox = :outbox AND line = :line"
    return int(db.execute(query, place._asdict()).fetchone()[0])


def set_abandoned(db: Connection, now: float, hold: Hold, count: int) -> bool:
    place = _held(db, hold)
    if place:
        query = """UPDATE post_lines
            SET abandoned = :count, ready_at = :now + held_s, touched = :now
            WHERE outbox = :outbox AND line = :line"""
        db.execute(query, place._asdict() | {"now": now, "count": count})
    return place is not None


def resend(db: Connection, now: float, outbox: str, key: str, since: float) -> PostStatus | None:
    place, state = _find(db, outbox, key)
    if place is None:
        return None
    (lapsed,) = db.execute("SELECT lapsed FROM posts WHERE number = ?", (place.number,)).fetchone()
    if state == PostState.GIVEN_UP and lapsed:
        lines.mark(db, place, PostState.GIVEN_UP, lapsed, now)
    elif state == PostState.GIVEN_UP:
        lines.join(db, place, since, now)
    return reading.status(db, place.number)


def take_given_up_counts(db: Connection, now: float) -> list[GivenUpCount]:
    rows = db.execute("DELETE FROM given_up_counts RETURNING outbox, reason, count").fetchall()
    return [GivenUpCount(*row) for row in rows]


def _find(db: Connection, outbox: str, key: str) -> tuple[Place | None, str | None]:
    query = """SELECT line, number, state FROM posts JOIN outboxes ON name = outbox
        WHERE outbox = ? AND key = ?"""
    for line, number, state in db.execute(query, (outbox, key)).fetchall():
        return Place(outbox, line, number), state
    return None, None


def _held(db: Connection, hold: Hold) -> Place | None:
    place, state = _find(db, hold.outbox, hold.key)
    if place is None or state != PostState.WAITING:
        return None
    query = "SELECT 1 FROM post_lines WHERE outbox = ? AND line = ? AND lease = ?"
    leased = db.execute(query, (place.outbox, place.line, hold.lease)).fetchone()
    if leased and lines.head(db, place.outbox, place.line) == place:
        return place
    return None
