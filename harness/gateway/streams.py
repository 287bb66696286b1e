"""The requests that stay open: event streams, and waits for an outcome.

Memory does not grow with the number of readers. They share an event's frame, and each takes only a
slice of it at a time. The frames that stalled readers keep alive have one budget. Past it the
oldest frame is dropped, and its readers' streams end.
"""

from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import NamedTuple, TypeAlias

import anyio
import msgspec
from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from harness.agent import Harness
from harness.errors import EventsMissed, HarnessClosed, StoreError
from harness.events import Event, ReasoningDelta, TextDelta
from harness.gateway.responses import Refusal
from harness.gateway.rights import Rights
from harness.gateway.shapes import Resume
from harness.receipts import Receipt
from protocol.tasks import background

MAX_HELD_BYTES = 32 * 1024 * 1024
MAX_RECENT_BYTES = 8 * 1024 * 1024
SLICE_BYTES = 16 * 1024

_ENTRY_BYTES = 400
"""About what Python needs to keep a frame, beyond its text."""

# Some clients split lines wherever Unicode allows it. In JSON these have another spelling.
_BREAKS = [(char.encode(), b"\\u%04x" % ord(char)) for char in "\x85\u2028\u2029"]

EVENT_STREAM = "text/event-stream"
PING_S = 15
SEND_TIMEOUT_S = 60

_Subscribe: TypeAlias = Callable[[], AbstractAsyncContextManager[AsyncIterator[Event]]]


class _Held(NamedTuple):
    size: int
    readers: set[anyio.CancelScope]


class Frames:
    """Encodes events once for all readers, and bounds what stalled readers keep in memory."""

    def __init__(self) -> None:
        self._recent: OrderedDict[Hashable, bytes] = OrderedDict()
        self._recent_bytes = 0
        self._held: dict[int, _Held] = {}
        """The frames on their way out, oldest first. By `id`, since a copy takes memory too."""
        self._held_bytes = 0

    def of(self, event: Event, store_id: str) -> bytes:
        """Return the frame for `event`, which comes from the store `store_id`."""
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
        self._sending = anyio.Lock(fast_acquire=True)

    async def send(self, message: Message) -> None:
        """Send an ASGI `message`, in slices if it is large."""
        frame = message.get("body", b"")
        async with self._sending:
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


class Slots:
    """Counts the open requests, and refuses the one too many."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Take a slot for the length of the block. Raises `Refusal` if none is free."""
        if self.used >= self.limit:
            text = f"{self.limit} event streams and waits are open already; close one"
            raise Refusal("too_many_streams", text)
        self.used += 1
        try:
            yield
        finally:
            self.used -= 1


class _Ping(ServerSentEvent):
    """A comment with no blank line after it, which some clients would take for an event."""

    def encode(self) -> bytes:
        return b": ping\n"


class EventStreams:
    """Serves the events of `agent` as server-sent events."""

    def __init__(self, agent: Harness, slots: Slots) -> None:
        self._agent = agent
        self._slots = slots
        self._frames = Frames()

    def open(self, caller: Rights, session: str | None, resume: Resume) -> ASGIApp:
        """Subscribes before the headers go out, so whoever has them misses nothing that follows."""
        subscribe = partial(
            self._agent.events, session, after=resume.after, store_id=resume.store_id
        )
        return self._serving(caller, subscribe)

    def of_message(self, caller: Rights, find: Callable[[], Awaitable[Receipt]]) -> ASGIApp:
        """`find` is called once there is a slot, so a refused request leaves no message behind."""

        @asynccontextmanager
        async def subscribe() -> AsyncIterator[AsyncIterator[Event]]:
            async with (await find()).stream() as events:
                yield events

        return self._serving(caller, subscribe)

    def _serving(self, caller: Rights, subscribe: _Subscribe) -> ASGIApp:
        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            reader = Reader(self._frames, send)
            with self._slots.hold(), suppress(TimeoutError), reader.scope:
                async with subscribe() as events:
                    await EventSourceResponse(
                        self._visible(events, caller),
                        headers={"Midturn-Store-Id": self._agent.store_id},
                        ping=PING_S,
                        ping_message_factory=_Ping,
                        send_timeout=SEND_TIMEOUT_S,
                    )(scope, receive, reader.send)

        return respond

    async def _visible(self, events: AsyncIterator[Event], caller: Rights) -> AsyncIterator[bytes]:
        store_id = self._agent.store_id
        yield _Ping().encode()
        # Ending is the remedy: the client resumes from the store, or is told why it cannot.
        with suppress(EventsMissed, HarnessClosed, StoreError):
            async for event in events:
                if caller.sees(event.session):
                    frame = self._frames.of(event, store_id)
                    del event  # It may be this reader's own copy, which a stall would keep.
                    yield frame


async def wait_for(receipt: Receipt, timeout_s: float, receive: Receive) -> None:
    """Return at the outcome, at the deadline, or when the client or the harness has gone."""
    async with while_connected(receive):
        with anyio.move_on_after(timeout_s), suppress(HarnessClosed):
            await receipt.wait()


@asynccontextmanager
async def while_connected(receive: Receive) -> AsyncIterator[None]:
    """The block is cut short when the client goes."""

    async def watch_client() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        tasks.cancel_scope.cancel()

    async with background() as tasks:
        tasks.start_soon(watch_client)
        yield
