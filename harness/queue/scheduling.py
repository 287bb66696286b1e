"""Decides when a steer leaves, when a run starts, and what that run begins with."""

import math

from msgspec.structs import replace

from harness.queue import batching, own_work, steering
from harness.queue.effects import Handover, Slot, StartRun
from harness.queue.entry import Entry
from harness.queue.facts import SlotGranted
from harness.queue.message import Kind, Reason
from harness.queue.model import Fallback, Priority, RunKind, Via
from harness.queue.settings import Mode
from harness.queue.state import ActiveRun, QueueState
from harness.queue.transitions import Change, Stage
from harness.queue.work import Origin


def decide(state: QueueState, now: float) -> None:
    if state.run:
        state.timer_at = _drive_run(state, state.run, now)
    else:
        state.timer_at = _await_run(state, now)
    if not state.entries.waiting.steers:
        state.skips_window = False


def _drive_run(state: QueueState, run: ActiveRun, now: float) -> float:
    """Returns when to look again."""
    if now >= run.limit_at and run.can(Change.STOP):
        text = f"the run passed its time limit of {run.limit_s:g} s"
        own_work.stop_everything(state, Reason("timeout", text))
    if not run.can(Change.STOP):
        return math.inf
    if now >= run.lease_at:
        steering.expire_lease(state, run)
    if state.window_open:
        first = next(iter(state.entries.waiting.steers.values()))
        due = min(state.quiet_at, first.arrived + first.max_wait_s)
        if now < due and not state.skips_window:
            return min(due, run.limit_at)
        steering.push(state, run, now)
    return min(run.lease_at, run.limit_at)


def _await_run(state: QueueState, now: float) -> float:
    """Ask for a slot once the next run is due. Returns when to look again."""
    work = state.work
    limit_at = own_work.check_time_limit(state, now)
    urgent = own_work.urgent_run(state)
    if urgent:
        state.slot = Slot(_origin(state, urgent).lane, Priority.FOREGROUND, at_once=True)
        return math.inf
    work.owed_stop, work.ends_background = None, False

    starter = _next_starter(state)
    if state.closing or not (starter or work.active_goal):
        state.slot = None
        return limit_at
    if state.paused and now < state.resume_at:
        state.slot = None
        return min(state.resume_at, limit_at)
    state.paused = None
    if _waits_for_subagents(state):
        state.slot = None
        return limit_at
    if starter is None:
        state.slot = Slot(work.goal_origin.lane, Priority.NORMAL)
        return limit_at
    waiting, continues = state.entries.waiting, bool(state.entries.delivered)
    first = waiting.first
    if first and state.slot is None and _waits_for_window(state, first):
        due = min(state.quiet_at, max(first.arrived, state.idle_since) + first.max_wait_s)
        if now < due:
            return min(due, limit_at)
    if first and not continues:
        state.slot = Slot(starter.message.lane, waiting.priority)
    else:
        state.slot = Slot(starter.message.lane, starter.message.priority)
    return limit_at


def start_run(state: QueueState, fact: SlotGranted, now: float) -> None:
    """The batch is chosen only now, so a wait for the slot loses nothing."""
    assert state.run is None
    work = state.work
    kind = own_work.urgent_run(state) or _next_kind(state)
    work.origin, work.limit_s = _origin(state, kind), fact.limit_s
    run = state.run = ActiveRun(state.new_id(), kind, fact.limit_s, now + fact.limit_s)
    state.slot = None
    run.claim(state.entries.delivered)
    opening = _open(state, kind)
    state.effects.append(StartRun(kind, opening, work.origin, run.id))
    if opening:
        run.opening = opening.delivery.id
    if kind is RunKind.AGENT:
        work.activity = replace(work.activity, turn=False)
        # They were to run next, and this turn has taken their place.
        state.entries.note(state.entries.waiting.steer_again())
    steering.keep_other_roles_out(state)

    if kind in (RunKind.REVIEW, RunKind.COMPACT):
        steering.refuse(state, run, Fallback(kind))
    elif kind is RunKind.RECOVER:
        _begin_recovery(state, run)
    if work.owed_stop:
        steering.abort(state, run, work.owed_stop)
    if kind is RunKind.STOP:
        work.owed_stop = None  # If this run cannot end them, another would not either.


def _waits_for_subagents(state: QueueState) -> bool:
    """Whether the next run is of another role than the subagents that are still going."""
    if not state.work.activity.subagents:
        return False
    return _origin(state, _next_kind(state)).role != state.role


def _begin_recovery(state: QueueState, run: ActiveRun) -> None:
    state.needs_recovery = False
    for entry in state.entries.delivered:
        if entry.runs_alone:
            # The turn that is found may be another, and a steer's answer would count as this one's.
            steering.refuse(state, run, Fallback(entry.kind))
            return
        # The last one counts: a steer can be on its way before the opening message has entered.
        if entry.stage is Stage.SENDING:
            run.unacknowledged = entry.delivery
    if run.unacknowledged:
        run.change(Change.CHECK)


def _next_kind(state: QueueState) -> RunKind:
    starter = _next_starter(state)
    if state.needs_recovery:
        return RunKind.RECOVER
    if starter is None:
        return RunKind.AGENT
    if starter.runs_alone:
        return RunKind(starter.kind)
    return RunKind.TURN


def _origin(state: QueueState, kind: RunKind) -> Origin:
    work, starter = state.work, _next_starter(state)
    # A turn that has begun already has the latest run's permissions, whoever's goal it serves.
    keeps_role = work.activity.turn and work.goal_origin.role != state.role
    if kind is RunKind.AGENT and work.active_goal and not keeps_role:
        return work.goal_origin
    if kind in (RunKind.AGENT, RunKind.STOP) or starter is None:
        return work.origin
    if kind is RunKind.RECOVER and work.unfinished:
        return work.origin
    message = starter.message
    sender, role = message.sender, message.role
    if state.entries.delivered or (message.kind is Kind.COMPACT and role is None):
        role = state.role
    unwritten = message.kind in (Kind.RESULT, Kind.SUMMARY)
    if role != message.role or (unwritten and role == state.role):
        # It is not this message's own run, so it belongs to whoever started the one before.
        sender = work.origin.sender
    plan = message.plan
    if state.entries.delivered:
        plan = work.origin.plan  # It goes on with the work of the run before.
    return Origin(sender, message.route, message.lane, role, plan)


def _open(state: QueueState, kind: RunKind) -> Handover | None:
    entries = state.entries
    first = entries.waiting.first
    if kind in (RunKind.RECOVER, RunKind.AGENT, RunKind.STOP):
        return None
    if entries.delivered and not (first and _joins_continuation(state, first)):
        return None
    if first is None:
        return state.hand_over((), Via.FOLLOWUP)  # The summary alone.
    if first.runs_alone:
        return state.hand_over([first], first.opens_via)
    return state.hand_over(batching.run_candidates(entries.waiting), first.opens_via)


def _next_starter(state: QueueState) -> Entry | None:
    entries = state.entries
    if entries.delivered:
        return next(iter(entries.delivered))
    return entries.waiting.first or next(iter(entries.summaries.values()), None)


def _waits_for_window(state: QueueState, first: Entry) -> bool:
    if first.opens_via is Via.START or first.runs_alone:
        return False
    return not state.entries.delivered or _joins_continuation(state, first)


def _joins_continuation(state: QueueState, first: Entry) -> bool:
    """Steers that missed a turn stay together, whether or not they reached its history."""
    if state.needs_recovery or first.role != state.role or first.message.shapes_run:
        return False
    return first.mode.steers or first.mode is Mode.INTERRUPT
