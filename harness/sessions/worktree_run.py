"""One run in a worktree: a checkpoint before it, and its files saved after it."""

import logging
from contextlib import suppress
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
from harness.sessions.workspace import Workspace
from harness.store.records import Checkpoint
from harness.team import Plan

if TYPE_CHECKING:
    from harness.workspaces.worktree import Worktree

MAX_CHANGED_FILES = 5000

_LOOK_S = 2
_TEMPORARY_FOLDERS_CLOSED = {
    "sandbox_workspace_write.exclude_slash_tmp": True,
    "sandbox_workspace_write.exclude_tmpdir_env_var": True,
}


def kept_out_of_worktrees(plan: Plan, workspace: Workspace) -> Setup:
    """`workspace-write` also opens the temporary folders, so close them if worktrees lie there."""
    setup, worktrees = plan.setup, workspace.worktrees
    if worktrees and worktrees.in_temporary_folder and "config" in abilities_of(plan.runtime).takes:
        return replace(setup, config={**(setup.config or {}), **_TEMPORARY_FOLDERS_CLOSED})
    return setup


class WorktreeRun:
    def __init__(
        self, order: StartRun, under_way: bool, workspace: Workspace, journal: SessionJournal
    ) -> None:
        self.changed: tuple[str, ...] | None = None
        """Known once the run's files are saved."""
        self._order = order
        self._under_way = under_way or order.kind is RunKind.STOP
        self._source = workspace.require_source()
        self._workspace = workspace
        self._journal = journal
        self._begun: tuple[Worktree, str] | None = None
        """With the commit that holds its files from before the run."""
        self._preparing = anyio.CancelScope()

    async def begin(self, setup: Setup) -> Setup:
        """Raises `ConfigError`, but not for work that is under way: that must still be ended."""
        with self._preparing:
            try:
                return replace(setup, cwd=await self._prepare())
            except ConfigError:
                if not self._under_way:
                    raise
        return replace(setup, sandbox="read-only", approval_policy="never")

    def interrupt(self) -> None:
        """A first checkout can take long, and a stop does not wait for it."""
        if not self._under_way and self._order.kind is not RunKind.AGENT:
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
            after = await worktree.checkpoint(f"Run {self._order.id}")
            self.changed = tuple((await worktree.changed_files(before, after))[:MAX_CHANGED_FILES])
        except ConfigError as error:
            self._warn(error)
            return
        checkpoints = self._journal.record.checkpoints
        if checkpoints and checkpoints[-1].mark is None and checkpoints[-1].commit == after:
            # It left no trace, in the conversation or in the files, so there is nothing to undo.
            self._journal.update(checkpoints=checkpoints[:-1])

    async def changed_so_far(self) -> tuple[str, ...] | None:
        """`None` if git cannot tell, or not soon enough for the reply to a stop."""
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
            order = self._order
            checkpoint = Checkpoint(order.id, self._source, before, order.origin.role)
            self._workspace.add_checkpoint(checkpoint)
        self._begun = worktree, before
        await self._journal.flush()
        return str(worktree.cwd)

    def _belongs_to_last_run(self) -> bool:
        """Such a run is taken back together with the one that it finishes."""
        kind = self._order.kind
        is_continuation = kind is RunKind.TURN and self._order.opening is None
        finishes = is_continuation or kind in (RunKind.RECOVER, RunKind.STOP)
        return finishes and bool(self._journal.record.checkpoints)

    def _warn(self, error: ConfigError) -> None:
        key, routes = self._journal.key, self._order.origin.routes
        log.write(logging.WARNING, "the run's files were not saved", key, self._order.id)
        text = encodable(f"The run's files are in the worktree, but not on its branch: {error}")
        self._journal.emit(Notice(code="worktree_not_saved", text=text, routes=routes))
