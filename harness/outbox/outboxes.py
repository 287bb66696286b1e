"""`Outboxes`: every call on the outboxes of a harness, by name and key. HTTP uses these."""

import logging
import math
import re
import secrets
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
from msgspec import Struct

from harness.errors import ConfigError, HarnessClosed, StoreError, check_type
from harness.outbox.dispatch import Dispatch
from harness.own_loop import OwnLoop
from harness.queue.text import clip, encodable
from harness.store.posts import (
    MAX_OUTBOXES,
    Backlog,
    Hold,
    PostStatus,
    PostStore,
    Scope,
    Terms,
    owner_of,
)

LEASE_S = 60.0
MAX_AGE_S = 86_400.0
LIMIT = 100
MAX_LIMIT = 1000
LONGEST_HOLD_S = 86_400
_LOOK_EVERY_S = 2
_LOG_EVERY_S = 60
_NAME = r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,99}"

log = logging.getLogger("midturn")


class Wanted(Struct, frozen=True):
    """What a consumer asks for. Making one checks it."""

    name: str
    channel: str | None = None
    lease_s: float = LEASE_S
    max_age_s: float = MAX_AGE_S
    limit: int | None = None
    """`None` leaves it to the consumer."""
    prefix: str = ""

    def __post_init__(self) -> None:
        check_name(self.name)
        if self.channel is not None:
            _check_text("channel", self.channel)
        if self.prefix != "":
            _check_text("prefix", self.prefix)
        _check_number("lease_s", self.lease_s, 0.001, LONGEST_HOLD_S)
        _check_number("max_age_s", self.max_age_s, 1, math.inf)
        if self.limit is not None:
            _check_count("limit", self.limit, 1, MAX_LIMIT)


