"""Shows a chat what the agent is doing: reactions, typing, progress messages and short notices.

`Indicators` follows the harness's events and decides what to show. `IndicatorQueue` sends it.
Unlike a post, an indicator is not stored and may be lost. It waits while a post goes to its room,
keeps a pace, and leaves a rate limit's allowance to posts for a while. One that still waits is
replaced by its successor.

What would turn false if it were lost is stored until it has been put right: `OpenPosts` keeps the
progress messages and the requests, and `Marks` the messages whose last reaction is still to come.
After a restart, both are compared with what the harness says.
"""

import dataclasses
import logging
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

import anyio
from msgspec.structs import replace

from harness import Event, Harness, Post, State, events, wording
from harness.connectors.composer import Block, Piece, compose, joined, key_of, mentioning
from harness.connectors.platform import (
    Mark,
    Outgoing,
    Place,
    Platform,
    PlatformError,
    Press,
    RateLimited,
    Reaction,
    Refused,
    RoomGone,
    Unavailable,
)
from harness.connectors.rate_limits import SPARE_S, Method, RateLimiter
from harness.connectors.rooms import Rooms
from harness.connectors.tables import OpenPost, ShownMarks, Tables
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
_ENDING_CHARS = 400
REFUSAL = "Nothing changed:"
"""The response to every command that was refused begins like this."""
_EMOJI_VARIANTS = dict.fromkeys([0xFE0F, *range(0x1F3FB, 0x1F400)])
"""The variation selector and the skin tones, as a table for `str.translate` that removes them."""

Key = TypeVar("Key")
Value = TypeVar("Value")

log = logging.getLogger("midturn")


@dataclass
class Indicator:
    """One call to the platform that waits to be made."""

    method: Method
    room: str
    call: Callable[[], Awaitable[object]]
    is_notice: bool = False
    """It is text that someone waits for, so it is sent as soon as a rate limit has ended."""
    is_final: bool = False
    """Nothing will take its place, so it is tried for as long as the platform may recover."""
    not_before: float = -math.inf
    tries: int = 0


class IndicatorQueue:
    """Sends indicators, with at least `gap_s` between two in one room."""

    def __init__(self, limiter: RateLimiter, gap_s: float) -> None:
        self._limiter = limiter
        self._gap_s = gap_s
        self._waiting: dict[Hashable, Indicator] = {}
        self._posts_in_flight: Counter[str] = Counter()
        self._sending: dict[str, Indicator] = {}
        self._next_send_at: dict[str, float] = {}
        self._changed = Signal()

    def show(self, key: Hashable, indicator: Indicator) -> None:
        """Queue `indicator`, in place of any that still waits under the same `key`."""
        _remember(self._waiting, key, indicator)
        self._changed.notify()

    async def wait_for_edits(self) -> None:
        """Wait until the edits that end a progress message or a request have been made."""

        def are_made() -> bool:
            left = [*self._waiting.values(), *self._sending.values()]
            return not any(each.is_final and each.method == "edit" for each in left)

        await self._changed.until(are_made)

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
                        self._sending[indicator.room] = indicator
                        tasks.start_soon(self._send, key, self._waiting.pop(key))
                    else:
                        soonest_s = min(soonest_s, wait_s)
                with anyio.move_on_after(soonest_s):
                    await self._changed.wait()

    def _wait_s(self, indicator: Indicator) -> float:
        if indicator.room in self._posts_in_flight or indicator.room in self._sending:
            return math.inf
        due = max(indicator.not_before, self._next_send_at.get(indicator.room, -math.inf))
        pause_s = due - anyio.current_time()
        if indicator.is_notice:
            return max(pause_s, self._limiter.wait_s(indicator.method, indicator.room))
        return max(pause_s, self._limiter.wait_s(indicator.method, indicator.room, spare_s=SPARE_S))

    async def _send(self, key: Hashable, indicator: Indicator) -> None:
        pause_s = self._gap_s
        if indicator.method == "typing":
            pause_s = 0
        try:
            await self._limiter.call(indicator.method, indicator.room, indicator.call)
        except anyio.get_cancelled_exc_class():
            if indicator.is_final:
                self._waiting.setdefault(key, indicator)  # It is for the next connection.
            raise
        except PlatformError as error:
            log.debug("%s in %r failed: %s", indicator.method, indicator.room, error)
            indicator.tries += 1
            if isinstance(error, Unavailable):
                pause_s = _PAUSE_S
            has_tries_left = indicator.is_final or indicator.tries < _TRIES
            if isinstance(error, RateLimited | Unavailable) and has_tries_left:
                self._waiting.setdefault(key, indicator)
        now = anyio.current_time()
        self._next_send_at = {room: end for room, end in self._next_send_at.items() if end > now}
        self._next_send_at[indicator.room] = now + pause_s
        del self._sending[indicator.room]
        self._changed.notify()


