"""A worktree's files: how they are first put there, become a commit, and follow another commit."""

import filecmp
import os
import shutil
import stat
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from anyio.to_thread import run_sync
from msgspec import Struct

from harness.workspaces import staging
from harness.workspaces.git import joined, some_of, split
from harness.workspaces.history import Entry, History
from harness.workspaces.private_git import ABSENT, SUBMODULE, PrivateGit
from harness.workspaces.repository import Checkout, Repository, point_to
from harness.workspaces.staging import LeftOut, Staging, folders_above
from harness.workspaces.state import Period, State, StateFile
from harness.workspaces.submodules import Submodules

_MAX_PERIODS = 1000
_MAX_INCLUDED_NAMES = 100
_WHY_LEFT_OUT = {
    LeftOut.WAS_IGNORED: (
        "These files were ignored, and stay off the branch although their rule is gone: {paths}. "
        "To add one, name it in .gitignore with a line such as `!path`."
    ),
    LeftOut.TOO_LARGE: (
        "A file over {limit} MB is in no diff, commit or undo: {paths}. "
        "Ignore it, or track it with Git LFS."
    ),
    LeftOut.NOT_FILTERED: (
        "These files are kept off the branch, since they did not pass the git filter that the "
        "repository gives them: {paths}. It failed, or is not set up in the checkout, or "
        ".gitattributes here differs from the base branch's."
    ),
    LeftOut.IN_SUBMODULE: "Changes inside a submodule are in no diff, commit or undo: {paths}.",
}


class WorktreeNotice(Struct, frozen=True):
    """Something that the session's people should hear of."""

    code: str
    text: str


