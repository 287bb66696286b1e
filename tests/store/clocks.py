"""Lets time pass for a store, and for nothing else."""

import functools
from contextlib import asynccontextmanager

import anyio

from harness.store import postgres
from harness.store.postgres.store import PostgresStore
from tests.watching import virtual_time

_STAND_STILL = """CREATE OR REPLACE FUNCTION midturn.clock() RETURNS float8 LANGUAGE sql
    RETURN (SELECT age_s FROM midturn.clock)"""


async def hold_clock(store):
    await store.database.rows(_STAND_STILL)


async def pass_time(store, seconds):
    if isinstance(store, PostgresStore):
        await store.database.rows("UPDATE midturn.clock SET age_s = age_s + %s", seconds)
    else:
        await anyio.sleep(seconds)


def in_store_time(test):
    """For an async test of `open_it`, whose store's clock then moves only by `pass_time`."""

    @functools.wraps(test)
    def run(open_it):
        if open_it.func is not postgres.open_store:
            return virtual_time(test)(open_it)

        @asynccontextmanager
        async def open_held():
            async with open_it() as store:
                await hold_clock(store)
                yield store

        return anyio.run(test, open_held)

    return run
