"""Decides when a steer leaves, when a run starts, and what that run begins with."""

import math

from harness.queue import batching, steering
from harness.queue.effects import Handover, Slot, StartRun
from harness.queue.entry import Entry
from harness.queue.facts import SlotGranted
from harness.queue.message import Reason
from harness.queue.model import Fallback, RunKind, Via
from harness.queue.settings import Mode
from harness.queue.state import ActiveRun, QueueState
from harness.queue.transitions import Change, Stage


def decide(state: QueueState, now: float) -> None:
    if state.run:
        state.timer_at = _drive_run(state, state.run, now)
    else:
        state.timer_at = _await_run(state, now)
    if not state.entries.waiting.steers:
        state.hurried = False


def _drive_run(state: QueueState, run: ActiveRun, now: float) -> float:
    """Returns when to look again."""
    if now >= run.limit_at:
        text = f"the run passed its time limit of {run.limit_s:g} s"
        steering.abort(state, run, Reason("timeout", text))
    if not run.can(Change.STOP):
        return math.inf
    if now >= run.lease_at:
        steering.expire_lease(state, run)
    if state.window_open:
        first = next(iter(state.entries.waiting.steers.values()))
        due = min(state.quiet_at, first.arrived + first.max_wait_s)
        if now < due and not state.hurried:
            return min(due, run.limit_at)
        steering.push(state, run, now)
    return min(run.lease_at, run.limit_at)


def _await_run(state: QueueState, now: float) -> float:
    """Ask for a slot once the next run is due. Returns when to look again."""
    starter = _next_starter(state)
    if starter is None or state.closing:
        state.slot = None
        return math.inf
    if state.paused and now < state.resume_at:
        state.slot = None
        return state.resume_at
    state.paused = None
    waiting, continues = state.entries.waiting, bool(state.entries.delivered)
    first = waiting.first
    if first and state.slot is None and _waits_for_window(state, first):
        due = min(state.quiet_at, max(first.arrived, state.idle_since) + first.max_wait_s)
        if now < due:
            return due
    if first and not continues:
        state.slot = Slot(starter.message.lane, waiting.priority)
    else:
        state.slot = Slot(starter.message.lane, starter.message.priority)
    return math.inf


def start_run(state: QueueState, fact: SlotGranted, now: float) -> None:
    """The batch is chosen only now, so a wait for the slot loses nothing."""
    starter = _next_starter(state)
    assert starter and state.run is None
    kind, opening = _open(state)
    run = state.run = ActiveRun(kind, None, fact.limit_s, now + fact.limit_s)
    state.slot = None
    state.needs_recovery = False
    state.orders.append(StartRun(kind, opening, starter.message))
    if opening:
        run.opening = opening.delivery.id
    if kind in (RunKind.REVIEW, RunKind.COMPACT):
        steering.refuse(state, run, Fallback(kind))
    for entry in state.entries.delivered:
        if kind is RunKind.RECOVER and entry.stage is Stage.SENDING and run.can(Change.CHECK):
            run.change(Change.CHECK)
            run.unacknowledged = entry.delivery
        if entry.withdrawn:
            steering.abort(state, run, entry.withdrawn)


def _open(state: QueueState) -> tuple[RunKind, Handover | None]:
    entries = state.entries
    first = entries.waiting.first
    if state.needs_recovery:
        return RunKind.RECOVER, None
    if entries.delivered and not (first and _joins_continuation(state, first)):
        return RunKind.TURN, None
    if first is None:
        return RunKind.TURN, entries.hand_over((), Via.FOLLOWUP)  # The summary alone.
    if first.own_run:
        return RunKind(first.kind), entries.hand_over([first], first.opens_via)
    return RunKind.TURN, entries.hand_over(
        batching.run_candidates(entries.waiting), first.opens_via
    )


def _next_starter(state: QueueState) -> Entry | None:
    entries = state.entries
    if entries.delivered:
        return next(iter(entries.delivered))
    return entries.waiting.first or entries.summary


def _waits_for_window(state: QueueState, first: Entry) -> bool:
    if first.opens_via is Via.START or first.own_run:
        return False
    return not state.entries.delivered or _joins_continuation(state, first)


def _joins_continuation(state: QueueState, first: Entry) -> bool:
    """Steers that missed a turn stay together, whether or not they reached its history."""
    if state.needs_recovery:
        return False
    return first.mode.steers or first.mode is Mode.INTERRUPT
