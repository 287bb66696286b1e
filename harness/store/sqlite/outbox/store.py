"""`SqlitePosts`: gives each call on the outbox its connection, its transaction and the time."""

from collections.abc import Callable
from sqlite3 import Connection
from typing import Concatenate, ParamSpec, TypeVar

from harness.store.posts import Backlog, GivenUpCount, Hold, PostStatus, Scope, Taken, Terms
from harness.store.sqlite.connections import FileConnection, MemoryConnection
from harness.store.sqlite.outbox import changing, reading

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class SqlitePosts:
    """Implements `harness.store.posts.PostStore`."""

    def __init__(
        self,
        reader: FileConnection | MemoryConnection,
        writer: FileConnection | MemoryConnection,
        check_in_place: Callable[[], None],
        clock: Callable[[], float],
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._check_in_place = check_in_place
        self._clock = clock

    async def start(self) -> None:
        """One process has the store at a time, so whatever is out was the last one's."""
        if await self.any_registered():
            await self._change(changing.end_leases)

    async def register(self, outbox: str, scope: Scope) -> Scope | None:
        known = await self.scopes()
        return known.get(outbox) or await self._change(changing.register, outbox, scope)

    async def remove(self, outbox: str) -> bool:
        found = await self._change(changing.remove, outbox)
        while await self._change(changing.sweep, outbox):
            pass
        return found

    async def scopes(self) -> dict[str, Scope]:
        return await self._reader.call(reading.scopes)

    async def any_registered(self) -> bool:
        return bool(await self.scopes())

    async def take(self, outbox: str, terms: Terms) -> Taken | None:
        # Most calls find nothing, and need not stand in the way of a commit.
        ready_at = await self._reader.call(reading.ready_at, outbox, terms.retries)
        if ready_at is None:
            return None
        if ready_at > self._clock():
            return Taken([], ready_at - self._clock())
        return await self._change(changing.take, outbox, terms)

    async def ack(self, outbox: str, key: str) -> bool:
        return await self._change(changing.ack, outbox, key)

    async def put_back(self, hold: Hold, after_s: float) -> bool:
        return await self._change(changing.put_back, hold, after_s)

    async def give_up(self, hold: Hold, reason: str) -> bool:
        return await self._change(changing.give_up, hold, reason)

    async def advance(self, hold: Hold, progress: int) -> bool:
        return await self._change(changing.advance, hold, progress)

    async def abandoned(self, hold: Hold) -> int:
        return await self._change(changing.abandoned, hold)

    async def set_abandoned(self, hold: Hold, count: int) -> bool:
        return await self._change(changing.set_abandoned, hold, count)

    async def resend(self, outbox: str, key: str, unix_time: float) -> PostStatus | None:
        return await self._change(changing.resend, outbox, key, unix_time)

    async def of_message(self, session: str, message_id: str) -> list[PostStatus]:
        return await self._reader.call(reading.of_message, session, message_id)

    async def given_up(self, outbox: str, after: int, limit: int) -> list[PostStatus]:
        return await self._reader.call(reading.given_up, outbox, after, limit)

    async def backlogs(self) -> list[Backlog]:
        return await self._reader.call(reading.backlogs)

    async def take_given_up_counts(self) -> list[GivenUpCount]:
        if not await self._reader.call(reading.has_given_up_counts):
            return []
        return await self._change(changing.take_given_up_counts)

    async def _change(
        self,
        change: Callable[Concatenate[Connection, float, _Arguments], _Result],
        *args: _Arguments.args,
        **kw: _Arguments.kwargs,
    ) -> _Result:
        now = self._clock()

        def transaction(db: Connection) -> _Result:
            db.execute("BEGIN IMMEDIATE")
            with db:
                result = change(db, now, *args, **kw)
            self._check_in_place()
            return result

        return await self._writer.call(transaction)
