"""Hands one room's messages to the inbox: first those that were missed, and then the live ones.

Slack retries an event only for minutes. What came while no socket was open is therefore read from
the room's history, starting at a stored cursor.
"""

import logging
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import anyio
import msgspec
from slack_sdk.web.async_client import AsyncWebClient

from harness.connectors.lifecycle import supervise
from harness.connectors.platform import Inbox, Message, Place, Refused, RoomGone
from harness.connectors.slack.client import call_past_rate_limits
from harness.connectors.slack.events import Event, is_direct, translate

PAGE = 200
MAX_THREADS = 20
_DISORDER_S = 60
_MAX_TAKEN = 100
_HOLD_S = 30
"""The longest that a room's new messages wait for those that were missed."""

log = logging.getLogger("midturn")


class Cursor(msgspec.Struct):
    """How far one room has been taken. A message's `ts` is its id, and its time by Slack's clock.

    Events may overtake one another, so the last minute is kept message by message.
    """

    floor: Decimal
    """All up to here has been taken, or is not for us."""
    taken: list[Decimal] = []
    threads: list[str] = []
    """Where the bot wrote last. History leaves replies out, and these roots may be far back."""

    def has(self, ts: str) -> bool:
        """Whether the message `ts` has been taken."""
        return Decimal(ts) <= self.floor or Decimal(ts) in self.taken

    def add(self, ts: str) -> None:
        """Record that the message `ts` has been taken."""
        self.taken = sorted({*self.taken, Decimal(ts)})
        self.raise_floor(max([self.taken[-1] - _DISORDER_S, *self.taken[:-_MAX_TAKEN]]))

    def raise_floor(self, ts: Decimal) -> None:
        """Record that nothing up to `ts` is left to take."""
        self.floor = max(self.floor, ts)
        self.taken = [each for each in self.taken if each > self.floor]

    def watch(self, thread: str) -> None:
        """Look for missed replies in `thread` at the next catch-up."""
        self.threads = [*(each for each in self.threads if each != thread), thread][-MAX_THREADS:]


async def own_rooms(web: AsyncWebClient) -> list[str]:
    """Return the ids of the rooms that the bot is in."""
    kinds = "public_channel,private_channel,im,mpim"
    pages = _pages(web.users_conversations, "channels", types=kinds, exclude_archived=True)
    return [room["id"] async for page in pages for room in page]


async def read_thread(
    web: AsyncWebClient, place: Place, before: str, count: int, own_id: str
) -> list[Message]:
    """Return the root of a thread, and its last `count` replies before the message `before`."""
    root, replies = [], deque[Event](maxlen=count)
    wanted = {"channel": place.room, "ts": place.thread, "latest": before}
    async for page in _pages(web.conversations_replies, "messages", **wanted):
        for event in page:
            if event["ts"] == place.thread:
                root = [event]
            elif Decimal(event["ts"]) < Decimal(before) and event.get("user") != own_id:
                replies.append(event)
    messages = [translate(place.room, event, own_id) for event in (*root, *replies)]
    return [each for each in messages if isinstance(each, Message)]


def metadata_of(key: str) -> dict[str, Any]:
    """What marks the post with that key. It needs no scope, and its type no registration."""
    return {"event_type": "midturn_post", "event_payload": {"key": key}}


async def find_post(web: AsyncWebClient, place: Place, key: str, own_id: str) -> str | None:
    """Return the id of the bot's post with that key, in a thread or on a room's newest page."""
    wanted = {"channel": place.room, "include_all_metadata": True}
    if place.thread:
        pages = _pages(web.conversations_replies, "messages", ts=place.thread, **wanted)
    else:
        pages = _pages(web.conversations_history, "messages", **wanted)
    with suppress(Refused):  # A history that cannot be read must not cost the post.
        async with aclosing(pages):
            async for page in pages:
                for event in page:
                    if event.get("user") == own_id and event.get("metadata") == metadata_of(key):
                        return str(event["ts"])
                if not place.thread:
                    break
    return None


async def _read_roots(web: AsyncWebClient, room: str, cursor: Cursor, own_id: str) -> list[Event]:
    """All since the floor or the bot's joining, and the rest of that page, for its new replies."""
    roots = []
    async with aclosing(_pages(web.conversations_history, "messages", channel=room)) as pages:
        async for page in pages:
            roots += page
            if _joined_at(page, own_id) or any(
                Decimal(root["ts"]) <= cursor.floor for root in page
            ):
                break
    return roots


async def _read_missed(
    web: AsyncWebClient, room: str, cursor: Cursor, roots: list[Event]
) -> list[Event]:
    """The roots and the replies that the cursor does not have, oldest first."""
    messages = {root["ts"]: root for root in roots}
    threads = [thread for thread in cursor.threads if thread not in messages]
    threads += [root["ts"] for root in roots if Decimal(root.get("latest_reply", 0)) > cursor.floor]
    for thread in threads:
        wanted = {"channel": room, "ts": thread, "oldest": f"{cursor.floor:.6f}"}
        try:
            async for page in _pages(web.conversations_replies, "messages", **wanted):
                messages |= {reply["ts"]: reply for reply in page}
        except Refused:
            continue  # It has been deleted.
    return [messages[ts] for ts in sorted(messages, key=Decimal) if not cursor.has(ts)]


