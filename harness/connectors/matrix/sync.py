"""Follows `/sync`. Its token is the cursor, and moves once every room's events are taken."""

import logging
import secrets
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

import anyio
from msgspec import Raw, Struct, field
from nio import Api, MessageDirection

from harness.connectors.matrix import events
from harness.connectors.matrix.client import NO_TOKEN, Client
from harness.connectors.matrix.upgrades import TOMBSTONE, Upgrades
from harness.connectors.platform import Inbox, Message, Place, PlatformError, Refused, RoomGone
from harness.connectors.untrusted_json import decode

TIMELINE_LIMIT = 50
_WAIT_MS = 30_000
_NOTHING = {"not_types": ["*"]}
_TYPES = ["m.room.message", "m.room.redaction", "m.room.encrypted", "m.room.member", TOMBSTONE]
_ENCRYPTED = "I cannot read encrypted rooms. Please invite me to a room without encryption."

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


class _Members(Struct):
    joined: dict[str, Raw]


class _Sent(Struct):
    sender: str = ""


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
        members: _Members | None = None
        try:
            async for event in room_events:
                if not self._inbox.lets_in(event.sender):
                    await self._inbox.take(events.from_stranger(room, event, self._own_id))
                    continue
                if event.type == "m.room.encrypted":
                    await self._inbox.tell_once(Place(room), "encrypted", _ENCRYPTED)
                incoming = events.translate(room, event, self._own_id)
                if isinstance(incoming, Message):
                    request = Api.joined_members(NO_TOKEN, room)
                    members = members or await self._client.fetch(request, _Members)
                    direct = members.joined.keys() == {self._own_id, event.sender}
                    addressed = incoming.addressed or await self._replies_to_us(room, event)
                    incoming = replace(incoming, direct=direct, addressed=addressed)
                if incoming:
                    await self._inbox.take(incoming)
        except (Refused, RoomGone) as error:
            log.warning("matrix: cannot read %r: %s", room, error)

    async def _replies_to_us(self, room: str, event: events.RoomEvent) -> bool:
        target = event.replies_to
        if not (target and target.startswith("$") and len(target.encode()) <= 255):
            return False
        try:
            earlier = await self._client.fetch(Api.room_get_event(NO_TOKEN, room, target), _Sent)
        except (Refused, RoomGone):
            return False
        return earlier.sender == self._own_id


async def _each(items: list[Raw]) -> AsyncIterator[Raw]:
    """Other tasks run between two, since a stranger's event is passed over with no wait."""
    for item in items:
        await anyio.lowlevel.checkpoint()
        yield item
