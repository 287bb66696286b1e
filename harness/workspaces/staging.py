"""Brings the private index up to date with a worktree's files, as `git add --all` would.

That command runs git inside each submodule, under settings that the agent may have written. It
also fails at the first file that it cannot take, and skips the files of a nested repository.

Nobody looks at what is staged here before it is committed. So this also leaves out what a person
would have noticed: a file whose ignore rule has gone, a huge file, and a secret in the clear.
"""

import filecmp
import os
import re
import stat
from collections.abc import Collection, Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

import anyio

from harness.workspaces import filters
from harness.workspaces.git import EMAIL, WorktreeError, joined, split
from harness.workspaces.private_git import ABSENT, CONFLICT_NOTE, SUBMODULE, PrivateGit
from harness.workspaces.state import State

MAX_FILE_BYTES = 50 * 1024 * 1024

STATUS = (
    *("status", "--porcelain=v2", "-z", "--no-renames"),
    *("--untracked-files=all", "--ignore-submodules=dirty"),
)
_MAX_NESTING = 8
_MAX_FAILURES = 50
_KIND_AND_EXECUTABLE = 0o170000 | stat.S_IXUSR
# While a command runs, Codex's sandbox may put empty files here, to mount something over them.
_MOUNT_POINTS = (b".codex", b".agents", b".aws")


class LeftOut(Enum):
    """Why a change is in no commit. The value is the code of its notice."""

    WAS_IGNORED = "worktree_still_ignored"
    TOO_LARGE = "worktree_file_too_large"
    NOT_FILTERED = "worktree_filter_failed"
    IN_SUBMODULE = "worktree_submodule_changed"


@dataclass
class Status:
    written: list[bytes] = field(default_factory=list)
    gone: list[bytes] = field(default_factory=list)
    untracked: set[bytes] = field(default_factory=set)
    large: set[bytes] = field(default_factory=set)
    ignored: set[bytes] = field(default_factory=set)
    repositories: list[bytes] = field(default_factory=list)
    """Nested ones, which git has not looked into."""


async def read_status(private: PrivateGit, *, with_ignored: bool = False) -> Status:
    options = ["--ignored=matching"] if with_ignored else []
    output = await private.run(*STATUS, *options, variables=private.requiring("false"))
    if not output:
        return Status()
    return await anyio.to_thread.run_sync(_parse_status, output, private.files)


