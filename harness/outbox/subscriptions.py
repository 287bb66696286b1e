"""Hands events to subscribers.

- Publishing never waits, so no subscriber can slow another. One that falls too far behind is cut
  off, and can resume from the store.
- A subscriber reads stored events up to the moment at which it subscribed, and live ones after it.
  Both meet at one `seq`, so it misses and repeats none.
- `EventsMissed` means that this subscriber did miss something, whatever became of other sessions.
"""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from enum import Enum, auto
from typing import Self, TypeAlias

import anyio

from harness.errors import EventsMissed, MidturnError
from harness.events import Event, ReasoningDelta, TextDelta
from harness.store.contract import Store
from protocol.tasks import Signal

MAX_BUFFERED_EVENTS = 10_000
MAX_BUFFERED_DELTA_CHARS = 32 * 1024 * 1024
_PAGE_EVENTS = 200

DeltaKind: TypeAlias = type[TextDelta] | type[ReasoningDelta]
_Deltas: TypeAlias = tuple[DeltaKind, str, str, list[str]]


class _Flow(Enum):
    OPEN = auto()
    OVERFLOWED = auto()
    ENDED = auto()


_OPEN = _Flow.OPEN  # Looking a member up costs a hundredth of a delta's time.


class Subscription:
    def __init__(self, store: Store, session: str | None, live_after: int) -> None:
        self._store = store
        self._session = session
        self._after = self._live_after = live_after
        self._page: deque[Event] = deque()
        self._buffer: deque[Event | _Deltas] = deque()
        self._merging: dict[str, _Deltas] = {}
        """By session: the deltas at the end of its part of the buffer, which more may join."""
        self._chars = 0
        self._flow = _OPEN
        self._error: MidturnError | None = None
        self._changed = Signal()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if self._after < self._live_after:
            stored = await self._next_stored()
            if stored:
                return stored
        while not self._buffer:
            if self._flow is not _OPEN:
                raise self._ending()
            await self._changed.wait()
        item = self._buffer.popleft()
        if not isinstance(item, tuple):
            self._after = item.seq or self._after
            return item
        kind, session, run, pieces = item
        if self._merging.get(session) is item:
            del self._merging[session]
        text = "".join(pieces)
        self._chars -= len(text)
        return kind(session=session, run=run, text=text)

    async def _rewind(self, after: int) -> None:
        """`after=0` is the oldest event that is kept."""
        pruned_seq = (await self._store.events(self._session, 0, 0, 0)).pruned_seq
        self._after = after or pruned_seq
        self._require_kept(pruned_seq)

    async def _next_stored(self) -> Event | None:
        if not self._page:
            await anyio.lowlevel.checkpoint()
            if self._flow is _Flow.ENDED:
                raise self._ending()
            place = self._after, self._live_after
            page = await self._store.events(self._session, *place, _PAGE_EVENTS)
            self._require_kept(page.pruned_seq)
            self._page.extend(page.events)
        if not self._page:
            self._after = self._live_after
            return None
        event = self._page.popleft()
        self._after = event.seq or self._after
        return event

    def _require_kept(self, pruned_seq: int) -> None:
        if self._after < pruned_seq:
            raise EventsMissed(f"events up to {pruned_seq} are no longer kept", pruned_seq)

    def _ending(self) -> Exception:
        if self._flow is _Flow.OVERFLOWED:
            return EventsMissed("the subscriber fell too far behind", self._after)
        return self._error or StopAsyncIteration()

    def _add(self, event: Event) -> None:
        if self._flow is not _OPEN:
            return
        self._merging.pop(event.session, None)
        if len(self._buffer) < MAX_BUFFERED_EVENTS:
            self._buffer.append(event)
        else:
            self._flow = _Flow.OVERFLOWED
        self._changed.notify()

    def _add_delta(self, kind: DeltaKind, session: str, run: str, text: str) -> None:
        if self._flow is not _OPEN:
            return
        self._chars += len(text)
        merging = self._merging.get(session)
        if self._chars > MAX_BUFFERED_DELTA_CHARS:
            self._flow = _Flow.OVERFLOWED
        elif merging is not None and merging[0] is kind:
            merging[3].append(text)
        elif len(self._buffer) >= MAX_BUFFERED_EVENTS:
            self._flow = _Flow.OVERFLOWED
        else:
            merging = self._merging[session] = kind, session, run, [text]
            self._buffer.append(merging)
        self._changed.notify()

    def _end(self, error: MidturnError | None) -> None:
        if self._flow is _OPEN:
            self._flow, self._error = _Flow.ENDED, error
        self._changed.notify()


class Subscribers:
    def __init__(self, store: Store, last_seq: int) -> None:
        self._store = store
        self._published = last_seq
        self._to_all: list[Subscription] = []
        self._by_session: dict[str, list[Subscription]] = {}

    @asynccontextmanager
    async def subscribe(
        self, session: str | None, after: int | None, store_id: str | None
    ) -> AsyncIterator[Subscription]:
        """`store_id` names the store in which `after` was counted, if the subscriber knows it."""
        foreign = store_id is not None and store_id != self._store.id
        if after and (foreign or after > self._published):
            raise EventsMissed(f"event {after} is not one of this store's", 0)
        subscription = Subscription(self._store, session, self._published)
        group = self._to_all
        if session is not None:
            group = self._by_session.setdefault(session, [])
        group.append(subscription)
        try:
            if after is not None:
                await subscription._rewind(after)
            yield subscription
        finally:
            subscription._end(None)
            group.remove(subscription)
            if session is not None and not group:
                del self._by_session[session]

    def publish(self, event: Event) -> None:
        self._published = event.seq or self._published
        for subscription in self._to_all:
            subscription._add(event)
        for subscription in self._by_session.get(event.session, ()):
            subscription._add(event)

    def publish_delta(self, kind: DeltaKind, session: str, run: str, text: str) -> None:
        for subscription in self._to_all:
            subscription._add_delta(kind, session, run, text)
        for subscription in self._by_session.get(session, ()):
            subscription._add_delta(kind, session, run, text)

    def cut_off(self) -> None:
        """Events have been pruned before they could be published."""
        for group in (self._to_all, *self._by_session.values()):
            for subscription in group:
                if subscription._flow is _OPEN:
                    subscription._flow = _Flow.OVERFLOWED
                    subscription._changed.notify()

    def close(self, error: MidturnError | None = None) -> None:
        """Subscribers get what is buffered, and then `error` or the end."""
        for group in (self._to_all, *self._by_session.values()):
            for subscription in group:
                subscription._end(error)
