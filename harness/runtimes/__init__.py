"""The runtime contract, for those who write a runtime of their own."""

from harness.queue.model import Delivery, End, Ending, Fallback, Part, RunKind, Unanswered
from harness.queue.work import Activity, BackgroundCommand, Goal, GoalState, Subagent
from harness.runtimes.contract import (
    SKIPPED,
    Decision,
    InvalidDelivery,
    OwnWork,
    Run,
    Runtime,
    SteerRefused,
    Transcript,
)
from harness.runtimes.setup import Conversation, Setup

__all__ = [
    "SKIPPED",
    "Activity",
    "BackgroundCommand",
    "Conversation",
    "Decision",
    "Delivery",
    "End",
    "Ending",
    "Fallback",
    "Goal",
    "GoalState",
    "InvalidDelivery",
    "OwnWork",
    "Part",
    "Run",
    "RunKind",
    "Runtime",
    "Setup",
    "SteerRefused",
    "Subagent",
    "Transcript",
    "Unanswered",
]
