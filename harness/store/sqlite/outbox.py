"""The outbox on SQLite: `SqlitePosts`, and the outbox's part of a commit and of a prune.

`post_lines` has a row for each line in which posts wait. Its `ready_at` is the end of the head's
lease or pause, so finding work reads only the lines that have some. Its `held_s` is null until the
head has been handed out.

A function that writes runs inside its caller's transaction. `now` is always the store's own clock.
"""

import math
from collections.abc import Callable
from sqlite3 import Connection
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import msgspec
from msgspec.json import encode
from msgspec.structs import asdict

from harness.events import ApprovalRequested, ApprovalResolved, Attachment
from harness.store import posts
from harness.store.posts import (
    TOO_OLD,
    Backlog,
    Content,
    GivenUpCount,
    Hold,
    NewPost,
    PostState,
    PostStatus,
    Scope,
    Taken,
    Terms,
    no_longer_open,
)
from harness.store.records import PAGE_BYTES, one_page
from harness.store.sqlite.connections import FileConnection, MemoryConnection

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_ADD = """
    INSERT INTO posts (outbox, key, session, line, request, attachment, content)
    VALUES (?, ?, ?, ?, ?, ?, ?) RETURNING number"""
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
_decode_content = msgspec.json.Decoder(Content).decode

_STATUS = "SELECT content, outbox, number, state, reason, tries, progress FROM posts"
_BACKLOGS = """
    SELECT name, channel, prefix, waiting,
        (SELECT count(*) FROM posts WHERE outbox = name AND state = 'given_up'),
        (SELECT min(since) FROM posts WHERE outbox = name AND state = 'waiting')
    FROM outboxes ORDER BY name"""


class _PostRow(NamedTuple):
    outbox: str
    line: str
    number: int


