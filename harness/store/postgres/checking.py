"""Says whether a database will do as the store.

It does what a starting host would, and rolls that back. So it changes nothing, and finds whatever
would stop a host, also where nobody has thought of the cause.
"""

from typing import NamedTuple

import msgspec
import psycopg
from psycopg import sql

from harness.errors import StoreError
from harness.queue.message import Message, SavedFile
from harness.store.postgres.address import Address
from harness.store.postgres.database import Connection, connect
from harness.store.postgres.migrations import FORMAT_VERSION, lease_holders, upgrade

_TABLES_WITH_A_COLUMN = """
    SELECT relname, min(attname) FROM pg_class JOIN pg_attribute ON attrelid = pg_class.oid
    WHERE relnamespace = 'midturn'::regnamespace AND relkind = 'r'
        AND attnum > 0 AND NOT attisdropped
    GROUP BY relname"""
# They touch no row, but PostgreSQL still checks the privileges, and what publications require.
_EMPTY_WRITES = sql.SQL("""
    INSERT INTO midturn.{table} OVERRIDING SYSTEM VALUE SELECT * FROM midturn.{table} WHERE false;
    UPDATE midturn.{table} SET {column} = DEFAULT WHERE false;
    DELETE FROM midturn.{table} WHERE false""")

# A sample of each will do, since a host shares either the whole state directory or none of it.
_WITH_WORKTREES = """
    SELECT session FROM (SELECT * FROM midturn.sessions ORDER BY touched DESC LIMIT 10000) AS recent
    WHERE position('"worktrees":{' IN record) > 0 OR position('"checkpoints":[' IN record) > 0
    LIMIT 100"""
_WITH_FILES = """SELECT body FROM midturn.bodies
    WHERE octet_length(body) < 100000 AND position('"files":[' IN body) > 0 LIMIT 100"""

_decode_message = msgspec.json.Decoder(Message).decode


class Description(NamedTuple):
    text: str
    risks: list[str]
    """A remedy for each setting that can lose a commit."""
    with_worktrees: list[str]
    """Some of the sessions that have one."""
    files: list[SavedFile]
    """Some of those whose messages have no outcome yet."""


def describe(url: str) -> Description:
    """It blocks, and raises `StoreError`."""
    address = Address(url)
    try:
        with connect(address) as connection, connection.own_transaction():
            with connection.transaction(force_rollback=True):
                found = upgrade(connection)
                _try_writes(connection)
                hosts = lease_holders(connection)
                sessions = [session.decode() for (session,) in connection.execute(_WITH_WORKTREES)]
                messages = [_decode_message(body) for (body,) in connection.execute(_WITH_FILES)]
            server = connection.info.server_version // 10_000
            text = f"PostgreSQL {server} {_contents(found, hosts)}"
            files = [file for message in messages for file in message.files]
            return Description(text, _risks(connection), sessions, files)
    except psycopg.Error as error:
        raise StoreError(f"cannot use the database: {address.explain(error)}") from None


def _try_writes(connection: Connection) -> None:
    for table, column in connection.execute(_TABLES_WITH_A_COLUMN).fetchall():
        names = {"table": sql.Identifier(table), "column": sql.Identifier(column)}
        connection.execute(_EMPTY_WRITES.format(**names))


def _contents(version: int, hosts: list[str]) -> str:
    if not version:
        return "holds nothing yet, and can be written"
    if version < FORMAT_VERSION:
        return f"holds format version {version}, which the first host migrates to {FORMAT_VERSION}"
    return f"holds format version {version}; its hosts: {', '.join(hosts) or 'none'}"


def _risks(connection: Connection) -> list[str]:
    risks = []
    if off := [
        name for name in ("fsync", "synchronous_commit") if connection.setting(name) == "off"
    ]:
        risks.append(f"Turn {' and '.join(off)} on, or a crash can lose accepted messages.")
    # A subscriber of a publication also counts here, but it is connected to a database.
    standbys = (
        "SELECT FROM pg_stat_replication JOIN pg_stat_activity USING (pid) WHERE datid IS NULL"
    )
    waits = connection.setting("synchronous_commit") not in ("off", "local")
    is_synchronous = waits and connection.setting("synchronous_standby_names")
    if not is_synchronous and connection.execute(standbys).rowcount:
        risks.append(
            "Set synchronous_standby_names and synchronous_commit = on, or promoting a standby can "
            "lose accepted messages."
        )
    return risks
