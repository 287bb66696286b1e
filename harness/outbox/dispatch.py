"""Where the journal meets the outboxes: it has posts added to a batch, and wakes their takers."""

from collections.abc import Iterable

import anyio

from harness.errors import MidturnError
from harness.events import ApprovalResolved, ReceiptChanged
from harness.outbox.drafting import draft, line_of
from harness.outbox.trials import Trials
from harness.queue.message import Kind, Message
from harness.store.records import Batch


class Dispatch:
    def __init__(self) -> None:
        self.in_use = False
        """Whether an outbox may be registered. Until then, no post is even drafted."""
        self.trials = Trials()
        self.closed = False
        self.failure: MidturnError | None = None
        self._forewarned: set[tuple[str, str]] = set()
        self._changed: anyio.Event | None = None
        self.store_used = anyio.Event()
        """Set when this host has added or taken posts, so the store may have given some up."""

    def forewarn(self, stopper: Message, stopped: Iterable[Message]) -> None:
        """A chat that sees `stopper` need not be told that it has stopped the chat's messages."""
        if not self.in_use:
            return
        line = line_of(stopper.session, stopper.route)
        for message in stopped:
            if message.kind is not Kind.SUMMARY and line_of(message.session, message.route) == line:
                self._forewarned.add((message.session, message.id))

    def add_posts(self, batch: Batch) -> None:
        if not self.in_use:
            return
        batch.posts = draft(batch.events, self._forewarned)
        for event in batch.events:
            if isinstance(event, ApprovalResolved):
                batch.resolved.append(event)
            elif isinstance(event, ReceiptChanged) and event.state.final:
                self._forewarned.discard((event.session, event.id))

    def committed(self, batch: Batch) -> None:
        if batch.posts:
            self.store_used.set()
        if batch.posts or batch.resolved or batch.forgotten:
            self.wake()

    def next_change(self) -> anyio.Event:
        """Get it before looking into the store, so that no change falls between the two."""
        self._changed = self._changed or anyio.Event()
        return self._changed

    def wake(self) -> None:
        if self._changed:
            self._changed.set()
            self._changed = None

    def close(self, failure: MidturnError | None) -> None:
        self.closed, self.failure = True, failure
        self.wake()
