"""Checks out a worktree's submodules.

`git submodule` would read the worktree's `.gitmodules`, and the `.git` in each submodule. Here the
addresses come from the base commit, and each submodule has a private git folder like the
worktree's own. Its objects are those of the checkout's submodule, or else of a clone that all
sessions share.
"""

import hashlib
import os
import posixpath
from pathlib import Path

from harness.workspaces.git import WorktreeError, readable, split
from harness.workspaces.history import Entry
from harness.workspaces.private_git import SUBMODULE, PrivateGit
from harness.workspaces.repository import Repository, point_to
from harness.workspaces.staging import STATUS, has_entries, read_status
from harness.workspaces.state import State


class Submodules:
    def __init__(self, home: Path, private: PrivateGit, repository: Repository, state: State):
        self._folder = home / "modules"
        self._private = private
        self._repository = repository
        self._checked_out = state.submodules

    def git_folders(self) -> list[Path]:
        stores = {Path(os.fsdecode(store)) for _, store in self._checked_out.values()}
        return [self._folder, *sorted(stores)] if stores else []

    async def update(self, base: str, commit: str) -> list[str]:
        """Give those that `base` declares their commits in `commit`. Returns what went wrong."""
        return await self._update_in(self._private, self._repository, b"", base, commit)

    async def changed(self) -> list[bytes]:
        """Those whose files or commit are not as they were checked out."""
        return [path for path in self._checked_out if await self._has_changed(path)]

    async def ignored(self, inside: bytes = b"") -> list[bytes]:
        """The ignored files and folders of those whose paths begin like this."""
        found = []
        for path, (_, store) in self._checked_out.items():
            private = self._private_git(path, Path(os.fsdecode(store)))
            if (path + b"/").startswith(inside) and _is_in_place(private):
                status = await read_status(private, with_ignored=True)
                found += [path + b"/" + entry for entry in status.ignored]
        return found

    async def droppable(self, entries: list[Entry]) -> list[bytes]:
        """Those that these changes remove, and that hold nothing but their commit's files."""
        found = []
        for path in self._dropped(entries):
            private = self._private_git(path, Path(os.fsdecode(self._checked_out[path][1])))
            changed = [p for p in await self.changed() if (p + b"/").startswith(path + b"/")]
            if _is_in_place(private) and not changed and not await self.ignored(path + b"/"):
                found.append(path)
        return found

    def forget_dropped(self, entries: list[Entry]) -> list[bytes]:
        """Returns those that are left on the disk. Their files must not pass for new ones."""
        dropped = self._dropped(entries)
        for path in list(self._checked_out):
            if (path + b"/").startswith(tuple(each + b"/" for each in dropped)):
                del self._checked_out[path]
        return [path for path in dropped if has_entries(self._private.files / os.fsdecode(path))]

    def _dropped(self, entries: list[Entry]) -> list[bytes]:
        return [e.path for e in entries if e.mode != SUBMODULE and e.path in self._checked_out]

    async def _has_changed(self, path: bytes) -> bool:
        commit, store = self._checked_out[path]
        private = self._private_git(path, Path(os.fsdecode(store)))
        if not _is_in_place(private):
            return False
        if not commit:
            return False  # Its checkout was cut short.
        if not private.exists() or private.held() != commit or (private.files / ".git").is_dir():
            return True
        try:
            return bool(await private.run(*STATUS))
        except WorktreeError:
            return True

    async def _update_in(
        self, parent: PrivateGit, repository: Repository, prefix: bytes, base: str, commit: str
    ) -> list[str]:
        if not await parent.run("ls-tree", "--full-tree", base, ".gitmodules"):
            return []
        try:
            declared = await repository.list_settings("--no-includes", f"--blob={base}:.gitmodules")
        except WorktreeError as error:
            return [f"its .gitmodules cannot be read: {error}"]
        commits = await _submodules_of(parent, commit)
        problems = []
        for key, value in declared.items():
            section, inner_path = key.removesuffix(".path"), os.fsencode(value)
            if not key.endswith(".path") or inner_path not in commits:
                continue
            if (declared | repository.settings).get(f"{section}.update") == "none":
                continue
            path, wanted = prefix + inner_path, commits[inner_path]
            try:
                store = await _store_with(wanted, repository, section, declared)
                private = await self._check_out(path, store, wanted)
                problems += await self._update_in(private, store, path + b"/", wanted, wanted)
            except WorktreeError as error:
                problems.append(f"{readable(path)}: {error}")
        return problems

    async def _check_out(self, path: bytes, store: Repository, commit: str) -> PrivateGit:
        private = self._private_git(path, store.git_dir)
        if os.path.realpath(private.files) != str(private.files):
            raise WorktreeError("its folder leads through a symbolic link")
        if has_entries(private.files):
            if path in self._checked_out and self._checked_out[path][0] == commit:
                return private
            if path not in self._checked_out or await self._has_changed(path):
                raise WorktreeError("it has changes of its own, so it stays as it is")
        self._checked_out[path] = "", os.fsencode(store.git_dir)
        private.configure(store.settings)
        private.write("objects/info/alternates", os.fsencode(store.git_dir / "objects"))
        private.drop_stale_lock()
        private.files.mkdir(parents=True, exist_ok=True)
        await store.fetch_missing(commit)
        await private.check_out(commit)
        point_to(private.folder, private.files)
        self._checked_out[path] = commit, os.fsencode(store.git_dir)
        return private

    def _private_git(self, path: bytes, store: Path) -> PrivateGit:
        files = self._private.files / os.fsdecode(path)
        return PrivateGit(self._folder / _digest(path), files, store, self._repository.git)


