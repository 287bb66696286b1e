"""Keeps a session's branch and its worktree's files in step.

Three commits describe them. The *tip* is the branch's commit, which Midturn only moves forward.
*Files* is the commit that the worktree's files were last saved as or written from. The *target*
is the base branch's commit.

Every change follows one order: save the files, move the tip, and let the files follow the tip. So
an undo, a sync and a commit that a person puts on the branch all reach the files in the same way,
and a crash between two steps leaves only the last one to do.
"""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anyio

from harness.workspaces.git import WorktreeError, some_of
from harness.workspaces.history import Merge, Take
from harness.workspaces.repository import BaseBranch, Checkout, Repository, point_to
from harness.workspaces.state import State, StateFile
from harness.workspaces.working_copy import WorkingCopy

BETWEEN_RUNS = "Save changes made between runs"
NEW_RULES = "Apply changed rules for files"

_AFTER_RUN = "Save what a run has left unfinished"


@dataclass
class Position:
    tip: str
    files: str
    target: BaseBranch
    base: str
    """The newest commit that the tip and the target share."""


def own_ref(name: str, kind: str = "") -> str:
    """The one of kind `base` marks where the branch began, for as long as a session has it."""
    return f"refs/midturn/{name}/{kind}"


class Branch:
    """A caller enters `in_order`, and passes the position that it gets to the other methods."""

    def __init__(
        self,
        home: Path,
        name: str,
        branch: str,
        checkout: Checkout,
        repository: Repository,
        turn: anyio.Lock,
        setup: Callable[[Path], Awaitable[None]] | None,
    ) -> None:
        self.stored = StateFile(home)
        self.copy = WorkingCopy(home, name, checkout, repository, self.stored)
        self.cwd = self.copy.path / checkout.subfolder
        self.ref = f"refs/heads/{branch}"
        self.home = home
        self.name = name
        self.repository = repository
        self.turn = turn
        self.setup = setup
        self._path = self.copy.path
        self._short_name = branch
        self._private = self.copy.private
        self._history = self.copy.history
        self._files_ref = own_ref(name, "files")
        self._checkout = checkout

    @property
    def state(self) -> State:
        return self.stored.now

    def prepare_cwd(self) -> None:
        """A sandbox lets the agent write wherever its folder leads, so that must be no link."""
        if os.path.realpath(self.cwd) != str(self.cwd):
            raise WorktreeError(f"{self.cwd} leads through a symbolic link; undo or remove that")
        with self.explained():
            self.cwd.mkdir(parents=True, exist_ok=True)

    # The work against the base branch

    async def refuse_unresolved(self, at: Position) -> None:
        if paths := await self.unresolved(at.tip, at):
            raise WorktreeError(f"the conflict in {some_of(paths)} must be resolved first")

    async def unresolved(self, tip: str, at: Position) -> list[bytes]:
        if tip == at.base:
            return []
        await self.repository.fetch_missing(at.base, tip)
        return await self._history.unresolved(at.base, tip, by_hand=self.state.has_merge_by_hand)

    async def taking(self, tip: str, at: Position) -> tuple[str, str, list[bytes]]:
        """The target before and after a merge of `tip`. If that conflicts: the work on its base."""
        merge = await self._history.merge(at.target.commit, tip, in_checkout=True)
        await self.repository.fetch_missing(at.target.commit, tip)
        if merge.conflicts:
            return at.base, tip, list(merge.conflicts)
        return at.target.commit, merge.tree, []

    # Saving the files, moving the tip, and letting the files follow

    async def save(
        self,
        at: Position,
        message: str,
        *,
        quiet: bool,
        note_ignored: bool = False,
        recheck_ignored: bool = False,
    ) -> str:
        """Returns the commit of the files as they were found. The tip may have more than that."""
        if message == BETWEEN_RUNS and self.state.run_may_write:
            message = _AFTER_RUN
        is_index_stale = self._private.held() != at.files  # As after a crash in the last save.
        saved = await self.commit_files(at, message, note_ignored, recheck_ignored)
        tip = await self._with_files(at, saved)
        take = await self.find_take(at)
        merged = await self._with_take(at, take, tip) if take else tip
        if take and merged:
            await self.end_review()
        if (merged or tip, saved) != (at.tip, at.files):
            await self._move(at, merged or tip, saved)
        elif is_index_stale and self.copy.exists():
            await self.copy.share_index()
        if quiet:
            self.state.run_may_write = False
        if merged:
            self.state.looked_at = at.target.commit
        if take and merged:
            text = f"{at.target.name} has taken this session's work, which goes on from there."
            self.copy.notify("worktree_work_taken", text)
        if self.copy.exists():
            self.state.attributes_changed = False
            await self.copy.report_left_out()
            if quiet and at.files != at.tip:
                await self._follow_if_safe(at)
        return saved

    async def unsaved_tip(self, at: Position) -> str:
        """What `save` would make the tip."""
        tip = await self._with_files(at, await self.commit_files(at, "-", recheck_ignored=True))
        if take := await self.find_take(at):
            return await self._with_take(at, take, tip) or tip
        return tip

    async def commit_files(
        self, at: Position, message: str, note_ignored: bool = False, recheck_ignored: bool = False
    ) -> str:
        if not self.copy.exists():
            return at.files
        await self._check_head()
        tree = await self.copy.stage(
            at.files,
            at.base,
            at.target.commit,
            note_ignored=note_ignored,
            recheck_ignored=recheck_ignored,
        )
        parents = [at.files, *self.merge_heads()]
        if tree is None and len(parents) == 1:
            return at.files
        return await self._private.commit(tree or f"{at.files}^{{tree}}", parents, message)

    async def _check_head(self) -> None:
        """The files of another commit, or of half a rebase, would be saved as the work's loss."""
        state, entry = self.state, self.repository.entry(self.name)
        left_at = await self.repository.left_branch_at(self.name, self.ref)
        if left_at and not state.was_busy_at(left_at):
            raise WorktreeError(
                f"a person has taken {self._path} off the session's branch; finish any rebase or "
                f"bisect there, or run `git switch {self._short_name}`"
            )
        if left_at or (entry / "CHERRY_PICK_HEAD").exists() or (entry / "REVERT_HEAD").exists():
            state.has_merge_by_hand = state.has_had_conflict = True

    def merge_heads(self) -> list[str]:
        """Somebody's `git merge` in the worktree has stopped at a conflict. A save concludes it."""
        with suppress(FileNotFoundError):
            return (self.repository.entry(self.name) / "MERGE_HEAD").read_text().split()
        return []

    async def _with_files(self, at: Position, saved: str) -> str:
        """The tip with the saved changes. Somebody may have moved the branch from elsewhere."""
        if saved == at.files:
            return at.tip
        if at.tip == at.files:
            return saved
        merge = await self._history.apply(at.files, at.tip, onto=saved)
        tree = await self.with_conflicts_shown(merge, saved, at.tip)
        parents = [at.tip]
        if await self.repository.contains(at.tip, at.files):  # Or else it has been rewritten.
            parents.append(saved)
        return await self._private.commit(tree, parents, "Merge the worktree's changes")

    async def with_conflicts_shown(self, merge: Merge, ours: str, theirs: str) -> str:
        if merge.conflicts:
            self.state.has_had_conflict = True
            await self.stored.store()
        return await self._history.with_conflicts_shown(merge, ours, theirs)

    async def find_take(self, at: Position) -> Take | None:
        state, target = self.state, at.target.commit
        if target in (at.base, state.looked_at):
            return None
        return await self._history.find_take(
            at.tip, target, looked_at=state.looked_at, published=state.published_from
        )

    async def end_review(self) -> None:
        """The next publish begins a new branch."""
        self.state.published_branch = None
        await self.stored.store()

    async def _with_take(self, at: Position, take: Take, tip: str) -> str | None:
        """Merge in the commit that took the work, or the next take would conflict with it.

        Returns `None` if that conflicts. It then waits for a sync.
        """
        merge = await self._history.merge_after(take, tip, take.arrival)
        if merge.conflicts:
            return None
        subject = f"Merge {at.target.name}, which has taken the work"
        return await self._private.commit(merge.tree, [tip, take.arrival], subject)

    async def _move(self, at: Position, tip: str, files: str) -> None:
        is_merged = self.merge_heads()
        if is_merged:
            self.state.has_merge_by_hand = self.state.has_had_conflict = True
            await self.stored.store()
        refs = {self.ref: tip, self._files_ref: files}
        await self.repository.move(refs, expected={self.ref: at.tip})
        if is_merged:
            for name in ("MERGE_HEAD", "MERGE_MSG", "MERGE_MODE"):
                (self.repository.entry(self.name) / name).unlink(missing_ok=True)
        if files != at.files:
            await self.copy.share_index()
            self._private.holds(files)
        if is_merged or tip != files or files == at.files:
            at.base = self.state.base = await self.base_of(tip, at.target) or at.base
        at.tip, at.files = tip, files

    async def advance(self, at: Position, commit: str) -> None:
        """Move the tip and the files to a commit of ours."""
        await self.refuse_unsafe_switch(at.files, commit)
        await self._move(at, commit, at.files)
        await self._follow(at, commit)
        await self.save(at, NEW_RULES, quiet=True, recheck_ignored=True)

    async def refuse_unsafe_switch(self, files: str, commit: str) -> None:
        if paths := await self.copy.in_the_way(files, commit):
            raise WorktreeError(
                f"that would overwrite {some_of(paths)}, which no commit holds; move it away"
            )
        await self.copy.try_filters(files, commit)

    async def _follow_if_safe(self, at: Position) -> None:
        try:
            await self.refuse_unsafe_switch(at.files, at.tip)
        except WorktreeError as error:
            text = f"The files cannot follow {self._short_name} yet: {error}"
            self.copy.notify("worktree_behind_branch", text)
        else:
            await self._follow(at, at.tip)

    async def _follow(self, at: Position, commit: str) -> None:
        self.state.switching_to = commit
        await self.stored.store()
        await self.copy.switch(at.files, commit, at.base)
        await self.repository.move({self._files_ref: commit})
        at.files, self.state.switching_to = commit, None
        await self.stored.store()

    async def _finish_switch(self, at: Position, commit: str) -> None:
        """A file that is in neither commit is half written, or a person has edited it since."""
        if paths := await self.copy.in_the_way(at.files, commit):
            kept = await self.copy.commit_with(at.files, paths, "Keep files")
            ref = own_ref(self.name, f"before-undo-{kept[:8]}")
            await self.repository.move({ref: kept})
            text = f"A change that was cut short has been finished. {ref} keeps {some_of(paths)}."
            self.copy.notify("worktree_files_replaced", text)
        await self._follow(at, commit)

    # Putting it in order

    @asynccontextmanager
    async def in_order(self, *, quiet: bool, with_files: bool = False) -> AsyncIterator[Position]:
        """`with_files` creates the files if there are none, which runs the setup."""
        async with self.turn:
            with self.explained():
                self.stored.load()
                at = await self.put_in_order(quiet=quiet, with_files=with_files)
                try:
                    yield at
                finally:
                    await self.stored.store()

    async def put_in_order(self, *, quiet: bool, with_files: bool) -> Position:
        copy, private, repository, state = self.copy, self._private, self.repository, self.state
        if not (self.home / "about").exists():
            raise WorktreeError(f"the worktree {self._path} has been removed")
        settings = await repository.read_settings()
        if not private.exists():
            private.configure(settings)
        is_configured = private.is_configured(settings)
        private.drop_stale_lock()
        # No command of the agent's has outlived the upgrade from 0.2.0.
        quiet = quiet or state.base_branch is None
        if self._path.is_symlink():
            self._path.unlink()
        at = await self._position()
        was_listed = repository.lists(self.name, self._path)
        if not was_listed and (with_files or copy.exists()):
            await repository.list_worktree(self.name, self._path, self.ref)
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
        point_to(repository.entry(self.name), self._path)
        return at

    async def _create_files(self, at: Position) -> None:
        setup = partial(self._run_setup, self.setup) if self.setup else None
        await self.copy.create(at.base, at.tip, self.ref, setup)
        await self.repository.move({self._files_ref: at.tip})
        at.files, self.state.is_being_created = at.tip, False
        await self.stored.store()

    async def _run_setup(self, setup: Callable[[Path], Awaitable[None]]) -> None:
        self.prepare_cwd()
        await setup(self.cwd)

    async def _position(self) -> Position:
        repository, state = self.repository, self.state
        start_ref = own_ref(self.name, "base")
        if state.base_branch is None:
            state.base_branch = await self._checkout.branch(repository.git)
        own = self.ref, self._files_ref, start_ref
        target, refs = await repository.base_branch_and_refs(state.base_branch, *own)
        if len(refs) < 3:
            refs = await self._restore_refs(refs, start_ref)
        tip, files = refs[self.ref], refs[self._files_ref]
        if files != tip and not state.switching_to:
            # After a commit, a merge or a rebase inside the worktree, the files stem from that.
            head = await repository.last_head(self.name)
            is_known = head is not None and await repository.has(head)
            if head and is_known and (head == tip or not await repository.contains(files, head)):
                files = head
                await repository.move({self._files_ref: files})
        target = target or await self._where_checkout_is(refs[start_ref])
        state.base = await self.base_of(tip, target) or refs[start_ref]
        return Position(tip, files, target, state.base)

    async def _restore_refs(self, refs: dict[str, str], start_ref: str) -> dict[str, str]:
        """A worktree from 0.2.0 lacks one, a person may delete one, and a fresh clone has none."""
        repository, state = self.repository, self.state
        files = refs.get(self._files_ref)
        for commit in (self._private.held(), refs.get(self.ref), refs.get(start_ref), state.base):
            if files is None and commit and await repository.has(commit):
                files = commit
        files = files or await self._checkout.head(repository.git)
        if files is None:
            raise WorktreeError(f"{repository.git_dir} no longer has the branch {self._short_name}")
        if not refs:
            self._private.drop_index()
            state.runs, state.published_from, state.switching_to = [], [], None
            text = (
                f"The repository has lost {self._short_name}. It begins again, with the same files."
            )
            self.copy.notify("worktree_branch_lost", text)
        missing = dict.fromkeys({self.ref, self._files_ref, start_ref} - refs.keys(), files)
        await repository.move(missing, expected=dict.fromkeys(missing, ""))
        return refs | missing

    async def target(self, state: State, fallback: str | None) -> BaseBranch:
        found = await self.repository.base_branch(state.base_branch or "")
        return found or await self._where_checkout_is(fallback)

    async def _where_checkout_is(self, fallback: str | None) -> BaseBranch:
        """The target if there is no base branch, or once that is deleted."""
        git = self.repository.git
        found = await self.repository.base_branch(await self._checkout.branch(git))
        return found or BaseBranch("HEAD", await self._checkout.head(git) or fallback or "")

    async def base_of(self, commit: str, target: BaseBranch) -> str | None:
        if commit == target.commit:
            return commit
        return next(iter(await self.repository.merge_bases(commit, target.commit)), None)

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise WorktreeError(f"cannot use the worktree {self._path}: {error}") from error
