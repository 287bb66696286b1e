"""Stands where `codex app-server` would: frames pass between two standard streams and a peer."""

import os
import select
import signal
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress

import anyio
import msgspec

from protocol.cassettes import ReplayMismatch
from protocol.cassettes.frames import decode, is_request
from protocol.errors import CodexError, ConnectionClosed
from protocol.tasks import background
from protocol.transports.base import LineSplitter, Transport

_POLL_S = 0.05
_LAST_REPLIES_S = 2


class StdioBridge:
    """Passes frames both ways in `run`. A command enters `open` first, to outlast a signal."""

    def __init__(self, stdin: int = 0, stdout: int = 1) -> None:
        self._stdin, self._stdout = stdin, stdout
        self._unanswered: set[int | str] = set()
        self._input_ended = self._signalled = False
        self._scope = anyio.CancelScope()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Clients end their server with a signal, and the cassette must be seen to even so."""
        with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:

            async def watch() -> None:
                await anext(signals)
                self._signalled = True

            async with background() as tasks:
                tasks.start_soon(watch)
                yield

    async def run(self, peer: Transport, hang_up: Callable[[], None] | None = None) -> None:
        """Until the client leaves. `hang_up` makes `peer` close once it has had its say."""
        try:
            async with background() as tasks:
                tasks.start_soon(self._forward_input, peer, hang_up)
                with self._scope, suppress(BrokenPipeError):
                    await self._forward_output(peer, stop_when_answered=hang_up is None)
        except ConnectionClosed:
            if not self._input_ended:
                raise
        except ReplayMismatch as mismatch:
            # Few clients show their server's stderr, and all show an error reply.
            error = {"code": -32603, "message": f"midturn replay: {mismatch}"}
            replies = [msgspec.json.encode({"id": id, "error": error}) for id in self._unanswered]
            with suppress(BrokenPipeError):
                await anyio.to_thread.run_sync(self._write, replies)
            raise

    async def _forward_input(self, peer: Transport, hang_up: Callable[[], None] | None) -> None:
        lines, chunk = LineSplitter(sys.maxsize), None
        while chunk != b"":
            chunk = await anyio.to_thread.run_sync(self._read)
            # The last line may lack its end.
            for line in filter(bytes.strip, lines.feed(chunk or b"\n")):
                frame = decode(line)
                if frame and is_request(frame):
                    self._unanswered.add(frame["id"])
                with suppress(CodexError):  # Receiving raises it too, after the last frames.
                    await peer.send(line)
        self._input_ended = True
        if hang_up:
            hang_up()
        elif self._unanswered and not self._signalled:
            self._scope.deadline = anyio.current_time() + _LAST_REPLIES_S
        else:
            self._scope.deadline = anyio.current_time()

    async def _forward_output(self, peer: Transport, *, stop_when_answered: bool) -> None:
        while not (stop_when_answered and self._input_ended and not self._unanswered):
            lines = await peer.receive()
            await anyio.to_thread.run_sync(self._write, lines)
            if not self._unanswered:
                continue
            for frame in map(decode, lines):
                if frame and "method" not in frame:
                    self._unanswered.discard(frame["id"])

    # Both streams may be files, which no event loop can wait for, and neither is ours to make
    # non-blocking. So a thread waits, and looks up now and then.

    def _read(self) -> bytes:
        while not select.select([self._stdin], [], [], _POLL_S)[0]:
            anyio.from_thread.check_cancelled()
            if self._signalled:
                return b""
        return os.read(self._stdin, 256 * 1024)

    def _write(self, lines: Sequence[bytes]) -> None:
        rest = memoryview(b"".join(line + b"\n" for line in lines))
        while rest:
            if select.select([], [self._stdout], [], _POLL_S)[1]:
                rest = rest[os.write(self._stdout, rest[: select.PIPE_BUF]) :]
            elif self._signalled:
                raise BrokenPipeError
            else:
                anyio.from_thread.check_cancelled()
