"""Finds or makes the worktree of a session.

    ROOT/SESSION/REPOSITORY/files    the worktree
    ROOT/SESSION/REPOSITORY/git      Midturn's private git folder for it
    ROOT/SESSION/REPOSITORY/about    its name, and where its repository is
    ROOT/SESSION/REPOSITORY/id       with several hosts: tells it from one in another's ROOT

All of it can be made again from the branch, but for ignored files and unsaved changes.
"""

import hashlib
import itertools
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

import anyio
from msgspec import Struct

from harness.workspaces.git import Git, WorktreeError
from harness.workspaces.repository import Checkout, Repository, find_checkout
from harness.workspaces.worktree import Worktree, base_ref, branch_ref, files_in, private_git

_SHARE = "all hosts must share one state_dir, at the same path; nothing was changed"


class Start(Struct, frozen=True):
    """Where a new branch begins, in place of the checkout's commit."""

    commit: str
    base: str
    """What its whole diff is measured from."""


class Worktrees:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self._git = Git(self.root)
        self._turns: WeakValueDictionary[Path, anyio.Lock] = WeakValueDictionary()
        self._checkouts: dict[Path, Checkout] = {}
        self.in_temporary_folder = _is_temporary(self.root)
        """The root, or a repository that has been found."""

    async def find(self, folder: Path) -> Checkout:
        """Raises unless it is in a checkout. From then on, `cwd_of` and `has` know it."""
        if folder not in self._checkouts:
            self._checkouts[folder] = await find_checkout(folder, self._git)
            self.in_temporary_folder |= _is_temporary(self._checkouts[folder].git_dir)
        return self._checkouts[folder]

    def cwd_of(self, session: str, folder: Path) -> Path:
        checkout = self._checkouts[folder]
        return files_in(self._home(session, checkout)) / checkout.subfolder

    def has(self, session: str, folder: Path) -> bool:
        return self._home(session, self._checkouts[folder]).exists()

    def has_any(self, session: str) -> bool:
        return self._folder_of(session).exists()

    async def was_made(self, session: str, folder: Path) -> bool:
        """Whether the repository lists a worktree of that session, under whatever root."""
        checkout = await self.find(folder)
        ending = (files_in(self._home(session, checkout)) / ".git").relative_to(self.root)

        def search() -> bool:
            for pointer in checkout.git_dir.glob("worktrees/*/gitdir"):
                with suppress(OSError):
                    if pointer.read_bytes().endswith(os.fsencode(f"/{ending}\n")):
                        return True
            return False

        return await anyio.to_thread.run_sync(search)

    def id_of(self, session: str, folder: Path) -> str:
        """For a worktree that has been opened. It gets its id at the first call."""
        path = self._home(session, self._checkouts[folder]) / "id"
        try:
            if not path.exists():
                with path.with_suffix(".new").open("w") as draft:
                    draft.write(secrets.token_hex(8))
                    draft.flush()
                    os.fsync(draft.fileno())
                path.with_suffix(".new").replace(path)
            return path.read_text()
        except OSError as error:
            raise WorktreeError(f"cannot use the worktree in {path.parent}: {error}") from error

    async def require(self, session: str, folder: Path, worktree_id: str) -> None:
        """Raises unless that worktree is under this root. An empty id matches any.

        An empty folder in its place passes too. That is how an operator gives a lost one up.
        """
        home = self._home(session, await self.find(folder))
        if not home.exists():
            raise WorktreeError(f"this session's worktree is not on this host, in {home}: {_SHARE}")
        if worktree_id and (home / "about").exists() and self.id_of(session, folder) != worktree_id:
            raise WorktreeError(f"this session's work is in another worktree than {home}: {_SHARE}")

    async def open(self, session: str, folder: Path, start: Start | None = None) -> Worktree:
        """The session's worktree of the repository that `folder` is in.

        Its files are put in place by the first call on it, such as `checkpoint`.
        """
        checkout = await self.find(folder)
        home = self._home(session, checkout)
        turn = self._turn(home)
        async with turn:
            try:
                if not (home / "about").exists():
                    await self._create(session, home, checkout, start)
                name, _ = _read_about(home)
            except OSError as error:
                raise WorktreeError(f"cannot make a worktree in {home}: {error}") from error
        repository = Repository(checkout.git_dir, self._git)
        return Worktree(home, name, repository, checkout.subfolder, turn)

    async def copy(self, source: Worktree, commit: str, session: str, folder: Path) -> None:
        """Give a session the files of one of another's checkpoints."""
        worktree = await self.open(session, folder, Start(commit, await source.base()))
        if await worktree.checkpoint() != commit:
            await worktree.restore(commit)  # It had a worktree already.

    async def remove(self, session: str) -> None:
        """Save and remove its worktrees. It has several if it has worked in several checkouts."""
        await self._remove(self._folder_of(session))

    async def remove_all(self) -> None:
        """Save and remove every worktree, and then the root."""
        await self._remove(*self.root.glob("*/"))
        (self.root / ".gitignore").unlink(missing_ok=True)
        with suppress(OSError):
            self.root.rmdir()

    async def _remove(self, *session_folders: Path) -> None:
        """One that has to be kept does not keep the others."""
        problems = []
        for folder in session_folders:
            for about in sorted(folder.glob("*/about")):
                home = about.parent
                name, git_dir = _read_about(home)
                repository = Repository(git_dir, self._git)
                worktree = Worktree(home, name, repository, Path(), self._turn(home))
                try:
                    await worktree.remove()
                except WorktreeError as error:
                    problems.append(str(error))
            with suppress(OSError):
                folder.rmdir()
        if problems:
            raise WorktreeError("; ".join(problems))

    async def _create(
        self, session: str, home: Path, checkout: Checkout, start: Start | None
    ) -> None:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        (self.root / ".gitignore").write_text("*\n")  # The root may lie in somebody's checkout.
        repository = Repository(checkout.git_dir, self._git)
        private = private_git(home, repository)
        private.create(await repository.settings())
        name, is_new = await _choose_name(repository, _label(session, str(home)))
        if is_new:
            if start is None:
                head = await checkout.head(self._git)
                if head is None:
                    nothing = await private.name("mktree")
                    head = await private.commit(nothing, None, "Begin with no files")
                start = Start(head, head)
            await repository.move(base_ref(name), start.base)
            await repository.move(branch_ref(name), start.commit, expected="")
        (home / "about.new").write_bytes(os.fsencode(f"{name}\n{checkout.git_dir}"))
        (home / "about.new").replace(home / "about")

    def _home(self, session: str, checkout: Checkout) -> Path:
        return self._folder_of(session) / _label(checkout.top.name, str(checkout.top))

    def _folder_of(self, session: str) -> Path:
        return self.root / _label(session, session)

    def _turn(self, home: Path) -> anyio.Lock:
        return self._turns.setdefault(home, anyio.Lock())


async def _choose_name(repository: Repository, stem: str) -> tuple[str, bool]:
    """The name, and whether its branch is yet to be made.

    A branch without a base was left by a session of this key that has been removed.
    """
    taken = await repository.refs(branch_ref(f"{stem}*"), base_ref(f"{stem}*"))
    name = stem
    numbers = itertools.count(2)
    while branch_ref(name) in taken and base_ref(name) not in taken:
        name = f"{stem}-{next(numbers)}"
    return name, branch_ref(name) not in taken


def _is_temporary(path: Path) -> bool:
    folders = "/tmp", os.environ.get("TMPDIR") or "/tmp"
    return any(path.is_relative_to(os.path.realpath(folder)) for folder in folders)


def _read_about(home: Path) -> tuple[str, Path]:
    name, _, git_dir = os.fsdecode((home / "about").read_bytes()).partition("\n")
    return name, Path(git_dir)


def _label(text: str, identity: str) -> str:
    """A name that is safe in a path and in a ref. It recalls `text`, and differs by `identity`."""
    words = re.sub("[^a-z0-9]+", "-", text.lower())[:32].strip("-")
    digest = hashlib.sha256(identity.encode(errors="surrogatepass")).hexdigest()[:16]
    return f"{words or 'x'}-{digest}"
