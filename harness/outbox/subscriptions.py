"""Hands events to subscribers.

- Publishing never waits, so no subscriber can slow another. One that falls too far behind is cut
  off, and can resume from the store.
- A subscriber reads stored events up to the moment at which it subscribed, and live ones after it.
  Both meet at one `seq`, so it misses and repeats none.
- `EventsMissed` means that this subscriber did miss something, whatever became of other sessions.
"""

from collections import OrderedDict, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, Self, TypeAlias

import anyio

from harness.errors import EventsMissed, MidturnError
from harness.events import Event, Notice, ReasoningDelta, RunEnded, RunStarted, TextDelta
from harness.own_loop import OwnLoop
from harness.store.contract import Store

MAX_BUFFERED_EVENTS = 10_000
MAX_BUFFERED_DELTA_CHARS = 32 * 1024 * 1024
MAX_RECENT_DELTA_BYTES = 4 * 1024 * 1024
MAX_RECENT_ENDED_RUNS = 100
PAGE_EVENTS = 200
_ENTRY_BYTES = 400
"""About what Python needs to keep a run or a series of its deltas, beyond the text."""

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
        self._after = self.live_after = live_after
        self._page: deque[Event] = deque()
        self._buffer: deque[Event | _Deltas] = deque()
        self._merging: dict[str, _Deltas] = {}
        """By session: the deltas at the end of its part of the buffer, which more may join."""
        self._chars = 0
        self._flow = _OPEN
        self._error: MidturnError | None = None
        # A `Signal` makes a new event for each wait, which would be much of a lone delta's cost.
        self._wake_ups = anyio.Semaphore(0)
        self._is_awaited = False
        self._own_loop = OwnLoop()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if self._after < self.live_after:
            stored = await self.next_stored()
            if stored:
                return stored
        while not self._buffer:
            if self._flow is not _OPEN:
                raise self._ending()
            self._own_loop.require()
            self._is_awaited = True
            await self._wake_ups.acquire()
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

    async def rewind(self, after: int) -> None:
        """`after=0` is the oldest event that is kept."""
        pruned_seq = (await self._store.events(self._session, 0, 0, 0)).pruned_seq
        self._after = after or pruned_seq
        self._require_kept(pruned_seq)

    async def next_stored(self) -> Event | None:
        """Return the next event from before the subscription, or `None` if there is no more."""
        if self._after >= self.live_after:
            return None
        if not self._page:
            await anyio.lowlevel.checkpoint()
            if self._flow is _Flow.ENDED:
                raise self._ending()
            place = self._after, self.live_after
            page = await self._store.events(self._session, *place, PAGE_EVENTS)
            self._require_kept(page.pruned_seq)
            self._page.extend(page.events)
        if not self._page:
            self._after = self.live_after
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
        if self._is_awaited:
            self._wake()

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
        if self._is_awaited:
            self._wake()

    def _end(self, error: MidturnError | None) -> None:
        if self._flow is _OPEN:
            self._flow, self._error = _Flow.ENDED, error
        self._wake()

    def _wake(self) -> None:
        self._is_awaited = False
        for _ in range(self._wake_ups.statistics().tasks_waiting):
            self._wake_ups.release()


class KeptDelta(NamedTuple):
    """Deltas of one kind that followed the event `after`. `data` is shared, and may grow."""

    kind: DeltaKind
    session: str
    run: str
    after: int
    data: bytearray
    size: int = 0

    def event(self) -> Event:
        text = self.data[: self.size].decode()
        return self.kind(session=self.session, run=self.run, text=text)


@dataclass(slots=True)
class _RecentRun:
    session: str
    last_seq: int
    deltas: list[KeptDelta] = field(default_factory=list)
    open_kind: DeltaKind | None = None
    """That of the last of `deltas`, until an event follows it."""
    open_data: bytearray = field(default_factory=bytearray)

    def size(self) -> int:
        return _ENTRY_BYTES + sum(_ENTRY_BYTES + len(delta.data) for delta in self.deltas)


