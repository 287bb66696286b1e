"""A session's worktree, and the checkpoints that its record keeps of it.

A session moves between hosts and its worktree does not. So with several hosts the record names the
worktree, and a host that lacks it refuses the work instead of making another.
"""

import logging
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
from msgspec.structs import replace

from harness import log
from harness.errors import ConfigError
from harness.events import Notice
from harness.queue.effects import StartRun
from harness.queue.model import Delivery, Part, RunKind
from harness.queue.text import encodable
from harness.runtimes.contract import abilities_of
from harness.runtimes.setup import Setup
from harness.sessions.journal import SessionJournal
from harness.store.records import Checkpoint, PastMessage
from harness.team import Plan, Team

if TYPE_CHECKING:
    from harness.workspaces.worktree import Worktree
    from harness.workspaces.worktrees import Worktrees

MAX_CHECKPOINTS = 20
_ID_UNKNOWN = ""
MAX_CHANGED_FILES = 5000

_LOOK_S = 2
_TEMPORARY_FOLDERS_CLOSED = {
    "sandbox_workspace_write.exclude_slash_tmp": True,
    "sandbox_workspace_write.exclude_tmpdir_env_var": True,
}


class Workspace:
    """One session's files. A call that cannot be carried out raises `ConfigError`."""

    __slots__ = ("_finishing", "_journal", "_team", "kept_ref", "worktrees")

    def __init__(self, journal: SessionJournal, team: Team, worktrees: "Worktrees | None") -> None:
        """There are no `worktrees` in a harness that has never used one."""
        self.worktrees = worktrees
        self.kept_ref = ""
        """It has the files as they were before the undo that was finished last."""
        self._finishing: anyio.Lock | None = None
        self._journal = journal
        self._team = team
        record = journal.record
        if journal.travels and record.checkpoints and not record.worktrees:
            # It is from 0.2.0. Note it now, since `/new` clears the checkpoints.
            journal.update(worktrees={record.checkpoints[-1].source: _ID_UNKNOWN})

    @property
    def source(self) -> str | None:
        """The user's folder, if the session's profile gives it a worktree of that."""
        return self._team.worktree_sources.get(self._journal.record.choices.profile or "")

    @property
    def cwd(self) -> str | None:
        """The working folder inside its worktree, which need not exist yet."""
        if self.worktrees is None or self.source is None:
            return None
        return str(self.worktrees.cwd_of(self._journal.key, Path(self.source)))

    def require_source(self) -> str:
        if self.source is None:
            raise ConfigError(
                "this session works in a shared folder, where its changes cannot be told from "
                "others'; that takes a profile with worktree=True"
            )
        return self.source

    async def open(self, source: str) -> "Worktree":
        await self.finish_undo()
        return await self._open(source)

    async def finish_undo(self) -> None:
        """Put the files back, if an undo still owes that."""
        journal = self._journal
        if journal.record.undoing is None or self.worktrees is None:
            return
        self._finishing = self._finishing or anyio.Lock()
        async with self._finishing:
            owed = journal.record.undoing
            if owed:
                await journal.flush()
                worktree = await self._open(owed.source)
                self.kept_ref = await worktree.restore(owed.commit, owed.newest)
                journal.update(undoing=None)
                await journal.flush()

    async def diff(self) -> str:
        source = self.require_source()
        if not await self._has_begun(source):
            return ""
        worktree = await self.open(source)
        return await worktree.diff(await worktree.base())

    def add_checkpoint(self, checkpoint: Checkpoint) -> None:
        earlier = self._journal.record.checkpoints
        if earlier and earlier[-1].source != checkpoint.source:
            earlier = ()
        self._journal.update(checkpoints=(*earlier, checkpoint)[-MAX_CHECKPOINTS:])

    async def files_before(
        self, cut: PastMessage, *, is_running: bool
    ) -> tuple[str | None, tuple[Checkpoint, ...]]:
        """The commit that a fork at this run begins with, if any, and its checkpoints."""
        source = self.source
        if source is None or not await self._has_begun(source):
            return None, ()
        worktree = await self.open(source)
        checkpoints = tuple(c for c in self._journal.record.checkpoints if c.source == source)
        if cut.run is None:
            return await worktree.checkpoint(), checkpoints
        for number, checkpoint in enumerate(checkpoints):
            if checkpoint.run == cut.run or (cut.mark and checkpoint.mark == cut.mark):
                return checkpoint.commit, checkpoints[:number]
        if is_running:
            return await worktree.last_checkpoint(), checkpoints
        raise ConfigError(
            f"the files are known only for the last {MAX_CHECKPOINTS} runs in this worktree"
        )

    async def copy_files(self, commit: str, target: "Workspace") -> None:
        assert self.worktrees
        source = self.require_source()
        original = await self.open(source)
        await target._require_here(source)
        await self.worktrees.copy(original, commit, target._journal.key, Path(source))
        target._note_worktree(source)

    async def remove(self) -> None:
        """Remove the session's worktrees. Raises `ConfigError` if one has to be kept."""
        if self.worktrees is None:
            return
        journal = self._journal
        if journal.travels and journal.record.worktrees and not self.worktrees.has_any(journal.key):
            raise ConfigError(
                "it is in the state_dir of another host, which this one does not share"
            )
        await self.finish_undo()
        await self.worktrees.remove(self._journal.key)

    async def _open(self, source: str) -> "Worktree":
        assert self.worktrees
        await self._require_here(source)
        worktree = await self.worktrees.open(self._journal.key, Path(source))
        self._note_worktree(source)
        return worktree

    async def _require_here(self, source: str) -> None:
        assert self.worktrees
        if not self._journal.travels:
            return
        key, record, folder = self._journal.key, self._journal.record, Path(source)
        if source in record.worktrees:
            await self.worktrees.require(key, folder, record.worktrees[source])
        elif (record.thread or record.past_threads) and await self.worktrees.was_made(key, folder):
            # An older record with no checkpoint left has only the repository to show it.
            await self.worktrees.require(key, folder, _ID_UNKNOWN)

    def _note_worktree(self, source: str) -> None:
        assert self.worktrees
        journal = self._journal
        worktree_id = _ID_UNKNOWN  # A single host notes it too, for after a `store copy`.
        if journal.travels:
            worktree_id = self.worktrees.id_of(journal.key, Path(source))
        if journal.record.worktrees.get(source) != worktree_id:
            journal.update(worktrees=journal.record.worktrees | {source: worktree_id})

    async def _has_begun(self, source: str) -> bool:
        """Looking at a session that has never run must not make it a branch."""
        assert self.worktrees
        await self._require_here(source)
        if any(checkpoint.source == source for checkpoint in self._journal.record.checkpoints):
            return True
        return self.worktrees.has(self._journal.key, Path(source))


