"""`Receipt.stream`: the events that concern one message, from its arrival to its outcome.

Nothing is buffered for a receipt that nobody streams. A stream is a subscription to the session
that is rewound to the message's arrival, so the past comes from the store, on any host. Deltas are
not stored: those from before the call come from `RecentDeltas`. Where even they are gone, or the
runtime sent none, a text comes as one delta just before the event that ends it.
"""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

import anyio

from harness.errors import HarnessClosed
from harness.events import (
    Commentary,
    DeliveryMade,
    Event,
    Notice,
    ReasoningDelta,
    ReceiptChanged,
    Reply,
    ReplySuperseded,
    RunStarted,
    TextDelta,
)
from harness.outbox.subscriptions import PAGE_EVENTS, KeptDelta, Subscribers, Subscription
from harness.queue.model import RunKind, State, Via
from harness.receipts import Receipt
from harness.store.contract import Store


class MessageFilter:
    """Takes a session's events in order, and picks those that concern one message.

    They are its own receipts, the session's notices, and the events of each run that has it. What
    the model writes counts only once it has the message in view: until then, a run that the message
    steers is still answering someone else.
    """

    def __init__(self, message_id: str) -> None:
        self._id = message_id
        self._state: State | None = None
        """`None` until it arrives."""
        self._run: str | None = None
        """The run that has it, or had it last while it is still with the runtime."""
        self._in_view = False
        self._run_started: RunStarted | None = None
        """Held back, since only the delivery after it says whose run it is."""
        self._text: list[str] = []
        """The deltas of the text that is streaming."""
        self._shown = 0
        """How many of those have been picked."""

    def pick(self, event: Event) -> list[Event]:
        match event:
            case ReceiptChanged():
                return self._pick_receipt(event)
            case RunStarted():
                return self._pick_run_start(event)
            case DeliveryMade():
                return self._pick_delivery(event)
            case TextDelta():
                self._text.append(event.text)
                return self._unshown_text(event)
            case Reply() | Commentary() | ReplySuperseded():
                return self._pick_text_end(event)
            case ReasoningDelta():
                concerns = self._is_read_by_run_of(event)
            case Notice():
                concerns = self._state is not None
            case _:
                concerns = self._run is not None and event.run == self._run
        return [event] if concerns else []

    def _is_read_by_run_of(self, event: Event) -> bool:
        return self._in_view and event.run == self._run

    def _pick_receipt(self, event: ReceiptChanged) -> list[Event]:
        if event.id != self._id:
            return []
        self._state, self._run = event.state, event.run
        if event.run is None:
            self._in_view = False
        elif event.state is State.SEEN:
            self._in_view = True
        return [event]

    def _pick_run_start(self, event: RunStarted) -> list[Event]:
        picked: list[Event] = []
        if self._shown:  # A crash has cut that text off.
            text = "".join(self._text)
            picked.append(ReplySuperseded(session=event.session, run=self._run, text=text))
        self._text, self._shown = [], 0
        # A recovery or a continuation takes the message over with no delivery.
        if self._run and (event.kind is RunKind.RECOVER or self._state is State.SENT):
            self._run, self._in_view = event.run, True
            return [*picked, event]
        self._run_started = event
        return picked

    def _pick_delivery(self, event: DeliveryMade) -> list[Event]:
        started, self._run_started = self._run_started, None
        if self._id not in event.messages:
            return []
        self._run, self._in_view = event.run, event.via is not Via.STEER
        if started and self._in_view:
            return [started, event]
        return [event]

    def _unshown_text(self, event: Event) -> list[Event]:
        if not self._is_read_by_run_of(event):
            return []
        text, self._shown = "".join(self._text[self._shown :]), len(self._text)
        return [TextDelta(session=event.session, run=event.run, text=text)] if text else []

    def _pick_text_end(self, event: Reply | Commentary | ReplySuperseded) -> list[Event]:
        shown = "".join(self._text[: self._shown])
        self._text, self._shown = [], 0
        answers_it = isinstance(event, Reply) and any(m.id == self._id for m in event.messages)
        if not (answers_it or self._is_read_by_run_of(event)):
            return []
        if event.text != shown and event.text.startswith(shown):
            rest = event.text[len(shown) :]
            return [TextDelta(session=event.session, run=event.run, text=rest), event]
        return [event]


