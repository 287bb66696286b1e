"""Small values that a gateway keeps in the store, such as a chat product's cursor."""

import re
from typing import Protocol

from harness.errors import ConfigError, check_type
from harness.own_loop import OwnLoop

MAX_KEY_BYTES = 1000
MAX_VALUE_BYTES = 64 * 1024


class NoteStore(Protocol):
    """Each call is durable when it returns, and raises `StoreError`."""

    async def get(self, book: str, key: bytes) -> bytes | None: ...

    async def items(self, book: str) -> list[tuple[bytes, bytes]]:
        """In the order of their keys."""

    async def put(self, book: str, key: bytes, value: bytes, keep: int | None) -> None:
        """With `keep`, what was not written by one of the book's last `keep` writes goes."""

    async def add(self, book: str, key: bytes, value: bytes) -> bytes:
        """Only if the key is new. Returns the value that it has then."""

    async def remove(self, book: str, key: bytes) -> bool: ...


class Notes:
    """One named book of notes, which every host of the store shares.

    A key has up to 1,000 bytes and a value up to 64 KiB, or else the call raises `ConfigError`.
    Each change is stored when its call returns, and each call can raise `StoreError`.
    """

    def __init__(
        self, store: NoteStore, name: str, keep: int | None = None, own_loop: OwnLoop | None = None
    ) -> None:
        if not (isinstance(name, str) and re.fullmatch(r"[\w.-]{1,100}", name, re.ASCII)):
            raise ConfigError(f"name must be up to 100 letters, digits, _, . or -: {name!a:.60}")
        if not (keep is None or (isinstance(keep, int) and 0 < keep < 2**62)):
            raise ConfigError(f"keep must be a whole number above 0, or None: {keep!r:.60}")
        self._books = store
        self._name = name
        self._keep = keep
        self._own_loop = own_loop or OwnLoop()

    @property
    def _store(self) -> NoteStore:
        self._own_loop.require()
        return self._books

    async def get(self, key: str) -> bytes | None:
        """Return the value of `key`, or `None` if it has none."""
        return await self._store.get(self._name, _encode(key))

    async def items(self) -> dict[str, bytes]:
        """Return all notes at once, which suits only a small book."""
        found = await self._store.items(self._name)
        return {key.decode(errors="surrogatepass"): value for key, value in found}

    async def put(self, key: str, value: bytes) -> None:
        """Store `value` under `key`, in place of any earlier one."""
        await self._store.put(self._name, _encode(key), _checked(value), self._keep)

    async def add(self, key: str, value: bytes) -> bytes:
        """Store `value` unless `key` has one, and return the value that `key` has then."""
        return await self._store.add(self._name, _encode(key), _checked(value))

    async def remove(self, key: str) -> bool:
        """Delete the note under `key`. Returns False if there was none."""
        return await self._store.remove(self._name, _encode(key))


def _encode(key: str) -> bytes:
    check_type("key", key, str, "a str")
    data = key.encode(errors="surrogatepass")
    if len(data) > MAX_KEY_BYTES:
        raise ConfigError(f"a note's key has {MAX_KEY_BYTES:,} bytes at most, not {len(data):,}")
    return data


def _checked(value: bytes) -> bytes:
    check_type("value", value, bytes, "bytes")
    if len(value) > MAX_VALUE_BYTES:
        raise ConfigError(f"a note has {MAX_VALUE_BYTES:,} bytes at most, not {len(value):,}")
    return value
