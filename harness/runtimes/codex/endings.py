"""How a turn ended, from its last notification or from what Codex has stored."""

from collections.abc import Sequence
from typing import Any

from harness.queue.model import End, Ending, RunKind
from harness.runtimes.codex import history
from harness.runtimes.codex.items import is_output
from harness.runtimes.contract import Run
from protocol import messages

OWN_RUNS = (RunKind.REVIEW, RunKind.COMPACT)
_BLOCKING = ("usageLimitExceeded", "unauthorized")


def ending_of(turn: messages.Turn) -> Ending:
    if turn.status in ("interrupted", "inProgress"):
        return Ending(End.INTERRUPTED)
    if turn.error is None and turn.status != "failed":
        return Ending(End.COMPLETED)
    error = turn.error or messages.TurnError("the turn failed")
    # Codex 0.154 and older give a failed login no code of its own.
    blocked = _blocks(error.codex_error_info) or error.message.startswith("unexpected status 401 ")
    return Ending(End.BLOCKED if blocked else End.FAILED, error.message)


def own_turn(run: Run, newest: messages.Turn | None, items: Sequence[history.Stored]) -> str | None:
    """For a run that never learnt its turn's id."""
    if run.input:
        return next((turn.id for turn, item in items if item.client_id == run.input.id), None)
    if newest and run.kind is RunKind.TURN and any(raw.get("clientId") for raw in newest.items):
        return None  # A continuation has no opening message, and could not be steered yet.
    return newest.id if newest else None


def stored_ending(
    run: Run, thread: messages.Thread, items: Sequence[history.Stored]
) -> Ending | None:
    """`None` if the turn never began, or was cut short."""
    if not items or (ending := ending_of(items[-1].turn)).status is End.INTERRUPTED:
        return None
    if ending.status is not End.COMPLETED:
        return ending
    # Codex 0.144 stores a failed turn as completed, and a review too, from its start.
    if thread.status.type == "systemError" and items[-1].item.type != "agentMessage":
        return Ending(End.FAILED, "the turn failed while the connection was down")
    if run.kind not in OWN_RUNS and not any(is_output(item) for _, item in items):
        return None
    reviewed = any(item.type == "exitedReviewMode" for _, item in items)
    return ending if reviewed or run.kind is not RunKind.REVIEW else None


def _blocks(info: Any) -> bool:
    """A failed login with an API key is reported as a failed connection with status 401."""
    if isinstance(info, dict):
        return any(isinstance(v, dict) and v.get("httpStatusCode") == 401 for v in info.values())
    return info in _BLOCKING
