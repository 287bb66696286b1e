"""A session's worktree, and the checkpoints that its record keeps of it.

A session moves between hosts and its worktree does not. So with several hosts the record names the
worktree, and a host that lacks it refuses the work instead of making another.
"""

import logging
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio
from msgspec import Struct
from msgspec.structs import replace

from harness import log
from harness.errors import ConfigError
from harness.events import Notice
from harness.queue import prompt
from harness.queue.effects import StartRun
from harness.queue.message import Kind
from harness.queue.model import Delivery, Part, RunKind
from harness.queue.state import QueueState
from harness.queue.text import clip, encodable
from harness.runtimes.setup import Limits, Setup
from harness.sessions.job import Job
from harness.sessions.journal import SessionJournal
from harness.sessions.shell import CommandFailed, Shell
from harness.store.records import Checkpoint, PastMessage
from harness.team import Profile, Team

if TYPE_CHECKING:
    from harness.workspaces.worktree import Changes, SetUp, Worktree
    from harness.workspaces.worktrees import Worktrees

SETUP_LIMIT_S = 1800
IDLE_S = 86_400
"""A worktree that holds no work is removed when it has not been used for this long."""
MAX_CHECKPOINTS = 20
_ID_UNKNOWN = ""
MAX_CHANGED_FILES = 5000

_LOOK_S = 2
_FETCH_S = 3
_MAX_REQUEST_CHARS = 200
_MAX_REQUESTERS = 100
_MAX_CONFLICTS_TOLD = 50


class ChangedFile(Struct, frozen=True):
    """One file of a diff.

    Attributes:
        path: Its path in the repository.
        added: The lines that were added, or `None` if it is binary.
        removed: The lines that were removed, likewise.
        old_path: Its former path, if it was renamed.
    """

    path: str
    added: int | None
    removed: int | None
    old_path: str | None = None


class WorktreeStatus(Struct, frozen=True):
    """How a session's worktree stands. All is empty until the session has one.

    Attributes:
        branch: The session's branch.
        base: The branch that the work is for, such as `origin/main`.
        behind: How many commits of the base a sync would bring in.
        conflicts: The files in which a sync has left a conflict that is not resolved yet.
        files: The files that the diff has.
    """

    branch: str | None = None
    base: str | None = None
    behind: int = 0
    conflicts: tuple[str, ...] = ()
    files: tuple[ChangedFile, ...] = ()


