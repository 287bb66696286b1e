"""Shows a chat what the agent is doing: reactions, typing, progress messages and short notices.

`Indicators` follows the harness's events and decides what to show. `IndicatorQueue` sends it.
Unlike a post, an indicator is not stored and may be lost. It waits while a post goes to its room,
keeps a pace, and leaves a rate limit's allowance to posts for a while. One that still waits is
replaced by its successor.
"""

import logging
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import anyio

from harness import Event, Harness, Post, State, events, wording
from harness.connectors.composer import Block, compose
from harness.connectors.platform import (
    Mark,
    Outgoing,
    Place,
    Platform,
    PlatformError,
    RateLimited,
    Unavailable,
)
from harness.connectors.rate_limits import SPARE_S, Method, RateLimiter
from harness.connectors.rooms import Rooms
from harness.connectors.tables import Tables
from protocol.tasks import Signal, background

MAX_WAITING = 1000
_TRIES = 5
_PAUSE_S = 5

_MARKS = {
    State.QUEUED: Mark.WAITING,
    State.SENT: Mark.WAITING,
    State.SEEN: Mark.SEEN,
    State.ANSWERED: Mark.DONE,
    State.HANDLED: Mark.DONE,
}
_LINE_CHARS = 200

log = logging.getLogger("midturn")


@dataclass
class Indicator:
    """One call to the platform that waits to be made."""

    method: Method
    room: str
    call: Callable[[], Awaitable[object]]
    is_notice: bool = False
    """It is text that someone waits for, so it is sent as soon as a rate limit has ended."""
    tries: int = 0


class IndicatorQueue:
    """Sends indicators, with at least `gap_s` between two in one room."""

    def __init__(self, limiter: RateLimiter, gap_s: float) -> None:
        self._limiter = limiter
        self._gap_s = gap_s
        self._waiting: dict[Hashable, Indicator] = {}
        self._posts_in_flight: Counter[str] = Counter()
        self._sending: set[str] = set()
        self._next_send_at: dict[str, float] = {}
        self._changed = Signal()

    def show(self, key: Hashable, indicator: Indicator) -> None:
        """Queue `indicator`, in place of any that still waits under the same `key`."""
        self._waiting[key] = indicator
        if len(self._waiting) > MAX_WAITING:
            del self._waiting[next(iter(self._waiting))]
        self._changed.notify()

    @contextmanager
    def paused_for_post(self, room: str) -> Iterator[None]:
        """Send nothing to `room` for the length of the block."""
        self._posts_in_flight[room] += 1
        try:
            yield
        finally:
            self._posts_in_flight -= Counter([room])
            self._changed.notify()

    async def run(self) -> None:
        """Each room has one indicator out at a time, so a room that hangs holds up no other."""
        self._sending.clear()
        async with background() as tasks:
            while True:
                soonest_s = math.inf
                for key, indicator in list(self._waiting.items()):
                    wait_s = self._wait_s(indicator)
                    if wait_s <= 0:
                        self._sending.add(indicator.room)
                        tasks.start_soon(self._send, key, self._waiting.pop(key))
                    else:
                        soonest_s = min(soonest_s, wait_s)
                with anyio.move_on_after(soonest_s):
                    await self._changed.wait()

    def _wait_s(self, indicator: Indicator) -> float:
        if indicator.room in self._posts_in_flight or indicator.room in self._sending:
            return math.inf
        pause_s = self._next_send_at.get(indicator.room, -math.inf) - anyio.current_time()
        if indicator.is_notice:
            return max(pause_s, self._limiter.wait_s(indicator.method, indicator.room))
        return max(pause_s, self._limiter.wait_s(indicator.method, indicator.room, spare_s=SPARE_S))

    async def _send(self, key: Hashable, indicator: Indicator) -> None:
        pause_s = self._gap_s
        if indicator.method == "typing":
            pause_s = 0
        try:
            await self._limiter.call(indicator.method, indicator.room, indicator.call)
        except PlatformError as error:
            log.debug("%s in %r failed: %s", indicator.method, indicator.room, error)
            indicator.tries += 1
            if isinstance(error, Unavailable):
                pause_s = _PAUSE_S
            if isinstance(error, RateLimited | Unavailable) and indicator.tries < _TRIES:
                self._waiting.setdefault(key, indicator)
        now = anyio.current_time()
        self._next_send_at = {room: end for room, end in self._next_send_at.items() if end > now}
        self._next_send_at[indicator.room] = now + pause_s
        self._sending.discard(indicator.room)
        self._changed.notify()


