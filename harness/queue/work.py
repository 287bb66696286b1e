"""Work that a runtime starts by itself: turns that nobody asked for, goals and subagents."""

import math
from enum import StrEnum, auto

from msgspec import Struct

from harness.queue.message import Message, Reason
from harness.queue.model import Route


class GoalState(StrEnum):
    ACTIVE = auto()
    PAUSED = auto()
    BLOCKED = auto()
    USAGE_LIMITED = auto()
    BUDGET_LIMITED = auto()
    COMPLETE = auto()
    CLEARED = auto()
    """The runtime has yet to hear of that. No status shows such a goal."""


GOAL_IS_OVER = (GoalState.COMPLETE, GoalState.CLEARED)
"""Such a goal no longer belongs to a role, so anyone may replace it."""


class Goal(Struct, frozen=True):
    """Something that the agent works toward, turn after turn, with no further message."""

    objective: str
    state: GoalState = GoalState.ACTIVE
    token_budget: int | None = None
    tokens_used: int = 0
    """Uncached input, and output, while it was active. It includes the subagents'."""


class Subagent(Struct, frozen=True):
    id: str
    task: str = ""
    """The start of what it was asked, or its name."""


class BackgroundCommand(Struct, frozen=True):
    id: str
    command: str
    subagent: str | None = None
    """The one that started it. Every stop ends such a command."""


class Activity(Struct, frozen=True):
    """What goes on in a session outside its run."""

    turn: bool = False
    """A turn has begun that no run follows."""
    subagents: tuple[Subagent, ...] = ()
    background: tuple[BackgroundCommand, ...] = ()


class Origin(Struct, frozen=True, omit_defaults=True):
    """The message that led to some work. That work answers there, and belongs to that sender."""

    sender: str | None = None
    route: Route | None = None
    lane: str = "main"
    role: str | None = None
    plan: bool = False
    """The work is read-only, and in plan mode."""

    @property
    def routes(self) -> tuple[Route, ...]:
        if self.route is None:
            return ()
        return (self.route,)


def origin_of(message: Message) -> Origin:
    return Origin(message.sender, message.route, message.lane, message.role)


class WorkRecord(Struct, frozen=True, omit_defaults=True):
    """The part of `Work` that is stored, so fields are only ever added."""

    origin: Origin = Origin()
    goal: Goal | None = None
    goal_origin: Origin = Origin()
    unfinished: bool = False
    """The runtime may go on with it while no host is there."""
    owed_stop: Reason | None = None
    goal_turns: int = 0

    @property
    def busy(self) -> bool:
        return self.unfinished or (self.goal is not None and self.goal.state is GoalState.ACTIVE)


class Work:
    def __init__(self, stored: WorkRecord) -> None:
        self.stored = stored
        self.origin = stored.origin
        """Of the latest run."""
        self.goal = stored.goal
        self.goal_origin = stored.goal_origin
        self.goal_turns = stored.goal_turns
        """How many turns the goal has had since anyone last had a say."""
        self.goal_digests: tuple[int, ...] = ()
        """Of the latest of those turns."""
        self.activity = Activity()
        self.unfinished = False
        """Some was going on when the runtime was last heard from, and must be looked for."""
        self.owed_stop: Reason | None = None
        """A stop has been asked for, and something that it must end may still be going."""
        self.ends_background = False
        """That stop is for the commands of earlier runs too."""
        self.limit_s = math.inf
        self.limit_at = math.inf
        """Subagents get one more time limit of a run, from the end of the latest."""

    @property
    def active_goal(self) -> Goal | None:
        if self.goal and self.goal.state is GoalState.ACTIVE:
            return self.goal
        return None

    def commands_to_end(self, ends_background: bool) -> list[BackgroundCommand]:
        return [each for each in self.activity.background if each.subagent or ends_background]

    @property
    def outlives_stop(self) -> bool:
        return bool(self.activity.subagents or self.ends_background or self.commands_to_end(False))