class WorkingCopy:
    """Its caller holds the worktree's lock, and has loaded the state."""

    def __init__(
        self, home: Path, name: str, checkout: Checkout, repository: Repository, stored: StateFile
    ) -> None:
        self.path = files_in(home)
        self.private = PrivateGit(home / "git", self.path, repository.git_dir, repository.git)
        self.history = History(self.private, repository)
        self.notices: list[WorktreeNotice] = []
        self.left_out: dict[bytes, LeftOut] = {}
        """As of the last `stage`."""
        self._home = home
        self._originals = home / "setup"
        self._name = name
        self._checkout = checkout
        self._repository = repository
        self._stored = stored

    @property
    def _state(self) -> State:
        return self._stored.now

    @property
    def submodules(self) -> Submodules:
        return Submodules(self._home, self.private, self._repository, self._state)

    def exists(self) -> bool:
        return not self._state.is_being_created and staging.has_entries(self.path)

    def notify(self, code: str, text: str) -> None:
        self.notices.append(WorktreeNotice(code, text))

    # Creating

    async def create(
        self, base: str, commit: str, branch_ref: str, setup: Callable[[], Awaitable[None]] | None
    ) -> None:
        """Run the setup on the files of `base`, and only then lay those of `commit` over them.

        The caller clears `is_being_created`. Until then, the next use starts again.
        """
        state, private, repository = self._state, self.private, self._repository
        state.is_being_created = True
        state.switching_to, state.to_convert, state.submodules = None, set(), {}
        state.from_people, state.reported = set(), set()
        await self._stored.store()
        await delete_folder(self.path)
        await delete_folder(self._home / "modules")
        await delete_folder(self._originals)
        self.path.mkdir()
        began = self.now()
        await repository.fetch_missing(base, commit)
        private.drop_index()
        await private.check_out(base)
        await self._after_checkout(base, base)
        await self._copy_included()
        state.from_setup = set()
        if setup:
            await repository.set_head(self._name, base)  # Its git commands see only the base, too.
            await setup()
            await repository.read_settings()  # It may have named a folder of hooks.
            await self._include_copies()
            await self._keep_originals()
        await repository.set_head(self._name, branch_ref)
        state.ignored = state.from_setup | set(state.included)
        if commit != base:
            await private.check_out(commit, since=base)
            await self._after_checkout(base, commit)
        self._note_busy(Period(began, self.now()))

    async def _include_copies(self) -> None:
        """The setup's copy of an included file is as secret as that file."""
        included = self._state.included
        if included:
            new = split(await self.private.run("ls-files", "-z", "--others"))
            included += await run_sync(_copies_among, new, self.path, included, self._checkout.top)

    async def _keep_originals(self) -> None:
        """Copy the setup's new files, to tell a change from them and to undo one."""
        listed = await self.private.run("ls-files", "-z", "--others", "--exclude-standard")
        included = set(self._state.included)

        def keep() -> set[bytes]:
            found = (path for entry in split(listed) for path in _walk(self.path, entry))
            made = {path for path in found if not staging.entry_covering(path, included)}
            _copy([p for p in made if os.path.basename(p) != b".git"], self.path, self._originals)
            return made

        self._state.from_setup = await run_sync(keep)

    def _as_setup_left(self, paths: Iterable[bytes]) -> set[bytes]:
        made = self._state.from_setup.intersection(paths)
        return staging.unchanged(made, self.path, self._originals)

    async def _after_checkout(self, base: str, commit: str) -> None:
        point_to(self._repository.entry(self._name), self.path)
        problems = await self.submodules.update(base, commit)
        if problems:
            text = f"Not every submodule could be checked out. {'; '.join(problems[:5])}"
            self.notify("worktree_submodule_failed", text)
        self._state.has_opaque_files = True  # `share_index` finds out.
        await self.share_index()

    async def _copy_included(self) -> None:
        """Copy the checkout's ignored files that its `.worktreeinclude` names."""
        checkout, git = self._checkout, self._repository.git
        self._state.included = []
        if not (checkout.top / ".worktreeinclude").is_file():
            return
        arguments = "ls-files", "-z", "--others", "--ignored", "--exclude-from=.worktreeinclude"
        named = joined(b"./" + path for path in split(await checkout.run(git, *arguments)))
        ignored = await checkout.run(git, "check-ignore", "-z", "--stdin", stdin=named)
        paths = [path[2:] for path in split(ignored)]
        # The worktrees may lie in the checkout.
        self._state.included = await run_sync(_copy, paths, checkout.top, self.path, git.root)

    # Following the user's settings

    async def configure(self, files: str, base: str) -> None:
        """Take over changed settings. The files that they convert are written again.

        Otherwise a file that was checked out before its filter was set up would be encrypted twice.
        """
        private, state, settings = self.private, self._state, self._repository.settings
        if not private.is_configured(settings):
            if self.exists() and not state.to_convert:
                await private.load(files)
                status = await staging.read_status(private)
                own = await private.changed_in_index(base, "AMT", "--find-renames=100%")
                tracked = split(await private.run("ls-files", "-z"))
                state.to_convert = set(tracked).difference(status.written, status.gone, own)
                state.attributes_changed = True
                await self._stored.store()
            private.configure(settings)
        if state.to_convert:
            await private.load(files)
            await self._write_again(state.to_convert)
            state.to_convert, state.has_opaque_files = set(), True
            await self._stored.store()
            await self.share_index()

    async def _write_again(self, paths: set[bytes]) -> None:
        private = self.private
        arguments = "check-attr", "-z", "--stdin", "filter", "eol", "ident", "working-tree-encoding"
        fields = split(await private.run(*arguments, stdin=joined(paths)))
        values = zip(fields[::3], fields[2::3], strict=True)
        converted = {path for path, value in values if value not in (b"unspecified", b"unset")}
        await private.distrust(converted)
        await private.run("checkout-index", "-f", "-u", "-z", "--stdin", stdin=joined(converted))

    # From the files to a commit

    async def stage(
        self, parent: str, base: str, target: str, *, note_ignored: bool, recheck_ignored: bool
    ) -> str | None:
        """Return the tree of the files, or `None` if it is that of `parent`."""
        private = self.private
        await private.load(parent)
        staged = Staging(private, self._state, self._originals, parent, base, target)
        await staged.run(note_ignored=note_ignored, recheck_ignored=recheck_ignored)
        self.left_out = staged.left_out
        if private.held() == parent:
            return None
        tree = await private.name("write-tree")
        if tree == await private.tree_of(parent):
            private.holds(parent)
            return None
        return tree

    async def report_left_out(self, *, again: bool = False) -> None:
        """Name each file once, or `again` those whose changes an undo has had to leave."""
        state = self._state
        if again:
            state.reported &= state.ignored
        self.left_out |= dict.fromkeys(await self.submodules.changed(), LeftOut.IN_SUBMODULE)
        named = await run_sync(self._names_of_left_out) if self.left_out else {}
        limit = staging.MAX_FILE_BYTES // 2**20
        for reason, paths in named.items():
            if paths - state.reported:
                new = some_of(paths - state.reported)
                self.notify(reason.value, _WHY_LEFT_OUT[reason].format(paths=new, limit=limit))
        state.reported = set().union(*named.values())

    def _names_of_left_out(self) -> dict[LeftOut, set[bytes]]:
        """A folder that was ignored stands for its files, of which there may be very many."""
        state = self._state
        expected = state.from_setup.union(state.included)
        named: dict[LeftOut, set[bytes]] = {}
        for path, reason in self.left_out.items():
            if reason is LeftOut.WAS_IGNORED:
                path = staging.entry_covering(path, state.ignored) or path
            if reason is not LeftOut.WAS_IGNORED or path not in expected:
                named.setdefault(reason, set()).add(path)
        return named

    async def share_index(self) -> None:
        """So that `git status` in the worktree agrees with the branch.

        git dies if a required filter fails, so it is told not to look at the files whose filter
        cannot work in a sandbox.
        """
        private, entry = self.private, self._repository.entry(self._name)
        names = [name for name in private.filters if staging.is_opaque(name)]
        opaque = b""
        if names and self._state.has_opaque_files:
            patterns = (f":(top,attr:filter={name})" for name in names)
            opaque = await private.run("ls-files", "-z", "--", *patterns)
        self._state.has_opaque_files = bool(opaque)
        if not opaque:
            private.copy_index(entry / "index")
            return
        with private.scratch(copied=True) as scratch:
            await scratch.run("update-index", "--assume-unchanged", "-z", "--stdin", stdin=opaque)
            scratch.copy_index(entry / "index")
        if (self._repository.git_dir / "git-crypt").is_dir():
            # git-crypt seeks its keys in the worktree's git folder.
            with suppress(FileExistsError):
                (entry / "git-crypt").symlink_to("../../git-crypt")

    # From a commit to the files

    async def in_the_way(self, old: str, new: str) -> set[bytes]:
        """The files that a switch would destroy, and that neither commit has."""
        await self.private.load(old)
        await self._repository.fetch_missing(new)
        entries = await self.history.entries(old, new)
        present = await run_sync(_files_at, self.path, entries)
        if dropped := {path + b"/" for path in await self.submodules.droppable(entries)}:
            present = {path for path in present if not staging.entry_covering(path, dropped)}
        repositories = {path for path in present if os.path.basename(path) == b".git"}
        with self.private.scratch(copied=True) as scratch:
            await scratch.add(present - repositories, "--info-only")
            unknown = await scratch.changed_in_index(old, "d")
            if unknown:
                unknown &= await scratch.changed_in_index(new, "d")
        return (unknown - await run_sync(self._as_setup_left, unknown)) | repositories

    async def try_filters(self, old: str, new: str) -> None:
        """Raises if a required filter would fail in a switch, and so leave that half done."""
        private, trial = self.private, self.private.folder / "trial"
        if not private.filters:
            return
        named = await private.filters_of(await self.history.paths(old, new, "--diff-filter=d"), new)
        paths = [path for path, name in named.items() if name in private.filters]
        if not paths:
            return
        await delete_folder(trial)
        trial.mkdir()
        try:
            with private.scratch(files=trial) as scratch:
                await scratch.run("read-tree", new)
                await scratch.run("checkout-index", "-z", "--stdin", stdin=joined(paths))
        finally:
            await delete_folder(trial)

    async def switch(self, old: str, new: str, base: str) -> None:
        """Write the files that differ. It can be repeated if it is cut short."""
        state, private = self._state, self.private
        entries = await self.history.entries(old, new)
        state.attributes_changed |= any(e.path.endswith(b".gitattributes") for e in entries)
        for path in await self.submodules.droppable(entries):
            await delete_folder(self.path / os.fsdecode(path))
        state.ignored |= {path + b"/" for path in self.submodules.forget_dropped(entries)}
        await private.load(old)
        leaving = {entry.path for entry in entries if entry.mode == ABSENT}
        staying = state.once_ignored & leaving
        if staying:
            private.holds(None)
            await private.remove(staying)
            state.ignored |= staying
        await run_sync(_open_way_to, self.path, [entry.path for entry in entries])
        await private.check_out(new, since=old)
        # Before the session changed it, such a file was in no commit, but it was there.
        from_setup = state.from_setup & leaving
        state.ignored |= from_setup
        await run_sync(_copy, from_setup, self._originals, self.path)
        await self._after_checkout(base, new)

    async def commit_with(self, parent: str, paths: Collection[bytes], message: str) -> str:
        """A commit that also holds these files, ignored or not. It is never for a branch."""
        with self.private.scratch() as scratch:
            await scratch.run("read-tree", parent)
            await scratch.add(paths)
            return await scratch.commit(await scratch.name("write-tree"), [parent], message)

    async def written_in(self, period: Period, paths: Iterable[bytes]) -> list[bytes]:
        """Those that were last written then, and are small enough for a commit."""

        def select() -> list[bytes]:
            found = ((path, self._lstat(path)) for path in paths)
            small = ((p, s) for p, s in found if s and s.st_size <= staging.MAX_FILE_BYTES)
            return [path for path, status in small if period.covers(status.st_ctime_ns)]

        return await run_sync(select)

    async def delete(self, paths: Collection[bytes]) -> None:
        await run_sync(_delete_files, self.path, paths)

    # Who wrote the files that are in no commit

    def now(self) -> int:
        """By the file system's clock, which may be another machine's. It counts as a use."""
        return mark_used(self._home)

    async def begin_busy(self) -> None:
        """A period that was never ended is dropped, so that its files count as a person's."""
        state = self._state
        # The agent may write these next, and their dates would then say that they are its own.
        state.from_people |= await run_sync(lambda: set(filter(self._is_a_persons, state.ignored)))
        state.busy_since = self.now()

    def end_busy(self) -> Period:
        now = self.now()
        period = Period(self._state.busy_since or now, now)
        if self._state.busy_since:
            self._note_busy(period)
        self._state.busy_since = None
        return period

    def _note_busy(self, period: Period) -> None:
        busy = self._state.busy
        busy.append(period)
        if len(busy) > _MAX_PERIODS:
            del busy[1]  # Its files then count as a person's. The first period is the setup's.

    async def persons_files(self) -> list[bytes]:
        """The ignored files that people have put here. The ignored files must have been noted."""
        ignored = self._state.ignored.union(await self.submodules.ignored())

        def search() -> list[bytes]:
            known = filter(self._lstat, self._state.from_people)
            found = (file for entry in ignored for file in _walk(self.path, entry))
            return list({*known, *filter(self._is_a_persons, found)})

        return await run_sync(search)

    def _is_a_persons(self, path: bytes) -> bool:
        if self._as_setup_left([path]):  # An undo may have put it back.
            return False
        found = self._lstat(path)
        if found is None:
            return False
        if stat.S_ISREG(found.st_mode) and found.st_nlink > 1:
            return False  # A package cache's links change each other's dates.
        return not any(period.covers(found.st_ctime_ns) for period in self._state.busy)

    def _lstat(self, path: bytes) -> os.stat_result | None:
        with suppress(OSError):
            return os.lstat(self.path / os.fsdecode(path))
        return None


