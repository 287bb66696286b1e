"""Finds or makes the worktree of a session.

    ROOT/SESSION/REPOSITORY/files    the worktree
    ROOT/SESSION/REPOSITORY/git      Midturn's private git folder for it
    ROOT/SESSION/REPOSITORY/modules  the same for each submodule
    ROOT/SESSION/REPOSITORY/state    see state.py
    ROOT/SESSION/REPOSITORY/used     dated at its last use
    ROOT/SESSION/REPOSITORY/about    its name, and where its repository is; written last
    ROOT/SESSION/REPOSITORY/id       with several hosts: tells it from one in another's ROOT

All of it can be made again from the branch, but for ignored files and unsaved changes.
"""

import hashlib
import itertools
import os
import re
import secrets
import time
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

import anyio
from msgspec import Struct

from harness.workspaces.branch import Branch, own_ref
from harness.workspaces.git import Git, WorktreeError
from harness.workspaces.private_git import PrivateGit
from harness.workspaces.repository import Checkout, Repository, find_checkout
from harness.workspaces.state import State, StateFile
from harness.workspaces.working_copy import delete_folder, files_in, last_used, mark_used
from harness.workspaces.worktree import SetUp, Worktree

_SHARE = "all hosts must share one state_dir, at the same path; nothing was changed"


class Start(Struct, frozen=True):
    """Where a new branch begins, in place of the checkout's commit."""

    commit: str
    base: str
    """The base branch's commit on which that sits."""
    state: State


class Worktrees:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self._git = Git(self.root)
        self._turns: WeakValueDictionary[Path, anyio.Lock] = WeakValueDictionary()
        self._checkouts: dict[Path, Checkout] = {}

    async def find(self, folder: Path) -> Checkout:
        """Raises unless it is in a checkout. From then on, `cwd_of` and `has` know it."""
        if folder not in self._checkouts:
            self._checkouts[folder] = await find_checkout(folder, self._git)
        return self._checkouts[folder]

    def sealed(self) -> list[Path]:
        """The folders in which no sandbox may write, but for a session's own files."""
        found = {checkout.git_dir for checkout in self._checkouts.values()}
        # Every sandbox may write in the temporary folders, and so in a checkout that lies there.
        found |= {each.top for each in self._checkouts.values() if _is_temporary(each.top)}
        return [self.root, *sorted(found)]

    def cwd_of(self, session: str, folder: Path) -> Path:
        checkout = self._checkouts[folder]
        return files_in(self._home(session, checkout)) / checkout.subfolder

    def has(self, session: str, folder: Path) -> bool:
        return (self._home(session, self._checkouts[folder]) / "about").exists()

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

    async def open(
        self, session: str, folder: Path, start: Start | None = None, *, setup: SetUp | None = None
    ) -> Worktree:
        """The session's worktree of the repository that `folder` is in.

        The first call that needs its files puts them in place, and awaits `setup` while they are
        those of the base commit. If that raises, the next such call starts again.
        """
        checkout = await self.find(folder)
        home = self._home(session, checkout)
        try:
            if not ((home / "about").exists() and (home / "state").exists()):
                async with self._turn(home):
                    if not (home / "about").exists():
                        await self._create(session, home, checkout, start)
                    stored = StateFile(home)
                    stored.load().session = session.encode(errors="surrogatepass")
                    await stored.store()
            return await self._worktree(home, checkout, setup)
        except OSError as error:
            raise WorktreeError(f"cannot make a worktree in {home}: {error}") from error

    async def copy(
        self,
        source: Worktree,
        commit: str,
        session: str,
        folder: Path,
        *,
        setup: SetUp | None = None,
    ) -> None:
        """Give a session the files of one of another's checkpoints.

        With a `setup`, a new worktree's files wait for its first run.
        """
        start = Start(commit, *await source.hand_over())
        worktree = await self.open(session, folder, start, setup=setup)
        if await worktree.checkpoint() != commit:
            await worktree.restore(commit)  # It had a worktree already.

    def idle_sessions(self, idle_s: float) -> list[str]:
        """Those with a worktree unused for that long. One from 0.2.0 must have been opened."""
        found = set()
        for about in self.root.glob("*/*/about"):
            with suppress(OSError, WorktreeError):
                if time.time() - last_used(about.parent) >= idle_s:
                    found.add(StateFile(about.parent).load().session)
        return sorted(key.decode(errors="surrogatepass") for key in found if key)

    async def remove_if_idle(self, session: str, idle_s: float) -> bool:
        """Remove its unused worktrees that hold no work, and say whether there was one."""
        folder = self._folder_of(session)
        removed = [await tree.remove_if_idle(idle_s) for tree in await self._worktrees_in(folder)]
        with suppress(OSError):
            folder.rmdir()
        return any(removed)

    async def remove(self, session: str) -> None:
        """Save and remove its worktrees. It has several if it has worked in several checkouts."""
        await self._remove(self._folder_of(session))
        for checkout in list(self._checkouts.values()):
            if checkout.git_dir.exists():  # One that was removed as idle has left its undos' refs.
                repository = Repository(checkout.git_dir, self._git)
                stem = _label(session, str(self._home(session, checkout)))
                await repository.delete(await repository.refs(own_ref(f"{stem}*", "before-undo-*")))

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
            for worktree in await self._worktrees_in(folder):
                try:
                    await worktree.remove()
                except WorktreeError as error:
                    problems.append(str(error))
            for home in folder.glob("*/"):
                if not (home / "about").exists() and not files_in(home).exists():
                    await delete_folder(home)
            with suppress(OSError):
                folder.rmdir()
        if problems:
            raise WorktreeError("; ".join(problems))

    async def _worktrees_in(self, session_folder: Path) -> list[Worktree]:
        """Also those of a checkout that no profile names any more."""
        found = []
        for about in sorted(session_folder.glob("*/about")):
            _, git_dir = _read_about(about.parent)
            known = (c for c in self._checkouts.values() if _label_of(c) == about.parent.name)
            checkout = next(known, Checkout(git_dir, Path(), git_dir))
            found.append(await self._worktree(about.parent, checkout, None))
        return found

    async def _worktree(self, home: Path, checkout: Checkout, setup: SetUp | None) -> Worktree:
        name, _ = _read_about(home)
        repository = Repository(checkout.git_dir, self._git)
        branch = f"midturn/{name}"
        if checkout.git_dir.exists():
            branch = await _branch_of(repository, name)
        return Worktree(Branch(home, name, branch, checkout, repository, self._turn(home), setup))

    async def _create(
        self, session: str, home: Path, checkout: Checkout, start: Start | None
    ) -> None:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        (self.root / ".gitignore").write_text("*\n")  # The root may lie in somebody's checkout.
        repository = Repository(checkout.git_dir, self._git)
        private = PrivateGit(home / "git", files_in(home), checkout.git_dir, self._git)
        private.configure(await repository.read_settings())
        name, is_new = await _choose_name(repository, _label(session, str(home)))
        if is_new:
            if start is None:
                head = await checkout.head(self._git)
                if head is None:
                    nothing = await private.name("mktree")
                    head = await private.commit(nothing, [], "Begin with no files")
                start = Start(head, head, State())
            branch = f"refs/heads/{await _branch_of(repository, name)}"
            refs = {own_ref(name, "base"): start.base, own_ref(name, "files"): start.commit}
            await repository.move({**refs, branch: start.commit}, expected={branch: ""})
        stored = StateFile(home)
        stored.now = start.state if start else State()
        if stored.now.base_branch is None:
            stored.now.base_branch = await checkout.branch(self._git)
        await stored.store()
        mark_used(home)
        (home / "about.new").write_bytes(os.fsencode(f"{name}\n{checkout.git_dir}"))
        (home / "about.new").replace(home / "about")

    def _home(self, session: str, checkout: Checkout) -> Path:
        return self._folder_of(session) / _label_of(checkout)

    def _folder_of(self, session: str) -> Path:
        return self.root / _label(session, session)

    def _turn(self, home: Path) -> anyio.Lock:
        return self._turns.setdefault(home, anyio.Lock())


