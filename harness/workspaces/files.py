"""Keeps the files that come with messages, where the agent can read them.

A file is on the disk before its message is stored, so it is as durable as that message. Its name is
someone's text, so only a harmless likeness of it becomes part of a path.

Each session has a folder, so that a sandbox can open one and hide the rest. Its messages' files are
in `SENT`, which no run can change. Beside that, its runs may keep temporary files.
"""

import hashlib
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import anyio

from harness.errors import StartupError, check_type
from harness.queue.message import SENT, SavedFile

MAX_KEPT_BYTES = 2 * 1024**3
"""Of all sessions' files. The oldest make room, unless their message has no outcome yet."""
_LEAST_BYTES = 16 * 1024
"""What a message's folder counts for, so that empty files cannot pile up without bound."""
_MAX_NAME_CHARS = 60
_TEMPORARY_S = 86_400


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

    def __init__(self, root: Path, *, is_lasting: bool) -> None:
        self.root = root
        self.is_lasting = is_lasting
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
            folder = self.folder_of(session) / SENT / secrets.token_hex(6)
            self._sizes[folder] = size
            return await anyio.to_thread.run_sync(_write, folder, files)

    async def copy(self, session: str, to: str, until: float, but: Collection[SavedFile]) -> None:
        """Give a fork the files that `session` had at the time `until`, since it cannot read those.

        They are hard links, and so take no room. Raises `OSError`.
        """
        left_out = {Path(file.path).parent.name for file in but}

        def link() -> None:
            for folder in self.folder_of(session).glob(f"{SENT}/*/"):
                if folder.name not in left_out and folder.stat().st_mtime <= until:
                    target = self.folder_of(to) / SENT / folder.name
                    _delete(target)
                    shutil.copytree(folder, target, symlinks=True, copy_function=os.link)
                    os.utime(target)  # Or else it could count as a forgotten session's.

        async with self._in_use:
            await anyio.to_thread.run_sync(link)
            self._sizes = None

    async def discard(self, files: Sequence[SavedFile]) -> None:
        if files:
            await self._remove(Path(files[0].path).parent)

    async def forget(self, session: str) -> None:
        await self._remove(self.folder_of(session))

    async def forget_older(self, times: Mapping[str, float]) -> None:
        """By `folder_name`, when another host forgot that session. It may have new files since."""

        def older() -> list[Path]:
            found = []
            for name in times.keys() & os.listdir(self.root):
                own = self.root / name
                entries = [*_beside_sent(own), *own.glob(f"{SENT}/*")]
                found += [each for each in entries if each.lstat().st_mtime <= times[name]]
            return found

        for path in await anyio.to_thread.run_sync(older):
            await self._remove(path)

    async def _remove(self, folder: Path) -> None:
        async with self._in_use:
            await anyio.to_thread.run_sync(_delete, folder)
            for known in list(self._sizes or ()):
                if self._sizes and known.is_relative_to(folder):
                    del self._sizes[known]

    async def _make_room(
        self, sizes: dict[Path, int], size: int, needed: Callable[[], Collection[SavedFile]]
    ) -> None:
        excess = sum(sizes.values()) + size - MAX_KEPT_BYTES
        if excess <= 0:
            return
        spared = {Path(file.path).parent.name for file in needed()}
        for folder in [folder for folder in sizes if folder.name not in spared]:
            await anyio.to_thread.run_sync(shutil.rmtree, folder, True)
            excess -= sizes.pop(folder)
            if excess <= 0:
                return
        raise OSError(f"messages that have no outcome yet hold all {MAX_KEPT_BYTES:,} bytes")

    def folder_of(self, session: str) -> Path:
        return self.root / folder_name(session)

    def _take_stock(self) -> dict[Path, int]:
        # The state directory may lie inside a repository.
        (self.root / ".gitignore").write_text("*\n")
        folders = sorted(self.root.glob(f"*/{SENT}/*/"), key=lambda folder: folder.stat().st_mtime)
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
    for each in (folder, *folder.parents[:4]):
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


def _beside_sent(own: Path) -> list[Path]:
    return [each for each in own.iterdir() if each.name != SENT]


def _delete(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def _tidy(root: Path) -> None:
    """Bring each session's folder to today's layout, and drop its old temporary files."""
    for own in root.glob("*/"):
        with suppress(FileNotFoundError, FileExistsError):  # Another host is doing the same.
            if not (own / SENT).exists():
                _move_into_sent(own)
            for path in _beside_sent(own):
                is_old = path.lstat().st_mtime < time.time() - _TEMPORARY_S
                if is_old and not (own / SENT / path.name).exists():
                    _delete(path)


def _move_into_sent(own: Path) -> None:
    """Format 2 had no `SENT`. Prompts name the old paths, so each leaves a link behind.

    It can be repeated after a crash at any step.
    """
    draft = own / f"{SENT}.new"
    draft.mkdir(exist_ok=True)
    for path in own.iterdir():
        if path.name not in (draft.name, SENT) and not path.is_symlink():
            path.rename(draft / path.name)
    for path in draft.iterdir():
        if not (own / path.name).is_symlink():
            (own / path.name).symlink_to(f"{SENT}/{path.name}")
    draft.rename(own / SENT)


@asynccontextmanager
async def open_uploads(state_dir: Path | None) -> AsyncIterator[Uploads]:
    if state_dir:
        root = (state_dir / "files").resolve()
        try:
            await anyio.to_thread.run_sync(_tidy, root)
        except OSError as error:
            raise StartupError(f"cannot use {error.filename}: {error.strerror}") from error
        yield Uploads(root, is_lasting=True)
        return
    root = Path(tempfile.mkdtemp(prefix="midturn-files-")).resolve()
    try:
        yield Uploads(root, is_lasting=False)
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(shutil.rmtree, root, True)