class Outboxes:
    """A host needs `backlogs`, `given_up`, `resend` and `remove`. The rest is behind `Post`."""

    def __init__(
        self, store: PostStore, dispatch: Dispatch, flush: Callable[[], Awaitable[None]]
    ) -> None:
        self._store = store
        self._dispatch = dispatch
        self._flush = flush
        self._own_loop = OwnLoop()
        self.quarantine = dispatch.quarantine

    @property
    def closed(self) -> bool:
        return self._dispatch.closed

    async def backlogs(self) -> list[Backlog]:
        """Return how much waits in each outbox.

        It waits for no commit, so it answers while the store is held up.
        """
        await anyio.lowlevel.checkpoint()
        self._require_open()
        return await self._store.backlogs()

    async def given_up(self, name: str, *, after: int = 0, limit: int = LIMIT) -> list[PostStatus]:
        """Return up to `limit` posts that the outbox `name` has given up, oldest first.

        Pass the last post's `number` as `after` for the next page.
        """
        check_name(name)
        _check_count("after", after, 0, sys.maxsize)
        _check_count("limit", limit, 1, MAX_LIMIT)
        await self._catch_up()
        return await self._store.given_up(name, after, limit)

    async def resend(self, name: str, key: str) -> PostStatus | None:
        """Let the given-up post `key` of the outbox `name` wait again.

        Returns how the post stands then, or `None` if it is not kept.
        """
        _check_post(name, key)
        await self._catch_up()
        status = await self._store.resend(name, key, time.time())
        self._dispatch.note_store_use()
        self._dispatch.wake()
        return status

    async def remove(self, name: str) -> bool:
        """Delete the outbox `name` and its posts, and end its consumers. False if there is none."""
        check_name(name)
        await self._catch_up()
        found = await self._store.remove(name)
        self._dispatch.wake()
        return found

    async def keep_logging(self) -> None:
        """Log what the store gives up by itself, in one line a minute for each outbox and reason.

        The counts are stored, so what is left at the end is logged after the next start.
        """
        while True:
            self._dispatch.store_was_used = False
            counts = []
            with suppress(StoreError):  # The journal reports a store that fails.
                counts = await self._store.take_given_up_counts()
            for each in counts:
                log.warning(
                    "outbox %s gave up %d post(s): %s", each.outbox, each.count, each.reason
                )
            await anyio.sleep(_LOG_EVERY_S if counts else _LOOK_EVERY_S)
            await self._dispatch.store_used.until(lambda: self._dispatch.store_was_used)

    # For consumers

    async def of_message(self, session: str, message_id: str) -> list[PostStatus]:
        await self._catch_up()
        return await self._store.of_message(session, message_id)

    async def register(self, wanted: Wanted) -> None:
        self._require_open()
        self._dispatch.in_use = True
        scope = Scope(wanted.channel, wanted.prefix)
        first = await self._store.register(wanted.name, scope)
        if first is None:
            whose = ""
            if owner := owner_of(wanted.name, scope):
                whose = f" whose names begin with {owner}."
            raise ConfigError(f"there are {MAX_OUTBOXES} outboxes{whose} already; remove one")
        if first != scope:
            raise ConfigError(
                f"the outbox {wanted.name} was first used with another channel or prefix; "
                "use the same, or remove it"
            )

    async def scopes(self) -> dict[str, Scope]:
        self._require_open()
        return await self._store.scopes()

    async def take(
        self, wanted: Wanted, until: float, *, retries: bool = True
    ) -> tuple[str, list[PostStatus]] | None:
        """Wait for posts, and return them with their lease. `None` if the outbox is gone.

        Without `retries`, it takes only posts that have never been handed out.
        """
        lease, limit = secrets.token_hex(8), wanted.limit or LIMIT
        while True:
            changes = self._dispatch.changes
            # What is not committed yet may close a request whose post waits.
            await self._catch_up()
            terms = Terms(lease, wanted.lease_s, limit, wanted.max_age_s, time.time(), retries)
            taken = await self._store.take(wanted.name, terms)
            self._dispatch.note_store_use()
            if taken is None:
                return None
            left_s = until - anyio.current_time()
            if taken.posts or (left_s <= 0 and taken.next_in_s > 0):
                return lease, taken.posts
            # Never quite 0: two clocks that round differently must not make a busy loop.
            with anyio.move_on_after(max(min(taken.next_in_s, left_s), 0.001)):
                await self._dispatch.wait_for_change(changes)

    async def ack(self, name: str, key: str) -> bool:
        _check_post(name, key)
        self._require_open()
        return await self._record(self._store.ack(name, key))

    async def retry(self, hold: Hold, after_s: float) -> bool:
        _check_hold(hold)
        _check_number("after_s", after_s, 0, math.inf)
        self._require_open()
        return await self._record(self._store.put_back(hold, min(after_s, LONGEST_HOLD_S)))

    async def give_up(self, hold: Hold, reason: str) -> bool:
        _check_hold(hold)
        check_type("reason", reason, str, "a str")
        self._require_open()
        reason = clip(encodable(reason), 1000) or "no reason was given"
        done = await self._record(self._store.give_up(hold, reason))
        if done:
            log.warning("outbox %s gave up the post %s", hold.outbox, hold.key)
        return done

    async def advance(self, hold: Hold, progress: int) -> bool:
        _check_hold(hold)
        _check_count("progress", progress, 0, sys.maxsize)
        self._require_open()
        return await self._record(self._store.advance(hold, progress))

    async def abandoned(self, hold: Hold) -> int:
        self._require_open()
        return await self._store.abandoned(hold)

    async def set_abandoned(self, hold: Hold, count: int) -> bool:
        self._require_open()
        return await self._store.set_abandoned(hold, count)

    async def _record(self, change: Awaitable[bool]) -> bool:
        """Shielded: a consumer that is cancelled just after it has posted must not post again."""
        with anyio.CancelScope(shield=True):
            done = await change
        self._dispatch.wake()
        return done

    async def _catch_up(self) -> None:
        self._require_open()
        await self._flush()
        self._require_open()

    def _require_open(self) -> None:
        if self._dispatch.closed:
            raise self._dispatch.failure or HarnessClosed("the harness has closed")
        self._own_loop.require()


def check_name(name: object) -> None:
    if not (isinstance(name, str) and re.fullmatch(_NAME, name)):
        raise ConfigError(
            "an outbox's name has up to 100 ASCII letters, digits and _ . : -, and begins with a "
            f"letter or a digit: {name!a:.60}"
        )


def _check_post(name: str, key: str) -> None:
    check_name(name)
    _check_text("key", key)


def _check_hold(hold: Hold) -> None:
    _check_post(hold.outbox, hold.key)
    _check_text("lease", hold.lease)


def _check_text(name: str, value: object) -> None:
    if not (isinstance(value, str) and 0 < len(value) <= 512 and encodable(value) == value):
        raise ConfigError(f"{name} must be text of 1 to 512 characters: {value!a:.60}")


def _check_number(name: str, value: object, least: float, most: float) -> None:
    if not (isinstance(value, int | float) and least <= value <= most):
        raise ConfigError(f"{name} must be a number from {least} to {most}: {value!r:.60}")


def _check_count(name: str, value: object, least: int, most: int) -> None:
    if not (isinstance(value, int) and least <= value <= most):
        raise ConfigError(f"{name} must be a whole number from {least} to {most}: {value!r:.60}")