def files_in(home: Path) -> Path:
    return home / "files"


def mark_used(home: Path) -> int:
    (home / "used").touch()
    return (home / "used").stat().st_mtime_ns


def last_used(home: Path) -> float:
    """In seconds. A worktree from 0.2.0 has only the time of its folder."""
    with suppress(FileNotFoundError):
        return (home / "used").stat().st_mtime
    return (home / "git").stat().st_mtime if (home / "git").exists() else home.stat().st_mtime


def _copy(paths: Iterable[bytes], source: Path, target: Path, *skipped: Path) -> list[bytes]:
    """Returns what was copied. Many files are named by the new folders that hold them."""
    copied = []
    outermost: set[bytes] = set()
    for path in paths:
        original, copy = source / os.fsdecode(path), target / os.fsdecode(path)
        is_blocked = os.path.lexists(copy) or os.path.realpath(copy.parent) != str(copy.parent)
        is_blocked = is_blocked or any(
            (target / os.fsdecode(f)).is_file() for f in folders_above(path)
        )
        if is_blocked or any(map(original.is_relative_to, skipped)):
            continue
        if not staging.entry_covering(path, outermost):
            new = (f + b"/" for f in folders_above(path) if not (target / os.fsdecode(f)).exists())
            outermost.add(next(new, path))
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.endswith(b"/"):  # git does not look into a nested repository.
            shutil.copytree(original, copy, symlinks=True)
        else:
            shutil.copy2(original, copy, follow_symlinks=False)
        copied.append(path)
    return copied if len(copied) <= _MAX_INCLUDED_NAMES else sorted(outermost)


