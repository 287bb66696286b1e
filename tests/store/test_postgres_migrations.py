"""Migrating PostgreSQL's schema 1. tests/released/test_stores.py runs what was migrated."""

import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from harness import StoreError
from harness.store.postgres import migrations
from harness.store.postgres.address import Address
from harness.store.postgres.database import Connection, connect
from harness.store.postgres.migrations import FORMAT_VERSION
from tests.postgres import doctor, dump, holding, run, wait_until_blocked
from tests.released.stored import restore_dump, unpacked

pytestmark = [
    pytest.mark.postgres,
    # The child of a fork touches nothing but its own connection.
    pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning"),
]

OLD_JOIN = "SELECT midturn.join('old-term', 'old-host', 600, '{}')"
"""As 0.2.0 begins each term. Only before its first does it read the version."""
NEWER = f"newer format version {FORMAT_VERSION}; upgrade Midturn"
UPGRADE_STEP = r"hold leases on it: old-host\. To upgrade .* stop all of them"
WITHOUT_A_KEY = """
    SELECT relname FROM pg_class WHERE relnamespace = 'midturn'::regnamespace AND relkind = 'r'
    AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = pg_class.oid AND indisprimary)"""


@pytest.fixture
def old(database):
    restore_dump(database)
    return database


@pytest.fixture
def threads():
    with ThreadPoolExecutor() as threads:
        yield threads


def migrate(url):
    with connect(Address(url)) as connection:
        migrations.migrate(connection)


def version(url):
    [(found,)] = run(url, "SELECT version FROM midturn.store")
    return found


def is_killed_migrating(url, step):
    """Migrates in a child that is killed after that statement, if it comes."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return bool(status)
    steps, execute = itertools.count(), Connection.execute

    def execute_and_die(*arguments):
        cursor = execute(*arguments)
        if next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)
        return cursor

    try:
        with connect(Address(url)) as connection:
            Connection.execute = execute_and_die
            migrations.migrate(connection)
        os._exit(0)
    finally:
        os._exit(1)


def test_killed_after_any_statement_it_leaves_schema_1_as_it_was(old):
    before = dump(old)
    for step in itertools.count():
        if not is_killed_migrating(old, step):
            break
        assert dump(old) == before, step
    assert step > 12 and version(old) == FORMAT_VERSION


def test_a_failure_in_its_last_step_leaves_schema_1_as_it_was(old):
    run(old, "ALTER TABLE midturn.store ADD CONSTRAINT stays_old CHECK (version = 1)")
    before = dump(old)
    with pytest.raises(psycopg.errors.CheckViolation, match="stays_old"):
        migrate(old)
    assert dump(old) == before


def test_it_is_refused_while_an_old_host_holds_a_lease_and_does_not_wait_for_that_host(old):
    run(old, OLD_JOIN)
    before = dump(old)
    with holding(old, "SELECT FROM midturn.store FOR UPDATE"):
        with pytest.raises(StoreError, match=UPGRADE_STEP):
            migrate(old)
        finding = doctor(old)
    assert finding.level == "problem" and "stop all of them" in finding.text
    assert dump(old) == before
    run(old, "DELETE FROM midturn.hosts WHERE term = 'old-term'")
    migrate(old)


def test_the_long_lease_of_a_killed_host_runs_out_though_nobody_sets_the_clock(old):
    run(old, OLD_JOIN)
    run(old, "UPDATE midturn.clock SET set_at = set_at - interval '601 s'")
    migrate(old)
    # If it was only frozen, its term is over when it wakes.
    with pytest.raises(psycopg.Error, match="its lease has run out"):
        run(old, "SELECT midturn.claim('old-term', '{s}')")


def test_an_old_host_that_was_between_terms_cannot_join_again(old):
    migrate(old)
    with pytest.raises(psycopg.Error, match=NEWER):
        run(old, OLD_JOIN)


def test_a_join_that_commits_while_the_migration_begins_stops_the_migration(old, threads):
    with holding(old, OLD_JOIN):
        migrating = threads.submit(migrate, old)
        wait_until_blocked(old)
    with pytest.raises(StoreError, match=UPGRADE_STEP):
        migrating.result()
    assert version(old) == 1


@pytest.mark.parametrize("isolation", ["read committed", "repeatable read"])
def test_a_join_that_waits_for_the_migration_is_refused(old, threads, isolation):
    with connect(Address(old)) as connection, connection.own_transaction():
        migrations.upgrade(connection)
        joining = threads.submit(run, old, f"BEGIN ISOLATION LEVEL {isolation}; {OLD_JOIN}; COMMIT")
        wait_until_blocked(old)
    with pytest.raises(psycopg.Error, match=NEWER):
        joining.result()
    assert run(old, "SELECT FROM midturn.hosts") == []


def test_it_outlasts_a_deadlock_with_an_old_hosts_read(old, threads):
    with holding(old, "SET deadlock_timeout = '1h'; SELECT FROM midturn.hosts") as reader:
        migrating = threads.submit(migrate, old)
        wait_until_blocked(old)
        reader.execute("SELECT FROM midturn.clock")
    migrating.result()
    assert version(old) == FORMAT_VERSION


def test_the_next_format_shuts_this_ones_hosts_out_in_the_same_way(database, monkeypatch, tmp_path):
    join = f"SELECT midturn.join('old-term', 'old-host', 600, '{{}}', {FORMAT_VERSION})"
    migrate(database)
    run(database, join)
    (tmp_path / f"version_{FORMAT_VERSION + 1}").mkdir()
    monkeypatch.setattr(migrations.resources, "files", lambda package: tmp_path)
    monkeypatch.setattr(migrations, "FORMAT_VERSION", FORMAT_VERSION + 1)
    with pytest.raises(StoreError, match=UPGRADE_STEP):
        migrate(database)
    run(database, "DELETE FROM midturn.hosts")
    migrate(database)
    with pytest.raises(psycopg.Error, match=f"newer format version {FORMAT_VERSION + 1}"):
        run(database, join)


def test_a_migrated_schema_is_that_of_a_new_database(old, postgres_server):
    with postgres_server.database() as new:
        for url in (old, new):
            migrate(url)
        assert dump(old, "--schema-only") == dump(new, "--schema-only")


def test_every_table_has_a_key_as_a_publication_requires(old):
    assert sorted(run(old, WITHOUT_A_KEY)) == [("clock",), ("store",)]
    run(old, "CREATE PUBLICATION everything FOR ALL TABLES")
    migrate(old)
    assert run(old, WITHOUT_A_KEY) == []


def test_the_doctor_tries_the_migration_and_keeps_nothing_of_it(old):
    before = dump(old)
    with unpacked("postgres") as place:
        finding = doctor(old, place / "state")
    assert finding.level != "problem" and "version 1, which the first host migrates" in finding.text
    assert dump(old) == before