async def _choose_name(repository: Repository, stem: str) -> tuple[str, bool]:
    """The name, and whether its branch is yet to be made.

    A branch without a base was left by a session of this key that has been removed.
    """
    taken = await repository.refs(*_branch_refs(f"{stem}*"), own_ref(f"{stem}*", "base"))
    name = stem
    numbers = itertools.count(2)
    while taken.keys() & _branch_refs(name) and own_ref(name, "base") not in taken:
        name = f"{stem}-{next(numbers)}"
    return name, not taken.keys() & _branch_refs(name)


def _branch_refs(name: str) -> list[str]:
    return [f"refs/heads/midturn/{name}", f"refs/heads/midturn-{name}"]


async def _branch_of(repository: Repository, name: str) -> str:
    for ref in await repository.refs(*_branch_refs(name)):
        return ref.removeprefix("refs/heads/")
    return await repository.branch_prefix() + name


def _is_temporary(path: Path) -> bool:
    folders = "/tmp", os.environ.get("TMPDIR") or "/tmp"
    return any(path.is_relative_to(os.path.realpath(folder)) for folder in folders)


def _read_about(home: Path) -> tuple[str, Path]:
    name, _, git_dir = os.fsdecode((home / "about").read_bytes()).partition("\n")
    return name, Path(git_dir)


def _label_of(checkout: Checkout) -> str:
    return _label(checkout.top.name, str(checkout.top))


def _label(text: str, identity: str) -> str:
    """A name that is safe in a path and in a ref. It recalls `text`, and differs by `identity`."""
    words = re.sub("[^a-z0-9]+", "-", text.lower())[:32].strip("-")
    digest = hashlib.sha256(identity.encode(errors="surrogatepass")).hexdigest()[:16]
    return f"{words or 'x'}-{digest}"
