"""Steers the active run, stops steering it, and aborts it.

One steer is out at a time, so that a refused one is never overtaken. After one refusal the run is
not tried again, and every steer that waits falls back with it, in its place.
"""

import math

from harness.queue import batching
from harness.queue.effects import Handover, Interrupt, Steer
from harness.queue.entry import Entry
from harness.queue.message import Kind, Outcome, Reason
from harness.queue.model import Fallback, State, Via
from harness.queue.state import ActiveRun, QueueState
from harness.queue.transitions import Change, Evidence
from harness.queue.verdicts import MAX_TRIES

RESULT_LEASE_S = 300


def obstacle(state: QueueState, entry: Entry) -> Fallback | None:
    """Why a message that has just arrived cannot steer."""
    if state.run and not state.reach.may_enter(entry.role, state.role):
        return Fallback.PERMISSIONS
    if state.run and state.run.refusal:
        return state.run.refusal
    if state.entries.waiting.holds_steer_like(entry):
        return Fallback.BEHIND_EARLIER
    return None


def keep_other_roles_out(state: QueueState) -> None:
    """For the steers that were waiting when the run started."""

    def barred(entry: Entry) -> bool:
        return not state.reach.may_enter(entry.role, state.role)

    state.entries.note(state.entries.waiting.fall_back(Fallback.PERMISSIONS, barred))


def next_steer(state: QueueState) -> Handover:
    candidates = batching.steer_candidates(state.entries.waiting.steers.values())
    return state.hand_over(candidates, Via.STEER)


def push(state: QueueState, run: ActiveRun, now: float) -> None:
    handover = next_steer(state)
    run.change(Change.STEER)
    run.unacknowledged = handover.delivery.id
    carried = state.entries.delivered.deliveries[handover.delivery.id]
    if all(entry.kind is Kind.RESULT and entry.tries < MAX_TRIES for entry in carried):
        run.lease_at = now + RESULT_LEASE_S
    state.effects.append(Steer(handover))


def acknowledge(run: ActiveRun, delivery_id: str) -> None:
    if run.unacknowledged != delivery_id:
        return
    run.unacknowledged, run.lease_at = None, math.inf
    if run.can(Change.ACKNOWLEDGE):
        run.change(Change.ACKNOWLEDGE)


def take_back(state: QueueState, run: ActiveRun, delivery_id: str) -> list[Entry]:
    """Return the messages of a delivery that was not taken, and cancel those that were stopped."""
    acknowledge(run, delivery_id)
    wanted = []
    for entry in state.entries.delivered.take_back(delivery_id):
        if entry.withdrawn:
            state.entries.settle(entry, Outcome(State.CANCELLED, entry.withdrawn))
        else:
            wanted.append(entry)
    return wanted


def expire_lease(state: QueueState, run: ActiveRun) -> None:
    assert run.unacknowledged
    expired = take_back(state, run, run.unacknowledged)
    for entry in expired:
        entry.learn(Evidence.CRASH)
        entry.redelivered = True
        entry.tries += 1
    state.entries.requeue(expired, None)


def refuse(state: QueueState, run: ActiveRun, fallback: Fallback) -> None:
    if run.can(Change.REFUSE):
        run.change(Change.REFUSE)
    run.refusal = run.refusal or fallback
    state.entries.note(state.entries.waiting.fall_back(run.refusal))


def abort(state: QueueState, run: ActiveRun, cause: Reason) -> None:
    """The first cause stands. A run that has returned has ended for a cause of its own."""
    if not run.can(Change.STOP):
        return
    run.change(Change.STOP)
    run.cause = cause
    refuse(state, run, Fallback.TURN_ENDED)
    state.effects.append(Interrupt())
