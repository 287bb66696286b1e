"""Incoming events that cannot be submitted at once, stored until they can.

An event waits here for the rest of its send, for a download, or for its room's missed messages.
Since it is stored, the product can be acknowledged meanwhile, and a crash loses nothing. Each room
is worked off in order by a task of its own, so no room waits for another.

A client may turn one send into several messages: an album, a long paste, a forward with its
comment. Those *parts* leave the backlog together.
"""

import json
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import TypeAlias

import anyio
import msgspec

from harness import Harness
from harness.connectors.command_prefixes import as_command, is_stop_word, message_within
from harness.connectors.lifecycle import supervise
from harness.connectors.platform import FORWARDED, Deletion, Edit, Message, Platform
from harness.connectors.rooms import Rooms
from protocol.tasks import Signal, background

Storable: TypeAlias = Message | Edit | Deletion
Handler: TypeAlias = Callable[[Sequence[Storable]], Awaitable[None]]

_MAX_IN_ROOM = 1000
_MAX_IN_ALL = 10_000
_MAX_PARTS = 100
_PIECE_BYTES = 60_000
"""A note has 64 KiB at most, so a long event takes several."""
_APART_S = 3
"""By the product's clock, the longest time between two parts that share no album id."""
RESTORED_S = 5
"""How long after connecting a send waits for the parts that came while the bot was away."""
_KINDS: dict[str, type[Storable]] = {"Message": Message, "Edit": Edit, "Deletion": Deletion}


def room_of(incoming: Storable) -> str:
    return incoming.place.room if isinstance(incoming, Message) else incoming.room


def is_bare_command(text: str) -> bool:
    """Whether `text` is a stop word, or a command that carries no message for the model."""
    command = as_command(text)
    if command is None:
        return is_stop_word(text)
    return message_within(command) == command


def is_control(message: Message) -> bool:
    """Whether `message` is for the harness itself, and so waits for no part and no file."""
    return not (message.files or message.forwarded) and is_bare_command(message.text)


def has_forward(message: Message) -> bool:
    return any(quote.source == FORWARDED for quote in message.quotes)


def next_part_s(platform: Platform, message: Message) -> float:
    """Return how long to wait for a further part of the send that `message` belongs to."""
    if is_control(message):
        return 0
    if message.album or message.joint is not None or (message.files and platform.splits_uploads):
        return platform.part_s
    return platform.comment_s


def _is_next_part(platform: Platform, parts: Sequence[Message], later: Message) -> bool:
    last = parts[-1]
    if later.album and later.album == last.album:
        return True
    if is_control(last) or is_control(later) or abs(later.sent_at - last.sent_at) > _APART_S:
        return False
    if has_forward(later):
        return platform.comment_s > 0
    # A send has one comment or caption at most, which may come last.
    if (last.files and platform.splits_uploads) or (has_forward(last) and platform.comment_s):
        return not (later.text and any(part.text for part in parts))
    return last.joint is not None and not later.files


def join(parts: Sequence[Message]) -> Message:
    """Return the one message that `parts` were sent as. It has the id of the first."""
    text, joint = "", ""
    for part in parts:
        if part.text:
            text += joint + part.text
            joint = "\n" if part.joint is None else part.joint
    return replace(
        parts[0],
        text=text,
        addressed=any(part.addressed for part in parts),
        files=tuple(file for part in parts for file in part.files),
        # Each part repeats what the send replies to.
        quotes=tuple(dict.fromkeys(quote for part in parts for quote in part.quotes)),
        mentions=tuple(dict.fromkeys(user for part in parts for user in part.mentions)),
        unread=tuple(each for part in parts for each in part.unread),
    )


@dataclass(eq=False)
class _Entry:
    incoming: Storable
    keys: list[str]
    """Of the notes that hold it."""
    came_at: float
    is_held: bool = False
    """It came while its room's missed messages were being read, and goes after them."""


