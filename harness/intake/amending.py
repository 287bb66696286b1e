"""Changes a message that has been accepted: its text, its place, or a failure."""

import hashlib

from msgspec.structs import replace

from harness.errors import ConfigError
from harness.intake.limits import Rejected, check_text
from harness.queue import facts
from harness.queue.message import Kind, Message
from harness.queue.model import State
from harness.receipts import Receipt
from harness.sessions.session import Session
from harness.store.records import PastMessage


def edit(session: Session, message_id: str, text: str) -> bool:
    """It never awaits, so the message is either changed or on its way, and not both."""
    entry = session.queue.entries.editable(message_id)
    if entry is None:
        return False
    message = entry.message
    if message.kind not in (Kind.CHAT, Kind.REVIEW):
        raise ConfigError(f"a {message.kind} has no text of a person's to edit")
    may_be_empty = bool(message.images or message.files) or message.kind is Kind.REVIEW
    try:
        limit = session.team.max_input_chars
        check_text(replace(message, text=text), limit, may_be_empty=may_be_empty)
    except Rejected as error:
        raise ConfigError(f"the edit is refused: {error.reason.text}") from None
    session.apply(facts.Edit(message_id, text))
    return True


def promote(session: Session, message_id: str) -> bool:
    if session.queue.entries.waiting.get(message_id) is None:
        return False
    session.apply(facts.Promote(message_id))
    return True


def second_try(message_id: str, receipt: Receipt | None, past: PastMessage | None) -> Message:
    """Its id follows from the first one's, so asking twice runs it once."""
    if receipt is None:
        raise ConfigError(f"this session has no message {message_id!r:.60}")
    if receipt.state is not State.FAILED:
        raise ConfigError(f"only a failed message can be retried, and this is {receipt.state}")
    if past is None or past.failed is None:
        raise ConfigError("the message's text is not in the history; send it again")
    digest = hashlib.sha256(message_id.encode()).hexdigest()[:16]
    return replace(past.failed, id=f"retry:{digest}")
