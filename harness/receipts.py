"""A caller's view of one message."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, Protocol, Self

import anyio
import msgspec

from harness.errors import MidturnError
from harness.events import Event, ReceiptChanged
from harness.own_loop import OwnLoop
from harness.queue.entry import Entry
from harness.queue.message import Kind, Message
from harness.queue.model import Fallback, State, Via

PREVIEW_CHARS = 1000


class Issuer(Protocol):
    """The harness that has handed a receipt to its caller."""

    _own_loop: OwnLoop

    def _stream(
        self, receipt: "Receipt", after: int | None
    ) -> AbstractAsyncContextManager[AsyncIterator[Event]]: ...


class ReceiptFields:
    """What a receipt shows, in async and in blocking code."""

    __slots__ = ()

    def snapshot(self) -> ReceiptChanged:
        raise NotImplementedError

    @property
    def id(self) -> str:
        """The message's id, which is unique in its session."""
        return self.snapshot().id

    @property
    def session(self) -> str:
        """The key of the message's session."""
        return self.snapshot().session

    @property
    def state(self) -> State:
        """Where the message stands. `state.final` says whether that is its outcome."""
        return self.snapshot().state

    @property
    def via(self) -> Via | None:
        """How the message was handed to the runtime, once it has been."""
        return self.snapshot().via

    @property
    def fallback(self) -> Fallback | None:
        """Why it did not steer, when it was meant to."""
        return self.snapshot().fallback

    @property
    def reason(self) -> str | None:
        """Why it was not answered, in words."""
        return self.snapshot().reason

    @property
    def code(self) -> str | None:
        """The reason for programs: `queue_full`, `too_large`, `stopped` and so on."""
        return self.snapshot().code

    @property
    def reply(self) -> str | None:
        """The answer that followed the message, or the response to a command."""
        return self.snapshot().reply

    @property
    def output(self) -> Any:
        """The validated answer to a message with an `output_schema`."""
        return self.snapshot().output

    @property
    def sender(self) -> str | None:
        """The name that the message was submitted with."""
        return self.snapshot().sender

    @property
    def role(self) -> str | None:
        """The message's role, if the harness has roles."""
        return self.snapshot().role

    @property
    def edited_by(self) -> str | None:
        """Who last changed the message's text, if the host has named them."""
        return self.snapshot().edited_by

    @property
    def editor_role(self) -> str | None:
        """The role in which they did so. The message keeps its own."""
        return self.snapshot().editor_role

    @property
    def run(self) -> str | None:
        """The run that has it, or that gave it its outcome."""
        return self.snapshot().run

    @property
    def in_history(self) -> bool:
        """Whether later runs will read it."""
        return self.snapshot().in_history

    @property
    def redelivered(self) -> bool:
        """Whether it was sent again after a crash: the only way that it can stand there twice."""
        return self.snapshot().redelivered

    def __repr__(self) -> str:
        detail = self.reason or self.fallback or self.via
        if detail:
            return f"<Receipt {self.id} {self.state} ({detail})>"
        return f"<Receipt {self.id} {self.state}>"


class Receipt(ReceiptFields):
    """Follows a message to its outcome. It never shows a state that a crash could take back."""

    __slots__ = ("__weakref__", "_after", "_error", "_issuer", "_latest", "_settled")

    def __init__(self, latest: ReceiptChanged) -> None:
        """Only the harness makes receipts. `latest` is the message's newest `receipt` event."""
        self._latest = latest
        self._settled: anyio.Event | None = None
        self._error: MidturnError | None = None
        self._issuer: Issuer | None = None
        self._after: int | None = None
        """A `seq` from just before the message's arrival, if one is known."""

    def snapshot(self) -> ReceiptChanged:
        """Return the receipt as it stands, in the form of its latest event."""
        return self._latest

    async def wait(self) -> Self:
        """Wait for the message's outcome, and return this receipt.

        Raises `HarnessClosed` if the harness closes and keeps the message for its next start, and
        `StoreError` if the store fails first.
        """
        if not (self.state.final or self._error):
            if self._issuer:
                self._issuer._own_loop.require()
            self._settled = self._settled or anyio.Event()
            await self._settled.wait()
        if self._error:
            raise self._error
        return self

    def stream(self) -> AbstractAsyncContextManager[AsyncIterator[Event]]:
        """Follow the message: `async with` gives an iterator of the events that concern it.

        They are its receipts, the session's notices, and the deltas, tools and requests of each run
        that has it. They begin at its arrival, however late the call, and the last is the `receipt`
        event with its outcome. Leaving early stops nothing. A steer's stream has text only once the
        model has read that steer.

        Raises what `wait` does, and `EventsMissed` if the reader falls too far behind or the events
        are no longer kept.
        """
        assert self._issuer  # Every receipt that a caller gets has one.
        return self._issuer._stream(self, self._after)

    def _update(self, latest: ReceiptChanged, error: MidturnError | None = None) -> None:
        self._latest, self._error = latest, error
        if self._settled and (error or latest.state.final):
            self._settled.set()


def describe(entry: Entry) -> ReceiptChanged:
    """Make the `receipt` event that shows the entry as it stands."""
    message = entry.message
    receipt = ReceiptChanged(
        session=message.session,
        id=message.id,
        state=entry.state,
        via=entry.via,
        fallback=entry.fallback,
        in_history=entry.in_history,
        redelivered=entry.redelivered,
        preview=preview(message),
        sender=message.sender,
        route=message.route,
        role=message.role,
        run=entry.run,
        edited_by=message.edited_by,
        editor_role=message.editor_role,
        work=work_of(message),
    )
    if entry.outcome:
        receipt.reply = entry.reply
        if message.output_schema and entry.reply and entry.state is State.ANSWERED:
            receipt.output = msgspec.json.decode(entry.reply)
        if entry.outcome.reason:
            receipt.code, receipt.reason = entry.outcome.reason.code, entry.outcome.reason.text
    return receipt


def preview(message: Message) -> str:
    return message.text[:PREVIEW_CHARS]


def work_of(message: Message) -> Literal["review", "compact"] | None:
    """Name a message that is no chat, but asks for a review or a compaction."""
    if message.kind is Kind.REVIEW:
        return "review"
    if message.kind is Kind.COMPACT:
        return "compact"
    return None
