"""Where each of a session's unsettled messages is, and the moves between those places.

A message is in exactly one place: it waits, or it is delivered. It keeps its `order` throughout,
so one that comes back is still ahead of later ones. Every change is noted in `changed`, so that
none can miss the store. This module never decides when to move a message.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TypeVar

from harness.queue import batching
from harness.queue.effects import Handover
from harness.queue.entry import Entry, Overflow
from harness.queue.message import Kind, Message, Outcome
from harness.queue.model import Delivery, Fallback, Priority, Route, State, Via
from harness.queue.settings import Mode
from harness.queue.transitions import UNENTERED_STAGES, Evidence, Move, Presence, Stage

_Key = TypeVar("_Key")
_PRIORITIES = tuple(Priority)
UNSEEN_PER_CAP = 5
MAX_PREVIEWS = 100


class Waiting:
    """The messages that wait, in order, with the indexes that keep each step's cost constant."""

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
            for entry in sorted(index.values(), key=lambda entry: entry.sort_key):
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


class Delivered:
    """The messages that the runtime has been given, and how far each has got.

    The messages of one delivery always move together, since they enter the history together or not
    at all. Each method that changes entries returns those that it changed.
    """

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
            entry.taken_out = False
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


class Entries:
    def __init__(self, new_id: Callable[[], str], max_chars: int, cap: int) -> None:
        self.waiting = Waiting()
        self.delivered = Delivered()
        self.summaries: dict[str | None, Entry] = {}
        """By role. Each counts against no cap, and leads the next delivery to a run of its role."""
        self.cap = cap
        self.changed: dict[str, Entry] = {}
        self._new_id = new_id
        self._max_chars = max_chars

    def __bool__(self) -> bool:
        return bool(self.waiting or self.delivered or self.summaries)

    def undelivered(self) -> list[Entry]:
        return [*self.waiting, *self.summaries.values()]

    def editable(self, message_id: str) -> Entry | None:
        """The message, if it waits and no copy of its text can be in the history."""
        entry = self.waiting.get(message_id)
        if entry and entry.presence is Presence.ABSENT:
            return entry
        return None

    def room(self) -> int:
        """How many more messages may be sent before the model has seen the last ones."""
        return UNSEEN_PER_CAP * self.cap - len(self.delivered.unseen)

    def note(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self.changed[entry.message.id] = entry

    def hand_over(self, candidates: Iterable[Entry], via: Via, role: str | None) -> Handover:
        """Deliver as many of the candidates as fit, to a run of that role."""
        summary = self.summaries.get(role)
        batch = batching.pack(candidates, summary, max(self.room(), 1), self._max_chars)
        delivery = Delivery(self._new_id(), batch.parts)
        for entry in batch.entries:
            self._unqueue(entry)
            entry.move(Move.SEND)
            entry.delivery = delivery.id
            # A receipt goes on saying that it steered, also during its second run.
            if entry.presence is not Presence.READ:
                entry.via = via
            self.delivered.add(entry)
        self.note(batch.entries)
        ids = tuple(entry.id for entry in batch.entries if entry.kind is not Kind.SUMMARY)
        return Handover(delivery, via, ids)

    def take_all_back(self) -> list[Entry]:
        """Remove every delivered message. Each must then be settled, requeued or kept."""
        entries = list(self.delivered)
        self.delivered = Delivered()
        self.note(entries)
        return entries

    def keep(self, entries: list[Entry], fallback: Fallback | None) -> None:
        """What is in the history stays delivered, so that no second copy is sent."""
        returning = []
        for entry in entries:
            if entry.can_be_continued:
                self.delivered.add(entry)
            else:
                returning.append(entry)
        self.requeue(returning, fallback)

    def owe_second_run(self, entry: Entry) -> None:
        entry.learn(Evidence.READ)
        entry.was_answered |= entry.reply is not None
        entry.mode, entry.opens_via, entry.reply = Mode.FOLLOWUP, Via.FOLLOWUP, None

    def requeue(
        self, entries: list[Entry], fallback: Fallback | None, move: Move = Move.RETURN
    ) -> None:
        if not entries:
            return
        self.note(entries)
        for entry in entries:
            if entry.via is Via.STEER and entry.presence is not Presence.READ:
                entry.fallback, entry.via = fallback, None
            entry.move(move)
            entry.delivery = None
            if entry.presence is not Presence.READ:
                entry.run = entry.mark = None
            if entry.kind is Kind.SUMMARY:
                self._requeue_summary(entry)
        self.waiting.put_back(entry for entry in entries if entry.kind is not Kind.SUMMARY)

    def discard(self, entry: Entry, outcome: Outcome) -> None:
        """Settle a message that waits."""
        self._unqueue(entry)
        self.settle(entry, outcome)

    def settle(self, entry: Entry, outcome: Outcome) -> None:
        entry.settle(outcome)
        self.changed[entry.id] = entry

    def summarize(self, source: Entry, overflow: Overflow) -> None:
        """Add to the summary, or begin one in the place of `source`."""
        summary = self.summaries.get(source.role)
        if summary is None:
            like = source.message
            message = Message(
                self._new_id(),
                "",
                like.session,
                route=like.route,
                lane=like.lane,
                kind=Kind.SUMMARY,
                role=like.role,
            )
            summary = self.summaries[like.role] = Entry(message, source.order, Mode.FOLLOWUP)
        earlier = summary.overflow or Overflow(0, ())
        previews = (earlier.previews + overflow.previews)[-min(self.cap, MAX_PREVIEWS) :]
        summary.overflow = Overflow(earlier.count + overflow.count, previews)
        self.note([summary])

    def _requeue_summary(self, summary: Entry) -> None:
        newer = self.summaries.get(summary.role)
        self.summaries[summary.role] = summary
        if newer and newer.overflow:
            self.settle(newer, Outcome(State.SUMMARIZED))
            self.summarize(newer, newer.overflow)

    def _unqueue(self, entry: Entry) -> None:
        if entry.kind is Kind.SUMMARY:
            del self.summaries[entry.role]
        else:
            self.waiting.remove(entry)
