"""`PostgresHosts`: terms, owners and inboxes, whose rules are in version_1/2_hosts.sql."""

from collections import deque
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from typing import Self

import anyio
import msgspec
import psycopg
from msgspec.json import encode

from harness.events import Event
from harness.store.encoding import decode_event, decode_record
from harness.store.hosts import (
    Capacity,
    Claim,
    Delta,
    Leftover,
    Mail,
    Membership,
    Updates,
    mail_hint,
)
from harness.store.postgres import batches
from harness.store.postgres.address import Address
from harness.store.postgres.columns import as_json, in_json, key, text_of
from harness.store.postgres.database import Connection, Database, Track, connect
from harness.store.postgres.migrations import FORMAT_VERSION
from harness.store.records import Batch, HeldThread

_NEWS_AT_ONCE = 200
_CALLS_AT_ONCE = 100
_LEFTOVERS_AT_ONCE = 5000

_COMMIT = """SELECT midturn.fill_bodies(midturn.commit(
    %s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s), %b, %b, %b)"""
# A delta follows the event whose `seq` it has. The first row says what has been pruned.
_NEWS = """
    SELECT -1::bigint, pruned_seq, NULL::bytea FROM midturn.store
    UNION ALL (SELECT seq, 0, data FROM midturn.events WHERE seq > %s ORDER BY seq LIMIT %s)
    UNION ALL (SELECT after_seq, number, data FROM midturn.deltas WHERE number > %s AND term <> %s
        ORDER BY number LIMIT %s)
    ORDER BY 1, 2 LIMIT 1 + %s"""

_decode_capacity = msgspec.json.Decoder(Capacity).decode
_decode_delta = msgspec.json.Decoder(Delta).decode
_LOOK_EVERY_S = 1


