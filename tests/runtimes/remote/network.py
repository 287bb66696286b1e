"""The real Codex on a listener of its own, and a network in front of it that can go wrong."""

import os
import re
import signal
import ssl
from collections.abc import Callable
from contextlib import asynccontextmanager, suppress

import anyio
from anyio.abc import SocketAttribute
from anyio.streams.tls import TLSStream

from harness import CodexRuntime, Tool
from harness.testing import Gate, ScriptedModel
from protocol import connect, find_codex
from protocol.tasks import background
from protocol.transports.websocket import websocket
from tests.watching import WAIT_S, eventually, watching

TOKEN = "test-token-0123456789abcdef"
_GONE = (anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.EndOfStream, OSError)


class Server(anyio.AsyncContextManagerMixin):
    """Codex on the model's home. On `ws://` it wants `TOKEN`, and `port` says where it is."""

    def __init__(self, model, listen="ws://127.0.0.1:0"):
        self.url = self._listen = listen
        self._home = model.home
        self._process = None

    async def start(self):
        command = [find_codex(), "app-server", "--listen", self._listen]
        if on_port := self._listen.startswith("ws"):
            (self._home / "token").write_text(TOKEN)
            command += ["--ws-auth", "capability-token", "--ws-token-file", self._home / "token"]
        log, environment = self._home / "stderr", os.environ | {"CODEX_HOME": str(self._home)}
        with log.open("wb") as stderr:
            self._process = await anyio.open_process(
                command, env=environment, stderr=stderr, start_new_session=True
            )
        if on_port:
            found = await eventually(lambda: re.search(r"0\.0\.1:(\d+)\D", log.read_text()))
            self.port, self.url = int(found[1]), f"ws://127.0.0.1:{found[1]}"
        else:
            await eventually(lambda: os.path.exists(self._listen.removeprefix("unix://")))

    async def kill(self):
        if process := self._process:
            self._process = None
            with anyio.CancelScope(shield=True):
                os.killpg(process.pid, signal.SIGKILL)
                await process.aclose()

    async def wait_for(self, thread, status, *flags):
        """Look on from a connection of our own, which subscribes to nothing."""
        wanted = {"type": status} | ({"activeFlags": list(flags)} if status == "active" else {})
        async with connect(websocket(self.url, token=TOKEN)) as client:
            with anyio.fail_after(WAIT_S):
                while True:
                    found = await client.request("thread/read", {"threadId": thread})
                    if found["thread"]["status"] == wanted:
                        return
                    await anyio.sleep(0.02)

    @asynccontextmanager
    async def __asynccontextmanager__(self):
        try:
            await self.start()
            yield self
        finally:
            await self.kill()


class Network(anyio.AsyncContextManagerMixin):
    """A proxy on loopback. While it is down, new connections wait for it to be mended."""

    def __init__(self, server: Server, tls: ssl.SSLContext | None = None) -> None:
        self._server = server
        self.drops_requests = self.drops_answers = self.refuses = False
        self.dropped = self.answers = b""
        self.mangle: Callable[[bytes], bytes] = lambda data: data
        """Applied to what the server sends."""
        self._tls = tls
        self._up = anyio.Event()
        self._up.set()
        self._connections: set[anyio.CancelScope] = set()
        self._stalled: set[anyio.CancelScope] = set()

    def cut(self) -> None:
        self._up = anyio.Event()
        for connection in self._connections:
            connection.cancel()

    def stall(self) -> None:
        """The open connections stay open, and nothing passes through them again."""
        self._stalled |= self._connections

    def mend(self) -> None:
        self.drops_requests = self.drops_answers = False
        self._up.set()

    async def mend_until_resumed(self) -> None:
        """From here on, the new connection hears the thread's events as they happen."""
        self.answers = b""
        self.mend()
        await eventually(lambda: b'"initialTurnsPage":{' in self.answers)

    @asynccontextmanager
    async def __asynccontextmanager__(self):
        listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
        async with listener, background() as tasks:
            self.port = listener.extra(SocketAttribute.local_port)
            self.url = f"{'wss' if self._tls else 'ws'}://127.0.0.1:{self.port}"
            tasks.start_soon(listener.serve, self._serve)
            yield self

    async def _serve(self, client) -> None:
        with suppress(*_GONE):
            async with client:
                await self._up.wait()
                if self.refuses:
                    return
                if self._tls:
                    client = await TLSStream.wrap(
                        client, server_side=True, ssl_context=self._tls, standard_compatible=False
                    )
                async with (
                    await anyio.connect_tcp("127.0.0.1", self._server.port) as server,
                    anyio.create_task_group() as tasks,
                ):
                    self._connections.add(tasks.cancel_scope)
                    tasks.start_soon(self._carry, client, server, tasks.cancel_scope, True)
                    tasks.start_soon(self._carry, server, client, tasks.cancel_scope, False)

    async def _carry(self, source, sink, connection, upstream: bool) -> None:
        with suppress(*_GONE):
            async for data in source:
                if connection in self._stalled:
                    await anyio.sleep_forever()
                if self.drops_requests if upstream else self.drops_answers:
                    self.dropped += data
                elif upstream:
                    await sink.send(data)
                else:
                    await sink.send(self.mangle(data))
                    self.answers = self.answers[-100_000:] + data
        connection.cancel()


def codex_at(url, model, **options):
    defaults = {"token": TOKEN, "sandbox": "workspace-write", "approval_policy": "never"}
    return CodexRuntime(url=url, cwd=model.cwd, **defaults | options)


@asynccontextmanager
async def served(*script):
    async with ScriptedModel(*script) as model, Server(model) as server, Network(server) as network:
        yield model, server, network


@asynccontextmanager
async def remote(*script, **options):
    """A watched harness behind a `Network`. `HOLD` runs until `hold` is released."""
    hold, calls = Gate(), []

    async def wait(arguments):
        calls.append(arguments)
        await hold._hold()
        return "held"

    tools = [Tool("hold", "Waits.", {"type": "object"}, wait)]
    async with (
        served(*script) as (model, server, network),
        watching(codex_at(network.url, model, **options), tools=tools) as r,
    ):

        async def on_server(status, *flags):
            await server.wait_for((await r.agent.status("s")).thread, status, *flags)

        async def drop():
            """Cut the network, and wait until that has been noticed."""
            before = r.agent.runtime.restarts
            network.cut()
            await eventually(lambda: r.agent.runtime.restarts > before)

        r.model, r.server, r.network, r.on_server = model, server, network, on_server
        r.hold, r.calls, r.drop = hold, calls, drop
        yield r
