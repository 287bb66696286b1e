"""With several hosts, keeps the conversations that undos have left, so that `attach` can return.

The store has only a session's current conversation, and a host's own copy of an earlier one may be
missing or lack its last runs. An undo needs a worktree, for which all hosts share their state
directory, so the conversation is kept there. A file has a header line, and then the transcript's
items, each after its length.
"""

import hashlib
import os
import struct
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import anyio
from anyio.to_thread import run_sync

from harness.errors import ConfigError

_HEADER = b"midturn undone conversation 1\n"
_LENGTH = struct.Struct(">Q")


class UndoneConversations:
    """Every call raises `ConfigError` if the folder cannot be used."""

    def __init__(self, state_dir: Path) -> None:
        self._folder = anyio.Path(state_dir, "undone")

    async def keep(self, thread: str, items: AsyncIterable[bytes]) -> None:
        draft = self._path(thread).with_suffix(".new")
        with self._explained():
            await self._folder.mkdir(mode=0o700, exist_ok=True)
            await (self._folder / ".gitignore").write_text("*\n")  # It may lie in a checkout.
            async with await draft.open("wb") as file:
                await file.write(_HEADER)
                async for item in items:
                    await file.writelines([_LENGTH.pack(len(item)), item])
                await file.flush()
                await run_sync(os.fsync, file.wrapped.fileno())
            await draft.replace(self._path(thread))

    async def has(self, thread: str) -> bool:
        with self._explained():
            return await self._path(thread).exists()

    async def read(self, thread: str) -> AsyncGenerator[bytes, None]:
        with self._explained():
            async with await self._path(thread).open("rb") as file:
                if await file.readline() != _HEADER:
                    raise ConfigError("a newer Midturn has kept that thread; upgrade this host")
                while length := await file.read(_LENGTH.size):
                    yield await file.read(*_LENGTH.unpack(length))

    async def delete(self, threads: Iterable[str]) -> None:
        with self._explained():
            for path in map(self._path, threads):
                await path.unlink(missing_ok=True)
                await path.with_suffix(".new").unlink(missing_ok=True)

    def _path(self, thread: str) -> anyio.Path:
        return self._folder / hashlib.sha256(thread.encode()).hexdigest()[:32]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            text = f"cannot use the undone conversations in {self._folder}: {error}"
            raise ConfigError(text) from error
