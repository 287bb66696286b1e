"""Takes back a session's last run: its files, and its part of the conversation.

All that can refuse comes first, and changes nothing. One commit to the store then moves the
session to the earlier conversation, and notes that the files are owed. So an undo that is cut short
has either not happened, or is finished at the worktree's next use.
"""

from contextlib import AsyncExitStack

from msgspec import Struct

from harness.errors import ConfigError, NotAllowed
from harness.runtimes import streaming
from harness.runtimes.setup import Forks
from harness.sessions import planning
from harness.sessions.session import Session
from harness.sessions.worktree_run import MAX_CHANGED_FILES
from harness.store.records import Checkpoint, Undoing


class UndoReport(Struct, frozen=True):
    run: str
    changed_files: tuple[str, ...]
    """Those that were put back."""
    kept_ref: str
    """The git ref that has the files as they were before the undo."""
    kept_thread: str | None
    """The thread that still has the run. `Harness.attach` returns to it."""


class UndoUnfinished(ConfigError):
    """The conversation is taken back, and the files are still owed."""


async def undo(session: Session, role: str | None) -> UndoReport:
    """Call it inside the session's turnstile. Raises `ConfigError` and `NotAllowed`."""
    journal, workspace = session.journal, session.workspace
    workspace.require_source()
    _require_quiet(session)
    # Whoever asks again after a crash means the same undo, and not one more.
    owed = journal.record.undoing or await _take_back_conversation(session, role)
    try:
        await workspace.finish_undo()
    except ConfigError as error:
        text = f"the conversation is taken back, and the files follow once git can: {error}"
        raise UndoUnfinished(text) from error
    worktree = await workspace.open(owed.source)
    changed = await worktree.changed_files(owed.commit, owed.newest)
    return UndoReport(owed.run, tuple(changed[:MAX_CHANGED_FILES]), workspace.kept_ref, owed.thread)


async def _take_back_conversation(session: Session, role: str | None) -> Undoing:
    journal = session.journal
    record = journal.record
    if record.fresh or not record.checkpoints:
        raise ConfigError("this conversation has no run left to take back")
    last = record.checkpoints[-1]
    if not session.queue.reach.may_end(role, last.role):
        raise NotAllowed(
            f"the last run belongs to the role {last.role}, which yours does not steer"
        )
    worktree = await session.workspace.open(last.source)
    await worktree.commit_of(last.commit)
    newest = await worktree.checkpoint("Save the worktree before an undo")
    earlier = await _conversation_before(session, last)
    async with AsyncExitStack() as stack:
        if earlier:
            journal.note_thread(earlier.thread)
            adopt = await stack.enter_async_context(journal.transcript().draft(earlier.items))
        _require_quiet(session)
        owed = Undoing(last.run, last.source, last.commit, newest, record.thread)
        if earlier:
            planning.move_to_thread(journal, earlier.thread)
            adopt()
        journal.update(checkpoints=record.checkpoints[:-1], undoing=owed)
    return owed


async def _conversation_before(session: Session, checkpoint: Checkpoint) -> streaming.Fork | None:
    """`None` if the run never got into the conversation."""
    record, team = session.journal.record, session.team
    runtime = team.holder(record)
    if not isinstance(runtime, Forks):
        raise ConfigError("this session's runtime cannot take a conversation back")
    if checkpoint.mark is None:
        return None
    setup = planning.plan_continuation(team, record, session.queue.role).setup
    items = await session.journal.transcript().snapshot()
    return await streaming.fork(runtime, record.thread, items, checkpoint.mark, setup)


def _require_quiet(session: Session) -> None:
    if not session.queue.idle:
        raise ConfigError("the session has work; wait for it, or stop it")
    if session.queue.work.activity.background:
        # It could swap a folder for a link while git writes there, outside any sandbox.
        raise ConfigError(
            "a command that was left running could still write; end it with /stop all"
        )
