"""Hosts on a real PostgreSQL, which syncs its commits. It needs Debian's `postgresql`."""

import asyncio
import statistics
import time

from benchmarks.common import (
    Row,
    ask,
    harness_on_standin,
    hold_turns,
    in_parallel,
    isolated,
)
from benchmarks.scale import TEXT

SETTINGS = {"fsync": "on", "shared_preload_libraries": "pg_stat_statements"}
IDLE_S = 20
CLONE = """
INSERT INTO midturn.sessions
SELECT session || n::text::bytea, record, thread || n::text::bytea, busy, touched
FROM midturn.sessions, generate_series(2, {times}) n;
INSERT INTO midturn.messages
SELECT session || n::text::bytea, id, receipt, receipt_seq, progress, settled_at
FROM midturn.messages, generate_series(2, {times}) n;
INSERT INTO midturn.history (session, seq, id, run, mark, stored_at, item)
SELECT session || n::text::bytea, seq, id, run, mark, stored_at, item
FROM midturn.history, generate_series(2, {times}) n;
ANALYZE"""


def sql(url, statement):
    from tests.postgres import run

    return run(url, statement)


def start_counting(url):
    sql(url, "CREATE EXTENSION IF NOT EXISTS pg_stat_statements; SELECT pg_stat_statements_reset()")


def counted(url):
    """The statements since `start_counting`, their milliseconds, and the pages that they read."""
    query = """SELECT sum(calls), sum(total_exec_time), sum(shared_blks_hit + shared_blks_read)
        FROM pg_stat_statements WHERE query NOT LIKE '%pg_stat_statements%'"""
    return [float(figure) for figure in sql(url, query)[0]]


def fresh(url):
    sql(url, "DROP SCHEMA IF EXISTS midturn CASCADE")
    return url


async def steer_delays(url, count):
    """From the call until the stand-in has read the steer. The two hosts take turns."""
    from harness import QueueSettings

    options = {"store": fresh(url), "queue": QueueSettings(debounce_ms=0)}
    async with (
        harness_on_standin(**options) as (owner, _),
        harness_on_standin(**options) as (other, _),
    ):
        sessions, calls = await hold_turns(owner, 100), []
        for number in range(2 * count):
            await asyncio.sleep(0.02)
            session = sessions[number // 2 % 100]
            async with owner.events(session) as events:
                calls.append(time.time())
                await (owner, other)[number % 2].submit(session, "Steer.")
                async for event in events:
                    if event.type == "receipt" and event.state == "seen":
                        break
        read_at = await owner.runtime.request("bench/steered")
    delays = [at - called for at, called in zip(read_at, calls, strict=True)]
    return statistics.median(delays[0::2]), statistics.median(delays[1::2])


async def cost_beside_idle_sessions(url, count):
    """100 sessions have a turn, and their rows are copied to make up `count`."""
    async with harness_on_standin(store=fresh(url)) as (agent, _):
        await in_parallel(lambda number: ask(agent, f"{number}:"), 100, 10)
    sql(url, CLONE.format(times=count // 100))
    async with harness_on_standin(store=url) as (agent, _):
        await asyncio.sleep(2)
        start_counting(url)
        await asyncio.sleep(IDLE_S)
        idle = counted(url)
        start_counting(url)
        for number in range(100):
            await ask(agent, f"{number}:")
        return idle, counted(url)


async def cost_of_messages(url, count, senders):
    """For each message that has a run of its own: statements, and their milliseconds."""
    async with harness_on_standin(store=fresh(url)) as (agent, _):
        await ask(agent, "warm-up")
        start_counting(url)
        await in_parallel(lambda number: ask(agent, f"s{number % 200}", TEXT), count, senders)
        statements, milliseconds, _ = counted(url)
    return statements / count, milliseconds / count


def hosts():
    from tests.postgres import throwaway_server

    with throwaway_server(**SETTINGS) as server:
        for rows in (steers, idle_sessions, messages):
            yield from rows(server.url())


def steers(url):
    own, passed = isolated(steer_delays, url, 300)
    yield Row(
        "From `submit` to the wire, through another host",
        f"median {passed * 1e3:.1f} ms; on the owner {own * 1e3:.1f} ms",
        f"{passed / own:.1f} times",
        "3",
        passed <= 3 * own,
    )


def idle_sessions(url):
    few, many = (isolated(cost_beside_idle_sessions, url, count) for count in (100, 100_000))
    rates = [statements / IDLE_S for (statements, _, _), _ in (few, many)]
    times = [milliseconds / statements for (statements, milliseconds, _), _ in (few, many)]
    rise = max(rates[1] / rates[0], times[1] / times[0])
    yield Row(
        "An idle host, beside 100 and 100,000 idle sessions",
        f"{rates[0]:.1f} and {rates[1]:.1f} statements a second, "
        f"of {times[0]:.2f} and {times[1]:.2f} ms",
        f"at most {rise:.2f} times",
        "level: 1.25",
        rise <= 1.25,
    )
    pages = [pages / 100 for _, (_, _, pages) in (few, many)]
    yield Row(
        "Claiming a session and running a message, beside the same",
        f"{pages[0]:.0f} and {pages[1]:.0f} pages read",
        f"{pages[1] / pages[0]:.2f} times",
        "no scan: 2",
        pages[1] <= 2 * pages[0],
    )


def messages(url):
    for senders in (1, 100):
        statements, milliseconds = isolated(cost_of_messages, url, 2000, senders)
        yield Row(
            f"A message and its run on PostgreSQL, {senders} at a time",
            f"{statements:.2f} statements",
            f"{milliseconds:.2f} ms in the database",
        )