class _Ending(NamedTuple):
    text: str
    by: str | None = None
    """A user whose id is in `text`, and is shown as their name."""


class OpenPosts:
    """The bot's messages that are true only while their subject, a run or a request, is open."""

    def __init__(
        self, platform: Platform, tables: Tables, rooms: Rooms, queue: IndicatorQueue
    ) -> None:
        self._platform = platform
        self._table = tables.open_posts
        self._rooms = rooms
        self._queue = queue
        self._posts: dict[str, OpenPost] = {}
        self._endings: dict[str, _Ending] = {}
        """By subject. A request can be settled before its post has gone out."""
        self._sending: Counter[str] = Counter()
        self._sent = Signal()

    async def load(self) -> list[OpenPost]:
        """Read the posts that are stored as open, and return those with no ending on its way."""
        for post in await self._table.values():
            self._posts.setdefault(post.key, post)
        return [post for post in self._posts.values() if post.subject not in self._endings]

    async def send(self, post: OpenPost, message: Outgoing) -> str:
        """Post `message`. `post` is stored first, so that no crash leaves a message unknown."""
        if post.key in self._posts:
            message = dataclasses.replace(message, is_retry=True)
        self._sending[post.place.room] += 1
        try:
            await self._store(post)
            message_id = await self._platform.send(post.place, message)
            await self._store(replace(post, message_id=message_id))
            return message_id
        except (RateLimited, Refused, RoomGone):
            await self._forget(post)
            raise
        finally:
            self._sending -= Counter([post.place.room])
            self._sent.notify()
            if ending := self._endings.get(post.subject):
                self.close(post.subject, *ending)

    def close(self, subject: str, text: str, by: str | None = None) -> None:
        """Edit the posts about `subject` to end in `text`, which may name the user `by`."""
        ending = _Ending(text[:_ENDING_CHARS], by)
        _remember(self._endings, subject, ending)
        for post in self._posts.values():
            if post.subject == subject:
                room = self._rooms.locate(post.place).room
                write = partial(self._write_ending, post.key, ending)
                edit = Indicator("edit", room, write, is_notice=True, is_final=True)
                self._queue.show(("close", post.key), edit)

    async def press_of(self, reaction: Reaction) -> Press | None:
        """Return the press that `reaction` stands for, if it is a choice on an open request."""
        # A reaction can arrive before the product has told us the id of our own message.
        with anyio.move_on_after(_PAUSE_S):
            await self._sent.until(lambda: reaction.room not in self._sending)
        for post in self._posts.values():
            if (post.place.room, post.message_id) == (reaction.room, reaction.message_id):
                command = post.choices.get(reaction.emoji.translate(_EMOJI_VARIANTS))
                if command and post.subject not in self._endings:
                    return Press(reaction.id, post.place, reaction.sender, command)
        return None

    async def _write_ending(self, key: str, ending: _Ending) -> None:
        post = self._posts.get(key)
        if post is None:
            return
        platform, place, message_id = (
            self._platform,
            self._rooms.locate(post.place),
            post.message_id,
        )
        text, plain, _ = await self._closed_text(post, place, ending)
        with suppress(Refused, RoomGone):
            if message_id is None and platform.deduplicates:
                # It may have been posted with no answer. If so, this only fetches its id.
                message_id = await platform.send(place, Outgoing(key, text, plain, is_retry=True))
            if message_id is not None:
                await platform.edit(place, message_id, Outgoing(key_of(key, plain), text, plain))
        await self._forget(post)

    async def _closed_text(self, post: OpenPost, place: Place, ending: _Ending) -> Piece:
        before, users, after = ending.text, [], ""
        if ending.by and f" by {ending.by}" in ending.text:
            before, _, after = ending.text.partition(f" by {ending.by}")
            before, users = f"{before} by ", [ending.by]
        last_line = await mentioning(self._platform, place.room, users, before, after)
        if not post.text:
            return last_line
        return joined(self._platform, Piece(post.text, post.plain), last_line) or last_line

    async def _store(self, post: OpenPost) -> None:
        self._posts[post.key] = post
        await self._table.put(post, post.key)

    async def _forget(self, post: OpenPost) -> None:
        await self._table.remove(post.key)
        self._posts.pop(post.key, None)


