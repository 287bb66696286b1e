"""Events as the bytes of a stream, in memory that does not grow with the number of readers.

Readers share an event's frame, and each takes only a slice of it at a time. The frames that stalled
readers keep alive have one budget. Past it the oldest is let go, and its readers' streams end.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import anyio
import msgspec
from starlette.types import Message, Send

from harness.events import Event, ReasoningDelta, TextDelta

MAX_HELD_BYTES = 32 * 1024 * 1024
MAX_RECENT_BYTES = 8 * 1024 * 1024
SLICE_BYTES = 16 * 1024

_ENTRY_BYTES = 400
"""About what Python needs to keep a frame, beyond its text."""

# Some clients split lines wherever Unicode allows it. In JSON these have another spelling.
_BREAKS = [(char.encode(), b"\\u%04x" % ord(char)) for char in "\x85\u2028\u2029"]


class _Held(NamedTuple):
    size: int
    readers: set[anyio.CancelScope]


class Frames:
    def __init__(self) -> None:
        self._recent: OrderedDict[Hashable, bytes] = OrderedDict()
        self._recent_bytes = 0
        self._held: dict[int, _Held] = {}
        """The frames on their way out, oldest first. By `id`, since a copy takes memory too."""
        self._held_bytes = 0

    def of(self, event: Event, store_id: str) -> bytes:
        key: Hashable
        if event.seq:
            key = store_id, event.seq
        elif isinstance(event, TextDelta | ReasoningDelta):
            key = type(event), event.session, event.run, event.text
        else:
            return _encode(event)
        frame = self._recent.get(key)
        if frame is None:
            frame = _encode(event)
            self._remember(key, frame)
        return frame

    def _remember(self, key: Hashable, frame: bytes) -> None:
        self._recent_bytes += len(frame) + _ENTRY_BYTES
        while self._recent and self._recent_bytes > MAX_RECENT_BYTES:
            _, oldest = self._recent.popitem(last=False)
            self._recent_bytes -= len(oldest) + _ENTRY_BYTES
        self._recent[key] = frame

    @contextmanager
    def hold(self, frame: bytes, reader: anyio.CancelScope) -> Iterator[None]:
        """A frame that is larger than the whole budget still goes out, but alone."""
        key = id(frame)
        if key not in self._held:
            while self._held and self._held_bytes + len(frame) > MAX_HELD_BYTES:
                for stalled in self._release(next(iter(self._held))).readers:
                    stalled.cancel()
            self._held[key] = _Held(len(frame), set())
            self._held_bytes += len(frame)
        held = self._held[key]
        held.readers.add(reader)
        try:
            yield
        finally:
            held.readers.discard(reader)
            if not held.readers and self._held.get(key) is held:
                self._release(key)

    def _release(self, key: int) -> _Held:
        held = self._held.pop(key)
        self._held_bytes -= held.size
        return held


class Reader:
    """One stream's way out. `scope` is cancelled when the budget ends it."""

    def __init__(self, frames: Frames, send: Send) -> None:
        self.scope = anyio.CancelScope()
        self._frames = frames
        self._send = send
        # A ping must not come between two slices.
        self._turn = anyio.Lock(fast_acquire=True)

    async def send(self, message: Message) -> None:
        frame = message.get("body", b"")
        async with self._turn:
            if len(frame) <= SLICE_BYTES:
                await self._send(message)
                return
            # The server copies whatever it is given, and waits for the client only before that.
            with self._frames.hold(frame, self.scope):
                for start in range(0, len(frame), SLICE_BYTES):
                    await self._send({**message, "body": frame[start : start + SLICE_BYTES]})


def _encode(event: Event) -> bytes:
    data = msgspec.json.encode(event)
    if not data.isascii():
        for char, escape in _BREAKS:
            data = data.replace(char, escape)
    if event.seq:
        return b"id: %d\ndata: %b\n\n" % (event.seq, data)
    return b"data: %b\n\n" % data
