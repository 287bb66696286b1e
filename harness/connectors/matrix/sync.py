"""Follows `/sync`. Its token is the cursor, and moves once every room's events are taken."""

import logging
import secrets
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any
from urllib.parse import quote

import anyio
from msgspec import Raw, Struct, field
from nio import Api, MessageDirection

from harness.connectors.matrix import events
from harness.connectors.matrix.client import ENCRYPTED, NO_TOKEN, Client
from harness.connectors.matrix.upgrades import TOMBSTONE, Upgrades
from harness.connectors.platform import (
    REPLIED_TO,
    Inbox,
    Message,
    Place,
    PlatformError,
    Quoted,
    Refused,
    RoomGone,
)
from harness.connectors.untrusted_json import decode

TIMELINE_LIMIT = 50
_WAIT_MS = 30_000
_NOTHING = {"not_types": ["*"]}
_WRITTEN = ["m.room.message", *events.UNREADABLE]
_TYPES = [
    *_WRITTEN,
    "m.room.redaction",
    "m.reaction",
    "m.room.encrypted",
    "m.room.encryption",
    "m.room.member",
    TOMBSTONE,
]
_MAX_ROOMS_KNOWN = 100

log = logging.getLogger("midturn")


class _Events(Struct):
    events: list[Raw] = []
    limited: bool = False


class _Room(Struct):
    state: _Events = field(default_factory=_Events)
    timeline: _Events = field(default_factory=_Events)


class _Invitation(Struct):
    invite_state: _Events = field(default_factory=_Events)


class _Rooms(Struct):
    join: dict[str, _Room] = {}
    invite: dict[str, Raw] = {}
    """An invitation is the inviting server's word, and may have any shape."""


class Batch(Struct):
    """One response of `/sync`."""

    next_batch: str
    rooms: _Rooms = field(default_factory=_Rooms)


class _Page(Struct):
    chunk: list[Raw]
    end: str | None = None


class _Related(Struct):
    chunk: list[Raw]
    next_batch: str | None = None


class _Profile(Struct):
    display_name: Any = None


class _Members(Struct):
    joined: dict[str, _Profile]

    def name(self, user: str) -> str | None:
        name = self.joined.get(user, _Profile()).display_name
        return name if isinstance(name, str) else None


def _sync(since: str | None, wait_ms: int, timeline: dict[str, Any]) -> Any:
    room = {"timeline": timeline, "state": {"types": [TOMBSTONE]}, "ephemeral": _NOTHING}
    wanted = {"presence": _NOTHING, "account_data": _NOTHING, "room": room}
    return Api.sync(NO_TOKEN, since, wait_ms, wanted)


async def initial_sync(client: Client) -> Batch:
    """Fetch the current token, the open invitations and the tombstones, and no other events."""
    # A first sync never waits. An odd wait keeps Synapse from answering out of its cache.
    return await client.fetch(_sync(None, 1 + secrets.randbelow(_WAIT_MS), _NOTHING), Batch)


