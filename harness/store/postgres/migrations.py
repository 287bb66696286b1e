"""Brings the schema `midturn` to the current format.

Each version is a folder of SQL files, which run in the order of their names. A released one is
never edited. All steps share one transaction, behind a lock, so hosts may start at once, or die.

Hosts of two formats never work side by side. A migration is refused while any host holds a lease,
and afterwards the database refuses to let a host of an older format join.
"""

import logging
from contextlib import suppress
from importlib import resources

import psycopg
from psycopg import sql

from harness.errors import StoreError
from harness.store.postgres.database import Connection

FORMAT_VERSION = 2
OLDEST_SERVER = 15
_LOCK = int.from_bytes(b"Midturn")
_DEADLOCK_RETRIES = 5

# Not by `midturn.clock()`: once the last host has died, that stops after a minute, and a longer
# lease would never run out.
_LEASE_HOLDERS = """
    SELECT name FROM midturn.hosts, midturn.clock
    WHERE expires_at > age_s + extract(epoch FROM clock_timestamp() - set_at) ORDER BY name"""
_REFUSE_OLD_HOSTS = sql.SQL("""
    CREATE OR REPLACE TRIGGER refuse_old_host BEFORE INSERT ON midturn.hosts
    FOR EACH ROW EXECUTE FUNCTION midturn.refuse_old_host({})""")

log = logging.getLogger("midturn")


def migrate(connection: Connection) -> str:
    """It blocks. Returns the store's id."""
    with connection.own_transaction():
        found = upgrade(connection)
        [(store_id,)] = connection.execute("SELECT id FROM midturn.store").fetchall()
    if found < FORMAT_VERSION:
        log.info("brought the database's schema to format version %d", FORMAT_VERSION)
    return str(store_id)


def upgrade(connection: Connection) -> int:
    """Migrates within the caller's transaction. Returns the version that it found, or 0."""
    server = connection.info.server_version // 10_000
    if server < OLDEST_SERVER:
        raise StoreError(f"the store needs PostgreSQL {OLDEST_SERVER} or newer, not {server}")
    connection.execute("SELECT pg_advisory_xact_lock(%s)", [_LOCK])
    found = _stored_version(connection)
    if found > FORMAT_VERSION:
        raise StoreError(f"the database has the newer format version {found}; upgrade Midturn")
    if found == FORMAT_VERSION:
        return found
    # An old host that has no lease still reads, and locks the tables in an order of its own.
    for _ in range(_DEADLOCK_RETRIES):
        with suppress(psycopg.errors.DeadlockDetected), connection.transaction():
            _take_steps(connection, found)
            return found
    raise StoreError("the migration keeps deadlocking with other clients; stop the old hosts")


def lease_holders(connection: Connection) -> list[str]:
    return [name for (name,) in connection.execute(_LEASE_HOLDERS)]


def _stored_version(connection: Connection) -> int:
    made = "SELECT 1 FROM pg_tables WHERE schemaname = 'midturn' AND tablename = 'store'"
    if not connection.execute(made).fetchall():
        return 0
    [(found,)] = connection.execute("SELECT version FROM midturn.store").fetchall()
    return int(found)


def _take_steps(connection: Connection, found: int) -> None:
    if found:
        _end_old_terms(connection, found)
    # An administrator may have made it, for a user who may not.
    if not connection.execute("SELECT 1 FROM pg_namespace WHERE nspname = 'midturn'").fetchall():
        connection.execute("CREATE SCHEMA midturn")
    for version in range(found + 1, FORMAT_VERSION + 1):
        folder = resources.files(__package__) / f"version_{version}"
        for file in sorted(folder.iterdir(), key=lambda file: file.name):
            connection.execute(file.read_bytes())
    connection.execute(_REFUSE_OLD_HOSTS.format(FORMAT_VERSION))
    # Only now, since a publication forbids updating this table as version 1 makes it.
    connection.execute("UPDATE midturn.store SET version = %s", [FORMAT_VERSION])


def _end_old_terms(connection: Connection, found: int) -> None:
    # First without the lock, so that a refused start does not hold up the hosts that are working.
    _require_no_leases(connection, found)
    connection.execute("LOCK midturn.store, midturn.clock, midturn.hosts")
    _require_no_leases(connection, found)
    connection.execute("DELETE FROM midturn.hosts")


def _require_no_leases(connection: Connection, found: int) -> None:
    if holders := lease_holders(connection):
        raise StoreError(
            f"the database has format version {found}, and hosts of an older Midturn hold leases "
            f"on it: {', '.join(holders)}. To upgrade to format version {FORMAT_VERSION}, stop all "
            "of them, wait until the lease of any that was killed has run out (lease_s), and then "
            "start the new hosts. Nothing was changed"
        )
