"""Where the journal meets the outboxes: it has posts added to a batch, and wakes their takers."""

import anyio

from harness.errors import MidturnError
from harness.events import ApprovalResolved
from harness.outbox.drafting import draft
from harness.store.records import Batch


class Dispatch:
    def __init__(self) -> None:
        self.in_use = False
        """Whether an outbox may be registered. Until then, no post is even drafted."""
        self.closed = False
        self.failure: MidturnError | None = None
        self._changed: anyio.Event | None = None

    def add_posts(self, batch: Batch) -> None:
        if self.in_use:
            batch.posts = draft(batch.events)
            batch.resolved = [each for each in batch.events if isinstance(each, ApprovalResolved)]

    def committed(self, batch: Batch) -> None:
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
