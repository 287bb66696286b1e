"""An app-server whose moves the test makes, for faults that the real one will not make on demand.

It answers housekeeping by itself. Everything about turns waits for the test.
"""

import itertools
import json
from collections import defaultdict
from contextlib import asynccontextmanager, suppress
from unittest.mock import patch

import anyio

from harness import CodexRuntime
from harness.runtimes.codex.launch import PROBE, Launcher
from protocol import ConnectionClosed, memory_pair
from protocol.tasks import background
from tests.watching import watching

DAY_S = 86_400


class Request:
    def __init__(self, puppet, frame):
        self.puppet, self.id, self.method = puppet, frame["id"], frame["method"]
        self.params = frame["params"]
        self.at = anyio.current_time()

    @property
    def texts(self):
        return [part["text"] for part in self.params["input"]]

    async def reply(self, **result):
        if "permissions" in self.params:
            result.setdefault("activePermissionProfile", {"id": self.params["permissions"]})
        await self.puppet.send(id=self.id, result=result)

    async def refuse(self, message, code=-32600, **data):
        await self.puppet.send(id=self.id, error={"code": code, "message": message, "data": data})


class Turn:
    def __init__(self, puppet, request):
        self.puppet, self.request, self.id = puppet, request, puppet.new_id("turn")
        self.thread = request.params["threadId"]

    async def accept(self):
        await self.request.reply(turn={"id": self.id})

    async def begin(self):
        await self.notify("turn/started", turn={"id": self.id})
        if self.request.params.get("input"):
            await self.echo(self.request)

    async def notify(self, method, **params):
        params = {"threadId": self.thread, "turnId": self.id, **params}
        await self.puppet.send(method=method, params=params)

    async def item(self, type, **fields):
        item = {"type": type, "id": self.puppet.new_id("item"), **fields}
        self.puppet.stored[self.thread].append(item)
        await self.notify("item/started", item=item)
        await self.notify("item/completed", item=item)

    async def echo(self, request):
        await self.item("userMessage", clientId=request.params["clientUserMessageId"])

    async def say(self, text, **fields):
        await self.item("agentMessage", text=text, **fields)

    async def steered(self):
        """Take the next steer, and echo it."""
        request = await self.puppet.expect("turn/steer")
        await request.reply(turnId=self.id)
        await self.echo(request)
        return request

    async def end(self, status="completed", **fields):
        await self.notify("turn/completed", turn={"id": self.id, "status": status, **fields})

    async def answer(self, text="Done."):
        await self.say(text)
        await self.end()


class Puppet:
    def __init__(self):
        self.requests, self.answers = [], {}
        self.stored = defaultdict(list)
        self.manual = {"turn/start", "turn/steer", "turn/interrupt", "review/start"}
        self.connections = 0
        self._unclaimed = []
        self._changed = anyio.Event()
        self._ids = itertools.count(1)

    def new_id(self, kind):
        return f"{kind}-{next(self._ids)}"

    def all(self, method):
        return [request for request in self.requests if request.method == method]

    async def send(self, **frame):
        await self._end.send(json.dumps(frame).encode())

    def crash(self):
        self._end.close()

    async def expect(self, method):
        def find():
            return next((r for r in self._unclaimed if r.method == method), None)

        request = await self._until(find)
        self._unclaimed.remove(request)
        return request

    async def turn(self):
        """Take the next `turn/start`, and begin its turn."""
        turn = Turn(self, await self.expect("turn/start"))
        await turn.accept()
        await turn.begin()
        return turn

    async def ask(self, method, **params):
        """Make a request of the client, and return a function that waits for the answer."""
        id = self.last_asked = next(self._ids)
        await self.send(id=id, method=method, params=params)
        return lambda: self._until(lambda: self.answers.get(id))

    @asynccontextmanager
    async def connect(self):
        client, self._end = memory_pair()
        self.connections += 1
        async with client, background() as tasks:
            tasks.start_soon(self._listen, self._end)
            yield client

    async def _until(self, find):
        with anyio.fail_after(DAY_S):
            while not (found := find()):
                await self._changed.wait()
        return found

    async def _listen(self, end):
        with suppress(ConnectionClosed):
            while True:
                for frame in map(json.loads, await end.receive()):
                    if "method" not in frame:
                        self.answers[frame["id"]] = frame
                    elif "id" in frame:
                        await self._take(Request(self, frame))
                self._changed.set()
                self._changed = anyio.Event()

    async def _take(self, request):
        if request.params.get("ephemeral") or request.params.get("threadId") == "throwaway":
            await request.reply(thread={"id": "throwaway"})
            return
        if request.method != PROBE:
            self.requests.append(request)
        thread = request.params.get("threadId")
        if request.method in self.manual:
            self._unclaimed.append(request)
        elif request.method in ("thread/start", "thread/resume", "thread/read"):
            await request.reply(thread={"id": thread or self.new_id("thread")})
        elif request.method == "thread/turns/list":
            turn = {"id": "stored", "status": "interrupted", "items": self.stored[thread]}
            await request.reply(data=[turn])
        else:
            await request.reply(data=[])


@asynccontextmanager
async def puppeted(runtime_options=(), **options):
    """A watched harness, with the server as its `codex`. For use in virtual time."""
    puppet = Puppet()
    with (
        patch.object(Launcher, "connection", lambda *_: puppet.connect()),
        patch.object(Launcher, "local", False),
    ):
        async with watching(CodexRuntime(**dict(runtime_options)), **options) as watch:
            watch.codex, watch.wait_s = puppet, DAY_S
            yield watch