def _is_in_place(private: PrivateGit) -> bool:
    return os.path.realpath(private.files) == str(private.files) and has_entries(private.files)


async def _submodules_of(private: PrivateGit, commit: str) -> dict[bytes, str]:
    records = split(await private.run("ls-tree", "-r", "-d", "-z", "--full-tree", commit))
    parts = (record.split(b"\t", 1) for record in records if record.startswith(SUBMODULE))
    return {path: words.split()[2].decode() for words, path in parts}


async def _store_with(
    commit: str, parent: Repository, section: str, declared: dict[str, str]
) -> Repository:
    """The repository with the submodule's objects, once it has this commit."""
    name = section.removeprefix("submodule.")
    store = Repository(parent.git_dir / "modules" / name, parent.git)
    variables = {}
    if name.startswith("/") or ".." in name.split("/") or not (store.git_dir / "HEAD").exists():
        address = parent.settings.get(f"{section}.url")
        if address is None:
            address = _resolve(declared.get(f"{section}.url", ""), parent)
            # As for `git submodule`, this refuses the protocols that only a user may ask for.
            variables = {"GIT_PROTOCOL_FROM_USER": "0"}
        store = await _shared_clone(parent, address, commit)
    await store.read_settings()
    if not await store.has(commit):
        await store.fetch("origin", variables=variables)
    if not await store.has(commit):
        await store.fetch("origin", f"{commit}:refs/midturn/{commit}", variables=variables)
    return store


async def _shared_clone(parent: Repository, address: str, commit: str) -> Repository:
    folder = parent.git_dir / "midturn/modules" / _digest(os.fsencode(address))
    store = Repository(folder, parent.git)
    async with parent.git.repository_turn:
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / "HEAD").exists() or "remote.origin.url" not in await store.read_settings():
            hashes = "sha256" if len(commit) == 64 else "sha1"
            await store.run("init", "--quiet", "--bare", f"--object-format={hashes}")
            await store.run("remote", "add", "--", "origin", address)
    return store


def _resolve(address: str, parent: Repository) -> str:
    """An address such as `../library.git` is relative to the parent's own."""
    if not address.startswith(("./", "../")):
        return address
    resolved = parent.settings.get("remote.origin.url", str(parent.git_dir.parent)).rstrip("/")
    *steps, rest = posixpath.normpath(address).split("../")
    separator = "/"
    for _ in steps:
        cut = max(resolved.rfind("/"), resolved.rfind(":"))
        resolved, separator = resolved[:cut], resolved[cut]
    return resolved + separator + rest


def _digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:16]
