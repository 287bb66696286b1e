"""PostgreSQL as people run it: publications, encodings, a role's defaults, poolers and standbys."""

import itertools
from contextlib import ExitStack, contextmanager

import anyio
import pytest
from anyio.to_thread import run_sync

from harness import Route, StoreError
from harness.store import sqlite
from harness.store.postgres import open_store
from harness.store.postgres.copying import copy_state
from harness.store.postgres.database import Connection
from harness.store.records import Batch
from tests.cluster.hosts import cluster_on, until
from tests.postgres import (
    PASSWORD,
    doctor,
    holding,
    run,
    throwaway_server,
    wait_for_rows,
    wait_until_blocked,
)
from tests.released.stored import restore_dump
from tests.watching import HOLD, texts

pytestmark = [pytest.mark.anyio, pytest.mark.postgres]

TEXT = "Größe, 大小, 📏 and \\x00"
TIMEOUTS = {"statement_timeout": "1s", "lock_timeout": "1s"}
ODD_DEFAULTS = {
    "default_transaction_isolation": "serializable",
    "idle_session_timeout": "300ms",
    "idle_in_transaction_session_timeout": "300ms",
    "search_path": "nowhere",
    "bytea_output": "escape",
    "client_encoding": "LATIN1",
    "standard_conforming_strings": "off",
    "datestyle": "German",
    "timezone": "Asia/Kathmandu",
    "extra_float_digits": "-15",
}
LISTENERS = "SELECT FROM pg_stat_activity WHERE query = 'LISTEN midturn' OFFSET 1"

both_ways = pytest.mark.parametrize("pooled", [False, True], ids=["direct", "pgbouncer"])


@pytest.fixture
def anyio_backend():
    return "asyncio"


@contextmanager
def reached(server, url, pooled):
    with ExitStack() as stack:
        yield stack.enter_context(server.pgbouncer(url)) if pooled else url


def naming(*servers):
    hosts = ",".join(f"127.0.0.1:{server.port}" for server in servers)
    return f"postgresql://midturn:{PASSWORD}@{hosts}/postgres"


def terms(hosts):
    return [host.agent._host._term.lease.term for host in hosts]


def complaints(caplog):
    return [message for message in caplog.messages if "the database cannot" in message]


async def two_hosts_work(url):
    """A bit of everything, on both hosts at once."""
    assert doctor(url).level != "problem"
    async with cluster_on(url, HOLD, TEXT) as cluster:
        owner, other = hosts = [await cluster.start(), await cluster.start()]
        first_terms = terms(hosts)
        async with other.agent.duty(TEXT), other.agent.outbox("chat", prefix=TEXT) as posts:
            first = await owner.say("start", TEXT, route=Route(channel=TEXT), sender=TEXT)
            await cluster.hold.reached()
            steer = await other.say(TEXT, TEXT, message_id=TEXT, route=Route(channel=TEXT))
            cluster.hold.release()
            assert await other.settled(first, steer) == ["answered"] * 2
            assert texts(cluster.model.prompts[-1]) == ["start", TEXT]
            post = await anext(posts)
            assert post.text == TEXT
            await post.ack()

        async def talk(host, session):
            assert await host.settled(await host.say("hello", session)) == ["answered"]

        async with anyio.create_task_group() as tasks:
            for number in range(10):
                tasks.start_soon(talk, hosts[number % 2], f"crowd-{number}")
        await owner.agent.notes("book").put(TEXT, TEXT.encode())
        assert await other.agent.notes("book").items() == {TEXT: TEXT.encode()}
        await other.agent.fork(TEXT, "fork")
        await other.agent.forget(TEXT)
        assert [item.text for item in await owner.agent.history("fork")] == ["start", TEXT, TEXT]
        await owner.agent._host.store.prune(owner.agent._options.retention)
        assert terms(hosts) == first_terms


async def test_a_publication_of_all_tables(database):
    run(database, "CREATE PUBLICATION everything FOR ALL TABLES")
    await two_hosts_work(database)
    run(database, "UPDATE midturn.clock SET set_at = set_at - interval '6 s'")
    run(database, "SELECT midturn.set_clock()")


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
async def test_a_database_that_is_not_in_utf_8(postgres_server, encoding):
    with postgres_server.database(encoding) as url:
        await two_hosts_work(url)


