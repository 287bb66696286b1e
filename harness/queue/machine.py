"""One session's queue: `(state, input, now) -> effects`.

Inputs are methods that state a fact. After any of them, `advance(now)` decides what follows and
returns the effects. It also sets two standing orders: `timer_at`, when to call it again, and
`slot`, the lane that the next run waits for. `start` says that the slot was granted.

A message is in exactly one place:

    Waiting --start, steer, take--> Flight --run ends--> an outcome
       ^                              |  `--entered, unseen--> stays, for a continuation
       `---refused, lost, backlog-----'

It keeps its `order` throughout, so one that comes back is still ahead of later ones.
`Ledger` makes those moves, `batching` decides who travels together, and `verdicts` what the
end of a run means for each.
"""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from harness.queue import batching
from harness.queue.effects import Effect, Handover, Interrupt, Paused, Record, Slot, StartRun, Steer
from harness.queue.entry import Entry, Kind, Message, Reason, Stage
from harness.queue.flight import Flight
from harness.queue.ledger import Ledger
from harness.queue.model import End, Ending, Fallback, RunKind, State, Via
from harness.queue.settings import Drop, Mode, QueueSettings, ceiling_ms
from harness.queue.verdicts import MAX_TRIES, SHUTDOWN, SUPERSEDED, Next, Outcome, judge

RESULT_LEASE_S = 300


@dataclass
class ActiveRun:
    kind: RunKind
    opening: str | None
    limit_s: float
    limit_at: float
    refusal: Fallback | None = None
    """Why it takes no steering. After one refusal it is not tried again."""
    pushed_to: bool = False
    unacknowledged: str | None = None
    lease_at: float = math.inf
    cause: Reason | None = None
    """Why it was told to stop."""


