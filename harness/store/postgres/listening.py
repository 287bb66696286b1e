"""Hears other hosts' hints, on a connection of its own."""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import Self

import anyio
import psycopg

from harness.store.postgres.address import Address
from harness.store.postgres.database import Connection, Database, connect

_LOOK_EVERY_S = 1


class _Hints:
    def __init__(self, database: Database, connection: Connection) -> None:
        self._database = database
        self._connection = connection
        self._heard: deque[str] = deque()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        try:
            while not self._heard:
                self._database.require_current(self._connection)
                with anyio.move_on_after(_LOOK_EVERY_S):
                    await anyio.wait_readable(self._connection.fileno())
                self._heard.extend(hint.payload for hint in self._connection.notifies(timeout=0))
        except psycopg.Error as error:
            raise self._database.translate(error) from None
        return self._heard.popleft()


def _start_listening(address: Address) -> Connection | None:
    connection = connect(address)
    try:
        # Behind a pooler, LISTEN would stay on a connection that others get next.
        if not connection.is_pooled:
            connection.execute("LISTEN midturn")
            return connection
    except psycopg.Error:
        connection.close()
        raise
    connection.close()
    return None


@asynccontextmanager
async def listen(database: Database) -> AsyncIterator[AsyncIterator[str] | None]:
    try:
        # Not abandoned, or nobody would close it. `connect_timeout` bounds the wait.
        connection = await anyio.to_thread.run_sync(_start_listening, database.address)
    except psycopg.Error as error:
        raise database.translate(error) from None
    if connection is None:
        yield None
        return
    with closing(connection):
        yield _Hints(database, connection)
