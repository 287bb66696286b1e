"""The messages that wait, in order, with the indexes that keep each step's cost constant."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator

from harness.queue.entry import Entry, Kind
from harness.queue.model import Fallback, Priority, Route


class Waiting:
    def __init__(self) -> None:
        # A plain dict gets slow at finding its first key after many deletions from the front.
        self._all: OrderedDict[str, Entry] = OrderedDict()
        self.steers: OrderedDict[str, Entry] = OrderedDict()
        """Those that may still steer. The rest wait for a later run."""
        self.kinds: Counter[Kind] = Counter()
        self._held_routes: Counter[Route | None] = Counter()
        self._priorities: Counter[Priority] = Counter()

    def __len__(self) -> int:
        return len(self._all)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._all.values())

    def get(self, message_id: str) -> Entry | None:
        return self._all.get(message_id)

    @property
    def first(self) -> Entry | None:
        return next(iter(self), None)

    @property
    def priority(self) -> Priority:
        """The highest that waits, so that urgent work is not stuck behind its own session."""
        return next((p for p in Priority if self._priorities[p]), Priority.BACKGROUND)

    def holds_steer_of(self, route: Route | None) -> bool:
        """Whether a steer of this route has fallen back, and so must not be passed."""
        return route in self._held_routes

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
            for entry in sorted(index.values(), key=lambda entry: entry.order):
                index.move_to_end(entry.id)

    def remove(self, entry: Entry) -> None:
        del self._all[entry.id]
        self.steers.pop(entry.id, None)
        self._count(entry, -1)

    def fall_back(self, fallback: Fallback) -> list[Entry]:
        """Make every steer wait for a later run, and return them."""
        entries = list(self.steers.values())
        self.steers.clear()
        for entry in entries:
            entry.fallback = fallback
            self._held_routes[entry.message.route] += 1
        return entries

    def _count(self, entry: Entry, step: int) -> None:
        self.kinds[entry.kind] += step
        self._priorities[entry.message.priority] += step
        if entry.mode.steers and entry.fallback:
            self._held_routes[entry.message.route] += step
            if not self._held_routes[entry.message.route]:
                del self._held_routes[entry.message.route]
