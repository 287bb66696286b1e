"""The runtime contract, for those who write a runtime of their own."""

from harness.queue.model import Delivery, End, Ending, Fallback, Part, RunKind
from harness.runtimes.contract import (
    SKIPPED,
    Decision,
    InvalidDelivery,
    Run,
    Runtime,
    SteerRefused,
    Transcript,
)

__all__ = [
    "SKIPPED",
    "Decision",
    "Delivery",
    "End",
    "Ending",
    "Fallback",
    "InvalidDelivery",
    "Part",
    "Run",
    "RunKind",
    "Runtime",
    "SteerRefused",
    "Transcript",
]
