"""One ACP agent's process. It is offered no file and no terminal of the host's."""

import logging
import re
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

import anyio
import msgspec

from harness.runtimes.acp import messages
from harness.runtimes.acp.login import Login, LoginFailed
from harness.runtimes.acp.messages import dig, text_at
from harness.runtimes.acp.turn import (
    LATE_UPDATES_S,
    NOT_PERMITTED,
    AcpTurn,
    Capabilities,
    wait_for_silence,
)
from harness.runtimes.child.deliveries import Author, HistoryEntry
from harness.runtimes.child.link import (
    REQUEST_TIMEOUT_S,
    AgentLink,
    ConversationGone,
    Inbox,
    Launch,
    decode,
)
from harness.runtimes.contract import Run
from protocol.connection import Connection, Peer, open_connection
from protocol.errors import ProtocolViolation, RpcError
from protocol.messages import Notification, ServerRequest
from protocol.tasks import Signal
from protocol.transports.base import Transport, TransportWrapper

_INITIALIZE = {
    "protocolVersion": messages.VERSION,
    "clientInfo": {"name": "midturn", "version": "1"},
    "clientCapabilities": {
        "fs": {"readTextFile": False, "writeTextFile": False},
        "terminal": False,
        # Otherwise warnings come as messages, and would pass for the model's output.
        "session": {"notices": {}},
    },
}
_MAX_LATE_HISTORY_S = 10
"""An agent that is still talking by then is at work, and no longer replaying."""
_GONE = re.compile(r"no rollout found|(session|thread).{0,500}not found|invalid session", re.I)
_MAX_LISTED = 100
"""OpenCode's list of sessions ends here, and does not say that there are more."""

log = logging.getLogger("midturn.agent")


class WithJsonRpcVersion(TransportWrapper):
    """Adds the `jsonrpc` member, which `Connection` leaves out as Codex does."""

    async def send(self, frame: bytes) -> None:
        await self._inner.send(b'{"jsonrpc":"2.0",' + frame[1:])

    async def receive(self) -> Sequence[bytes]:
        return await self._inner.receive()


class _HistoryReader:
    """Collects the history from the updates that `session/load` replays."""

    def __init__(self, session_id: str) -> None:
        self.session_id = session_id
        self.history: list[HistoryEntry] = []
        self.output = Signal()
        self._last: tuple[str, str | None] | None = None

    def handle(self, update: messages.Update) -> None:
        kind, text = update.session_update, update.text
        if kind == "user_message_chunk":
            author = Author.USER
        elif update.is_output and kind != "plan":  # The newest plan may be told at any place.
            author = Author.MODEL
        else:
            return
        self.output.notify()
        if kind == "agent_thought_chunk":
            text = ""
        if self._last == (kind, update.message_id):
            text = self.history.pop().text + text
        self._last = kind, update.message_id
        self.history.append(HistoryEntry(author, text))


def _begins_turn(update: messages.Update) -> bool:
    """An agent may repeat its plan, or send an empty chunk as a marker, without being at work."""
    if update.session_update == "agent_message_chunk":
        return bool(update.text.strip()) or dig(update.content, "type") == "image"
    return update.is_output and update.session_update != "plan"


