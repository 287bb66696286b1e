"""A `codex app-server --listen URL` that runs already, spoken to over a websocket."""

import base64
import codecs
import ipaddress
import re
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import anyio

from protocol.errors import ConnectionClosed, InvalidRequest
from protocol.transports.base import MAX_FRAME_BYTES, FrameBuffer, Transport

if TYPE_CHECKING:
    from httpcore import AsyncNetworkStream
    from wsproto.events import Event

_CONNECT_WAIT_S = 10
_CLOSE_WAIT_S = 1
_READ_BYTES = 256 * 1024
_FRAGMENT_BYTES = 1024 * 1024
"""Codex hangs up on a fragment of over 16 MiB, which a few images reach."""
_SWITCHING_PROTOCOLS = 101
_NORMAL_CLOSURE = 1000
_FORMS = "ws://HOST:PORT, wss://HOST[:PORT][/PATH] or unix://PATH"


class _Address:
    """A URL, checked. Errors quote `shown` alone, since the rest of a URL may hold a secret."""

    def __init__(self, url: str) -> None:
        self.socket_path: str | None = None
        path = url.removeprefix("unix://")
        if url.startswith("unix://") and path:
            self.socket_path, self.url, self.shown = path, "ws://localhost/", url
            self.private = True
            return
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("ws", "wss") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise InvalidRequest(f"Codex's URL must be {_FORMS}")
        if "@" in parts.netloc:
            raise InvalidRequest("Codex's URL must hold no user name or password: give a token")
        self.url, self.shown = url, f"{parts.scheme}://{parts.netloc}"
        self.private = parts.scheme == "wss" or _is_loopback(parts.hostname or "")


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _credentials(address: _Address, token: str | None) -> dict[str, str]:
    if token is None:
        return {}
    token = token.strip().removeprefix("\ufeff")
    if not re.fullmatch(r"[ -~]+", token):
        raise InvalidRequest("the token for Codex must be one line of ASCII, and not empty")
    if not address.private:
        raise InvalidRequest(
            f"the token would cross the network in clear to {address.shown}: "
            "use wss://, or a tunnel that ends on loopback"
        )
    return {"authorization": f"Bearer {token}"}


class _Socket:
    """It is built on wsproto, which hands a message over in pieces as it arrives. Clients such as
    httpx-ws collect each message whole, and hang up on one that is too large."""

    def __init__(self, address: _Address, stream: "AsyncNetworkStream", limit_bytes: int) -> None:
        from wsproto.connection import CLIENT, Connection

        self._address = address
        self._stream = stream
        self._protocol = Connection(CLIENT)
        self._buffer = FrameBuffer(limit_bytes)
        self._writing = anyio.Lock()
        self._has_ended = False

    async def send(self, frame: bytes) -> None:
        from wsproto.events import TextMessage

        decoder = codecs.getincrementaldecoder("utf-8")()
        try:
            for start in range(0, len(frame), _FRAGMENT_BYTES):
                end = start + _FRAGMENT_BYTES
                text = decoder.decode(frame[start:end])
                await self._write(TextMessage(text, message_finished=end >= len(frame)))
        except Exception as error:
            raise self._lost() from error

    async def receive(self) -> Sequence[bytes]:
        try:
            while True:
                frames = await self._read_frames()
                if frames:
                    return frames
        except Exception as error:
            raise self._lost() from error

    async def close(self) -> None:
        from wsproto.events import CloseConnection

        with anyio.move_on_after(_CLOSE_WAIT_S, shield=True), suppress(Exception):
            await self._write(CloseConnection(_NORMAL_CLOSURE))

    async def _read_frames(self) -> list[bytes]:
        from wsproto.events import CloseConnection, Ping, TextMessage

        if self._has_ended:
            raise EOFError
        data = await self._stream.read(_READ_BYTES)
        self._protocol.receive_data(data or None)
        frames = []
        for event in self._protocol.events():
            if isinstance(event, TextMessage) and event.message_finished:
                frames.append(self._buffer.finish(event.data.encode()))
            elif isinstance(event, TextMessage):
                self._buffer.add(event.data.encode())
            elif isinstance(event, Ping):
                await self._write(event.response())
            elif isinstance(event, CloseConnection):
                self._has_ended = True  # wsproto reports bytes that are no frame so, too.
        return frames

    async def _write(self, event: "Event") -> None:
        async with self._writing:
            await self._stream.write(self._protocol.send(event))

    def _lost(self) -> ConnectionClosed:
        return ConnectionClosed(f"the connection to Codex at {self._address.shown} was lost")


async def _upgrade(
    address: _Address, credentials: dict[str, str], stack: AsyncExitStack
) -> "AsyncNetworkStream":
    import httpx

    server = f"Codex at {address.shown}"
    headers = {
        "connection": "upgrade",
        "upgrade": "websocket",
        "sec-websocket-key": base64.b64encode(secrets.token_bytes(16)).decode(),
        "sec-websocket-version": "13",
        **credentials,
    }
    try:
        # A transport of our own also keeps HTTP_PROXY from seeing a token meant for loopback.
        transport = httpx.AsyncHTTPTransport(uds=address.socket_path)
        client = httpx.AsyncClient(transport=transport, timeout=_CONNECT_WAIT_S)
        await stack.enter_async_context(client)
        request = client.stream("GET", address.url, headers=headers)
        response = await stack.enter_async_context(request)
    except Exception as error:
        raise ConnectionClosed(f"cannot reach {server}: {_cause(error)}") from error
    status = response.status_code
    if status == _SWITCHING_PROTOCOLS:
        stream: AsyncNetworkStream = response.extensions["network_stream"]
        return stream
    what = "did not open a websocket"
    if status in (401, 403) and credentials:
        what = "refused the token"
    elif status in (401, 403):
        what = "needs a token"
    raise ConnectionClosed(f"{server} {what} (HTTP {status})")


def _cause(error: BaseException) -> str:
    """httpx often gives its errors no text, and leaves that to the error beneath."""
    while not str(error):
        beneath = error.__cause__ or error.__context__
        if beneath is None:
            break
        if isinstance(beneath, TimeoutError):
            return f"no answer in {_CONNECT_WAIT_S} s"
        error = beneath
    return str(error) or type(error).__name__


@asynccontextmanager
async def websocket(
    url: str, *, token: str | None = None, max_frame_bytes: int = MAX_FRAME_BYTES
) -> AsyncIterator[Transport]:
    """Connect to `ws://`, `wss://` or `unix://` for the length of the block.

    `token` goes out as a bearer token. Raises `InvalidRequest` for a wrong URL, or if the token
    would leave this machine unencrypted, and `ConnectionClosed` if the server cannot be reached
    or turns us away. A frame from it that is larger than `max_frame_bytes` is abridged.
    """
    address = _Address(url)
    async with AsyncExitStack() as stack:
        stream = await _upgrade(address, _credentials(address, token), stack)
        socket = _Socket(address, stream, max_frame_bytes)
        stack.push_async_callback(socket.close)
        yield socket
