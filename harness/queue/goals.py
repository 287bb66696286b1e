"""A session's goal.

What is kept here is the truth, and the runtime is brought in line at each run. So pausing or
clearing a goal needs no runtime, takes effect at once, and is as durable as a message.

A goal gets a run only when no message waits, and asks for a slot like any work. The runtime may go
from one of its turns to the next by itself, but only while nobody else wants the turn or the slot.

No goal runs without end: it is paused when its turns repeat, or have been too many.
"""

from msgspec.structs import replace

from harness.queue import facts
from harness.queue.effects import Notify
from harness.queue.message import SHUTDOWN
from harness.queue.model import End, Ending, RunKind
from harness.queue.state import ActiveRun, QueueState
from harness.queue.text import clip
from harness.queue.work import Goal, GoalState

MAX_TURNS = 50
_EQUAL_TURNS = 3
_RECENT_TURNS = 9
"""Enough to see a cycle of up to four turns come round for the third time."""

_RESUME = "/goal resume starts it again."
_NOTICES = {
    GoalState.ACTIVE: ("goal_started", "The agent works toward a goal: {}\n/stop pauses it."),
    GoalState.PAUSED: ("goal_paused", "The goal is paused: {}\n" + _RESUME),
    GoalState.BLOCKED: ("goal_paused", "The goal is blocked: {}\n" + _RESUME),
    GoalState.USAGE_LIMITED: ("goal_paused", "The goal has met a usage limit: {}\n" + _RESUME),
    GoalState.BUDGET_LIMITED: ("goal_ended", "The goal has used up its token budget: {}"),
    GoalState.COMPLETE: ("goal_ended", "The goal is complete: {}"),
}


def set_goal(state: QueueState, fact: facts.SetGoal, now: float) -> None:
    state.work.goal = fact.goal
    if fact.goal.state is GoalState.ACTIVE:
        state.work.goal_origin = fact.origin
        state.work.goal_turns, state.work.goal_digests = 0, ()
        state.paused = None


def goal_changed(state: QueueState, fact: facts.GoalChanged, now: float) -> None:
    work, reported = state.work, fact.goal
    known = work.goal
    if reported.state is GoalState.ACTIVE:
        if work.active_goal and work.active_goal.objective == reported.objective:
            return
        if state.has_goal_out_of_reach(work.origin.role):
            return  # This run began before that goal was set, and so still has the tools.
        work.goal, work.goal_origin = reported, work.origin
        if work.owed_stop and work.owed_stop != SHUTDOWN:
            # The model made it in the moment before the stop reached it.
            change(state, GoalState.PAUSED)
        else:
            change(state, GoalState.ACTIVE)
    elif known is None:
        if reported.state is GoalState.PAUSED:
            work.goal, work.goal_origin = reported, work.origin
            change(state, GoalState.PAUSED)
    elif known.objective != reported.objective:
        pass  # It is about a goal that someone has replaced since.
    elif reported.state is GoalState.CLEARED:
        work.goal = None
    elif known.state not in (GoalState.CLEARED, reported.state):
        change(state, reported.state)


def spent(state: QueueState, fact: facts.Spent, now: float) -> None:
    """A runtime counts nothing against a goal that is held back, so the count is kept here."""
    goal = state.work.active_goal
    if goal:
        state.work.goal = replace(goal, tokens_used=goal.tokens_used + fact.tokens)


def change(state: QueueState, to: GoalState, why: str | None = None) -> None:
    """For a change that nobody in the session has asked for, so they are told."""
    assert state.work.goal
    goal = state.work.goal = replace(state.work.goal, state=to)
    code, text = _NOTICES[to]
    about = clip(goal.objective, 200)
    if why:
        about += f"\nThe reason: {why}."
    state.effects.append(Notify(code, text.format(about), state.work.goal_origin.routes))


def pause(state: QueueState, why: str | None = None) -> None:
    if state.work.active_goal:
        change(state, GoalState.PAUSED, why)


def after_run(state: QueueState, run: ActiveRun, ending: Ending) -> None:
    _count_turn(state, run)
    goal = state.work.active_goal
    if goal is None or state.work.activity.turn:
        return
    broke = ending.status not in (End.COMPLETED, End.BLOCKED) and run.cause is None
    if _over_budget(goal):
        change(state, GoalState.BUDGET_LIMITED)
    elif broke and (run.kind is RunKind.AGENT or ending.status is End.INTERRUPTED):
        # Whatever broke this run would break the next, for ever. Or another client has stopped it.
        change(state, GoalState.PAUSED)


def _count_turn(state: QueueState, run: ActiveRun) -> None:
    work = state.work
    if run.kind is RunKind.TURN:
        work.goal_turns, work.goal_digests = 0, ()
    if run.kind is not RunKind.AGENT or work.active_goal is None:
        return
    work.goal_turns += 1
    if run.digest is not None:
        work.goal_digests = (*work.goal_digests, run.digest)[-_RECENT_TURNS:]
    if work.goal_digests.count(run.digest) >= _EQUAL_TURNS:
        pause(state, f"it has said and done the same {_EQUAL_TURNS} times")
    elif work.goal_turns >= MAX_TURNS:
        pause(state, f"it has had {MAX_TURNS} turns with no word from anyone")


def resumed(goal: Goal) -> Goal:
    """Whoever resumes a goal that has spent its budget lifts that budget."""
    if goal.state is GoalState.BUDGET_LIMITED or _over_budget(goal):
        goal = replace(goal, token_budget=None)
    return replace(goal, state=GoalState.ACTIVE)


def _over_budget(goal: Goal) -> bool:
    return goal.token_budget is not None and goal.tokens_used >= goal.token_budget