class _Dispatcher:
    """Decodes what the agent sends, and passes it to the turn or the load that it belongs to."""

    def __init__(self, launch: Launch) -> None:
        self.link: AgentLink | None = None
        self.inbox = Inbox[messages.Update](_begins_turn)
        self.replay: _HistoryReader | None = None
        self.commands: set[str] = set()
        self._calls = launch.calls
        self._notices: deque[tuple[str | None, str | None]] = deque(maxlen=64)

    def handle(self, notification: Notification) -> None:
        if notification.method != "session/update":
            return
        try:
            updated = decode(notification.raw, messages.Updated, "update")
        except ProtocolViolation as error:
            log.warning("%s", error)
            return
        update = updated.update
        if update.available_commands is not None:
            self.commands = {command.name for command in update.available_commands}
        elif self.replay and self.replay.session_id == updated.session_id:
            self.replay.handle(update)
        elif self.link and self.link.thread == updated.session_id:
            # A notice between turns is dropped, so it must not count as one that was shown.
            is_repeat = self.inbox.has_open_turn and self._is_repeated_notice(update)
            if not is_repeat:
                self.inbox.put(update)

    def _is_repeated_notice(self, update: messages.Update) -> bool:
        """Codex warns of the same thing at every turn."""
        if update.session_update != "notice":
            return False
        notice = update.title, update.description
        repeated = notice in self._notices
        self._notices.append(notice)
        return repeated

    async def answer(self, request: ServerRequest) -> Any:
        if request.method != "session/request_permission":
            raise RpcError(-32601, f"this client does not handle {request.method}")
        turn = await self.inbox.open_turn()
        calls = self._calls()
        if not (isinstance(turn, AcpTurn) and calls):
            return NOT_PERMITTED
        asked = msgspec.convert(request.params, messages.PermissionRequest)
        return await turn.permit(asked, calls)


class AcpLink(AgentLink):
    connection: Connection

    def __init__(
        self,
        connection: Connection,
        dispatcher: _Dispatcher,
        launch: Launch,
        agent: messages.Initialized,
        login: Login,
    ) -> None:
        super().__init__(connection)
        self.shows_history = agent.can_load
        self.keeps_conversations = agent.can_load or agent.has_session_method("resume")
        self.inbox = dispatcher.inbox
        self._login = login
        self._dispatcher = dispatcher
        self._session_params = {"cwd": launch.cwd, "mcpServers": _servers(launch)}
        self._capabilities = Capabilities(
            # Only the history can show what became of a steer.
            steering=agent.extra("steering", "supported") is True and agent.can_load,
            images=dig(agent.agent_capabilities, "promptCapabilities", "image") is True,
            compaction=lambda: "compact" in dispatcher.commands,
        )
        name = " ".join(text_at(agent.agent_info, key) for key in ("name", "version")).strip()
        self.description = name or "an ACP agent"
        if not self._capabilities.steering:
            self.description += "; it takes no steers"
        if not self.keeps_conversations:
            self.description += "; its conversations end with its process"

    async def start_conversation(self) -> str:
        self.thread = None
        self.inbox.take_waiting()
        reply = await self._login.request("session/new", self._session_params)
        return decode(reply, messages.Session, "new session").session_id

    async def load(self, thread: str) -> list[HistoryEntry]:
        if not self.keeps_conversations:
            raise ConversationGone("the agent cannot load a conversation")
        method = "session/load" if self.shows_history else "session/resume"
        replay = self._dispatcher.replay = _HistoryReader(thread)
        try:
            params = {"sessionId": thread, **self._session_params}
            await self._login.request(method, params)
            # History that came after the reply would pass for new output.
            with anyio.move_on_after(_MAX_LATE_HISTORY_S):
                await wait_for_silence(replay.output, LATE_UPDATES_S)
        except LoginFailed:
            raise
        except RpcError as error:
            if await self._is_gone(thread, error):
                raise ConversationGone("the agent no longer has it") from error
            advice = "If that lasts, /new starts another"
            text = f"the agent cannot load the conversation: {error.message}. {advice}"
            raise RpcError(error.code, text) from error
        finally:
            self._dispatcher.replay = None
        return replay.history

    def turn(self, run: Run, *, prompted: bool) -> AcpTurn:
        assert self.thread
        return AcpTurn(
            run, self.connection, self._login, self.thread, self._capabilities, prompted=prompted
        )

    async def _is_gone(self, thread: str, error: RpcError) -> bool:
        """OpenCode has one error for a missing session and a broken store. Its list tells which."""
        if error.code == messages.NOT_FOUND or _GONE.search(error.message[:10_000]):
            return True
        if dig(error.data, "service") != "session":
            return False
        try:
            reply = await self.connection.request("session/list", {})
        except RpcError:
            return False
        listed = decode(reply, messages.Listed, "list of sessions")
        is_whole = listed.next_cursor is None and len(listed.sessions) < _MAX_LISTED
        return is_whole and all(each.session_id != thread for each in listed.sessions)


