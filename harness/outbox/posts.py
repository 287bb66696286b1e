"""`Post`, and the iterator that hands posts to a consumer in this process."""

import logging
import math
import resource
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Self

import anyio
from msgspec.structs import replace

from harness.errors import HarnessClosed, StoreError
from harness.outbox.outboxes import LIMIT, Outboxes, Wanted
from harness.store.posts import Hold, PostStatus

_RECHECK_S = 1
"""How often a consumer that has its share of retries out looks whether one has ended."""
_OPEN_FILES = 65_536
"""Child processes inherit the limit, and some programs take time in proportion to it."""
_OPEN_FILES_PER_POST = 8
"""A post that is out usually holds one socket. The rest is for other outboxes and the program."""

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
            self._consumer.keep(self)
        return done

    def __repr__(self) -> str:
        return f"<Post {self.key} {self.kind}>"


class _Leases:
    """The posts that are out. All leases are equally long, so they end in the order of renewal."""

    def __init__(self) -> None:
        self.ends: OrderedDict[Hold, float] = OrderedDict()

    def renew(self, hold: Hold, end: float) -> None:
        self.ends[hold] = end
        self.ends.move_to_end(hold)

    def first_end(self) -> float:
        return next(iter(self.ends.values()), math.inf)

    def count(self) -> int:
        """Of those that have not ended."""
        while self.first_end() <= anyio.current_time():
            self.ends.popitem(last=False)
        return len(self.ends)


class Consumer:
    """Retries get half of the limit at most, so routes that keep hanging leave room for others."""

    def __init__(self, outboxes: Outboxes, wanted: Wanted) -> None:
        self.outboxes = outboxes
        self._wanted = wanted
        self._out = _Leases()
        self._retries = _Leases()
        """The part of `_out` that has come before."""
        self._dropped = anyio.Event()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Post:
        """One is taken at a time, so that no lease runs while its post lies in a buffer."""
        while True:
            await self._wait_for_room()
            retries = self._retries.count() < self._limit() / 2
            until = math.inf
            if not retries:
                until = anyio.current_time() + _RECHECK_S
            try:
                one = replace(self._wanted, limit=1)
                taken = await self.outboxes.take(one, until, retries=retries)
            except HarnessClosed:
                raise StopAsyncIteration from None
            if taken is None:
                # The consumer may be a bot or a webhook, whose silence nothing else would explain.
                log.warning("outbox %s was removed, so its consumer stops", self._wanted.name)
                raise StopAsyncIteration
            lease, statuses = taken
            if statuses:
                post = Post(statuses[0], lease, self)
                self.keep(post)
                return post

    def _limit(self) -> int:
        if self._wanted.limit is not None:
            return self._wanted.limit
        # A program that has few posts out keeps its limit of open files as it is.
        if self._out.count() < LIMIT / 2:
            return LIMIT
        return max(LIMIT, _raise_open_files_limit() // _OPEN_FILES_PER_POST)

    async def _wait_for_room(self) -> None:
        while self._out.count() >= self._limit():
            if self._dropped.is_set():
                self._dropped = anyio.Event()
            with anyio.CancelScope(deadline=self._out.first_end()):
                await self._dropped.wait()

    def keep(self, post: Post) -> None:
        end = anyio.current_time() + self._wanted.lease_s
        self._out.renew(post._hold, end)
        if post.tries:
            self._retries.renew(post._hold, end)

    def drop(self, hold: Hold) -> None:
        self._out.ends.pop(hold, None)
        self._retries.ends.pop(hold, None)
        self._dropped.set()

    async def put_all_back(self) -> None:
        # Where this fails, the next start ends the leases.
        with suppress(HarnessClosed, StoreError):
            for hold in list(self._out.ends):
                await self.outboxes.retry(hold, 0)


def _raise_open_files_limit() -> int:
    """Raise the soft limit toward `_OPEN_FILES`, and return how many of those may be open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        except (OSError, ValueError):
            return soft
    return wanted


@asynccontextmanager
async def consume(outboxes: Outboxes, wanted: Wanted) -> AsyncIterator[AsyncIterator[Post]]:
    await outboxes.register(wanted)
    consumer = Consumer(outboxes, wanted)
    try:
        yield consumer
    finally:
        await consumer.put_all_back()