async def test_a_client_encoding_that_was_meant_for_another_program(database, monkeypatch):
    monkeypatch.setenv("PGCLIENTENCODING", "SQL_ASCII")
    await two_hosts_work(f"{database}?options=-c%20client_encoding%3DSQL_ASCII")


@both_ways
async def test_defaults_that_were_meant_for_another_program(postgres_server, pooled, caplog):
    # A pooler's own connections are beyond our reach, and its operator does not let them time out.
    defaults = ODD_DEFAULTS | ({"idle_session_timeout": "0"} if pooled else {})
    with postgres_server.database(**defaults) as url, reached(postgres_server, url, pooled) as way:
        await two_hosts_work(way)
        async with open_store(way) as store:
            isolation = "SELECT current_setting('transaction_isolation')"
            assert await store.database.value(isolation) == "read committed"
        # Other clients of the pooler keep their defaults.
        assert run(way, isolation) == [("serializable",)]
    assert complaints(caplog) == []


async def test_a_listener_outlasts_the_idle_session_timeout(postgres_server):
    idle = """SELECT FROM pg_stat_activity
        WHERE query = 'LISTEN midturn' AND now() - state_change > '1s'"""
    with postgres_server.database(idle_session_timeout="300ms") as url:
        async with open_store(url) as store, store.hosts.hints() as hints:
            await run_sync(wait_for_rows, postgres_server.url(), idle)
            await store.hosts.hint(["news"])
            assert await anext(hints) == "news"


async def blocked_for(seconds, url, lock, call):
    """The result of `call`, which has to wait so long for a lock."""
    results = []

    async def wait():
        results.append(await call())

    async with anyio.create_task_group() as tasks:
        with holding(url, lock):
            tasks.start_soon(wait)
            await run_sync(wait_until_blocked, url)
            await anyio.sleep(seconds)
            assert results == []
    return results[0]


@both_ways
@pytest.mark.parametrize("timeout", TIMEOUTS)
async def test_a_lock_that_outlasts_a_timeout_ends_no_run(postgres_server, timeout, pooled, caplog):
    with (
        postgres_server.database(**{timeout: "1s"}) as url,
        reached(postgres_server, url, pooled) as way,
    ):
        async with cluster_on(way, HOLD) as cluster:
            host = await cluster.start(lease_s=60)
            first = await host.say("start")
            await cluster.hold.reached()
            everything = "SET statement_timeout = 0; SET lock_timeout = 0; LOCK midturn.store"
            steer = await blocked_for(3, url, everything, lambda: host.say("steer"))
            cluster.hold.release()
            assert await host.settled(first, steer) == ["answered"] * 2
            assert texts(cluster.model.prompts[-1]) == ["start", "steer"]
    assert complaints(caplog) == []


@both_ways
async def test_a_statement_that_needs_longer_than_the_timeout_is_carried_out(
    postgres_server, pooled
):
    slow = """CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_sleep(0.7); RETURN NEW; END';
        CREATE TRIGGER slow BEFORE INSERT ON midturn.notes FOR EACH ROW EXECUTE FUNCTION slow()"""
    with (
        postgres_server.database(statement_timeout="500ms") as url,
        reached(postgres_server, url, pooled) as way,
    ):
        async with open_store(way) as store:
            run(url, slow)
            assert await store.notes.add("book", b"key", b"value") == b"value"
        assert run(way, "SHOW statement_timeout") == [("500ms",)]


