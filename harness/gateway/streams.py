"""The requests that stay open: event streams, and waits for an outcome."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress

import anyio
import msgspec
from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.types import ASGIApp, Receive, Scope, Send

from harness.agent import Harness
from harness.errors import EventsMissed, HarnessClosed, StoreError
from harness.events import Event
from harness.gateway.answers import Refusal
from harness.gateway.rights import Rights
from harness.gateway.shapes import Resume
from harness.receipts import Receipt
from protocol.tasks import background

EVENT_STREAM = "text/event-stream"
PING_S = 15
SEND_TIMEOUT_S = 60

# Some clients split lines wherever Unicode allows it. In JSON these have another spelling.
_BREAKS = [(char.encode(), b"\\u%04x" % ord(char)) for char in "\x85\u2028\u2029"]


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


def event_stream(
    agent: Harness, slots: Slots, caller: Rights, session: str | None, resume: Resume
) -> ASGIApp:
    """Subscribes before the headers go out, so whoever has them misses nothing that follows."""

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        with slots.hold(), suppress(TimeoutError):
            async with agent.events(
                session, after=resume.after, store_id=resume.store_id
            ) as events:
                await EventSourceResponse(
                    _frames(events, caller),
                    headers={"Midturn-Store-Id": agent.store_id},
                    ping=PING_S,
                    ping_message_factory=_Ping,
                    send_timeout=SEND_TIMEOUT_S,
                )(scope, receive, send)

    return respond


async def _frames(events: AsyncIterator[Event], caller: Rights) -> AsyncIterator[bytes]:
    yield _Ping().encode()
    # Ending is the remedy: the client resumes from the store, or is told why it cannot.
    with suppress(EventsMissed, StoreError):
        async for event in events:
            if not caller.sees(event.session):
                continue
            data = msgspec.json.encode(event)
            if not data.isascii():
                for char, escape in _BREAKS:
                    data = data.replace(char, escape)
            if event.seq:
                yield b"id: %d\ndata: %b\n\n" % (event.seq, data)
            else:
                yield b"data: %b\n\n" % data


async def wait_for(receipt: Receipt, timeout_s: float, receive: Receive) -> None:
    """Return at the outcome, at the deadline, or when the client or the harness has gone."""

    async def watch_client() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        tasks.cancel_scope.cancel()

    async with background() as tasks:
        tasks.start_soon(watch_client)
        with anyio.move_on_after(timeout_s), suppress(HarnessClosed):
            await receipt.wait()
