"""Keeps the files that come with messages, where the agent can read them.

A file is on the disk before its message is stored, so it is as durable as that message. Its name is
someone's text, so only a harmless likeness of it becomes part of a path.
"""

import hashlib
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

import anyio

from harness.errors import check_type
from harness.queue.message import SavedFile

MAX_KEPT_BYTES = 2 * 1024**3
"""Of all sessions' files. The oldest make room, unless their message has no outcome yet."""
_LEAST_BYTES = 16 * 1024
"""What a message's folder counts for, so that empty files cannot pile up without bound."""
_MAX_NAME_CHARS = 60


@dataclass(frozen=True)
class File:
    """A file for the agent that is not on this machine's disk.

    `name` is what the sender called it, and `data` is its content. Raises `ConfigError` if either
    has the wrong type.
    """

    name: str
    data: bytes = field(repr=False)

    def __post_init__(self) -> None:
        check_type("a file's name", self.name, str, "a str")
        check_type("a file's data", self.data, bytes, "bytes")


class Uploads:
    """The folder with the files that have come with messages."""

    def __init__(self, root: Path | None) -> None:
        """Without `root`, a temporary folder is made when the first file comes."""
        self.root = root
        self.is_lasting = root is not None
        self._sizes: dict[Path, int] | None = None
        """Of each message's folder, oldest first."""
        self._in_use = anyio.Lock()

    async def save(
        self, session: str, files: Sequence[File], needed: Callable[[], Collection[SavedFile]]
    ) -> tuple[SavedFile, ...]:
        """`needed` gives the files that must not make room. Raises `OSError`."""
        async with self._in_use:
            if self._sizes is None:
                self._sizes = await anyio.to_thread.run_sync(self._take_stock)
            size = max(_LEAST_BYTES, sum(len(file.data) for file in files))
            await self._make_room(self._sizes, size, needed)
            folder = self._folder_of(session) / secrets.token_hex(6)
            self._sizes[folder] = size
            return await anyio.to_thread.run_sync(_write, folder, files)

    async def discard(self, files: Sequence[SavedFile]) -> None:
        if files:
            await self._remove(Path(files[0].path).parent)

    async def forget(self, session: str) -> None:
        if self.root:
            await self._remove(self._folder_of(session))

    async def forget_older(self, times: Mapping[str, float]) -> None:
        """By `folder_name`, when another host forgot that session. It may have new files since."""

        def older(root: Path) -> list[Path]:
            folders = (each for each in root.glob("*/*/") if each.parent.name in times)
            return [each for each in folders if each.stat().st_mtime <= times[each.parent.name]]

        if self.root:
            for folder in await anyio.to_thread.run_sync(older, self.root):
                await self._remove(folder)

    async def _remove(self, folder: Path) -> None:
        async with self._in_use:
            await anyio.to_thread.run_sync(shutil.rmtree, folder, True)
            for known in list(self._sizes or ()):
                if self._sizes and folder in (known, known.parent):
                    del self._sizes[known]

    async def _make_room(
        self, sizes: dict[Path, int], size: int, needed: Callable[[], Collection[SavedFile]]
    ) -> None:
        excess = sum(sizes.values()) + size - MAX_KEPT_BYTES
        if excess <= 0:
            return
        spared = {Path(file.path).parent for file in needed()}
        for folder in [folder for folder in sizes if folder not in spared]:
            await anyio.to_thread.run_sync(shutil.rmtree, folder, True)
            excess -= sizes.pop(folder)
            if excess <= 0:
                return
        raise OSError(f"messages that have no outcome yet hold all {MAX_KEPT_BYTES:,} bytes")

    def _folder_of(self, session: str) -> Path:
        assert self.root
        return self.root / folder_name(session)

    def _take_stock(self) -> dict[Path, int]:
        self.root = self.root or Path(tempfile.mkdtemp(prefix="midturn-files-"))
        for folder in (self.root.parent, self.root):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # The state directory may lie inside a repository.
        (self.root / ".gitignore").write_text("*\n")
        folders = sorted(self.root.glob("*/*/"), key=lambda folder: folder.stat().st_mtime)
        return {
            folder: max(_LEAST_BYTES, sum(path.lstat().st_size for path in folder.iterdir()))
            for folder in folders
        }


def folder_name(session: str) -> str:
    return hashlib.sha256(session.encode()).hexdigest()[:20]


def is_missing(file: SavedFile) -> bool:
    """It blocks. It goes by the message's folder, since the agent may have moved the file."""
    return not os.path.isdir(os.path.dirname(file.path))


async def explain_missing(files: Sequence[SavedFile]) -> str | None:
    """Why these cannot be given to the agent, if so."""
    for file in files:
        if await anyio.to_thread.run_sync(is_missing, file):
            return (
                f"the file {file.path} is not on this host: it was deleted, or another host saved "
                "it, and all hosts must share one state_dir, at the same path"
            )
    return None


def _write(folder: Path, files: Sequence[File]) -> tuple[SavedFile, ...]:
    folder.mkdir(parents=True)
    saved = []
    for number, file in enumerate(files, 1):
        path = folder / _harmless(file.name)
        while path.exists():
            path = folder / f"{number}-{path.name}"
        with path.open("xb") as handle:
            handle.write(file.data)
            handle.flush()
            os.fsync(handle.fileno())
        saved.append(SavedFile(file.name, str(path), len(file.data)))
    for each in (folder, *folder.parents[:3]):
        descriptor = os.open(each, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    return tuple(saved)


def _harmless(name: str) -> str:
    """Needs no quoting in a shell, and is neither hidden nor an option. It keeps its suffix."""
    last = re.split(r"[/\\]", name)[-1]
    return re.sub(r"[^\w.-]", "_", last)[-_MAX_NAME_CHARS:].lstrip(".-") or "file"


@asynccontextmanager
async def open_uploads(state_dir: Path | None) -> AsyncIterator[Uploads]:
    if state_dir:
        yield Uploads(state_dir.absolute() / "files")
        return
    uploads = Uploads(None)
    try:
        yield uploads
    finally:
        if uploads.root:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(shutil.rmtree, uploads.root, True)
