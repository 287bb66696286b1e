"""The protocol checks. An id is never renamed, and never used for anything else."""

from harness.conformance.checks import (
    account,
    background,
    goals,
    history,
    profiles,
    quirks,
    settings,
    steering,
    subagents,
    threads,
    tools,
    turns,
)

_TOPICS = [turns, steering, tools, threads, history, quirks]
_TOPICS += [goals, subagents, background, settings, profiles, account]

CHECKS = [check for topic in _TOPICS for check in topic.checks]
"""The requirements, and then the quirks."""
CHECKS.sort(key=lambda check: check.id.startswith("quirk."))
