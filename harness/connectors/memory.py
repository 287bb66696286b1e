"""What a connector keeps beside the harness's store: cursors, and where messages went. No text.

It is written in order, and may lose its last writes to a power cut. A cursor is then a little
behind, which does no harm.
"""

import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import Any, Generic, TypeVar

import anyio
import msgspec

from harness import StoreError
from harness.connectors.platform import Place

MAX_ROWS = 100_000
"""Of each table. Those written longest ago make room."""

Value = TypeVar("Value")


class KnownSession(msgspec.Struct, frozen=True):
    place: Place
    profile: str | None
    """The room's, when the session was last written to."""


class KnownMessage(msgspec.Struct, frozen=True):
    session: str | None
    """`None` if it was not for the agent."""
    sender: str


class _Database:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._one_at_a_time = anyio.CapacityLimiter(1)

    async def run(self, sql: str, *values: object) -> Any:
        """Returns the first row."""

        def execute() -> Any:
            with closing(self._connection.execute(sql, values)) as rows:
                return rows.fetchone()

        try:
            return await anyio.to_thread.run_sync(execute, limiter=self._one_at_a_time)
        except sqlite3.Error as error:
            raise StoreError(f"a connector's state cannot be used: {error}") from error


class Table(Generic[Value]):
    def __init__(self, database: _Database, name: str, kind: type[Value]) -> None:
        self._run = database.run
        self._name = name
        self._kind = kind

    async def create(self) -> None:
        await self._run(f"CREATE TABLE IF NOT EXISTS {self._name} (key TEXT UNIQUE, value BLOB)")

    async def get(self, *key: str) -> Value | None:
        row = await self._run(f"SELECT value FROM {self._name} WHERE key = ?", ascii(key))
        if row is None:
            return None
        return msgspec.json.decode(row[0], type=self._kind)

    async def put(self, value: Value, *key: str) -> None:
        name = self._name
        await self._run(
            f"REPLACE INTO {name} VALUES (?, ?)", ascii(key), msgspec.json.encode(value)
        )
        oldest_kept = f"(SELECT max(rowid) FROM {name}) - {MAX_ROWS}"
        # A cursor is rewritten all the time, which must not push a quiet room's out.
        if name != "cursors":
            await self._run(f"DELETE FROM {name} WHERE rowid < {oldest_kept}")


class Memory:
    def __init__(self, database: _Database) -> None:
        self.cursors = Table(database, "cursors", str)
        self.sessions = Table(database, "sessions", KnownSession)
        self.messages = Table(database, "messages", KnownMessage)
        self.told = Table(database, "told", bool)


@asynccontextmanager
async def open_memory(path: Path | None) -> AsyncIterator[Memory]:
    """Without `path`, nothing outlives the block."""
    try:
        if path:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        opened = sqlite3.connect(path or ":memory:", isolation_level=None, check_same_thread=False)
    except (OSError, sqlite3.Error) as error:
        raise StoreError(f"{path} cannot be used: {error}") from error
    with closing(opened):
        database = _Database(opened)
        await database.run("PRAGMA journal_mode = WAL")
        await database.run("PRAGMA synchronous = NORMAL")
        memory = Memory(database)
        for table in (memory.cursors, memory.sessions, memory.messages, memory.told):
            await table.create()
        yield memory
