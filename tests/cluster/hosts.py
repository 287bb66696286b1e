"""Several harnesses on one database, and a wire to it that a test can cut."""

from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import anyio

from harness import Tool
from harness.testing import Gate, ScriptedModel
from protocol.tasks import background
from tests.watching import WAIT_S, loop_on, watching


class Cluster:
    """The script step `HOLD` calls a tool that runs until `.hold` is released."""

    def __init__(self, url, model, tasks):
        self.url, self.model, self.hold = url, model, Gate()
        self.tools_ended = 0
        self._tasks = tasks
        self._hosts = []

    async def start(self, runtime=None, **options):
        """Gives the host's `Watch`, with `close()`. Every host has heard of it by then."""
        tools = [Tool("hold", "Waits.", {"type": "object"}, self._wait)]
        options = {"store": self.url, "tools": tools} | options
        host = await self._tasks.start(self._run, runtime or loop_on(self.model), options)
        self._hosts.append(host)
        await self.settle()
        return host

    async def settle(self):
        for host in self._hosts:
            term = host.agent._host._term
            if not term.lease.lost:
                await term._renew()

    async def close(self):
        for host in self._hosts:
            await host.close()

    async def _run(self, runtime, options, task_status):
        closing, closed = anyio.Event(), anyio.Event()

        async def close():
            closing.set()
            await closed.wait()

        async with watching(runtime, **options) as host:
            host.close, host.name = close, host.agent.load().host
            task_status.started(host)
            await closing.wait()
        closed.set()

    async def _wait(self, _):
        try:
            await self.hold._hold()
        finally:
            self.tools_ended += 1
        return "held"


@asynccontextmanager
async def cluster_on(url, *script, default="OK"):
    async with ScriptedModel(*script, default=default) as model, background() as tasks:
        cluster = Cluster(url, model, tasks)
        yield cluster
        await cluster.close()


async def until(condition):
    """For an async condition that announces itself in no other way."""
    with anyio.fail_after(WAIT_S):
        while not (value := await condition()):
            await anyio.sleep(0.02)
    return value


class Wire:
    def __init__(self, url, port):
        self._target = urlsplit(url).port
        self.url = url.replace(f":{self._target}/", f":{port}/")
        self.is_cut = False
        self.loses_answers_to = None
        """Once: a statement that holds these bytes is carried out, and its answer lost."""
        self._links = set()

    def cut(self):
        self.is_cut = True
        for link in self._links:
            link.cancel()

    def mend(self):
        self.is_cut = False

    async def carry(self, client):
        with anyio.CancelScope() as link, suppress(OSError, anyio.BrokenResourceError):
            self._links.add(link)
            async with client, await anyio.connect_tcp("127.0.0.1", self._target) as server:
                if not self.is_cut:
                    await self._pump(client, server)

    async def _pump(self, client, server):
        is_doomed = False

        async def up():
            nonlocal is_doomed
            with suppress(anyio.BrokenResourceError):
                async for data in client:
                    if self.loses_answers_to and self.loses_answers_to in data:
                        is_doomed, self.loses_answers_to = True, None
                    await server.send(data)
            tasks.cancel_scope.cancel()

        async with background() as tasks:
            tasks.start_soon(up)
            async for data in server:
                if is_doomed:
                    return
                await client.send(data)


@asynccontextmanager
async def wire_to(url):
    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    async with listener, background() as tasks:
        wire = Wire(url, listener.extra(anyio.abc.SocketAttribute.local_port))
        tasks.start_soon(listener.serve, wire.carry)
        yield wire