class Backlog:
    """The waiting events of the connector `name`. Call `load` first."""

    def __init__(self, agent: Harness, name: str, platform: Platform, rooms: Rooms) -> None:
        self._name = name
        self._moves = rooms
        self._platform = platform
        self._notes = agent.notes(f"midturn.connector.{name}.backlog")
        self._rooms: dict[str, list[_Entry]] = {}
        self._held_until: dict[str, float] = {}
        self._last_number = 0
        self._changed = Signal()

    async def load(self) -> None:
        """Read what is stored. A key is the event's number, and then that of the piece."""
        notes = await self._notes.items()
        for number, group in groupby(sorted(notes), lambda key: int(key.partition(".")[0])):
            keys, self._last_number = list(group), number
            if not keys[0].endswith(".0000"):
                await self._erase(keys)  # A crash came while it was being written or erased.
                continue
            kind, fields = json.loads(b"".join(notes[key] for key in keys))
            incoming = msgspec.convert(fields, _KINDS[kind])
            self._rooms.setdefault(room_of(incoming), []).append(_Entry(incoming, keys, 0))

    def waiting(self, room: str) -> list[Storable]:
        """Return what waits in `room`, or is being handled."""
        return [entry.incoming for entry in self._rooms.get(room, ())]

    def concerns(self, room: str, message_id: str) -> bool:
        """Whether that message waits, or a change of it."""
        return any(
            message_id == (each.id if isinstance(each, Message) else each.message_id)
            for other in self._moves.ids(room)
            for each in self.waiting(other)
        )

    def hold(self, room: str, seconds: float) -> None:
        """For that long, keep what comes in `room` behind the messages that were missed."""
        self._held_until[room] = anyio.current_time() + seconds
        self._changed.notify()

    def has_queue(self, room: str, *, missed: bool) -> bool:
        """Whether an event in `room` would have to wait for others."""
        if self._under_other_ids(room):
            return True
        if missed:
            return any(not entry.is_held for entry in self._rooms.get(room, ()))
        return room in self._rooms or self._is_held(room)

    def _under_other_ids(self, room: str) -> list[_Entry]:
        """Return the first entry under each other id that `room` has had."""
        others = (self._rooms.get(each) for each in self._moves.ids(room) if each != room)
        return [entries[0] for entries in others if entries]

    def _is_held(self, room: str) -> bool:
        return self._held_until.get(room, -math.inf) > anyio.current_time()

    async def add(self, incoming: Storable, *, missed: bool) -> None:
        """Store `incoming`. While the backlog is full, wait."""
        room = room_of(incoming)
        if isinstance(incoming, Message) and any(
            isinstance(each, Message) and each.id == incoming.id for each in self.waiting(room)
        ):
            return
        await self._changed.until(partial(self._has_space, room))
        entry = _Entry(incoming, await self._write(incoming), anyio.current_time())
        entries = self._rooms.setdefault(room, [])
        if missed:
            first_held = (at for at, each in enumerate(entries) if each.is_held)
            entries.insert(next(first_held, len(entries)), entry)
        else:
            entry.is_held = self._is_held(room)
            entries.append(entry)
        self._changed.notify()

    def _has_space(self, room: str) -> bool:
        in_all = sum(map(len, self._rooms.values()))
        return in_all < _MAX_IN_ALL and len(self._rooms.get(room, ())) < _MAX_IN_ROOM

    async def _write(self, incoming: Storable) -> list[str]:
        """The first piece is written last and erased first, so it stands for the whole."""
        self._last_number += 1
        # Unlike msgspec, the json module can write half a surrogate pair.
        data = json.dumps([type(incoming).__name__, msgspec.to_builtins(incoming)]).encode()
        pieces = {
            f"{self._last_number:020}.{number:04}": data[start : start + _PIECE_BYTES]
            for number, start in enumerate(range(0, len(data), _PIECE_BYTES))
        }
        for key in reversed(pieces):
            await self._notes.put(key, pieces[key])
        return list(pieces)

    async def _erase(self, keys: Sequence[str]) -> None:
        for key in keys:
            await self._notes.remove(key)

    async def run(self, handle: Handler) -> None:
        """Give `handle` each change, and the parts of each send, until cancelled.

        After an error or a crash, it gets them again.
        """
        working: set[str] = set()

        async def work_off(room: str) -> None:
            await supervise(self._name, partial(self._work_off, room, handle))
            if room not in self._rooms:  # Otherwise the harness has closed.
                working.remove(room)

        for entries in self._rooms.values():
            for entry in entries:
                entry.came_at = anyio.current_time() + RESTORED_S
        async with background() as tasks:
            while True:
                for room in self._rooms.keys() - working:
                    working.add(room)
                    tasks.start_soon(work_off, room)
                await self._changed.wait()

    async def _work_off(self, room: str, handle: Handler) -> None:
        while entries := self._rooms.get(room):
            await self._moves.check(room)
            due, due_at = self._first_send(entries)
            # What came before the room's id changed goes first.
            if any(each.keys < entries[0].keys for each in self._under_other_ids(room)):
                due_at = math.inf
            if due_at > anyio.current_time():
                with anyio.CancelScope(deadline=due_at):
                    await self._changed.wait()
                continue
            if amended := _amended([entry.incoming for entry in due], self.waiting(room)):
                await handle(amended)
            for entry in due:
                await self._erase(entry.keys)
                entries.remove(entry)
            if not entries:
                del self._rooms[room]
            self._changed.notify()

    def _first_send(self, entries: list[_Entry]) -> tuple[list[_Entry], float]:
        """Return the first entry with its further parts, and when to stop waiting for more."""
        first = entries[0].incoming
        held_until = self._held_until.get(room_of(first), -math.inf)
        if entries[0].is_held and held_until > anyio.current_time():
            return [], held_until
        if not isinstance(first, Message):
            return entries[:1], -math.inf
        due, parts = entries[:1], [first]
        for entry in entries[1:]:
            later = entry.incoming
            if not isinstance(later, Message):
                continue
            if (later.sender, later.place) != (first.sender, first.place):
                continue
            if len(parts) == _MAX_PARTS or not _is_next_part(self._platform, parts, later):
                return due, -math.inf
            due.append(entry)
            parts.append(later)
        wait_s = next_part_s(self._platform, parts[-1])
        if not wait_s:
            return due, -math.inf
        return due, max(due[-1].came_at + wait_s, held_until)


def _amended(due: list[Storable], waiting: list[Storable]) -> list[Storable]:
    """Apply the edits and deletions that wait behind these messages, before it is too late."""
    parts = {(each.id, each.sender): each for each in due if isinstance(each, Message)}
    if not parts:
        return due
    for change in waiting:
        if isinstance(change, Message) or (key := (change.message_id, change.sender)) not in parts:
            continue
        if isinstance(change, Edit):
            parts[key] = replace(parts[key], text=change.text)
        else:
            del parts[key]
    return list(parts.values())