class SyncLoop:
    """Hands every room's events to `inbox`, and joins the rooms that users invite the bot to."""

    def __init__(self, client: Client, own_id: str, inbox: Inbox) -> None:
        self._client = client
        self._own_id = own_id
        self._inbox = inbox
        self._invited: set[str] = set()
        self._members: dict[str, _Members] = {}
        self._upgrades = Upgrades(client, inbox)

    async def run(self, initial: Batch) -> None:
        """Sync until cancelled: from the stored cursor, or at the first start from `initial`."""
        since = await self._inbox.cursor() or initial.next_batch
        await self._inbox.move_cursor(since)
        # A room that is joined now may have been upgraded again while the bot was down.
        rooms = initial.rooms
        while await self._enter_rooms(rooms):
            rooms = (await initial_sync(self._client)).rooms
        while True:
            timeline = {"types": _TYPES, "limit": TIMELINE_LIMIT}
            batch = await self._client.fetch(_sync(since, _WAIT_MS, timeline), Batch)
            await self._enter_rooms(batch.rooms)
            async with anyio.create_task_group() as tasks:
                for room, update in batch.rooms.join.items():
                    if update.timeline.limited or any(
                        map(_may_be_membership, update.timeline.events)
                    ):
                        self._members.pop(room, None)
                    room_events = self._events(room, update.timeline, since, batch.next_batch)
                    tasks.start_soon(self._take_room, room, room_events)
            since = batch.next_batch
            await self._inbox.move_cursor(since)

    async def _enter_rooms(self, rooms: _Rooms) -> bool:
        """Accept invitations and follow upgrades. Returns whether it has followed one.

        This comes before a batch's messages, whose profile may depend on an upgrade.
        """
        await self._join_rooms(rooms.invite)
        for room, update in rooms.join.items():
            async for event in _each([*update.state.events, *update.timeline.events]):
                self._upgrades.note(room, event)
        return await self._upgrades.follow({*rooms.invite, *rooms.join})

    async def _join_rooms(self, invitations: dict[str, Raw]) -> None:
        """Others' invitations stay open, and are looked at again at the next start."""
        for room, raw in invitations.items():
            invitation = decode(raw, _Invitation) or _Invitation()
            async for event in _each(invitation.invite_state.events):
                ours = events.own_membership(event, self._own_id)
                if ours and self._inbox.lets_in(ours.sender):
                    self._invited.add(room)
        for room in list(self._invited):
            try:
                await self._client.call(Api.join(NO_TOKEN, room))
            except PlatformError as error:
                log.warning("matrix: cannot join %r: %s", room, error)
                if not isinstance(error, Refused | RoomGone):
                    continue
            self._invited.remove(room)

    async def _events(
        self, room: str, timeline: _Events, since: str, until: str
    ) -> AsyncIterator[events.RoomEvent]:
        """All between two tokens, except what came before we joined."""
        room_events, own = _each(timeline.events), _each(timeline.events)
        if timeline.limited:
            room_events = self._pages(room, since, until, {"types": _TYPES})
            only_ours = {"types": ["m.room.member"], "senders": [self._own_id]}
            own = self._pages(room, since, until, only_ours)
        awaited_join = None
        async for raw in own:
            ours = events.own_membership(raw, self._own_id)
            if ours and ours.is_join:
                awaited_join = ours.event_id
        async for raw in room_events:
            event = decode(raw, events.RoomEvent)
            if event and awaited_join is None:
                yield event
            elif event and event.event_id == awaited_join:
                awaited_join = None

    async def _pages(
        self, room: str, start: str | None, until: str, wanted: dict[str, Any]
    ) -> AsyncIterator[Raw]:
        while start:
            forward = MessageDirection.front
            request = Api.room_messages(NO_TOKEN, room, start, until, forward, 200, wanted)
            page = await self._client.fetch(request, _Page)
            async for event in _each(page.chunk):
                yield event
            if page.end == start:
                return
            start = page.end

    async def _take_room(self, room: str, room_events: AsyncIterator[events.RoomEvent]) -> None:
        try:
            async for event in room_events:
                if event.sender != self._own_id:
                    await self._take_event(room, event)
        except (Refused, RoomGone) as error:
            log.warning("matrix: cannot read %r: %s", room, error)

    async def _take_event(self, room: str, event: events.RoomEvent) -> None:
        is_unreadable = event.type == "m.room.encrypted" and self._inbox.lets_in(event.sender)
        if is_unreadable or event.type == "m.room.encryption":
            await self._inbox.tell_once(Place(room), "encrypted", ENCRYPTED)
        if event.type in _WRITTEN and not self._inbox.overhears(event.sender):
            await self._inbox.take(await self._placed(events.envelope(room, event, self._own_id)))
            return
        incoming = events.translate(room, event, self._own_id)
        if isinstance(incoming, Message):
            incoming = await self._with_reply(await self._placed(incoming))
        if incoming:
            await self._inbox.take(incoming)

    async def _placed(self, message: Message) -> Message:
        """Add what the room's members tell: whether it is a direct chat, and the sender's name."""
        members = await self._members_of(message.place.room)
        direct = members.joined.keys() == {self._own_id, message.sender}
        return replace(message, direct=direct, sender_name=members.name(message.sender))

    async def _members_of(self, room: str) -> _Members:
        members = self._members.get(room) or await _read_members(self._client, room)
        self._members[room] = members
        if len(self._members) > _MAX_ROOMS_KNOWN:
            del self._members[next(iter(self._members))]
        return members

    async def _with_reply(self, message: Message) -> Message:
        if not message.replies_to:
            return message
        room = message.place.room
        earlier = await _read_event(self._client, room, message.replies_to)
        if earlier is None:
            return replace(message, quotes=(Quoted(REPLIED_TO, "[a message that cannot be read]"),))
        quoted = events.as_quoted(earlier, (await self._members_of(room)).name(earlier.sender))
        addressed = message.addressed or earlier.sender == self._own_id
        return replace(message, addressed=addressed, quotes=(quoted,))


def _may_be_membership(raw: Raw) -> bool:
    return b"m.room.member" in bytes(raw)


async def _read_members(client: Client, room: str) -> _Members:
    return await client.fetch(Api.joined_members(NO_TOKEN, room), _Members)


async def _read_event(client: Client, room: str, event_id: str) -> events.RoomEvent | None:
    if not (event_id.startswith("$") and len(event_id.encode()) <= 255):
        return None
    try:
        raw = await client.fetch(Api.room_get_event(NO_TOKEN, room, event_id), Raw)
    except (Refused, RoomGone):
        return None
    return decode(raw, events.RoomEvent)


async def read_thread(
    client: Client, place: Place, before: str, count: int, own_id: str
) -> list[Message]:
    """Return the root of a thread, and its last `count` replies before the event `before`."""
    room, root_id = place.room, place.thread or ""
    root, members = await _read_event(client, room, root_id), await _read_members(client, room)
    path = f"/_matrix/client/v1/rooms/{quote(room, '')}/relations/{quote(root_id, '')}/m.thread"
    replies: list[events.RoomEvent] = []
    query, is_earlier = "?dir=b&limit=100", False
    while len(replies) < count:
        page = await client.fetch(("GET", path + query), _Related)
        async for raw in _each(page.chunk):
            event = decode(raw, events.RoomEvent)
            if event and is_earlier and event.sender != own_id:
                replies.append(event)
            elif event and event.event_id == before:
                is_earlier = True
        if not page.next_batch:
            break
        query = f"?dir=b&limit=100&from={quote(page.next_batch, '')}"
    thread = []
    for each in filter(None, [root, *reversed(replies[:count])]):
        await anyio.lowlevel.checkpoint()
        if isinstance(message := events.translate(room, each, own_id), Message):
            thread.append(replace(message, sender_name=members.name(each.sender)))
    return thread


async def _each(items: list[Raw]) -> AsyncIterator[Raw]:
    """Other tasks run between two, since a stranger's event is passed over with no wait."""
    for item in items:
        await anyio.lowlevel.checkpoint()
        yield item
