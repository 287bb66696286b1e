"""Records an agent's processes into a cassette, and plays them back without the agent.

All processes share one connection of the cassette, and each session is a thread in it, as on Codex.
So a replay takes sessions in any order, and keeps each session's frames in order across its
processes. What happens outside the agent's protocol gets frames too: a process's start and end, a
call of a host tool, and a check for a file. A replay really calls the host's tools.
"""

import itertools
import os
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import msgspec
from anyio.abc import TaskGroup

from harness.runtimes.child.agent_requests import HostTools, ToolCommand
from harness.runtimes.child.link import Launch, ProcessSource, ProcessSources
from harness.runtimes.tools import ToolResult
from protocol.cassettes import Player
from protocol.cassettes.frames import (
    PROCESS_EXITED,
    PROCESS_START,
    Frame,
    decode,
    dig,
    is_request,
    text_at,
    thread_of,
)
from protocol.cassettes.old_formats import SAME_PROCESS
from protocol.cassettes.recorder import Recorder, Side, Tap, Tape, without_log
from protocol.errors import AgentError, ConnectionClosed
from protocol.tasks import Signal, background
from protocol.transports.base import Opener, Transport

THREAD_START = "thread/start"
TOOL_CALL = "item/tool/call"
HAS_FILE = "file/exists"
LEFT_OUT = "clear_queue"
"""Pi gets this before each `abort`, and how many of those a stop takes is chance."""
_AFTER_A_REFUSAL = ("authenticate", "session/list")
"""Midturn may send these before it gives up on a process that has refused a conversation."""


def in_thread(frame: Frame, thread: str) -> Frame:
    """Add the thread's id to a frame, and drop its MCP servers, which name this machine."""
    if "method" not in frame:
        return frame
    params = frame.get("params")
    if not isinstance(params, dict):
        params = {}
    kept = {name: value for name, value in params.items() if name != "mcpServers"}
    return frame | {"params": kept | {"threadId": thread}}


def setup_of(launch: Launch, tools: HostTools) -> dict[str, Any]:
    """Describe a process in Codex's field names, so that the same levels of matching apply."""
    setup = launch.setup
    return {
        "cwd": launch.cwd,
        "model": setup.model,
        "effort": setup.effort,
        "developerInstructions": setup.instructions,
        "dynamicTools": [
            {"name": tool.name, "description": tool.description, "inputSchema": tool.parameters}
            for tool in tools.by_name.values()
        ],
    }


def tool_reply(request_id: int | str, result: ToolResult) -> Frame:
    content = [{"type": "inputText", "text": result.text}]
    return {"id": request_id, "result": {"success": not result.failed, "contentItems": content}}


@asynccontextmanager
async def recording(
    recorder: str | os.PathLike[str] | Recorder, cwd: str
) -> AsyncIterator[ProcessSources]:
    if not isinstance(recorder, Recorder):
        recorder = Recorder(recorder, paths={"work": cwd})
    recorder.leave_out(LEFT_OUT)
    with recorder.tape() as tape:
        numbers = itertools.count(1)
        sources: dict[str | None, ProcessSource] = defaultdict(
            lambda: _RecordingSource(tape, next(numbers))
        )
        yield sources.__getitem__


class _SessionTape:
    """One session's share of the tape, where it stands as a thread."""

    def __init__(self, tape: Tape, number: int) -> None:
        self._tape = tape
        self._thread = f"session-{number}"
        self._ids = (f"{self._thread}/host-{count}" for count in itertools.count(1))
        request_id = next(self._ids)
        tape.note("client", [{"id": request_id, "method": THREAD_START, "params": {}}])
        self.note("server", {"id": request_id, "result": {"thread": {"id": self._thread}}})

    def note(self, side: Side, *passing: Frame) -> None:
        self._tape.note(side, [in_thread(frame, self._thread) for frame in passing])

    def note_request(self, side: Side, method: str, params: dict[str, Any]) -> str:
        """Returns the id for its reply."""
        request_id = next(self._ids)
        self.note(side, {"id": request_id, "method": method, "params": params})
        return request_id

    def note_lines(self, side: Side, lines: Sequence[bytes]) -> None:
        """Prefix each id, since every process counts its requests from the same number."""
        passing = list(filter(None, map(decode, lines)))
        for frame in passing:
            if "id" in frame:
                frame["id"] = f"{self._thread}/{frame['id']}"
        self.note(side, *passing)

    def note_closure(self, error: ConnectionClosed) -> None:
        self.note("server", {"method": PROCESS_EXITED, "params": {"reason": without_log(error)}})


class _RecordingSource(ProcessSource):
    def __init__(self, tape: Tape, number: int) -> None:
        self._track = _SessionTape(tape, number)

    def offer(
        self, tools: HostTools, scratch: Path
    ) -> AbstractAsyncContextManager[ToolCommand | None]:
        return super().offer(_RecordedTools(tools, self._track), scratch)

    @asynccontextmanager
    async def process(
        self, spawn: Opener, launch: Launch, tools: HostTools
    ) -> AsyncIterator[Transport]:
        track = self._track
        request_id = track.note_request("client", PROCESS_START, setup_of(launch, tools))
        async with AsyncExitStack() as stack:
            try:
                child = await stack.enter_async_context(spawn)
            except AgentError as error:
                track.note("server", {"id": request_id, "error": {"message": without_log(error)}})
                raise
            track.note("server", {"id": request_id, "result": {}})
            yield Tap(child, track)

    async def has_file(self, path: str) -> bool:
        request_id = self._track.note_request("client", HAS_FILE, {"sessionPath": path})
        exists = await super().has_file(path)
        self._track.note("server", {"id": request_id, "result": {"exists": exists}})
        return exists


