"""Where a harness keeps what no run may read: its state, and the way into its database."""

import os
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

from harness.errors import StartupError
from harness.runtimes.setup import Limits
from protocol.redaction import keep_from_agents

_STATE_FOLDERS = ("files", "tokens", "undone")
_STATE_FILES = ("state.sqlite3", "state.sqlite3-wal", "token.json")
_DEFAULT_SOCKET_FOLDERS = ("/var/run/postgresql", "/tmp")


def private_limits(state_dir: Path | None, store: str | None) -> Limits:
    """The limits that hold for every run. The store's password is kept from agents from now on."""
    paths: list[str | Path] = []
    sealed = []
    if state_dir:
        # The directory cannot be hidden whole, since the sessions' worktrees are in it.
        paths += [state_dir / name for name in (*_STATE_FOLDERS, *_STATE_FILES)]
        sealed.append(state_dir)
    if store:
        paths += _ways_into(store)
    return Limits(hidden=real_paths(paths), sealed=real_paths(sealed))


def make_state_folders(state_dir: Path) -> None:
    """A sandbox hides only what exists already."""
    try:
        for folder in (state_dir, *(state_dir / name for name in _STATE_FOLDERS)):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(f"cannot use {error.filename}: {error.strerror}") from error


def _ways_into(store: str) -> list[str]:
    """The files with which libpq logs in, and the socket, where a server may ask for no login."""
    try:
        url = urlsplit(store)
    except ValueError:
        return []  # Opening the store says what is wrong.
    login, _, address = url.netloc.rpartition("@")
    host, _, port = address.partition(":")
    given = {"host": unquote(host), "port": port} | dict(parse_qsl(url.query))

    def setting(key: str, variable: str, default: str = "") -> str:
        return given.get(key) or os.environ.get(variable) or default

    password = login.partition(":")[2]
    keep_from_agents(store, password, unquote(password), setting("password", "PGPASSWORD"))
    paths = [
        setting("passfile", "PGPASSFILE", "~/.pgpass"),
        setting("sslkey", "PGSSLKEY", "~/.postgresql/postgresql.key"),
        os.environ.get("PGSERVICEFILE") or "~/.pg_service.conf",
    ]
    socket = f".s.PGSQL.{setting('port', 'PGPORT', '5432')}"
    hosts = setting("host", "PGHOST").split(",")
    if {"", "localhost", "127.0.0.1"} & set(hosts):
        hosts += _DEFAULT_SOCKET_FOLDERS
    return paths + [os.path.join(host, socket) for host in hosts if host.startswith("/")]


def real_paths(paths: Iterable[str | os.PathLike[str]]) -> tuple[str, ...]:
    return tuple(os.path.realpath(os.path.expanduser(path)) for path in paths)
