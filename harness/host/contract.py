"""What `Harness` needs of the host that it runs on: one alone, or one of several."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Concatenate, ParamSpec, Protocol, TypeAlias, TypeVar

from harness.host.session_calls import SessionCalls
from harness.intake.submission import Submission
from harness.outbox.outboxes import Outboxes
from harness.outbox.subscriptions import Subscribers
from harness.receipts import Receipt
from harness.sessions.status import Load
from harness.store.contract import Store

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")
Method: TypeAlias = Callable[Concatenate[SessionCalls, str, Arguments], Awaitable[Answer]]


class Host(Protocol):
    @property
    def store(self) -> Store: ...

    @property
    def subscribers(self) -> Subscribers: ...

    @property
    def outboxes(self) -> Outboxes: ...

    @property
    def closed(self) -> bool: ...

    @property
    def own_calls(self) -> SessionCalls:
        """The calls on the sessions that this host owns."""

    async def call(
        self,
        method: Method[Arguments, Answer],
        session: str,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Answer:
        """Have the session's owner carry it out."""

    async def accept(self, submission: Submission) -> Receipt:
        """Once it has closed, this gives a rejected receipt."""

    async def receipt(self, session: str, message_id: str) -> Receipt | None: ...

    async def flush(self) -> None:
        """Return once all that this host has changed so far can be read from the store."""

    async def hear_others(self) -> None:
        """Return once all that other hosts have stored so far has been published here."""

    async def clear_lane(self, lane: str) -> int: ...

    async def drain(self, timeout_s: float) -> None: ...

    def load(self) -> Load: ...

    def duty(self, name: str) -> AbstractAsyncContextManager[object]:
        """See `Harness.duty`."""
