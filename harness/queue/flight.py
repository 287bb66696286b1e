"""The messages that the runtime has been given, and how far each has got."""

from collections.abc import Collection, Iterable, Iterator

from harness.queue.entry import Entry, Stage


class Flight:
    """Each method that changes entries returns those that it changed."""

    def __init__(self) -> None:
        self.deliveries: dict[str, list[Entry]] = {}
        self.unseen: dict[str, Entry] = {}
        self.has_news = False
        """Something has entered the history since the model last produced output."""
        self._unanswered: list[Entry] = []
        self._answered: list[Entry] = []

    def __bool__(self) -> bool:
        return bool(self.deliveries)

    def __iter__(self) -> Iterator[Entry]:
        return (entry for entries in self.deliveries.values() for entry in entries)

    def add(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            assert entry.delivery
            self.deliveries.setdefault(entry.delivery, []).append(entry)
            if entry.stage is Stage.SEEN:
                (self._unanswered if entry.reply is None else self._answered).append(entry)
            else:
                self.unseen[entry.id] = entry
                self.has_news |= entry.stage is Stage.ENTERED

    def advance(self, delivery_id: str, stage: Stage) -> list[Entry]:
        """Facts may be reported out of order, so a delivery never moves backwards here."""
        moved = [entry for entry in self.deliveries.get(delivery_id, ()) if entry.stage < stage]
        for entry in moved:
            entry.stage = stage
            if stage is Stage.ENTERED:
                entry.in_history = self.has_news = True
        return moved

    def mark_missing(self, delivery_id: str) -> list[Entry]:
        entries = self.deliveries.get(delivery_id, [])
        for entry in entries:
            entry.in_history = entry.second_pass
            if entry.stage is not Stage.SEEN:
                entry.stage = min(entry.stage, Stage.SENT)
                entry.redelivered |= not entry.withdrawn
        return entries

    def mark_seen(self, only: Collection[str] | None) -> list[Entry]:
        entered = [entry for entry in self.unseen.values() if entry.stage is Stage.ENTERED]
        seen = [entry for entry in entered if only is None or entry.delivery in only]
        for entry in seen:
            entry.stage = Stage.SEEN
            del self.unseen[entry.id]
        self._unanswered += seen
        self.has_news = len(seen) < len(entered)
        return seen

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
        if not entries or entries[0].stage >= Stage.ENTERED:
            return []
        for entry in self.deliveries.pop(delivery_id):
            del self.unseen[entry.id]
        return entries
