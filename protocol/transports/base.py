"""The transport interface, and the framing that byte streams share.

Many sessions share one connection, so a frame that passes the limit must not end it. Such a frame
is *abridged*: its middle is dropped as it arrives, and its two ends are joined into valid JSON.
They hold its id, its method and its thread, which is enough to tell whom it concerns.
"""

import io
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol, TypeAlias

from msgspec import Struct

from protocol.abilities import find_typo, read_abilities

MAX_FRAME_BYTES = 128 * 1024 * 1024

_END_BYTES = 4096
"""How much of each end of an abridged frame is looked at."""
_TOKEN = re.compile(rb'"(?:[^"\\]|\\.)*+"|[][{},"]')
_REVERSED_TOKEN = re.compile(rb'"(?:[^"]|"\\)*+"|[][{},"]')
_WHOLE_CHARACTERS = re.compile(r'"(?:[^\\]|\\[^u]|\\u[^dD]...)*+')
"""Of a string that has been cut, perhaps within an escape or a surrogate pair."""
_CLOSERS = {b"{": b"}", b"[": b"]"}


class Transport(Protocol):
    """Carries frames: one JSON object each, without a line end.

    One task sends and one receives. Both calls raise `ConnectionClosed` once the peer is gone.
    A transport may also have the attributes that `TransportAbilities` lists.
    """

    async def send(self, frame: bytes) -> None:
        """Send one frame, waiting if the peer is slow to read."""

    async def receive(self) -> Sequence[bytes]:
        """Wait for a frame, then return every frame that has arrived.

        One that has been abridged has a member `abridged`, with its size in bytes.
        """


Opener: TypeAlias = AbstractAsyncContextManager[Transport]


class TransportAbilities(Struct, frozen=True):
    """The optional attributes of a transport."""

    pid: int | None = None
    """The peer's process id, if it is a process on this machine."""
    diagnostics: Callable[[], str] = lambda: ""
    """Returns text to append to the message of a timeout, such as the end of the peer's stderr."""


def transport_abilities(transport: Transport) -> TransportAbilities:
    """Read what `transport` declares. Raises `TypeError` if an attribute is misspelt."""
    typo = find_typo(transport, TransportAbilities)
    if typo:
        raise TypeError(typo)
    return read_abilities(transport, TransportAbilities)


class TransportWrapper:
    """The base of a transport that watches or rewrites the frames of another, to the same peer."""

    def __init__(self, inner: Transport) -> None:
        self._inner = inner
        abilities = transport_abilities(inner)
        self.pid = abilities.pid
        self.diagnostics = abilities.diagnostics


class FrameBuffer:
    """Collects the pieces of one frame after another, and never holds more than the limit."""

    def __init__(self, limit_bytes: int) -> None:
        self.size = 0
        self._limit_bytes = limit_bytes
        self._whole = io.BytesIO()
        self._head = self._tail = b""

    def add(self, piece: bytes) -> None:
        self.size += len(piece)
        self._head += piece[: _END_BYTES - len(self._head)]
        self._tail = (self._tail + piece[-_END_BYTES:])[-_END_BYTES:]
        if self.size <= self._limit_bytes:
            self._whole.write(piece)
        else:
            self._whole = io.BytesIO()

    def finish(self, last_piece: bytes) -> bytes:
        if self.size == 0 and len(last_piece) <= self._limit_bytes:
            return last_piece
        self.add(last_piece)
        frame = self._whole.getvalue()
        if self.size > self._limit_bytes:
            kept = max(1, self._limit_bytes // 2)
            frame = _abridge(self._head[:kept], self._tail[-kept:], self.size)
        self.size, self._whole = 0, io.BytesIO()
        self._head = self._tail = b""
        return frame


class LineSplitter:
    """Cuts a byte stream into frames, in time linear in their size."""

    def __init__(self, limit_bytes: int = MAX_FRAME_BYTES) -> None:
        self._limit_bytes = limit_bytes
        self._buffer = FrameBuffer(limit_bytes)

    def feed(self, chunk: bytes) -> list[bytes]:
        """Return the lines that `chunk` completes."""
        *lines, rest = chunk.split(b"\n")
        if len(chunk) > self._limit_bytes:
            lines = [self._buffer.finish(line) for line in lines]
        elif lines:
            lines[0] = self._buffer.finish(lines[0])
        if rest:
            self._buffer.add(rest)
        return lines


def _abridge(head: bytes, tail: bytes, size: int) -> bytes:
    if not head.startswith(b"{"):
        return head  # It is no frame, and its receiver will skip it.
    start, closers = _start_of(b'{"abridged":%d,' % size + head[1:], size)
    # Go on from the first comma of the tail that lies in a container which `start` has open.
    end, depth = b"", 0
    inside: list[bytes] = []
    for token in _REVERSED_TOKEN.finditer(tail[::-1]):
        if token[0] == b'"':
            break
        if token[0] in (b"}", b"]"):
            inside.append(token[0])
        elif token[0] in _CLOSERS:
            del inside[-1:]
        elif token[0] == b"," and inside == closers[: len(inside)]:
            end, depth = tail[-token.end() :], len(inside)
    return start + b"".join(reversed(closers[depth:])) + end


def _start_of(head: bytes, size: int) -> tuple[bytes, list[bytes]]:
    """Cut it after a value. Also returns what would close its open containers, outermost first."""
    start = b""
    closers: list[bytes] = []
    inside: list[bytes] = []
    for token in _TOKEN.finditer(head):
        if token[0] in _CLOSERS:
            inside.append(_CLOSERS[token[0]])
        elif token[0] in (b"}", b"]"):
            del inside[-1:]
        elif token[0] == b",":
            start, closers = head[: token.start()], list(inside)
        elif token[0] == b'"':
            before, string = head[: token.start()], head[token.start() :].decode(errors="ignore")
            is_value = before.rstrip().endswith(b":") or inside[-1:] == [b"]"]
            kept = _WHOLE_CHARACTERS.match(string)
            if is_value and kept:
                note = f'\\n[The rest is left out: {size:,} bytes are too many for one frame.]"'
                return before + (kept[0] + note).encode(), inside
            break
    return start, closers
