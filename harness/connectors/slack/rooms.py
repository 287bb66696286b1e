"""Hands one room's messages to the inbox: first those that were missed, and then the live ones."""

from dataclasses import dataclass, field
from decimal import Decimal

import anyio
import msgspec
from slack_sdk.web.async_client import AsyncWebClient

from harness.connectors.calls import log
from harness.connectors.platform import Inbox, Refused, RoomGone
from harness.connectors.slack import history
from harness.connectors.slack.events import Event, is_direct, translate
from harness.connectors.slack.history import Cursor


@dataclass
class Room:
    """It lasts as long as one socket, since anything may have been missed between two."""

    id: str
    web: AsyncWebClient
    inbox: Inbox
    own_id: str
    first_start: Decimal
    """Nothing from before the connector first ran is taken."""
    _turn: anyio.Lock = field(default_factory=anyio.Lock)
    _cursor: Cursor | None = None
    """`None` until the room has caught up."""

    async def catch_up(self) -> None:
        async with self._turn:
            await self._caught_up()

    async def take(self, event: Event) -> None:
        async with self._turn:
            cursor = await self._caught_up()
            await self._give(cursor, event)
            if not event.get("hidden"):
                cursor.add(event["ts"])
                await self._store(cursor)

    async def join(self, ts: str) -> None:
        async with self._turn:
            cursor = self._cursor or await self._load() or Cursor(self.first_start)
            cursor.raise_floor(Decimal(ts))
            await self._store(cursor)
            await self._caught_up()

    async def _caught_up(self) -> Cursor:
        if self._cursor:
            return self._cursor
        stored = await self._load()
        cursor = stored or Cursor(self.first_start)
        try:
            roots = await history.read_roots(self.web, self.id, cursor, self.own_id)
            joined_at = history.joined_at(roots, self.own_id)
            if joined_at:
                cursor.raise_floor(joined_at)
            elif not (stored or is_direct(self.id)):
                # A workspace may hide joins. Then any of it may be from before the bot came.
                cursor.raise_floor(history.newest(roots))
            missed = await history.read_missed(self.web, self.id, cursor, roots)
        except (Refused, RoomGone) as error:
            log.warning("slack: the history of %r cannot be read: %s", self.id, error)
            roots, missed = [], []
        for message in missed:
            await self._give(cursor, message)
        cursor.raise_floor(history.newest(roots))
        for message in missed:
            cursor.add(message["ts"])
        await self._store(cursor)
        self._cursor = cursor
        return cursor

    async def _give(self, cursor: Cursor, event: Event) -> None:
        incoming = translate(self.id, event, self.own_id)
        if incoming is None:
            return
        await self.inbox.take(incoming)
        # The bot's own posts come back as events, and show which threads it is in.
        if incoming.sender == self.own_id and (thread := event.get("thread_ts")):
            cursor.watch(thread)

    async def _load(self) -> Cursor | None:
        stored = await self.inbox.cursor(self.id)
        if stored is None:
            return None
        return msgspec.json.decode(stored, type=Cursor)

    async def _store(self, cursor: Cursor) -> None:
        await self.inbox.move_cursor(msgspec.json.encode(cursor).decode(), self.id)
