"""Runs statements on PostgreSQL, each as a transaction of its own.

psycopg's async connection needs asyncio, so its sync pool is used from worker threads. No statement
depends on an earlier one on its connection, so PgBouncer's transaction mode will do.

A server, a database or a role often has defaults that were meant for another application. They are
overridden for the session. Behind a pooler the session is shared with other clients, so there they
are overridden in a transaction, and only where they get in the way: a transaction takes further
round trips, and holds its locks while it waits for this host.
"""

import itertools
import math
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from enum import Enum, auto
from typing import Any, LiteralString, Self, TypeVar, cast

import anyio
import psycopg
from psycopg.abc import PQGen
from psycopg_pool import ConnectionPool, PoolClosed, PoolTimeout

from harness.errors import StoreError
from harness.store.hosts import LeaseLost, StoreAway
from harness.store.postgres.address import Address
from protocol.backoff import Backoff

_LEASE_LOST = "MT001"
_PASSING = ("08", "40", "57", "55P03", "53300", "25006")
"""By SQLSTATE: a lost connection, a deadlock, a restart or a cancellation, a lock's timeout, no
room, and a primary that is no more."""
_ANSWER_WAIT_S = 60
_PAUSES = Backoff(0.005, 0.5)

_SETTINGS = {
    "default_transaction_isolation": "read committed",
    "statement_timeout": "0",
    "transaction_timeout": "0",
    "idle_session_timeout": "0",
    "lock_timeout": f"{_ANSWER_WAIT_S}s",
}
# It skips those that this version of the server lacks.
_SET = """SELECT set_config(name, value, %s) FROM unnest(%s::text[], %s::text[]) AS s (name, value)
    WHERE current_setting(name, true) IS NOT NULL"""

_Result = TypeVar("_Result")


class _NoAnswer(psycopg.OperationalError):
    """The server hangs. TCP's timeouts do not notice that, since its machine still answers."""


class Connection(psycopg.Connection[tuple[Any, ...]]):
    """Its calls block."""

    patience_s = math.inf
    """How long it waits for an answer, before it closes itself."""
    opened_at: float
    is_pooled: bool
    _reads_committed: bool

    @classmethod
    def connect(cls, conninfo: str = "", **parameters: Any) -> Self:
        """To the first of the URL's servers that can be written."""
        parameters |= {"autocommit": True, "prepare_threshold": None}
        with ExitStack() as unused:
            connection = super().connect(conninfo, **parameters)
            unused.callback(connection.close)
            if connection.setting("transaction_read_only") == "on":
                # Not at first, since PgBouncer tells libpq that a promoted standby is still one.
                parameters["target_session_attrs"] = "read-write"
                connection.close()
                connection = super().connect(conninfo, **parameters)
                unused.callback(connection.close)
            connection._set_up()
            unused.pop_all()
        return connection

    def wait(self, gen: PQGen[_Result], *args: Any, **kwargs: Any) -> _Result:
        """psycopg does all its waiting here, and wakes `gen` ten times a second."""
        return super().wait(self._with_deadline(gen), *args, **kwargs)

    def setting(self, name: str) -> str:
        [(value,)] = self.execute("SELECT current_setting(%s)", [name]).fetchall()
        return str(value)

    @contextmanager
    def own_transaction(self, idle_s: int = 20) -> Iterator[None]:
        """With Midturn's settings. If this host freezes, the server ends it after `idle_s`."""
        with self.transaction():
            self.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            idle = {"idle_in_transaction_session_timeout": f"{idle_s}s"}
            self._set(_SETTINGS | idle, is_local=True)
            yield

    def rows(self, query: LiteralString, values: Sequence[object]) -> list[tuple[Any, ...]]:
        if self._reads_committed:
            # A statement that has timed out has changed nothing.
            with suppress(psycopg.errors.QueryCanceled, psycopg.errors.LockNotAvailable):
                return self._fetch(query, values)
        with self.own_transaction(idle_s=2):
            return self._fetch(query, values)

    def _fetch(self, query: LiteralString, values: Sequence[object]) -> list[tuple[Any, ...]]:
        cursor = self.execute(query, values, binary=True)
        if cursor.rownumber is None:
            return []
        return cursor.fetchall()

    def _with_deadline(self, steps: PQGen[_Result]) -> PQGen[_Result]:
        deadline = time.monotonic() + self.patience_s
        try:
            wanted = next(steps)
            while time.monotonic() < deadline:
                wanted = steps.send((yield wanted))
        except StopIteration as done:
            return cast(_Result, done.value)
        self.close()
        raise _NoAnswer(f"it has not answered in {self.patience_s} s")

    def _set_up(self) -> None:
        self.opened_at = time.monotonic()
        # A pooler gives a process id of its own making.
        [(server_process,)] = self.execute("SELECT pg_backend_pid()").fetchall()
        self.is_pooled = server_process != self.info.backend_pid
        if not self.is_pooled:
            self._set(_SETTINGS, is_local=False)
        self._reads_committed = self.setting("transaction_isolation") == "read committed"

    def _set(self, settings: Mapping[str, str], *, is_local: bool) -> None:
        self.execute(_SET, [is_local, list(settings), list(settings.values())])


