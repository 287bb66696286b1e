"""Brings the schema `midturn` to the current format.

Each version is a folder of SQL files, which run in the order of their names. A released one is
never edited. All steps share one transaction, behind a lock, so hosts may start at once, or die.
"""

import logging
from importlib import resources

from harness.errors import StoreError
from harness.store.postgres.database import Connection

FORMAT_VERSION = 1
OLDEST_SERVER = 15
_LOCK = int.from_bytes(b"Midturn")

log = logging.getLogger("midturn")


def migrate(connection: Connection) -> None:
    """It blocks."""
    check_server(connection)
    if stored_version(connection) == FORMAT_VERSION:
        return
    with connection.transaction():
        connection.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        # A host that freezes here must not keep the others from starting.
        connection.execute("SET LOCAL idle_in_transaction_session_timeout = '20s'")
        connection.execute("SET LOCAL lock_timeout = '60s'")
        connection.execute("SELECT pg_advisory_xact_lock(%s)", [_LOCK])
        for version in range(stored_version(connection) + 1, FORMAT_VERSION + 1):
            _take_step(connection, version)
            log.info("brought the database's schema to format version %d", version)


def _take_step(connection: Connection, version: int) -> None:
    # An administrator may have made it, for a user who may not.
    if not connection.execute("SELECT 1 FROM pg_namespace WHERE nspname = 'midturn'").fetchall():
        connection.execute("CREATE SCHEMA midturn")
    folder = resources.files(__package__) / f"version_{version}"
    for file in sorted(folder.iterdir(), key=lambda file: file.name):
        connection.execute(file.read_bytes())
    connection.execute("UPDATE midturn.store SET version = %s", [version])


def check_server(connection: Connection) -> None:
    server = connection.info.server_version // 10_000
    if server < OLDEST_SERVER:
        raise StoreError(f"the store needs PostgreSQL {OLDEST_SERVER} or newer, not {server}")


def stored_version(connection: Connection) -> int:
    """0 if there is no store yet."""
    made = "SELECT 1 FROM pg_tables WHERE schemaname = 'midturn' AND tablename = 'store'"
    if not connection.execute(made).fetchall():
        return 0
    [(found,)] = connection.execute("SELECT version FROM midturn.store").fetchall()
    if found > FORMAT_VERSION:
        raise StoreError(f"the database has the newer format version {found}; upgrade Midturn")
    return int(found)