class Staging:
    """One pass over the files. With nothing changed, it costs one `git status`."""

    def __init__(
        self,
        private: PrivateGit,
        state: State,
        originals: Path,
        parent: str,
        base: str,
        target: str,
    ):
        """The index holds `parent`, which sits on the commit `base` of the branch at `target`.

        `originals` has a copy of each of `state.from_setup`.
        """
        self._originals = originals
        self.left_out: dict[bytes, LeftOut] = {}
        self._private = private
        self._state = state
        self._parent = parent
        self._base = base
        self._target = target
        self._changed: list[bytes] = []

    async def run(self, *, note_ignored: bool, recheck_ignored: bool) -> None:
        """`note_ignored` is for a moment after which the ignore rules may change."""
        try:
            await self._stage(_MAX_NESTING, note_ignored)
        except WorktreeError as error:
            if "update-index" not in str(error):
                raise
            # A command that is still running can change a file between our two looks at it.
            await self._stage(_MAX_NESTING, note_ignored)
        names = set(map(os.path.basename, self._changed))
        if recheck_ignored or b".gitignore" in names:
            await self._drop_ignored()
        if self._state.attributes_changed or b".gitattributes" in names:
            await self._filter_again()

    async def _stage(self, depth: int, note_ignored: bool) -> None:
        private, state = self._private, self._state
        status = await read_status(private, with_ignored=note_ignored)
        hiding = await self._leave_out_once_ignored(status.untracked)
        if note_ignored and (depth == 0 or not status.repositories):
            state.ignored = status.ignored | hiding
        written = [path for path in status.written if path not in self.left_out]
        repositories = status.repositories if depth else []
        if not (written or status.gone or repositories):
            return
        private.holds(None)
        await private.remove(status.gone)
        # git falls back on the attributes in the index, so those come before the other files.
        rules = {path for path in written if os.path.basename(path) == b".gitattributes"}
        await self._add(list(rules), status.large)
        await self._add([path for path in written if path not in rules], status.large)
        self._changed += status.gone + written
        if repositories:
            # git looks into a folder if the index lists a file there. The next look finds it gone.
            nothing = await private.name("hash-object", "-w", "--stdin")
            entry = b"100644 " + nothing.encode() + b"\t%b/.midturn-look-here"
            await private.put(entry % folder for folder in repositories)
            await self._stage(depth - 1, note_ignored)

    async def _leave_out_once_ignored(self, untracked: set[bytes]) -> set[bytes]:
        """Returns the entries of `state.ignored` that this took."""
        if not untracked or not self._state.ignored:
            return set()
        hidden = await anyio.to_thread.run_sync(_covered, untracked, self._state.ignored)
        made = {path for path in self._state.from_setup if hidden.get(path) == path}
        same = await anyio.to_thread.run_sync(unchanged, made, self._private.files, self._originals)
        for path in made - same:
            del hidden[path]
        if not hidden:
            return set()
        asked = joined(b"./" + path.rstrip(b"/") for path in {*hidden, *hidden.values()})
        arguments = "check-ignore", "--no-index", "--verbose", "-z", "--stdin"
        fields = split(await self._private.run(*arguments, stdin=asked, ok=(0, 1)))
        rules = zip(fields[2::4], fields[3::4], strict=True)
        wanted = {path[2:] for rule, path in rules if rule.startswith(b"!")}
        included = set(self._state.included)  # A run that may not read them could read a commit.
        for path, entry in hidden.items():
            is_wanted = path in wanted or entry.rstrip(b"/") in wanted
            if is_wanted and not entry_covering(path, included):
                self._state.once_ignored.add(path)
            else:
                self.left_out[path] = LeftOut.WAS_IGNORED
        return {entry for path, entry in hidden.items() if path in self.left_out}

    async def _add_convertible(self, paths: list[bytes]) -> None:
        """A file that its filter or its encoding rejects must not keep the others from a commit."""
        batches, failures = [paths], 0
        while batches:
            batch = batches.pop()
            try:
                await self._private.add(batch)
            except WorktreeError as error:
                if not re.search("filter|encod|BOM", str(error)):
                    raise
                failures += 1
                if len(batch) == 1 or failures > _MAX_FAILURES:
                    self.left_out |= dict.fromkeys(batch, LeftOut.NOT_FILTERED)
                else:
                    batches += [batch[::2], batch[1::2]]

    async def _add(self, paths: list[bytes], large: set[bytes]) -> None:
        private = self._private
        named = await private.filters_of(paths)
        for path in await unprotected(private, paths, named, self._target):
            self.left_out[path] = LeftOut.NOT_FILTERED
        for path in large.intersection(paths):
            if named.get(path) != filters.LFS or filters.LFS not in private.filters:
                self.left_out[path] = LeftOut.TOO_LARGE
        self._state.has_opaque_files |= any(map(is_opaque, set(named.values())))
        paths = [path for path in paths if path not in self.left_out]
        await self._add_convertible([p for p in paths if named.get(p) not in private.filters])
        await self._add_convertible([p for p in paths if named.get(p) in private.filters])

    async def _drop_ignored(self) -> None:
        """Untrack the files that only a checkpoint added, and that are ignored by now."""
        private = self._private
        listed = await private.run("ls-files", "-z", "--cached", "--ignored", "--exclude-standard")
        paths = {path for path in split(listed) if not path.endswith(CONFLICT_NOTE)}
        for commit in (self._base, self._target):
            if paths:
                paths &= await private.changed_in_index(commit, "A")
        if paths:
            paths -= await self._added_by_people()
        if paths:
            private.holds(None)
            await private.remove(paths)
            self._state.ignored |= paths

    async def _added_by_people(self) -> set[bytes]:
        arguments = "--no-commit-header", "--format=%H %ae", self._parent, f"^{self._base}", "--"
        lines = (await self._private.run("rev-list", *arguments)).splitlines()
        commits = [line.split()[0] for line in lines if not line.endswith(f" {EMAIL}".encode())]
        options = "-r", "-z", "--name-only", "--no-commit-id", "--diff-filter=A", "--stdin"
        stdin = b"".join(commit + b"\n" for commit in commits)
        return set(split(await self._private.run("diff-tree", *options, stdin=stdin)))

    async def _filter_again(self) -> None:
        """A file that the session wrote before it had a filter is still stored in the clear."""
        private = self._private
        named = await private.filters_of(await private.changed_in_index(self._base, "AM"))
        paths = [
            p for p, name in named.items() if name in private.filters and p not in self.left_out
        ]
        if paths:
            private.holds(None)
            await private.distrust(set(paths))
            await self._add(paths, large=set())


async def unprotected(
    private: PrivateGit, paths: Collection[bytes], named: dict[bytes, str], target: str
) -> set[bytes]:
    """The paths that would miss a filter which the base branch gives them, or one that encrypts.

    `named` has the filters that the worktree gives them.
    """
    missing = {name for name in set(named.values()) - private.filters if filters.encrypts(name)}
    found = {path for path, name in named.items() if name in missing | private.new_filters}
    if private.filters - {filters.LFS}:
        for path, name in (await private.filters_of(paths, target)).items():
            if name != filters.LFS and name in private.filters and named.get(path) != name:
                found.add(path)
    return found


