"""Follows the goal that Codex holds for a thread, and says which changes are news.

Codex repeats a goal after every tool call and at every resume, and announces our own changes as it
does anyone's. News is only what the model, another client or Codex's own rules have changed.
"""

from harness.queue.work import Goal, GoalState
from protocol import messages

_STATES = {
    "active": GoalState.ACTIVE,
    "paused": GoalState.PAUSED,
    "blocked": GoalState.BLOCKED,
    "usageLimited": GoalState.USAGE_LIMITED,
    "budgetLimited": GoalState.BUDGET_LIMITED,
    "complete": GoalState.COMPLETE,
}


def read_goal(goal: messages.ThreadGoal) -> Goal:
    """A status that we do not know starts no turn, as far as we can tell."""
    state = _STATES.get(goal.status, GoalState.BLOCKED)
    return Goal(goal.objective, state, goal.token_budget, goal.tokens_used)


class GoalTracker:
    def __init__(self) -> None:
        self.goal: Goal | None = None
        """As Codex has it, or will once it has read what we have sent."""
        self.pause_unanswered = False
        """The request for a pause may never have left, so Codex's goal may still be active."""
        self._activating: Goal | None = None

    @property
    def active(self) -> Goal | None:
        if self.goal and self.goal.state is GoalState.ACTIVE:
            return self.goal
        return None

    def pausing(self) -> None:
        self.pause_unanswered = True
        if self.goal:
            self.goal = _as(self.goal, GoalState.PAUSED)

    def clearing(self) -> None:
        self.goal, self.pause_unanswered = None, False

    def activating(self, goal: Goal) -> None:
        self._activating, self.pause_unanswered = goal, False

    def activation_answered(self, *, accepted: bool) -> None:
        if accepted and self._activating:
            self.goal = self._activating
        self._activating = None

    def hear(self, event: messages.GoalUpdated | messages.GoalCleared) -> Goal | None:
        """Returns the news, if this is any."""
        known, now = self.goal, None
        if isinstance(event, messages.GoalUpdated):
            now = read_goal(event.goal)
        if self._activating:
            # Until Codex confirms it, whatever else it says is a resume's repeat of the past.
            if now and now.state is GoalState.ACTIVE:
                self.goal, self._activating = now, None
            return None
        if now is None:
            self.goal = None
            return known and _as(known, GoalState.CLEARED)
        if known is None or known.objective != now.objective:
            self.goal = now
            return now
        by_the_model = isinstance(event, messages.GoalUpdated) and event.turn_id is not None
        if known.state is GoalState.PAUSED and now.state is GoalState.ACTIVE and by_the_model:
            return None  # The model cannot resume a goal. This count was taken before our pause.
        self.goal = now
        if now.state is known.state:
            return None
        if now.state is GoalState.PAUSED and known.state is not GoalState.ACTIVE:
            return None  # Our pause crossed the goal's own end.
        return now


def _as(goal: Goal, state: GoalState) -> Goal:
    return Goal(goal.objective, state, goal.token_budget, goal.tokens_used)
