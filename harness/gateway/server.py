"""Runs an app on uvicorn, and leaves signals and the order of closing to the caller."""

import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import anyio
import uvicorn
from starlette.types import ASGIApp

from harness.errors import StartupError
from protocol.tasks import background

_BACKLOG = 2048
_LAST_ANSWERS_S = 3


def listen(host: str, port: int) -> socket.socket:
    """Raises `StartupError`."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        text = f"cannot listen on {host} port {port}: {error}; choose another --host or --port"
        raise StartupError(text) from error
    # Connections inherit this. Without it, an answer's body waits for its headers' acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address_of(listener: socket.socket) -> str:
    """Return the URL at which `listener` is reached."""
    host, port, *_ = listener.getsockname()
    if ":" in host:
        return f"http://[{host}]:{port}"
    return f"http://{host}:{port}"


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.servers = []  # uvicorn sets it only once it has started.

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would close the port at once, but a draining run may still need an approval."""
        yield


@asynccontextmanager
async def serving(app: ASGIApp, listener: socket.socket) -> AsyncIterator[None]:
    """Answer requests for the length of the block, then give the open ones a moment to end."""
    # No access log: it would keep a token that someone has put into a URL by mistake.
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_graceful_shutdown=_LAST_ANSWERS_S,
    )
    server, closed = _Server(config), anyio.Event()

    async def serve() -> None:
        try:
            await server.serve([listener])
        finally:
            # If cancelled, uvicorn leaves the loop watching the socket's number. The next socket
            # to get that number would never be served.
            for each in server.servers:
                each.close()
        closed.set()

    async with background() as tasks:
        tasks.start_soon(serve)
        yield
        server.should_exit = True
        await closed.wait()
