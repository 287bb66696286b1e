"""The protocol checks. An id is never renamed, and never used for anything else."""

from harness.conformance.checks import (
    account,
    goals,
    interface,
    permissions,
    quirks,
    settings,
    steering,
    subagents,
    threads,
    tools,
    turns,
)

_TOPICS = [
    interface,
    turns,
    steering,
    tools,
    threads,
    quirks,
    goals,
    subagents,
    settings,
    account,
    permissions,
]

CHECKS = [check for topic in _TOPICS for check in topic.checks]
"""The requirements, and then the quirks."""
CHECKS.sort(key=lambda check: check.id.startswith("quirk."))
