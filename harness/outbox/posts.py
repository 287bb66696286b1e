"""`Post`, and the iterator that hands posts to a consumer in this process."""

import logging
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Self

import anyio
from msgspec.structs import replace

from harness.errors import HarnessClosed, StoreError
from harness.outbox.outboxes import Outboxes, Wanted
from harness.store.posts import Hold, PostStatus

log = logging.getLogger("midturn")


class Post:
    """Something that a chat should be told. Its route gets no other until it is settled.

    Each method returns once its change is stored. False means that the post is no longer this
    consumer's, as after a lease that ran out: leave it alone.
    """

    def __init__(self, status: PostStatus, lease: str, consumer: "Consumer") -> None:
        self.key = status.key
        """The same each time that it comes: 32 hexadecimal digits."""
        self.session = status.session
        self.route = status.route
        self.kind = status.kind
        self.text = status.text
        self.event = status.event
        self.messages = status.messages
        self.at = status.at
        self.tries = status.tries
        """How often it has come before."""
        self.progress = status.progress
        self._hold = Hold(status.outbox, status.key, lease)
        self._consumer = consumer

    async def ack(self) -> bool:
        """It has gone out."""
        done = await self._consumer.outboxes.ack(self._hold.outbox, self.key)
        self._consumer.drop(self._hold)
        return done

    async def retry(self, after_s: float) -> bool:
        """It has not gone out, and is to come again. Its route waits until then."""
        done = await self._consumer.outboxes.retry(self._hold, after_s)
        self._consumer.drop(self._hold)
        return done

    async def give_up(self, reason: str) -> bool:
        """It cannot go out. It is kept with the reason, and its route goes on."""
        done = await self._consumer.outboxes.give_up(self._hold, reason)
        self._consumer.drop(self._hold)
        return done

    async def advance(self, progress: int) -> bool:
        """Note how many of its parts have gone out, and renew its lease."""
        done = await self._consumer.outboxes.advance(self._hold, progress)
        if done:
            self.progress = progress
            self._consumer.keep(self._hold)
        return done

    def __repr__(self) -> str:
        return f"<Post {self.key} {self.kind}>"


class Consumer:
    def __init__(self, outboxes: Outboxes, wanted: Wanted) -> None:
        self.outboxes = outboxes
        self._wanted = wanted
        self._out: dict[Hold, float] = {}
        """With the time at which each lease ends."""
        self._dropped = anyio.Event()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Post:
        """One is taken at a time, so that no lease runs while its post lies in a buffer."""
        await self._wait_for_room()
        try:
            taken = await self.outboxes.take(replace(self._wanted, limit=1), math.inf)
        except HarnessClosed:
            raise StopAsyncIteration from None
        if taken is None:
            # The consumer may be a bot or a webhook, whose silence nothing else would explain.
            log.warning("outbox %s was removed, so its consumer stops", self._wanted.name)
            raise StopAsyncIteration
        lease, [status] = taken
        post = Post(status, lease, self)
        self.keep(post._hold)
        return post

    async def _wait_for_room(self) -> None:
        while True:
            now = anyio.current_time()
            self._out = {hold: end for hold, end in self._out.items() if end > now}
            if len(self._out) < self._wanted.limit:
                return
            if self._dropped.is_set():
                self._dropped = anyio.Event()
            with anyio.move_on_after(min(self._out.values()) - now):
                await self._dropped.wait()

    def keep(self, hold: Hold) -> None:
        self._out[hold] = anyio.current_time() + self._wanted.lease_s

    def drop(self, hold: Hold) -> None:
        self._out.pop(hold, None)
        self._dropped.set()

    async def put_all_back(self) -> None:
        # Where this fails, the next start ends the leases.
        with suppress(HarnessClosed, StoreError):
            for hold in list(self._out):
                await self.outboxes.retry(hold, 0)


@asynccontextmanager
async def consume(outboxes: Outboxes, wanted: Wanted) -> AsyncIterator[AsyncIterator[Post]]:
    await outboxes.register(wanted)
    consumer = Consumer(outboxes, wanted)
    try:
        yield consumer
    finally:
        await consumer.put_all_back()
