"""Publishes all hosts' events here, in the order of their numbers, and keeps receipts current.

- A host publishes its own events from memory, once it has published all before them. Whoever
  publishes holds `turn`, so none is published twice.
- A caller's receipt follows this feed and not the journal. So it outlives a term, and follows its
  message to another host.
"""

import logging
from weakref import WeakValueDictionary

import anyio

from harness.cluster.hints import EVENTS, Hints, Wakeup
from harness.errors import MidturnError, StoreError
from harness.events import Event, ReasoningDelta, ReceiptChanged, TextDelta
from harness.outbox.subscriptions import DeltaKind, Subscribers
from harness.receipts import Receipt
from harness.store.hosts import Delta, SharedStore

_DELTA_KINDS: dict[str, DeltaKind] = {"text": TextDelta, "reasoning": ReasoningDelta}

log = logging.getLogger("midturn")


class Feed:
    def __init__(self, store: SharedStore, last_seq: int) -> None:
        self.subscribers = Subscribers(store, last_seq)
        self.turn = anyio.Lock(fast_acquire=True)
        self.position = last_seq
        self.term = ""
        """This host's, whose deltas it has published already."""
        self._store = store
        self._began_at = last_seq
        self._last_delta = 0
        self._receipts: WeakValueDictionary[tuple[str, str], Receipt] = WeakValueDictionary()
        self._to_reread: set[tuple[str, str]] = set()
        """Receipts of which an event may have been missed. Each is read from the store."""
        self._wakeup = Wakeup()

    def follow(self, latest: ReceiptChanged, *, is_current: bool) -> Receipt:
        """`is_current` is false if a later event of that message may have been published."""
        key = latest.session, latest.id
        receipt = self._receipts.get(key)
        if receipt and latest.seq:
            self._update(latest)
            return receipt
        receipt = Receipt(latest)
        if not latest.state.final:
            self._receipts[key] = receipt
            if not is_current and self.position > (latest.seq or 0):
                self._to_reread.add(key)
                self._wakeup.set()
        return receipt

    async def keep_reading(self, hints: Hints) -> None:
        hints.wakeups[EVENTS] = self._wakeup
        while True:
            await self._wakeup.wait(hints.poll_s)
            try:
                await self.catch_up()
                await self._reread_receipts()
            except StoreError as error:
                log.debug("other hosts' events cannot be read: %s", error)

    async def catch_up(self) -> None:
        is_all = False
        while not is_all:
            async with self.turn:
                is_all = await self._read_some(float("inf"))

    async def publish_up_to(self, seq: int) -> None:
        """For the holder of `turn`, whose own events follow `seq`."""
        while self.position < seq:
            if await self._read_some(seq) and self.position < seq:
                self._skip_to(seq)

    def note(self, event: Event) -> None:
        """It is being published."""
        self.position = event.seq or self.position
        if isinstance(event, ReceiptChanged):
            self._update(event)

    def close(self, error: MidturnError) -> None:
        for receipt in list(self._receipts.values()):
            receipt._update(receipt.snapshot(), error)
        self.subscribers.close()

    async def _read_some(self, up_to: float) -> bool:
        """True if there is no more, for now."""
        updates = await self._store.hosts.updates(self.term, self.position, self._last_delta)
        if updates.pruned_seq > self.position:
            self.subscribers.cut_off()
            self._skip_to(int(min(updates.pruned_seq, up_to)))
        for item in updates.items:
            if isinstance(item, Delta):
                if item.after > up_to:
                    return True
                self._publish_delta(item)
            elif (item.seq or 0) > up_to:
                return True
            else:
                self._publish(item)
        return updates.is_all

    def _publish_delta(self, delta: Delta) -> None:
        self._last_delta = delta.number
        if delta.after >= self._began_at:
            kind = _DELTA_KINDS[delta.kind]
            self.subscribers.publish_delta(kind, delta.session, delta.run, delta.text)

    def _publish(self, event: Event) -> None:
        if event.seq and event.seq > self.position + 1:
            self._skip_to(event.seq - 1)
        self.note(event)
        self.subscribers.publish(event)

    def _skip_to(self, seq: int) -> None:
        """Events were pruned, or their session forgotten, before this host had read them."""
        self.position = seq
        self._to_reread.update(self._receipts)
        self._wakeup.set()

    def _update(self, latest: ReceiptChanged) -> None:
        key = latest.session, latest.id
        receipt = self._receipts.get(key)
        if receipt and (latest.seq or 0) > (receipt.snapshot().seq or 0):
            receipt._update(latest)
            if latest.state.final:
                del self._receipts[key]

    async def _reread_receipts(self) -> None:
        for key in list(self._to_reread):
            if key in self._receipts:
                self._take_stored(key, await self._store.receipt(*key))
            self._to_reread.discard(key)

    def _take_stored(self, key: tuple[str, str], stored: ReceiptChanged | None) -> None:
        if stored:
            self._update(stored)
            return
        receipt = self._receipts.pop(key, None)
        if receipt:
            gone = StoreError("the message's session has been forgotten, and its outcome with it")
            receipt._update(receipt.snapshot(), gone)