class SqlitePosts:
    """Implements `harness.store.posts.PostStore`."""

    def __init__(
        self,
        reader: FileConnection | MemoryConnection,
        writer: FileConnection | MemoryConnection,
        check_in_place: Callable[[], None],
        clock: Callable[[], float],
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._check_in_place = check_in_place
        self._clock = clock

    async def start(self) -> None:
        """One process has the store at a time, so whatever is out was the last one's."""
        if await self.any_registered():
            await self._change(end_leases)

    async def register(self, outbox: str, scope: Scope) -> Scope | None:
        known = await self.scopes()
        return known.get(outbox) or await self._change(_register, outbox, scope)

    async def remove(self, outbox: str) -> bool:
        found = await self._change(_remove, outbox)
        while await self._change(_sweep, outbox):
            pass
        return found

    async def scopes(self) -> dict[str, Scope]:
        return await self._reader.call(_scopes)

    async def any_registered(self) -> bool:
        return bool(await self.scopes())

    async def take(self, outbox: str, terms: Terms) -> Taken | None:
        # Most calls find nothing, and need not stand in the way of a commit.
        ready_at = await self._reader.call(_ready_at, outbox, terms.retries)
        if ready_at is None:
            return None
        if ready_at > self._clock():
            return Taken([], ready_at - self._clock())
        return await self._change(_take, outbox, terms)

    async def ack(self, outbox: str, key: str) -> bool:
        return await self._change(_ack, outbox, key)

    async def put_back(self, hold: Hold, after_s: float) -> bool:
        return await self._change(_put_back, hold, after_s)

    async def give_up(self, hold: Hold, reason: str) -> bool:
        return await self._change(_give_up, hold, reason)

    async def advance(self, hold: Hold, progress: int) -> bool:
        return await self._change(_advance, hold, progress)

    async def abandoned(self, hold: Hold) -> int:
        return await self._change(_abandoned, hold)

    async def set_abandoned(self, hold: Hold, count: int) -> bool:
        return await self._change(_set_abandoned, hold, count)

    async def resend(self, outbox: str, key: str, unix_time: float) -> PostStatus | None:
        return await self._change(_resend, outbox, key, unix_time)

    async def of_message(self, session: str, message_id: str) -> list[PostStatus]:
        return await self._reader.call(_of_message, session, message_id)

    async def given_up(self, outbox: str, after: int, limit: int) -> list[PostStatus]:
        return await self._reader.call(_given_up, outbox, after, limit)

    async def backlogs(self) -> list[Backlog]:
        return await self._reader.call(_backlogs)

    async def take_given_up_counts(self) -> list[GivenUpCount]:
        if not await self._reader.call(_has_given_up_counts):
            return []
        return await self._change(_take_given_up_counts)

    async def _change(
        self,
        change: Callable[Concatenate[Connection, float, _Arguments], _Result],
        *args: _Arguments.args,
        **kw: _Arguments.kwargs,
    ) -> _Result:
        now = self._clock()

        def transaction(db: Connection) -> _Result:
            db.execute("BEGIN IMMEDIATE")
            with db:
                result = change(db, now, *args, **kw)
            self._check_in_place()
            return result

        return await self._writer.call(transaction)


# In a commit or a prune


def add(db: Connection, post: NewPost, now: float) -> None:
    content, event = post.content, post.content.event
    request = attachment = None
    if isinstance(event, ApprovalRequested):
        request = event.request_id
    if isinstance(event, Attachment):
        attachment = event.id
    for outbox, scope in _scopes(db).items():
        if not scope.takes(content):
            continue
        values = (
            outbox,
            content.key,
            content.session,
            post.line,
            request,
            attachment,
            encode(content),
        )
        [(number,)] = db.execute(_ADD, values).fetchall()
        links = [(number, content.session, message_id) for message_id in content.messages]
        db.executemany(
            "INSERT OR IGNORE INTO post_messages (number, session, id) VALUES (?, ?, ?)", links
        )
        row = _PostRow(outbox, post.line, number)
        _make_room(db, row, now)
        _join_line(db, row, content.at, now)


def close_request(db: Connection, event: ApprovalResolved, now: float) -> None:
    """A post that is out may be in the chat by now. `lapsed` stops it if it comes back."""
    reason = no_longer_open(event.outcome)
    query = "UPDATE posts SET lapsed = ? WHERE request = ? AND session = ?"
    db.execute(query, (reason, event.request_id, event.session))
    query = """SELECT outbox, line, number FROM posts
        WHERE request = ? AND session = ? AND state = 'waiting'"""
    for row in map(_PostRow._make, db.execute(query, (event.request_id, event.session)).fetchall()):
        if not _is_out(db, row, now):
            _leave_line(db, row, PostState.GIVEN_UP, reason, now)


def forget(db: Connection, session: str, now: float) -> None:
    query = "SELECT outbox, line, number FROM posts WHERE session = ? AND state = 'waiting'"
    for row in map(_PostRow._make, db.execute(query, (session,)).fetchall()):
        _leave_line(db, row, PostState.GIVEN_UP, None, now)
    for table in ("posts", "post_messages"):
        db.execute(f"DELETE FROM {table} WHERE session = ?", (session,))


def prune(db: Connection, settled_before: float, limit: int) -> int:
    query = "SELECT number FROM posts WHERE settled_at < ? LIMIT ?"
    return _delete(db, db.execute(query, (settled_before, limit)).fetchall())


def _delete(db: Connection, numbers: list[tuple[int]]) -> int:
    for table in ("posts", "post_messages"):
        db.executemany(f"DELETE FROM {table} WHERE number = ?", numbers)
    return len(numbers)


# The calls of consumers and hosts


def _register(db: Connection, now: float, outbox: str, scope: Scope) -> Scope | None:
    known = _scopes(db)
    owners = [posts.owner_of(*each) for each in known.items()]
    if outbox in known or owners.count(posts.owner_of(outbox, scope)) >= posts.MAX_OUTBOXES:
        return known.get(outbox)
    # What a crash has left of an earlier outbox of that name may lie outside this scope.
    while _sweep(db, now, outbox):
        pass
    query = "INSERT INTO outboxes (name, channel, prefix) VALUES (?, ?, ?)"
    db.execute(query, (outbox, scope.channel, scope.prefix))
    return scope


def _remove(db: Connection, now: float, outbox: str) -> bool:
    """Remove an outbox. Its settled posts, which can be many, are left to `_sweep`."""
    query = "SELECT number FROM posts WHERE outbox = ? AND state = 'waiting'"
    _delete(db, db.execute(query, (outbox,)).fetchall())
    db.execute("DELETE FROM post_lines WHERE outbox = ?", (outbox,))
    return db.execute("DELETE FROM outboxes WHERE name = ?", (outbox,)).rowcount > 0


def _sweep(db: Connection, now: float, outbox: str) -> bool:
    """Delete some posts of a removed outbox. False when none is left, or the name is in use."""
    if outbox in _scopes(db):
        return False
    query = "SELECT number FROM posts WHERE outbox = ? LIMIT ?"
    return _delete(db, db.execute(query, (outbox, 10 * _AT_ONCE)).fetchall()) > 0


def end_leases(db: Connection, now: float) -> None:
    db.execute("UPDATE post_lines SET ready_at = 0 WHERE lease NOT NULL")


def _take(db: Connection, now: float, outbox: str, terms: Terms) -> Taken | None:
    taken: list[PostStatus] = []
    size = 0
    wanted = {"outbox": outbox, "now": now, "retries": terms.retries}
    wanted["head_start_s"] = posts.HEAD_START_S
    for _ in range(_AT_ONCE):
        ready = db.execute(_NEXT_LINE, wanted).fetchone()
        if ready is None or len(taken) == terms.limit or size >= PAGE_BYTES:
            break
        row = _head(db, outbox, ready[0])
        reason = _why_not(db, now, row, terms)
        if reason == TOO_OLD:
            _count_given_up(db, row, reason)
        if reason:
            _leave_line(db, row, PostState.GIVEN_UP, reason, now)
            continue
        taken.append(_status(db, row.number))
        query = "UPDATE posts SET tries = tries + 1 WHERE number = ? RETURNING length(content)"
        size += db.execute(query, (row.number,)).fetchall()[0][0]
        _hold_line(db, row, terms.lease, terms.lease_s, now)
    ready_at = _ready_at(db, outbox, terms.retries)
    if ready_at is None:
        return None
    return Taken(taken, ready_at - now)


def _why_not(db: Connection, now: float, row: _PostRow, terms: Terms) -> str | None:
    query = "SELECT lapsed, since, joined_at FROM posts WHERE number = ?"
    lapsed, since, joined_at = db.execute(query, (row.number,)).fetchone()
    if lapsed:
        return str(lapsed)
    # The store's clock stands still while it is closed, and the time of day can be set back.
    if max(terms.unix_time - since, now - joined_at) > terms.max_age_s:
        return TOO_OLD
    return None


def _ack(db: Connection, now: float, outbox: str, key: str) -> bool:
    row, state = _find(db, outbox, key)
    if row is None:
        return False
    if state == PostState.WAITING:
        _leave_line(db, row, PostState.POSTED, None, now)
    else:
        _mark(db, row, PostState.POSTED, None, now)
    return True


def _put_back(db: Connection, now: float, hold: Hold, after_s: float) -> bool:
    row = _held(db, hold)
    if row:
        _hold_line(db, row, None, after_s, now)
    return row is not None


def _give_up(db: Connection, now: float, hold: Hold, reason: str) -> bool:
    row = _held(db, hold)
    if row:
        _leave_line(db, row, PostState.GIVEN_UP, reason, now)
    return row is not None


def _advance(db: Connection, now: float, hold: Hold, progress: int) -> bool:
    row = _held(db, hold)
    if row is None:
        return False
    db.execute("UPDATE posts SET progress = ? WHERE number = ?", (progress, row.number))
    query = """UPDATE post_lines SET ready_at = :now + held_s, touched = :now
        WHERE outbox = :outbox AND line = :line"""
    db.execute(query, row._asdict() | {"now": now})
    return True


def _abandoned(db: Connection, now: float, hold: Hold) -> int:
    row = _held(db, hold)
    if row is None:
        return 0
    query = "SELECT abandoned FROM post_lines WHERE outbox = :outbox AND line = :line"
    return int(db.execute(query, row._asdict()).fetchone()[0])


def _set_abandoned(db: Connection, now: float, hold: Hold, count: int) -> bool:
    row = _held(db, hold)
    if row:
        query = """UPDATE post_lines
            SET abandoned = :count, ready_at = :now + held_s, touched = :now
            WHERE outbox = :outbox AND line = :line"""
        db.execute(query, row._asdict() | {"now": now, "count": count})
    return row is not None


def _resend(db: Connection, now: float, outbox: str, key: str, since: float) -> PostStatus | None:
    row, state = _find(db, outbox, key)
    if row is None:
        return None
    (lapsed,) = db.execute("SELECT lapsed FROM posts WHERE number = ?", (row.number,)).fetchone()
    if state == PostState.GIVEN_UP and lapsed:
        _mark(db, row, PostState.GIVEN_UP, lapsed, now)
    elif state == PostState.GIVEN_UP:
        _join_line(db, row, since, now)
    return _status(db, row.number)


def _take_given_up_counts(db: Connection, now: float) -> list[GivenUpCount]:
    rows = db.execute("DELETE FROM given_up_counts RETURNING outbox, reason, count").fetchall()
    return [GivenUpCount(*row) for row in rows]


def _find(db: Connection, outbox: str, key: str) -> tuple[_PostRow | None, str | None]:
    query = """SELECT line, number, state FROM posts JOIN outboxes ON name = outbox
        WHERE outbox = ? AND key = ?"""
    for line, number, state in db.execute(query, (outbox, key)).fetchall():
        return _PostRow(outbox, line, number), state
    return None, None


def _held(db: Connection, hold: Hold) -> _PostRow | None:
    row, state = _find(db, hold.outbox, hold.key)
    if row is None or state != PostState.WAITING:
        return None
    query = "SELECT 1 FROM post_lines WHERE outbox = ? AND line = ? AND lease = ?"
    leased = db.execute(query, (row.outbox, row.line, hold.lease)).fetchone()
    if leased and _head(db, row.outbox, row.line) == row:
        return row
    return None


# Lines


def _head(db: Connection, outbox: str, line: str) -> _PostRow:
    (number,) = db.execute(_HEAD, (outbox, line)).fetchone()
    return _PostRow(outbox, line, number)


def _make_room(db: Connection, row: _PostRow, now: float) -> None:
    """In a full outbox, give up the last post of a line that is longer than this one will be."""
    if _why_full(db, row) != posts.OUTBOX_FULL:
        return
    for last in map(_PostRow._make, db.execute(_LAST_OF_LONGEST, row._asdict()).fetchall()):
        _leave_line(db, last, PostState.GIVEN_UP, posts.OUTBOX_FULL, now)
        _count_given_up(db, last, posts.OUTBOX_FULL)


def _count_given_up(db: Connection, row: _PostRow, reason: str) -> None:
    db.execute(_COUNT, (row.outbox, reason))


def _join_line(db: Connection, row: _PostRow, since: float, now: float) -> None:
    """Put a post that is not waiting at the end of its line, or give it up if that is full."""
    full = _why_full(db, row)
    if full:
        _mark(db, row, PostState.GIVEN_UP, full, now)
        _count_given_up(db, row, full)
        return
    values = row._asdict() | {"since": since, "now": now}
    db.execute(_WAIT, values)
    db.execute(_JOIN, values)
    db.execute("UPDATE outboxes SET waiting = waiting + 1 WHERE name = :outbox", values)


def _leave_line(
    db: Connection, row: _PostRow, state: PostState, reason: str | None, now: float
) -> None:
    """Take a waiting post out of its line, and settle it."""
    line = row.outbox, row.line
    if _head(db, *line) == row:
        query = """UPDATE post_lines SET lease = NULL, held_s = NULL, ready_at = ?, touched = ?
            WHERE outbox = ? AND line = ?"""
        db.execute(query, (now, now, *line))
    _mark(db, row, state, reason, now)
    db.execute("UPDATE post_lines SET waiting = waiting - 1 WHERE outbox = ? AND line = ?", line)
    db.execute("DELETE FROM post_lines WHERE outbox = ? AND line = ? AND waiting = 0", line)
    db.execute("UPDATE outboxes SET waiting = waiting - 1 WHERE name = ?", (row.outbox,))


def _mark(db: Connection, row: _PostRow, state: PostState, reason: str | None, now: float) -> None:
    query = "UPDATE posts SET state = ?, reason = ?, settled_at = ? WHERE number = ?"
    db.execute(query, (state.value, reason, now, row.number))


def _hold_line(db: Connection, row: _PostRow, lease: str | None, for_s: float, now: float) -> None:
    """Keep a line from being handed out for a time: under a lease, or with none as a pause."""
    query = """UPDATE post_lines
        SET lease = :lease, held_s = :for_s, ready_at = :now + :for_s, touched = :now,
            abandoned = CASE WHEN lease IS NULL THEN 0
                WHEN abandoned < :suspect THEN abandoned + 1 ELSE abandoned END
        WHERE outbox = :outbox AND line = :line"""
    terms = {"lease": lease, "for_s": for_s, "now": now, "suspect": posts.SUSPECT}
    db.execute(query, row._asdict() | terms)


def _is_out(db: Connection, row: _PostRow, now: float) -> bool:
    query = """SELECT 1 FROM post_lines
        WHERE outbox = ? AND line = ? AND lease NOT NULL AND ready_at > ?"""
    leased = db.execute(query, (row.outbox, row.line, now)).fetchone()
    return bool(leased) and _head(db, row.outbox, row.line) == row


def _why_full(db: Connection, row: _PostRow) -> str | None:
    query = "SELECT 1 FROM outboxes WHERE name = ? AND waiting >= ?"
    if db.execute(query, (row.outbox, posts.MAX_WAITING)).fetchone():
        return posts.OUTBOX_FULL
    query = "SELECT 1 FROM post_lines WHERE outbox = ? AND line = ? AND waiting >= ?"
    if db.execute(query, (row.outbox, row.line, posts.MAX_WAITING_IN_LINE)).fetchone():
        return posts.LINE_FULL
    return None


# Reading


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


def _status(db: Connection, number: int) -> PostStatus:
    return _statuses(db, "number = ?", number)[0]


def _of_message(db: Connection, session: str, message_id: str) -> list[PostStatus]:
    linked = "SELECT number FROM post_messages WHERE session = ? AND id = ?"
    return _statuses(db, f"number IN ({linked}) ORDER BY number", session, message_id)


def _given_up(db: Connection, outbox: str, after: int, limit: int) -> list[PostStatus]:
    query = """SELECT number, length(content) FROM posts
        WHERE outbox = ? AND state = 'given_up' AND number > ? ORDER BY number LIMIT ?"""
    db.execute("BEGIN")
    with db:
        rows = db.execute(query, (outbox, after, limit)).fetchall()
        return [_status(db, number) for number, _ in one_page(rows, lambda row: row[1])]


def _backlogs(db: Connection) -> list[Backlog]:
    return [Backlog(*row) for row in db.execute(_BACKLOGS).fetchall()]


def _scopes(db: Connection) -> dict[str, Scope]:
    rows = db.execute("SELECT name, channel, prefix FROM outboxes").fetchall()
    return {name: Scope(channel, prefix) for name, channel, prefix in rows}


def _ready_at(db: Connection, outbox: str, retries: bool) -> float | None:
    """When its first line is ready. `None` if there is no such outbox."""
    first = "SELECT min(ready_at) FROM post_lines WHERE outbox = name"
    if not retries:
        first += " AND held_s IS NULL"
    query = f"SELECT coalesce(({first}), ?) FROM outboxes WHERE name = ?"
    for (at,) in db.execute(query, (math.inf, outbox)).fetchall():
        return float(at)
    return None


def _has_given_up_counts(db: Connection) -> bool:
    return bool(db.execute("SELECT 1 FROM given_up_counts LIMIT 1").fetchall())