@both_ways
@pytest.mark.parametrize("job", ["migration", "copy"])
async def test_a_migration_and_a_copy_wait_out_a_lock_too(postgres_server, tmp_path, job, pooled):
    async def start():
        async with open_store(way) as store:
            return store.id

    with postgres_server.database() as url:
        if job == "migration":
            restore_dump(url)
            [(store_id,)] = run(url, "SELECT id FROM midturn.store")
        else:
            async with open_store(url), sqlite.open_store(tmp_path) as source:
                await source.commit(Batch())
                store_id = source.id
        for name, value in TIMEOUTS.items():
            run(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET {name} = '{value}'")
        with reached(postgres_server, url, pooled) as way:
            call = start if job == "migration" else lambda: run_sync(copy_state, tmp_path, way)
            await blocked_for(1.5, url, "LOCK midturn.store", call)
            assert await start() == store_id


async def test_a_host_that_freezes_in_a_transaction_loses_its_locks_and_tries_again(
    postgres_server, monkeypatch
):
    fetch = Connection._fetch

    def fetch_and_freeze(*arguments):
        monkeypatch.undo()
        rows = fetch(*arguments)
        run(url, "SET lock_timeout = '60s'; LOCK midturn.notes")
        return rows

    with (
        postgres_server.database(default_transaction_isolation="serializable") as url,
        postgres_server.pgbouncer(url) as pooled,
    ):
        async with open_store(pooled) as store:
            monkeypatch.setattr(Connection, "_fetch", fetch_and_freeze)
            await store.notes.put("book", b"key", b"value", None)
            assert Connection._fetch is fetch
            assert await store.notes.get("book", b"key") == b"value"


@pytest.fixture
def primary():
    with throwaway_server() as server:
        yield server


@pytest.mark.parametrize("fate", ["stop", "freeze"])
async def test_a_standby_is_promoted_under_load_and_nothing_acknowledged_is_lost(
    primary, fate, monkeypatch
):
    monkeypatch.setattr("harness.store.postgres.database._ANSWER_WAIT_S", 2)
    acknowledged, numbers, is_enough = [], itertools.count(), anyio.Event()

    async def keep_sending(host):
        while not is_enough.is_set():
            number = next(numbers)
            text, session = f"message-{number}", f"s{number % 5}"
            receipt = await host.say(text, session, message_id=text, mode="followup")
            acknowledged.append((session, text))
            assert await host.settled(receipt) == ["answered"]

    async def more_are_acknowledged():
        goal = len(acknowledged) + 20
        await until(lambda: run_sync(lambda: len(acknowledged) >= goal))

    with primary.standby() as standby:
        url = naming(standby, primary) + "?connect_timeout=2"
        assert "Set synchronous_standby_names" in doctor(url).remedy
        run(primary.url(), "ALTER SYSTEM SET synchronous_standby_names = '*'")
        run(primary.url(), "SELECT pg_reload_conf()")
        wait_for_rows(primary.url(), "SELECT FROM pg_stat_replication WHERE sync_state = 'sync'")
        assert "standby" not in doctor(url).remedy

        async with cluster_on(url) as cluster:
            hosts = [await cluster.start(lease_s=120), await cluster.start(lease_s=120)]
            first_terms = terms(hosts)
            await run_sync(wait_for_rows, primary.url(), LISTENERS)
            async with anyio.create_task_group() as tasks:
                for host in hosts * 3:
                    tasks.start_soon(keep_sending, host)
                await more_are_acknowledged()
                await run_sync(getattr(primary, fate))
                await run_sync(run, standby.url(), "SELECT pg_promote()")
                await more_are_acknowledged()
                is_enough.set()
            await run_sync(wait_for_rows, standby.url(), LISTENERS)
            assert terms(hosts) == first_terms

        async with open_store(standby.url()) as store:
            for session, text in acknowledged:
                assert (await store.receipt(session, text)).state == "answered"
    conversations = {texts(prompt)[0]: texts(prompt) for prompt in cluster.model.prompts}
    read = itertools.chain(*conversations.values())
    assert sorted(read) == sorted(text for _, text in acknowledged)


async def test_a_standby_alone_is_refused_until_it_is_promoted_also_behind_a_pooler(primary):
    with primary.standby() as standby, standby.pgbouncer(standby.url()) as pooled:
        for url in (standby.url(), pooled):
            assert "read-only" in doctor(url).text
            with pytest.raises(StoreError, match="read-only"):
                async with open_store(url):
                    pass
        run(standby.url(), "SELECT pg_promote()")
        await two_hosts_work(pooled)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("CREATE PUBLICATION p FOR TABLE midturn.sessions (record)", 'update table "sessions"'),
        ("REVOKE DELETE ON midturn.events FROM limited", "permission denied for table events"),
        ("ALTER ROLE limited SET default_transaction_read_only = on", "read-only"),
    ],
)
async def test_the_doctor_finds_what_would_stop_a_host_later(database, change, said):
    url = database.replace("//midturn:", "//limited:")
    name = database.rpartition("/")[2]
    run(database, f"CREATE ROLE limited LOGIN PASSWORD '{PASSWORD}'")
    try:
        assert "permission denied for database" in doctor(url).text
        run(database, f"GRANT CREATE ON DATABASE {name} TO limited")
        async with open_store(url):
            assert doctor(url).level != "problem"
        run(database, change)
        finding = doctor(url)
        assert finding.level == "problem" and said in finding.text
    finally:
        run(database, "DROP OWNED BY limited CASCADE; DROP ROLE limited")
