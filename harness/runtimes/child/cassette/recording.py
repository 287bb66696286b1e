"""Real processes, with all that passes written to a cassette."""

import itertools
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

from harness.runtimes.child.calls import HostTools
from harness.runtimes.child.cassette import frames
from harness.runtimes.child.link import Launch, ToolCommand
from harness.runtimes.child.source import Source, Sources
from harness.runtimes.tools import ToolResult
from protocol.cassettes.frames import PROCESS_EXITED, PROCESS_START, Frame, decode
from protocol.cassettes.recorder import Recorder, Side, Tap, Tape, without_log
from protocol.errors import AgentError, ConnectionClosed
from protocol.transports.base import Opener, Transport


@asynccontextmanager
async def recording(
    recorder: str | os.PathLike[str] | Recorder, cwd: str
) -> AsyncIterator[Sources]:
    if not isinstance(recorder, Recorder):
        recorder = Recorder(recorder, paths={"work": cwd})
    recorder.leave_out(frames.LEFT_OUT)
    with recorder.tape() as tape:
        numbers = itertools.count(1)
        sources: dict[str | None, Source] = defaultdict(lambda: _Recorded(tape, next(numbers)))
        yield sources.__getitem__


class _Track:
    """One session's share of the tape, where it stands as a thread."""

    def __init__(self, tape: Tape, number: int) -> None:
        self._tape = tape
        self._thread = f"session-{number}"
        self._ids = (f"{self._thread}/host-{count}" for count in itertools.count(1))
        request_id = next(self._ids)
        tape.note("client", [{"id": request_id, "method": frames.THREAD_START, "params": {}}])
        self.note("server", {"id": request_id, "result": {"thread": {"id": self._thread}}})

    def note(self, side: Side, *passing: Frame) -> None:
        self._tape.note(side, [frames.in_thread(frame, self._thread) for frame in passing])

    def note_request(self, side: Side, method: str, params: dict[str, Any]) -> str:
        """Returns the id for its reply."""
        request_id = next(self._ids)
        self.note(side, {"id": request_id, "method": method, "params": params})
        return request_id

    def note_lines(self, side: Side, lines: Sequence[bytes]) -> None:
        """Every process counts its requests from the same number."""
        passing = list(filter(None, map(decode, lines)))
        for frame in passing:
            if "id" in frame:
                frame["id"] = f"{self._thread}/{frame['id']}"
        self.note(side, *passing)

    def note_closure(self, error: ConnectionClosed) -> None:
        self.note("server", {"method": PROCESS_EXITED, "params": {"reason": without_log(error)}})


class _Recorded(Source):
    def __init__(self, tape: Tape, number: int) -> None:
        self._track = _Track(tape, number)

    def offer(
        self, tools: HostTools, scratch: Path
    ) -> AbstractAsyncContextManager[ToolCommand | None]:
        return super().offer(_RecordedTools(tools, self._track), scratch)

    @asynccontextmanager
    async def process(
        self, spawn: Opener, launch: Launch, tools: HostTools
    ) -> AsyncIterator[Transport]:
        track = self._track
        request_id = track.note_request("client", PROCESS_START, frames.setup_of(launch, tools))
        async with AsyncExitStack() as stack:
            try:
                child = await stack.enter_async_context(spawn)
            except AgentError as error:
                track.note("server", {"id": request_id, "error": {"message": without_log(error)}})
                raise
            track.note("server", {"id": request_id, "result": {}})
            yield Tap(child, track)

    async def has_file(self, path: str) -> bool:
        request_id = self._track.note_request("client", frames.HAS_FILE, {"sessionPath": path})
        exists = await super().has_file(path)
        self._track.note("server", {"id": request_id, "result": {"exists": exists}})
        return exists


class _RecordedTools(HostTools):
    def __init__(self, tools: HostTools, track: _Track) -> None:
        super().__init__(list(tools.by_name.values()), tools.current)
        self._track = track

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        asked = {"tool": name, "arguments": arguments}
        request_id = self._track.note_request("server", frames.TOOL_CALL, asked)
        result = await super().call(name, arguments)
        if self.are_awaited:
            self._track.note("client", frames.tool_reply(request_id, result))
        return result
