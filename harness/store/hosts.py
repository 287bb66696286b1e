"""What several hosts need of the store that they share. See tests/store/test_hosts.py.

A host joins for a term, under a new random id. That id is its fencing token: a call that names a
term which is over raises `LeaseLost`, and changes nothing. A term ends when its host leaves, or
when its lease runs out by the store's clock, and never comes back. Its sessions then have no owner.

Every call may be repeated, so one whose answer was lost is simply made again. None holds a lock
while it waits for its caller, so a frozen host holds up no other.
"""

from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Literal, Protocol

from msgspec import Struct

from harness.errors import StoreError
from harness.events import Event
from harness.store.contract import Store
from harness.store.records import Batch, HeldThread, SessionRecord

FORGOTTEN_HINT = "forgotten"


class StoreAway(StoreError):
    """The store did not answer. The call may or may not have been carried out."""


class LeaseLost(StoreError):
    """The host's term is over. What it was doing may or may not have been stored."""


class Capacity(Struct, frozen=True):
    """What a host tells the others with each renewal."""

    accepting: bool
    free: dict[str, int] = {}
    """The slots that nobody holds or waits for, in each lane that is in use there."""


class Membership(Struct, frozen=True):
    others: dict[str, Capacity]
    """By term."""
    orphans: list[str]
    """Some sessions that have no owner, though they may have work, and no other heir."""


class Claim(Struct, frozen=True):
    owner: str
    """A term. The rest is given only if that is the claimant's."""
    record: SessionRecord | None = None
    has_work: bool = False


class Delta(Struct, array_like=True):
    """A piece of streamed text, for the subscribers of other hosts."""

    kind: Literal["text", "reasoning"]
    session: str
    run: str
    text: str
    after: int
    """On its way in: how many events of its batch it follows. On its way out: that event's seq."""
    number: int = 0
    """On its way out. It rises from one delta to the next."""


class Updates(Struct, frozen=True):
    items: list[Event | Delta]
    """In the order in which they were made."""
    pruned_seq: int
    is_all: bool


class Mail(Struct, frozen=True):
    calls: list[tuple[str, bytes]]
    """With their ids, in the order in which they were sent."""
    answers: dict[str, bytes | None]
    """`None` for a call whose answer will never come."""
    is_all: bool


class Leftover(Struct, frozen=True):
    """Something of a forgotten session that a host may have: its files, or else one thread."""

    number: int
    folder: str
    at: float
    thread: HeldThread | None


class HostStore(Protocol):
    async def join(self, term: str, name: str, lease_s: float) -> None: ...

    async def renew(self, term: str, lease_s: float, capacity: Capacity) -> Membership:
        """It also ends the terms whose leases have run out."""

    async def leave(self, term: str) -> None:
        """No error if it is over already."""

    async def claim(self, term: str, sessions: Collection[str]) -> dict[str, Claim]:
        """Own those that have no owner. One that changes hands just then may be left out."""

    async def release(self, term: str, new_owners: Mapping[str, str | None]) -> None:
        """By session, the term to which it is offered if it has work. `None` is any."""

    async def commit(self, term: str, number: int, batch: Batch, deltas: Sequence[Delta]) -> None:
        """`Store.commit`, for sessions that the term owns. `number` rises from one to the next."""

    async def updates(self, term: str, after_seq: int, after_delta: int) -> Updates:
        """A bounded amount of what has been committed, less that term's own deltas."""

    async def send(self, term: str, owner: str, call_id: str, request: bytes) -> bool:
        """Put a call in the owner's inbox, and hint at it. False if that term is over."""

    async def answer(self, call_id: str, answer: bytes) -> None: ...

    async def mail(
        self, term: str, serving: Collection[str], awaited: Collection[str], done: Collection[str]
    ) -> Mail:
        """Some unanswered calls other than `serving`, and answers to `awaited`. `done` go."""

    async def leftovers(self, term: str, after: int) -> list[Leftover]:
        """The next ones, by their numbers. The term has dealt with those up to `after`.

        A thread that a session has taken up again is no longer among them.
        """

    async def take_duty(self, term: str, name: str) -> bool:
        """True if nobody else has it."""

    async def give_duty_back(self, term: str, name: str) -> None: ...

    async def hint(self, topics: Collection[str]) -> None:
        """Tell every listener, if that can be done. Nothing may depend on it."""

    def hints(self) -> AbstractAsyncContextManager[AsyncIterator[str] | None]:
        """`None` where hints cannot be heard. The iterator raises `StoreAway`."""


def mail_hint(term: str) -> str:
    return f"mail {term}"


class SharedStore(Store, Protocol):
    @property
    def hosts(self) -> HostStore: ...
