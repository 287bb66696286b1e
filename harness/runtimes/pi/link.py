"""One process of Pi's. A conversation's name is the path of its session file."""

import logging
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec
from anyio.to_thread import run_sync

from harness.runtimes.child.deliveries import Author, HistoryEntry, deliveries_in
from harness.runtimes.child.link import (
    REQUEST_TIMEOUT_S,
    AgentLink,
    ConversationGone,
    Inbox,
    Launch,
    decode,
)
from harness.runtimes.contract import Run
from harness.runtimes.pi import messages
from harness.runtimes.pi.turn import PiTurn, relay_dialog
from protocol.connection import Connection, Peer, open_connection
from protocol.errors import AgentError, ProtocolViolation
from protocol.messages import UNDECODABLE, Notification, ServerRequest
from protocol.transports.base import Transport

_MAX_ASKED_BYTES = 8 * 1024 * 1024
"""Pi gives a history in one frame, with all its pictures. A larger one is read from its file."""

log = logging.getLogger("midturn.agent")


class _Dispatcher:
    """Decodes what Pi sends, and passes it to the turn that it belongs to."""

    def __init__(self, launch: Launch) -> None:
        self.inbox = Inbox[messages.Event](lambda event: event.type == "agent_start")
        self._calls = launch.calls

    def handle(self, notification: Notification) -> None:
        try:
            event = decode(notification.raw, messages.Event, notification.method)
        except ProtocolViolation as error:
            log.warning("%s", error)
            return
        self.inbox.put(event)

    async def answer(self, request: ServerRequest) -> Any:
        turn = await self.inbox.open_turn()
        calls = self._calls()
        if not (turn and calls):
            return {"cancelled": True}
        return await relay_dialog(request.method, request.params, calls)


class PiLink(AgentLink):
    connection: Connection

    def __init__(
        self, connection: Connection, dispatcher: _Dispatcher, launch: Launch, state: messages.State
    ) -> None:
        super().__init__(connection)
        if state.model is None or state.model.provider == "unknown":
            raise AgentError("Pi has no model: run `pi` and /login, or add one to its models.json")
        self.description = f"Pi, on {state.model.provider}/{state.model.id}"
        self.inbox = dispatcher.inbox
        self._has_file = launch.has_file
        self._model = state.model
        self._thinking_level = state.thinking_level
        self._unused_file = state.session_file
        """The file of the empty session that Pi starts with."""

    async def start_conversation(self) -> str:
        file, self._unused_file = self._unused_file, None
        if file is None:
            file = (await self._switch("new_session", {})).session_file
        if file is None:
            raise ProtocolViolation("Pi names no file for its session")
        return file

    async def load(self, thread: str) -> list[HistoryEntry]:
        if self.thread != thread:
            # Pi would start an empty session there.
            if not await self._has_file(thread):
                raise ConversationGone("Pi's file of it is gone")
            self._unused_file = None
            await self._switch("switch_session", {"sessionPath": thread})
        if await run_sync(_is_large, thread):
            return await run_sync(_read_history, thread)
        reply = await self.connection.request("get_entries")
        return _history_of(decode(reply, messages.Entries, "history").entries)

    async def cut_before(self, deliveries: Sequence[str]) -> str | None:
        reply = await self.connection.request("get_fork_messages")
        for message in decode(reply, messages.ForkMessages, "messages").messages:
            if deliveries_in(message.text, deliveries):
                return (await self._switch("fork", {"entryId": message.entry_id})).session_file
        return self.thread

    def turn(self, run: Run, *, prompted: bool) -> PiTurn:
        takes_images = "image" in self._model.input
        return PiTurn(run, self.connection, prompted=prompted, takes_images=takes_images)

    async def _switch(self, command: str, params: dict[str, str]) -> messages.State:
        """A session brings its last model along, but a run's is that of its setup."""
        request = self.connection.request
        if decode(await request(command, params), messages.Switched, command).cancelled:
            raise AgentError(f"an extension of Pi's has refused {command}")
        self.inbox.take_waiting()  # Pi has ended any turn of the session that it left.
        state = await _state(self.connection)
        if state.model != self._model:
            model = self._model
            await request("set_model", {"provider": model.provider, "modelId": model.id})
        await request("set_thinking_level", {"level": self._thinking_level})
        return state


def _is_large(file: str) -> bool:
    return os.path.isfile(file) and os.path.getsize(file) > _MAX_ASKED_BYTES


def _read_history(file: str) -> list[HistoryEntry]:
    """The file has an entry on each line. One that a crash has cut short is passed over."""
    history = []
    with open(file, "rb") as lines:
        for line in lines:
            with suppress(*UNDECODABLE):
                history += _history_of([msgspec.json.decode(line, type=messages.Entry)])
    return history


def _history_of(entries: list[messages.Entry]) -> list[HistoryEntry]:
    history = []
    for entry in entries:
        if entry.message and entry.message.role == "user":
            history.append(HistoryEntry(Author.USER, entry.message.text))
        elif entry.message and entry.message.is_output:
            history.append(HistoryEntry(Author.MODEL, entry.message.text))
    return history


async def _state(connection: Connection) -> messages.State:
    return decode(await connection.request("get_state"), messages.State, "state")


@asynccontextmanager
async def open_link(child: Transport, launch: Launch) -> AsyncIterator[PiLink]:
    dispatcher = _Dispatcher(launch)
    async with open_connection(
        child,
        on_notification=dispatcher.handle,
        on_request=dispatcher.answer,
        timeout_s=REQUEST_TIMEOUT_S,
        peer=Peer("Pi"),
    ) as connection:
        yield PiLink(connection, dispatcher, launch, await _state(connection))