class RecentDeltas:
    """The deltas of the latest runs, for a stream that begins late. A run has all or none."""

    def __init__(self) -> None:
        self._runs: OrderedDict[str, _RecentRun] = OrderedDict()
        self._ended: deque[str] = deque()
        self._size = 0

    def of(self, session: str, after: int) -> list[KeptDelta] | None:
        """Return those of its runs that may have gone on past `after`. `None` if none is kept."""
        runs = [run for run in self._runs.values() if run.session == session]
        if not runs:
            return None
        runs = [run for run in runs if run.last_seq > after or run is runs[-1]]
        deltas = (delta for run in runs for delta in run.deltas)
        return [delta._replace(size=len(delta.data)) for delta in deltas]

    def note(self, event: Event) -> None:
        if isinstance(event, RunStarted) and event.run:
            self._runs[event.run] = _RecentRun(event.session, event.seq or 0)
            self._size += _ENTRY_BYTES
            self._trim()
        elif isinstance(event, Notice) and event.code == "forgotten":
            for id in [id for id, run in self._runs.items() if run.session == event.session]:
                self._drop(id)
        elif event.run and (run := self._runs.get(event.run)):
            run.last_seq, run.open_kind = event.seq or 0, None
            if isinstance(event, RunEnded):
                self._ended.append(event.run)
                if len(self._ended) > MAX_RECENT_ENDED_RUNS:
                    self._drop(self._ended.popleft())

    def add(self, kind: DeltaKind, run_id: str, text: str) -> None:
        run = self._runs.get(run_id)
        if run is None:
            return
        if run.open_kind is not kind:
            run.open_kind, run.open_data = kind, bytearray()
            run.deltas.append(KeptDelta(kind, run.session, run_id, run.last_seq, run.open_data))
            self._size += _ENTRY_BYTES
        data = text.encode()
        run.open_data += data
        self._size += len(data)
        if self._size > MAX_RECENT_DELTA_BYTES:
            self._trim()

    def _trim(self) -> None:
        while self._runs and self._size > MAX_RECENT_DELTA_BYTES:
            self._drop(next(iter(self._runs)))

    def _drop(self, run_id: str) -> None:
        if run := self._runs.pop(run_id, None):
            self._size -= run.size()


class Subscribers:
    def __init__(self, store: Store, last_seq: int) -> None:
        self.recent_deltas = RecentDeltas()
        self._store = store
        self.published = last_seq
        self._to_all: list[Subscription] = []
        self._by_session: dict[str, list[Subscription]] = {}

    @asynccontextmanager
    async def subscribe(
        self, session: str | None, after: int | None, store_id: str | None
    ) -> AsyncIterator[Subscription]:
        """`store_id` names the store in which `after` was counted, if the subscriber knows it."""
        foreign = store_id is not None and store_id != self._store.id
        if after and (foreign or after > self.published):
            raise EventsMissed(f"event {after} is not one of this store's", 0)
        subscription = Subscription(self._store, session, self.published)
        group = self._to_all
        if session is not None:
            group = self._by_session.setdefault(session, [])
        group.append(subscription)
        try:
            if after is not None:
                await subscription.rewind(after)
            yield subscription
        finally:
            subscription._end(None)
            group.remove(subscription)
            if session is not None and not group:
                del self._by_session[session]

    def publish(self, event: Event) -> None:
        self.published = event.seq or self.published
        self.recent_deltas.note(event)
        for subscription in self._to_all:
            subscription._add(event)
        for subscription in self._by_session.get(event.session, ()):
            subscription._add(event)

    def publish_delta(self, kind: DeltaKind, session: str, run: str, text: str) -> None:
        self.recent_deltas.add(kind, run, text)
        for subscription in self._to_all:
            subscription._add_delta(kind, session, run, text)
        for subscription in self._by_session.get(session, ()):
            subscription._add_delta(kind, session, run, text)

    def cut_off(self) -> None:
        """Events have been pruned before they could be published."""
        self.recent_deltas = RecentDeltas()
        for group in (self._to_all, *self._by_session.values()):
            for subscription in group:
                if subscription._flow is _OPEN:
                    subscription._flow = _Flow.OVERFLOWED
                    subscription._wake()

    def close(self, error: MidturnError | None = None) -> None:
        """Subscribers get what is buffered, and then `error` or the end."""
        for group in (self._to_all, *self._by_session.values()):
            for subscription in group:
                subscription._end(error)
