"""A throwaway PostgreSQL server on loopback, and PgBouncer in front of it."""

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

    def stop(self):
        """As in a crash: nothing is written, and the next start recovers from the log."""
        if self.process:
            self.process.send_signal(signal.SIGQUIT)
            self.process.wait(START_WAIT_S)
            self.process = None

    @contextmanager
    def database(self):
        name = f"test_{next(self._numbers)}"
        run(self.url(), f"CREATE DATABASE {name}")
        try:
            yield self.url(name)
        finally:
            if self.process is None:
                self.start()
            run(self.url(), f"DROP DATABASE {name} WITH (FORCE)")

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
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, values or None)
        return cursor.fetchall() if cursor.description is not None else []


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
