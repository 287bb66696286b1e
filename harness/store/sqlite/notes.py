"""`SqliteNotes`. A note's `number` counts its book's writes."""

from sqlite3 import Connection

from harness.store.sqlite.connections import FileConnection, MemoryConnection

_ROW = "SELECT :book, :key, :value, coalesce(max(number), 0) + 1 FROM notes WHERE book = :book"
_MAKE_ROOM = """DELETE FROM notes WHERE book = :book
    AND number <= (SELECT max(number) FROM notes WHERE book = :book) - :keep"""


class SqliteNotes:
    """Implements `harness.store.notes.NoteStore`."""

    def __init__(
        self, reader: FileConnection | MemoryConnection, writer: FileConnection | MemoryConnection
    ) -> None:
        self._reader = reader
        self._writer = writer

    async def get(self, book: str, key: bytes) -> bytes | None:
        return await self._reader.call(_get, book, key)

    async def items(self, book: str) -> list[tuple[bytes, bytes]]:
        return await self._reader.call(_items, book)

    async def put(self, book: str, key: bytes, value: bytes, keep: int | None) -> None:
        await self._writer.call(_put, {"book": book, "key": key, "value": value, "keep": keep})

    async def add(self, book: str, key: bytes, value: bytes) -> bytes:
        return await self._writer.call(_add, book, key, value)

    async def remove(self, book: str, key: bytes) -> bool:
        return await self._writer.call(_remove, book, key)


def _get(db: Connection, book: str, key: bytes) -> bytes | None:
    query = "SELECT value FROM notes WHERE book = ? AND key = ?"
    for (value,) in db.execute(query, (book, key)).fetchall():
        return bytes(value)
    return None


def _items(db: Connection, book: str) -> list[tuple[bytes, bytes]]:
    return db.execute("SELECT key, value FROM notes WHERE book = ? ORDER BY 1", (book,)).fetchall()


def _put(db: Connection, values: dict[str, object]) -> None:
    db.execute("BEGIN IMMEDIATE")
    with db:
        db.execute(f"REPLACE INTO notes {_ROW}", values)
        db.execute(_MAKE_ROOM, values)


def _add(db: Connection, book: str, key: bytes, value: bytes) -> bytes:
    db.execute(f"INSERT OR IGNORE INTO notes {_ROW}", {"book": book, "key": key, "value": value})
    return _get(db, book, key) or b""


def _remove(db: Connection, book: str, key: bytes) -> bool:
    return db.execute("DELETE FROM notes WHERE book = ? AND key = ?", (book, key)).rowcount > 0
