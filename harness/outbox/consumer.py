"""`Post`, and the iterator that hands posts to a consumer in this process."""

import logging
import math
import resource
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Self, TypeAlias

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from harness.errors import HarnessClosed, StoreError
from harness.outbox.outboxes import LIMIT, Outboxes, Wanted
from harness.store.posts import ON_TRIAL, SUSPECT, Hold, PostStatus
from protocol.tasks import Signal, background

POST_TRIAL_S = 5
"""How long a suspect post is sent alone. If the host lives through that, it is cleared."""
_AT_ONCE = 25
"""Posts that `carry` takes in one commit. More would hold the event loop as they all begin."""
_MAX_ERRORS = 10
"""With pauses that double from 1 s, they take about as long as a deploy may."""
_RECHECK_S = 1
"""How often a consumer that has its share of retries out looks whether one has ended."""
_OPEN_FILES = 65_536
"""Child processes inherit the limit, and some programs take time in proportion to it."""
_OPEN_FILES_PER_POST = 8
"""A post that is out usually holds one socket. The rest is for other outboxes and the program."""

Send: TypeAlias = Callable[["Post"], Awaitable[None]]
OnSetAside: TypeAlias = Callable[["Post", str], None]

log = logging.getLogger("midturn")


class Post:
    """Something that a chat should be told. Its route gets no other until it is settled.

    Each method returns once its change is stored, and can raise `HarnessClosed` and `StoreError`.
    False means that the post is no longer this consumer's, as after a lease that ran out: leave it
    alone.
    """

    def __init__(self, status: PostStatus, lease: str, consumer: "Consumer") -> None:
        """Only a `consumer` makes posts, from the `status` that it has taken under `lease`."""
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
        """Record that the post has gone out."""
        done = await self._consumer.outboxes.ack(self._hold.outbox, self.key)
        self._consumer.drop(self._hold)
        return done

    async def retry(self, after_s: float) -> bool:
        """Have the post come again in `after_s` seconds. Its route waits until then."""
        done = await self._consumer.outboxes.retry(self._hold, after_s)
        self._consumer.drop(self._hold)
        return done

    async def give_up(self, reason: str) -> bool:
        """Record that the post cannot go out. It is kept with `reason`, and its route goes on."""
        done = await self._consumer.outboxes.give_up(self._hold, reason)
        self._consumer.drop(self._hold)
        return done

    async def advance(self, progress: int) -> bool:
        """Record as `progress` how many of its parts have gone out, and renew its lease."""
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
        """Count the leases that have not ended."""
        while self.first_end() <= anyio.current_time():
            self.ends.popitem(last=False)
        return len(self.ends)


