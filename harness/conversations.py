"""Changes to a session's conversation as a whole: fork, attach, forget, undo and configure.

Each is made under the session's lock, so no message comes in while it is half done.
"""

import logging
import math
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Container, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

import anyio
from msgspec import Struct
from msgspec.structs import replace

from harness import log
from harness.errors import ConfigError, MidturnError, NotAllowed
from harness.events import Notice
from harness.queue import facts
from harness.queue.commands import Command
from harness.queue.model import Unanswered
from harness.queue.state import Reach
from harness.queue.text import encodable
from harness.queue.work import GOAL_IS_OVER, Goal, GoalState, Origin, Work, WorkRecord
from harness.runtimes import streaming
from harness.runtimes.contract import Runtime, abilities_of
from harness.runtimes.setup import Conversation, DeletesThreads, FindsForks, Forks, KeepsThreads
from harness.sessions.job import Job, Unfinished
from harness.sessions.journal import Journal
from harness.sessions.registry import Sessions
from harness.sessions.session import Session
from harness.sessions.stopping import Stopping
from harness.sessions.workspace import MAX_CHANGED_FILES
from harness.store.contract import Store
from harness.store.hosts import Leftover
from harness.store.notes import Notes
from harness.store.records import (
    MAX_HISTORY_PAGE,
    Checkpoint,
    Choices,
    Forgotten,
    HeldThread,
    HistoryCopy,
    PastMessage,
    SessionRecord,
    Undoing,
)
from harness.team import Plan, Team, check_word
from harness.wording import counted, section
from harness.workspaces.files import Uploads, folder_name

_CLEAN_UP_WAIT_S = 5


class ForkNotes:
    """Lets `forget` find a copy whose fork was cut short before any session had stored its name.

    A note says when a fork of a session began. It stays unless that fork has been committed.
    """

    def __init__(self, store: Store, flush: Callable[[], Awaitable[object]]) -> None:
        self._store = store
        self._flush = flush
        self._notes = Notes(store.notes, "midturn.forks")
        self._under_way: set[str] = set()

    @asynccontextmanager
    async def noted(self, key: str) -> AsyncIterator[None]:
        """The block makes the copy, and gives it to a session."""
        note = f"{folder_name(key)} {time.time()}"
        self._under_way.add(note)
        try:
            await self._notes.put(note, b"")
            yield
            await self._flush()
            await self._notes.remove(note)
        finally:
            self._under_way.discard(note)

    async def lost_copies(
        self, key: str, team: Team, threads: Sequence[HeldThread]
    ) -> list[HeldThread]:
        """The copies of the session's `threads` that no session has had, or is about to get."""
        made: set[HeldThread] = set()
        awaited: set[HeldThread] = set()
        for note, moment in (await self._of(key)).items():
            found = awaited if note in self._under_way else made
            for holder in {held.held_by for held in threads}:
                runtime = team.holder(SessionRecord(held_by=holder))
                if isinstance(runtime, FindsForks):
                    names = await runtime.forks_begun_at([held.thread for held in threads], moment)
                    found.update(HeldThread(name, holder) for name in names)
        return [it for it in made - awaited if not await self._store.sessions_that_had(it.thread)]

    async def forget(self, key: str) -> None:
        for note in await self._of(key):
            await self._notes.remove(note)

    async def _of(self, key: str) -> dict[str, float]:
        start = f"{folder_name(key)} "
        notes = [note for note in await self._notes.items() if note.startswith(start)]
        return {note: float(note.removeprefix(start)) for note in notes}


