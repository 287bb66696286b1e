"""Writes the log from the events, once they are stored. So the two never disagree.

A line holds ids and codes, and the reason of a failure. What people and the model wrote stays out:
a message's text is logged at DEBUG alone. What a user chose is quoted, so it cannot forge a line.
"""

import logging

from harness import events
from harness.queue.model import State

log = logging.getLogger("midturn")

_REFUSALS = (State.REJECTED, State.DROPPED, State.SUMMARIZED)
_QUOTING_NOTICES = (
    *("goal_", "background_", "hook", "approval_review"),
    *("setup_", "sync_", "undo", "publish_done", "publish_failed", "files_kept"),
)
"""Their text quotes what a person, the model or a shell command wrote."""


def write(
    level: int,
    what: str,
    session: str,
    run: str | None = None,
    message_id: str | None = None,
    error: Exception | None = None,
) -> None:
    if not log.isEnabledFor(level):
        return
    ids = {"session": session, "run": run, "message_id": message_id}
    named = " ".join(f"{key}={value!r}" for key, value in ids.items() if value is not None)
    log.log(level, "%s (%s)", what, named, extra=ids, exc_info=error)


def log_event(event: events.Event) -> None:
    level = logging.INFO
    match event:
        case events.RunEnded(status="failed"):
            level, what = logging.WARNING, f"run failed: {event.reason!r}"
        case events.Notice() if event.code.startswith(_QUOTING_NOTICES):
            what = f"notice {event.code}"
        case events.Notice(code="forgotten"):
            what = "session forgotten"
        case events.Notice():
            level, what = logging.WARNING, f"notice {event.code}: {event.text!r}"
        case _ if not log.isEnabledFor(level):
            return
        case events.RunStarted():
            what = f"run started: {event.kind}"
        case events.RunEnded():
            what = f"run {event.status}"
        case events.DeliveryMade():
            what = f"delivering via {event.via}: {list(event.messages)}"
        case events.ApprovalRequested():
            what = f"approval {event.request_id} requested: {event.kind}"
        case events.ApprovalResolved():
            what = f"approval {event.request_id} {event.outcome}"
            if event.by:
                what += f" by {event.by!r}"
        case _:
            return
    write(level, what, event.session, event.run)


def log_receipt(receipt: events.ReceiptChanged, before: events.ReceiptChanged | None) -> None:
    if not log.isEnabledFor(logging.INFO):
        return

    def note(level: int, what: str) -> None:
        write(level, what, receipt.session, message_id=receipt.id)

    if before is None:
        note(logging.DEBUG, f"message arrived: {receipt.preview!r}")
    if receipt.fallback and not (before and before.fallback == receipt.fallback):
        note(logging.INFO, f"steer falls back: {receipt.fallback}")
    if receipt.redelivered and not (before and before.redelivered):
        note(logging.INFO, "message will be redelivered")
    if receipt.state in _REFUSALS or receipt.state is State.FAILED:
        note(logging.INFO, f"message {receipt.state}: {receipt.code}")
    else:
        note(logging.DEBUG, f"message {receipt.state}")