class MessageStream:
    """The iterator. Without a `subscription`, the receipt's outcome is all that there is."""

    def __init__(
        self, receipt: Receipt, subscription: Subscription | None, kept: list[KeptDelta] | None
    ) -> None:
        self._receipt = receipt
        self._subscription = subscription
        self._kept = deque(kept or ())
        self._filter = MessageFilter(receipt.id)
        self._picked: deque[Event] = deque()
        self._has_whole_text = kept is not None
        """False while the beginning of the text that is streaming may have been missed."""
        if subscription is None:
            self._picked.append(receipt.snapshot())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while not self._picked:
            if self._subscription is None:
                raise StopAsyncIteration
            await self._read(self._subscription)
        return self._picked.popleft()

    async def _read(self, subscription: Subscription) -> None:
        stored = await subscription.next_stored()
        if stored:
            self._pick_kept(before=stored.seq or 0)
            await self._pick(stored)
        elif self._kept:
            self._pick_kept(before=subscription.live_after + 1)
        else:
            await self._read_live(subscription)

    async def _read_live(self, subscription: Subscription) -> None:
        latest = self._receipt.snapshot()
        if latest.state.final and (latest.seq or 0) <= subscription.live_after:
            await self._pick(latest)  # The store no longer has that event.
            return
        event = await anext(subscription, None)
        if event is None:
            await self._receipt.wait()
            raise HarnessClosed("the harness closed before the stream was read to its end")
        if isinstance(event, Notice) and event.code == "forgotten":
            # Another host has deleted the outcome's event before this one could read it.
            event = (await self._receipt.wait()).snapshot()
        if isinstance(event, RunStarted | Reply | Commentary | ReplySuperseded):
            self._has_whole_text = True
        if self._has_whole_text or not isinstance(event, TextDelta):
            await self._pick(event)

    async def _pick(self, event: Event) -> None:
        self._picked += self._filter.pick(event)
        if isinstance(event, ReceiptChanged) and event.id == self._receipt.id and event.state.final:
            self._subscription = None
            await self._receipt.wait()  # With several hosts, it can be a moment behind.

    def _pick_kept(self, before: int) -> None:
        while self._kept and self._kept[0].after < before:
            self._picked += self._filter.pick(self._kept.popleft().event())


@asynccontextmanager
async def open_stream(
    receipt: Receipt, after: int | None, store: Store, subscribers: Subscribers
) -> AsyncIterator[MessageStream]:
    """`after` is a `seq` from just before the message's arrival, if one is known."""
    if after is None:
        after = await _find_arrival(receipt.snapshot(), store)
    if after is None:
        yield MessageStream(receipt, None, None)
        return
    async with subscribers.subscribe(receipt.session, None, None) as subscription:
        # No await comes between these two, so the kept deltas end where the live ones begin.
        kept = subscribers.recent_deltas.of(receipt.session, after)
        await subscription.rewind(after)
        yield MessageStream(receipt, subscription, kept)


async def _find_arrival(latest: ReceiptChanged, store: Store) -> int | None:
    """Return the `seq` before the message's oldest kept event. `None` if it left only `latest`."""
    if latest.seq is None or latest.state is State.HANDLED:
        return None
    first, position = None, 0
    while True:
        await anyio.lowlevel.checkpoint()  # A store in memory would never yield.
        page = await store.events(latest.session, position, latest.seq, PAGE_EVENTS)
        if not page.events:
            break
        for event in page.events:
            position = event.seq or position
            if isinstance(event, ReceiptChanged) and event.id == latest.id:
                first = first or position
                if event.state.final and position < latest.seq:
                    first = None  # That was an older message, whose id has been used again.
    if first:
        return first - 1
    return None if latest.state.final else page.pruned_seq