def _servers(launch: Launch) -> list[dict[str, Any]]:
    tools = launch.tools
    if tools is None:
        return []
    env = [{"name": name, "value": value} for name, value in tools.env.items()]
    return [{"name": tools.name, "command": tools.command, "args": tools.args, "env": env}]


@asynccontextmanager
async def open_link(
    name: str, child: Transport, launch: Launch, auth_method: str | None
) -> AsyncIterator[AcpLink]:
    dispatcher = _Dispatcher(launch)
    async with open_connection(
        child,
        on_notification=dispatcher.handle,
        on_request=dispatcher.answer,
        timeout_s=REQUEST_TIMEOUT_S,
        peer=Peer(name, messages.read_error),
    ) as connection:
        reply = await connection.request("initialize", _INITIALIZE)
        agent = decode(reply, messages.Initialized, "greeting")
        if agent.protocol_version != messages.VERSION:
            raise ProtocolViolation(
                f"{name} speaks version {agent.protocol_version} of ACP, not {messages.VERSION}"
            )
        login = Login(connection, agent, auth_method)
        dispatcher.link = link = AcpLink(connection, dispatcher, launch, agent, login)
        yield link


_INITIALIZE_TO_DELETE = {
    "protocolVersion": messages.VERSION,
    "clientInfo": {"name": "midturn", "version": "1"},
    # For a client without this extension, codex-acp only archives what it is told to delete.
    "clientCapabilities": {
        "_meta": {"jetbrains": {"air": {"version": 1, "capabilities": ["sessionIndex"]}}}
    },
}
_MAX_UNCHECKED = 10
"""OpenCode's command takes seconds, so of more conversations it gets only those that it has."""


async def delete_sessions(
    name: str, child: Transport, threads: Sequence[str], cwd: str, auth_method: str | None
) -> list[str]:
    """Have a process that does nothing else delete `threads`. Raises an `AgentError`.

    Returns the threads that only OpenCode's command line can delete.
    """
    async with open_connection(
        WithJsonRpcVersion(child),
        on_notification=lambda notification: None,
        on_request=_refuse,
        timeout_s=REQUEST_TIMEOUT_S,
        peer=Peer(name, messages.read_error),
    ) as connection:
        reply = await connection.request("initialize", _INITIALIZE_TO_DELETE)
        agent = decode(reply, messages.Initialized, "greeting")
        if agent.has_session_method("delete"):
            login = Login(connection, agent, auth_method)
            for thread in threads:
                await _delete(login, thread)
        elif text_at(agent.agent_info, "name") == "OpenCode":
            # Its command fails on any other id, such as that of a runtime which it has replaced.
            threads = [thread for thread in threads if thread.startswith("ses")]
            if len(threads) <= _MAX_UNCHECKED:
                return threads
            return [thread for thread in threads if await _can_resume(connection, thread, cwd)]
        elif agent.can_load or agent.has_session_method("resume"):
            log.warning("%s cannot delete a conversation, so it keeps %s", name, ", ".join(threads))
    return []


async def _delete(login: Login, thread: str) -> None:
    try:
        await login.request("session/delete", {"sessionId": thread})
    except RpcError as error:
        if error.code != messages.NOT_FOUND:
            raise


async def _can_resume(connection: Connection, thread: str, cwd: str) -> bool:
    try:
        params = {"sessionId": thread, "cwd": cwd, "mcpServers": []}
        await connection.request("session/resume", params)
    except RpcError:
        return False
    return True


async def _refuse(request: ServerRequest) -> Any:
    raise RpcError(-32601, f"this client does not handle {request.method}")
