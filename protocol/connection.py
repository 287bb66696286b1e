"""JSON-RPC over a transport, as Codex speaks it: one object a frame, with no `jsonrpc` member.

Invariants:

- One task reads, and never waits for anything else, so no handler can hold a reply up.
  Notifications go to a plain callback on that task, which keeps their order. Requests from the
  server each get a task of their own.
- One task writes, so a cancelled caller cannot leave half a frame on the wire.
- Every request ends: with its reply, at its deadline, or with the connection's failure. It is sent
  again only if the server turned it away unread, since Codex would carry anything else out twice.
- Every request from the server is answered unless it is withdrawn, or its turn would hang.
- A frame over the limit harms only what it belongs to. A reply fails its request, a request from
  the server is refused, and a notification is passed on abridged.
- The first failure stands, and nothing is heard after it, so all callers agree on the cause.
- Frames hold people's messages, so their content is logged at DEBUG only.
"""

import inspect
import itertools
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import anyio
import msgspec
from anyio.abc import TaskGroup

from protocol import errors
from protocol.backoff import Backoff
from protocol.messages import (
    UNDECODABLE,
    Notification,
    ServerRequest,
    TextDelta,
    join_deltas,
    refuse,
)
from protocol.redaction import Redactor
from protocol.tasks import background, foreign_code
from protocol.transports.base import MAX_FRAME_BYTES, Transport, transport_abilities

NotificationHandler: TypeAlias = Callable[[Notification], object]
RequestHandler: TypeAlias = Callable[[ServerRequest], Awaitable[Any]]

MAX_IN_FLIGHT = 64
"""Codex answers 100 requests at once, but of 400 it drops about a quarter without a word."""

MAX_SENT_BYTES = MAX_FRAME_BYTES // 2
"""Codex echoes what it is given, and hangs up on a websocket message that is any larger."""

_MAX_SERVER_REQUESTS = 4096
_BACKOFF = Backoff(first_s=0.05, longest_s=2)
_INTERNAL_ERROR = -32603
_NULL = msgspec.Raw(b"null")
log = logging.getLogger("midturn.protocol")

OFF_RECORD = "off-record-"
"""The id of a request that belongs on no cassette begins with this."""
_is_off_record = ContextVar("is_off_record", default=False)


@contextmanager
def off_record() -> Iterator[None]:
    """Mark the requests of this block as being about this machine alone, so not for a cassette."""
    token = _is_off_record.set(True)
    try:
        yield
    finally:
        _is_off_record.reset(token)


class Peer(NamedTuple):
    """The other end: what errors call it, and how its error replies are read."""

    name: str
    read_error: Callable[[int, str, Any], errors.RpcError] = errors.RpcError


_CODEX = Peer("Codex", errors.rpc_error)


class _Error(msgspec.Struct):
    code: int = 0
    message: str = ""
    data: Any = None


class _Frame(msgspec.Struct, gc=False):
    method: str | None = None
    params: msgspec.Raw = _NULL
    id: int | str | None = None
    result: msgspec.Raw = _NULL
    error: _Error | None = None
    abridged: int = 0
    """Its size, if the transport has dropped its middle."""


_decode = msgspec.json.Decoder(_Frame).decode


def _encode(frame: dict[str, Any]) -> bytes:
    """Codex never answers a line that it cannot parse, so such a line must fail here."""
    try:
        data = msgspec.json.encode(frame, enc_hook=os.fspath)
    except (UnicodeError, TypeError) as error:
        raise errors.InvalidRequest(f"cannot be sent as JSON: {error}") from error
    if len(data) > MAX_SENT_BYTES:
        raise errors.InvalidRequest(f"the frame is over the limit of {MAX_SENT_BYTES:,} bytes")
    return data


def _log_skipped(peer: Peer, line: bytes, error: Exception) -> None:
    log.warning("skipped a line of %d bytes from %s: %s", len(line), peer.name, error)
    if log.isEnabledFor(logging.DEBUG):
        text = Redactor(os.environ).redact(line.decode(errors="replace"))
        log.debug("the skipped line began with %.200r", text)


class _Call:
    def __init__(self, on_result: Callable[[], object] | None) -> None:
        self.on_result = on_result
        self.done = anyio.Event()
        self.reply: _Frame | None = None


