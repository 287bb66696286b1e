"""An in-memory transport, for tests that play the server themselves."""

from collections import deque
from collections.abc import Sequence
from typing import Self

from protocol.errors import ConnectionClosed
from protocol.tasks import Signal

_BUFFER_FRAMES = 1024


class _Pipe:
    def __init__(self) -> None:
        self.frames: deque[bytes] = deque()
        self.closed = False
        self.changed = Signal()


class MemoryTransport:
    """One end of a pair. Closing either end, or leaving its `async with`, ends both."""

    def __init__(self, incoming: _Pipe, outgoing: _Pipe) -> None:
        self._incoming = incoming
        self._outgoing = outgoing

    async def send(self, frame: bytes) -> None:
        pipe = self._outgoing
        while len(pipe.frames) >= _BUFFER_FRAMES and not pipe.closed:
            await pipe.changed.wait()
        if pipe.closed:
            raise ConnectionClosed("the in-memory connection was closed")
        pipe.frames.append(frame)
        pipe.changed.notify()

    async def receive(self) -> Sequence[bytes]:
        pipe = self._incoming
        while not pipe.frames:
            if pipe.closed:
                raise ConnectionClosed("the in-memory connection was closed")
            await pipe.changed.wait()
        frames, pipe.frames = pipe.frames, deque()
        pipe.changed.notify()
        return frames

    def close(self) -> None:
        """End both directions. Frames that were sent before can still be received."""
        for pipe in (self._incoming, self._outgoing):
            pipe.closed = True
            pipe.changed.notify()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


def memory_pair() -> tuple[MemoryTransport, MemoryTransport]:
    """Two connected ends: one for the client, one for whatever plays the server."""
    up, down = _Pipe(), _Pipe()
    return MemoryTransport(down, up), MemoryTransport(up, down)
