"""Where each of a session's unsettled messages is, and the moves between those places.

A message is in exactly one place: it waits, or it is delivered. It keeps its `order` throughout,
so one that comes back is still ahead of later ones. Every change is noted in `changed`, so that
none can miss the store. This module never decides when to move a message.
"""

from collections.abc import Callable, Iterable

from harness.queue import batching
from harness.queue.delivered import Delivered
from harness.queue.effects import Handover
from harness.queue.entry import Entry, Overflow
from harness.queue.message import Kind, Message, Outcome
from harness.queue.model import Delivery, Fallback, State, Via
from harness.queue.settings import Mode
from harness.queue.transitions import Evidence, Move, Presence, Stage
from harness.queue.waiting import Waiting

UNSEEN_PER_CAP = 5
MAX_PREVIEWS = 100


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
        """Each of these must then be settled, requeued or kept."""
        entries = list(self.delivered)
        self.delivered = Delivered()
        self.note(entries)
        return entries

    def keep(self, entries: list[Entry], fallback: Fallback | None) -> None:
        """What is in the history stays delivered, so that no second copy is sent."""
        returning = []
        for entry in entries:
            if entry.stage is Stage.ENTERED and not entry.own_run:
                self.delivered.add(entry)
            else:
                returning.append(entry)
        self.requeue(returning, fallback)

    def owe_second_run(self, entry: Entry) -> None:
        entry.learn(Evidence.READ)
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
