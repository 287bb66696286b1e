"""Follows `/sync`. Its token is the cursor, and moves once every room's events are taken."""

import secrets
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

import anyio
from nio import Api, MessageDirection

from harness.connectors.calls import log
from harness.connectors.matrix import events
from harness.connectors.matrix.client import NO_TOKEN, Client
from harness.connectors.platform import Inbox, Message, Place, PlatformError, Refused, RoomGone

TIMELINE_LIMIT = 50
_WAIT_MS = 30_000
_NOTHING = {"not_types": ["*"]}
_TYPES = ["m.room.message", "m.room.redaction", "m.room.encrypted", "m.room.member"]
_ENCRYPTED = "I cannot read encrypted rooms. Please invite me to a room without encryption."


def _sync(since: str | None, wait_ms: int, timeline: dict[str, Any]) -> Any:
    room = {"timeline": timeline, "state": _NOTHING, "ephemeral": _NOTHING}
    wanted = {"presence": _NOTHING, "account_data": _NOTHING, "room": room}
    return Api.sync(NO_TOKEN, since, wait_ms, wanted)


async def look_around(client: Client) -> Any:
    """The present: a token, and the open invitations."""
    # A first sync never waits. An odd wait keeps Synapse from answering out of its cache.
    return await client.call(_sync(None, 1 + secrets.randbelow(_WAIT_MS), _NOTHING))


class Syncing:
    def __init__(self, client: Client, own_id: str, inbox: Inbox) -> None:
        self._client = client
        self._own_id = own_id
        self._inbox = inbox
        self._invited: set[str] = set()

    async def run(self, present: Any) -> None:
        since = await self._inbox.cursor() or present["next_batch"]
        batch = present
        while True:
            await self._inbox.move_cursor(since)
            await self._join_rooms(batch.get("rooms", {}).get("invite", {}))
            timeline = {"types": _TYPES, "limit": TIMELINE_LIMIT}
            batch = await self._client.call(_sync(since, _WAIT_MS, timeline))
            async with anyio.create_task_group() as tasks:
                for room, news in batch.get("rooms", {}).get("join", {}).items():
                    told = self._events(room, news.get("timeline", {}), since, batch["next_batch"])
                    tasks.start_soon(self._take_room, room, told)
            since = batch["next_batch"]

    async def _join_rooms(self, invitations: dict[str, Any]) -> None:
        """Others' invitations stay open, and are looked at again at the next start."""
        for room, invitation in invitations.items():
            for event in invitation.get("invite_state", {}).get("events", ()):
                is_ours = events.is_own_membership(event, self._own_id)
                if is_ours and self._inbox.lets_in(str(event.get("sender"))):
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
        self, room: str, timeline: dict[str, Any], since: str, until: str
    ) -> AsyncIterator[Any]:
        """All between two tokens, except what came before we joined."""
        told = _each(timeline.get("events", ()))
        own = timeline.get("events", ())
        if timeline.get("limited"):
            told = self._pages(room, since, until, {"types": _TYPES})
            only_ours = {"types": ["m.room.member"], "senders": [self._own_id]}
            own = [event async for event in self._pages(room, since, until, only_ours)]
        joins = [event["event_id"] for event in own if events.is_own_join(event, self._own_id)]
        async for event in told:
            if not joins:
                yield event
            elif event["event_id"] == joins[-1]:
                joins.clear()

    async def _pages(
        self, room: str, start: str | None, until: str, wanted: dict[str, Any]
    ) -> AsyncIterator[Any]:
        while start:
            forward = MessageDirection.front
            request = Api.room_messages(NO_TOKEN, room, start, until, forward, 200, wanted)
            page = await self._client.call(request)
            for event in page["chunk"]:
                yield event
            if page.get("end") == start:
                return
            start = page.get("end")

    async def _take_room(self, room: str, told: AsyncIterator[Any]) -> None:
        members = None
        try:
            async for raw in told:
                event = events.parse(raw)
                if event is None or event.sender == self._own_id:
                    continue
                if event.type == "m.room.encrypted" and self._inbox.lets_in(event.sender):
                    await self._inbox.tell_once(Place(room), "encrypted", _ENCRYPTED)
                incoming = events.translate(room, event, self._own_id)
                if isinstance(incoming, Message):
                    members = members or await self._client.call(Api.joined_members(NO_TOKEN, room))
                    direct = set(members["joined"]) == {self._own_id, event.sender}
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
        if not self._inbox.lets_in(event.sender):
            return False
        try:
            earlier = await self._client.call(Api.room_get_event(NO_TOKEN, room, target))
        except (Refused, RoomGone):
            return False
        return bool(earlier.get("sender") == self._own_id)


async def _each(items: list[Any]) -> AsyncIterator[Any]:
    for item in items:
        yield item