def _newest(roots: list[Event]) -> Decimal:
    return max((Decimal(root.get("latest_reply", root["ts"])) for root in roots), default=Decimal())


def _joined_at(roots: list[Event], user: str) -> Decimal | None:
    for root in roots:
        if root.get("subtype") in ("channel_join", "group_join") and root.get("user") == user:
            return Decimal(root["ts"])
    return None


async def _pages(
    method: Callable[..., Awaitable[Any]], key: str, **arguments: Any
) -> AsyncGenerator[list[Any], None]:
    while True:
        answer = await call_past_rate_limits(method, limit=PAGE, **arguments)
        yield answer[key]
        arguments["cursor"] = answer.get("response_metadata", {}).get("next_cursor")
        if not arguments["cursor"]:
            return


@dataclass
class Room:
    """It lasts as long as one socket, since anything may have been missed between two."""

    id: str
    web: AsyncWebClient
    inbox: Inbox
    own_id: str
    first_start: Decimal
    """Nothing from before the connector first ran is taken."""
    tried: anyio.Event = field(default_factory=anyio.Event)
    """It is set once the first try to catch up has ended, however it did."""
    _lock: anyio.Lock = field(default_factory=anyio.Lock)
    _cursor: Cursor | None = None
    """`None` until the room has caught up. The stored one must not move before that."""
    _meanwhile: Cursor = field(default_factory=lambda: Cursor(Decimal()))
    """What live events have shown until then: when the bot joined, and where it wrote."""

    def __post_init__(self) -> None:
        self.inbox.hold(self.id, _HOLD_S)

    async def catch_up(self) -> None:
        """Hand over what was missed. While the history fails, new messages go ahead."""

        async def try_once() -> None:
            try:
                await self._take_missed()
            finally:
                self.inbox.hold(self.id, 0)
                self.tried.set()

        await supervise(f"slack: the history of {self.id}", try_once)

    async def take(self, event: Event) -> None:
        """Hand over a live event. The inbox keeps it behind what was missed."""
        async with self._lock:
            await self._submit(self._cursor or self._meanwhile, event)
            if self._cursor and not event.get("hidden"):
                self._cursor.add(event["ts"])
                await self._store(self._cursor)

    async def join(self, ts: str) -> None:
        """Note that the bot joined at `ts`, so that nothing earlier is taken from the history."""
        async with self._lock:
            self._meanwhile.raise_floor(Decimal(ts))
            cursor = self._cursor or await self._load() or Cursor(self.first_start)
            cursor.raise_floor(Decimal(ts))
            await self._store(cursor)

    async def _take_missed(self) -> None:
        stored = await self._load()
        cursor = stored or Cursor(self.first_start)
        try:
            roots = await _read_roots(self.web, self.id, cursor, self.own_id)
            joined_at = max(_joined_at(roots, self.own_id) or Decimal(), self._meanwhile.floor)
            if joined_at:
                cursor.raise_floor(joined_at)
            elif not (stored or is_direct(self.id)):
                # A workspace may hide joins. Then any of it may be from before the bot came.
                cursor.raise_floor(_newest(roots))
            missed = await _read_missed(self.web, self.id, cursor, roots)
        except (Refused, RoomGone) as error:
            log.warning("slack: the history of %r cannot be read: %s", self.id, error)
            roots, missed = [], []
        for message in missed:
            await self._submit(cursor, message, missed=True)
        async with self._lock:
            cursor.raise_floor(max(_newest(roots), self._meanwhile.floor))
            for message in missed:
                cursor.add(message["ts"])
            for thread in self._meanwhile.threads:
                cursor.watch(thread)
            await self._store(cursor)
            self._cursor = cursor

    async def _submit(self, cursor: Cursor, event: Event, *, missed: bool = False) -> None:
        incoming = translate(self.id, event, self.own_id)
        if incoming is None:
            return
        await self.inbox.take(incoming, missed=missed)
        # The bot's own posts come back as events, and show which threads it is in.
        if incoming.sender == self.own_id and (thread := event.get("thread_ts")):
            cursor.watch(thread)

    async def _load(self) -> Cursor | None:
        """A channel whose id has changed goes on from the cursor of its old id."""
        for room in reversed(await self.inbox.room_ids(self.id)):
            if stored := await self.inbox.cursor(room):
                return msgspec.json.decode(stored, type=Cursor)
        return None

    async def _store(self, cursor: Cursor) -> None:
        await self.inbox.move_cursor(msgspec.json.encode(cursor).decode(), self.id)
