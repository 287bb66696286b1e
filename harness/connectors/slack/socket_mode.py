"""Socket Mode. An event is acknowledged once the inbox has it, and rooms go side by side."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from decimal import Decimal
from typing import Any

import anyio
from aiohttp import ClientError, WSMessage
from slack_sdk.socket_mode.aiohttp import SocketModeClient
from slack_sdk.web.async_client import AsyncWebClient

from harness.connectors.lifecycle import supervise
from harness.connectors.platform import Inbox, Unavailable
from harness.connectors.slack.client import SILENT
from harness.connectors.slack.events import parse, press_of
from harness.connectors.slack.rooms import Room, own_rooms
from protocol.tasks import background

_MAX_PENDING = 1000
"""Of events that wait for their rooms. Beyond that, the socket is not read."""
_ROUTINE = ("warning", "refresh_requested")
_CONNECT_S = 20
_CHECK_S = 1
_FINISH_S = 5
_TURN_S = 5
"""Histories are read one at a time, but a room that takes longer holds up no other."""

Listener = Callable[[WSMessage], Awaitable[None]]


class _Socket(SocketModeClient):
    async def connect_to_new_endpoint(self, force: bool = False) -> None:
        """The SDK would reconnect unseen, and nobody would look for what was missed meanwhile."""


class SocketSession:
    """Hands the events of one socket to the inbox."""

    def __init__(
        self, web: AsyncWebClient, inbox: Inbox, own_id: str, first_start: Decimal
    ) -> None:
        self._web = web
        self._inbox = inbox
        self._own_id = own_id
        self._first_start = first_start
        self._rooms: dict[str, Room] = {}
        self._pending = anyio.Semaphore(_MAX_PENDING)

    async def run(self, url: str) -> None:
        """Returns when Slack asks for a new socket, as it does every few hours."""
        send, receive = anyio.create_memory_object_stream[dict[str, Any]]()

        async def on_message(message: WSMessage) -> None:
            await send.send(json.loads(message.data))

        async with send, receive, self._open(url, on_message) as socket, background() as tasks:
            self._tasks = tasks
            while True:
                envelope = {}
                with anyio.move_on_after(_CHECK_S):
                    envelope = await receive.receive()
                match envelope.get("type"):
                    case "hello":
                        tasks.start_soon(supervise, "slack", self._catch_up)
                    case "disconnect" if envelope.get("reason") in _ROUTINE:
                        return await self._finish()
                    case "disconnect":
                        raise Unavailable(
                            f"Slack closed the socket: {envelope.get('reason')!r:.60}"
                        )
                    case None if not await socket.is_connected():
                        raise Unavailable("the socket to Slack was lost")
                if "envelope_id" in envelope:
                    await self._pending.acquire()
                    tasks.start_soon(self._settle, socket, envelope)

    async def _finish(self) -> None:
        """A press that is dropped now would not come again."""
        with anyio.move_on_after(_FINISH_S):
            for _ in range(_MAX_PENDING):
                await self._pending.acquire()

    @asynccontextmanager
    async def _open(self, url: str, on_message: Listener) -> AsyncIterator[_Socket]:
        socket = _Socket("", SILENT, self._web, on_message_listeners=[on_message])
        socket.wss_uri = url
        try:
            with anyio.move_on_after(_CONNECT_S):
                await socket.connect()  # type: ignore[no-untyped-call]
            yield socket
        finally:
            with anyio.CancelScope(shield=True):
                await socket.close()  # type: ignore[no-untyped-call]

    def _room(self, room: str) -> Room:
        if room not in self._rooms:
            self._rooms[room] = Room(room, self._web, self._inbox, self._own_id, self._first_start)
            self._tasks.start_soon(self._rooms[room].catch_up)
        return self._rooms[room]

    async def _catch_up(self) -> None:
        for room in await own_rooms(self._web):
            with anyio.move_on_after(_TURN_S):
                await self._room(room).tried.wait()

    async def _settle(self, socket: _Socket, envelope: dict[str, Any]) -> None:
        await self._take(envelope["payload"])
        # On a socket that has just closed it fails, and the event comes again.
        with suppress(ClientError, ConnectionError):
            await socket.send_socket_mode_response({"envelope_id": envelope["envelope_id"]})
        self._pending.release()

    async def _take(self, payload: dict[str, Any]) -> None:
        event, press = payload.get("event", {}), press_of(payload)
        if press:
            await self._inbox.take(press)
        elif event.get("type") in ("message", "app_mention") and (message := parse(event)):
            # A mention comes as both, except the one that has led to the bot's invitation.
            await self._room(event["channel"]).take(message)
        elif event.get("type") == "member_joined_channel" and event["user"] == self._own_id:
            await self._room(event["channel"]).join(event["event_ts"])
        elif event.get("type") == "channel_id_changed":
            await self._inbox.move_room(event["old_channel_id"], event["new_channel_id"])
