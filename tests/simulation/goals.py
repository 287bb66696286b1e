"""Goals in the model of Codex. Without the trait `goals`, it is a Codex that has none."""

from dataclasses import dataclass
from typing import Any

from tests.simulation.turns import NO_INPUT, Turn
from tests.simulation.wire import LATER, Refusal

_TOKENS_A_CALL = 15


@dataclass
class Goal:
    objective: str
    status: str
    mandate: Any = None
    active_since: float = 0

    def describe(self):
        return {"objective": self.objective, "status": self.status}


class Goals:
    def __init__(self, world):
        self._world, self._weather = world, world.weather
        self._enabled = "goals" in world.weather

    # What Codex does by itself

    def resumed(self, thread):
        if self._enabled:
            self._announce(thread)
            self.go_on(thread)

    def go_on(self, thread, after=None):
        """The next turn exists from this instant, and is announced some milliseconds later."""
        if _is(thread.goal, "active") and thread.server and not thread.turn:
            self._world.watch.goal_turn_begins(thread, after)
            delay_s = self._weather.pick(0.007, 0.015, 0.035)
            if thread.parent and after:
                # A subagent that is given new work takes up its old goal as well.
                thread.goal.mandate = after.mandate
            Turn(self._world, thread, "turn", NO_INPUT, "goal", thread.goal.mandate, delay_s)
            if after:
                self._world.users.may_stop_now(thread)

    def turn_ends(self, turn):
        goal = turn.thread.goal
        if not _is(goal, "active"):
            return
        if turn.error:
            limited = turn.error["codexErrorInfo"] == "usageLimitExceeded"
            goal.status = "usageLimited" if limited else "blocked"
        self._announce(turn.thread, turn)

    def model_answers(self, turn):
        """Return whether it called a goal tool. Those make no item."""
        thread, chance = turn.thread, self._weather.chance
        if not self._enabled:
            return False
        thread.tokens += _TOKENS_A_CALL
        usage = {"total": _usage(thread.tokens), "last": _usage(_TOKENS_A_CALL)}
        thread.notify("thread/tokenUsage/updated", turnId=turn.id, tokenUsage=usage)
        if thread.goal and not _is(thread.goal, "complete"):
            if not chance(0.1):
                return False
            self.model_completes_it(turn)
            # A paused goal cannot be resumed by the model, but it can be replaced like this.
            if not chance(0.3):
                return True
        elif not chance(0.04):
            return False
        self.model_sets_one(turn)
        return True

    def model_sets_one(self, turn):
        thread, objective = turn.thread, self._world.new_id("objective")
        thread.goal = Goal(objective, "active", turn.mandate, self._world.agenda.now)
        self._world.watch.made_goals[objective] = turn.mandate
        self._world.users.may_stop_now(thread)
        self._announce(thread, turn)

    def model_completes_it(self, turn):
        turn.thread.goal.status = "complete"
        self._announce(turn.thread, turn)

    def _announce(self, thread, turn=None):
        if thread.goal:
            goal = thread.goal.describe()
            thread.notify("thread/goal/updated", turnId=turn and turn.id, goal=goal)
        else:
            thread.notify("thread/goal/cleared")

    # Requests. They work on a thread that is not loaded, too.

    def _stored(self, params, *, to_change=False):
        thread = self._world.codex.threads[params["threadId"]]
        if not self._enabled:
            raise Refusal("goals feature is disabled")
        if not (thread.stored or thread.server):
            raise Refusal(f"thread not found: {thread.id}")
        if to_change and thread.generation == 2:
            raise Refusal("direct app-server input is not allowed for multi-agent v2 sub-agents")
        return thread

    def _on_thread_goal_get(self, params, *_):
        goal = self._stored(params).goal
        return {"goal": goal and goal.describe()}

    def _on_thread_goal_set(self, params, wire, reply):
        thread = self._stored(params, to_change=True)
        if not (thread.goal or "objective" in params):
            raise Refusal(f"cannot update goal for thread {thread.id}: no goal exists")
        goal = thread.goal = thread.goal or Goal(params["objective"], "active")
        goal.objective = params.get("objective", goal.objective)
        goal.status = params.get("status", goal.status)
        thread.stored = True
        if goal.status == "active":
            goal.mandate = self._world.watch.goal_is_activated(thread)
            goal.active_since = self._world.agenda.now
        reply(result={"goal": goal.describe()})
        self._announce_change(thread, wire)
        self.go_on(thread)
        return LATER

    def _on_thread_goal_clear(self, params, wire, reply):
        thread = self._stored(params, to_change=True)
        had_one, thread.goal = thread.goal is not None, None
        reply(result={"cleared": had_one})
        if had_one:
            self._announce_change(thread, wire)
        return LATER

    def _announce_change(self, thread, wire):
        """Whoever made it is told, subscribed or not."""
        subscribers = thread.subscribers
        thread.subscribers = list(dict.fromkeys([*subscribers, wire]))
        self._announce(thread)
        thread.subscribers = subscribers


def _is(goal, status):
    return goal is not None and goal.status == status


def _usage(tokens):
    return {"totalTokens": tokens, "inputTokens": tokens, "outputTokens": 0}