class Workspace:
    """One session's files. A call that cannot be carried out raises `ConfigError`."""

    __slots__ = (
        "_finishing",
        "_journal",
        "_queue",
        "_team",
        "is_setting_up",
        "job",
        "kept_ref",
        "shell",
        "worktrees",
    )

    def __init__(
        self,
        journal: SessionJournal,
        queue: QueueState,
        team: Team,
        worktrees: "Worktrees | None",
        shell: Shell,
    ) -> None:
        """There are no `worktrees` in a harness that has never used one."""
        self.worktrees = worktrees
        self.shell = shell
        self.job: Job[Any] | None = None
        """The one that is going. A run waits for its end."""
        self.is_setting_up = False
        self.kept_ref = ""
        """It has the files as they were before the undo that was finished last."""
        self._finishing: anyio.Lock | None = None
        self._journal = journal
        self._queue = queue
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

    @property
    def has_writers(self) -> bool:
        """Whether something that a run has left going could write in the files."""
        activity = self._queue.work.activity
        return bool(activity.background or activity.subagents or activity.turn)

    def require_source(self) -> str:
        if self.source is None:
            raise ConfigError(
                "this session works in a shared folder, where its changes cannot be told from "
                "others'; that takes a profile with worktree=True"
            )
        return self.source

    @asynccontextmanager
    async def opened(self, source: str, set_up: "SetUp | None" = None) -> AsyncIterator["Worktree"]:
        """Give the worktree, and afterwards pass on to the chat what it has to tell."""
        await self.finish_undo()
        worktree = await self._open(source, set_up)
        try:
            yield worktree
        finally:
            self.post_notices(worktree)

    def post_notices(self, worktree: "Worktree") -> None:
        for notice in worktree.take_notices():
            self._notify(notice.code, notice.text)

    async def set_up(self, source: str, cwd: Path) -> None:
        """Run the profile's `setup` in a worktree that has only the base commit's files so far."""
        command = self._profile_for(source).setup
        if command is None:
            return
        self._notify("setup_started", "Setting up the worktree. That can take a while.")
        self.is_setting_up = True
        try:
            await self.shell.run("setup", command, cwd, SETUP_LIMIT_S)
        except CommandFailed as error:
            self._notify("setup_failed", f"The worktree is not ready: {error}")
            raise ConfigError(f"{error.ending}; it is run again the next time") from error
        finally:
            self.is_setting_up = False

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

    async def changes(self) -> "Changes | None":
        """What taking the work would change. `None` if the session has no worktree yet."""
        source = self.require_source()
        if not await self._can_be_read(source):
            return None
        async with self.opened(source) as worktree:
            return await worktree.changes(quiet=not (self._queue.run or self.has_writers))

    async def diff(self) -> str:
        changes = await self.changes()
        if changes is None:
            return ""
        return changes.patch.decode(errors="replace")

    async def position(self) -> WorktreeStatus:
        """The status without its files. If the upstream is slow, the last fetch counts."""
        source = self.require_source()
        if not await self._can_be_read(source):
            return WorktreeStatus()
        async with self.opened(source) as worktree:
            behind = None
            with anyio.move_on_after(_FETCH_S):
                behind = await worktree.behind(fetch=True)
            behind = behind or await worktree.behind()
            conflicts = await worktree.conflicts()
            return WorktreeStatus(worktree.branch, behind.base, behind.commits, conflicts)

    async def status(self) -> WorktreeStatus:
        position, changes = await self.position(), await self.changes()
        if changes is None:
            return position
        files = (ChangedFile(f.path, f.added, f.removed, f.old_path) for f in changes.files)
        return replace(position, files=tuple(files))

    async def remove_if_idle(self) -> None:
        """Call it under the session's lock, while the session has no work."""
        journal = self._journal
        if self.worktrees is None or self.has_writers or journal.record.undoing:
            return
        if not await self.worktrees.remove_if_idle(journal.key, IDLE_S):
            return
        log.write(logging.INFO, "idle worktree removed", journal.key)
        has_another = self.source and self.worktrees.has(journal.key, Path(self.source))
        if journal.record.checkpoints and not has_another:
            # The next worktree begins at a newer commit, from which these lead nowhere.
            journal.update(checkpoints=(), requesters={})

    async def has_begun(self, source: str) -> bool:
        """Looking at a session that has never run must not make it a branch."""
        assert self.worktrees
        await self._require_here(source)
        if any(checkpoint.source == source for checkpoint in self._journal.record.checkpoints):
            return True
        return self.worktrees.has(self._journal.key, Path(source))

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
        if source is None or not await self.has_begun(source):
            return None, ()
        await self.finish_undo()
        worktree = await self._open(source)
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
        original = await self._open(source)
        await target._require_here(source)
        key, set_up = target._journal.key, self._if_needed(source, partial(target.set_up, source))
        await self.worktrees.copy(original, commit, key, Path(source), setup=set_up)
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

    async def _open(self, source: str, set_up: "SetUp | None" = None) -> "Worktree":
        assert self.worktrees
        await self._require_here(source)
        set_up = self._if_needed(source, set_up or partial(self.set_up, source))
        worktree = await self.worktrees.open(self._journal.key, Path(source), setup=set_up)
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

    def _if_needed(self, source: str, set_up: "SetUp") -> "SetUp | None":
        if self._profile_for(source).setup is None:
            return None
        return set_up

    def _profile_for(self, source: str) -> Profile:
        """The session's own, unless it has since moved to another folder, as before an undo."""
        name = self._journal.record.choices.profile
        if self.source != source:
            sources = self._team.worktree_sources
            name = next((each for each in sources if sources[each] == source), None)
        return self._team.profile(name)

    def _notify(self, code: str, text: str) -> None:
        origin = self._queue.work.origin
        if self.job:
            origin = self.job.origin
        self._journal.emit(Notice(code=code, text=encodable(text), routes=origin.routes))

    async def _can_be_read(self, source: str) -> bool:
        if self.is_setting_up:
            raise ConfigError("the worktree is still being set up")
        return await self.has_begun(source)


