"""What Midturn stores about a thread beside Codex, as typed records in the session's transcript.

A record is one line of JSON that names its type. That of a rollout's piece is followed by the
piece. The last record of any other type counts, and all of them go when the session leaves its
thread.
"""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from harness.queue.model import Route
from harness.runtimes.contract import Run

UNKNOWN = "unknown"
_DIGEST_CHARS = 12
_MAX_CALLS = 256
PUT_BACK = "[midturn] What follows was said in the turn "


class Bookmark(Struct, frozen=True, omit_defaults=True):
    """How far a thread's replies have been published, so that a gap neither loses nor repeats one.

    Every reply of the turns before `turn` has been published, and none of the turns after it.
    """

    turn: str | None
    """`None` stands before the thread's first turn."""
    closed: tuple[str, ...] | None = ()
    """A digest of each message of `turn` that has been published, or `None` if all have.

    Ids would not do: in a thread that an old Codex began, stored messages are numbered afresh.
    """

    def with_message(self, text: str) -> "Bookmark":
        if self.closed is None:
            return self
        return Bookmark(self.turn, (*self.closed, digest_of(text)))


def after_turn(turn: str | None) -> Bookmark:
    return Bookmark(turn, closed=None)


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:_DIGEST_CHARS]


class ThreadBookmark(Struct, frozen=True, omit_defaults=True, tag="codex.bookmark"):
    """It is stored only while a remote turn could reply with no client connected.

    An older one would make the next recovery publish all that other clients have done since.
    """

    thread: str
    """A fork copies the transcript, and must not take the bookmark for its own."""
    bookmark: Bookmark | None
    routes: tuple[Route, ...] = ()
    """Those of the run that stored it. A later run publishes the missed replies there."""
    calls: tuple[str, ...] = ()
    """The latest calls of host tools that have begun. Codex asks the next host for an open one."""
    background: tuple[str, ...] = ()
    """The ids of the commands that earlier runs had left running, which an interrupt spares."""
    goal: str | None = None
    """The objective that Codex showed last. If it has another after a gap, that is the newer."""
    unconfirmed: tuple[str, ...] = ()
    """In place of a bookmark, the deliveries of a run that gave up before Codex named its turn."""


class Briefing(Struct, frozen=True, tag="codex.briefing"):
    """What a thread has been given. Codex tells of neither part afterwards."""

    instructions: str = ""
    """A digest of those that the model was told last, or `UNKNOWN`. Empty for the runtime's own."""
    tools: tuple[str, ...] | None = None
    """`None` if it was offered all host tools that there were."""
    has_own_agents_md: bool = False
    """Midturn has given the model an AGENTS.md other than the one that Codex had read."""
    has_planned: bool = False
    """The thread has been in plan mode. A fork or an undo may end inside that part of it."""
    begins_with_put_back: bool = False
    """It has messages before its first turn, so a copy of it with no turn is not empty."""


class RemovedTurn(NamedTuple):
    """Where a turn stood until an unanswered message was taken out.

    Turns' ids grow with time. So the conversation before it is all that `thread` has before its
    first turn with that id or a later one. A thread that is left for a copy still has the turn.
    """

    thread: str
    turn: str

    @property
    def mark(self) -> str:
        return f"{self.thread}/{self.turn}"


def removed_turn(mark: str | None) -> RemovedTurn | None:
    """Any other mark is the id of a turn."""
    if mark and "/" in mark:
        return RemovedTurn(*mark.split("/", 1))
    return None


def put_back_heading(turn: str) -> dict[str, Any]:
    """What is put back has no turn of its own. This shows in a rollout where that turn began."""
    content = [{"type": "input_text", "text": PUT_BACK + turn}]
    return {"type": "message", "role": "developer", "content": content}


class RolloutPiece(Struct, frozen=True, tag="codex.rollout"):
    """The pieces in their order make up a whole rollout. They are cut anywhere, so a crash can
    leave half a line at the end."""

    format: int = 1


Record: TypeAlias = ThreadBookmark | Briefing | RolloutPiece

_decode = msgspec.json.Decoder(Record).decode


def encode(record: Record, data: bytes = b"") -> bytes:
    line = msgspec.json.encode(record)
    if data:
        return b"%s\n%s" % (line, data)
    return line


def decode(item: bytes) -> tuple[Record | None, bytes]:
    """The record is `None` for an item that another runtime has written."""
    line, _, data = item.partition(b"\n")
    try:
        return _decode(line), data
    except (msgspec.DecodeError, UnicodeError):
        return None, b""


def last_briefing(items: Iterable[bytes]) -> Briefing | None:
    briefing = None
    for record, _ in map(decode, items):
        if isinstance(record, Briefing):
            briefing = record
    return briefing


