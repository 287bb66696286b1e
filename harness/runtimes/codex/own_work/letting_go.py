"""Leaves a session to another host: ends what it has running here, and hears no more of it.

Another client's turn on a shared server is not ours to end. It goes on, and is the next owner's to
find.
"""

import logging
from contextlib import suppress

import anyio

from harness.runtimes.codex import stopping
from harness.runtimes.codex.own_work import ending, finding
from harness.runtimes.codex.own_work.owners import Owners
from harness.runtimes.codex.own_work.session_work import SessionWork
from harness.runtimes.codex.server import Link
from harness.runtimes.codex.settings import unsubscribe
from protocol import CodexError, RpcError

_POLL_S = 0.05

log = logging.getLogger("midturn.codex")


async def let_go(
    link: Link | None, owners: Owners, work: SessionWork, timeout_s: float, *, shared: bool
) -> None:
    """Takes at most twice `timeout_s`, and raises nothing."""
    threads = [*work.left_running, *work.children]
    try:
        if link and not link.connection.failure:
            with link.in_use():
                for thread in threads:
                    link.idle_threads.pop(thread, None)
                await _end_work(link, owners, work, timeout_s, shared)
                threads = [*work.left_running, *work.children]
                forget(link, owners, work)
                with anyio.move_on_after(timeout_s), suppress(CodexError):
                    for thread in threads:
                        await unsubscribe(link, thread)
    finally:
        forget(link, owners, work)


def forget(link: Link | None, owners: Owners, work: SessionWork) -> None:
    """Says nothing to Codex. On a shared server, its requests are from now on left to others."""
    for root in list(work.left_running):
        owners.forget(root)
        if link:
            link.idle_threads.pop(root, None)
            link.loaded_under.pop(root, None)


async def _end_work(
    link: Link, owners: Owners, work: SessionWork, timeout_s: float, shared: bool
) -> None:
    commands, subagents = work.commands(), len(work.live_subagents())
    try:
        with anyio.fail_after(timeout_s):
            if work.thread and (work.goal.active or (work.unclaimed.running and not shared)):
                await _end_turn(link, work, work.thread)
            await ending.end_subagents(link.client, owners, work, timeout_s)
            with_commands = list(filter(work.has_commands, work.left_running))
            await ending.end_commands(link.client, work, with_commands)
    except (CodexError, stopping.StopIgnored, TimeoutError) as error:
        text = "session %r leaves this host, and what it left running may go on: %s"
        log.warning(text, work.session, type(error).__name__, extra={"session": work.session})
        return
    finding.tell_ended(work, "since the session may move to another host", commands, subagents)


async def _end_turn(link: Link, work: SessionWork, thread: str) -> None:
    """The harness keeps the goal, and the next owner starts it again."""
    client = link.client
    if work.goal.active:
        work.goal.pausing()
        with suppress(RpcError):
            await client.request("thread/goal/set", {"threadId": thread, "status": "paused"})
    interrupted = None
    while (await client.read_thread(thread)).status.type == "active":
        last = await client.last_turn(thread)
        if last and last.id != interrupted:
            with suppress(RpcError):  # It has not started yet, or has just ended.
                await client.interrupt_turn(thread, last.id)
                interrupted = last.id
        await anyio.sleep(_POLL_S)
    await stopping.end_commands(client, thread)
