"""Finds the files that changed during a run. Codex reports its own edits, but not a command's."""

import os
import time
from contextlib import suppress
from pathlib import Path

MAX_FILES = 200
_SCAN_S = 0.25
_SKIPPED = {"node_modules", "__pycache__"}


def changed_since(folder: Path, since: float) -> list[str]:
    """Files written under `folder`, shallowest first, as far as a quarter of a second reaches.

    Hidden folders are passed over, and so are the empty hidden files that the sandbox mounts.
    """
    deadline = time.monotonic() + _SCAN_S
    found: list[str] = []
    folders = [os.fspath(folder)]
    for current in folders:
        with suppress(OSError), os.scandir(current) as entries:
            for entry in entries:
                if len(found) == MAX_FILES or time.monotonic() > deadline:
                    return found
                hidden = entry.name.startswith(".")
                if entry.is_dir(follow_symlinks=False):
                    if not hidden and entry.name not in _SKIPPED:
                        folders.append(entry.path)
                    continue
                stat = entry.stat(follow_symlinks=False)
                if stat.st_ctime >= since and (stat.st_size or not hidden):
                    found.append(os.fsencode(entry.path).decode(errors="replace"))
    return found