class Connection:
    """Requests with deadlines, in both directions. Open one with `open_connection`."""

    def __init__(
        self,
        transport: Transport,
        tasks: TaskGroup,
        on_notification: NotificationHandler,
        on_request: RequestHandler,
        timeout_s: float,
        peer: Peer = _CODEX,
    ) -> None:
        self.failure: errors.AgentError | None = None
        """Why the connection ended, once it has."""
        abilities = transport_abilities(transport)
        self.pid = abilities.pid
        """The server's process id, if the transport knows it."""
        self.on_text: Callable[[TextDelta], object] | None = None
        """If set, it gets the deltas that `join_deltas` knows, in place of `on_notification`."""
        self._peer = peer
        self._transport = transport
        self._diagnostics = abilities.diagnostics
        self._tasks = tasks
        self._on_notification = on_notification
        self._on_request = on_request
        self._timeout_s = timeout_s
        self._ids, self._off_record_ids = itertools.count(1), itertools.count(1)
        self._calls: dict[int | str, _Call] = {}
        self._slots = anyio.Semaphore(MAX_IN_FLIGHT, fast_acquire=True)
        self._serving: dict[int | str, anyio.CancelScope] = {}
        self._closed = anyio.Event()
        self._on_close: dict[object, Callable[[errors.AgentError], object]] = {}
        self._outbox, self._unsent = anyio.create_memory_object_stream[bytes](2 * MAX_IN_FLIGHT)

    async def request(
        self,
        method: str,
        params: Any = None,
        *,
        timeout_s: float | None = None,
        on_result: Callable[[], object] | None = None,
    ) -> msgspec.Raw:
        """Return the undecoded result. An overloaded server is asked again until the deadline.

        The caller may wake only after later frames have been handled. `on_result` runs before them.
        """
        if timeout_s is None:
            timeout_s = self._timeout_s
        if params is None:
            params = {}
        with anyio.move_on_after(timeout_s) as scope:
            for tries in itertools.count():
                try:
                    async with self._slots:
                        return await self._call(method, params, on_result)
                except errors.Overloaded:
                    pause_s = _BACKOFF.pause_s(tries)
                    if anyio.current_time() + 2 * pause_s >= scope.deadline:
                        raise
                await anyio.sleep(pause_s)
        raise errors.RequestTimeout(
            f"{self._peer.name} did not answer {method} in {timeout_s:g} s{self._diagnostics()}"
        )

    async def notify(self, method: str, params: Any = None) -> None:
        frame = {"method": method}
        if params is not None:
            frame["params"] = params
        await self._send(_encode(frame))

    def withdraw(self, request_id: int | str) -> None:
        """Cancel the handler of a server request that no longer needs an answer."""
        scope = self._serving.get(request_id)
        if scope:
            scope.cancel()

    async def wait_closed(self) -> errors.AgentError:
        await self._closed.wait()
        assert self.failure
        return self.failure

    @contextmanager
    def on_close(self, tell: Callable[[errors.AgentError], object]) -> Iterator[None]:
        """Call `tell` if the connection has ended, or ends in this block. It costs no task."""
        if self.failure:
            tell(self.failure)
        key = object()
        self._on_close[key] = tell
        try:
            yield
        finally:
            del self._on_close[key]

    def close(self, failure: errors.AgentError) -> None:
        """End the connection: every request in flight, and every later one, raises `failure`."""
        if self.failure:
            return
        self.failure = failure
        self._closed.set()
        self._outbox.close()
        self._unsent.close()
        for call in self._calls.values():
            call.done.set()
        for scope in self._serving.values():
            scope.cancel()
        for tell in self._on_close.values():
            tell(failure)

    async def _call(
        self, method: str, params: Any, on_result: Callable[[], object] | None
    ) -> msgspec.Raw:
        request_id: int | str
        if _is_off_record.get():
            request_id = f"{OFF_RECORD}{next(self._off_record_ids)}"
        else:
            request_id = next(self._ids)
        call = self._calls[request_id] = _Call(on_result)
        try:
            await self._send(_encode({"id": request_id, "method": method, "params": params}))
            await call.done.wait()
        finally:
            del self._calls[request_id]
        if call.reply is None:
            raise await self.wait_closed()
        error = call.reply.error
        if error:
            raise self._peer.read_error(error.code, error.message, error.data)
        if call.reply.abridged:
            raise errors.FrameTooLarge(
                f"{self._peer.name}'s reply to {method} is too large: "
                f"{call.reply.abridged:,} bytes",
                bytes(call.reply.result),
            )
        return call.reply.result

    async def _send(self, frame: bytes) -> None:
        try:
            try:
                self._outbox.send_nowait(frame)
            except anyio.WouldBlock:
                await self._outbox.send(frame)
        except (anyio.ClosedResourceError, anyio.BrokenResourceError):
            raise await self.wait_closed() from None

    async def _write(self) -> None:
        try:
            with suppress(anyio.ClosedResourceError):
                async for frame in self._unsent:
                    await self._transport.send(frame)
                    del frame  # It may be large, and the next may be long in coming.
        except errors.AgentError as error:
            self.close(error)

    async def _read(self) -> None:
        try:
            while not self.failure:
                # No name here holds the lines, so a large one is freed before the next wait.
                self._take_all(await self._transport.receive())
        except errors.AgentError as error:
            self.close(error)

    def _take_all(self, lines: Iterable[bytes]) -> None:
        frames: Iterable[bytes | TextDelta] = lines
        if self.on_text:
            frames = join_deltas(lines)
        for frame in frames:
            if self.failure:
                return
            if not isinstance(frame, TextDelta):
                self._take(frame)
            elif self.on_text:
                self.on_text(frame)

    def _take(self, line: bytes) -> None:
        try:
            frame = _decode(line)
        except UNDECODABLE as error:
            _log_skipped(self._peer, line, error)
            return
        if frame.abridged:
            what = frame.method or "a reply"
            log.warning("%s sent %s of %d bytes: too large", self._peer.name, what, frame.abridged)
        if frame.id is not None:
            self._dispatch(frame.id, frame)
        elif frame.method is not None:
            self._on_notification(Notification(frame.method, frame.params))

    def _dispatch(self, frame_id: int | str, frame: _Frame) -> None:
        if frame.method is None:
            call = self._calls.get(frame_id)
            if call:
                call.reply = frame
                call.done.set()
                if call.on_result and frame.error is None:
                    call.on_result()
            return
        if len(self._serving) >= _MAX_SERVER_REQUESTS:
            raise errors.ProtocolViolation(
                f"{self._peer.name} has {_MAX_SERVER_REQUESTS} requests open"
            )
        scope = self._serving[frame_id] = anyio.CancelScope()
        self._tasks.start_soon(self._serve, frame_id, frame.method, frame, scope)

    async def _serve(
        self, request_id: int | str, method: str, request: _Frame, scope: anyio.CancelScope
    ) -> None:
        with scope, suppress(errors.AgentError):
            try:
                if request.abridged:
                    # Nobody may approve, or carry out, a request of which a part is missing.
                    raise errors.RpcError(_INTERNAL_ERROR, "the request is too large")
                params = msgspec.json.decode(request.params, type=dict[str, Any] | None) or {}
                with foreign_code():
                    result = await self._on_request(ServerRequest(request_id, method, params))
                frame = _encode({"id": request_id, "result": result})
            except Exception as error:
                if isinstance(error, errors.RpcError):
                    code = error.code
                else:
                    code = _INTERNAL_ERROR
                    # The error may quote the request.
                    log.error("could not answer %s: %s", method, type(error).__name__)
                    log.debug("why %s could not be answered", method, exc_info=True)
                frame = _encode({"id": request_id, "error": _Error(code, ascii(error))})
            await self._send(frame)
        self._serving.pop(request_id, None)


@asynccontextmanager
async def open_connection(
    transport: Transport,
    *,
    on_notification: NotificationHandler = lambda _: None,
    on_request: RequestHandler = refuse,
    timeout_s: float = 30,
    peer: Peer = _CODEX,
) -> AsyncIterator[Connection]:
    """A connection that has not shaken hands yet. Most programs want `protocol.connect`."""
    if inspect.iscoroutinefunction(on_notification):
        raise TypeError("on_notification must be a plain function: it is never awaited")
    async with background() as tasks:
        connection = Connection(transport, tasks, on_notification, on_request, timeout_s, peer)
        tasks.start_soon(connection._read)
        tasks.start_soon(connection._write)
        try:
            yield connection
        finally:
            connection.close(errors.ConnectionClosed(f"the connection to {peer.name} was closed"))
