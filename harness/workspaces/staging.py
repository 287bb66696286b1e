"""Brings the private index up to date with a worktree's files, as `git add --all` would.

That command runs git inside each submodule, under settings that the agent may have written. It
also fails at the first file that it cannot take, and skips the files of a nested repository.
"""

import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import anyio

from harness.workspaces.git import WorktreeError
from harness.workspaces.private_git import PrivateGit

_STATUS = (
    *("status", "--porcelain=v2", "-z", "--no-renames"),
    *("--untracked-files=all", "--ignore-submodules=dirty"),
)
_SUBMODULE, _ABSENT = b"160000", b"000000"
_MAX_NESTING = 8
# While a command runs, Codex's sandbox may put empty files here, to mount something over them.
_MOUNT_POINTS = (b".codex", b".agents", b".aws")


@dataclass
class _Changes:
    written: list[bytes] = field(default_factory=list)
    gone: list[bytes] = field(default_factory=list)
    repositories: list[bytes] = field(default_factory=list)
    """Nested ones, which git has not looked into."""


async def stage(private: PrivateGit) -> list[bytes]:
    """Returns the paths that had changed. With none, this costs one `git status`."""
    try:
        return await _stage(private, _MAX_NESTING)
    except WorktreeError as error:
        if "update-index" not in str(error):
            raise
        # A command that is still running can change a file between our two looks at it.
        return await _stage(private, _MAX_NESTING)


async def _stage(private: PrivateGit, depth: int) -> list[bytes]:
    status = await private.run(*_STATUS)
    if not status:
        return []
    changes = await anyio.to_thread.run_sync(_read_status, status, private.files)
    if depth == 0:
        changes.repositories.clear()
    private.holds(None)
    await _remove(private, changes.gone)
    await add(private, changes.written)
    changed = changes.gone + changes.written
    if changes.repositories:
        # git looks into any folder of which the index lists a file. The next look finds it gone.
        nothing = await private.run("hash-object", "-w", "--stdin")
        entry = b"100644 " + nothing.strip() + b"\t%b/.midturn-look-here"
        await _edit_index(private, (entry % folder for folder in changes.repositories))
        changed += await _stage(private, depth - 1)
    return changed


async def add(private: PrivateGit, paths: list[bytes]) -> None:
    if paths:
        arguments = "update-index", "--add", "--remove", "--replace", "-z", "--stdin"
        await private.run(*arguments, stdin=_joined(paths))


async def _remove(private: PrivateGit, paths: list[bytes]) -> None:
    if paths:
        await private.run("update-index", "--force-remove", "-z", "--stdin", stdin=_joined(paths))


async def _edit_index(private: PrivateGit, entries: Iterable[bytes]) -> None:
    # Git's cache would go on saying that a nested repository has no untracked files.
    arguments = "update-index", "--no-untracked-cache", "--replace", "-z", "--index-info"
    await private.run(*arguments, stdin=_joined(entries))


def _joined(records: Iterable[bytes]) -> bytes:
    return b"".join(record + b"\0" for record in records)


def _read_status(status: bytes, files: Path) -> _Changes:
    changes = _Changes()
    for record in status.split(b"\0")[:-1]:
        if record.startswith(b"? "):
            path = record[2:]
            if path.endswith(b"/"):
                changes.repositories.append(path[:-1])
            elif not _is_mount_point(files, path):
                _note_file(changes, files, path)
            continue
        _, states, _, _, mode_in_index, mode_now, _, _, path = record.split(b" ", 8)
        if states.endswith(b"."):
            continue
        if mode_now == _ABSENT:
            changes.gone.append(path)
        elif mode_now != _SUBMODULE:
            _note_file(changes, files, path)
        elif mode_in_index == _SUBMODULE:
            changes.written.append(path)
        else:
            changes.gone.append(path)
            changes.repositories.append(path)
    return changes


def _note_file(changes: _Changes, files: Path, path: bytes) -> None:
    """One that cannot be read stays as the index has it. A pipe or a socket counts as gone."""
    file = files / os.fsdecode(path)
    if os.path.islink(file):
        changes.written.append(path)
    elif not os.path.isfile(file):
        changes.gone.append(path)
    elif os.access(file, os.R_OK):
        changes.written.append(path)


def _is_mount_point(files: Path, path: bytes) -> bool:
    if os.path.basename(path) not in _MOUNT_POINTS:
        return False
    try:
        found = (files / os.fsdecode(path)).lstat()
    except OSError:
        return True
    return stat.S_ISREG(found.st_mode) and found.st_size == 0


async def unsaved(private: PrivateGit) -> list[str]:
    """After a save: what is neither ignored nor in a commit, such as a nested repository's past."""
    left = await private.run("ls-files", "-z", "--others", "--modified", "--exclude-standard")
    listed = await private.run("ls-files", "-z", "--stage")
    return await anyio.to_thread.run_sync(_find_unsaved, private.files, left, listed)


def _find_unsaved(files: Path, left: bytes, listed: bytes) -> list[str]:
    found = [path for path in left.split(b"\0")[:-1] if not _is_mount_point(files, path)]
    folders = set()
    for record in listed.split(b"\0")[:-1]:
        path = record.partition(b"\t")[2]
        if record.startswith(_SUBMODULE) and _has_entries(files / os.fsdecode(path)):
            found.append(path)
        while path:
            path = os.path.dirname(path)
            folders.add(path)
    for folder in sorted(folders | {b""}):
        repository = os.path.join(folder, b".git")
        if _has_entries(files / os.fsdecode(repository)):
            found.append(repository)
    return [path.decode(errors="replace") for path in found]


def _has_entries(folder: Path) -> bool:
    return not folder.is_symlink() and folder.is_dir() and any(folder.iterdir())
