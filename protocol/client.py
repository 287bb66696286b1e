"""Typed calls to `codex app-server`."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, Generic, TypeAlias, TypeVar

import msgspec

from protocol.connection import Connection, NotificationHandler, RequestHandler, open_connection
from protocol.errors import ProtocolViolation
from protocol.messages import UNDECODABLE, ImageInput, ServerInfo, TextInput, Thread, Turn, refuse
from protocol.transports.base import Opener
from protocol.transports.stdio import stdio

T = TypeVar("T")
Input: TypeAlias = str | Sequence[TextInput | ImageInput]

_MAX_PAGES = 1000

CLIENT_INFO = {"name": "midturn", "title": "Midturn", "version": "0.3.0"}


class _ThreadReply(msgspec.Struct):
    thread: Thread


class _TurnReply(msgspec.Struct):
    turn: Turn


class _Page(msgspec.Struct, Generic[T], rename="camel"):
    data: list[T]
    next_cursor: str | None = None


class CodexClient:
    """An initialised connection. Open one with `connect`.

    Every call raises a `CodexError`. `options` are further parameters, spelled as Codex spells
    them; those that are `None` are left out.
    """

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.server = ServerInfo()

    async def request(
        self, method: str, params: Any = None, *, timeout_s: float | None = None
    ) -> Any:
        """Call any `method` with `params`, and return its result as plain JSON values.

        `timeout_s` replaces the connection's deadline for this request.
        """
        result = await self.connection.request(method, params, timeout_s=timeout_s)
        return _decode(method, result, object)

    async def start_thread(self, **options: Any) -> Thread:
        """Start a new thread. `options` are its settings, such as `cwd`, `model` or `sandbox`."""
        return (await self._call("thread/start", _ThreadReply, **options)).thread

    async def resume_thread(self, thread_id: str, **options: Any) -> Thread:
        """Load the stored thread `thread_id`, and return it without its turns.

        `options` replace its stored settings. Raises `ThreadGone` or `ThreadBusy`.
        """
        options = {"threadId": thread_id, "excludeTurns": True, **options}
        return (await self._call("thread/resume", _ThreadReply, **options)).thread

    async def read_thread(self, thread_id: str, *, include_turns: bool = False) -> Thread:
        """Read the thread `thread_id` without loading it. `include_turns` adds all its turns."""
        options = {"threadId": thread_id, "includeTurns": include_turns}
        return (await self._call("thread/read", _ThreadReply, **options)).thread

    async def list_turns(
        self, thread_id: str, *, cursor: str | None = None, limit: int = 10
    ) -> tuple[list[Turn], str | None]:
        """Return up to `limit` stored turns of `thread_id`, newest first, and the next cursor.

        Pass that as `cursor` for the next page. It is `None` after the last one.
        Unlike `thread/items/list`, this also works on a thread that an older Codex began.
        """
        options = {"cursor": cursor, "limit": limit, "sortDirection": "desc", "itemsView": "full"}
        page = await self._call("thread/turns/list", _Page[Turn], threadId=thread_id, **options)
        return page.data, page.next_cursor

    async def last_turn(self, thread_id: str) -> Turn | None:
        """Return the newest turn of `thread_id` without its items, or `None` if it has none."""
        options = {"limit": 1, "sortDirection": "desc", "itemsView": "notLoaded"}
        page = await self._call("thread/turns/list", _Page[Turn], threadId=thread_id, **options)
        return next(iter(page.data), None)

    async def list_all(self, method: str, kind: type[T], /, **options: Any) -> list[T]:
        """Fetch every page of the list `method` with `options`, and decode entries as `kind`."""
        entries: list[T] = []
        cursor = None
        for _ in range(_MAX_PAGES):
            page = await self._call(method, _Page[kind], cursor=cursor, **options)  # type: ignore[valid-type]
            entries += page.data
            cursor = page.next_cursor
            if cursor is None:
                return entries
        raise ProtocolViolation(f"Codex's reply to {method} has over {_MAX_PAGES} pages")

    async def compact_thread(self, thread_id: str) -> None:
        """Start to compact the history of `thread_id`, and return at once.

        On a busy thread this kills the running turn.
        """
        await self.request("thread/compact/start", {"threadId": thread_id})

    async def start_turn(
        self, thread_id: str, input: Input, *, client_id: str | None = None, **options: Any
    ) -> Turn:
        """Start a turn on `thread_id`. On a busy thread this steers the running turn instead.

        `input` is a text or a list of parts, and `[]` continues the history as it stands. Codex
        echoes `client_id` in the message's `userMessage` item. `options` are the turn's settings.
        """
        options |= {"threadId": thread_id, "input": _parts(input), "clientUserMessageId": client_id}
        return (await self._call("turn/start", _TurnReply, **options)).turn

    async def steer_turn(
        self, thread_id: str, turn_id: str, input: Input, *, client_id: str | None = None
    ) -> None:
        """Add `input` to the running turn `turn_id` of `thread_id`, or raise an `InputRefused`.

        Success means only that Codex has buffered the input.
        A `userMessage` item that carries `client_id` says when the input entered the history.
        """
        options = {"expectedTurnId": turn_id, "input": _parts(input)}
        await self._call(
            "turn/steer", msgspec.Raw, threadId=thread_id, clientUserMessageId=client_id, **options
        )

    async def interrupt_turn(self, thread_id: str, turn_id: str) -> None:
        """Interrupt a turn of `thread_id`. `turn_id` is the id that `turn/started` gave.

        Codex discards the steers that it has buffered, and lets the turn's commands run on.
        """
        await self.request("turn/interrupt", {"threadId": thread_id, "turnId": turn_id})

    async def start_review(self, thread_id: str, instructions: str = "") -> Turn:
        """Start a review on `thread_id`, by `instructions` or else of the uncommitted changes."""
        target = {"type": "uncommittedChanges"}
        if instructions:
            target = {"type": "custom", "instructions": instructions}
        options = {"threadId": thread_id, "target": target, "delivery": "inline"}
        return (await self._call("review/start", _TurnReply, **options)).turn

    async def _call(self, method: str, reply: type[T], /, **params: Any) -> T:
        params = {key: value for key, value in params.items() if value is not None}
        return _decode(method, await self.connection.request(method, params), reply)


def _decode(method: str, result: msgspec.Raw, reply: type[T]) -> T:
    try:
        return msgspec.json.decode(result, type=reply)
    except UNDECODABLE as error:
        raise ProtocolViolation(f"Codex's reply to {method} is malformed: {error}") from error


def _parts(input: Input) -> Sequence[TextInput | ImageInput]:
    if isinstance(input, str):
        return [TextInput(input)]
    return input


@asynccontextmanager
async def connect(
    transport: Opener | None = None,
    *,
    on_notification: NotificationHandler = lambda _: None,
    on_request: RequestHandler = refuse,
    timeout_s: float = 30,
    opt_out: Sequence[str] = (),
) -> AsyncIterator[CodexClient]:
    """Open `transport` (by default a child Codex), shake hands, and yield a client.

    `on_notification` runs on the reading task and must not block. `on_request` answers the
    server's requests, each on a task of its own; by default all are refused. `timeout_s` is the
    deadline of each request. Codex does not send the notifications that `opt_out` names.
    """
    async with (
        transport or stdio() as opened,
        open_connection(
            opened, on_notification=on_notification, on_request=on_request, timeout_s=timeout_s
        ) as connection,
    ):
        client = CodexClient(connection)
        # Host tools, and ending the commands of an interrupted turn, are experimental methods.
        capabilities: dict[str, Any] = {"experimentalApi": True}
        if opt_out:
            capabilities["optOutNotificationMethods"] = list(opt_out)
        client.server = await client._call(
            "initialize", ServerInfo, clientInfo=CLIENT_INFO, capabilities=capabilities
        )
        await connection.notify("initialized")
        yield client
