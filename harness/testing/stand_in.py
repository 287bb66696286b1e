"""An executable to use in place of `codex`: the real Codex, on a scripted model, with faults.

The executable hands its standard streams to this process, and then becomes the real Codex. So the
client's child has a true pid, stderr and exit status, while its frames pass through here. The home,
the script and the faults outlast each child, as a client that restarts Codex needs.
"""

import os
import shlex
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Self

import anyio
from anyio.abc import SocketStream, UNIXSocketStream

from harness.testing import launcher
from harness.testing.faults import Fault, Faults
from harness.testing.model import ScriptedModel
from harness.testing.script import WAIT_S
from protocol import ConnectionClosed, Transport, find_codex
from protocol.bridge import StdioBridge
from protocol.cassettes import Recorder
from protocol.cassettes.frames import Frame, decode
from protocol.cassettes.recorder import Side, Tap
from protocol.processes import kill_marked
from protocol.tasks import Signal, background
from protocol.transports.base import LineSplitter

_EXIT_WAIT_S = 2.0
_BROKEN = (anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)


class _Codex:
    """The transport to one real Codex, whose standard input and output are `stream`."""

    def __init__(self, stream: SocketStream, pid: int) -> None:
        self.pid = pid
        self._stream = stream
        self._lines = LineSplitter(sys.maxsize)  # The client gets every frame, however large.

    async def send(self, frame: bytes) -> None:
        try:
            await self._stream.send(frame + b"\n")
        except _BROKEN as error:
            raise ConnectionClosed("Codex exited") from error

    async def receive(self) -> Sequence[bytes]:
        try:
            while True:
                frames = self._lines.feed(await self._stream.receive(256 * 1024))
                if frames:
                    return frames
        except _BROKEN as error:
            raise ConnectionClosed("Codex exited") from error

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Transport]:
        """End of input lets Codex end its commands itself. Killing is for one that hangs."""
        try:
            yield self
        finally:
            with anyio.move_on_after(_EXIT_WAIT_S, shield=True) as wait, suppress(*_BROKEN):
                await self._stream.send_eof()
                async for _ in self._stream:
                    pass
            if wait.cancelled_caught:
                with suppress(ProcessLookupError):
                    os.kill(self.pid, signal.SIGKILL)


class _FrameLog:
    def __init__(self) -> None:
        self.frames: list[tuple[Side, Frame]] = []
        self.grown = Signal()

    def note_lines(self, side: Side, lines: Sequence[bytes]) -> None:
        self.frames += [(side, frame) for frame in map(decode, lines) if frame]
        self.grown.notify()

    def note_closure(self, error: ConnectionClosed) -> None:
        pass


class StandIn(anyio.AsyncContextManagerMixin):
    """Inside `async with`, `path` is an executable that runs the real Codex on `model`.

    Each of `faults` strikes once. `binary` is looked up by `find_codex`. `recorder` gets every
    connection, as the client saw it. No Codex, and no command of one, outlives the block.
    """

    path: Path
    """It takes the arguments of `codex`, and ignores the `CODEX_HOME` and keys that it is given."""

    def __init__(
        self,
        model: ScriptedModel,
        *faults: Fault,
        binary: str | os.PathLike[str] | None = None,
        recorder: Recorder | None = None,
    ) -> None:
        self.pids: list[int] = []
        """The servers that are running."""
        self.launches = 0
        self._model = model
        self._faults = Faults(model, *faults)
        self._binary = find_codex(binary)
        self._recorder = recorder
        self._log = _FrameLog()

    def add(self, *faults: Fault) -> None:
        """Have `faults` wait for their occasions from now on."""
        self._faults.add(*faults)

    def crash(self) -> None:
        """Kill each server that is running."""
        self._faults.crash()

    @property
    def frames(self) -> list[tuple[Side, Frame]]:
        """What clients have sent and been given, each with its sender: `client` or `server`."""
        return self._log.frames

    async def frame(self, method: str, index: int = 0) -> Frame:
        """Wait for frame number `index` with `method`. Raises `TimeoutError` after a minute."""

        def found() -> list[Frame]:
            return [frame for _, frame in self.frames if frame.get("method") == method][index:]

        with anyio.fail_after(WAIT_S):
            await self._log.grown.until(found)
        return found()[0]

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        with tempfile.TemporaryDirectory(prefix="midturn-") as folder:
            address, self.path = Path(folder, "socket"), Path(folder, "codex")
            command = [sys.executable, "-I", "-S", launcher.__file__]
            command += map(str, (address, self._model.home, self._binary))
            self.path.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
            self.path.chmod(0o700)
            try:
                async with (
                    await anyio.create_unix_listener(address) as listener,
                    background() as tasks,
                ):
                    tasks.start_soon(listener.serve, self._serve, tasks)
                    yield self
            finally:
                # A Codex that was killed has had no chance to end its commands.
                await kill_marked(f"{launcher.MARK}={address}")

    async def _serve(self, stream: SocketStream) -> None:
        assert isinstance(stream, UNIXSocketStream)
        with suppress(ConnectionClosed, *_BROKEN):
            async with stream:
                pid, streams = await stream.receive_fds(launcher.PID_BYTES, 2)
                try:
                    await self._bridge(_Codex(stream, int.from_bytes(pid)), *streams)
                finally:
                    for descriptor in streams:
                        os.close(descriptor)

    async def _bridge(self, codex: _Codex, stdin: int, stdout: int) -> None:
        opener = self._faults.wrap(codex.running())
        if self._recorder:
            opener = self._recorder.wrap(opener)
        self.launches += 1
        self.pids.append(codex.pid)
        try:
            async with opener as transport:
                await StdioBridge(stdin, stdout).run(Tap(transport, self._log))
        finally:
            self.pids.remove(codex.pid)
