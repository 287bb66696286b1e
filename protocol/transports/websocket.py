"""A `codex app-server --listen URL` that runs already, spoken to over a websocket."""

import ipaddress
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import anyio
from anyio.abc import TaskStatus

from protocol.errors import ConnectionClosed, FrameTooLarge, InvalidRequest
from protocol.tasks import background
from protocol.transports.base import MAX_FRAME_BYTES, Transport

if TYPE_CHECKING:
    from httpx_ws import AsyncWebSocketSession

_CONNECT_WAIT_S = 10
_CLOSE_WAIT_S = 1
_FRAGMENT_CHARS = 1024 * 1024
"""Codex hangs up on a fragment of over 16 MiB, which a few images reach."""
_MESSAGE_TOO_BIG = 1009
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
    _session: "AsyncWebSocketSession"

    def __init__(self, address: _Address, headers: dict[str, str], limit_bytes: int) -> None:
        self._address = address
        self._headers = headers
        self._limit_bytes = limit_bytes

    async def send(self, frame: bytes) -> None:
        from wsproto.events import TextMessage

        text = frame.decode()
        try:
            for start in range(0, len(text), _FRAGMENT_CHARS):
                end = start + _FRAGMENT_CHARS
                last = end >= len(text)
                await self._session.send(TextMessage(text[start:end], message_finished=last))
        except Exception as error:
            raise self._lost(error) from error

    async def receive(self) -> Sequence[bytes]:
        try:
            return [(await self._session.receive_text()).encode()]
        except Exception as error:
            raise self._lost(error) from error

    async def hold(self, *, task_status: TaskStatus[None]) -> None:
        """Own the session. httpx-ws lets TLS and framing errors out of a task of its own, where
        they would cancel the caller's block; here they only end the connection."""
        import httpx
        from httpx_ws import aconnect_ws

        opened = False
        try:
            # A transport of our own also keeps HTTP_PROXY from seeing a token meant for loopback.
            transport = httpx.AsyncHTTPTransport(uds=self._address.socket_path)
            async with (
                httpx.AsyncClient(transport=transport, timeout=_CONNECT_WAIT_S) as client,
                aconnect_ws(
                    self._address.url,
                    client,
                    headers=dict(self._headers),  # It adds its own.
                    max_message_size_bytes=self._limit_bytes,
                    keepalive_ping_interval_seconds=None,
                ) as self._session,
            ):
                opened = True
                task_status.started()
                try:
                    await anyio.sleep_forever()
                finally:
                    # Left to itself, the session waits for ever to say goodbye to a silent peer.
                    with anyio.move_on_after(_CLOSE_WAIT_S, shield=True):
                        await self._session.close()
        except Exception as error:
            if not opened:
                raise self._refused(error) from error

    def _refused(self, error: Exception) -> ConnectionClosed:
        from httpx_ws import WebSocketUpgradeError

        server = f"Codex at {self._address.shown}"
        if not isinstance(error, WebSocketUpgradeError):
            return ConnectionClosed(f"cannot reach {server}: {_cause(error)}")
        status = error.response.status_code
        what = "did not open a websocket"
        if status in (401, 403) and self._headers:
            what = "refused the token"
        elif status in (401, 403):
            what = "needs a token"
        return ConnectionClosed(f"{server} {what} (HTTP {status})")

    def _lost(self, error: Exception) -> ConnectionClosed:
        server = f"Codex at {self._address.shown}"
        if getattr(error, "code", None) == _MESSAGE_TOO_BIG:
            limit = f"{self._limit_bytes:,} bytes"
            return FrameTooLarge(f"a frame was too large for {server}, or for our limit of {limit}")
        return ConnectionClosed(f"the connection to {server} was lost")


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
    or turns us away.
    """
    address = _Address(url)
    socket = _Socket(address, _credentials(address, token), max_frame_bytes)
    async with background() as tasks:
        await tasks.start(socket.hold)
        yield socket
