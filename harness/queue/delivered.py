"""The messages that the runtime has been given, and how far each has got.

The messages of one delivery always move together, since they enter the history together or not at
all. Each method that changes entries returns those that it changed.
"""

from collections.abc import Collection, Iterator

from harness.queue.entry import Entry
from harness.queue.transitions import UNENTERED_STAGES, Evidence, Move, Stage


class Delivered:
    def __init__(self) -> None:
        self.deliveries: dict[str, list[Entry]] = {}
        self.unseen: dict[str, Entry] = {}
        self.awaiting_output = 0
        """How many have entered the history since the model last produced output."""
        self._unanswered: list[Entry] = []
        self._answered: list[Entry] = []

    def __bool__(self) -> bool:
        return bool(self.deliveries)

    def __iter__(self) -> Iterator[Entry]:
        for entries in self.deliveries.values():
            yield from entries

    def add(self, entry: Entry) -> None:
        assert entry.delivery
        self.deliveries.setdefault(entry.delivery, []).append(entry)
        if entry.stage is not Stage.SEEN:
            self.unseen[entry.id] = entry
        elif entry.reply is None:
            self._unanswered.append(entry)
        else:
            self._answered.append(entry)
        if entry.stage is Stage.ENTERED:
            self.awaiting_output += 1

    def mark_accepted(self, delivery_id: str) -> list[Entry]:
        return self._move(delivery_id, Move.ACCEPT)

    def mark_entered(self, delivery_id: str) -> list[Entry]:
        entered = self._move(delivery_id, Move.ENTER)
        self.awaiting_output += len(entered)
        for entry in entered:
            entry.learn(Evidence.FOUND)
        return entered

    def mark_missing(self, delivery_id: str) -> list[Entry]:
        self.awaiting_output -= len(self._move(delivery_id, Move.RECHECK))
        entries = self.deliveries.get(delivery_id, [])
        for entry in entries:
            entry.learn(Evidence.NOT_FOUND)
            if entry.stage is not Stage.SEEN and not entry.withdrawn:
                entry.redelivered = True
        return entries

    def mark_doubtful(self, delivery_id: str) -> list[Entry]:
        entries = self.deliveries.get(delivery_id, ())
        unentered = [entry for entry in entries if entry.stage in UNENTERED_STAGES]
        for entry in unentered:
            entry.learn(Evidence.CRASH)
            if not entry.withdrawn:
                entry.redelivered = True
        return unentered

    def mark_seen(self, only: Collection[str] | None) -> list[Entry]:
        seen = [entry for entry in self.unseen.values() if entry.can(Move.SEE)]
        if only is not None:
            seen = [entry for entry in seen if entry.delivery in only]
        for entry in seen:
            entry.move(Move.SEE)
            del self.unseen[entry.id]
        self._unanswered += seen
        self.awaiting_output -= len(seen)
        return seen

    @property
    def unanswered(self) -> list[Entry]:
        return self._unanswered

    def answer(self, text: str) -> list[Entry]:
        """A reply answers what was seen since the last one, or else the same messages again."""
        if self._unanswered:
            self._answered, self._unanswered = self._unanswered, []
        for entry in self._answered:
            entry.reply = text
        return self._answered

    def take_back(self, delivery_id: str) -> list[Entry]:
        """Remove a delivery that has not entered the history."""
        entries = self.deliveries.get(delivery_id, [])
        if not entries or entries[0].stage not in UNENTERED_STAGES:
            return []
        for entry in self.deliveries.pop(delivery_id):
            del self.unseen[entry.id]
        return entries

    def _move(self, delivery_id: str, move: Move) -> list[Entry]:
        """Facts may be reported out of order, and one that comes too late changes nothing."""
        moved = [entry for entry in self.deliveries.get(delivery_id, ()) if entry.can(move)]
        for entry in moved:
            entry.move(move)
        return moved
