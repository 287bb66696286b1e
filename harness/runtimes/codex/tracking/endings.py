"""How a turn ended, from its last notification or from what Codex has stored."""

import json
from collections.abc import Collection, Sequence
from typing import Any

from harness.queue.model import Delivery, End, Ending, RunKind
from harness.runtimes.codex.tracking.decisions import ERRORS
from harness.runtimes.codex.tracking.items import is_output
from harness.runtimes.codex.tracking.stored import Resumed, Stored
from protocol import errors, messages

OWN_RUNS = (RunKind.REVIEW, RunKind.COMPACT)
"""Runs whose prompt Codex writes itself."""
_MIN_UNQUOTED_CHARS = 8
"""A shorter message may be a word of the error's own, unless it stands in quotes."""

ONE_PROVIDER = "This Codex serves one provider: upgrade it, or give the profile its own runtime"


def ending_of(turn: messages.Turn) -> Ending:
    if turn.status in ("interrupted", "inProgress"):
        return Ending(End.INTERRUPTED)
    if turn.error is None and turn.status != "failed":
        return Ending(End.COMPLETED)
    error = turn.error or messages.TurnError("the turn failed")
    # Codex 0.154 and older give a failed login no code of its own.
    if error.message.startswith("unexpected status 401 "):
        return Ending(End.BLOCKED, error.message)
    return Ending(_end_for(error.codex_error_info), error.message)


def refused_start(error: errors.CodexError, opening: Delivery | None) -> Ending | None:
    """`None` if the turn may have started after all, or the thread must be loaded again."""
    reason = str(error)
    if opening:
        reason = _without_input(reason, opening)
    if isinstance(error, errors.InputTooLarge | errors.InvalidRequest):
        return Ending(End.INVALID, reason)
    if isinstance(error, errors.RpcError) and "modelProviderMismatch" in str(error.data):
        reason += f" {ONE_PROVIDER}"
    if isinstance(error, errors.RpcError) and not isinstance(error, errors.ThreadNotLoaded):
        return Ending(End.FAILED, f"Codex did not start the run: {reason}")
    return None


def own_turn(opening_id: str | None, resumed: Resumed, items: Sequence[Stored]) -> str | None:
    """For a run that never learnt its turn's id."""
    if opening_id:
        return next((turn.id for turn, item in items if item.client_id == opening_id), None)
    if resumed.newest is None:
        return None
    if resumed.newest_has_delivery:
        return None  # A continuation has no opening message, and could not be steered yet.
    return resumed.newest.id


def last_own_turn(
    newest: str | None, items: Sequence[Stored], pending: Collection[str]
) -> str | None:
    """A turn that has input, and none of ours, is another client's. Its ending is not ours."""
    with_input = {turn.id for turn, item in items if item.type == "userMessage"}
    strangers = with_input - {turn.id for turn, item in items if item.client_id in pending}
    if newest not in strangers:
        return newest
    return next((turn.id for turn, _ in reversed(items) if turn.id not in strangers), None)


def stored_ending(kind: RunKind, thread: messages.Thread, items: Sequence[Stored]) -> Ending | None:
    """`None` if the turn never began, or was cut short."""
    if not items:
        return None
    ending = ending_of(items[-1].turn)
    if ending.status is End.INTERRUPTED:
        return None
    if ending.status is not End.COMPLETED:
        return ending
    # Codex 0.144 stores a failed turn as completed, and a review too, from its start.
    if thread.status.type == "systemError" and items[-1].item.type != "agentMessage":
        return Ending(End.FAILED, "the turn failed while the connection was down")
    if kind not in OWN_RUNS and not any(is_output(item) for _, item in items):
        return None
    reviewed = any(item.type == "exitedReviewMode" for _, item in items)
    if kind is RunKind.REVIEW and not reviewed:
        return None
    return ending


def _without_input(reason: str, delivery: Delivery) -> str:
    """Codex may quote what it refuses, and a run's reason is logged."""
    for part in delivery.parts:
        for content in filter(None, (part.text, *part.images)):
            forms = [json.dumps(content, ensure_ascii=False), f"`{content}`"]
            if len(content) >= _MIN_UNQUOTED_CHARS:
                forms.append(content)
            for form in forms:
                reason = reason.replace(form, "[message]")
    return reason


def _end_for(info: Any) -> End:
    """`info` is a code, or an object with the code as its one key."""
    code = info
    if isinstance(info, dict) and info:
        code, details = next(iter(info.items()))
        # A failed login with an API key is reported as a failed connection.
        if isinstance(details, dict) and details.get("httpStatusCode") == 401:
            code = "unauthorized"
    return ERRORS.get(str(code), End.FAILED)
