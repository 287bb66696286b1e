"""Hands events to subscribers. Publishing never waits, so no subscriber can slow another."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self, TypeAlias

import anyio

from harness.errors import EventsMissed, MidturnError
from harness.events import Event, ReasoningDelta, TextDelta
from harness.store.sqlite import Store

MAX_BUFFERED_EVENTS = 10_000
MAX_BUFFERED_DELTA_CHARS = 32 * 1024 * 1024
_PAGE_EVENTS = 200

DeltaKind: TypeAlias = type[TextDelta] | type[ReasoningDelta]
_Deltas: TypeAlias = tuple[DeltaKind, str, str, list[str]]


class Subscription:
    """Stored events up to the moment of subscribing, then live ones."""

    def __init__(self, store: Store, session: str | None, after: int, live_after: int) -> None:
        self._store = store
        self._session = session
        self._after = after
        self._stored_until = live_after
        self._page: deque[Event] = deque()
        self._buffer: deque[Event | _Deltas] = deque()
        self._merging: dict[str, _Deltas] = {}
        self._chars = 0
        # Not an event: making a new one for each wait costs a tenth of a slow stream's delta.
        self._bell = anyio.Semaphore(0)
        self._waiting = self._ended = self._lagged = False
        self._error: MidturnError | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if self._stored_until > self._after and (stored := await self._next_stored()):
            return stored
        while not self._buffer:
            if self._lagged:
                raise EventsMissed("the subscriber fell too far behind", self._after)
            if self._ended:
                raise self._error or StopAsyncIteration
            self._waiting = True
            await self._bell.acquire()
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

    async def _next_stored(self) -> Event | None:
        if not self._page:
            await anyio.lowlevel.checkpoint()
            if self._ended:
                raise self._error or StopAsyncIteration
            _require_kept(self._store, self._after)
            until = self._stored_until
            self._page.extend(self._store.events(self._session, self._after, until, _PAGE_EVENTS))
        event = self._page.popleft() if self._page else None
        self._after = (event.seq if event else None) or self._stored_until
        return event

    def _add(self, event: Event) -> None:
        self._merging.pop(event.session, None)
        self._lagged = self._lagged or len(self._buffer) >= MAX_BUFFERED_EVENTS
        if not self._lagged:
            self._buffer.append(event)
            self._wake()

    def _add_delta(self, kind: DeltaKind, session: str, run: str, text: str) -> None:
        self._chars += len(text)
        merging = self._merging.get(session)
        if self._lagged or self._chars > MAX_BUFFERED_DELTA_CHARS:
            self._lagged = True
        elif merging is not None and merging[0] is kind:
            return merging[3].append(text)
        elif len(self._buffer) >= MAX_BUFFERED_EVENTS:
            self._lagged = True
        else:
            merging = self._merging[session] = kind, session, run, [text]
            self._buffer.append(merging)
        return self._wake() if self._waiting else None

    def _end(self, error: MidturnError | None) -> None:
        self._ended, self._error = True, error
        self._wake()

    def _wake(self) -> None:
        if self._waiting:
            self._waiting = False
            self._bell.release()


def _require_kept(store: Store, after: int) -> None:
    gone, _ = store.seq_range()
    if after < gone:
        raise EventsMissed(f"events up to {gone} are no longer kept", gone)


class Bus:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._published = store.seq_range()[1]
        self._everything: list[Subscription] = []
        self._by_session: dict[str, list[Subscription]] = {}

    @contextmanager
    def subscribe(self, session: str | None, after: int | None) -> Iterator[Subscription]:
        """`after=0` starts at the oldest event that is kept."""
        if after is None:
            after = self._published
        elif after > self._published:
            raise EventsMissed(f"event {after} is not one of this store's", 0)
        else:
            after = after or self._store.seq_range()[0]
            _require_kept(self._store, after)
        subscription = Subscription(self._store, session, after, self._published)
        group = self._everything if session is None else self._by_session.setdefault(session, [])
        group.append(subscription)
        try:
            yield subscription
        finally:
            subscription._end(None)
            group.remove(subscription)
            if session is not None and not group:
                del self._by_session[session]

    def publish(self, event: Event) -> None:
        self._published = event.seq or self._published
        for subscription in (*self._everything, *self._by_session.get(event.session, ())):
            subscription._add(event)

    def publish_delta(self, kind: DeltaKind, session: str, run: str, text: str) -> None:
        for subscription in self._everything:
            subscription._add_delta(kind, session, run, text)
        for subscription in self._by_session.get(session, ()):
            subscription._add_delta(kind, session, run, text)

    def close(self, error: MidturnError | None = None) -> None:
        """Subscribers get what is buffered, and then `error` or the end."""
        for group in (self._everything, *self._by_session.values()):
            for subscription in group:
                subscription._end(subscription._error or error)