class Conversations:
    def __init__(
        self,
        sessions: Sessions,
        journal: Journal,
        store: Store,
        uploads: Uploads,
    ) -> None:
        self._sessions = sessions
        self._journal = journal
        self._store = store
        self._uploads = uploads
        self._attaching = anyio.Lock()
        self._fork_notes = ForkNotes(store, journal.flush)

    async def fork(self, key: str, new_key: str, before: str | None) -> None:
        async with (
            self._sessions.hold_locked(new_key) as new,
            self._sessions.hold(key) as source,
            AsyncExitStack() as stack,
        ):
            record = source.journal.record
            if not source.journal.is_stored:
                raise ConfigError(f"there is no session {key!r:.60}")
            if key == new_key or new.journal.record.thread or not new.idle:
                raise ConfigError(f"the session {new_key!r:.60} has a conversation already")
            plan = source.team.plan(record.choices, source.queue.role)
            runtime = source.team.holder(record)
            if not isinstance(runtime, Forks):
                raise ConfigError("this session's runtime cannot fork a conversation")
            cut = await self._cut(source, before)
            is_running = source.run is not None and source.run.id == cut.run
            commit, checkpoints = await source.workspace.files_before(cut, is_running=is_running)
            left_out = {checkpoint.run for checkpoint in record.checkpoints[len(checkpoints) :]}
            copy = streaming.Fork.of(Conversation())
            if record.thread and not record.fresh:
                thread, items = record.thread, await source.journal.transcript().snapshot()
                place = record.place_of(cut.mark)
                if isinstance(runtime, FindsForks):
                    await stack.enter_async_context(self._fork_notes.noted(key))
                copy = await streaming.fork(runtime, thread, items, place, plan.setup)
            if copy.thread is None:
                checkpoints = ()
            async with (
                _deleted_on_failure(runtime, copy.thread),
                new.journal.transcript().draft(copy.items) as adopt_transcript,
            ):
                if commit:
                    await source.workspace.copy_files(commit, new.workspace)
                await self._copy_uploads(source, new_key, cut)
                adopt_transcript()
                new.journal.update(
                    checkpoints=checkpoints,
                    requesters=_without_runs(record.requesters, left_out),
                    thread=copy.thread,
                    fresh=False,
                    choices=record.choices,
                    held_by=record.held_by,
                    override=record.override,
                    unanswered=record.unanswered_in_copy(copy.thread, cut.mark),
                    moved_marks=record.moved_marks,
                )
                new.journal.note_thread(copy.thread)
                self._journal.copy_history(HistoryCopy(key, new_key, cut.run))

    async def _copy_uploads(self, source: Session, new_key: str, cut: PastMessage) -> None:
        """Only those that came before the cut."""
        if not await anyio.Path(self._uploads.folder_of(source.key)).exists():
            return
        entries = source.queue.entries
        unsettled = [
            file for each in (*entries.waiting, *entries.delivered) for file in each.message.files
        ]
        until = math.inf
        if cut.run and not (source.run and source.run.id == cut.run):
            until = await self._time_of_last_file(source.key, cut.run)
        try:
            await self._uploads.copy(source.key, new_key, until, unsettled)
        except OSError as error:
            raise ConfigError(f"the session's files could not be copied: {error}") from error

    async def _time_of_last_file(self, key: str, before_run: str) -> float:
        at, after = 0.0, 0
        while page := await self._store.history(key, after, MAX_HISTORY_PAGE):
            for item in page:
                if item.run == before_run:
                    return at
                if item.files:
                    at = item.at
            after = page[-1].seq
        return at

    async def _cut(self, source: Session, before: str | None) -> PastMessage:
        """Return the first run that a fork is without. One that is going is always left out."""
        run = source.queue.run
        in_run = any(entry.id == before for entry in source.queue.entries.delivered)
        if run and (before is None or in_run):
            return PastMessage(run.id, run.mark, None)
        if before is None:
            return PastMessage(None, None, None)
        await self._journal.flush()
        past = await self._store.past_message(source.key, before)
        if past is None or past.mark is None:
            raise ConfigError(f"the history has no message {before!r:.60} that a run has taken")
        return past

    async def attach(self, key: str, thread: str) -> None:
        # One at a time, so that two sessions cannot both find the thread free.
        async with self._attaching, self._sessions.hold_locked(key) as session:
            _require_idle(session)
            plan = session.team.plan(session.journal.record.choices, None)
            if not isinstance(plan.runtime, KeepsThreads):
                raise ConfigError("this session's runtime has no threads of its own to attach")
            await self._journal.flush()
            if await self._store.session_of(thread) not in (None, key):
                raise ConfigError(f"the thread {thread!r:.60} belongs to another session")
            journal, undone = session.journal, session.undone
            unanswered = await self._unanswered_in(thread)
            if _is_carried_by_store(session, thread):
                clear_goal(session)
                journal.update(fresh=False, checkpoints=())
            elif undone and await undone.has(thread):
                async with journal.transcript().draft(undone.read(thread)) as adopt_transcript:
                    _go_on_in(session, thread, plan, unanswered)
                    adopt_transcript()
                await journal.flush()
                await undone.delete([thread])  # The store has it again, and will have more of it.
            else:
                await plan.runtime.check_thread(thread)
                _go_on_in(session, thread, plan, unanswered)

    async def _unanswered_in(self, thread: str) -> tuple[Unanswered, ...]:
        """What any session has left unanswered in the thread."""
        found: list[Unanswered] = []
        for key in await self._store.sessions_that_had(thread):
            if record := await self._store.session(key):
                found += record.ever_unanswered_in(thread)
        return tuple(dict.fromkeys(found))

    async def forget(self, key: str) -> None:
        self._sessions.locks.stop(key)
        async with self._sessions.hold_locked(key) as session:
            record = session.journal.record
            has_background = session.team.abilities(record.choices).has_background
            await Stopping(session, background=has_background and bool(record.thread)).wait()
            _require_idle(session)
            team, threads = session.team, await self._threads_of(session)
            threads = (*await self._fork_notes.lost_copies(key, team, threads), *threads)
            # Hosts may share a Codex home, where only the one that has a thread loaded can delete
            # it. So all of them are told of local threads. Nothing will name the others afterwards.
            travels = session.journal.travels
            on_hosts = tuple(held for held in threads if travels and _is_local(team, held))
            at_once = [held for held in threads if not (travels and _is_local(team, held))]
            await _delete_threads(team, at_once)
            await self._fork_notes.forget(key)
            await self._uploads.forget(key)
            if session.undone:
                await session.undone.delete(held.thread for held in threads)
            kept = await _remove_worktrees(session)
            await self._delete_transcript(session)
            forgotten = Forgotten(key, on_hosts, folder_name(key), time.time())
            self._sessions.erase(session, forgotten)
            if kept:
                self._journal.emit(kept)
            await self._journal.flush()
            await self._store.finish_forgetting(forgotten)
            await _delete_threads(team, on_hosts)  # This raises if one is still here.
            log.write(logging.INFO, "session forgotten", key)

    async def delete_leftovers(self, team: Team, leftovers: Sequence[Leftover]) -> None:
        """Delete this host's copies of forgotten sessions. Raises `ConfigError`."""
        await self._uploads.forget_older({left.folder: left.at for left in leftovers})
        await _delete_threads(team, [left.thread for left in leftovers if left.thread])

    async def _threads_of(self, session: Session) -> tuple[HeldThread, ...]:
        """Return its threads, newest first, less those that another session has since attached."""
        record, team = session.journal.record, session.team
        await self._journal.flush()
        threads = await self._store.threads(session.key)
        if record.thread:
            threads.insert(0, HeldThread(record.thread, record.held_by))
        holders = [None, *(name for name, profile in team.profiles.items() if profile.runtime)]
        for thread in reversed(record.past_threads):
            threads += [HeldThread(thread, holder) for holder in holders]
        own = []
        for held in dict.fromkeys(threads):
            is_stored_apart = isinstance(_runtime_of(team, held), DeletesThreads)
            if is_stored_apart and await self._store.session_of(held.thread) in (None, session.key):
                own.append(held)
        return tuple(own)

    async def _delete_transcript(self, session: Session) -> None:
        """Delete it and any draft in steps, so that a large one holds up no other session."""
        session.journal.start_conversation()
        await self._journal.flush()
        while await self._store.sweep():
            await anyio.lowlevel.checkpoint()
        await self._journal.flush()


