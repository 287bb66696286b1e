"""`PostgresStore`, and how one is opened.

An event's `seq` is given by the commit that stores it, so it stands in a column beside the data.
"""

import logging
import math
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

import anyio
import msgspec
import psycopg
from msgspec.structs import replace

from harness.errors import StoreError
from harness.events import Event, ReceiptChanged
from harness.store.encoding import (
    decode_entry,
    decode_event,
    decode_failed,
    decode_images,
    decode_receipt,
    decode_record,
    needs_body,
    stand_in_body,
)
from harness.store.hosts import FORGOTTEN_HINT
from harness.store.postgres import batches
from harness.store.postgres.address import Address
from harness.store.postgres.columns import key, text_of
from harness.store.postgres.database import Database, connect, open_database
from harness.store.postgres.hosts import PostgresHosts
from harness.store.postgres.migrations import migrate
from harness.store.postgres.notes import PostgresNotes
from harness.store.postgres.posts import PostgresPosts
from harness.store.records import (
    EVENT_PAGE_BYTES,
    PAGE_BYTES,
    TRANSCRIPT_PAGE_BYTES,
    TRANSCRIPT_PAGE_ITEMS,
    Batch,
    EventPage,
    Forgotten,
    HeldThread,
    HistoryItem,
    Listing,
    PastMessage,
    Pruned,
    Retention,
    SessionRecord,
    TokenCount,
    TranscriptPage,
    Unsettled,
    alias_of,
    named_totals,
)

_PRUNED_AT_ONCE = 5000
"""Rows of each kind. A prune holds up every host's commits."""
_OTHER_HOSTS_WAIT_S = 10
"""A host that was killed counts as live until its lease runs out."""

_BEHIND = """
    SELECT name FROM midturn.hosts WHERE expires_at > midturn.clock()
    AND forgotten_up_to < (SELECT max(number) FROM midturn.forgotten WHERE folder = %s)"""
_SAVE = """SELECT midturn.fill_bodies(
    midturn.save(%s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s), %b, %b, %b)"""
_PRUNE = "SELECT * FROM midturn.prune(%s, %s, %s, %s, %s, %s)"
_PRUNE_TITLES = "SELECT midturn.prune_titles(%s, %s::integer)"
_LISTINGS = "SELECT session, title, active_at FROM midturn.sessions WHERE record IS NOT NULL"
_RECENT_SESSIONS = f"""{_LISTINGS} AND (active_at, session) < (%s, %s)
    AND session >= %s AND session < %s ORDER BY active_at DESC, session DESC LIMIT %s"""
_UNSETTLED = """
    SELECT b.id, progress, CASE WHEN octet_length(body) <= %s THEN body END,
        receipt, receipt_seq, seq, at FROM midturn.bodies AS b,
    LATERAL (SELECT * FROM midturn.messages WHERE session = b.session AND id = b.id OFFSET 0) AS m
    WHERE b.session = %s"""
_BODY = "SELECT body FROM midturn.bodies WHERE session = %s AND id = %s"
_ATTACHMENT = """
    SELECT substr(data, least(%s::bigint, octet_length(data))::integer + 1,
        least(%s::bigint, octet_length(data))::integer)
    FROM midturn.attachments WHERE session = %s AND id = %s"""
_HISTORY = """
    SELECT seq, item FROM (
        SELECT seq, item, sum(octet_length(item)) OVER (ORDER BY seq) - octet_length(item) AS ahead
        FROM midturn.history WHERE session = %s AND seq > %s ORDER BY seq LIMIT %s) AS counted
    WHERE ahead < %s ORDER BY seq"""
_PAGE = """
    SELECT seq, data FROM (
        SELECT *, sum(octet_length(data)) OVER ahead AS size, row_number() OVER ahead AS place
        FROM found WINDOW ahead AS (ORDER BY seq)) AS counted
    WHERE size <= %s OR place = 1"""
_ALL_EVENTS = f"""
    WITH found AS (SELECT * FROM midturn.events WHERE seq > %s AND seq <= %s ORDER BY seq LIMIT %s)
    SELECT pruned_seq, NULL FROM midturn.store UNION ALL {_PAGE}"""
_SESSION_EVENTS = f"""
    WITH found AS (
        SELECT * FROM midturn.events WHERE session = %s AND seq > %s AND seq <= %s
        ORDER BY seq LIMIT %s)
    SELECT greatest(unowned_seq, (SELECT pruned_seq FROM midturn.sessions WHERE session = %s)), NULL
    FROM midturn.store UNION ALL {_PAGE}"""

_Event = TypeVar("_Event", bound=Event)
_decode_item = msgspec.json.Decoder(HistoryItem).decode

log = logging.getLogger("midturn")


