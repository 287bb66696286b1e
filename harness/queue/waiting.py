"""The messages that wait, in order, with the indexes that keep each step's cost constant."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from harness.queue.entry import Entry
from harness.queue.message import Kind
from harness.queue.model import Fallback, Priority, Route

_Key = TypeVar("_Key")
_PRIORITIES = tuple(Priority)


class Waiting:
    def __init__(self) -> None:
        # A plain dict gets slow at finding its first key after many deletions from the front.
        self._all: OrderedDict[str, Entry] = OrderedDict()
        self.steers: OrderedDict[str, Entry] = OrderedDict()
        """Those that may still steer. The rest wait for a later run."""
        self._kinds: dict[Kind, int] = {}
        self._held_routes: dict[tuple[Route | None, str | None], int] = {}
        self._priorities: dict[Priority, int] = {}

    def __len__(self) -> int:
        return len(self._all)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._all.values())

    def get(self, message_id: str) -> Entry | None:
        return self._all.get(message_id)

    def count(self, kind: Kind) -> int:
        return self._kinds.get(kind, 0)

    @property
    def first(self) -> Entry | None:
        return next(iter(self._all.values()), None)

    @property
    def priority(self) -> Priority:
        """The highest that waits, so that urgent work is not stuck behind its own session."""
        for priority in _PRIORITIES:
            if priority in self._priorities:
                return priority
        return Priority.BACKGROUND

    def holds_steer_like(self, entry: Entry) -> bool:
        """Whether a steer of its route and role has fallen back, and so must not be passed."""
        return (entry.message.route, entry.role) in self._held_routes

    def append(self, entry: Entry) -> None:
        self._all[entry.id] = entry
        if entry.mode.steers and not entry.fallback:
            self.steers[entry.id] = entry
        self._count(entry, 1)

    def put_back(self, entries: Iterable[Entry]) -> None:
        """Add entries in their original places."""
        for entry in entries:
            self.append(entry)
        for index in (self._all, self.steers):
            for entry in sorted(index.values(), key=lambda entry: entry.place):
                index.move_to_end(entry.id)

    def remove(self, entry: Entry) -> None:
        del self._all[entry.id]
        self.steers.pop(entry.id, None)
        self._count(entry, -1)

    def fall_back(
        self, fallback: Fallback, only: Callable[[Entry], bool] | None = None
    ) -> list[Entry]:
        """Make steers wait for a later run, and return them."""
        entries = list(filter(only, self.steers.values()))
        for entry in entries:
            del self.steers[entry.id]
            entry.fallback = fallback
            _add(self._held_routes, (entry.message.route, entry.role), 1)
        return entries

    def steer_again(self) -> list[Entry]:
        """Undo every fallback, and return the steers that had one."""
        fallen = [entry for entry in self if entry.mode.steers and entry.fallback]
        for entry in fallen:
            self.remove(entry)
            entry.fallback = None
        self.put_back(fallen)
        return fallen

    def _count(self, entry: Entry, step: int) -> None:
        _add(self._kinds, entry.message.kind, step)
        _add(self._priorities, entry.message.priority, step)
        if entry.fallback and entry.mode.steers:
            _add(self._held_routes, (entry.message.route, entry.role), step)


def _add(counts: dict[_Key, int], key: _Key, step: int) -> None:
    """A key is there only while its count is above zero."""
    count = counts.pop(key, 0) + step
    if count:
        counts[key] = count
