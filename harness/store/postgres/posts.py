"""`PostgresPosts`: the outbox's calls, whose rules are SQL functions in the `version_` folders."""

from typing import Any, LiteralString

import msgspec
from msgspec.structs import asdict

from harness.store import posts
from harness.store.postgres import columns
from harness.store.postgres.batches import post_bounds
from harness.store.postgres.columns import text_of
from harness.store.postgres.database import Database
from harness.store.posts import (
    TOO_OLD,
    Backlog,
    Content,
    GivenUpCount,
    Hold,
    PostState,
    PostStatus,
    Scope,
    Taken,
    Terms,
)
from harness.store.records import PAGE_BYTES

_decode_content = msgspec.json.Decoder(Content).decode

_STATUS = "SELECT content, seq, outbox, number, state, reason, tries, progress FROM"
_NEXT_IN = """
    SELECT coalesce((SELECT min(ready_at) FROM midturn.post_lines WHERE outbox = name), 'infinity')
        - midturn.clock()
    FROM midturn.outboxes WHERE name = %s"""
_NEXT_UNTRIED_IN = """
    SELECT coalesce((
        SELECT min(ready_at) FROM midturn.post_lines WHERE outbox = name AND held_s IS NULL
    ), 'infinity') - midturn.clock()
    FROM midturn.outboxes WHERE name = %s"""
# It skips the rows that a commit holds, so the two cannot deadlock.
_TAKE_COUNTS = """
    DELETE FROM midturn.given_up_counts WHERE (outbox, reason) IN (
        SELECT outbox, reason FROM midturn.given_up_counts FOR UPDATE SKIP LOCKED)
    RETURNING outbox, reason, count"""
_ABANDONED = """
    SELECT abandoned FROM midturn.posts AS post JOIN midturn.post_lines USING (outbox, line)
    WHERE outbox = %s AND key = %s AND midturn.is_held(post, %s)"""
_GIVEN_UP = """(
        SELECT *, sum(octet_length(content)) OVER (ORDER BY number) - octet_length(content) AS ahead
        FROM midturn.posts WHERE outbox = %s AND state = 'given_up' AND number > %s
        ORDER BY number LIMIT %s) AS counted
    WHERE ahead < %s ORDER BY number"""
_BACKLOGS = """
    SELECT name, channel, prefix, waiting,
        (SELECT count(*) FROM midturn.posts WHERE outbox = name AND state = 'given_up'),
        (SELECT min(since) FROM midturn.posts WHERE outbox = name AND state = 'waiting')
    FROM midturn.outboxes ORDER BY name"""


class PostgresPosts:
    """Implements `harness.store.posts.PostStore`."""

    def __init__(self, database: Database) -> None:
        self._rows, self._value = database.rows, database.value

    async def register(self, outbox: str, scope: Scope) -> Scope | None:
        known = await self.scopes()
        if outbox not in known:
            channel = None
            if scope.channel is not None:
                channel = scope.channel.encode()
            values = outbox, channel, scope.prefix.encode(), posts.MAX_OUTBOXES
            await self._rows("SELECT midturn.register(%s, %s, %s, %s)", *values)
            known = await self.scopes()
        return known.get(outbox)

    async def scopes(self) -> dict[str, Scope]:
        rows = await self._rows("SELECT name, channel, prefix FROM midturn.outboxes")
        return {name: Scope(text_of(channel), prefix.decode()) for name, channel, prefix in rows}

    async def remove(self, outbox: str) -> bool:
        query = "DELETE FROM midturn.outboxes WHERE name = %s RETURNING true"
        return bool(await self._value(query, outbox))

    async def any_registered(self) -> bool:
        return True

    async def take(self, outbox: str, terms: Terms) -> Taken | None:
        taken: list[PostStatus] = []
        next_in = _NEXT_IN if terms.retries else _NEXT_UNTRIED_IN
        # Most calls find nothing, and need not stand in the way of a commit.
        next_in_s = await self._value(next_in, outbox)
        if next_in_s is not None and next_in_s <= 0:
            lease = columns.key(terms.lease), float(terms.lease_s), terms.limit, PAGE_BYTES
            age = float(terms.max_age_s), float(terms.unix_time), TOO_OLD.encode()
            order = terms.retries, posts.HEAD_START_S, posts.SUSPECT
            source = "midturn.take_posts(%s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s)"
            taken = await self._statuses(source, outbox, *lease, *age, *order)
            next_in_s = await self._value(next_in, outbox)
        if next_in_s is None:
            return None
        return Taken(taken, next_in_s)

    async def ack(self, outbox: str, key: str) -> bool:
        return bool(await self._value("SELECT midturn.ack_post(%s, %s)", outbox, columns.key(key)))

    async def put_back(self, hold: Hold, after_s: float) -> bool:
        return await self._if_held("midturn.put_post_back", hold, float(after_s))

    async def give_up(self, hold: Hold, reason: str) -> bool:
        return await self._if_held("midturn.give_post_up", hold, reason.encode())

    async def advance(self, hold: Hold, progress: int) -> bool:
        return await self._if_held("midturn.advance_post", hold, progress)

    async def abandoned(self, hold: Hold) -> int:
        held = hold.outbox, columns.key(hold.key), columns.key(hold.lease)
        return await self._value(_ABANDONED, *held) or 0

    async def set_abandoned(self, hold: Hold, count: int) -> bool:
        return await self._if_held("midturn.set_abandoned", hold, count)

    async def resend(self, outbox: str, key: str, unix_time: float) -> PostStatus | None:
        values = outbox, columns.key(key), float(unix_time), post_bounds()
        for status in await self._statuses("midturn.resend_post(%s, %s, %s, %s)", *values):
            return status
        return None

    async def of_message(self, session: str, message_id: str) -> list[PostStatus]:
        source = "midturn.posts WHERE session = %s AND %s = ANY (messages) ORDER BY number"
        return await self._statuses(source, session.encode(), columns.key(message_id))

    async def given_up(self, outbox: str, after: int, limit: int) -> list[PostStatus]:
        return await self._statuses(_GIVEN_UP, outbox, after, limit, PAGE_BYTES)

    async def backlogs(self) -> list[Backlog]:
        rows = await self._rows(_BACKLOGS)
        return [
            Backlog(name, text_of(channel), prefix.decode(), *counts)
            for name, channel, prefix, *counts in rows
        ]

    async def take_given_up_counts(self) -> list[GivenUpCount]:
        rows = await self._rows(_TAKE_COUNTS)
        return [GivenUpCount(outbox, reason.decode(), count) for outbox, reason, count in rows]

    async def _if_held(self, function: LiteralString, hold: Hold, value: object) -> bool:
        held = hold.outbox, columns.key(hold.key), columns.key(hold.lease)
        return bool(await self._value(f"SELECT {function}(%s, %s, %s, %s)", *held, value))

    async def _statuses(self, source: LiteralString, *values: object) -> list[PostStatus]:
        return [_status(*row) for row in await self._rows(f"{_STATUS} {source}", *values)]


def _status(data: bytes, seq: int, outbox: str, number: int, state: str, *rest: Any) -> PostStatus:
    content = _decode_content(data)
    content.event.seq = seq or None
    reason, tries, progress = rest
    return PostStatus(
        **asdict(content),
        outbox=outbox,
        number=number,
        state=PostState(state),
        reason=text_of(reason),
        tries=tries,
        progress=progress,
    )