class PostgresStore:
    """Implements `harness.store.hosts.SharedStore`."""

    durable = True

    def __init__(self, database: Database, store_id: str) -> None:
        self.id = store_id
        self.posts = PostgresPosts(database)
        self.notes = PostgresNotes(database)
        self.hosts = PostgresHosts(database)
        self.database = database
        self._rows, self._value = database.rows, database.value

    async def commit(self, batch: Batch) -> None:
        """With no fence. A host commits through `hosts`."""
        values = *batches.arguments(batch), *batches.bodies_with_images(batch)
        [(base,)] = await self.database.rows_once(_SAVE, *values)
        batches.number_events(batch, base)

    async def prune(self, retention: Retention) -> Pruned:
        ages = float(retention.receipts_s), float(retention.sessions_s)
        sizes = retention.attachment_bytes, float(retention.history_s), _PRUNED_AT_ONCE
        [counts] = await self._rows(_PRUNE, retention.events, *ages, *sizes)
        await self._rows(_PRUNE_TITLES, float(retention.history_s), _PRUNED_AT_ONCE)
        return Pruned(*counts)

    async def sweep(self) -> bool:
        return bool(await self._value("SELECT midturn.sweep()"))

    async def finish_forgetting(self, forgotten: Forgotten) -> None:
        give_up_at = anyio.current_time() + _OTHER_HOSTS_WAIT_S
        with suppress(StoreError):
            await self.hosts.hint([FORGOTTEN_HINT])
        while behind := await self._rows(_BEHIND, forgotten.folder):
            if anyio.current_time() > give_up_at:
                names = ", ".join(name for (name,) in behind)
                log.warning("%s may still have a copy of a forgotten session, for now", names)
                return
            await anyio.sleep(0.05)

    async def session(self, session: str) -> SessionRecord | None:
        query = "SELECT record FROM midturn.sessions WHERE session = %s"
        record = await self._value(query, session.encode())
        if record is None:
            return None
        return decode_record(record)

    async def sessions(self, after: str, limit: int) -> list[str]:
        query = """SELECT session FROM midturn.sessions WHERE session > %s AND record IS NOT NULL
            ORDER BY 1 LIMIT %s"""
        rows = await self._rows(query, after.encode(errors="surrogatepass"), _count(limit))
        return [session.decode() for (session,) in rows]

    async def recent_sessions(
        self, prefix: str, after: Listing | None, limit: int
    ) -> list[Listing]:
        after = after or Listing("", active_at=math.inf)
        keys = prefix.encode(), prefix.encode() + b"\xff"  # No UTF-8 has that byte.
        values = float(after.active_at), after.session.encode(), *keys, _count(limit)
        return [_listing(*row) for row in await self._rows(_RECENT_SESSIONS, *values)]

    async def listings(self, sessions: Sequence[str]) -> list[Listing]:
        keys = [session.encode() for session in sessions]
        rows = await self._rows(f"{_LISTINGS} AND session = ANY (%s)", keys)
        return [_listing(*row) for row in rows]

    async def sessions_with_work(self) -> list[str]:
        query = """SELECT session FROM midturn.bodies
            UNION SELECT session FROM midturn.sessions WHERE busy"""
        return [session.decode() for (session,) in await self._rows(query)]

    async def unsettled(self, session: str, *, with_bodies: bool = True) -> list[Unsettled]:
        found = []
        rows = await self._rows(_UNSETTLED, PAGE_BYTES if with_bodies else 0, session.encode())
        for message_key, progress, small_body, latest, latest_seq, seq, at in rows:
            body = small_body
            if latest and not with_bodies:
                body = stand_in_body(session, latest)
            elif body is None and needs_body(progress):
                body = await self._value(_BODY, session.encode(), message_key)
            receipt = arrival = None
            if latest:
                receipt = arrival = _numbered(decode_receipt(latest), latest_seq)
            if receipt and seq:
                arrival = replace(receipt, seq=seq, at=at)
            found.append(Unsettled(decode_entry(progress, body), receipt, arrival))
        return found

    async def images(self, session: str, message_id: str) -> tuple[str, ...]:
        return decode_images(await self._value(_BODY, session.encode(), key(message_id)))

    async def receipt(self, session: str, message_id: str) -> ReceiptChanged | None:
        query = """SELECT receipt, receipt_seq FROM midturn.messages
            WHERE session = %s AND id = %s AND receipt IS NOT NULL"""
        for data, seq in await self._rows(query, session.encode(), key(message_id)):
            return _numbered(decode_receipt(data), seq)
        return None

    async def transcript(self, session: str, after: int = 0) -> TranscriptPage:
        query = "SELECT * FROM midturn.transcript_page(%s, %s, %s, %s)"
        bounds = TRANSCRIPT_PAGE_ITEMS, TRANSCRIPT_PAGE_BYTES
        rows = await self._rows(query, session.encode(), after, *bounds)
        if not rows:
            return TranscriptPage({}, after)
        return TranscriptPage({position: item for position, item, _ in rows}, end=rows[0][2])

    async def attachment(
        self, session: str, attachment_id: str, start: int = 0, size: int | None = None
    ) -> bytes | None:
        values = start, size, session.encode(), key(attachment_id)
        data: bytes | None = await self._value(_ATTACHMENT, *values)
        return data

    async def history(self, session: str, after: int, limit: int) -> list[HistoryItem]:
        rows = await self._rows(_HISTORY, session.encode(), after, limit, PAGE_BYTES)
        return [replace(_decode_item(item), seq=seq) for seq, item in rows]

    async def past_message(self, session: str, message_id: str) -> PastMessage | None:
        query = """SELECT run, mark, failed, item FROM midturn.history
            WHERE session = %s AND id = %s ORDER BY seq DESC LIMIT 1"""
        for run, mark, failed, item in await self._rows(query, session.encode(), key(message_id)):
            return PastMessage(text_of(run), text_of(mark), decode_failed(failed, item))
        return None

    async def usage(self, session: str) -> list[TokenCount]:
        query = """SELECT sender, model, input, cached, output FROM midturn.usage
            WHERE session = %s ORDER BY 1, 2"""
        return [
            TokenCount(sender.decode() or None, model.decode() or None, *counts)
            for sender, model, *counts in await self._rows(query, session.encode())
        ]

    async def usage_since(self, day: int, payer: str | None = None) -> list[TokenCount]:
        query = """SELECT payer, model_alias, sum(input), sum(cached), sum(output)
            FROM midturn.daily_usage WHERE day >= %s AND payer = coalesce(%s, payer)
            GROUP BY 1, 2"""
        wanted, spenders = None, []
        if payer is None:
            rows = await self._rows("SELECT DISTINCT sender, model FROM midturn.usage")
            spenders = [(sender.decode(), model.decode()) for sender, model in rows]
        else:  # A budget needs no names.
            wanted = alias_of(payer).encode()
        totals = [
            (row[0].decode(), row[1].decode(), int(row[2]), int(row[3]), int(row[4]))
            for row in await self._rows(query, day, wanted)
        ]
        return named_totals(totals, spenders)

    async def session_of(self, thread: str) -> str | None:
        query = "SELECT session FROM midturn.sessions WHERE thread = %s"
        return text_of(await self._value(query, key(thread)))

    async def sessions_that_had(self, thread: str) -> list[str]:
        query = "SELECT session FROM midturn.threads WHERE thread = %s"
        return [session.decode() for (session,) in await self._rows(query, thread.encode())]

    async def threads(self, session: str) -> list[HeldThread]:
        query = (
            "SELECT thread, held_by FROM midturn.threads WHERE session = %s ORDER BY number DESC"
        )
        rows = await self._rows(query, session.encode())
        return [HeldThread(thread.decode(), text_of(held_by)) for thread, held_by in rows]

    async def last_seq(self) -> int:
        return int(await self._value("SELECT last_seq FROM midturn.store"))

    async def events(self, session: str | None, after: int, until: int, limit: int) -> EventPage:
        if session is None:
            rows = await self._rows(_ALL_EVENTS, after, until, limit, EVENT_PAGE_BYTES)
        else:
            own = session.encode()
            rows = await self._rows(
                _SESSION_EVENTS, own, after, until, limit, own, EVENT_PAGE_BYTES
            )
        [pruned_seq] = [seq for seq, data in rows if data is None]
        found = sorted(row for row in rows if row[1] is not None)
        return EventPage([_numbered(decode_event(data), seq) for seq, data in found], pruned_seq)


def _listing(session: bytes, title: bytes | None, active_at: float) -> Listing:
    return Listing(session.decode(), text_of(title), active_at)


def _numbered(event: _Event, seq: int | None) -> _Event:
    event.seq = seq
    return event


def _count(limit: int) -> int:
    """As SQLite reads a limit, for which one below 0 is none."""
    if 0 <= limit <= sys.maxsize:
        return limit
    return sys.maxsize


@asynccontextmanager
async def open_store(url: str) -> AsyncIterator[PostgresStore]:
    """Makes or migrates the schema. Raises `ConfigError` for a bad URL, and `StoreError`."""
    address = Address(url)
    store_id = await anyio.to_thread.run_sync(_prepare, address, abandon_on_cancel=True)
    async with open_database(address) as database:
        yield PostgresStore(database, store_id)


def _prepare(address: Address) -> str:
    try:
        with connect(address) as connection:
            return migrate(connection)
    except psycopg.Error as error:
        raise StoreError(f"cannot use the database: {address.explain(error)}") from None
