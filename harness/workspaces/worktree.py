"""One session's worktree, and the calls that a session makes on it.

Nothing is measured from a remembered starting point. The diff is the result of merging the
session's branch into the base branch, which is what taking the work does. An undo is a merge too.
`branch.py` explains how the branch and the files are kept in step.
"""

import os
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path

import anyio
from msgspec import Struct

from harness.workspaces import filters, publishing, staging
from harness.workspaces.branch import BETWEEN_RUNS, NEW_RULES, Branch, Position, own_ref
from harness.workspaces.git import EMAIL, WorktreeError, as_variables, one_line, readable, some_of
from harness.workspaces.history import UNDO_SUBJECT, FileChange
from harness.workspaces.publishing import Published
from harness.workspaces.staging import LeftOut
from harness.workspaces.state import EndedRun, State, StateFile
from harness.workspaces.working_copy import (
    WorktreeNotice,
    delete_folder,
    last_used,
    mark_used,
)

SetUp = Callable[[Path], Awaitable[None]]
"""Readies a new worktree, given its working folder."""

_NO_RUNS = (BETWEEN_RUNS, NEW_RULES, "Save the worktree")
_SUBJECT_CHARS = 72
_MAX_RUNS = 50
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
    review: Behind | None = None
    """What came from the published branch. After a conflict with that, the base has to wait."""


class UndoPlan(Struct, frozen=True):
    """`restore(commit, newest)` carries it out."""

    commit: str
    newest: str
    files: tuple[str, ...]


