"""Copes with folders that cannot be written, such as those that Go's tools leave."""

import os
import shutil
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import anyio


async def delete(folder: Path) -> None:
    if folder.exists():
        await anyio.to_thread.run_sync(_delete, folder)


def _delete(folder: Path) -> None:
    try:
        shutil.rmtree(folder)
    except PermissionError:
        for _, _, _, descriptor in os.fwalk(folder):
            with suppress(OSError):
                os.fchmod(descriptor, 0o700)
        shutil.rmtree(folder)


async def open_way_to(top: Path, paths: Iterable[bytes]) -> None:
    """Make the folders above these files writable. git passes over a file that it cannot delete."""
    await anyio.to_thread.run_sync(_open_way_to, top, paths)


def _open_way_to(top: Path, paths: Iterable[bytes]) -> None:
    folders = {top / parent for path in paths for parent in Path(os.fsdecode(path)).parents}
    for folder in sorted(folders):
        if os.path.realpath(folder) == str(folder) and folder.is_dir():
            mode = folder.stat().st_mode
            if mode & stat.S_IRWXU != stat.S_IRWXU:
                folder.chmod(mode | stat.S_IRWXU)
