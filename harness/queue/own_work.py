"""What the machine does about turns and subagents that the runtime starts by itself.

- A turn that has begun already cannot wait for a slot. It gets a run at once, over the lane's limit
  if need be, and the lane then takes no other work until it is back under it.
- A stop is owed until nothing that it must end is left. Whatever outlives the stopped run, or was
  going without one, gets a run that begins as stopped. No other work starts before that has ended.
"""

import math

from harness.queue import facts, goals, steering
from harness.queue.effects import Notify, SaveWork, ShowActivity
from harness.queue.message import SHUTDOWN, STOPPED, Reason
from harness.queue.model import RunKind
from harness.queue.state import QueueState
from harness.queue.work import WorkRecord


def activity_changed(state: QueueState, fact: facts.ActivityChanged, now: float) -> None:
    work = state.work
    before, after = work.activity, fact.activity
    work.activity = after
    if after.turn and fact.after_stop:
        work.owed_stop = work.owed_stop or STOPPED
    if (before.subagents, before.background) != (after.subagents, after.background):
        state.effects.append(ShowActivity(after))
    if state.run is None and work.limit_at == math.inf:
        work.limit_at = now + work.limit_s


def lost_sight(state: QueueState, fact: facts.LostSight, now: float) -> None:
    state.needs_recovery = state.work.unfinished = True


def stop_everything(state: QueueState, cause: Reason) -> None:
    """A shutdown leaves the goal active, so that the next process goes on with it."""
    if cause != SHUTDOWN:
        goals.pause(state)
    stop_run_and_subagents(state, cause)


def stop_run_and_subagents(state: QueueState, cause: Reason) -> None:
    if cause != SHUTDOWN or state.work.owed_stop is None:
        state.work.owed_stop = cause
    if state.run:
        steering.abort(state, state.run, cause)


def check_time_limit(state: QueueState, now: float) -> float:
    """For a session with no run. Returns when to look again."""
    work = state.work
    if not work.activity.subagents:
        work.limit_at = math.inf
    elif now >= work.limit_at:
        work.limit_at = math.inf
        text = f"subagents went on for {work.limit_s:g} s after the last run, the time limit"
        state.effects.append(Notify("subagents_stopped", f"Stopping: {text}.", work.origin.routes))
        stop_everything(state, Reason("timeout", text))
    return work.limit_at


def urgent_run(state: QueueState) -> RunKind | None:
    """The kind of run that cannot wait, if one is needed."""
    work = state.work
    must_stop = work.owed_stop and work.outlives_stop
    # The end of any other run would settle messages whose fate has not been looked up. Their turn
    # may still be going, so a stop cannot wait for a slot.
    if state.needs_recovery and (work.unfinished or work.owed_stop) and not state.closing:
        return RunKind.RECOVER
    if work.activity.turn:
        return RunKind.AGENT
    if must_stop:
        return RunKind.STOP
    return None


def save(state: QueueState) -> None:
    work, run = state.work, state.run
    follows_own_work = run is not None and run.kind in (RunKind.AGENT, RunKind.STOP)
    # Every stop ends a subagent's commands, so the next host must look for those too.
    of_subagents = work.activity.subagents or work.commands_to_end(False)
    unfinished = work.unfinished or follows_own_work or bool(of_subagents)
    owed_stop = None
    if run and run.kind is RunKind.STOP:
        owed_stop = run.cause
    elif unfinished:
        owed_stop = work.owed_stop
    record = WorkRecord(
        work.origin, work.goal, work.goal_origin, unfinished, owed_stop, work.goal_turns
    )
    if record != work.stored:
        work.stored = record
        state.effects.append(SaveWork(record))
