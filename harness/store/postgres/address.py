"""Reads a store's URL, and keeps its password out of what is said about it."""

import os
from typing import Any
from urllib.parse import quote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from harness.errors import ConfigError

_BAD_URL = (
    "store is not a valid postgresql:// URL (it is not shown, as it may hold a password); "
    "write @ as %40, / as %2F and % as %25 in a name or a password"
)


class Address:
    """What the URL leaves out, libpq takes from its own variables and files."""

    def __init__(self, url: str) -> None:
        # libpq would take the rest of such a password for a host or a database, and name it.
        authority, _, rest = url.partition("://")[2].partition("/")
        if authority.count("@") > 1 or "@" in rest:
            raise ConfigError(_BAD_URL)
        try:
            given = conninfo_to_dict(url)
        except (psycopg.Error, ValueError):
            raise ConfigError(_BAD_URL) from None
        # Without these, a call over a network that has gone would hold its thread for many minutes.
        self.parameters: dict[str, Any] = {
            "keepalives_idle": 10,
            "keepalives_interval": 5,
            "tcp_user_timeout": 30_000,
            "fallback_application_name": "midturn",
        }
        if "PGCONNECT_TIMEOUT" not in os.environ:
            self.parameters["connect_timeout"] = 10
        self.parameters |= given
        # With the database's own encoding, psycopg would give bytes for the text of SQL_ASCII.
        self.parameters["client_encoding"] = "UTF8"
        self._password = str(given.get("password") or "")

    def explain(self, error: psycopg.Error) -> str:
        """Without the error's details, which may quote a row, and so someone's text."""
        text = " ".join((error.diag.message_primary or str(error)).split())
        if self._password:
            for form in (self._password, quote(self._password, safe="")):
                text = text.replace(form, "[password]")
        return text