class Consumer:
    """Hands an outbox's posts to a consumer in this process, as an async iterator.

    Retries get half of the limit at most, so routes that keep hanging leave room for others.
    """

    def __init__(self, outboxes: Outboxes, wanted: Wanted) -> None:
        self.outboxes = outboxes
        self._wanted = wanted
        self._out = _Leases()
        self._retries = _Leases()
        """The part of `_out` that has come before."""
        self._dropped = Signal()
        self._reads: set[anyio.CancelScope] = set()
        self._closed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Post:
        """One is taken at a time, so that no lease runs while its post lies in a buffer."""
        if self._closed:
            raise StopAsyncIteration
        with anyio.CancelScope() as read:
            self._reads.add(read)
            try:
                for post in await self._take(1):
                    return post
            finally:
                self._reads.remove(read)
        raise StopAsyncIteration

    async def carry(self, send: Send, on_set_aside: OnSetAside | None) -> None:
        """For Midturn's own connectors: `send` gets each post in a task, and must settle it.

        A post that keeps making it raise, or that keeps bringing the host down, is given up.
        """
        async with background() as tasks:
            guard = _Guard(self, self._wanted, send, on_set_aside, tasks)
            while posts := await self._take(_AT_ONCE):
                for post in posts:
                    tasks.start_soon(guard.carry, post)

    async def _take(self, most: int) -> list[Post]:
        """Waits for one at least. An empty list means that the consumer is to stop."""
        while True:
            await self._wait_for_room()
            limit = self._limit()
            room = min(most, limit - self._out.count())
            room_for_retries = math.ceil(limit / 2) - self._retries.count()
            until = anyio.current_time() + _RECHECK_S
            if room_for_retries > 0:
                room, until = min(room, room_for_retries), math.inf
            try:
                some = replace(self._wanted, limit=room)
                taken = await self.outboxes.take(some, until, retries=room_for_retries > 0)
            except HarnessClosed:
                if self.outboxes.closed:
                    return []
                raise
            if taken is None:
                # The consumer may be a bot or a webhook, whose silence nothing else would explain.
                log.warning("outbox %s was removed, so its consumer stops", self._wanted.name)
                return []
            lease, statuses = taken
            posts = [Post(status, lease, self) for status in statuses]
            for post in posts:
                self.keep(post)
            if posts:
                return posts

    def _limit(self) -> int:
        if self._wanted.limit is not None:
            return self._wanted.limit
        # A program that has few posts out keeps its limit of open files as it is.
        if self._out.count() < LIMIT / 2:
            return LIMIT
        return max(LIMIT, _raise_open_files_limit() // _OPEN_FILES_PER_POST)

    async def _wait_for_room(self) -> None:
        while self._out.count() >= self._limit():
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
        self._dropped.notify()

    async def close(self) -> None:
        """End the reads of other tasks or threads, and put back each post that is out."""
        self._closed = True
        for read in self._reads:
            read.cancel()
        # Where this fails, the next start ends the leases.
        with suppress(HarnessClosed, StoreError):
            for hold in list(self._out.ends):
                await self.outboxes.retry(hold, 0)


class _Guard:
    """Keeps one post from harming its consumer or its host for good.

    A post that two holders in a row have abandoned is a suspect. Suspects are sent one at a time,
    each marked in the store first, so one that comes back with the mark is to blame.
    """

    def __init__(
        self,
        consumer: Consumer,
        wanted: Wanted,
        send: Send,
        on_set_aside: OnSetAside | None,
        tasks: TaskGroup,
    ) -> None:
        self._consumer = consumer
        self._outboxes = consumer.outboxes
        self._wanted = wanted
        self._send = send
        self._on_set_aside = on_set_aside
        self._tasks = tasks
        self._errors: dict[str, int] = {}
        """By key, how often in a row `send` has raised."""

    async def carry(self, post: Post) -> None:
        abandoned = 0
        if post.tries >= SUSPECT:
            abandoned = await self._outboxes.abandoned(post._hold)
        if abandoned == ON_TRIAL:
            await self._set_aside(post, "a host died or stalled twice while sending it again")
        elif abandoned == SUSPECT:
            await self._try_alone(post)
        else:
            await self._try(post)

    async def _try_alone(self, post: Post) -> None:
        """If its lease ends before its turn has come, it is handed out again and waits anew."""
        done = anyio.Event()

        async def try_and_tell() -> None:
            await self._try(post)
            done.set()

        with anyio.move_on_after(self._wanted.lease_s) as waiting:
            async with self._outboxes.quarantine.sending_suspect_post():
                waiting.deadline = math.inf
                if not await self._outboxes.set_abandoned(post._hold, ON_TRIAL):
                    return
                self._consumer.keep(post)
                self._tasks.start_soon(try_and_tell)
                with anyio.move_on_after(POST_TRIAL_S):
                    await done.wait()
                await self._outboxes.set_abandoned(post._hold, 0)

    async def _try(self, post: Post) -> None:
        errors = self._errors.pop(post.key, 0)
        try:
            await self._send(post)
        except (HarnessClosed, StoreError):
            raise
        except Exception as error:
            why = f"sending it raised {type(error).__name__}"  # Its words may hold a secret URL.
            log.warning("outbox %s: the post %s failed: %s", self._wanted.name, post.key, why)
            log.debug("the post %s failed here", post.key, exc_info=error)
            if errors + 1 == _MAX_ERRORS:
                await self._set_aside(post, why)
            else:
                self._errors[post.key] = errors + 1
                await post.retry(2**errors)

    async def _set_aside(self, post: Post, why: str) -> None:
        log.error("outbox %s: the post %s is set aside: %s", self._wanted.name, post.key, why)
        if await post.give_up(f"set aside: {why}") and self._on_set_aside:
            self._on_set_aside(post, why)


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
async def consume(outboxes: Outboxes, wanted: Wanted) -> AsyncIterator[Consumer]:
    await outboxes.register(wanted)
    consumer = Consumer(outboxes, wanted)
    try:
        yield consumer
    finally:
        await consumer.close()
