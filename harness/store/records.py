"""What the store keeps, and the batch of changes that is its only kind of write."""

from typing import Any

from msgspec import Struct

from harness.events import Event, ReceiptChanged
from harness.queue.entry import Entry
from harness.queue.work import WorkRecord


class SessionRecord(Struct, omit_defaults=True):
    """It is stored, so fields are only ever added. A field is replaced, never changed in place."""

    thread: str | None = None
    fresh: bool = False
    """`/new` was sent: the next run starts a new conversation."""
    override: dict[str, Any] = {}
    work: WorkRecord = WorkRecord()
    run: str | None = None
    approvals: tuple[str, ...] = ()
    """With `run`: what is open, so that the next process can announce its end."""

    @property
    def busy(self) -> bool:
        """Whether the next process has something to do here, even if no message is left."""
        return bool(self.run or self.approvals or self.work.busy)


class MessageChange(Struct):
    entry: Entry
    receipt: ReceiptChanged | None
    """Its latest. A summary has none."""
    is_new: bool
    """Only then is the message itself written: it never changes, and can be large."""


class TranscriptChange(Struct):
    session: str
    items: tuple[bytes, ...]
    replaces: bool
    """The items replace the transcript, rather than add to it."""


class Batch(Struct):
    """Changes that are committed together, or not at all."""

    messages: dict[tuple[str, str], MessageChange] = {}
    sessions: dict[str, SessionRecord] = {}
    events: list[Event] = []
    transcripts: list[TranscriptChange] = []
    attachments: dict[tuple[str, str], bytes] = {}
    """By session and id. Each comes with the event that announces it."""

    def __bool__(self) -> bool:
        return bool(self.messages or self.sessions or self.events or self.transcripts)


class Unsettled(Struct):
    """A message that has no outcome yet."""

    entry: Entry
    receipt: ReceiptChanged | None


class EventPage(Struct):
    events: list[Event]
    pruned_seq: int
    """Whoever stands before this `seq` has missed an event. It is read with the page, at once."""


class Retention(Struct, frozen=True):
    events: int
    receipts_s: float
    sessions_s: float = 180 * 86_400
    attachment_bytes: int = 512 * 1024 * 1024
    """Of all attachments together. Within that, they are kept as long as receipts."""


class Pruned(Struct, frozen=True):
    events: int = 0
    receipts: int = 0
    sessions: int = 0
    attachments: int = 0