class Marks:
    """Keeps one reaction on each message, which shows where the message stands."""

    def __init__(
        self, platform: Platform, tables: Tables, rooms: Rooms, queue: IndicatorQueue
    ) -> None:
        self._platform = platform
        self._tables = tables
        self._rooms = rooms
        self._queue = queue
        self._wanted: dict[tuple[str, str], Mark] = {}

    async def catch_up(self, agent: Harness) -> None:
        """Correct the reactions whose messages have moved on while no events were followed."""
        for shown in await self._tables.marks.values():
            if receipt := await agent.receipt(shown.session, shown.id):
                await self.show(receipt.snapshot())
            else:
                await self._tables.marks.remove(shown.session, shown.id)

    async def show(self, receipt: events.ReceiptChanged) -> None:
        """Have the reaction on the message of `receipt` follow its state."""
        key, mark = (receipt.session, receipt.id), _mark_of(receipt)
        if self._wanted.get(key) is mark:
            return
        session = await self._tables.sessions.get(receipt.session)
        if session is None:
            return
        place, message_id = await self._rooms.origin(session.place, receipt.id)
        # A button's press and a queued review have receipts too, but no message to react to.
        if not await self._rooms.known_message(place.room, message_id):
            return
        # It is noted before any reaction is made, since a crash can come first.
        if key not in self._wanted and not await self._tables.marks.get(*key):
            await self._tables.marks.put(ShownMarks(*key, ()), *key)
        _remember(self._wanted, key, mark)
        is_final = receipt.state.final
        react = partial(self._react, key, place, message_id, mark, is_final)
        indicator = Indicator("react", place.room, react, is_final=is_final)
        if mark is Mark.WAITING:
            # Most messages wait only for a moment, which is not worth two calls.
            indicator.not_before = anyio.current_time() + 2 * self._platform.sign_gap_s
        self._queue.show(("react", key), indicator)

    async def _react(
        self, key: tuple[str, str], place: Place, message_id: str, mark: Mark, is_final: bool
    ) -> None:
        table = self._tables.marks
        shown = await table.get(*key) or ShownMarks(*key, ())
        stale = [name for name in shown.marks if name != mark.name]
        if not is_final:
            await table.put(ShownMarks(*key, (*stale, mark.name)), *key)
        with suppress(Refused, RoomGone):
            for name in stale:
                await self._platform.react(place, message_id, mark, Mark[name])
            if not stale:
                await self._platform.react(place, message_id, mark, None)
        if is_final:
            await table.remove(*key)
        elif stale:
            await table.put(ShownMarks(*key, (mark.name,)), *key)


def _mark_of(receipt: events.ReceiptChanged) -> Mark:
    if receipt.state is State.HANDLED and (receipt.reply or "").startswith(REFUSAL):
        return Mark.UNANSWERED
    return _MARKS.get(receipt.state, Mark.UNANSWERED)


