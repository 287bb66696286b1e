"""The transport interface, and the framing that byte streams share."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol, TypeAlias

from protocol.errors import FrameTooLarge

MAX_FRAME_BYTES = 128 * 1024 * 1024


class Transport(Protocol):
    """Carries frames: one JSON object each, without a line end.

    One task sends and one receives. Both calls raise `ConnectionClosed` once the peer is gone.
    """

    async def send(self, frame: bytes) -> None: ...

    async def receive(self) -> Sequence[bytes]:
        """Wait for a frame, then return every frame that has arrived."""


Opener: TypeAlias = AbstractAsyncContextManager[Transport]


class LineSplitter:
    """Cuts a byte stream into frames, in time linear in their size."""

    def __init__(self, limit_bytes: int = MAX_FRAME_BYTES) -> None:
        self._limit_bytes = limit_bytes
        self._partial: list[bytes] = []
        self._partial_bytes = 0

    def feed(self, chunk: bytes) -> list[bytes]:
        """Return the lines that `chunk` completes. Raises `FrameTooLarge` past the limit."""
        lines = chunk.split(b"\n")
        if self._partial_bytes + len(lines[0]) > self._limit_bytes:
            raise FrameTooLarge(f"a frame is larger than the limit of {self._limit_bytes:,} bytes")
        rest = lines.pop()
        if lines and self._partial:
            lines[0] = b"".join([*self._partial, lines[0]])
            self._partial, self._partial_bytes = [], 0
        if rest:
            self._partial.append(rest)
            self._partial_bytes += len(rest)
        return lines
