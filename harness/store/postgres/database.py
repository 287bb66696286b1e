"""Runs statements on PostgreSQL, each as a transaction of its own.

psycopg's async connection needs asyncio, so its sync pool is used from worker threads. Nothing is
kept on a connection from one statement to the next, so PgBouncer's transaction mode will do.
"""

import itertools
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from enum import Enum, auto
from typing import Any, LiteralString, TypeAlias

import anyio
import psycopg
from psycopg_pool import ConnectionPool, PoolClosed, PoolTimeout

from harness.errors import StoreError
from harness.store.hosts import LeaseLost, StoreAway
from harness.store.postgres.address import Address
from protocol.backoff import Backoff

Connection: TypeAlias = psycopg.Connection[tuple[Any, ...]]

_LEASE_LOST = "MT001"
_PASSING = ("08", "40", "57P", "53300", "25006")
"""By SQLSTATE: a lost connection, a deadlock, a restart, no room, and a primary that is no more."""
_PATIENCE_S = 5
_ANSWER_WAIT_S = 60
_PAUSES = Backoff(0.005, 0.5)


class Track(Enum):
    """Each has connections of its own, so that no crowd of readers can cost a host its lease."""

    LEASE = auto()
    COMMIT = auto()
    OTHER = auto()


_CONNECTIONS = {Track.LEASE: 1, Track.COMMIT: 1, Track.OTHER: 4}


class Database:
    def __init__(self, address: Address, pool: ConnectionPool[Connection]) -> None:
        self.address = address
        self._pool = pool
        self._limits = {track: anyio.CapacityLimiter(n) for track, n in _CONNECTIONS.items()}

    async def rows(
        self, query: LiteralString, *values: object, track: Track = Track.OTHER
    ) -> list[tuple[Any, ...]]:
        """For a statement that may be repeated. It outlasts a short outage."""
        give_up_at = anyio.current_time() + _PATIENCE_S
        for tries in itertools.count():
            try:
                return await self.rows_once(query, *values, track=track)
            except StoreAway:
                if anyio.current_time() >= give_up_at:
                    raise
            await anyio.sleep(_PAUSES.pause_s(tries))
        raise AssertionError

    async def rows_once(
        self, query: LiteralString, *values: object, track: Track = Track.OTHER
    ) -> list[tuple[Any, ...]]:
        with anyio.move_on_after(_ANSWER_WAIT_S):
            return await anyio.to_thread.run_sync(
                self._execute, query, values, abandon_on_cancel=True, limiter=self._limits[track]
            )
        raise StoreAway(f"the database has not answered in {_ANSWER_WAIT_S} s")

    async def value(self, query: LiteralString, *values: object, track: Track = Track.OTHER) -> Any:
        """The first of the first row, or `None`."""
        for row in await self.rows(query, *values, track=track):
            return row[0]
        return None

    def _execute(self, query: LiteralString, values: Sequence[object]) -> list[tuple[Any, ...]]:
        try:
            connection = self._pool.getconn()
            try:
                cursor = connection.execute(query, values, binary=True)
                if cursor.rownumber is None:
                    return []
                return cursor.fetchall()
            except psycopg.errors.ReadOnlySqlTransaction:
                connection.close()  # After a failover, a new connection may find the new primary.
                raise
            finally:
                self._pool.putconn(connection)
        except PoolClosed:
            raise StoreError("the store is closed") from None
        except PoolTimeout:
            raise StoreAway("the database cannot be reached") from None
        except psycopg.Error as error:
            raise self.translate(error) from None

    def translate(self, error: psycopg.Error) -> StoreError:
        why, state = self.address.explain(error), error.sqlstate
        if state == _LEASE_LOST:
            return LeaseLost(f"the database has refused this host: {why}")
        if state is None and isinstance(error, psycopg.OperationalError):
            return StoreAway(f"the database cannot be reached: {why}")
        if state and state.startswith(_PASSING):
            return StoreAway(f"the database cannot take the call just now: {why}")
        return StoreError(f"the database has refused a call: {why}")


def connect(address: Address) -> Connection:
    """It blocks."""
    return psycopg.connect(autocommit=True, prepare_threshold=None, **address.parameters)


def _ignore_hints(connection: Connection) -> None:
    """Behind a pooler it may get another client's, which psycopg would keep for ever."""
    connection.add_notify_handler(lambda hint: None)


@asynccontextmanager
async def open_database(address: Address) -> AsyncIterator[Database]:
    pool: ConnectionPool[Connection] = ConnectionPool(
        kwargs={"autocommit": True, "prepare_threshold": None, **address.parameters},
        min_size=2,
        max_size=sum(_CONNECTIONS.values()),
        configure=_ignore_hints,
        timeout=1,
        # The next call has it try again. Its own pauses would grow to minutes.
        reconnect_timeout=1,
        name="midturn",
        open=True,
    )
    try:
        yield Database(address, pool)
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(pool.close)
