"""What of a session goes into its history, and how that is read back."""

from msgspec.json import encode

from harness.events import ReceiptChanged, Reply
from harness.queue.entry import Entry
from harness.queue.model import State
from harness.store.records import HistoryChange, HistoryItem, one_page

MAX_PAGE = 1000
_NOT_CONVERSATION = (State.HANDLED, State.REJECTED)


def of_message(entry: Entry, arrival: ReceiptChanged) -> HistoryChange | None:
    """`arrival` is its first receipt. Commands and rejected messages are left out."""
    message = entry.message
    if entry.state in _NOT_CONVERSATION:
        return None
    item = HistoryItem(
        kind="message",
        text=message.text,
        id=message.id,
        sender=message.sender,
        role=message.role,
        state=entry.state,
        run=entry.run,
        files=tuple(file.name for file in message.files),
        images=len(message.images),
    )
    change = HistoryChange(item, arrival, entry.mark)
    if entry.state is State.FAILED:
        change.failed = message
    return change


def of_reply(reply: Reply) -> HistoryChange:
    answers = tuple(message.id for message in reply.messages)
    return HistoryChange(
        HistoryItem(kind="reply", text=reply.text, run=reply.run, answers=answers), reply
    )


def merged(
    stored: list[HistoryItem], unsettled: list[HistoryItem], after: int, limit: int
) -> list[HistoryItem]:
    """A message that was settled while the store was read is in both, and the store's is newer.

    It is measured as the store measures, so it never goes on past a stored page that is full.
    """
    by_seq = {item.seq: item for item in (*unsettled, *stored) if item.seq > after}
    items = (by_seq[seq] for seq in sorted(by_seq)[:limit])
    return one_page(items, lambda item: len(encode(item)))