class WorktreeRun:
    """One run in a worktree: a checkpoint before it, and its files saved after it."""

    def __init__(
        self,
        start: StartRun,
        under_way: bool,
        workspace: Workspace,
        queue: QueueState,
        journal: SessionJournal,
    ) -> None:
        self.changed: tuple[str, ...] | None = None
        """Known once the run's files are saved."""
        self._start = start
        self._under_way = under_way or start.kind is RunKind.STOP
        self._source = workspace.require_source()
        self._workspace = workspace
        self._queue = queue
        self._journal = journal
        self._request = _request_of(start.kind, queue)
        self._begun: tuple[Worktree, str] | None = None
        """With the commit that holds its files from before the run."""
        self._preparing = anyio.CancelScope()
        self._setting_up = anyio.CancelScope()

    async def begin(self, setup: Setup) -> Setup:
        """Prepare the worktree, and return the setup for a run in it.

        If that fails it raises `ConfigError`, except for work that is under way. That must still be
        ended, so it gets a setup that can change nothing.
        """
        with self._preparing:
            try:
                return await self._in_worktree(setup, await self._prepare())
            except ConfigError:
                if not self._under_way:
                    raise
        return replace(setup, sandbox="read-only", approval_policy="never")

    def interrupt(self) -> None:
        """A first checkout can take long, and a stop does not wait for it."""
        self._setting_up.cancel()
        if not self._under_way and self._start.kind is not RunKind.AGENT:
            self._preparing.cancel()

    async def complete_input(self, delivery: Delivery) -> Delivery:
        """Add to the run's input what the agent needs to know about the worktree."""
        if self._begun is None:
            return delivery
        worktree = self._begun[0]
        if self._start.kind is RunKind.REVIEW and not delivery.parts[0].text:
            # Without instructions Codex reviews the uncommitted changes, and here there are none.
            base = await worktree.base()
            text = f"Review the changes made since commit {base}. `git diff {base}` shows them."
            return replace(delivery, parts=(Part(text),))
        if self._start.kind is RunKind.TURN and (conflicts := await worktree.conflicts()):
            note = prompt.conflicts_part(conflicts[:_MAX_CONFLICTS_TOLD])
            return replace(delivery, parts=(note, *delivery.parts))
        return delivery

    def marked(self, place: str) -> None:
        checkpoints = self._journal.record.checkpoints
        if self._begun and checkpoints and checkpoints[-1].mark is None:
            marked = replace(checkpoints[-1], mark=place)
            self._journal.update(checkpoints=(*checkpoints[:-1], marked))

    async def end(self) -> None:
        if self._begun is None:
            if not self._belongs_to_last_run():
                self._pass_over(self._journal.record.checkpoints)
            return
        worktree, before = self._begun
        try:
            after = await worktree.end_run(self._request, quiet=not self._workspace.has_writers)
            self.changed = tuple((await worktree.changed_files(before, after))[:MAX_CHANGED_FILES])
        except ConfigError as error:
            self._warn(error)
            return
        finally:
            self._workspace.post_notices(worktree)
        checkpoints = self._journal.record.checkpoints
        if not checkpoints:
            return
        *earlier, own = checkpoints
        if own.mark is None and own.commit == after:
            # It left no trace, in the conversation or in the files, so there is nothing to undo.
            self._journal.update(checkpoints=tuple(earlier))
            self._pass_over(earlier)
            return
        if self._queue.work.activity.subagents:
            own = replace(own, after=None)  # What they have yet to write is this run's too.
        else:
            own = replace(own, after=after)
        self._journal.update(checkpoints=(*earlier, own))
        if self.changed or own.after is None:
            self._credit(own.run)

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

    async def _prepare(self) -> "Worktree":
        workspace = self._workspace
        if workspace.job and not self._under_way:
            await workspace.job.over.wait()
        async with workspace.opened(self._source, self._set_up) as worktree:
            if self._under_way:
                before = await worktree.last_checkpoint()  # What differs from it is this work's.
            else:
                before = await worktree.begin_run(quiet=not workspace.has_writers)
        worktree.prepare_cwd()
        if self._belongs_to_last_run():
            self._request = self._journal.record.checkpoints[-1].request or self._request
        else:
            run, role = self._start.id, self._start.origin.role
            workspace.add_checkpoint(
                Checkpoint(run, self._source, before, role, request=self._request)
            )
        self._begun = worktree, before
        await self._journal.flush()
        return worktree

    async def _in_worktree(self, setup: Setup, worktree: "Worktree") -> Setup:
        assert self._workspace.worktrees
        if setup.limits:
            checkout = await self._workspace.worktrees.find(Path(self._source))
            setup = replace(setup, limits=await _limits_in(worktree, checkout.top, setup.limits))
        return replace(setup, cwd=str(worktree.cwd))

    async def _set_up(self, cwd: Path) -> None:
        """A stop ends the command even in a run whose other preparations it must let finish."""
        if not self._setting_up.cancel_called:
            with anyio.CancelScope() as self._setting_up:
                return await self._workspace.set_up(self._source, cwd)
        raise ConfigError("the setup command was stopped")

    def _pass_over(self, checkpoints: Sequence[Checkpoint]) -> None:
        """Note that an undo passes over this run, and takes back the last of these."""
        if checkpoints:
            last = replace(checkpoints[-1], empty_runs_since=checkpoints[-1].empty_runs_since + 1)
            self._journal.update(checkpoints=(*checkpoints[:-1], last))

    def _credit(self, run: str) -> None:
        """Note who asked for this run's changes: its sender, and whoever steered it."""
        read = (e for e in self._queue.entries.delivered if e.kind is Kind.CHAT and e.in_history)
        requesters = dict(self._journal.record.requesters)
        for sender in (self._start.origin.sender, *(entry.message.sender for entry in read)):
            if sender and len(requesters) < _MAX_REQUESTERS:
                requesters.setdefault(sender, run)
        self._journal.update(requesters=requesters)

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