def _without_runs(requesters: Mapping[str, str], runs: Container[str]) -> dict[str, str]:
    return {sender: run for sender, run in requesters.items() if run not in runs}


def _go_on_in(
    session: Session, thread: str, plan: Plan, unanswered: tuple[Unanswered, ...]
) -> None:
    _require_idle(session)
    clear_goal(session)
    session.journal.start_conversation()
    session.journal.update(thread=thread, held_by=session.team.holder_name(plan))
    session.journal.note_thread(thread)
    session.journal.set_unanswered(unanswered)


def _is_carried_by_store(session: Session, thread: str) -> bool:
    """Whether the session has that thread already, and this host's own copy may be out of date."""
    record = session.journal.record
    is_local = _is_local(session.team, HeldThread(thread, record.held_by))
    return session.journal.travels and is_local and record.thread == thread


def _runtime_of(team: Team, held: HeldThread) -> Runtime | None:
    return team.holder(SessionRecord(held_by=held.held_by))


def _is_local(team: Team, held: HeldThread) -> bool:
    runtime = _runtime_of(team, held)
    return runtime is not None and abilities_of(runtime).has_local_files


async def _delete_threads(team: Team, threads: Sequence[HeldThread]) -> None:
    """A runtime that fails keeps no other from deleting its own."""
    failures = []
    for runtime in team.runtimes:
        names = dict.fromkeys(held.thread for held in threads if _runtime_of(team, held) is runtime)
        if names and isinstance(runtime, DeletesThreads):
            try:
                await runtime.delete_threads(list(names))
            except ConfigError as error:
                failures.append(error)
    if failures:
        raise failures[0]


