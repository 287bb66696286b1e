"""One session's worktree: its branch, and the calls that a session makes on it.

Three commits describe it. The *tip* is its branch's commit, which Midturn only moves forward.
*Files* is the commit that the worktree's files were last saved as or written from. The *target*
is the base branch's commit.

Every change follows one order: save the files, move the tip, and let the files follow the tip. So
an undo, a sync and a commit that a person puts on the branch all reach the files in the same way,
and a crash between two steps leaves only the last one to do.

Nothing is measured from a remembered starting point. The diff is the result of merging the tip
into the target, which is what taking the work does, and an undo is a merge too.
"""

import itertools
import os
import re
import time
import unicodedata
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anyio
from msgspec import Struct

from harness.workspaces import filters, staging
from harness.workspaces.git import EMAIL, WorktreeError, as_variables, readable, some_of
from harness.workspaces.history import UNDO_SUBJECT, FileChange, History, Merge, Take
from harness.workspaces.repository import BaseBranch, Checkout, Repository, point_to
from harness.workspaces.staging import LeftOut
from harness.workspaces.state import EndedRun, State, StateFile
from harness.workspaces.working_copy import (
    WorkingCopy,
    WorktreeNotice,
    delete_folder,
    last_used,
    mark_used,
)

SetUp = Callable[[Path], Awaitable[None]]

_BETWEEN_RUNS = "Save changes made between runs"
_AFTER_RUN = "Save what a run has left unfinished"
_SUBJECT_CHARS = 72
_MAX_RUNS = 50
_MAX_PUBLISHED = 10
_QUICK_FETCH_S = 10.0
_KEY_FOLDERS = ("git-crypt", "crypt")


class Changes(Struct, frozen=True):
    """What taking the session's work would change in the base branch."""

    patch: bytes
    files: tuple[FileChange, ...]
    conflicts: tuple[str, ...]
    """Files that would conflict with the base branch, or that still hold a conflict."""


class Behind(Struct, frozen=True):
    base: str
    commits: int


class Synced(Struct, frozen=True):
    base: str
    commits: int
    files: tuple[str, ...]
    conflicts: tuple[str, ...]


class UndoPlan(Struct, frozen=True):
    """`restore(commit, newest)` carries it out."""

    commit: str
    newest: str
    files: tuple[str, ...]


class Published(Struct, frozen=True):
    commit: str
    branch: str
    base: str
    is_new: bool
    files: tuple[FileChange, ...]


@dataclass
class _Position:
    tip: str
    files: str
    target: BaseBranch
    base: str
    """The newest commit that the tip and the target share."""


def own_ref(name: str, kind: str = "") -> str:
    """The one of kind `base` marks where the branch began, for as long as a session has it."""
    return f"refs/midturn/{name}/{kind}"