class Track(Enum):
    """Each has connections of its own, so that no crowd of readers can cost a host its lease."""

    LEASE = auto()
    COMMIT = auto()
    OTHER = auto()


_CONNECTIONS = {Track.LEASE: 1, Track.COMMIT: 1, Track.OTHER: 4}


class Database:
    def __init__(self, address: Address, pool: ConnectionPool[Connection]) -> None:
        self.address = address
        self.outage_s = 5.0
        """How long a statement that may be repeated waits for a database that is away."""
        self._pool = pool
        self._limits = {track: anyio.CapacityLimiter(n) for track, n in _CONNECTIONS.items()}
        self._failed_over_at = -math.inf

    async def rows(
        self, query: LiteralString, *values: object, track: Track = Track.OTHER
    ) -> list[tuple[Any, ...]]:
        """For a statement that may be repeated. It outlasts a short outage."""
        give_up_at = anyio.current_time() + self.outage_s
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
        return await anyio.to_thread.run_sync(
            self._execute, query, values, abandon_on_cancel=True, limiter=self._limits[track]
        )

    async def value(self, query: LiteralString, *values: object, track: Track = Track.OTHER) -> Any:
        """The first of the first row, or `None`."""
        for row in await self.rows(query, *values, track=track):
            return row[0]
        return None

    def require_current(self, connection: Connection) -> None:
        """Closes a connection to a server that has since hung or become read-only, and raises."""
        if connection.opened_at < self._failed_over_at:
            connection.close()
            raise StoreAway("the database may have moved to another server")

    def _execute(self, query: LiteralString, values: Sequence[object]) -> list[tuple[Any, ...]]:
        try:
            connection = self._pool.getconn()
            try:
                self.require_current(connection)
                return connection.rows(query, values)
            except (psycopg.errors.ReadOnlySqlTransaction, _NoAnswer):
                # New connections may find a new primary.
                self._failed_over_at = time.monotonic()
                raise
            except psycopg.Error as error:
                if connection.broken:
                    why = self.address.explain(error)
                    raise StoreAway(f"the database cannot be reached: {why}") from None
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
    return Connection.connect(**address.parameters)


def _configure(connection: Connection) -> None:
    connection.patience_s = _ANSWER_WAIT_S
    # Behind a pooler it may get another client's hints, which psycopg would keep for ever.
    connection.add_notify_handler(lambda hint: None)


@asynccontextmanager
async def open_database(address: Address) -> AsyncIterator[Database]:
    pool: ConnectionPool[Connection] = ConnectionPool(
        connection_class=Connection,
        kwargs=address.parameters,
        min_size=2,
        max_size=sum(_CONNECTIONS.values()),
        configure=_configure,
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