def for_fork(items: Iterable[bytes], *, is_cut: bool) -> list[bytes]:
    """The records that a fork takes along, beside any rollout."""
    briefing = last_briefing(items)
    if is_cut:
        briefing = after_cut(briefing)
    if briefing is None:
        return []
    return [encode(briefing)]


def after_cut(briefing: Briefing | None) -> Briefing | None:
    """The latest instructions may have stood in the part of the history that is cut off."""
    return briefing and replace(briefing, instructions=UNKNOWN)


class Records:
    """One run's access to its session's records, and the order in which its reports are stored.

    Here a report is passed on at once. `travel.RolloutCopier` holds it back until the rollout that
    bears it out has been stored.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self.text = run.text
        self._is_loaded = False
        self._briefing: Briefing | None = None
        self._bookmark: Bookmark | None = None
        self._calls: tuple[str, ...] = ()
        self.bookmark_routes: tuple[Route, ...] = ()
        self.background: tuple[str, ...] = ()
        """It is stored with the next bookmark."""
        self._goal: str | None = None
        self._unconfirmed: tuple[str, ...] = ()

    async def briefing(self) -> Briefing | None:
        await self._load()
        return self._briefing

    async def bookmark(self) -> Bookmark | None:
        await self._load()
        return self._bookmark

    async def last_goal(self) -> str | None:
        await self._load()
        return self._goal

    async def unconfirmed(self) -> tuple[str, ...]:
        await self._load()
        return self._unconfirmed

    async def save_briefing(self, briefing: Briefing | None) -> None:
        await self._load()
        if briefing != self._briefing:
            self._briefing = briefing
            self._write()
            await self.flush()

    def save_bookmark(self, bookmark: Bookmark | None) -> None:
        """It does not wait, so it is in one commit with the replies that it counts."""
        assert self._is_loaded
        if bookmark is not self._bookmark and self.run.thread:
            self._bookmark, self.bookmark_routes = bookmark, self.run.routes()
            self._unconfirmed = ()
            self._write()

    def forget_bookmark(self) -> None:
        self._bookmark, self._unconfirmed = None, ()
        self._write()

    def save_goal(self, objective: str) -> None:
        if self._bookmark and objective != self._goal:
            self._goal = objective
            self._write()

    def save_unconfirmed(self, deliveries: Iterable[str]) -> None:
        assert self._is_loaded
        self._unconfirmed, self.bookmark_routes = tuple(deliveries), self.run.routes()
        self._write()

    def begin_call(self, call: str) -> bool:
        """Note a call of a host tool, and return false if it has begun before.

        `Run.invoke` commits the note before the tool starts. A turn with no bookmark needs none,
        since it ends with its host.
        """
        if call in self._calls:
            return False
        if self._bookmark:
            self._calls = (*self._calls, call)[-_MAX_CALLS:]
            self._write()
        return True

    async def bind(self, thread: str | None) -> None:
        """Move the session to this thread: a new one, or a copy of the one that it has."""
        if thread is None:
            self._is_loaded, self._briefing, self._bookmark = True, None, None
            self._goal, self._unconfirmed = None, ()
            self.run.transcript.replace([])
        await self.run.bind(thread)

    def when_stored(self, report: Callable[[], object]) -> None:
        """Call `report` once all that Codex has written so far has been handed to the store."""
        report()

    async def catch_up(self) -> None:
        """Return once all reports so far have been passed on."""

    async def drain(self) -> None:
        """As `catch_up`, and no report is waiting when it returns."""

    async def follow_file(self) -> bool:
        """For when Codex has rewritten the history. Say whether other hosts would see that."""
        return True

    async def flush(self) -> None:
        await self.catch_up()
        await self.run.transcript.flush()

    async def _load(self) -> None:
        if self._is_loaded:
            return
        for record, _ in map(decode, await self.run.transcript.load()):
            if isinstance(record, Briefing):
                self._briefing = record
            elif isinstance(record, ThreadBookmark) and record.thread == self.run.thread:
                self._bookmark, self.bookmark_routes = record.bookmark, record.routes
                self._calls, self.background = record.calls, record.background
                self._goal, self._unconfirmed = record.goal, record.unconfirmed
        self._is_loaded = True

    def _write(self) -> None:
        records: list[Record] = []
        if self.run.thread and (self._bookmark or self._unconfirmed):
            records.append(
                ThreadBookmark(
                    self.run.thread,
                    self._bookmark,
                    self.bookmark_routes,
                    self._calls,
                    self.background,
                    self._goal,
                    self._unconfirmed,
                )
            )
        if self._briefing:
            records.append(self._briefing)
        self.run.transcript.replace([encode(record) for record in records])