def kept_out_of_worktrees(plan: Plan, workspace: Workspace) -> Setup:
    """`workspace-write` also opens the temporary folders, so close them if worktrees lie there."""
    setup, worktrees = plan.setup, workspace.worktrees
    if worktrees and worktrees.in_temporary_folder and "config" in abilities_of(plan.runtime).takes:
        return replace(setup, config={**(setup.config or {}), **_TEMPORARY_FOLDERS_CLOSED})
    return setup


class WorktreeRun:
    """One run in a worktree: a checkpoint before it, and its files saved after it."""

    def __init__(
        self, start: StartRun, under_way: bool, workspace: Workspace, journal: SessionJournal
    ) -> None:
        self.changed: tuple[str, ...] | None = None
        """Known once the run's files are saved."""
        self._start = start
        self._under_way = under_way or start.kind is RunKind.STOP
        self._source = workspace.require_source()
        self._workspace = workspace
        self._journal = journal
        self._begun: tuple[Worktree, str] | None = None
        """With the commit that holds its files from before the run."""
        self._preparing = anyio.CancelScope()

    async def begin(self, setup: Setup) -> Setup:
        """Prepare the worktree, and return the setup for a run in it.

        If that fails it raises `ConfigError`, except for work that is under way. That must still be
        ended, so it gets a setup that can change nothing.
        """
        with self._preparing:
            try:
                return replace(setup, cwd=await self._prepare())
            except ConfigError:
                if not self._under_way:
                    raise
        return replace(setup, sandbox="read-only", approval_policy="never")

    def interrupt(self) -> None:
        """A first checkout can take long, and a stop does not wait for it."""
        if not self._under_way and self._start.kind is not RunKind.AGENT:
            self._preparing.cancel()

    async def review_input(self, delivery: Delivery) -> Delivery:
        """Without instructions Codex reviews the uncommitted changes, and here there are none."""
        if self._begun is None or delivery.parts[0].text:
            return delivery
        base = await self._begun[0].base()
        text = f"Review the changes made since commit {base}. `git diff {base}` shows them."
        return replace(delivery, parts=(Part(text),))

    def marked(self, place: str) -> None:
        checkpoints = self._journal.record.checkpoints
        if self._begun and checkpoints and checkpoints[-1].mark is None:
            marked = replace(checkpoints[-1], mark=place)
            self._journal.update(checkpoints=(*checkpoints[:-1], marked))

    async def end(self) -> None:
        if self._begun is None:
            return
        worktree, before = self._begun
        try:
            after = await worktree.checkpoint(f"Run {self._start.id}")
            self.changed = tuple((await worktree.changed_files(before, after))[:MAX_CHANGED_FILES])
        except ConfigError as error:
            self._warn(error)
            return
        checkpoints = self._journal.record.checkpoints
        if checkpoints and checkpoints[-1].mark is None and checkpoints[-1].commit == after:
            # It left no trace, in the conversation or in the files, so there is nothing to undo.
            self._journal.update(checkpoints=checkpoints[:-1])

    async def changed_so_far(self) -> tuple[str, ...] | None:
        """Return the changed files, or `None` if git cannot tell in time for a stop's reply."""
        if self._begun is None and not self._under_way:
            return ()
        if self._begun and self.changed is None:
            worktree, before = self._begun
            with anyio.move_on_after(_LOOK_S), suppress(ConfigError):
                found = await worktree.changed_files(before)
                if self.changed is None:  # Or else the next run may have added to them.
                    return tuple(found[:MAX_CHANGED_FILES])
        return self.changed

    async def _prepare(self) -> str:
        worktree = await self._workspace.open(self._source)
        if self._under_way:
            before = await worktree.last_checkpoint()  # What differs from it is this work's.
        else:
            before = await worktree.checkpoint("Save changes made between runs")
        worktree.prepare_cwd()
        if not self._belongs_to_last_run():
            start = self._start
            checkpoint = Checkpoint(start.id, self._source, before, start.origin.role)
            self._workspace.add_checkpoint(checkpoint)
        self._begun = worktree, before
        await self._journal.flush()
        return str(worktree.cwd)

    def _belongs_to_last_run(self) -> bool:
        """Whether this run finishes the last one, so that an undo takes both back together."""
        kind = self._start.kind
        is_continuation = kind is RunKind.TURN and self._start.opening is None
        finishes = is_continuation or kind in (RunKind.RECOVER, RunKind.STOP)
        return finishes and bool(self._journal.record.checkpoints)

    def _warn(self, error: ConfigError) -> None:
        key, routes = self._journal.key, self._start.origin.routes
        log.write(logging.WARNING, "the run's files were not saved", key, self._start.id)
        text = encodable(f"The run's files are in the worktree, but not on its branch: {error}")
        self._journal.emit(Notice(code="worktree_not_saved", text=text, routes=routes))