@asynccontextmanager
async def _deleted_on_failure(runtime: object, thread: str | None) -> AsyncIterator[None]:
    """Delete the copy if the block fails, since no session would name it to be forgotten."""
    try:
        yield
    except BaseException:
        if thread and isinstance(runtime, DeletesThreads):
            with anyio.move_on_after(_CLEAN_UP_WAIT_S, shield=True), suppress(MidturnError):
                await runtime.delete_threads([thread])
        raise


async def _remove_worktrees(session: Session) -> Notice | None:
    """Return a notice if a worktree has to be kept. The rest is forgotten all the same."""
    try:
        await session.workspace.remove()
    except ConfigError as error:
        log.write(logging.WARNING, f"a worktree was not removed: {error}", session.key)
        text = encodable(f"A worktree was not removed: {error}")
        return Notice(session=session.key, code="worktree_kept", text=text)
    return None


def _require_idle(session: Session) -> None:
    if not session.idle:
        raise ConfigError(f"the session {session.key!r:.60} has work; wait for it, or stop it")


# Undo


class UndoReport(Struct, frozen=True):
    """What an undo took back, and where that is kept.

    Attributes:
        run: The id of the run that was taken back.
        changed_files: The files that were put back.
        kept_ref: The git ref that has the files as they were before the undo.
        kept_thread: The thread that still has the run. `Harness.attach` returns to it.
        request: The first line of what that run was asked.
        passed_over: How many later runs had changed neither the files nor the conversation.
    """

    run: str
    changed_files: tuple[str, ...]
    kept_ref: str
    kept_thread: str | None
    request: str = ""
    passed_over: int = 0


def start_undo(session: Session, origin: Origin) -> Job[UndoReport]:
    """Take back the session's last run: its files, and its part of the conversation.

    All that can refuse comes first, and changes nothing. One commit then moves the session to the
    earlier conversation, and notes that the files have yet to follow. So an undo that is cut short
    has either not happened, or is finished at the worktree's next use.

    Call it under the session's lock. It and its job raise `ConfigError` and `NotAllowed`.
    """
    session.workspace.require_source()
    session.require_quiet()
    return session.start_job(Job(Command.UNDO, origin, partial(_undo, session, origin)))


async def _undo(session: Session, origin: Origin) -> tuple[UndoReport, str]:
    journal, workspace = session.journal, session.workspace
    # Whoever asks again after a crash means the same undo, and not one more.
    owed = journal.record.undoing or await _take_back_conversation(session, origin)
    try:
        await workspace.finish_undo()
    except ConfigError as error:
        text = f"the conversation is taken back, and the files follow once git can: {error}"
        raise Unfinished(text) from error
    async with workspace.opened(owed.source) as worktree:
        changed = (await worktree.changed_files(owed.commit, owed.newest))[:MAX_CHANGED_FILES]
    report = UndoReport(
        owed.run, tuple(changed), workspace.kept_ref, owed.thread, owed.request, owed.passed_over
    )
    exists = await anyio.to_thread.run_sync(lambda: [os.path.lexists(path) for path in changed])
    paths = dict(zip((os.path.relpath(p, worktree.path) for p in changed), exists, strict=True))
    return report, _describe_undo(report, paths, journal.record.checkpoints)


def _describe_undo(
    report: UndoReport, paths: Mapping[str, bool], left: Sequence[Checkpoint]
) -> str:
    """`paths` says of each changed file whether it exists now."""
    lines = [f"Took back {_name_run(report.request)}."]
    if report.passed_over:
        lines.append(f"Passed over {counted(report.passed_over, 'later run')} that did nothing.")
    lines += section("Files put back", (path for path in paths if paths[path]))
    lines += section("New files deleted", (path for path in paths if not paths[path]))
    if not paths:
        lines.append("It had changed no file, so the agent has only forgotten it.")
    if left and not paths:
        lines.append(f"Another /undo takes back {_name_run(left[-1].request)}.")
    if paths:
        lines.append(
            f"If that was a mistake, an operator can restore the files from {report.kept_ref}."
        )
    if report.kept_thread:
        lines.append(
            f"To get the conversation back, an operator can attach thread {report.kept_thread}."
        )
    return "\n".join(lines)


def _name_run(request: str) -> str:
    if not request:
        return "the last run"
    return f'the run for "{request}"'


