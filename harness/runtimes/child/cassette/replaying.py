"""A cassette in the place of an agent's processes. The host's tools are really called."""

import itertools
import os
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from pathlib import Path
from typing import Any

import anyio
import msgspec
from anyio.abc import TaskGroup

from harness.runtimes.child.calls import HostTools
from harness.runtimes.child.cassette import frames
from harness.runtimes.child.link import Launch, ToolCommand
from harness.runtimes.child.source import Source, Sources
from protocol.cassettes import Player
from protocol.cassettes.frames import (
    PROCESS_EXITED,
    PROCESS_START,
    Frame,
    dig,
    is_request,
    text_at,
    thread_of,
)
from protocol.errors import AgentError, ConnectionClosed
from protocol.tasks import background
from protocol.transports.base import Opener, Transport


@asynccontextmanager
async def replaying(player: str | os.PathLike[str] | Player, cwd: str) -> AsyncIterator[Sources]:
    """A replay that goes wrong cancels this block, and raises from it."""
    if not isinstance(player, Player):
        player = Player(player, paths={"work": cwd})
    async with player.playing(), player.connect() as transport, background() as tasks:
        router = _Router(transport)
        tasks.start_soon(router.run)
        sources: dict[str | None, Source] = defaultdict(lambda: _Replayed(router))
        yield sources.__getitem__


class _Router:
    """Takes each of the cassette's frames to the process that it came from."""

    def __init__(self, transport: Transport) -> None:
        self.processes: dict[str | None, _Process] = {}
        self._transport = transport
        self._ids = itertools.count(1)
        self._askers: dict[int | str, Callable[[Frame], None]] = {}

    async def run(self) -> None:
        while True:
            for frame in map(msgspec.json.decode, await self._transport.receive()):
                if "method" not in frame and frame["id"] in self._askers:
                    self._askers.pop(frame["id"])(frame)
                elif thread_of(frame) in self.processes:
                    self.processes[thread_of(frame)].put(frame)

    async def send(self, frame: Frame) -> None:
        await self._transport.send(msgspec.json.encode(frame))

    async def request(self, frame: Frame, on_reply: Callable[[Frame], None]) -> None:
        request_id = next(self._ids)
        self._askers[request_id] = on_reply
        await self.send(frame | {"id": request_id})

    async def ask(self, frame: Frame, on_reply: Callable[[], None] = lambda: None) -> Any:
        """Return the result. `on_reply` runs before any later frame is passed on."""
        reply: Frame = {}
        replied = anyio.Event()

        def take(given: Frame) -> None:
            reply.update(given)
            on_reply()
            replied.set()

        await self.request(frame, take)
        await replied.wait()
        if "error" in reply:
            raise AgentError(text_at(reply, "error", "message"))
        return reply.get("result")


class _Replayed(Source):
    def __init__(self, router: _Router) -> None:
        self._router = router
        self._thread = ""

    def offer(
        self, tools: HostTools, scratch: Path
    ) -> AbstractAsyncContextManager[ToolCommand | None]:
        return nullcontext()

    @asynccontextmanager
    async def process(
        self, spawn: Opener, launch: Launch, tools: HostTools
    ) -> AsyncIterator[Transport]:
        router = self._router
        if not self._thread:
            started = await router.ask({"method": frames.THREAD_START, "params": {}})
            self._thread = text_at(started, "thread", "id") or ""
        async with background() as tasks:
            process = _Process(router, self._thread, tools, tasks)
            start = self._frame(PROCESS_START, frames.setup_of(launch, tools))
            # What comes before the reply is still the last process's.
            await router.ask(start, process.plug_in)
            yield process

    async def has_file(self, path: str) -> bool:
        found = await self._router.ask(self._frame(frames.HAS_FILE, {"sessionPath": path}))
        return dig(found, "exists") is True

    def _frame(self, method: str, params: dict[str, Any]) -> Frame:
        return frames.in_thread({"method": method, "params": params}, self._thread)


class _Process:
    """The transport that one link is given."""

    def __init__(self, router: _Router, thread: str, tools: HostTools, tasks: TaskGroup) -> None:
        self._router = router
        self._thread = thread
        self._tools = tools
        self._tasks = tasks
        self._inbox: deque[Frame] = deque()
        self._changed = anyio.Event()
        self._exited = False

    def plug_in(self) -> None:
        self._router.processes[self._thread] = self

    def put(self, frame: Frame) -> None:
        self._exited |= frame.get("method") == PROCESS_EXITED
        self._inbox.append(frame)
        self._changed.set()

    async def send(self, frame: bytes) -> None:
        sent = frames.in_thread(msgspec.json.decode(frame), self._thread)
        if self._exited:
            return
        if sent.get("method") == frames.LEFT_OUT:
            self.put({"id": sent["id"], "result": {}})
        elif is_request(sent):
            await self._router.request(sent, lambda got: self.put(got | {"id": sent["id"]}))
        else:
            await self._router.send(sent)

    async def receive(self) -> Sequence[bytes]:
        """One at a time, so that a tool is called only when all before it has been heard."""
        while True:
            while not self._inbox:
                self._changed = anyio.Event()
                await self._changed.wait()
            frame = self._inbox.popleft()
            if frame.get("method") == PROCESS_EXITED:
                raise ConnectionClosed(text_at(frame, "params", "reason"))
            if frame.get("method") != frames.TOOL_CALL:
                return [msgspec.json.encode(frame)]
            self._tasks.start_soon(self._call_tool, frame)

    async def _call_tool(self, request: Frame) -> None:
        params = request["params"]
        result = await self._tools.call(params["tool"], params["arguments"])
        if self._tools.are_awaited and not self._exited:
            await self._router.send(frames.tool_reply(request["id"], result))
