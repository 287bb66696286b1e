"""Reads and checks the files that come with a message, off the event loop."""

import os
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import anyio

from harness.intake.limits import MAX_FILE_BYTES, MAX_FILES, Rejected
from harness.queue.text import clip, encodable
from harness.workspaces.files import File

GivenFile: TypeAlias = os.PathLike[str] | File
_MAX_NAME_CHARS = 255


async def load_files(files: Sequence[GivenFile]) -> list[File]:
    """Raises `Rejected`."""
    if len(files) > MAX_FILES:
        raise Rejected("too_large", f"too many files: {len(files)}, and the limit is {MAX_FILES}")
    return await anyio.to_thread.run_sync(_load_files, files)


def _load_files(files: Sequence[GivenFile]) -> list[File]:
    loaded, room = [], MAX_FILE_BYTES
    for number, file in enumerate(files, 1):
        if isinstance(file, os.PathLike):
            file = _read(Path(file), room)
        elif not isinstance(file, File):
            # A str may be a chat user's text, which must never name a file of the host's.
            kind = type(file).__name__
            raise Rejected("bad_file", f"file {number} must be a Path or a File, not {kind}")
        room -= len(file.data)
        if room < 0:
            raise Rejected("too_large", f"the files are larger than {MAX_FILE_BYTES:,} bytes")
        loaded.append(File(encodable(clip(str(file.name), _MAX_NAME_CHARS)), file.data))
    return loaded


def _read(path: Path, room: int) -> File:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise Rejected("bad_file", f"{path} is not a regular file")
        with path.open("rb") as handle:
            return File(path.name, handle.read(room + 1))
    except (OSError, ValueError) as error:
        raise Rejected("bad_file", f"{path} cannot be read: {error}") from error