class PostgresHosts:
    """Implements `harness.store.hosts.HostStore`."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._rows, self._value = database.rows, database.value

    async def join(self, term: str, name: str, lease_s: float) -> None:
        values = term, name, float(lease_s), encode(Capacity(accepting=False)), FORMAT_VERSION
        await self._rows("SELECT midturn.join(%s, %s, %s, %s, %s)", *values, track=Track.LEASE)

    async def renew(self, term: str, lease_s: float, capacity: Capacity) -> Membership:
        query = "SELECT * FROM midturn.renew(%s, %s, %s)"
        rows = await self._rows(query, term, float(lease_s), encode(capacity), track=Track.LEASE)
        others = {other: _decode_capacity(data) for other, data in rows if other}
        return Membership(others, [data.decode() for other, data in rows if other is None])

    async def leave(self, term: str) -> None:
        await self._rows("DELETE FROM midturn.hosts WHERE term = %s", term, track=Track.LEASE)

    async def claim(self, term: str, sessions: Collection[str]) -> dict[str, Claim]:
        keys = [session.encode() for session in sessions]
        rows = await self._rows("SELECT * FROM midturn.claim(%s, %b)", term, keys)
        return {
            session.decode(): Claim(owner, record and decode_record(record), has_work)
            for session, owner, record, has_work in rows
        }

    async def release(self, term: str, new_owners: Mapping[str, str | None]) -> None:
        keys = [session.encode() for session in new_owners]
        await self._rows(
            "SELECT midturn.release(%s, %b, %s)", term, keys, list(new_owners.values())
        )

    async def commit(self, term: str, number: int, batch: Batch, deltas: Sequence[Delta]) -> None:
        pieces = as_json([{"after": each.after, "data": in_json(encode(each))} for each in deltas])
        values = term, number, batches.touched(batch), bool(batch), pieces
        rest = *batches.arguments(batch), *batches.bodies_with_images(batch)
        base = await self._value(_COMMIT, *values, *rest, track=Track.COMMIT)
        batches.number_events(batch, base)

    async def updates(self, term: str, after_seq: int, after_delta: int) -> Updates:
        most = _NEWS_AT_ONCE
        first, *rows = await self._rows(_NEWS, after_seq, most, after_delta, term, most, most)
        items: list[Event | Delta] = []
        for seq, number, data in rows:
            if number:
                items.append(msgspec.structs.replace(_decode_delta(data), after=seq, number=number))
            else:
                items.append(msgspec.structs.replace(decode_event(data), seq=seq))
        return Updates(items, pruned_seq=first[1], is_all=len(rows) < most)

    async def send(self, term: str, owner: str, call_id: str, request: bytes) -> bool:
        values = term, owner, call_id, request, mail_hint(owner)
        return bool(await self._value("SELECT midturn.send(%s, %s, %s, %s, %s)", *values))

    async def answer(self, call_id: str, answer: bytes) -> None:
        query = "UPDATE midturn.calls SET answer = %s, request = '' WHERE id = %s"
        await self._rows(query, answer, call_id)

    async def mail(
        self, term: str, serving: Collection[str], awaited: Collection[str], done: Collection[str]
    ) -> Mail:
        ids = list(serving), list(awaited), list(done)
        rows = await self._rows(
            "SELECT * FROM midturn.mail(%s, %s, %s, %s, %s)", term, *ids, _CALLS_AT_ONCE
        )
        calls = [(call_id, data) for call_id, is_call, data in rows if is_call]
        answers = {call_id: data for call_id, is_call, data in rows if not is_call}
        return Mail(calls, answers, is_all=len(calls) < _CALLS_AT_ONCE)

    async def leftovers(self, term: str, after: int) -> list[Leftover]:
        query = "SELECT * FROM midturn.leftovers(%s, %s, %s)"
        rows = await self._rows(query, term, after, _LEFTOVERS_AT_ONCE)
        found = []
        for number, folder, at, thread, held_by in rows:
            held = None
            if thread is not None:
                held = HeldThread(thread.decode(), text_of(held_by))
            found.append(Leftover(number, folder, at, held))
        return found

    async def take_duty(self, term: str, name: str) -> bool:
        return bool(await self._value("SELECT midturn.take_duty(%s, %s)", term, key(name)))

    async def give_duty_back(self, term: str, name: str) -> None:
        query = "DELETE FROM midturn.duties WHERE name = %s AND term = %s"
        await self._rows(query, key(name), term)

    async def hint(self, topics: Collection[str]) -> None:
        query = "SELECT pg_notify('midturn', topic) FROM unnest(%s::text[]) AS topic"
        await self._database.rows_once(query, list(topics))

    def hints(self) -> AbstractAsyncContextManager[AsyncIterator[str] | None]:
        return listen(self._database)


class _Hints:
    def __init__(self, database: Database, connection: Connection) -> None:
        self._database = database
        self._connection = connection
        self._heard: deque[str] = deque()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        try:
            while not self._heard:
                self._database.require_current(self._connection)
                with anyio.move_on_after(_LOOK_EVERY_S):
                    await anyio.wait_readable(self._connection.fileno())
                self._heard.extend(hint.payload for hint in self._connection.notifies(timeout=0))
        except psycopg.Error as error:
            raise self._database.translate(error) from None
        return self._heard.popleft()


def _start_listening(address: Address) -> Connection | None:
    connection = connect(address)
    try:
        # Behind a pooler, LISTEN would stay on a connection that others get next.
        if not connection.is_pooled:
            connection.execute("LISTEN midturn")
            return connection
    except psycopg.Error:
        connection.close()
        raise
    connection.close()
    return None


@asynccontextmanager
async def listen(database: Database) -> AsyncIterator[AsyncIterator[str] | None]:
    try:
        # Not abandoned, or nobody would close it. `connect_timeout` bounds the wait.
        connection = await anyio.to_thread.run_sync(_start_listening, database.address)
    except psycopg.Error as error:
        raise database.translate(error) from None
    if connection is None:
        yield None
        return
    with closing(connection):
        yield _Hints(database, connection)