def _copies_among(
    paths: Iterable[bytes], top: Path, originals: Collection[bytes], source: Path
) -> list[bytes]:
    """The other files in `top` that equal one of the `originals` in `source`, and are not empty."""
    by_size: dict[int, list[Path]] = {}
    for original in (source / os.fsdecode(path) for path in originals):
        if size := _size_of_file(original):
            by_size.setdefault(size, []).append(original)
    known, copies = set(originals), []
    for path in paths:
        file = top / os.fsdecode(path)
        alike = by_size.get(_size_of_file(file), ())
        if alike and not staging.entry_covering(path, known):
            with suppress(OSError):
                if any(filecmp.cmp(file, original, shallow=False) for original in alike):
                    copies.append(path)
    return copies


def _size_of_file(path: Path) -> int:
    """It is 0 for a link, a folder, and what is missing."""
    with suppress(OSError):
        found = path.lstat()
        if stat.S_ISREG(found.st_mode):
            return found.st_size
    return 0


def _walk(top: Path, entry: bytes) -> Iterator[bytes]:
    """The file or link of this name, or those in the folder. A repository counts as one file."""
    pending = [entry.rstrip(b"/")]
    while pending:
        path = pending.pop()
        place = top / os.fsdecode(path)
        if place.is_symlink() or place.is_file() or place.name == ".git":
            yield path
        elif place.is_dir():
            pending += (path + b"/" + name for name in os.listdir(os.fsencode(place)))