def is_opaque(filter_name: str) -> bool:
    """Whether the filter needs a key, or to write in the repository. A sandbox allows neither."""
    return filter_name == filters.LFS or filters.encrypts(filter_name)


def folders_above(path: bytes) -> Iterator[bytes]:
    """Outermost first."""
    end = path.find(b"/")
    while end > 0:
        yield path[:end]
        end = path.find(b"/", end + 1)


def entry_covering(path: bytes, entries: Container[bytes]) -> bytes | None:
    """The path itself, or a folder above it, whose name ends in a slash."""
    names = [*(folder + b"/" for folder in folders_above(path)), path]
    return next((name for name in names if name in entries), None)


def unchanged(paths: Iterable[bytes], files: Path, originals: Path) -> set[bytes]:
    """The files and links that equal their originals. Equal sizes and dates spare the reading."""
    found = set()
    for path in paths:
        file, original = files / os.fsdecode(path), originals / os.fsdecode(path)
        with suppress(OSError):
            if (file.lstat().st_mode ^ original.lstat().st_mode) & _KIND_AND_EXECUTABLE:
                continue
            if original.is_symlink():
                is_same = os.readlink(file) == os.readlink(original)
            else:
                is_same = filecmp.cmp(file, original)
            if is_same:
                found.add(path)
    return found


def _covered(paths: set[bytes], entries: set[bytes]) -> dict[bytes, bytes]:
    return {path: entry for path in paths if (entry := entry_covering(path, entries))}


def _parse_status(output: bytes, files: Path) -> Status:
    status = Status()
    for record in split(output):
        if record.startswith(b"! "):
            status.ignored.add(record[2:])
            continue
        if record.startswith(b"? "):
            path = record[2:]
            if path.endswith(b"/"):
                status.repositories.append(path[:-1])
            elif not _is_mount_point(files, path):
                status.untracked.add(path)
                _note_file(status, files, path)
            continue
        _, states, _, _, mode_in_index, mode_now, _, _, path = record.split(b" ", 8)
        if states.endswith(b"."):
            continue
        if mode_now == ABSENT:
            status.gone.append(path)
        elif mode_now != SUBMODULE:
            _note_file(status, files, path)
        elif mode_in_index != SUBMODULE:  # Only a commit moves a submodule.
            status.gone.append(path)
            status.repositories.append(path)
    return status


def _note_file(status: Status, files: Path, path: bytes) -> None:
    """One that cannot be read stays as the index has it. A pipe or a socket counts as gone."""
    file = files / os.fsdecode(path)
    try:
        found = file.lstat()
    except OSError:
        status.gone.append(path)
        return
    if stat.S_ISLNK(found.st_mode):
        status.written.append(path)
    elif not stat.S_ISREG(found.st_mode):
        status.gone.append(path)
    elif os.access(file, os.R_OK):
        status.written.append(path)
        if found.st_size > MAX_FILE_BYTES:
            status.large.add(path)


def _is_mount_point(files: Path, path: bytes) -> bool:
    if os.path.basename(path) not in _MOUNT_POINTS:
        return False
    try:
        found = (files / os.fsdecode(path)).lstat()
    except OSError:
        return True
    return stat.S_ISREG(found.st_mode) and found.st_size == 0


async def unsaved(private: PrivateGit, state: State) -> list[bytes]:
    """After a save: what is neither ignored nor in a commit, such as a nested repository's past."""
    left = await private.run("ls-files", "-z", "--others", "--modified", "--exclude-standard")
    listed = await private.run("ls-files", "-z", "--stage")
    return await anyio.to_thread.run_sync(_find_unsaved, private.files, state, left, listed)


def _find_unsaved(files: Path, state: State, left: bytes, listed: bytes) -> list[bytes]:
    found = [
        path
        for path in split(left)
        if not (_is_mount_point(files, path) or entry_covering(path, state.ignored))
        and path + b".git" not in state.from_setup
    ]
    folders = {b""}
    for record in split(listed):
        path = record.partition(b"\t")[2]
        if record.startswith(SUBMODULE) and has_entries(files / os.fsdecode(path)):
            found.append(path)
        folders.update(folders_above(path))
    for folder in sorted(folders):
        repository = os.path.join(folder, b".git")
        if has_entries(files / os.fsdecode(repository)):
            found.append(repository)
    return [path for path in found if path.rstrip(b"/") not in state.submodules]


def has_entries(folder: Path) -> bool:
    if folder.is_symlink() or not folder.is_dir():
        return False
    with os.scandir(folder) as entries:
        return any(entries)
