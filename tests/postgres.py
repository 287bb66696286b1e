"""A throwaway PostgreSQL server on loopback, a standby of it, and PgBouncer in front of it."""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psycopg

from harness.conformance.diagnosis import check_store
from tests.watching import processes

PASSWORD = "correct-horse"
START_WAIT_S = 60


def program(name):
    """Debian keeps the servers' programs outside a user's PATH."""
    folders = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    path = os.pathsep.join([os.environ["PATH"], *map(str, folders), "/usr/sbin"])
    found = shutil.which(name, path=path)
    assert found, f"{name} is missing: install Debian's postgresql and pgbouncer"
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _as_server_user():
    """Neither server runs as root."""
    if os.geteuid() == 0:
        return {"user": "nobody", "group": 65534, "extra_groups": []}
    return {}


@contextmanager
def _server_folder():
    with tempfile.TemporaryDirectory(prefix="midturn-postgres-") as folder:
        if os.geteuid() == 0:
            shutil.chown(folder, "nobody")
        yield Path(folder)


def _start(command, folder, url):
    with (folder / "log").open("ab") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, **_as_server_user())
    deadline = time.monotonic() + START_WAIT_S
    while process.poll() is None and time.monotonic() < deadline:
        try:
            psycopg.connect(url).close()
            return process
        except psycopg.OperationalError:
            time.sleep(0.05)
    process.kill()
    process.wait()
    raise AssertionError(f"{command[0]} did not start: {(folder / 'log').read_text()[-2000:]}")


class Server:
    def __init__(self, folder, settings):
        self.folder = folder
        self.port = free_port()
        self.process = None
        self._frozen = []
        self._settings = {"listen_addresses": "127.0.0.1", "unix_socket_directories": ""} | settings
        self._numbers = itertools.count()

    def url(self, name="postgres", port=None):
        return f"postgresql://midturn:{PASSWORD}@127.0.0.1:{port or self.port}/{name}"

    def make(self):
        (self.folder / "password").write_text(PASSWORD)
        (self.folder / "password").chmod(0o644)
        options = "--username=midturn --pwfile=password --auth=scram-sha-256 --no-sync --no-locale"
        subprocess.run(
            [program("initdb"), *options.split(), "--encoding=UTF8", "data"],
            cwd=self.folder,
            stdout=subprocess.DEVNULL,
            check=True,
            **_as_server_user(),
        )

    def start(self):
        settings = [f"--{name}={value}" for name, value in self._settings.items()]
        command = [program("postgres"), "-D", "data", "-p", str(self.port), *settings]
        self.process = _start(command, self.folder, self.url())

    def freeze(self):
        """As on a disk that hangs: it answers nothing, and its connections stay open."""
        postmaster = self.process.pid
        os.kill(postmaster, signal.SIGSTOP)
        self._frozen = [postmaster, *processes(lambda parent, _: parent == postmaster)]
        for pid in self._frozen:
            os.kill(pid, signal.SIGSTOP)

    def stop(self):
        """As in a crash: nothing is written, and the next start recovers from the log."""
        if self.process:
            self.process.send_signal(signal.SIGQUIT)
            while self._frozen:
                os.kill(self._frozen.pop(), signal.SIGCONT)
            self.process.wait(START_WAIT_S)
            self.process = None

    @contextmanager
    def database(self, encoding="UTF8", **defaults):
        """`defaults` are settings for every session in it."""
        name = f"test_{next(self._numbers)}"
        run(self.url(), f"CREATE DATABASE {name} TEMPLATE template0 ENCODING '{encoding}'")
        try:
            for setting, value in defaults.items():
                run(self.url(), f"ALTER DATABASE {name} SET {setting} = '{value}'")
            yield self.url(name)
        finally:
            if self.process is None:
                self.start()
            run(self.url(), f"DROP DATABASE {name} WITH (FORCE)")

    @contextmanager
    def standby(self):
        """Gives a server that streams from this one."""
        with _server_folder() as folder:
            options = "--pgdata=data --write-recovery-conf --checkpoint=fast --no-sync"
            command = [program("pg_basebackup"), "--dbname", self.url(), *options.split()]
            subprocess.run(command, cwd=folder, check=True, **_as_server_user())
            standby = Server(folder, self._settings)
            standby.start()
            try:
                wait_for_rows(
                    self.url(), "SELECT FROM pg_stat_replication WHERE state = 'streaming'"
                )
                yield standby
            finally:
                standby.stop()

    @contextmanager
    def pgbouncer(self, url):
        """Gives the URL of the same database through PgBouncer, in transaction mode."""
        port = free_port()
        with _server_folder() as folder:
            (folder / "users").write_text(f'"midturn" "{PASSWORD}"\n')
            (folder / "pgbouncer.ini").write_text(
                f"[databases]\n* = host=127.0.0.1 port={self.port}\n"
                f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
                "auth_type = scram-sha-256\nauth_file = users\n"
                "pool_mode = transaction\ndefault_pool_size = 3\n"
            )
            for file in folder.iterdir():
                file.chmod(0o644)
            pooled = self.url(url.rpartition("/")[2], port)
            process = _start([program("pgbouncer"), "pgbouncer.ini"], folder, pooled)
            try:
                yield pooled
            finally:
                process.kill()
                process.wait()


def run(url, statement, *values):
    """Returns its rows."""
    with psycopg.connect(url, autocommit=True, client_encoding="UTF8") as connection:
        cursor = connection.execute(statement, values or None)
        return cursor.fetchall() if cursor.description is not None else []


def wait_for_rows(url, statement, *values):
    deadline = time.monotonic() + START_WAIT_S
    while not (rows := run(url, statement, *values)):
        assert time.monotonic() < deadline, statement
        time.sleep(0.02)
    return rows


def wait_until_blocked(url, count=1, for_s=0):
    """Until so many statements in that database have waited so long for a lock."""
    blocked = """SELECT FROM pg_stat_activity WHERE datname = current_database()
        AND wait_event_type = 'Lock' AND now() - query_start > %s * interval '1 s' OFFSET %s"""
    wait_for_rows(url, blocked, for_s, count - 1)


@contextmanager
def holding(url, statement):
    """Keeps the statement's locks until the block ends, and then commits."""
    with psycopg.connect(url) as connection:
        connection.execute("SET idle_in_transaction_session_timeout = 0")
        connection.execute(statement)
        yield connection


def doctor(url, state_dir=Path("/nonexistent")):
    """What `midturn doctor` says about the store."""
    return check_store(url, state_dir)


def dump(url, *options):
    """The schema and every row, as text."""
    lines = subprocess.check_output([program("pg_dump"), *options, url], text=True).splitlines()
    return [line for line in lines if "restrict " not in line]  # Those hold a random key.


@contextmanager
def throwaway_server(**settings):
    """Only the server ever crashes here, never the machine, so by default it syncs nothing."""
    with _server_folder() as folder:
        server = Server(folder, {"fsync": "off"} | settings)
        server.make()
        server.start()
        try:
            yield server
        finally:
            server.stop()
