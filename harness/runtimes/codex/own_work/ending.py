"""Ends a session's subagents and its commands.

An interrupt of the parent leaves its subagents running, and an interrupt of any thread leaves that
thread's commands running. Each has to be ended by itself, and is ended only once Codex says so.
"""

from contextlib import suppress

import anyio

from harness.runtimes.codex import stopping
from harness.runtimes.codex.own_work.owners import Owners
from harness.runtimes.codex.own_work.session_work import SessionWork
from harness.runtimes.codex.tracking.subagent import Life, SubagentTracker
from protocol import CodexClient, RpcError
from protocol.tasks import background

_NEXT_TURN_WAIT_S = 1
_COMMANDS_WAIT_S = 2
_COMMANDS_RETRY_S = 0.25


async def end_subagents(
    client: CodexClient, owners: Owners, work: SessionWork, timeout_s: float
) -> None:
    """Raises `StopIgnored`. A subagent may spawn another until the moment that it is stopped."""
    with anyio.move_on_after(timeout_s) as deadline:
        await owners.settled()
        while work.live_subagents():
            for tracker in work.live_subagents():
                await _end_turn(client, work, tracker, timeout_s)
            await owners.settled()
    if deadline.cancelled_caught and work.live_subagents():
        raise stopping.StopIgnored
    worked = [each.thread for each in work.subagents() if each.has_worked or each.commands]
    await end_commands(client, work, worked)


async def end_commands(client: CodexClient, work: SessionWork, threads: list[str]) -> None:
    """All of these threads' commands, whichever run started them."""
    for thread in threads:
        await _end_commands(client, work, thread)
        work.forget_commands(thread)
    work.publish()


async def _end_turn(
    client: CodexClient, work: SessionWork, tracker: SubagentTracker, timeout_s: float
) -> None:
    if tracker.has_goal:
        # Codex refuses this for the second generation, whose goal an interrupt ends as well.
        with suppress(RpcError):
            pause = {"threadId": tracker.thread, "status": "paused"}
            await client.request("thread/goal/set", pause)
    if not await work.wait_until(lambda: tracker.life is not Life.BETWEEN_TURNS, _NEXT_TURN_WAIT_S):
        tracker.life = Life.IDLE
    turn_id = tracker.turn_id

    def has_ended() -> bool:
        return tracker.life is not Life.RUNNING or tracker.turn_id != turn_id

    if not has_ended():
        async with background() as tasks:
            tasks.start_soon(_raise_when_closed, client)
            tasks.start_soon(stopping.interrupt, client, tracker.thread, lambda: turn_id)
            await work.wait_until(has_ended, timeout_s)


async def _raise_when_closed(client: CodexClient) -> None:
    raise await client.connection.wait_closed()


async def _end_commands(client: CodexClient, work: SessionWork, thread: str) -> None:
    """A command that was just being started is not listed yet, so ask until all have ended."""
    deadline = anyio.current_time() + _COMMANDS_WAIT_S
    with suppress(RpcError):
        while True:
            await stopping.end_commands(client, thread)
            ended = await work.wait_until(lambda: not work.has_commands(thread), _COMMANDS_RETRY_S)
            if ended or anyio.current_time() >= deadline:
                return
