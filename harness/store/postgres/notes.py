"""`PostgresNotes`. A note's `number` counts its book's writes."""

from harness.store.postgres.database import Database

_INSERT = """
    INSERT INTO midturn.notes AS known
    SELECT %s, %s, %s, coalesce(max(number), 0) + 1 FROM midturn.notes WHERE book = %s
    ON CONFLICT (book, key) DO UPDATE"""
_PUT = f"""
    WITH written AS ({_INSERT} SET value = excluded.value, number = excluded.number RETURNING *)
    DELETE FROM midturn.notes WHERE book = %s AND key <> (SELECT key FROM written)
        AND number <= (SELECT number FROM written) - %s::bigint"""
# The update changes nothing, but returns a row that another has only just committed.
_ADD = f"{_INSERT} SET value = known.value RETURNING value"


class PostgresNotes:
    """Implements `harness.store.notes.NoteStore`."""

    def __init__(self, database: Database) -> None:
        self._rows, self._value = database.rows, database.value

    async def get(self, book: str, key: bytes) -> bytes | None:
        query = "SELECT value FROM midturn.notes WHERE book = %s AND key = %s"
        value: bytes | None = await self._value(query, book, key)
        return value

    async def items(self, book: str) -> list[tuple[bytes, bytes]]:
        query = "SELECT key, value FROM midturn.notes WHERE book = %s ORDER BY 1"
        return [(key, value) for key, value in await self._rows(query, book)]

    async def put(self, book: str, key: bytes, value: bytes, keep: int | None) -> None:
        await self._rows(_PUT, book, key, value, book, book, keep)

    async def add(self, book: str, key: bytes, value: bytes) -> bytes:
        return bytes(await self._value(_ADD, book, key, value, book))

    async def remove(self, book: str, key: bytes) -> bool:
        query = "DELETE FROM midturn.notes WHERE book = %s AND key = %s RETURNING true"
        return bool(await self._value(query, book, key))