class Machine:
    def __init__(self, new_id: Callable[[], str], max_chars: int, settings: QueueSettings) -> None:
        self.ledger = Ledger(new_id, max_chars, settings.cap)
        self.waiting = self.ledger.waiting
        self.run: ActiveRun | None = None
        self.paused: str | None = None
        self.timer_at = math.inf
        self.slot: Slot | None = None
        self._order = 0
        self._quiet_at = self._idle_since = -math.inf
        self._hurried = self._unverified = self._closing = False
        self._orders: list[Effect] = []

    @property
    def flight(self) -> Flight:
        return self.ledger.flight

    @property
    def idle(self) -> bool:
        return not (self.run or self.waiting or self.flight or self.ledger.summary)

    @property
    def steer_pending(self) -> bool:
        """Someone's message is on its way into this run, and has not entered the history yet."""
        sent = (e for e in self.flight.unseen.values() if e.stage < Stage.ENTERED)
        return any(e.kind is Kind.CHAT for e in self.waiting.steers.values()) or any(
            e.kind is Kind.CHAT and e.via is Via.STEER and not e.second_pass for e in sent
        )

    @property
    def window_open(self) -> bool:
        """Nothing but the quiet window holds the waiting steers back."""
        run = self.run
        return bool(run and run.pushed_to and not run.unacknowledged and self._can_steer())

    @property
    def steer_unsent(self) -> bool:
        return bool(self.run and self.run.unacknowledged) or self.window_open

    # Inputs from the people in the session

    def restore(self, entries: Iterable[Entry], now: float) -> None:
        """Take up stored entries, oldest first. Those in flight get a recovery run."""
        for entry in entries:
            entry.arrived = now
            self._order = max(self._order, entry.order)
            if entry.stage is Stage.ENTERED:
                entry.stage = Stage.SENT
            if entry.stage is not Stage.WAITING:
                self.flight.add([entry])
            elif entry.kind is Kind.SUMMARY:
                self.ledger.summary = entry
            else:
                self.waiting.append(entry)
        self._unverified = bool(self.flight)

    def arrive(
        self, message: Message, settings: QueueSettings, now: float, *, steer_now: bool = False
    ) -> None:
        """With `steer_now`, skip the mode and the window, if the run can be steered at all."""
        self._order += 1
        entry = Entry(message, self._order, Mode(settings.mode), now, ceiling_ms(settings) / 1000)
        if steer_now and self.run and not self._obstacle(entry):
            entry.mode, self._hurried = Mode.STEER, True
        if entry.kind is not Kind.CHAT:
            entry.mode = Mode.FOLLOWUP if entry.own_run else Mode.STEER
        if entry.kind is not Kind.RESULT:
            self.paused = None
        if entry.mode is Mode.INTERRUPT:
            self.stop(SUPERSEDED, keep_results=True)
            entry.order = -1
        entry.direct = self.idle or entry.mode is Mode.INTERRUPT
        self.ledger.cap = settings.cap
        if not self.ledger.make_room(entry, Drop(settings.drop)):
            return
        if entry.mode.steers:
            entry.fallback = self._obstacle(entry)
        if entry.mode is Mode.INTERRUPT:
            self.waiting.put_back([entry])
        else:
            self.waiting.append(entry)
        self._quiet_at = now + settings.debounce_ms / 1000
        self.ledger.touch([entry])

    def cancel(self, message_id: str, reason: Reason) -> bool:
        """Withdraw one message, if it still waits."""
        entry = self.waiting.get(message_id)
        if entry:
            self.ledger.discard(entry, Outcome(State.CANCELLED, reason))
        return entry is not None

    def stop(self, reason: Reason, *, keep_results: bool = False) -> None:
        """Cancel what waits, then abort the run."""
        for entry in self.ledger.held():
            if not (keep_results and entry.kind is Kind.RESULT):
                self.ledger.discard(entry, Outcome(State.CANCELLED, reason))
        for entry in self.flight:
            if not (entry.withdrawn or (keep_results and entry.kind is Kind.RESULT)):
                entry.withdrawn = reason
                self.ledger.touch([entry])
        self.paused = None
        if self.run:
            self._abort(self.run, reason)
        elif not self._unverified:
            self.ledger.land(
                lambda e: Outcome(State.CANCELLED, reason) if e.withdrawn else Next.CONTINUE
            )

    def resume(self) -> None:
        self.paused = None

    def hurry(self) -> None:
        """Close the quiet window for the steers that wait."""
        self._hurried = True

    def reject_waiting(self, reason: Reason, lane: str | None = None) -> int:
        entries = [entry for entry in self.ledger.held() if lane in (None, entry.message.lane)]
        for entry in entries:
            self.ledger.discard(entry, Outcome(State.REJECTED, reason))
        return sum(entry.kind is not Kind.SUMMARY for entry in entries)

    def shut_down(self) -> None:
        """Abort the run and start no other. What the model has not seen is kept."""
        self._closing = True
        if self.run:
            self._abort(self.run, SHUTDOWN)

    def abandon(self) -> None:
        """Nothing will be kept: give every message its outcome now."""
        self.run = None
        self.reject_waiting(SHUTDOWN)
        self.ledger.land(lambda _: Outcome(State.INTERRUPTED, SHUTDOWN))

    # Inputs from the lanes and the runtime

    def start(self, now: float, limit_s: float) -> None:
        """The slot was granted. The batch is chosen only now, so a wait for it loses nothing."""
        starter = self._next_starter()
        assert starter and self.run is None
        kind, opening = RunKind.TURN, None
        if self._unverified:
            kind, self._unverified = RunKind.RECOVER, False
        elif not self.flight or self._joins_continuation():
            kind, opening = self._open()
        self.run = ActiveRun(kind, opening.delivery.id if opening else None, limit_s, now + limit_s)
        if kind is RunKind.RECOVER:
            # Its turn may live on. No steer may pass one that the last process may have lost.
            unsure = (entry.delivery for entry in self.flight if entry.stage is Stage.SENDING)
            self.run.unacknowledged = next(unsure, None)
        self.slot = None
        self._orders.append(StartRun(kind, opening, starter.message))
        if kind in (RunKind.REVIEW, RunKind.COMPACT):
            self._refuse(self.run, Fallback(kind))
        if cause := next((entry.withdrawn for entry in self.flight if entry.withdrawn), None):
            self._abort(self.run, cause)

    def steerable(self) -> None:
        assert self.run
        self.run.pushed_to = True

    def take(self) -> Handover | None:
        """A runtime that asks has reached a boundary."""
        return self._steer() if self._can_steer() else None

    def accepted(self, delivery_id: str) -> None:
        self._acknowledge(delivery_id)
        self.ledger.touch(self.flight.advance(delivery_id, Stage.SENT))

    def refused(self, delivery_id: str, fallback: Fallback) -> None:
        if self.run and (entries := self._take_back(delivery_id)):
            self.ledger.requeue(entries, fallback)
            self._refuse(self.run, fallback)

    def invalid(self, delivery_id: str, reason: str) -> None:
        """A batch is tried again one by one, so that only the culprit is rejected."""
        carried = len(self.flight.deliveries.get(delivery_id, ()))
        entries = self._take_back(delivery_id)
        if entries and carried == 1:
            self.ledger.settle(entries.pop(), Outcome(State.REJECTED, Reason("invalid", reason)))
        for entry in entries:
            entry.alone = True
        self.ledger.requeue(entries, self.run.refusal if self.run else None)

    def entered(self, delivery_id: str) -> None:
        self._acknowledge(delivery_id)
        self.ledger.touch(self.flight.advance(delivery_id, Stage.ENTERED))

    def missing(self, delivery_id: str) -> None:
        self.ledger.touch(self.flight.mark_missing(delivery_id))

    def seen(self, only: Collection[str] | None = None) -> None:
        self.ledger.touch(self.flight.mark_seen(only))

    def replied(self, text: str) -> list[Entry]:
        """Return the entries that the reply answers."""
        return self.ledger.touch(self.flight.answer(text))

    def ended(self, ending: Ending, now: float) -> None:
        run = self.run
        assert run
        if ending.status is End.INVALID and run.opening and not run.cause:
            self.invalid(run.opening, ending.reason)
        lost = ending.status is End.LOST
        self._refuse(run, Fallback.RUNTIME_LOST if lost else Fallback.TURN_ENDED)
        self.run, self._idle_since = None, now
        for entry in self.flight.unseen.values():
            entry.doubted |= lost and entry.stage < Stage.ENTERED
        self.ledger.land(
            lambda e: judge(e, ending, run.cause, e.delivery == run.opening), run.refusal
        )
        if ending.status is End.BLOCKED and not run.cause:
            self.paused = ending.reason
            self._orders.append(Paused(ending.reason))
            for entry in self.ledger.touch([*self.waiting, *self.flight]):
                entry.kept = True

    # Decisions

    def advance(self, now: float) -> list[Effect]:
        self.timer_at = self._advance_run(self.run, now) if self.run else self._await_run(now)
        self._hurried &= bool(self.waiting.steers)
        return self.drain()

    def drain(self) -> list[Effect]:
        """The effects so far. Records lead, so what a request carries is stored before it goes."""
        effects = [*map(Record, self.ledger.changed.values()), *self._orders]
        self.ledger.changed, self._orders = {}, []
        return effects

    def _advance_run(self, run: ActiveRun, now: float) -> float:
        if now >= run.limit_at:
            text = f"the run passed its time limit of {run.limit_s:g} s"
            self._abort(run, Reason("timeout", text))
        if run.cause:
            return math.inf
        if now >= run.lease_at and run.unacknowledged:
            expired = self._take_back(run.unacknowledged)
            for entry in expired:
                entry.redelivered = entry.doubted = True
                entry.tries += 1
            self.ledger.requeue(expired, None)
        if self.window_open:
            first = next(iter(self.waiting.steers.values()))
            due = min(self._quiet_at, first.arrived + first.ceiling_s)
            if now < due and not self._hurried:
                return min(due, run.limit_at)
            handover = self._steer()
            run.unacknowledged = handover.delivery.id
            carried = self.flight.deliveries[run.unacknowledged]
            if all(entry.kind is Kind.RESULT and entry.tries < MAX_TRIES for entry in carried):
                run.lease_at = now + RESULT_LEASE_S
            self._orders.append(Steer(handover))
        return min(run.lease_at, run.limit_at)

    def _await_run(self, now: float) -> float:
        starter = None if self.paused or self._closing else self._next_starter()
        if starter is None:
            self.slot = None
            return math.inf
        first = self.waiting.first
        windowed = self._joins_continuation() if self.flight else not starter.own_run
        if first and windowed and not (first.direct or self.slot):
            due = min(self._quiet_at, max(first.arrived, self._idle_since) + first.ceiling_s)
            if now < due:
                return due
        priority = starter.message.priority if self.flight or not first else self.waiting.priority
        self.slot = Slot(starter.message.lane, priority)
        return math.inf

    def _next_starter(self) -> Entry | None:
        return next(iter(self.flight), None) or self.waiting.first or self.ledger.summary

    def _joins_continuation(self) -> bool:
        """Steers that missed a turn stay together, whether or not they reached its history."""
        first = self.waiting.first
        return bool(first and not self._unverified and (first.mode.steers or first.order < 0))

    def _can_steer(self) -> bool:
        return bool(self.waiting.steers) and self.ledger.room() > 0

    def _obstacle(self, entry: Entry) -> Fallback | None:
        if self.run and self.run.refusal:
            return self.run.refusal
        return Fallback.BEHIND_EARLIER if self.waiting.holds_steer_of(entry.message.route) else None

    def _open(self) -> tuple[RunKind, Handover]:
        first = self.waiting.first
        if first is None:
            return RunKind.TURN, self.ledger.hand_over((), Via.FOLLOWUP)
        later = Via.COLLECT if first.mode is Mode.COLLECT else Via.FOLLOWUP
        via = Via.START if first.direct else later
        if first.own_run:
            return RunKind(first.kind), self.ledger.hand_over([first], via)
        return RunKind.TURN, self.ledger.hand_over(batching.run_candidates(self.waiting), via)

    def _steer(self) -> Handover:
        candidates = batching.steer_candidates(self.waiting.steers.values())
        return self.ledger.hand_over(candidates, Via.STEER)

    def _abort(self, run: ActiveRun, cause: Reason) -> None:
        if run.cause is None:
            run.cause = cause
            self._refuse(run, Fallback.TURN_ENDED)
            self._orders.append(Interrupt())

    def _refuse(self, run: ActiveRun, fallback: Fallback) -> None:
        run.refusal = run.refusal or fallback
        self.ledger.touch(self.waiting.fall_back(run.refusal))

    def _acknowledge(self, delivery_id: str) -> None:
        if self.run and self.run.unacknowledged == delivery_id:
            self.run.unacknowledged, self.run.lease_at = None, math.inf

    def _take_back(self, delivery_id: str) -> list[Entry]:
        self._acknowledge(delivery_id)
        entries = self.flight.take_back(delivery_id)
        for entry in entries:
            if entry.withdrawn:
                self.ledger.settle(entry, Outcome(State.CANCELLED, entry.withdrawn))
        return [entry for entry in entries if not entry.outcome]