class Worktree:
    """Its calls take turns. Each first brings back whatever somebody has deleted by hand.

    `quiet` says that nothing of the agent's can be writing. Only then are files written, since a
    command could swap a folder for a link while git writes there, outside any sandbox. `sync`,
    `plan_undo` and `restore` are for such a time only.
    """

    def __init__(self, branch: Branch) -> None:
        self.path = branch.copy.path
        self.cwd = branch.cwd
        self.branch = branch.ref.removeprefix("refs/heads/")
        self._branch = branch
        self._copy = branch.copy
        self._private = branch.copy.private
        self._history = branch.copy.history
        self._repository = branch.repository

    @property
    def _state(self) -> State:
        return self._branch.state

    def take_notices(self) -> list[WorktreeNotice]:
        notices, self._copy.notices = self._copy.notices, []
        return notices

    def prepare_cwd(self) -> None:
        self._branch.prepare_cwd()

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

    async def prepare_hooks_folder(self) -> Path | None:
        """The folder in the worktree whose programs a person's git commands there would run.

        It is made if it is missing, since a sandbox can protect only what exists.
        """
        setting = self._repository.settings.get("core.hookspath", "")
        folder = Path(os.path.normpath(self.path / os.path.expanduser(setting)))
        if self.path not in folder.parents:
            return None
        return await anyio.to_thread.run_sync(_make_hooks_folder, folder)

    def included_paths(self) -> list[Path]:
        """What `.worktreeinclude` has brought, and the setup's copies of that."""
        return [self.path / os.fsdecode(path) for path in self._state.included]

    def git_variables(self) -> dict[str, str]:
        """With these, `git log -p` shows an encrypted file as it is stored, and needs no key."""
        return as_variables(filters.without_keys(self._repository.settings))

    # Runs

    async def begin_run(self, *, quiet: bool) -> str:
        """Save what people have changed, and return the commit that holds the files."""
        async with self._branch.in_order(quiet=quiet, with_files=True) as at:
            await self._branch.save(at, BETWEEN_RUNS, quiet=quiet, note_ignored=True)
            await self._copy.begin_busy()
            self._state.run_may_write = True
            return at.files

    async def end_run(self, title: str, *, quiet: bool) -> str:
        """Save the run's changes, and return the commit that holds the files as it left them."""
        async with self._branch.in_order(quiet=quiet, with_files=True) as at:
            state, period, base = self._state, self._copy.end_busy(), at.base
            is_merging = bool(self._branch.merge_heads())
            after = await self._branch.save(
                at, _subject(title) or "Save a run's changes", quiet=quiet
            )
            if is_merging or after != at.tip:
                base = await self._branch.base_of(after, at.target) or base
            if state.run_ending_in(after) is None:
                state.runs = [*state.runs, EndedRun(after, base, period)][-_MAX_RUNS:]
            return after

    async def last_checkpoint(self) -> str:
        async with self._branch.in_order(quiet=False, with_files=True) as at:
            return at.files

    async def checkpoint(self, message: str = "Save the worktree") -> str:
        """Save the files on the branch, and return its commit. It never starts the setup."""
        async with self._branch.in_order(quiet=False, with_files=self._branch.setup is None) as at:
            await self._branch.save(at, message, quiet=False)
            return at.tip

    async def changed_files(self, since: str, until: str | None = None) -> list[str]:
        """Whole paths, up to the checkpoint `until` or to now. A rename gives both names.

        What a run has merged in from the base branch is left out.
        """
        if since == until:
            return []
        async with self._branch.turn:
            ended = self._branch.stored.load().run_ending_in(until)
            if ended:
                start, _ = await self._start_of_run(since, ended.base)
                return self._whole(await self._history.paths(start, ended.after))
        async with self._branch.in_order(quiet=False) as at:
            until = until or await self._branch.commit_files(at, "-")
            start, _ = await self._start_of_run(since, await self._base_after(until, at))
            return self._whole(await self._history.paths(start, until))

    async def commit_of(self, name: str) -> str:
        """Raises if the repository has lost it."""
        return await self._repository.commit_of(name)

    # The base branch

    async def base(self) -> str:
        """The base branch's commit on which the work sits."""
        async with self._branch.in_order(quiet=False) as at:
            return at.base

    async def changes(self, *, quiet: bool) -> Changes:
        """Between runs the files are saved first, so that the branch holds just what is shown."""
        async with self._branch.in_order(quiet=quiet) as at:
            if quiet or self._state.busy_since is None:
                await self._branch.save(at, BETWEEN_RUNS, quiet=quiet, recheck_ignored=True)
                tip = at.tip
            else:
                tip = await self._branch.unsaved_tip(at)
            since, until, conflicts = await self._branch.taking(tip, at)
            conflicts = sorted({*conflicts, *await self._branch.unresolved(tip, at)})
            patch = await self._history.patch(since, until)
            return Changes(patch, await self._history.counts(since, until), _texts(conflicts))

    async def conflicts(self) -> tuple[str, ...]:
        """The files in which a conflict has yet to be resolved."""
        if not StateFile(self._branch.home).load().has_had_conflict:
            return ()
        async with self._branch.in_order(quiet=False) as at:
            if not await self._branch.unresolved(at.tip, at):
                return ()
            return _texts(await self._branch.unresolved(await self._branch.unsaved_tip(at), at))

    async def behind(self, *, fetch: bool = False) -> Behind:
        """It does not wait for other calls. A remote that does not answer is passed over."""
        state = StateFile(self._branch.home).load()
        tip = (await self._repository.refs(self._branch.ref)).get(self._branch.ref)
        target = await self._branch.target(state, tip)
        if fetch:
            with anyio.move_on_after(_QUICK_FETCH_S), suppress(WorktreeError):
                await self._repository.fetch_upstream(target)
            target = await self._branch.target(state, tip)
        commits = await self._repository.count(target.commit, lacking_in=tip or target.commit)
        return Behind(target.name, commits)

    async def sync(self) -> Synced:
        """Merge in reviewers' commits, and then the base branch.

        A conflict is committed as it shows in the files.
        """
        repository, history = self._repository, self._history
        await repository.fetch_upstream(
            await self._branch.target(StateFile(self._branch.home).load(), None)
        )
        async with self._branch.in_order(quiet=True, with_files=True) as at:
            mark_used(self._branch.home)
            name, target = at.target.name, at.target.commit
            commits = await repository.count(target, lacking_in=at.tip)
            before = await self._branch.save(at, BETWEEN_RUNS, quiet=True, note_ignored=True)
            review = await self._merge_review(at)
            if review and await self._branch.unresolved(at.tip, at):
                commits = 0
            elif not await repository.contains(at.tip, target):
                await self._branch.refuse_unresolved(at)
                if take := await self._branch.find_take(at):
                    await self._branch.end_review()
                    merge = await history.merge_after(take, at.tip, target)
                else:
                    merge = await history.merge(at.tip, target)
                tree = await self._branch.with_conflicts_shown(merge, at.tip, target)
                merged = await self._private.commit(tree, [at.tip, target], f"Merge {name}")
                await self._branch.advance(at, merged)
            files = _texts(await history.paths(before, at.tip))
            conflicts = _texts(await self._branch.unresolved(at.tip, at))
            return Synced(name, commits, files, conflicts, review)

    async def _merge_review(self, at: Position) -> Behind | None:
        await publishing.fetch_review(self._branch, at)
        review = await publishing.open_review(self._branch, at)
        commits = await publishing.reviewers_commits(self._branch, at, review) if review else 0
        if not (review and commits):
            return None
        await self._branch.refuse_unresolved(at)
        # The files stem from what was published, although the session's commits do not.
        ours = await self._private.commit(f"{at.tip}^{{tree}}", [at.tip, review.last], "-")
        merge = await self._history.merge(ours, review.commit)
        tree = await self._branch.with_conflicts_shown(merge, at.tip, review.commit)
        merged = await self._private.commit(tree, [at.tip, review.commit], f"Merge {review.name}")
        await self._branch.advance(at, merged)
        return Behind(review.name, commits)

    # Undo

    async def plan_undo(self, before: str, after: str | None, title: str) -> UndoPlan:
        """Work out how to take back the run between two checkpoints, or raise why not."""
        async with self._branch.in_order(quiet=True, with_files=True) as at:
            mark_used(self._branch.home)
            before = await self.commit_of(before)
            await self._branch.save(at, BETWEEN_RUNS, quiet=True, note_ignored=True)
            after = await self.commit_of(after) if after else await self._last_run(before, at.tip)
            start, mixed = await self._start_of_run(before, await self._base_after(after, at))
            if mixed:
                raise WorktreeError(
                    f"the run merged {at.target.name} and resolved a conflict in {some_of(mixed)}, "
                    "so its own changes cannot be told from the merge"
                )
            merge = await self._history.apply(after, start, onto=at.tip)
            if synced := await self._merged_since(after, at.tip, merge.conflicts):
                raise WorktreeError(
                    f"a sync or a merge after the run changed {some_of(synced)} in the same place, "
                    "and taking the run back would lose that; ask the agent to change it instead"
                )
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
                await self._branch.refuse_unsafe_switch(at.files, commit)
                if ended := self._state.run_ending_in(after):
                    self._state.undone = {commit: ended.period}
            return UndoPlan(commit, at.tip, tuple(self._whole(paths)))

    async def restore(self, commit: str, newest: str | None = None) -> str:
        """Give the files that differ between `newest` and `commit` their contents in `commit`.

        Returns the ref that keeps them as they were. A second call finishes one that was cut short.
        """
        repository, history = self._repository, self._history
        async with self._branch.in_order(quiet=True, with_files=True) as at:
            commit = await self.commit_of(commit)
            await self._branch.save(at, BETWEEN_RUNS, quiet=True, note_ignored=True)
            if newest is None:
                newest, commit = at.tip, await self._on_base(commit, at)
            kept = own_ref(self._branch.name, f"before-undo-{newest[:8]}")
            if not await repository.refs(kept):
                await repository.move({kept: newest})
            left_out = set(self._copy.left_out)
            is_planned = await repository.contains(commit, newest)
            if is_planned and at.tip == newest:
                await self._branch.advance(at, commit)
            elif not (is_planned and await repository.contains(at.tip, commit)):
                entries = [entry.for_index() for entry in await history.entries(newest, commit)]
                tree = await history.edited(at.tip, entries)
                if tree != await self._private.tree_of(at.tip):
                    subject = f"{UNDO_SUBJECT}, back to {commit[:8]}"
                    await self._branch.advance(
                        at, await self._private.commit(tree, [at.tip], subject)
                    )
            await self._take_back_uncovered(commit, kept, left_out)
            await self._copy.report_left_out(again=True)
            return kept

    async def _merged_since(self, commit: str, tip: str, paths: Collection[bytes]) -> set[bytes]:
        """Those of the paths that the branch's latest merges have changed."""
        found: set[bytes] = set()
        if paths:
            arguments = "rev-list", "--first-parent", "--merges", "-20", tip, f"^{commit}", "--"
            for merge in (await self._repository.run(*arguments)).split():
                found.update(await self._history.paths(f"{merge}^", merge))
        return found.intersection(paths)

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

    async def _base_after(self, after: str, at: Position) -> str | None:
        """The newest commit of the base branch that a run ended with, if that can be told."""
        if ended := self._state.run_ending_in(after):
            return ended.base
        base = await self._branch.base_of(after, at.target)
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
                and not subject.startswith(_NO_RUNS)
            ):
                return commit
        return before

    async def _on_base(self, commit: str, at: Position) -> str:
        """Going back to an older commit must not take the base branch's changes out."""
        if await self._repository.contains(commit, at.base):
            return commit
        merge = await self._history.merge(commit, at.base)
        if merge.conflicts:
            raise WorktreeError(f"{some_of(merge.conflicts)} would conflict with {at.target.name}")
        return await self._private.commit(merge.tree, [commit, at.base], "-")

    # Publishing

    async def refuse_agents_programs(self) -> None:
        """Raises if a `git push` in the checkout could run a file that the agent can write."""
        with self._branch.explained():
            await self._repository.refuse_agents_programs()

    async def publish(
        self, title: str, *, requested_by: Sequence[str] = (), quiet: bool = True
    ) -> Published:
        """Put the work in one commit, on a branch that is named after the first title.

        With nothing new it returns the last one again.
        """
        if not title.strip():
            raise WorktreeError("a commit needs a title")
        if StateFile(self._branch.home).load().published_branch:
            await self.behind(fetch=True)  # The last publish may have been merged since.
        async with self._branch.in_order(quiet=quiet) as at:
            mark_used(self._branch.home)
            await self._branch.save(at, BETWEEN_RUNS, quiet=quiet, recheck_ignored=True)
            with anyio.move_on_after(_QUICK_FETCH_S), suppress(WorktreeError):
                await publishing.fetch_review(self._branch, at)
            return await publishing.publish(self._branch, at, title, requested_by)

    # Forks and removal

    async def hand_over(self) -> tuple[str, State]:
        """What a fork begins with: the base commit, and the state."""
        async with self._branch.in_order(quiet=False) as at:
            return at.base, self._state.for_fork()

    async def remove(self) -> None:
        """Save, and delete it. The branch stays unless it is empty.

        Raises, and deletes nothing, if work or a person's ignored file would be lost.
        """
        async with self._branch.turn:
            with self._branch.explained():
                self._branch.stored.load()
                if self._copy.exists():
                    at = await self._branch.put_in_order(quiet=True, with_files=False)
                    subject = "Save the worktree before its removal"
                    await self._branch.save(at, subject, quiet=False, note_ignored=True)
                    if unsaved := await self._unsaved():
                        names = some_of(unsaved)
                        raise WorktreeError(f"{self.path} is kept, as no commit can hold {names}")
                await self._set_files_aside()
                if self._repository.git_dir.exists():
                    self._repository.unlist_worktree(self._branch.name)
                    refs = await self._repository.refs(own_ref(self._branch.name))
                    await self._repository.delete(refs | await self._branch_if_empty())
                await delete_folder(self._branch.home)

    async def _branch_if_empty(self) -> dict[str, str]:
        """Its ref and commit, if the base branch has every commit on it but the merges."""
        repository = self._repository
        for tip in (await repository.refs(self._branch.ref)).values():
            start = (await repository.refs(own_ref(self._branch.name, "base"))).values()
            target = await self._branch.target(self._state, next(iter(start), None))
            if target.commit and not await repository.checked_out_in(self._branch.ref):
                own = "rev-list", "-1", "--no-merges", tip, f"^{target.commit}", "--"
                if not await repository.run(*own):
                    return {self._branch.ref: tip}
        return {}

    async def remove_if_idle(self, idle_s: float) -> bool:
        """Delete it with its branch, if it is unused and nothing would be lost."""
        repository = self._repository
        async with self._branch.turn:
            with self._branch.explained():
                if (
                    not self._branch.home.exists()
                    or time.time() - last_used(self._branch.home) < idle_s
                ):
                    return False
                mark_used(self._branch.home)  # One that is kept is not looked at again so soon.
                self._branch.stored.load()
                at = await self._branch.put_in_order(quiet=True, with_files=False)
                await self._branch.save(at, BETWEEN_RUNS, quiet=True, note_ignored=True)
                await self._branch.stored.store()
                if not await self._history.has_all_of(at.target.commit, at.tip):
                    return False
                if self._copy.exists() and await self._unsaved():
                    return False
                if await repository.checked_out_in(self._branch.ref) not in ("", str(self.path)):
                    return False
                await self._set_files_aside()
                repository.unlist_worktree(self._branch.name)
                # What an undo has replaced must stay within reach.
                undos = own_ref(self._branch.name, "before-undo-*")
                kept = await repository.refs(f"--no-merged={at.target.commit}", undos)
                refs = await repository.refs(own_ref(self._branch.name))
                refs = {ref: commit for ref, commit in refs.items() if ref not in kept}
                await repository.delete({**refs, self._branch.ref: at.tip})
                (self._branch.home / "about").unlink()
                for name in ("removed", "git", "modules", "setup"):
                    await delete_folder(self._branch.home / name)
                # Other hosts take a missing home for a lost one.
                if (self._branch.home / "id").exists():
                    (self._branch.home / "state").unlink()
                else:
                    await delete_folder(self._branch.home)
                return True

    async def _unsaved(self) -> list[bytes]:
        """What a removal would lose. The ignored files must have been noted."""
        left_out = [p for p, why in self._copy.left_out.items() if why is not LeftOut.WAS_IGNORED]
        work = list({*left_out, *await staging.unsaved(self._private, self._state)})
        return work or await self._copy.persons_files()

    async def _set_files_aside(self) -> None:
        """At once, or a crash would leave what looks like a deletion of half the files."""
        if self.path.exists():
            await delete_folder(self._branch.home / "removed")
            self.path.rename(self._branch.home / "removed")

    def _whole(self, paths: list[bytes]) -> list[str]:
        folder = os.fsencode(self.path) + b"/"
        return [readable(folder + path) for path in paths]


def _make_hooks_folder(folder: Path) -> Path | None:
    if os.path.realpath(folder) != str(folder):
        return None
    if folder.name == "_":
        folder = folder.parent  # Husky's hooks there only start the scripts beside it.
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def _texts(paths: Sequence[bytes]) -> tuple[str, ...]:
    return tuple(map(readable, paths))


def _subject(text: str) -> str:
    line = one_line(text[:1000])
    if len(line) > _SUBJECT_CHARS:
        return line[: _SUBJECT_CHARS - 1].rstrip() + "…"
    return line
