"""One session's queue: `(state, fact, now) -> effects`.

Modes, the cap, the quiet window, fallbacks and the rule on roles are all decided behind `step`.
It has no I/O and no clock, so random facts can be thrown at it, and a seed reproduces a failure.

After every step:

- A session has at most one run, since a second turn on a busy thread would steer the first.
- Whatever waits will move: there is a run, a slot is wanted, a timer is set, or the queue is
  paused. So nobody has to nudge a session.
- Every changed message is in a `Record`, and those lead the effects. So what a request carries
  joins the store's batch before the request is made.
"""

from collections.abc import Callable, Mapping
from typing import Any

from harness.queue import facts, from_people, from_runtime, goals, own_work, scheduling
from harness.queue.effects import Effect, Record
from harness.queue.state import QueueState

_HANDLERS: Mapping[type[facts.Fact], Callable[[QueueState, Any, float], None]] = {
    facts.Arrived: from_people.arrived,
    facts.Cancel: from_people.cancel,
    facts.Edit: from_people.edit,
    facts.Promote: from_people.promote,
    facts.Stop: from_people.stop,
    facts.Revoked: from_people.revoked,
    facts.Outdated: from_people.outdated,
    facts.SenderBarred: from_people.sender_barred,
    facts.SetGoal: goals.set_goal,
    facts.Resume: from_people.resume,
    facts.ClearLane: from_people.clear_lane,
    facts.Restored: from_people.restored,
    facts.ShutDown: from_people.shut_down,
    facts.Abandon: from_people.abandon,
    facts.Tick: lambda state, fact, now: None,
    facts.SlotGranted: scheduling.start_run,
    facts.ActivityChanged: own_work.activity_changed,
    facts.LostSight: own_work.lost_sight,
    facts.GoalChanged: goals.goal_changed,
    facts.Spent: goals.spent,
    facts.Marked: from_runtime.marked,
    facts.Steerable: from_runtime.steerable,
    facts.AtBoundary: from_runtime.at_boundary,
    facts.ToolAhead: from_runtime.tool_ahead,
    facts.Accepted: from_runtime.accepted,
    facts.Refused: from_runtime.refused,
    facts.Invalid: from_runtime.invalid,
    facts.Entered: from_runtime.entered,
    facts.Missing: from_runtime.missing,
    facts.Doubtful: from_runtime.doubtful,
    facts.Seen: from_runtime.seen,
    facts.Replied: from_runtime.replied,
    facts.Misbehaved: from_runtime.misbehaved,
    facts.Returned: from_runtime.returned,
    facts.Ended: from_runtime.ended,
}


def step(state: QueueState, fact: facts.Fact, now: float) -> list[Effect]:
    """Take in one fact, and decide what follows. Also sets `state.timer_at` and `state.slot`."""
    _HANDLERS[type(fact)](state, fact, now)
    scheduling.decide(state, now)
    own_work.save(state)
    effects: list[Effect] = [*map(Record, state.entries.changed.values()), *state.effects]
    state.entries.changed.clear()
    state.effects.clear()
    return effects
