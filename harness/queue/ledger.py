"""Where each of a session's messages is, and the moves between those places.

The ledger never decides when to move one: that is the machine's work.
"""

from collections.abc import Callable, Iterable

from harness.queue import batching, prompt
from harness.queue.effects import Handover
from harness.queue.entry import Entry, Kind, Message, Reason, Stage
from harness.queue.flight import Flight
from harness.queue.model import Delivery, Fallback, State, Via
from harness.queue.settings import Drop, Mode
from harness.queue.verdicts import Next, Outcome
from harness.queue.waiting import Waiting

UNSEEN_PER_CAP = 5
MAX_PREVIEWS = 100
MAX_WAITING_RESULTS = 1000

_DOUBT = "the runtime had been given it and left no record, so it may stand in the history"


class Ledger:
    def __init__(self, new_id: Callable[[], str], max_chars: int, cap: int) -> None:
        self.waiting = Waiting()
        self.flight = Flight()
        self.summary: Entry | None = None
        self.cap = cap
        self.changed: dict[str, Entry] = {}
        """The entries that have changed since the machine last gave its effects."""
        self._new_id = new_id
        self._max_chars = max_chars

    def held(self) -> list[Entry]:
        """All that waits, the summary included."""
        return [*self.waiting, *filter(None, [self.summary])]

    def room(self) -> int:
        """How many more messages may be sent before the model has seen the last ones."""
        return UNSEEN_PER_CAP * self.cap - len(self.flight.unseen)

    def make_room(self, newcomer: Entry, drop: Drop) -> bool:
        """Apply the cap, and say whether the newcomer may stay."""
        results = self.waiting.kinds[Kind.RESULT]
        is_result = newcomer.kind is Kind.RESULT
        limit = MAX_WAITING_RESULTS if is_result else self.cap
        if (results if is_result else len(self.waiting) - results) < limit:
            return True
        full = Reason("queue_full", f"the queue is full: {limit} are waiting")
        victim = newcomer
        if drop is not Drop.NEW and not is_result:
            victim = next(
                (e for e in self.waiting if e.kind is Kind.CHAT and not e.returned), victim
            )
        if drop is Drop.NEW or victim.kind is not Kind.CHAT:
            self.settle(newcomer, Outcome(State.REJECTED, full))
            return False
        if victim is not newcomer:
            self.waiting.remove(victim)
        self.settle(victim, Outcome(State.DROPPED if drop is Drop.OLD else State.SUMMARIZED, full))
        if drop is Drop.SUMMARIZE:
            self._summarize(victim, 1, (prompt.preview(victim.message),))
        return victim is not newcomer

    def hand_over(self, candidates: Iterable[Entry], via: Via) -> Handover:
        room, summary = max(self.room(), 1), self.summary
        entries, parts = batching.pack(candidates, summary, room, self._max_chars)
        delivery = Delivery(self._new_id(), parts)
        for entry in entries:
            self._unqueue(entry)
            entry.stage, entry.delivery = Stage.SENDING, delivery.id
            if not entry.second_pass:
                entry.via = via
        self.flight.add(self.touch(entries))
        return Handover(delivery, via, tuple(e.id for e in entries if e is not summary))

    def land(
        self, verdict_on: Callable[[Entry], Outcome | Next], fallback: Fallback | None = None
    ) -> None:
        """Apply a verdict to everything in flight."""
        flown, self.flight, returning = self.flight, Flight(), []
        for entry in self.touch(list(flown)):
            verdict = verdict_on(entry)
            if isinstance(verdict, Outcome):
                self.settle(entry, verdict)
            elif verdict is Next.CONTINUE:
                self.flight.add([entry])
            else:
                if verdict is Next.SECOND_PASS:
                    entry.mode, entry.second_pass = Mode.FOLLOWUP, True
                    entry.reply, entry.direct = None, False
                returning.append(entry)
        self.requeue(returning, fallback)

    def requeue(self, entries: list[Entry], fallback: Fallback | None) -> None:
        for entry in self.touch(entries):
            if entry.via is Via.STEER and not entry.second_pass:
                entry.fallback, entry.via = fallback, None
            entry.stage, entry.delivery, entry.returned = Stage.WAITING, None, True
            if entry.kind is Kind.SUMMARY:
                newer, self.summary = self.summary, entry
                if newer:
                    self.settle(newer, Outcome(State.SUMMARIZED))
                    self._summarize(newer, newer.removed, newer.previews)
        if entries:
            self.waiting.put_back(entry for entry in entries if entry.kind is not Kind.SUMMARY)

    def discard(self, entry: Entry, outcome: Outcome) -> None:
        self._unqueue(entry)
        self.settle(entry, outcome)

    def settle(self, entry: Entry, outcome: Outcome) -> None:
        """`cancelled` and `rejected` promise that the model never reads the message."""
        assert entry.outcome is None
        entry.outcome, entry.reason = outcome
        if entry.outcome in (State.CANCELLED, State.REJECTED):
            if entry.in_history or entry.doubted:
                entry.outcome = State.INTERRUPTED
            if entry.doubted and entry.reason and not entry.in_history:
                entry.reason = Reason(entry.reason.code, f"{entry.reason.text}; {_DOUBT}")
        self.touch([entry])

    def touch(self, entries: list[Entry]) -> list[Entry]:
        for entry in entries:
            self.changed[entry.id] = entry
        return entries

    def _summarize(self, source: Entry, count: int, previews: tuple[str, ...]) -> None:
        if self.summary is None:
            like = source.message
            message = Message(
                self._new_id(),
                "",
                like.session,
                route=like.route,
                lane=like.lane,
                kind=Kind.SUMMARY,
            )
            self.summary = Entry(message, source.order, Mode.FOLLOWUP)
        self.summary.removed += count
        self.summary.previews = (self.summary.previews + previews)[-min(self.cap, MAX_PREVIEWS) :]
        self.touch([self.summary])

    def _unqueue(self, entry: Entry) -> None:
        if entry is self.summary:
            self.summary = None
        else:
            self.waiting.remove(entry)
