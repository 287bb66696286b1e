"""The user's repository: its refs, and its list of worktrees.

These calls read the user's git settings, so none of them is given a worktree or an index. With
those, a filter or a monitor in the settings could be a script that the agent has rewritten.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import anyio
from msgspec import Struct

from harness.workspaces.git import Git, WorktreeError, find_git, users_settings

_SETTINGS_KEPT = ("core.excludesfile", "core.sharedrepository", "extensions.objectformat")
_STALE_LOCK_S = 5.0
_POLL_S = 0.02


class Checkout(Struct, frozen=True):
    """Where a folder lies in the user's checkout."""

    top: Path
    subfolder: Path
    git_dir: Path
    """The one that all of the repository's worktrees share."""

    async def head(self, git: Git) -> str | None:
        """Its commit, or `None` before the first."""
        arguments = "rev-list", "-1", "--ignore-missing", "HEAD", "--"
        found = await git.run(*arguments, cwd=self.top, variables=users_settings())
        return found.decode().strip() or None


async def find_checkout(folder: Path, git: Git) -> Checkout:
    find_git()
    folder = folder.resolve()
    if not folder.is_dir():
        raise WorktreeError(f"cannot make a worktree of {folder}: there is no such folder")
    arguments = "rev-parse", "--git-common-dir", "--show-cdup", "--is-inside-work-tree"
    try:
        answer = await git.run(*arguments, cwd=folder, variables=users_settings())
    except WorktreeError as error:
        raise WorktreeError(f"cannot make a worktree of {folder}: {error}") from error
    if not answer.endswith(b"\ntrue\n"):
        raise WorktreeError(f"cannot make a worktree of {folder}: it is not in a git checkout")
    git_dir, way_up, _, _ = os.fsdecode(answer).rsplit("\n", 3)
    top = (folder / way_up).resolve()
    return Checkout(top, folder.relative_to(top), (folder / git_dir).resolve())


class Repository:
    def __init__(self, git_dir: Path, git: Git) -> None:
        self.git_dir = git_dir
        self.git = git

    async def refs(self, *patterns: str) -> dict[str, str]:
        """The commit of each ref that matches."""
        lines = await self._git("for-each-ref", "--format=%(refname) %(objectname)", *patterns)
        return dict(line.split(" ") for line in lines.splitlines())

    async def commit_of(self, name: str) -> str:
        found = await self._git("rev-list", "-1", "--ignore-missing", name, "--")
        if not found:
            raise WorktreeError(f"{self.git_dir} no longer has the commit {name}")
        return found.strip()

    async def move(self, ref: str, commit: str, *, expected: str | None = None) -> None:
        """Fails if somebody else has moved it from `expected`. An empty one means a new ref."""
        arguments = ["update-ref", "--no-deref", "-m", "midturn", ref, commit]
        if expected is not None:
            arguments.append(expected)
        await self._drop_stale_lock(ref)
        await self._git(*arguments)

    async def delete_refs(self, prefix: str) -> None:
        refs = await self.refs(prefix)
        for ref in refs:
            await self._drop_stale_lock(ref)
        orders = "".join(f"delete {ref}\n" for ref in refs)
        await self._git("update-ref", "--no-deref", "--stdin", stdin=os.fsencode(orders))

    async def _drop_stale_lock(self, ref: str) -> None:
        """A git that is killed leaves its lock for good, while a live one holds it for a moment.

        The ref is a session's own, and a session's calls come one at a time.
        """
        lock = self.git_dir / f"{ref}.lock"
        with suppress(OSError):
            found = lock.stat()
            with anyio.move_on_after(_STALE_LOCK_S) as waiting:
                while lock.stat().st_mtime_ns == found.st_mtime_ns:
                    await anyio.sleep(_POLL_S)
            if waiting.cancelled_caught:
                lock.unlink()

    async def settings(self) -> dict[str, str]:
        """Those that say what is ignored and how objects are stored. None names a program."""
        listed = await self._git("config", "--list", "-z")
        pairs = (entry.partition("\n") for entry in listed.split("\0"))
        return {name: value for name, _, value in pairs if name in _SETTINGS_KEPT and value}

    # `git worktree add` takes only an empty folder, and fails when it meets another one that is
    # half done. `git worktree remove` and `repair` trust the worktree's `.git`. So we write the
    # three files of gitrepository-layout(5) ourselves, the one that makes them count last.

    def entry(self, name: str) -> Path:
        return self.git_dir / "worktrees" / name

    def lists(self, name: str, folder: Path) -> bool:
        with suppress(OSError):
            return (self.entry(name) / "gitdir").read_bytes() == _line(folder / ".git")
        return False

    async def list_worktree(self, name: str, folder: Path, branch_ref: str) -> None:
        self.unlist_worktree(name)
        holder = await self._git("for-each-ref", "--format=%(worktreepath)", branch_ref)
        if holder.strip():
            branch = branch_ref.removeprefix("refs/heads/")
            raise WorktreeError(
                f"the branch {branch} is checked out in {holder.strip()}; switch to another there"
            )
        entry = self.entry(name)
        entry.mkdir(parents=True)
        (entry / "commondir").write_text("../..\n")
        (entry / "HEAD").write_text(f"ref: {branch_ref}\n")
        if (self.git_dir / "reftable").is_dir():
            (entry / "reftable").mkdir()
            await self._git("symbolic-ref", "HEAD", branch_ref, git_dir=entry)
        (entry / "gitdir").write_bytes(_line(folder / ".git"))

    def unlist_worktree(self, name: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self.entry(name))

    def point_here(self, name: str, folder: Path) -> None:
        """Give a worktree its `.git` file. A repository that took its place may hold work."""
        pointer, wanted = folder / ".git", b"gitdir: " + _line(self.entry(name))
        if not pointer.is_symlink():
            if pointer.is_dir():
                return
            has_its_size = pointer.is_file() and pointer.stat().st_size == len(wanted)
            if has_its_size and pointer.read_bytes() == wanted:
                return
        pointer.unlink(missing_ok=True)
        with pointer.open("xb") as file:  # This mode follows no link.
            file.write(wanted)

    async def _git(self, *arguments: str, stdin: bytes = b"", git_dir: Path | None = None) -> str:
        variables = users_settings() | {"GIT_DIR": str(git_dir or self.git_dir)}
        return os.fsdecode(
            await self.git.run(*arguments, cwd=self.git_dir, variables=variables, stdin=stdin)
        )


def _line(path: Path) -> bytes:
    return os.fsencode(path) + b"\n"
