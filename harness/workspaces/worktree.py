"""One session's worktree. A checkpoint is a commit on its branch, which only ever moves forward."""

import os
import shutil
import stat
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import anyio

from harness.workspaces import staging
from harness.workspaces.git import TooMuchOutput, WorktreeError
from harness.workspaces.private_git import PrivateGit
from harness.workspaces.repository import Repository

MAX_DIFF_BYTES = 8 * 1024 * 1024

_COMPARE = ("diff-tree", "-r", "--ignore-submodules=none")


def branch_ref(name: str) -> str:
    return f"refs/heads/midturn/{name}"


def base_ref(name: str) -> str:
    """It marks where the branch began, for as long as a session has that branch."""
    return f"refs/midturn/{name}/base"


def files_in(home: Path) -> Path:
    return home / "files"


def private_git(home: Path, repository: Repository) -> PrivateGit:
    return PrivateGit(home / "git", files_in(home), repository.git_dir, repository.git)


class Worktree:
    """Its calls take turns. Each first brings back whatever somebody has deleted by hand."""

    def __init__(
        self, home: Path, name: str, repository: Repository, subfolder: Path, turn: anyio.Lock
    ) -> None:
        self._private = private_git(home, repository)
        self.path = self._private.files
        self.cwd = self.path / subfolder
        self.branch = f"midturn/{name}"
        self._home = home
        self._name = name
        self._repository = repository
        self._turn = turn

    def prepare_cwd(self) -> None:
        """A sandbox lets the agent write wherever its folder leads, so that must be no link."""
        if os.path.realpath(self.cwd) != str(self.cwd):
            raise WorktreeError(f"{self.cwd} leads through a symbolic link; undo or remove that")
        with self._explained():
            self.cwd.mkdir(parents=True, exist_ok=True)

    async def base(self) -> str:
        """The commit at which its branch began."""
        ref = base_ref(self._name)
        found = await self._repository.refs(ref)
        if ref not in found:
            raise WorktreeError(f"the ref {ref}, which marks where {self.branch} began, is gone")
        return found[ref]

    async def commit_of(self, name: str) -> str:
        """Raises if the repository has lost it."""
        return await self._repository.commit_of(name)

    async def last_checkpoint(self) -> str:
        async with self._in_order() as tip:
            return tip

    async def checkpoint(self, message: str = "Save the worktree") -> str:
        """Save the files on the branch, if they have changed, and return its commit."""
        async with self._in_order() as tip:
            return await self._save(tip, message)

    async def changed_files(self, since: str, until: str | None = None) -> list[str]:
        """Whole paths, up to the checkpoint `until` or to now. A rename gives both names."""
        if since == until:
            return []
        until = until or await self._files_now()
        paths = (os.fsencode(self.path) + b"/" + name for name in await self._differ(since, until))
        return [path.decode(errors="replace") for path in paths]

    async def diff(self, since: str) -> str:
        """A patch from that checkpoint to the files as they are now."""
        arguments = *_COMPARE, "--patch", "--find-renames", since, await self._files_now(), "--"
        try:
            patch = await self._private.run(*arguments, max_bytes=MAX_DIFF_BYTES)
        except TooMuchOutput as error:
            note = f"\n[cut at {MAX_DIFF_BYTES:,} bytes]\n"
            patch = error.beginning + note.encode()
        return patch.decode(errors="replace")

    async def restore(self, checkpoint: str, newest: str | None = None) -> str:
        """Put the files back, in a new commit. Returns the ref that keeps them as they were.

        `newest` is the checkpoint to keep, if an earlier try may have left the files half done.
        """
        private = self._private
        async with self._in_order() as tip:
            checkpoint = await self.commit_of(checkpoint)
            tree = await private.name("rev-parse", f"{checkpoint}^{{tree}}")
            tip = await self._save(tip, "Save the worktree before an undo")
            newest = newest or tip
            kept = f"refs/midturn/{self._name}/before-undo-{newest[:8]}"
            if not await self._repository.refs(kept):
                await self._repository.move(kept, newest)
            await open_way_to(self.path, await self._differ(checkpoint, tip))
            await private.check_out(checkpoint)
            # These were hidden by an ignore rule that is now undone, so they too came later.
            uncovered = await staging.stage(private)
            if uncovered:
                await private.load(newest)
                private.holds(None)
                await staging.add(private, uncovered)
                whole = await private.name("write-tree")
                commit = await private.commit(whole, newest, "Keep ignored files before an undo")
                await self._repository.move(kept, commit)
                await open_way_to(self.path, uncovered)
                await private.check_out(checkpoint)
            await self._advance(tip, tree, f"Undo, back to {checkpoint[:8]}")
            return kept

    async def remove(self) -> None:
        """Save, and delete all but the branch. Raises, and deletes nothing, if work would be lost.

        Ignored files do not count as work.
        """
        if self.path.exists():
            async with self._in_order() as tip:
                await self._save(tip, "Save the worktree before its removal")
                unsaved = await staging.unsaved(self._private)
                if unsaved:
                    names = ", ".join(map(repr, unsaved[:5]))
                    raise WorktreeError(f"{self.path} is kept, as no commit can hold {names}")
                # At once, or a crash would leave what looks like a deletion of half the files.
                await delete_folder(self._home / "removed")
                self.path.rename(self._home / "removed")
        async with self._turn:
            with self._explained():
                if self._repository.git_dir.exists():
                    self._repository.unlist_worktree(self._name)
                    await self._repository.delete_refs(f"refs/midturn/{self._name}/")
                await delete_folder(self._home)

    async def _differ(self, since: str, until: str) -> list[bytes]:
        names = await self._private.run(*_COMPARE, "--name-only", "-z", since, until, "--")
        return names.split(b"\0")[:-1]

    async def _files_now(self) -> str:
        async with self._in_order() as tip:
            if await staging.stage(self._private):
                return await self._private.name("write-tree")
            return tip

    async def _save(self, tip: str, message: str) -> str:
        await staging.stage(self._private)
        if self._private.held() == tip:
            return tip
        return await self._advance(tip, await self._private.name("write-tree"), message)

    async def _advance(self, tip: str, tree: str, message: str) -> str:
        """Commit the tree that the index holds."""
        commit = tip
        if tree != await self._private.name("rev-parse", f"{tip}^{{tree}}"):
            commit = await self._private.commit(tree, tip, message)
            await self._repository.move(branch_ref(self._name), commit, expected=tip)
        self._share_index()
        self._private.holds(commit)
        return commit

    def _share_index(self) -> None:
        """So that `git status` in the worktree agrees with the branch."""
        self._private.copy_index(self._repository.entry(self._name))

    @asynccontextmanager
    async def _in_order(self) -> AsyncIterator[str]:
        """Gives the branch's commit, with the index holding it and the files in place."""
        async with self._turn:
            with self._explained():
                yield await self._put_in_order()

    async def _put_in_order(self) -> str:
        private, repository, name = self._private, self._repository, self._name
        if not private.exists():
            await self.base()  # Raises if `remove` has taken it, and no accident.
            private.create(await repository.settings())
        private.drop_stale_lock()
        tip = await self._tip()
        was_listed = repository.lists(name, self.path)
        if not was_listed:
            await repository.list_worktree(name, self.path, branch_ref(name))
        if self.path.is_symlink():
            self.path.unlink()
        if not self.path.exists() or not any(self.path.iterdir()):
            # Under another name, so that a checkout which is cut short never passes for the files.
            draft = self._home / "draft"
            await delete_folder(draft)
            draft.mkdir()
            await private.check_out(tip, into=draft)
            draft.replace(self.path)
            self._share_index()
        elif private.held() != tip or not was_listed:
            await private.load(tip)
            self._share_index()
        repository.point_here(name, self.path)
        return tip

    async def _tip(self) -> str:
        ref = branch_ref(self._name)
        tip = (await self._repository.refs(ref)).get(ref)
        if tip is None:
            tip = self._private.held() or await self.base()
            await self._repository.move(ref, tip, expected="")
        return tip

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise WorktreeError(f"cannot use the worktree {self.path}: {error}") from error


async def delete_folder(folder: Path) -> None:
    """Delete a folder, even with read-only folders in it, such as those that Go's tools leave."""
    if folder.exists():
        await anyio.to_thread.run_sync(_delete_folder, folder)


def _delete_folder(folder: Path) -> None:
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