class Worktree:
    """Its calls take turns. Each first brings back whatever somebody has deleted by hand.

    `quiet` says that nothing of the agent's can be writing. Only then are files written, since a
    command could swap a folder for a link while git writes there, outside any sandbox. `sync`,
    `plan_undo` and `restore` are for such a time only.
    """

    def __init__(
        self,
        home: Path,
        name: str,
        branch: str,
        checkout: Checkout,
        repository: Repository,
        turn: anyio.Lock,
        setup: SetUp | None = None,
    ) -> None:
        self._stored = StateFile(home)
        self._copy = WorkingCopy(home, name, checkout, repository, self._stored)
        self._private = self._copy.private
        self._history: History = self._copy.history
        self.path = self._copy.path
        self.cwd = self.path / checkout.subfolder
        self.branch = branch
        self._ref = f"refs/heads/{branch}"
        self._files_ref = own_ref(name, "files")
        self._home = home
        self._name = name
        self._checkout = checkout
        self._repository = repository
        self._turn = turn
        self._setup = setup

    @property
    def _state(self) -> State:
        return self._stored.now

    def take_notices(self) -> list[WorktreeNotice]:
        notices, self._copy.notices = self._copy.notices, []
        return notices

    def prepare_cwd(self) -> None:
        """A sandbox lets the agent write wherever its folder leads, so that must be no link."""
        if os.path.realpath(self.cwd) != str(self.cwd):
            raise WorktreeError(f"{self.cwd} leads through a symbolic link; undo or remove that")
        with self._explained():
            self.cwd.mkdir(parents=True, exist_ok=True)

    # What a sandbox needs to know. These are valid once a run has begun.

    def git_folders(self) -> list[Path]:
        """What `git status`, `diff` and `log` read outside the worktree."""
        folders = [self._repository.git_dir, *self._copy.submodules.git_folders()]
        stores = [folder / "objects" for folder in folders]
        for store in stores:
            with suppress(OSError):
                for line in os.fsdecode((store / "info/alternates").read_bytes()).splitlines():
                    alternate = (store / line).resolve()
                    if line and not line.startswith("#") and alternate not in stores:
                        stores.append(alternate)
                        folders.append(alternate)
        return folders

    def key_folders(self) -> list[Path]:
        """Where git-crypt and transcrypt keep keys, in the repository and its submodules."""
        git_dirs = [self._repository.git_dir, *self._copy.submodules.git_folders()]
        git_dirs += self._repository.git_dir.glob("worktrees/*")
        git_dirs += self._repository.git_dir.glob("modules/*")
        found = (git_dir / name for git_dir in git_dirs for name in _KEY_FOLDERS)
        return sorted({folder.resolve() for folder in found if folder.is_dir()})

    def included_paths(self) -> list[Path]:
        """What `.worktreeinclude` has brought."""
        return [self.path / os.fsdecode(path) for path in self._state.included]

    def git_variables(self) -> dict[str, str]:
        """With these, `git log -p` shows an encrypted file as it is stored, and needs no key."""
        return as_variables(filters.without_keys(self._repository.settings))

    # Runs

    async def begin_run(self, *, quiet: bool) -> str:
        """Save what people have changed, and return the commit that holds the files."""
        async with self._in_order(quiet=quiet, with_files=True) as at:
            await self._save(at, _BETWEEN_RUNS, quiet=quiet, note_ignored=True)
            await self._copy.begin_busy()
            self._state.run_may_write = True
            return at.files

    async def end_run(self, title: str, *, quiet: bool) -> str:
        """Save the run's changes, and return the commit that holds the files as it left them."""
        async with self._in_order(quiet=quiet, with_files=True) as at:
            state, period, base = self._state, self._copy.end_busy(), at.base
            is_merging = bool(self._merge_heads())
            after = await self._save(at, _subject(title) or "Save a run's changes", quiet=quiet)
            if is_merging or after != at.tip:
                base = await self._base_of(after, at.target) or base
            if state.run_ending_in(after) is None:
                state.runs = [*state.runs, EndedRun(after, base, period)][-_MAX_RUNS:]
            return after

    async def last_checkpoint(self) -> str:
        async with self._in_order(quiet=False, with_files=True) as at:
            return at.files

    async def checkpoint(self, message: str = "Save the worktree") -> str:
        """Save the files on the branch, and return its commit. It never starts the setup."""
        async with self._in_order(quiet=False, with_files=self._setup is None) as at:
            await self._save(at, message, quiet=False)
            return at.tip

    async def changed_files(self, since: str, until: str | None = None) -> list[str]:
        """Whole paths, up to the checkpoint `until` or to now. A rename gives both names.

        What a run has merged in from the base branch is left out.
        """
        if since == until:
            return []
        async with self._turn:
            ended = self._stored.load().run_ending_in(until)
            if ended:
                start, _ = await self._start_of_run(since, ended.base)
                return self._whole(await self._history.paths(start, ended.after))
        async with self._in_order(quiet=False) as at:
            until = until or await self._commit_files(at, "-")
            start, _ = await self._start_of_run(since, await self._base_after(until, at))
            return self._whole(await self._history.paths(start, until))

    async def commit_of(self, name: str) -> str:
        """Raises if the repository has lost it."""
        return await self._repository.commit_of(name)

    # The base branch

    async def base(self) -> str:
        """The base branch's commit on which the work sits."""
        async with self._in_order(quiet=False) as at:
            return at.base

    async def changes(self, *, quiet: bool) -> Changes:
        """Between runs the files are saved first, so that the branch holds just what is shown."""
        async with self._in_order(quiet=quiet) as at:
            if quiet or self._state.busy_since is None:
                await self._save(at, _BETWEEN_RUNS, quiet=quiet, recheck_ignored=True)
                tip = at.tip
            else:
                tip = await self._unsaved_tip(at)
            since, until, conflicts = await self._taking(tip, at)
            conflicts = sorted({*conflicts, *await self._unresolved(tip, at)})
            patch = await self._history.patch(since, until)
            return Changes(patch, await self._history.counts(since, until), _texts(conflicts))

    async def diff(self, since: str) -> str:
        return readable((await self.changes(quiet=False)).patch)

    async def conflicts(self) -> tuple[str, ...]:
        """The files in which a conflict has yet to be resolved."""
        if not StateFile(self._home).load().has_had_conflict:
            return ()
        async with self._in_order(quiet=False) as at:
            if not await self._unresolved(at.tip, at):
                return ()
            return _texts(await self._unresolved(await self._unsaved_tip(at), at))

    async def behind(self, *, fetch: bool = False) -> Behind:
        """It does not wait for other calls. A remote that does not answer is passed over."""
        state = StateFile(self._home).load()
        tip = (await self._repository.refs(self._ref)).get(self._ref)
        target = await self._target(state, tip)
        if fetch:
            with anyio.move_on_after(_QUICK_FETCH_S), suppress(WorktreeError):
                await self._repository.fetch_upstream(target)
            target = await self._target(state, tip)
        commits = await self._repository.count(target.commit, lacking_in=tip or target.commit)
        return Behind(target.name, commits)

    async def sync(self) -> Synced:
        """Merge the base branch in. A conflict is committed as it shows in the files."""
        repository, history = self._repository, self._history
        await repository.fetch_upstream(await self._target(StateFile(self._home).load(), None))
        async with self._in_order(quiet=True, with_files=True) as at:
            mark_used(self._home)
            name, target = at.target.name, at.target.commit
            commits = await repository.count(target, lacking_in=at.tip)
            before = await self._save(at, _BETWEEN_RUNS, quiet=True, note_ignored=True)
            if not await repository.contains(at.tip, target):
                await self._refuse_unresolved(at)
                if take := await self._find_take(at):
                    merge = await history.merge_after(take, at.tip, target)
                else:
                    merge = await history.merge(at.tip, target)
                tree = await self._with_conflicts_shown(merge, at.tip, target)
                merged = await self._private.commit(tree, [at.tip, target], f"Merge {name}")
                await self._advance(at, merged)
            files = _texts(await history.paths(before, at.tip))
            return Synced(name, commits, files, _texts(await self._unresolved(at.tip, at)))

    # Undo

    async def plan_undo(self, before: str, after: str | None, title: str) -> UndoPlan:
        """Work out how to take back the run between two checkpoints, or raise why not."""
        async with self._in_order(quiet=True, with_files=True) as at:
            mark_used(self._home)
            before = await self.commit_of(before)
            await self._save(at, _BETWEEN_RUNS, quiet=True, note_ignored=True)
            after = await self.commit_of(after) if after else await self._last_run(before, at.tip)
            start, mixed = await self._start_of_run(before, await self._base_after(after, at))
            if mixed:
                raise WorktreeError(
                    f"the run merged {at.target.name} and resolved a conflict in {some_of(mixed)}, "
                    "so its own changes cannot be told from the merge"
                )
            merge = await self._history.apply(after, start, onto=at.tip)
            if merge.conflicts:
                raise WorktreeError(
                    f"{some_of(merge.conflicts)} changed again after the run, in the same place, "
                    "and taking the run back would lose that change"
                )
            paths = await self._history.paths(at.tip, merge.tree)
            commit = at.tip
            if paths:
                message = _subject(f"{UNDO_SUBJECT}: {title}") + f"\n\nBack-to: {before}"
                commit = await self._private.commit(merge.tree, [at.tip], message)
                await self._refuse_to_overwrite(at.files, commit)
                if ended := self._state.run_ending_in(after):
                    self._state.undone = {commit: ended.period}
            return UndoPlan(commit, at.tip, tuple(self._whole(paths)))

    async def restore(self, commit: str, newest: str | None = None) -> str:
        """Give the files that differ between `newest` and `commit` their contents in `commit`.

        Returns the ref that keeps them as they were. A second call finishes one that was cut short.
        """
        repository, history = self._repository, self._history
        async with self._in_order(quiet=True, with_files=True) as at:
            commit = await self.commit_of(commit)
            await self._save(at, _BETWEEN_RUNS, quiet=True, note_ignored=True)
            if newest is None:
                newest, commit = at.tip, await self._on_base(commit, at)
            kept = own_ref(self._name, f"before-undo-{newest[:8]}")
            if not await repository.refs(kept):
                await repository.move({kept: newest})
            left_out = set(self._copy.left_out)
            is_planned = await repository.contains(commit, newest)
            if is_planned and at.tip == newest:
                await self._advance(at, commit)
            elif not (is_planned and await repository.contains(at.tip, commit)):
                entries = [entry.for_index() for entry in await history.entries(newest, commit)]
                tree = await history.edited(at.tip, entries)
                if tree != await self._private.tree_of(at.tip):
                    subject = f"{UNDO_SUBJECT}, back to {commit[:8]}"
                    await self._advance(at, await self._private.commit(tree, [at.tip], subject))
            await self._take_back_uncovered(commit, kept, left_out)
            await self._copy.report_left_out(again=True)
            return kept

    async def _take_back_uncovered(self, commit: str, kept: str, known: set[bytes]) -> None:
        """Delete the files that the undone run both wrote and ignored. `kept` gets them."""
        copy, period = self._copy, self._state.undone.get(commit)
        uncovered = {path for path, why in copy.left_out.items() if why is LeftOut.WAS_IGNORED}
        paths = await copy.written_in(period, uncovered - known) if period else []
        if paths:
            newest = await self.commit_of(kept)
            await self._repository.move({kept: await copy.commit_with(newest, paths, "Keep files")})
            await copy.delete(paths)
            for path in paths:
                del copy.left_out[path]

    async def _start_of_run(self, before: str, base: str | None) -> tuple[str, list[bytes]]:
        """`before`, with what the run merged in from the base branch, and the conflicts of that."""
        if base is None or await self._repository.contains(before, base):
            return before, []
        merge = await self._history.merge(before, base)
        return merge.tree, list(merge.conflicts)

    async def _base_after(self, after: str, at: _Position) -> str | None:
        """The newest commit of the base branch that a run ended with, if that can be told."""
        if ended := self._state.run_ending_in(after):
            return ended.base
        base = await self._base_of(after, at.target)
        if base == after:
            return None  # The base branch has since merged this very run.
        return base

    async def _last_run(self, before: str, tip: str) -> str:
        """Find the end of a run that has no record of it, such as one of 0.2.0's.

        That is the newest commit that is no person's, no merge, and not of a run that was undone.
        """
        layout = "--format=%H%x00%P%x00%ae%x00%(trailers:key=Back-to,valueonly,separator=)%x00%s"
        options = "--first-parent", "--no-commit-header", layout
        listed = await self._repository.run("rev-list", *options, tip, f"^{before}", "--")
        resume_at = ""
        for line in listed.split("\n")[:-1]:
            commit, parents, author, back_to, subject = line.split("\0")
            if not commit.startswith(resume_at):
                continue
            resume_at = back_to or subject.partition(f"{UNDO_SUBJECT}, back to ")[2]
            if (
                not resume_at
                and author == EMAIL
                and " " not in parents
                and subject != _BETWEEN_RUNS
            ):
                return commit
        return before

    async def _on_base(self, commit: str, at: _Position) -> str:
        """Going back to an older commit must not take the base branch's changes out."""
        if await self._repository.contains(commit, at.base):
            return commit
        merge = await self._history.merge(commit, at.base)
        if merge.conflicts:
            raise WorktreeError(f"{some_of(merge.conflicts)} would conflict with {at.target.name}")
        return await self._private.commit(merge.tree, [commit, at.base], "-")

    # Publishing

    async def publish(
        self, title: str, *, requested_by: Sequence[str] = (), quiet: bool = True
    ) -> Published:
        """Put the work in one commit, on a branch that is named after the first title.

        With nothing new it returns the last one again.
        """
        repository, published_ref = self._repository, own_ref(self._name, "published")
        if not title.strip():
            raise WorktreeError("a commit needs a title")
        async with self._in_order(quiet=quiet) as at:
            mark_used(self._home)
            state = self._state
            await self._save(at, _BETWEEN_RUNS, quiet=quiet, recheck_ignored=True)
            await self._refuse_unresolved(at)
            since, until, _ = await self._taking(at.tip, at)
            files = await self._history.counts(since, until)
            await self._refuse_clear_text(at, await self._history.paths(since, until))
            last = (await repository.refs(published_ref)).get(published_ref)
            if not files and (
                last is None or await self._history.has_all_of(at.target.commit, last)
            ):
                raise WorktreeError(f"there is no change that {at.target.name} lacks")
            commit = await self._commit_to_publish(at, last, _message(title, requested_by))
            async with repository.git.repository_turn:
                branch = state.published_branch = await self._readable_branch(title, last, commit)
                if at.tip not in state.published_from:
                    state.published_from = [*state.published_from, at.tip][-_MAX_PUBLISHED:]
                self._stored.store()
                await repository.move({published_ref: commit, f"refs/heads/{branch}": commit})
            await self._warn_of_unpushed(at)
            return Published(commit, branch, at.target.name, commit != last, files)

    async def _commit_to_publish(self, at: _Position, last: str | None, message: str) -> str:
        repository, target = self._repository, at.target.commit
        bases = await repository.merge_bases(at.tip, target)
        parents = [last] if last else []
        for base in bases or [at.base]:
            if last is None or not await repository.contains(last, base):
                parents.append(base)
        tree = await self._private.tree_of(at.tip)
        if last and parents == [last] and tree == await self._private.tree_of(last):
            commit = last
        else:
            commit = await self._private.commit(tree, parents, message, self._users_identity())
        if await repository.merge_bases(commit, target) != bases:
            # Merging this would start elsewhere than the diff does, and could change other files.
            shown = await self._history.merge(target, at.tip)
            if shown.conflicts or shown != await self._history.merge(target, commit):
                raise WorktreeError(
                    f"{at.target.name} has moved since the last publish; sync first"
                )
        return commit

    async def _readable_branch(self, title: str, last: str | None, commit: str) -> str:
        """The last one, unless a person has checked it out or moved it."""
        repository, branch = self._repository, self._state.published_branch
        if branch:
            ref = f"refs/heads/{branch}"
            found = (await repository.refs(ref)).get(ref)
            if found == commit:
                return branch
            if found in (None, last) and not await repository.checked_out_in(ref):
                return branch
        words = re.findall(r"[^\W_]+", unicodedata.normalize("NFC", title[:200]).lower())
        stem = await repository.branch_prefix() + ("-".join(words)[:48].strip("-") or "change")
        taken = await repository.refs(f"refs/heads/{stem}*", f"refs/remotes/*/{stem}*")
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        return next(name for name in names if not any(ref.endswith(f"/{name}") for ref in taken))

    def _users_identity(self) -> dict[str, str]:
        name, email = map(self._repository.settings.get, ("user.name", "user.email"))
        if not (name and email):
            return {}
        return {
            "GIT_AUTHOR_NAME": name,
            "GIT_AUTHOR_EMAIL": email,
            "GIT_COMMITTER_NAME": name,
            "GIT_COMMITTER_EMAIL": email,
        }

    async def _refuse_clear_text(self, at: _Position, paths: list[bytes]) -> None:
        """The base branch may have begun to encrypt a file after the session saved it."""
        if self._private.filters - {filters.LFS}:
            paths = list(
                set(await self._history.paths(at.base, at.tip, "--diff-filter=d")) & {*paths}
            )
            named = await self._private.filters_of(paths, at.tip)
            if bare := await staging.unprotected(self._private, paths, named, at.target.commit):
                raise WorktreeError(
                    f"{some_of(bare)} would miss the filter that {at.target.name} names; sync first"
                )

    async def _warn_of_unpushed(self, at: _Position) -> None:
        upstream = at.target.upstream
        if upstream and await self._repository.has(upstream):
            count = await self._repository.count(at.base, lacking_in=upstream)
            if count:
                self._copy.notify(
                    "worktree_base_not_pushed",
                    f"The checkout's {at.target.name} is not fully pushed. A push of this branch "
                    f"takes {count} of its commits along, which the diff does not show.",
                )

    async def _refuse_unresolved(self, at: _Position) -> None:
        if paths := await self._unresolved(at.tip, at):
            raise WorktreeError(f"the conflict in {some_of(paths)} must be resolved first")

    async def _unresolved(self, tip: str, at: _Position) -> list[bytes]:
        if tip == at.base:
            return []
        await self._repository.fetch_missing(at.base, tip)
        return await self._history.unresolved(at.base, tip, by_hand=self._state.has_merge_by_hand)

    async def _taking(self, tip: str, at: _Position) -> tuple[str, str, list[bytes]]:
        """The target before and after a merge of `tip`. If that conflicts: the work on its base."""
        merge = await self._history.merge(at.target.commit, tip)
        await self._repository.fetch_missing(at.target.commit, tip)
        if merge.conflicts:
            return at.base, tip, list(merge.conflicts)
        return at.target.commit, merge.tree, []

    # Forks and removal

    async def hand_over(self) -> tuple[str, State]:
        """What a fork begins with: the base commit, and the state."""
        async with self._in_order(quiet=False) as at:
            return at.base, self._state.for_fork()

    async def remove(self) -> None:
        """Save, and delete it. The branch stays unless it is empty.

        Raises, and deletes nothing, if work would be lost. Ignored files do not count as work.
        """
        async with self._turn:
            with self._explained():
                self._stored.load()
                if self._copy.exists():
                    at = await self._put_in_order(quiet=True, with_files=False)
                    await self._save(at, "Save the worktree before its removal", quiet=False)
                    if unsaved := await self._unsaved():
                        names = some_of(unsaved)
                        raise WorktreeError(f"{self.path} is kept, as no commit can hold {names}")
                await self._set_files_aside()
                if self._repository.git_dir.exists():
                    self._repository.unlist_worktree(self._name)
                    refs = await self._repository.refs(own_ref(self._name))
                    await self._repository.delete(refs | await self._branch_if_empty())
                await delete_folder(self._home)

    async def _branch_if_empty(self) -> dict[str, str]:
        """Its ref and commit, if the base branch has every commit on it but the merges."""
        repository = self._repository
        for tip in (await repository.refs(self._ref)).values():
            start = (await repository.refs(own_ref(self._name, "base"))).values()
            target = await self._target(self._state, next(iter(start), None))
            if target.commit and not await repository.checked_out_in(self._ref):
                own = "rev-list", "-1", "--no-merges", tip, f"^{target.commit}", "--"
                if not await repository.run(*own):
                    return {self._ref: tip}
        return {}

    async def remove_if_idle(self, idle_s: float) -> bool:
        """Delete it with its branch, if it is unused and nothing would be lost."""
        repository = self._repository
        async with self._turn:
            with self._explained():
                if not self._home.exists() or time.time() - last_used(self._home) < idle_s:
                    return False
                mark_used(self._home)  # One that is kept is not looked at again so soon.
                self._stored.load()
                at = await self._put_in_order(quiet=True, with_files=False)
                await self._save(at, _BETWEEN_RUNS, quiet=True, note_ignored=True)
                self._stored.store()
                if not await self._history.has_all_of(at.target.commit, at.tip):
                    return False
                if self._copy.exists() and (
                    await self._unsaved() or await self._copy.has_a_persons_file()
                ):
                    return False
                if await repository.checked_out_in(self._ref) not in ("", str(self.path)):
                    return False
                await self._set_files_aside()
                repository.unlist_worktree(self._name)
                # What an undo has replaced must stay within reach.
                undos = own_ref(self._name, "before-undo-*")
                kept = await repository.refs(f"--no-merged={at.target.commit}", undos)
                refs = await repository.refs(own_ref(self._name))
                refs = {ref: commit for ref, commit in refs.items() if ref not in kept}
                await repository.delete({**refs, self._ref: at.tip})
                (self._home / "about").unlink()
                for name in ("removed", "git", "modules"):
                    await delete_folder(self._home / name)
                if (self._home / "id").exists():  # Other hosts take a missing home for a lost one.
                    (self._home / "state").unlink()
                else:
                    await delete_folder(self._home)
                return True

    async def _unsaved(self) -> list[bytes]:
        left_out = [p for p, why in self._copy.left_out.items() if why is not LeftOut.WAS_IGNORED]
        return list({*left_out, *await staging.unsaved(self._private, self._state)})

    async def _set_files_aside(self) -> None:
        """At once, or a crash would leave what looks like a deletion of half the files."""
        if self.path.exists():
            await delete_folder(self._home / "removed")
            self.path.rename(self._home / "removed")

    # Saving the files, moving the tip, and letting the files follow

    async def _save(
        self,
        at: _Position,
        message: str,
        *,
        quiet: bool,
        note_ignored: bool = False,
        recheck_ignored: bool = False,
    ) -> str:
        """Returns the commit of the files as they were found. The tip may have more than that."""
        if message == _BETWEEN_RUNS and self._state.run_may_write:
            message = _AFTER_RUN
        saved = await self._commit_files(at, message, note_ignored, recheck_ignored)
        tip = await self._with_files(at, saved)
        tip, is_taken = await self._with_take(at, tip)
        if (tip, saved) != (at.tip, at.files):
            await self._move(at, tip, saved)
        if quiet:
            self._state.run_may_write = False
        if is_taken is not False:
            self._state.looked_at = at.target.commit
        if is_taken:
            text = f"{at.target.name} has taken this session's work, which goes on from there."
            self._copy.notify("worktree_work_taken", text)
        if self._copy.exists():
            self._state.attributes_changed = False
            await self._copy.report_left_out()
            if quiet and at.files != at.tip:
                await self._follow_if_safe(at)
        return saved

    async def _unsaved_tip(self, at: _Position) -> str:
        """What `_save` would make the tip."""
        tip = await self._with_files(at, await self._commit_files(at, "-", recheck_ignored=True))
        return (await self._with_take(at, tip))[0]

    async def _commit_files(
        self, at: _Position, message: str, note_ignored: bool = False, recheck_ignored: bool = False
    ) -> str:
        if not self._copy.exists():
            return at.files
        tree = await self._copy.stage(
            at.files,
            at.base,
            at.target.commit,
            note_ignored=note_ignored,
            recheck_ignored=recheck_ignored,
        )
        parents = [at.files, *self._merge_heads()]
        if tree is None and len(parents) == 1:
            return at.files
        return await self._private.commit(tree or f"{at.files}^{{tree}}", parents, message)

    def _merge_heads(self) -> list[str]:
        """Somebody's `git merge` in the worktree has stopped at a conflict. A save concludes it."""
        with suppress(FileNotFoundError):
            return (self._repository.entry(self._name) / "MERGE_HEAD").read_text().split()
        return []

    async def _with_files(self, at: _Position, saved: str) -> str:
        """The tip with the saved changes. Somebody may have moved the branch from elsewhere."""
        if saved == at.files:
            return at.tip
        if at.tip == at.files:
            return saved
        merge = await self._history.apply(at.files, at.tip, onto=saved)
        tree = await self._with_conflicts_shown(merge, saved, at.tip)
        parents = [at.tip]
        if await self._repository.contains(at.tip, at.files):  # Or else it has been rewritten.
            parents.append(saved)
        return await self._private.commit(tree, parents, "Merge the worktree's changes")

    async def _with_conflicts_shown(self, merge: Merge, ours: str, theirs: str) -> str:
        if merge.conflicts:
            self._state.has_had_conflict = True
            self._stored.store()
        return await self._history.with_conflicts_shown(merge, ours, theirs)

    async def _find_take(self, at: _Position) -> Take | None:
        state, target = self._state, at.target.commit
        if target in (at.base, state.looked_at):
            return None
        return await self._history.find_take(
            at.tip, target, looked_at=state.looked_at, published=state.published_from
        )

    async def _with_take(self, at: _Position, tip: str) -> tuple[str, bool | None]:
        """Merge in the commit that took the work, or the next take would conflict with it.

        Also returns whether that worked, or `None` if there is none. A conflict waits for a sync.
        """
        take = await self._find_take(at)
        if take is None:
            return tip, None
        merge = await self._history.merge_after(take, tip, take.arrival)
        if merge.conflicts:
            return tip, False
        subject = f"Merge {at.target.name}, which has taken the work"
        return await self._private.commit(merge.tree, [tip, take.arrival], subject), True

    async def _move(self, at: _Position, tip: str, files: str) -> None:
        is_merged = self._merge_heads()
        if is_merged:
            self._state.has_merge_by_hand = self._state.has_had_conflict = True
            self._stored.store()
        refs = {self._ref: tip, self._files_ref: files}
        await self._repository.move(refs, expected={self._ref: at.tip})
        if is_merged:
            for name in ("MERGE_HEAD", "MERGE_MSG", "MERGE_MODE"):
                (self._repository.entry(self._name) / name).unlink(missing_ok=True)
        if files != at.files:
            await self._copy.share_index()
            self._private.holds(files)
        if is_merged or tip != files or files == at.files:
            at.base = self._state.base = await self._base_of(tip, at.target) or at.base
        at.tip, at.files = tip, files

    async def _advance(self, at: _Position, commit: str) -> None:
        """Move the tip and the files to a commit of ours."""
        await self._refuse_to_overwrite(at.files, commit)
        await self._move(at, commit, at.files)
        await self._follow(at, commit)
        await self._save(at, "Apply changed rules for files", quiet=True, recheck_ignored=True)

    async def _refuse_to_overwrite(self, files: str, commit: str) -> None:
        if paths := await self._copy.in_the_way(files, commit):
            raise WorktreeError(
                f"that would overwrite {some_of(paths)}, which no commit holds; move it away"
            )

    async def _follow_if_safe(self, at: _Position) -> None:
        if paths := await self._copy.in_the_way(at.files, at.tip):
            text = f"The files lag behind {self.branch} until {some_of(paths)} is out of the way."
            self._copy.notify("worktree_behind_branch", text)
        else:
            await self._follow(at, at.tip)

    async def _follow(self, at: _Position, commit: str) -> None:
        self._state.switching_to = commit
        self._stored.store()
        await self._copy.switch(at.files, commit, at.base)
        await self._repository.move({self._files_ref: commit})
        at.files, self._state.switching_to = commit, None
        self._stored.store()

    async def _finish_switch(self, at: _Position, commit: str) -> None:
        """A file that is in neither commit is half written, or a person has edited it since."""
        if paths := await self._copy.in_the_way(at.files, commit):
            kept = await self._copy.commit_with(at.files, paths, "Keep files")
            ref = own_ref(self._name, f"before-undo-{kept[:8]}")
            await self._repository.move({ref: kept})
            text = f"A change that was cut short has been finished. {ref} keeps {some_of(paths)}."
            self._copy.notify("worktree_files_replaced", text)
        await self._follow(at, commit)

    # Putting it in order

    @asynccontextmanager
    async def _in_order(self, *, quiet: bool, with_files: bool = False) -> AsyncIterator[_Position]:
        """`with_files` creates the files if there are none, which runs the setup."""
        async with self._turn:
            with self._explained():
                self._stored.load()
                at = await self._put_in_order(quiet=quiet, with_files=with_files)
                try:
                    yield at
                finally:
                    self._stored.store()

    async def _put_in_order(self, *, quiet: bool, with_files: bool) -> _Position:
        copy, private, repository, state = self._copy, self._private, self._repository, self._state
        if not (self._home / "about").exists():
            raise WorktreeError(f"the worktree {self.path} has been removed")
        settings = await repository.read_settings()
        if not private.exists():
            private.configure(settings)
        is_configured = private.is_configured(settings)
        private.drop_stale_lock()
        # No command of the agent's has outlived the upgrade from 0.2.0.
        quiet = quiet or state.base_branch is None
        if self.path.is_symlink():
            self.path.unlink()
        at = await self._position()
        was_listed = repository.lists(self._name, self.path)
        if not was_listed and (with_files or copy.exists()):
            await repository.list_worktree(self._name, self.path, self._ref)
        if not copy.exists():
            if not is_configured:
                private.configure(settings)
            if with_files:
                await self._create_files(at)
            return at
        if state.switching_to:  # It began in a quiet time, and no run has begun since.
            await self._finish_switch(at, state.switching_to)
        if quiet and (state.to_convert or not is_configured):
            await copy.configure(at.files, at.base)
        if not was_listed:
            await private.load(at.files)
            await copy.share_index()
        point_to(repository.entry(self._name), self.path)
        return at

    async def _create_files(self, at: _Position) -> None:
        setup = partial(self._run_setup, self._setup) if self._setup else None
        await self._copy.create(at.base, at.tip, self._ref, setup)
        await self._repository.move({self._files_ref: at.tip})
        at.files, self._state.is_being_created = at.tip, False
        self._stored.store()

    async def _run_setup(self, setup: SetUp) -> None:
        self.prepare_cwd()
        await setup(self.cwd)

    async def _position(self) -> _Position:
        repository, state = self._repository, self._state
        start_ref = own_ref(self._name, "base")
        refs = await repository.refs(self._ref, self._files_ref, start_ref)
        if state.base_branch is None:
            state.base_branch = await self._checkout.branch(repository.git)
        if len(refs) < 3:
            refs = await self._restore_refs(refs, start_ref)
        tip, files = refs[self._ref], refs[self._files_ref]
        if files != tip and not state.switching_to:
            # After a commit, a merge or a rebase inside the worktree, the files stem from that.
            head = await repository.last_head(self._name)
            is_known = head is not None and await repository.has(head)
            if head and is_known and (head == tip or not await repository.contains(files, head)):
                files = head
                await repository.move({self._files_ref: files})
        target = await self._target(state, refs[start_ref])
        state.base = await self._base_of(tip, target) or refs[start_ref]
        return _Position(tip, files, target, state.base)

    async def _restore_refs(self, refs: dict[str, str], start_ref: str) -> dict[str, str]:
        """A worktree from 0.2.0 lacks one, a person may delete one, and a fresh clone has none."""
        repository, state = self._repository, self._state
        files = refs.get(self._files_ref)
        for commit in (self._private.held(), refs.get(self._ref), refs.get(start_ref), state.base):
            if files is None and commit and await repository.has(commit):
                files = commit
        files = files or await self._checkout.head(repository.git)
        if files is None:
            raise WorktreeError(f"{repository.git_dir} no longer has the branch {self.branch}")
        if not refs:
            self._private.drop_index()
            state.runs, state.published_from, state.switching_to = [], [], None
            text = f"The repository has lost {self.branch}. It begins again, with the same files."
            self._copy.notify("worktree_branch_lost", text)
        missing = dict.fromkeys({self._ref, self._files_ref, start_ref} - refs.keys(), files)
        await repository.move(missing, expected=dict.fromkeys(missing, ""))
        return refs | missing

    async def _target(self, state: State, fallback: str | None) -> BaseBranch:
        """Without a base branch, or once that is deleted, it is wherever the checkout is."""
        repository, git = self._repository, self._repository.git
        found = await repository.base_branch(state.base_branch or "")
        found = found or await repository.base_branch(await self._checkout.branch(git))
        return found or BaseBranch("HEAD", await self._checkout.head(git) or fallback or "")

    async def _base_of(self, commit: str, target: BaseBranch) -> str | None:
        if commit == target.commit:
            return commit
        return next(iter(await self._repository.merge_bases(commit, target.commit)), None)

    def _whole(self, paths: list[bytes]) -> list[str]:
        return [readable(os.fsencode(self.path) + b"/" + path) for path in paths]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise WorktreeError(f"cannot use the worktree {self.path}: {error}") from error


def _texts(paths: Sequence[bytes]) -> tuple[str, ...]:
    return tuple(map(readable, paths))


def _one_line(text: str) -> str:
    """Control characters would reach the terminal of whoever reads the log."""
    return " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text).split())


def _subject(text: str) -> str:
    line = _one_line(text[:1000])
    if len(line) > _SUBJECT_CHARS:
        return line[: _SUBJECT_CHARS - 1].rstrip() + "…"
    return line


def _message(title: str, requested_by: Sequence[str]) -> str:
    names = dict.fromkeys(filter(None, map(_one_line, requested_by)))
    trailers = "\n".join(f"Requested-by: {name}" for name in names)
    return f"{_one_line(title)}\n\n{trailers}".strip()
