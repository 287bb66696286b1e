"""The file store's queries run on worker threads."""

import asyncio
import sqlite3
import threading
from contextlib import aclosing

import anyio
import pytest

from harness.events import Reply
from harness.store.records import Batch, Retention, SessionRecord
from harness.store.sqlite import directory, open_store, queries
from harness.store.sqlite.connections import FileConnection
from tests.watching import WAIT_S, eventually

pytestmark = pytest.mark.anyio


async def test_no_statement_of_an_open_store_runs_on_the_event_loop(tmp_path, monkeypatch):
    threads, connect = [], directory.connect

    def traced(path):
        db = connect(path)
        db.set_trace_callback(lambda _: threads.append(threading.current_thread()))
        return db

    monkeypatch.setattr(directory, "connect", traced)
    async with open_store(tmp_path) as store:
        for method, *arguments in (
            (store.commit, Batch(sessions={"s": SessionRecord()})),
            (store.prune, Retention(1, 1)),
            (store.session, "s"),
            (store.sessions, "", 1),
            (store.sessions_with_work,),
            (store.unsettled, "s"),
            (store.receipt, "s", "m"),
            (store.transcript, "s"),
            (store.attachment, "s", "a"),
            (store.last_seq,),
            (store.events, "s", 0, 1, 1),
        ):
            threads.clear()
            await method(*arguments)
            assert threads and threading.current_thread() not in threads


class SlowQuery:
    def __init__(self):
        self.begun, self.proceed = threading.Event(), threading.Event()

    def __call__(self, db):
        self.begun.set()
        assert self.proceed.wait(WAIT_S)
        return db.execute("SELECT 'found'").fetchone()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_cancelling_the_task_that_runs_anothers_query_does_not_lose_its_answer():
    """`Task.cancel`, as in `asyncio.wait_for`, leaves the thread behind. No shield stops it."""
    first, slow = SlowQuery(), SlowQuery()
    async with aclosing(FileConnection(directory.connect(":memory:"), "here")) as connection:
        blocker = asyncio.create_task(connection.call(first))
        await eventually(first.begun.is_set)
        carrier = asyncio.create_task(connection.call(sqlite3.Connection.commit))
        passenger = asyncio.create_task(connection.call(slow))
        await anyio.wait_all_tasks_blocked()
        first.proceed.set()
        await eventually(slow.begun.is_set)
        carrier.cancel()
        await asyncio.wait([passenger], timeout=0.2)
        slow.proceed.set()
        assert await passenger == await blocker == ("found",)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_closing_waits_for_a_query_whose_task_was_cancelled():
    slow, connection = SlowQuery(), FileConnection(directory.connect(":memory:"), "here")
    reader = asyncio.create_task(connection.call(slow))
    await eventually(slow.begun.is_set)
    reader.cancel()
    closing = asyncio.create_task(connection.aclose())
    closed_early, _ = await asyncio.wait([closing], timeout=0.2)
    slow.proceed.set()
    await closing
    assert not closed_early


async def test_a_large_commit_in_memory_runs_on_a_thread_and_other_queries_wait(monkeypatch):
    slow, commit, found = SlowQuery(), queries.commit, []
    monkeypatch.setattr(queries, "commit", lambda db, *more: slow(db) and commit(db, *more))

    async def read():
        found.append(await store.last_seq())

    async with open_store(None) as store, anyio.create_task_group() as tasks:
        reply = Reply(session="s", seq=1, at=0, text="x" * 300_000)
        tasks.start_soon(store.commit, Batch(events=[reply]))
        await eventually(slow.begun.is_set)
        tasks.start_soon(read)
        await anyio.wait_all_tasks_blocked()
        slow.proceed.set()
    assert found == [1]
