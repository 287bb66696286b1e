"""`/goal`: shows, sets and controls what the agent works toward by itself."""

from harness.conversations import clear_goal, current_goal, set_goal_state
from harness.errors import ConfigError
from harness.intake.command_call import Call
from harness.queue import facts, goals, prompt
from harness.queue.work import Goal, GoalState, Origin
from harness.sessions.session import Session

MAX_OBJECTIVE_CHARS = 4000


async def carry_out(call: Call) -> str:
    if not call.abilities.has_goals:
        raise ConfigError("this runtime has no goals")
    word, goal = call.argument.lower(), current_goal(call.session)
    if word and goal and goal.state is not GoalState.COMPLETE:
        call.require_reach(call.session.queue.work.goal_origin.role, "the goal")
    if word not in ("", "pause", "resume", "clear"):
        _activate(call, _new_goal(call.argument))
        return "The goal is set. The agent works toward it until it is done; /stop pauses it."
    if goal is None:
        return "There is no goal. /goal TEXT sets one."
    if word == "clear":
        clear_goal(call.session)
        return "The goal is cleared." + _what_goes_on(call.session)
    if word == "pause" and goal.state is GoalState.ACTIVE:
        set_goal_state(call.session, goal, GoalState.PAUSED)
        return "The goal is paused." + _what_goes_on(call.session)
    if word == "resume" and goal.state is GoalState.COMPLETE:
        raise ConfigError("the goal is complete; /goal TEXT sets a new one")
    if word == "resume" and goal.state is not GoalState.ACTIVE:
        goal = goals.resumed(goal)
        _activate(call, goal)
    return describe(goal)


def describe(goal: Goal) -> str:
    tokens = f"{goal.tokens_used:,}"
    if goal.token_budget is not None:
        tokens += f" of {goal.token_budget:,}"
    return f"Goal ({goal.state.replace('_', ' ')}, {tokens} tokens used): {goal.objective}"


def _new_goal(text: str) -> Goal:
    objective = prompt.defuse(text)
    if len(objective) > MAX_OBJECTIVE_CHARS:
        limit = f"{MAX_OBJECTIVE_CHARS:,}"
        raise ConfigError(f"the goal has {len(objective):,} characters, and the limit is {limit}")
    return Goal(objective)


def _activate(call: Call, goal: Goal) -> None:
    """The goal's runs belong to whoever set or resumed it, and answer where they wrote."""
    if call.refusal:
        raise ConfigError(call.refusal.text)
    message = call.message
    origin = Origin(message.sender, message.route, message.lane, message.role)
    call.session.apply(facts.SetGoal(goal, origin))


def _what_goes_on(session: Session) -> str:
    if session.run is None:
        return ""
    return " The run that is going will finish; /stop ends it."
