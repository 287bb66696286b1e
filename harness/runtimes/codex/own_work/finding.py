"""Asks Codex what goes on in a thread's family, after a time in which we could not hear it."""

from contextlib import suppress

import anyio

from harness.queue.work import BackgroundCommand
from harness.runtimes.codex import stopping
from harness.runtimes.codex.own_work.owners import Owners
from harness.runtimes.codex.own_work.session_work import SessionWork
from harness.runtimes.codex.tracking.subagent import Life, SubagentTracker
from harness.runtimes.left_commands import ended_notice
from protocol import CodexClient, CodexError, RpcError
from protocol.messages import Item, Thread

_LISTED_AFTER_S = 0.1


async def find_subagents(client: CodexClient, owners: Owners, work: SessionWork, root: str) -> None:
    await _adopt_listed(client, owners, root)
    for tracker in work.subagents(root):
        await _catch_up(client, tracker)
    work.publish()


async def find_unlisted(client: CodexClient, owners: Owners, work: SessionWork, root: str) -> None:
    """For the end of a recovery that found work going. Codex lists a new subagent only after a
    moment, so the first search misses one that began just before, and we hear nothing of it."""
    if work.live_subagents(root):
        await anyio.sleep(_LISTED_AFTER_S)
    with suppress(CodexError):  # The next connection searches again.
        await _adopt_listed(client, owners, root)
        for tracker in work.subagents(root):
            if not tracker.has_worked:
                await _catch_up(client, tracker)
    work.publish()


async def _adopt_listed(client: CodexClient, owners: Owners, root: str) -> None:
    listed: list[Thread] = []
    with suppress(RpcError):
        listed = await client.list_all(
            "thread/list", Thread, ancestorThreadId=root, useStateDbOnly=True
        )
    for thread in listed:
        if thread.status.type != "notLoaded":
            task = thread.preview or thread.agent_nickname or ""
            owners.adopt(thread.id, root, task, thread.model)


async def _catch_up(client: CodexClient, tracker: SubagentTracker) -> None:
    thread = tracker.thread
    try:
        if (await client.read_thread(thread)).status.type != "active":
            tracker.life = Life.IDLE
        else:
            # Only an active one is resumed, to be heard again: that would wake an idle one's goal.
            tracker.running("")
            if (await client.resume_thread(thread)).status.type != "active":
                tracker.life = Life.IDLE
        tracker.open_tools = {
            each.item_id: Item(id=each.item_id, command=each.command, process_id=each.process_id)
            for each in await stopping.terminals(client, thread)
        }
    except RpcError:
        tracker.life, tracker.open_tools = Life.IDLE, {}  # It is no longer loaded.


async def find_commands(
    client: CodexClient, work: SessionWork, thread: str, *, list_unknown: bool
) -> None:
    """An unknown command may be a stopped turn's, which must not pass for one to be spared."""
    try:
        running = {each.item_id: each.command for each in await stopping.terminals(client, thread)}
    except RpcError:
        return
    known = work.left_running.setdefault(thread, {})
    gone = [BackgroundCommand(id, known.pop(id)) for id in list(known) if id not in running]
    if list_unknown:
        known |= running
    work.publish()
    tell_ended(work, "while Codex was out of sight, or loaded the thread afresh", gone)


def tell_ended(
    work: SessionWork, why: str, commands: list[BackgroundCommand], subagents: int = 0
) -> None:
    if commands or subagents:
        work.line.emit(ended_notice(why, commands, subagents))
