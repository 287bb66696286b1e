"""The state directory: its lock, and the database file in it.

A file under the database's name is always a whole database, since a new one is built under another
name and then renamed. So an empty or short one has been damaged, and must not pass for a new one.
"""

import fcntl
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from harness.errors import StoreError
from harness.store.sqlite.connections import FAILURES, corrupt, explain
from harness.store.sqlite.migrations import APPLICATION_ID, FORMAT_VERSION, format_version, migrate

FILE_NAME = "state.sqlite3"

_SMALLEST_DATABASE_BYTES = 512
_LOCK_TRY_S = 0.2
"""How long one try waits for another program's lock. It cannot be cancelled meanwhile."""


def connect(target: Path | str) -> sqlite3.Connection:
    return sqlite3.connect(target, _LOCK_TRY_S, isolation_level=None, check_same_thread=False)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other Midturns out. The system lifts the lock when the process dies."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (folder / "lock").open("a")
    except OSError as error:
        raise explain(error, folder / FILE_NAME) from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            text = f"{folder} is in use by another Midturn; stop it, or use another directory"
            raise StoreError(text) from None
        except OSError as error:
            raise explain(error, folder / FILE_NAME) from error
        yield


def create_if_missing(path: Path) -> None:
    if os.path.lexists(path):
        return
    draft = path.with_suffix(".new")
    # SQLite would apply a log that is left over from another database to this one.
    for leftover in (*path.parent.glob(f"{draft.name}*"), *path.parent.glob(f"{path.name}-*")):
        leftover.unlink()
    draft.touch(0o600)
    with closing(connect(draft)) as db:
        migrate(db)
    draft.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def check_size(path: Path) -> None:
    """Before SQLite sees the file: it takes an empty one for new, and deletes its log."""
    size = path.stat().st_size
    if size < _SMALLEST_DATABASE_BYTES:
        raise corrupt(path, f"it has been cut to {size} bytes")


def check_contents(db: sqlite3.Connection, path: Path) -> None:
    version = format_version(db)
    if version > FORMAT_VERSION:
        raise StoreError(
            f"{path} has format version {version}, which is newer than this Midturn reads "
            f"({FORMAT_VERSION}); upgrade Midturn"
        )
    if db.execute("PRAGMA schema_version").fetchone() == (0,):
        raise corrupt(path, "it has no tables")
    if db.execute("PRAGMA application_id").fetchone() != (APPLICATION_ID,):
        raise StoreError(f"{path} is not a Midturn database; use another directory")
    (verdict,) = db.execute("PRAGMA quick_check(1)").fetchone()
    if verdict != "ok":
        raise corrupt(path, verdict)


def check_directory(folder: Path) -> None:
    """Raise what opening its database would, and migrate nothing."""
    path = folder / FILE_NAME
    with locked(folder):
        try:
            check_size(path)
            with closing(connect(path)) as db:
                check_contents(db, path)
        except FAILURES as error:
            raise explain(error, path) from error


@contextmanager
def snapshot(folder: Path) -> Iterator[sqlite3.Connection]:
    """A temporary copy in the current format. The directory is locked, and left as it is."""
    path = folder / FILE_NAME
    if not path.exists():
        raise StoreError(f"{folder} is not a state directory: it has no {FILE_NAME}")
    with locked(folder), closing(connect("")) as copy:
        try:
            check_size(path)
            with closing(connect(path)) as db:
                check_contents(db, path)
                db.backup(copy)
            migrate(copy)
            yield copy
        except FAILURES as error:
            raise explain(error, path) from error


class OpenFiles:
    """The database and its log. Writes to a deleted file succeed, and are lost with the process."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.descriptor = descriptor
        """Of the database. Closing it drops this process's locks on that, so it goes last."""
        self.log = f"{path.resolve()}-wal"
        self._path = path
        names = str(path), self.log
        self._identities = {name: os.stat(name) for name in names}

    def check_in_place(self) -> None:
        for name, opened in self._identities.items():
            try:
                in_place = os.path.samestat(os.stat(name), opened)
            except FileNotFoundError:
                in_place = False
            if not in_place:
                raise StoreError(
                    f"{name} was deleted or replaced while in use; restore a backup, and restart"
                )
        check_size(self._path)
