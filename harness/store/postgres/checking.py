"""Says whether a database will do as the store. It changes nothing."""

import psycopg

from harness.errors import StoreError
from harness.store.postgres.address import Address
from harness.store.postgres.database import Connection, connect
from harness.store.postgres.migrations import FORMAT_VERSION, check_server, stored_version

_MAY_MAKE_TABLES = """SELECT coalesce(
    (SELECT has_schema_privilege(oid, 'CREATE') FROM pg_namespace WHERE nspname = 'midturn'),
    has_database_privilege(current_database(), 'CREATE'))"""
_HOSTS = "SELECT name FROM midturn.hosts WHERE expires_at > midturn.clock() ORDER BY name"


def describe(url: str) -> tuple[str, list[str]]:
    """What is there, and any setting that can lose a commit. It blocks, and raises `StoreError`."""
    address = Address(url)
    try:
        with connect(address) as connection:
            check_server(connection)
            if _setting(connection, "transaction_read_only") == "on":
                raise StoreError("the database is read-only, as a standby is")
            off = [n for n in ("fsync", "synchronous_commit") if _setting(connection, n) == "off"]
            server = connection.info.server_version // 10_000
            return f"PostgreSQL {server} {_contents(connection)}", off
    except psycopg.Error as error:
        raise StoreError(f"cannot use the database: {address.explain(error)}") from None


def _setting(connection: Connection, name: str) -> str:
    [(value,)] = connection.execute("SELECT current_setting(%s)", [name]).fetchall()
    return str(value)


def _contents(connection: Connection) -> str:
    version = stored_version(connection)
    if version < FORMAT_VERSION and connection.execute(_MAY_MAKE_TABLES).fetchone() != (True,):
        raise StoreError("this user may not create the schema midturn, or tables in it")
    if not version:
        return "holds nothing yet, and can be written"
    hosts = ", ".join(name for (name,) in connection.execute(_HOSTS))
    return f"holds format version {version}; its hosts: {hosts or 'none'}"