def _files_at(top: Path, entries: list[Entry]) -> set[bytes]:
    """What lies at these paths, or where they need a folder. No link is followed."""
    found = set()
    for entry in entries:
        for path in [*folders_above(entry.path), entry.path]:
            place = top / os.fsdecode(path)
            if place.is_symlink() or place.is_file():
                if path == entry.path or entry.mode != ABSENT:
                    found.add(path)
                break
        else:
            if entry.mode not in (ABSENT, SUBMODULE):
                found.update(_walk(top, entry.path))
    return found


def _delete_files(top: Path, paths: Collection[bytes]) -> None:
    _open_way_to(top, paths)
    for path in paths:
        (top / os.fsdecode(path)).unlink(missing_ok=True)
    for folder in sorted({f for path in paths for f in folders_above(path)}, reverse=True):
        with suppress(OSError):
            (top / os.fsdecode(folder)).rmdir()


def _open_way_to(top: Path, paths: Iterable[bytes]) -> None:
    """Make the folders above these files writable. git passes over a file that it cannot delete."""
    folders = {top / parent for path in paths for parent in Path(os.fsdecode(path)).parents}
    for folder in sorted(folders):
        if os.path.realpath(folder) == str(folder) and folder.is_dir():
            mode = folder.stat().st_mode
            if mode & stat.S_IRWXU != stat.S_IRWXU:
                folder.chmod(mode | stat.S_IRWXU)


async def delete_folder(folder: Path) -> None:
    """Delete a folder, even with read-only folders in it, such as those that Go's tools leave."""
    if folder.is_symlink():
        folder.unlink()
    elif folder.exists():
        await run_sync(_delete_folder, folder)


def _delete_folder(folder: Path) -> None:
    try:
        shutil.rmtree(folder)
    except PermissionError:
        for _, _, _, descriptor in os.fwalk(folder):
            with suppress(OSError):
                os.fchmod(descriptor, 0o700)
        shutil.rmtree(folder)