@dataclass
class _RunProgress:
    id: str
    session: str
    home: Place
    began: float
    """Unix time."""
    lines: dict[str, str] = field(default_factory=dict)
    """The latest line about its plan, its commentary and its tools."""
    requests: dict[str, str] = field(default_factory=dict)
    """By the id of each open request, what it waits for."""
    left_running: list[str] = field(default_factory=list)
    has_ended: bool = False
    changed: Signal = field(default_factory=Signal)
    """It has ended, or has begun or ceased to wait for a person."""
    message_id: str | None = None
    message_place: Place | None = None
    shown: str = ""
    edits: int = 0

    @property
    def text(self) -> str:
        if self.requests:
            return f"{next(iter(self.requests.values()))}…"
        return "\n".join(["Working…", *map(_one_line, self.lines.values())])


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
        self._marks = Marks(platform, tables, rooms, indicator_queue)
        self.open_posts = OpenPosts(platform, tables, rooms, indicator_queue)

    def notify(self, home: Place, key: str, text: str) -> None:
        """Say `text` in a conversation, once for each `key`. Unlike a post, a crash loses it."""
        place = self._rooms.current(home)
        for message in compose(self._platform, key, [Block(text)]):
            send = partial(self._platform.send, place, message)
            self._indicator_queue.show(
                message.key, Indicator("send", place.room, send, is_notice=True)
            )

    async def follow(self, agent: Harness, subscribed: anyio.Event) -> None:
        """Show `agent`'s events until it closes. `subscribed` is set once none can be missed."""
        self._runs.clear()
        async with agent.events() as stream, background() as self._tasks:
            self._following_since = time.time()
            left_open = await self.open_posts.load()
            subscribed.set()
            for post in left_open:
                await self._resume_or_close(agent, post)
            await self._marks.catch_up(agent)
            async for event in stream:
                if event.seq is not None:
                    await self._show(event)

    async def catch_up(self, agent: Harness, post: Post) -> None:
        """React to the outcomes of `post`'s messages, if they came before `follow` began."""
        if post.at >= self._following_since:
            return
        for message_id in post.messages:
            receipt = await agent.receipt(post.session, message_id)
            if receipt and receipt.state.final:
                await self._marks.show(receipt.snapshot())

    async def _resume_or_close(self, agent: Harness, post: OpenPost) -> None:
        status = await agent.status(post.session)
        if post.run_began is None:
            if all(each.request_id != post.subject for each in status.approvals):
                self.open_posts.close(post.subject, "Closed: the agent no longer waits for it.")
        elif status.run != post.subject:
            self.open_posts.close(post.subject, "No longer running.")
        elif run := await self._begin(post.session, post.subject, post.run_began):
            run.message_id, run.message_place = post.message_id, post.place
            run.requests = {each.request_id: waiting_for(each) for each in status.approvals}

    async def _show(self, event: Event) -> None:
        run = self._runs.get(event.session)
        match event:
            case events.ReceiptChanged() if event.route and event.route.channel == self._name:
                await self._marks.show(event)
            case events.ApprovalRequested() if run:
                run.requests[event.request_id] = waiting_for(event)
                run.changed.notify()
            case events.ApprovalResolved():
                self.open_posts.close(event.request_id, wording.of_resolution(event), event.by)
                if run and run.requests.pop(event.request_id, None):
                    run.changed.notify()
            case events.RunStarted() if event.run:
                await self._begin(event.session, event.run, event.at or time.time())
            case events.RunEnded() if run:
                self._end(run, event)
            case events.PlanUpdated() if run:
                done = sum(step.status == "completed" for step in event.steps)
                run.lines["plan"] = f"{done} of {len(event.steps)} steps are done."
            case events.Commentary() if run:
                run.lines["commentary"] = event.text
            case events.ToolStarted() if run:
                run.lines["tool"] = f"{event.name}: {event.detail}"
            case events.ToolEnded(status="left_running") if run:
                run.left_running.append(event.detail[:_LINE_CHARS] or event.name)

    async def _begin(self, session_key: str, run_id: str, began: float) -> _RunProgress | None:
        if session_key in self._runs and self._runs[session_key].id == run_id:
            return self._runs[session_key]
        session = await self._tables.sessions.get(session_key)
        if session is None:
            return None
        run = self._runs[session_key] = _RunProgress(run_id, session_key, session.place, began)
        self._tasks.start_soon(self._keep_progress, run)
        if self._platform.typing_s:
            self._tasks.start_soon(self._keep_typing, run, self._platform.typing_s)
        return run

    def _end(self, run: _RunProgress, ended: events.RunEnded) -> None:
        took = duration((ended.at or time.time()) - run.began)
        ending = f"{wording.RUN_ENDINGS[ended.status]} after {took}."
        if run.left_running:
            ending += f" Left running: {_one_line(', '.join(run.left_running))}"
        self.open_posts.close(run.id, ending)
        run.has_ended = True
        run.changed.notify()
        del self._runs[run.session]

    async def _keep_typing(self, run: _RunProgress, every_s: float) -> None:
        def show(active: bool) -> None:
            place = self._rooms.current(run.home)
            call = partial(self._platform.typing, place, active)
            self._indicator_queue.show(("typing", place), Indicator("typing", place.room, call))

        while not run.has_ended:
            show(not run.requests)
            with anyio.move_on_after(math.inf if run.requests else every_s):
                await run.changed.wait()
        # Typing may show in the whole room, where another thread's run may still go on.
        ids = self._rooms.ids(run.home.room)
        if not any(other.home.room in ids for other in self._runs.values()):
            show(False)

    async def _keep_progress(self, run: _RunProgress) -> None:
        while not run.has_ended:
            with anyio.move_on_after(self._progress_s) as pause:
                await run.changed.wait()
            place = self._rooms.current(run.home)
            indicator = Indicator("edit", place.room, partial(self._write_progress, run, place))
            if run.message_id is None:
                indicator.method = "send"
            if pause.cancelled_caught or run.message_id:
                self._indicator_queue.show(("progress", run.id), indicator)

    async def _write_progress(self, run: _RunProgress, place: Place) -> None:
        if run.message_place and self._rooms.locate(run.message_place).room != place.room:
            run.message_id = None  # It was left behind when the room moved.
        text = run.text
        if run.has_ended or (run.message_id and text == run.shown):
            return
        if run.message_id:
            [edit, *_] = compose(self._platform, f"{run.id} {run.edits} {text}", [Block(text)])
            await self._platform.edit(place, run.message_id, edit)
            run.edits += 1
        elif not run.requests:  # A request's own post says what the run waits for.
            [message, *_] = compose(self._platform, f"{run.id} {place.room}", [Block(text)])
            post = OpenPost(message.key, run.session, run.id, place, run_began=run.began)
            run.message_id = await self.open_posts.send(post, message)
            run.message_place = place
            await self._rooms.note_sent(run.home, place, run.message_id)
        run.shown = text


def waiting_for(request: events.ApprovalRequested) -> str:
    """Say what `request` waits for, as the start of a sentence."""
    if request.questions:
        return "Waiting for an answer"
    return "Waiting for approval"


def _remember(recent: dict[Key, Value], key: Key, value: Value) -> None:
    recent[key] = value
    if len(recent) > MAX_WAITING:
        del recent[next(iter(recent))]


def _one_line(text: str) -> str:
    return " ".join(text[:_LINE_CHARS].split())


def duration(length_s: float) -> str:
    """Put a length of time as people say it, such as `2 min 5 s`."""
    minutes, seconds = divmod(max(0, round(length_s)), 60)
    hours, minutes = divmod(minutes, 60)
    parts = [(hours, "h"), (minutes, "min"), (seconds, "s")]
    return " ".join(f"{count} {unit}" for count, unit in parts if count) or "0 s"
