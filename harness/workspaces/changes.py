"""Finds the files that changed during a run. Codex reports its own edits, but not a command's.

Nothing is listed before a run, since few runs are stopped. So times are all there is to go by.

The scan sees hidden folders and deletions only where git tracks them. It can also list an
uncommitted deletion from before the run.
"""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

MAX_FILES = 200
_SCAN_S = 0.25
_GIT_WAIT_S = 2
_SKIPPED = {"node_modules", "__pycache__"}


def changed_since(folder: Path, since: float) -> list[str]:
    """Files written under `folder`, and those that were deleted there if git tracks them."""
    changed = chain(_written(folder, since), _deleted(folder, since))
    return [os.fsencode(path).decode(errors="replace") for path in islice(changed, MAX_FILES)]


def _written(folder: Path, since: float) -> Iterator[str]:
    """Shallowest first, as far as a quarter of a second reaches.

    A hidden folder may be Codex's home, so it is passed over unless git tracks a file in it. So are
    the empty hidden files that the sandbox mounts.
    """
    tracked: set[str] = set()
    for name in _ls_files(folder, "--", ".*", "*/.*"):
        tracked.update(str(folder / parent) for parent in Path(name).parents)
    deadline = time.monotonic() + _SCAN_S
    folders = [os.fspath(folder)]
    for current in folders:
        with suppress(OSError), os.scandir(current) as entries:
            for entry in entries:
                if time.monotonic() > deadline:
                    return
                hidden = entry.name.startswith(".")
                if entry.is_dir(follow_symlinks=False):
                    if entry.name not in _SKIPPED and (not hidden or entry.path in tracked):
                        folders.append(entry.path)
                    continue
                stat = entry.stat(follow_symlinks=False)
                if stat.st_ctime >= since and (stat.st_size or not hidden):
                    yield entry.path


def _deleted(folder: Path, since: float) -> Iterator[str]:
    """A deletion shows only in the time of the nearest folder that is left."""
    for name in _ls_files(folder, "--deleted"):
        path = folder / name
        for parent in path.parents:
            with suppress(OSError):
                if parent.stat().st_ctime >= since:
                    yield str(path)
                break


def _ls_files(folder: Path, *arguments: str) -> list[str]:
    """Empty outside a repository. Unlike `git status`, this runs no filter of the repository's."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    try:
        output = subprocess.check_output(
            ["git", "-C", folder, "-c", "core.fsmonitor=", "ls-files", "-z", *arguments],
            env=environment | {"GIT_ALLOW_PROTOCOL": ""},  # A partial clone must fetch nothing.
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_GIT_WAIT_S,
        )
    except (OSError, subprocess.SubprocessError):
        return []
    return os.fsdecode(output).split("\0")[:-1]
