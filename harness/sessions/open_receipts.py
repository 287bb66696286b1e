"""The receipts of the messages whose outcome is not committed yet.

A `Receipt` here shows what is committed, and `latest` what is about to be. It leaves only once its
outcome is in the store, so a lookup that misses here can trust the store.
"""

from typing import TypeAlias

from msgspec import Struct

from harness.errors import MidturnError
from harness.events import ReceiptChanged
from harness.outbox.log import log_receipt
from harness.queue.entry import Entry
from harness.queue.message import Kind, Message
from harness.receipts import Receipt, describe

Key: TypeAlias = tuple[str, str]
"""A session and a message id."""


class _Open(Struct):
    receipt: Receipt
    latest: ReceiptChanged
    arrival: ReceiptChanged
    message: Message


class OpenReceipts:
    def __init__(self) -> None:
        self._open: dict[Key, _Open] = {}

    def __contains__(self, key: Key) -> bool:
        return key in self._open

    def get(self, key: Key) -> Receipt | None:
        if key not in self._open:
            return None
        return self._open[key].receipt

    def add(self, message: Message, latest: ReceiptChanged, arrival: ReceiptChanged) -> None:
        self._open[latest.session, latest.id] = _Open(Receipt(latest), latest, arrival, message)

    def arrival(self, key: Key) -> ReceiptChanged | None:
        """The message's first receipt."""
        if key not in self._open:
            return None
        return self._open[key].arrival

    def message_and_arrival(self, key: Key) -> tuple[Message, ReceiptChanged] | None:
        if key not in self._open:
            return None
        return self._open[key].message, self._open[key].arrival

    def replace_message(self, message: Message) -> None:
        """With another form of itself, which is no edit."""
        known = self._open.get((message.session, message.id))
        if known:
            known.message = message

    def is_new(self, message: Message) -> bool:
        """Whether it has just come, or been edited."""
        known = self._open.get((message.session, message.id))
        return known is None or known.message is not message

    def describe(self, entry: Entry) -> tuple[ReceiptChanged | None, bool]:
        """The entry's latest receipt, and whether that is news. A summary has none."""
        message = entry.message
        if message.kind is Kind.SUMMARY:
            return None, False
        known = self._open.get((message.session, message.id))
        if known is None:
            receipt = describe(entry)
            self.add(message, receipt, receipt)
            return receipt, True
        was = known.latest.state, known.latest.fallback, known.latest.redelivered
        if was == (entry.state, entry.fallback, entry.redelivered) and known.message is message:
            return known.latest, False
        known.latest, known.message = describe(entry), message
        return known.latest, True

    def show(self, committed: ReceiptChanged) -> None:
        key = committed.session, committed.id
        receipt = self._open[key].receipt
        if receipt.snapshot() is committed:
            log_receipt(committed, None)
        else:
            log_receipt(committed, receipt.snapshot())
        receipt._update(committed)
        if committed.state.final:
            del self._open[key]

    def drop(self, sessions: set[str]) -> None:
        """Another host goes on with their messages."""
        if sessions:
            self._open = {key: each for key, each in self._open.items() if key[0] not in sessions}

    def give_up(self, error: MidturnError) -> None:
        for known in self._open.values():
            known.receipt._update(known.receipt.snapshot(), error)