async def _limits_in(worktree: "Worktree", checkout: Path, limits: Limits) -> Limits:
    """A run that reads only its folder gets the history too, but no included file and no key."""
    sealed = filter(None, [checkout, await worktree.prepare_hooks_folder()])
    limits = replace(limits, sealed=(*limits.sealed, *map(str, sealed)))
    if limits.reads == "host":
        return limits
    readable = list(limits.readable)
    for path in map(Path, limits.readable):
        if path.is_relative_to(checkout):
            own = worktree.path / path.relative_to(checkout)
            readable.append(os.path.relpath(own, worktree.cwd))
    named = [os.path.normpath(worktree.cwd / path) for path in readable]
    included = worktree.included_paths()
    secret = [path for path in included if not any(map(path.is_relative_to, named))]
    return replace(
        limits,
        readable=(*readable, *map(str, [worktree.path, *worktree.git_folders()])),
        hidden=(*limits.hidden, *map(str, [*secret, *worktree.key_folders()])),
        variables=tuple(worktree.git_variables().items()),
    )


def _request_of(kind: RunKind, queue: QueueState) -> str:
    """What a run was asked to do, on one line. Its commit and its undo are named by that."""
    if kind in (RunKind.REVIEW, RunKind.COMPACT):
        return f"/{kind}"
    texts = [entry.message.text for entry in queue.entries.delivered if entry.kind is Kind.CHAT]
    if queue.work.active_goal:
        texts.append(queue.work.active_goal.objective)
    for text in texts:
        line = text[: 10 * _MAX_REQUEST_CHARS].strip().partition("\n")[0]
        if line:
            return clip(" ".join(line.split()), _MAX_REQUEST_CHARS)
    return ""