@dataclass
class _RunProgress:
    id: str | None
    home: Place
    began: float
    lines: dict[str, str] = field(default_factory=dict)
    """The latest line about its plan, its commentary and its tools."""
    left_running: list[str] = field(default_factory=list)
    ending: str | None = None
    ended: anyio.Event = field(default_factory=anyio.Event)
    message_id: str | None = None
    message_place: Place | None = None
    shown: str = ""
    edits: int = 0


class Indicators:
    """Turns the events of one connector's sessions into indicators."""

    def __init__(
        self,
        name: str,
        platform: Platform,
        tables: Tables,
        rooms: Rooms,
        indicator_queue: IndicatorQueue,
        progress_s: float,
    ) -> None:
        self._name = name
        self._platform = platform
        self._tables = tables
        self._rooms = rooms
        self._indicator_queue = indicator_queue
        self._progress_s = progress_s
        self._following_since = 0.0
        self._runs: dict[str, _RunProgress] = {}
        self._marks: dict[tuple[str, str], Mark] = {}
        self._requests: dict[str, tuple[Place, str, Outgoing]] = {}

    def notify(self, home: Place, key: str, text: str) -> None:
        """Say `text` in a conversation, once for each `key`. Unlike a post, a crash loses it."""
        place = self._rooms.current(home)
        for message in compose(self._platform, key, [Block(text)]):
            send = partial(self._platform.send, place, message)
            self._indicator_queue.show(
                message.key, Indicator("send", place.room, send, is_notice=True)
            )

    def note_buttons(self, request_id: str, place: Place, sent_as: str, message: Outgoing) -> None:
        """Remember the message that has a request's buttons, to remove them once it is settled."""
        self._requests[request_id] = place, sent_as, message
        if len(self._requests) > MAX_WAITING:
            del self._requests[next(iter(self._requests))]

    async def follow(self, agent: Harness, subscribed: anyio.Event) -> None:
        """Show `agent`'s events until it closes. `subscribed` is set once none can be missed."""
        self._runs.clear()
        async with agent.events() as stream, background() as self._tasks:
            self._following_since = time.time()
            subscribed.set()
            async for event in stream:
                if event.seq is not None and event.session.startswith(f"{self._name}:"):
                    await self._show(event)

    async def catch_up(self, agent: Harness, post: Post) -> None:
        """React to the outcomes of `post`'s messages, if they came before `follow` began."""
        if post.at >= self._following_since:
            return
        for message_id in post.messages:
            receipt = await agent.receipt(post.session, message_id)
            if receipt and receipt.state.final:
                await self._show_receipt(post.session, message_id, receipt.state)

    async def _show(self, event: Event) -> None:
        run = self._runs.get(event.session)
        match event:
            case events.ReceiptChanged():
                await self._show_receipt(event.session, event.id, event.state)
            case events.ApprovalResolved() if event.request_id in self._requests:
                self._close_request(event)
            case events.RunStarted():
                await self._begin(event)
            case events.RunEnded() if run:
                run.ending = f"{wording.RUN_ENDINGS[event.status]} after {_elapsed(run)}."
                if run.left_running:
                    run.ending += f" Left running: {_one_line(', '.join(run.left_running))}"
                run.ended.set()
                del self._runs[event.session]
            case events.PlanUpdated() if run:
                done = sum(step.status == "completed" for step in event.steps)
                run.lines["plan"] = f"{done} of {len(event.steps)} steps are done."
            case events.Commentary() if run:
                run.lines["commentary"] = event.text
            case events.ToolStarted() if run:
                run.lines["tool"] = f"{event.name}: {event.detail}"
            case events.ToolEnded(status="left_running") if run:
                run.left_running.append(event.detail[:_LINE_CHARS] or event.name)

    async def _show_receipt(self, session_key: str, receipt_id: str, state: State) -> None:
        session = await self._tables.sessions.get(session_key)
        if session is None:
            return
        place, message_id = await self._rooms.origin(session.place, receipt_id)
        # A button's press and a queued review have receipts too, but no message to react to.
        if not await self._rooms.known_message(place.room, message_id):
            return
        mark = _MARKS.get(state, Mark.UNANSWERED)
        key = place.room, message_id

        async def react() -> None:
            before = self._marks.get(key)
            if mark is not before:
                await self._platform.react(place, message_id, mark, before)
            self._marks[key] = mark
            if state.final:
                del self._marks[key]
            elif len(self._marks) > MAX_WAITING:
                del self._marks[next(iter(self._marks))]

        self._indicator_queue.show(("react", key), Indicator("react", place.room, react))

    def _close_request(self, resolved: events.ApprovalResolved) -> None:
        place, sent_as, message = self._requests.pop(resolved.request_id)
        place = self._rooms.locate(place)
        outcome = wording.of_resolution(resolved)
        [note, *_] = compose(self._platform, resolved.request_id, [Block(outcome)])
        closed = replace(message, key=note.key, buttons=())
        text = self._platform.form.join([message.text, note.text])
        # Bytes are the largest of the units.
        if len(text.encode()) <= self._platform.limit:
            closed = Outgoing(note.key, text, f"{message.plain}\n\n{note.plain}")
        edit = partial(self._platform.edit, place, sent_as, closed)
        self._indicator_queue.show(note.key, Indicator("edit", place.room, edit))

    async def _begin(self, started: events.RunStarted) -> None:
        session = await self._tables.sessions.get(started.session)
        if session is None:
            return
        run = self._runs[started.session] = _RunProgress(
            started.run, session.place, anyio.current_time()
        )
        self._tasks.start_soon(self._keep_progress, run)
        if self._platform.typing_s:
            self._tasks.start_soon(self._keep_typing, run, self._platform.typing_s)

    async def _keep_typing(self, run: _RunProgress, every_s: float) -> None:
        def show(active: bool) -> None:
            place = self._rooms.current(run.home)
            call = partial(self._platform.typing, place, active)
            self._indicator_queue.show(("typing", place), Indicator("typing", place.room, call))

        while not run.ended.is_set():
            show(True)
            with anyio.move_on_after(every_s):
                await run.ended.wait()
        # Typing may show in the whole room, where another thread's run may still go on.
        ids = self._rooms.ids(run.home.room)
        if not any(other.home.room in ids for other in self._runs.values()):
            show(False)

    async def _keep_progress(self, run: _RunProgress) -> None:
        while not run.ended.is_set():
            with anyio.move_on_after(self._progress_s):
                await run.ended.wait()
            if run.ending and not run.shown:
                return
            place = self._rooms.current(run.home)
            indicator = Indicator("edit", place.room, partial(self._write_progress, run, place))
            if not run.shown:
                indicator.method = "send"
            self._indicator_queue.show(("progress", run.id), indicator)

    async def _write_progress(self, run: _RunProgress, place: Place) -> None:
        if run.message_place and self._rooms.locate(run.message_place).room != place.room:
            run.message_id = None  # It was left behind when the room moved.
        text = run.ending or "\n".join(["Working…", *map(_one_line, run.lines.values())])
        if run.message_id is None and run.ending:
            return
        if run.message_id and text == run.shown:
            return
        [message, *_] = compose(self._platform, f"{run.id} {run.edits}", [Block(text)])
        if run.message_id is None:
            run.shown = text
            run.message_id = await self._platform.send(place, message)
            run.message_place = place
            await self._rooms.note_sent(run.home, place, run.message_id)
        else:
            await self._platform.edit(place, run.message_id, message)
        run.shown = text
        run.edits += 1


def _one_line(text: str) -> str:
    return " ".join(text[:_LINE_CHARS].split())


def _elapsed(run: _RunProgress) -> str:
    minutes, seconds = divmod(round(anyio.current_time() - run.began), 60)
    if minutes:
        return f"{minutes} min {seconds} s"
    return f"{seconds} s"
