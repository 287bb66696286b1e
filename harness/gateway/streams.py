"""The requests that stay open: event streams, and waits for an outcome."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import anyio
from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.types import ASGIApp, Receive, Scope, Send

from harness.agent import Harness
from harness.errors import EventsMissed, HarnessClosed, StoreError
from harness.events import Event
from harness.gateway.answers import Refusal
from harness.gateway.frames import Frames, Reader
from harness.gateway.rights import Rights
from harness.gateway.shapes import Resume
from harness.receipts import Receipt
from protocol.tasks import background

EVENT_STREAM = "text/event-stream"
PING_S = 15
SEND_TIMEOUT_S = 60


class Slots:
    """Counts the open requests, and refuses the one too many."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0

    @contextmanager
    def hold(self) -> Iterator[None]:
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
    def __init__(self, agent: Harness, slots: Slots) -> None:
        self._agent = agent
        self._slots = slots
        self._frames = Frames()

    def open(self, caller: Rights, session: str | None, resume: Resume) -> ASGIApp:
        """Subscribes before the headers go out, so whoever has them misses nothing that follows."""

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            reader = Reader(self._frames, send)
            with self._slots.hold(), suppress(TimeoutError), reader.scope:
                async with self._agent.events(
                    session, after=resume.after, store_id=resume.store_id
                ) as events:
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
        with suppress(EventsMissed, StoreError):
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
