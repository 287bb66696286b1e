"""What the store keeps, and the batch of changes that is its only kind of write."""

from typing import Any

from msgspec import Struct


class SessionRecord(Struct, omit_defaults=True):
    thread: str | None = None
    fresh: bool = False
    """`/new` was sent: the next run starts a new conversation."""
    override: dict[str, Any] = {}
    starter: str | None = None
    """Who started the last run. One that a subagent's result starts is theirs too."""
    run: str | None = None
    approvals: tuple[str, ...] = ()
    """With `run`: what is open, so that the next process can announce its end."""


class MessageRow(Struct):
    receipt: bytes | None
    progress: bytes | None
    """`None` once the message has its outcome."""
    seq: int
    body: bytes | None = None
    """Given with the first write only: it never changes, and can be large."""


class Batch(Struct):
    """Changes that are committed together, or not at all."""

    messages: dict[tuple[str, str], MessageRow] = {}
    sessions: dict[str, bytes] = {}
    events: list[tuple[int, str, bytes]] = []
    transcripts: list[tuple[str, bytes | None]] = []
    """An item to append, or `None` to empty that session's transcript."""

    def __bool__(self) -> bool:
        return bool(self.messages or self.sessions or self.events or self.transcripts)