def check_may_undo(reach: Reach, role: str | None, record: SessionRecord) -> None:
    if record.checkpoints:
        check_reach(reach, role, record.checkpoints[-1].role, "the last run")


def check_reach(reach: Reach, role: str | None, owner: str | None, what: str) -> None:
    """Raise `NotAllowed` unless `role` may end what belongs to `owner`."""
    if not reach.may_end(role, owner):
        raise NotAllowed(f"{what} belongs to the role {owner}, which yours does not steer")


async def _take_back_conversation(session: Session, origin: Origin) -> Undoing:
    journal = session.journal
    record = journal.record
    if record.fresh or not record.checkpoints:
        raise ConfigError("this conversation has no run left to take back")
    check_may_undo(session.queue.reach, origin.role, record)
    last = record.checkpoints[-1]
    async with session.workspace.opened(last.source) as worktree:
        plan = await worktree.plan_undo(last.commit, last.after, last.request)
    earlier = await _conversation_before(session, last)
    async with AsyncExitStack() as stack:
        if earlier:
            if session.undone and record.thread:
                await session.undone.keep(record.thread, await journal.transcript().snapshot())
            adopt = await stack.enter_async_context(journal.transcript().draft(earlier.items))
        session.require_quiet()
        owed = Undoing(
            run=last.run,
            source=last.source,
            commit=plan.commit,
            newest=plan.newest,
            thread=record.thread,
            request=last.request,
            passed_over=last.empty_runs_since,
        )
        if earlier:
            journal.move_to_thread(earlier.thread, last.mark)
            adopt()
        requesters = _without_runs(record.requesters, {last.run})
        journal.update(checkpoints=record.checkpoints[:-1], requesters=requesters, undoing=owed)
        journal.mark_undo(last.run, f"Took back {_name_run(last.request)}.", origin.sender)
    return owed


async def _conversation_before(session: Session, checkpoint: Checkpoint) -> streaming.Fork | None:
    """Fork the conversation before that run. Returns `None` if the run never got into it."""
    record, team = session.journal.record, session.team
    runtime = team.holder(record)
    if not isinstance(runtime, Forks):
        raise ConfigError("this session's runtime cannot take a conversation back")
    if checkpoint.mark is None:
        return None
    setup = team.plan_continuation(record, session.queue.role).setup
    items = await session.journal.transcript().snapshot()
    place = record.place_of(checkpoint.mark)
    async with AsyncExitStack() as stack:
        if isinstance(runtime, FindsForks):
            notes = ForkNotes(session.journal.store, session.journal.flush)
            await stack.enter_async_context(notes.noted(session.key))
        earlier = await streaming.fork(runtime, record.thread, items, place, setup)
        session.journal.note_thread(earlier.thread)
    return earlier


# The goal, which belongs to the conversation


def check_may_change_goal(reach: Reach, role: str | None, work: Work | WorkRecord) -> None:
    if work.goal and work.goal.state not in GOAL_IS_OVER:
        check_reach(reach, role, work.goal_origin.role, "the goal")


def clear_goal(session: Session) -> None:
    goal = current_goal(session)
    if goal:
        set_goal_state(session, goal, GoalState.CLEARED)


def current_goal(session: Session) -> Goal | None:
    goal = session.queue.work.goal
    if goal is None or goal.state is GoalState.CLEARED:
        return None
    return goal


def set_goal_state(session: Session, goal: Goal, state: GoalState) -> None:
    session.apply(facts.SetGoal(replace(goal, state=state), session.queue.work.goal_origin))


# The profile, the model and the effort


def configure(session: Session, changes: Mapping[str, str | None]) -> None:
    """Apply `changes`, which has those of `profile`, `model` and `effort` that were given."""
    fields = dict(changes)
    if "profile" in fields:
        fields |= {"by_host": fields.pop("profile"), "by_chat": None}
        session.team.profile(fields["by_host"])
    set_choices(session, replace(session.journal.record.choices, **fields))


def set_choices(session: Session, choices: Choices) -> None:
    check_word("model", choices.model)
    check_word("effort", choices.effort)
    team, queue = session.team, session.queue
    plan = team.plan(choices, None)
    is_in_use = queue.role_holds or queue.work.activity.background
    if is_in_use and plan.runtime is not team.holder(session.journal.record):
        raise ConfigError(
            f"the profile {choices.profile} has another runtime, and this one still has work of "
            "the session's; wait for it, or use /stop all"
        )
    session.journal.update(choices=choices)
