"""What the harness needs of a store. tests/store/test_contract.py holds every store to it.

The interface is one write and a few reads by key. So that it fits a database server as well as a
file:

- Every call is async, and no transaction spans two calls.
- The store numbers the events and keeps the time. Nothing is counted in the process that calls it,
  so several may write to one store, each for sessions of its own.
- Nothing asks for all messages or all events. Work is found and loaded session by session.

Every method raises `StoreError`.
"""

from collections.abc import Sequence
from typing import Protocol

from harness.events import ReceiptChanged
from harness.store.notes import NoteStore
from harness.store.posts import PostStore
from harness.store.records import (
    Batch,
    EventPage,
    Forgotten,
    HeldThread,
    HistoryItem,
    Listing,
    PastMessage,
    Pruned,
    Retention,
    SessionRecord,
    TokenCount,
    TranscriptPage,
    Unsettled,
)


class Store(Protocol):
    @property
    def id(self) -> str:
        """Random, and fixed for as long as the store exists. A `seq` means nothing in another."""

    @property
    def durable(self) -> bool:
        """Whether it outlives the process. If not, a message is of no use to it until settled."""

    @property
    def posts(self) -> PostStore: ...

    @property
    def notes(self) -> NoteStore: ...

    async def commit(self, batch: Batch) -> None:
        """Store all of it or none, and give each of its events its `seq`.

        The numbers rise in the order of the commits, so a reader never sees one before a lower one.
        """

    async def prune(self, retention: Retention) -> Pruned:
        """Delete a bounded amount of what is too old. Nothing unsettled or busy ever is.

        A settled post is kept as long as a receipt. A post that waits keeps its attachment, and
        one that was given up keeps it within `attachment_bytes`.

        Age must be measured on a clock that cannot jump.
        """

    async def sweep(self) -> bool:
        """Delete some items of replaced transcripts and dead drafts. False if there were none.

        A commit that replaces a transcript deletes only `SWEPT_BYTES` of it, and hides the rest.
        """

    async def finish_forgetting(self, forgotten: Forgotten) -> None:
        """After its commit: return once no log of the store, and no live host, has a copy."""

    async def session(self, session: str) -> SessionRecord | None: ...

    async def sessions(self, after: str, limit: int) -> list[str]:
        """The keys that have a record, in the order of their code points."""

    async def recent_sessions(
        self, prefix: str, after: Listing | None, limit: int
    ) -> list[Listing]:
        """Those that have a record and the prefix, by falling `active_at` and then falling key."""

    async def listings(self, sessions: Sequence[str]) -> list[Listing]:
        """Of those of these sessions that have a record, in any order."""

    async def sessions_with_work(self) -> list[str]:
        """Those with an unsettled message, or whose record is `busy`."""

    async def unsettled(self, session: str, *, with_bodies: bool = True) -> list[Unsettled]:
        """Their images stay in the store: see `queue.message.with_image_references`.

        Without bodies, a message that has a receipt is a stand-in, with the preview as its text.
        """

    async def images(self, session: str, message_id: str) -> tuple[str, ...]:
        """The data URLs of an unsettled message."""

    async def receipt(self, session: str, message_id: str) -> ReceiptChanged | None: ...

    async def transcript(self, session: str, after: int = 0) -> TranscriptPage:
        """The first items past that position. See `TRANSCRIPT_PAGE_BYTES`."""

    async def attachment(
        self, session: str, attachment_id: str, start: int = 0, size: int | None = None
    ) -> bytes | None:
        """Its bytes from `start`, and no more than `size` of them."""

    async def history(self, session: str, after: int, limit: int) -> list[HistoryItem]:
        """Settled messages and replies with `seq > after`, in that order. See `PAGE_BYTES`."""

    async def past_message(self, session: str, message_id: str) -> PastMessage | None: ...

    async def usage(self, session: str) -> list[TokenCount]:
        """The sums of its `usage` events, which outlast those."""

    async def usage_since(self, day: int, payer: str | None = None) -> list[TokenCount]:
        """The sums over all sessions from that day on, by `payer_of` their senders.

        No session's end changes them, so that `forget` refills nobody's budget. They have names
        only if `payer` is left out, and as far as `named_totals` finds them.
        """

    async def session_of(self, thread: str) -> str | None:
        """The session that goes on in that thread. It is rarely asked, and may be slow."""

    async def sessions_that_had(self, thread: str) -> list[str]:
        """Those whose `threads` has that one. It is rarely asked, and may be slow."""

    async def threads(self, session: str) -> list[HeldThread]:
        """All that it has had, newest first. They outlast its record, as they do in the runtime."""

    async def last_seq(self) -> int:
        """0 if there has never been an event."""

    async def events(self, session: str | None, after: int, until: int, limit: int) -> EventPage:
        """Those of one session or of all, with `after < seq <= until`, oldest first.

        A page ends before the event that would take it past `EVENT_PAGE_BYTES`, unless that is
        its first. So only an empty page is the end.
        """
