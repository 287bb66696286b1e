"""What Codex and the harness each have on record, when a run must catch up on its turn."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec

from protocol.messages import Item, Thread, Turn


class Stored(NamedTuple):
    turn: Turn
    item: Item


class Deliveries(NamedTuple):
    """The deliveries without an outcome, oldest first, and those of them that have a reply."""

    pending: Sequence[str]
    answered: Collection[str] = ()


class History(NamedTuple):
    items: Sequence[Stored]
    """Oldest first."""
    unread: Collection[str] = ()
    """The turns whose every answer is due, but for those in the bookmark.

    Of any other, all that is known is which deliveries have a reply.
    """


class _Page(msgspec.Struct):
    data: list[Turn] = []


class Resumed(msgspec.Struct, rename="camel"):
    """A thread at the instant of subscribing: the connection hears all that follows, no more."""

    thread: Thread
    initial_turns_page: _Page | None = None
    has_other_permissions: bool = False
    """Than the resume asked for. This is our finding, and no part of Codex's reply."""
    newest_has_delivery: bool = False
    """Also our finding. It is looked up only for a continuation that never learnt its turn's id."""

    @property
    def busy(self) -> bool:
        return self.thread.status.type == "active"

    @property
    def newest(self) -> Turn | None:
        if self.initial_turns_page is None:
            return None
        return next(iter(self.initial_turns_page.data), None)

    @property
    def running(self) -> Turn | None:
        """If it came with its items, they include the tools that have started and not ended."""
        if not self.busy or self.initial_turns_page is None:
            return None
        turns = self.initial_turns_page.data
        return next((turn for turn in turns if turn.status == "inProgress"), None)