class _RecordedTools(HostTools):
    def __init__(self, tools: HostTools, track: _SessionTape) -> None:
        super().__init__(list(tools.by_name.values()), tools.current)
        self._track = track

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        asked = {"tool": name, "arguments": arguments}
        request_id = self._track.note_request("server", TOOL_CALL, asked)
        result = await super().call(name, arguments)
        if self.are_awaited:
            self._track.note("client", tool_reply(request_id, result))
        return result


@asynccontextmanager
async def replaying(
    player: str | os.PathLike[str] | Player, cwd: str
) -> AsyncIterator[ProcessSources]:
    """A replay that goes wrong cancels this block, and raises from it."""
    if not isinstance(player, Player):
        player = Player(player, paths={"work": cwd})
    async with player.playing(), player.connect() as transport, background() as tasks:
        router = _Router(transport)
        tasks.start_soon(router.run)
        source = partial(_ReplayingSource, router, player)
        sources: dict[str | None, ProcessSource] = defaultdict(source)
        yield sources.__getitem__


class _Router:
    """Takes each of the cassette's frames to the process that it came from."""

    def __init__(self, transport: Transport) -> None:
        self.processes: dict[str | None, _ReplayedProcess] = {}
        self._transport = transport
        self._ids = itertools.count(1)
        self._on_reply: dict[int | str, Callable[[Frame], None]] = {}

    async def run(self) -> None:
        while True:
            for frame in map(msgspec.json.decode, await self._transport.receive()):
                if "method" not in frame and frame["id"] in self._on_reply:
                    self._on_reply.pop(frame["id"])(frame)
                elif thread_of(frame) in self.processes:
                    self.processes[thread_of(frame)].put(frame)

    async def send(self, frame: Frame) -> None:
        await self._transport.send(msgspec.json.encode(frame))

    async def request(self, frame: Frame, on_reply: Callable[[Frame], None]) -> None:
        request_id = next(self._ids)
        self._on_reply[request_id] = on_reply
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


class _ReplayingSource(ProcessSource):
    def __init__(self, router: _Router, player: Player) -> None:
        self.has_nothing_to_take_out = player.unanswered_stays
        self._router = router
        self._thread = ""
        self._last: _ReplayedProcess | None = None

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
            started = await router.ask({"method": THREAD_START, "params": {}})
            self._thread = text_at(started, "thread", "id") or ""
        async with background() as tasks:
            start = self._frame(PROCESS_START, setup_of(launch, tools))
            process = _ReplayedProcess(router, start, tools, tasks)
            last, self._last = self._last, process
            if not (last and process.take_over(last)):
                # What comes before the reply is still the last process's.
                await router.ask(start, process.attach)
            yield process

    async def has_file(self, path: str) -> bool:
        found = await self._router.ask(self._frame(HAS_FILE, {"sessionPath": path}))
        return dig(found, "exists") is True

    def _frame(self, method: str, params: dict[str, Any]) -> Frame:
        return in_thread({"method": method, "params": params}, self._thread)


class _ReplayedProcess:
    """The transport that one link is given."""

    def __init__(self, router: _Router, start: Frame, tools: HostTools, tasks: TaskGroup) -> None:
        self._router = router
        self._start = start
        self._thread: str = start["params"]["threadId"]
        self._tools = tools
        self._tasks = tasks
        self._inbox: deque[Frame] = deque()
        self._changed = Signal()
        self._exited = False
        self._greeting: Frame | None = None
        """The recorded reply to its first request."""
        self._is_greeted = False
        self._goes_on = False
        """An old recording goes on in this process, although it has refused a conversation."""

    def attach(self) -> None:
        self._router.processes[self._thread] = self

    def take_over(self, last: "_ReplayedProcess") -> bool:
        """Stand for the `last` process, if the recording goes on in that one."""
        if not (last._goes_on and last._start == self._start):
            return False
        self._greeting = last._greeting
        self.attach()
        return True

    def put(self, frame: Frame) -> None:
        self._exited |= frame.get("method") == PROCESS_EXITED
        self._inbox.append(frame)
        self._changed.notify()

    async def send(self, frame: bytes) -> None:
        sent = in_thread(msgspec.json.decode(frame), self._thread)
        if self._exited:
            return
        if sent.get("method") == LEFT_OUT:
            self.put({"id": sent["id"], "result": {}})
        elif self._greeting and not self._is_greeted:
            self._put_reply(sent, self._greeting)
        elif is_request(sent):
            await self._router.request(sent, partial(self._put_reply, sent))
        else:
            await self._router.send(sent)

    def _put_reply(self, request: Frame, reply: Frame) -> None:
        self._greeting, self._is_greeted = self._greeting or reply, True
        if request["method"] not in _AFTER_A_REFUSAL:
            self._goes_on = SAME_PROCESS in reply
        self.put(reply | {"id": request["id"]})

    async def receive(self) -> Sequence[bytes]:
        """Return one frame at a time, so that a tool runs only after the frames before it."""
        while True:
            await self._changed.until(lambda: self._inbox)
            frame = self._inbox.popleft()
            if frame.get("method") == PROCESS_EXITED:
                raise ConnectionClosed(text_at(frame, "params", "reason"))
            if frame.get("method") != TOOL_CALL:
                return [msgspec.json.encode(frame)]
            self._tasks.start_soon(self._call_tool, frame)

    async def _call_tool(self, request: Frame) -> None:
        params = request["params"]
        result = await self._tools.call(params["tool"], params["arguments"])
        if self._tools.are_awaited and not self._exited:
            await self._router.send(tool_reply(request["id"], result))
