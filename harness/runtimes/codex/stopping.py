"""Interrupts a turn, and ends what it started. An interrupt alone leaves its commands running."""

from collections.abc import Callable
from contextlib import suppress

import anyio

from harness.runtimes.codex.server import Link
from protocol import CodexError, NoActiveTurn, RpcError, WrongTurn

_RETRY_S = 0.05


async def interrupt(link: Link, thread: str, turn_id: Callable[[], str | None]) -> None:
    """Ask until one request is taken, and never again: Codex does not answer a second one."""
    corrected = None
    with suppress(CodexError):
        while True:
            try:
                target = corrected or turn_id()
                if target:
                    await link.client.interrupt_turn(thread, target)
                    return
            except WrongTurn as error:
                corrected = error.active_turn_id
            except NoActiveTurn:
                pass  # Too early: the turn has been accepted, and has not started yet.
            await anyio.sleep(_RETRY_S)


async def end_commands(link: Link, thread: str) -> None:
    """Spare the commands that earlier runs left running."""
    request, params = link.client.request, {"threadId": thread}
    spared = link.spared_commands.get(thread)
    if spared:
        with suppress(RpcError):
            for terminal in (await request("thread/backgroundTerminals/list", params))["data"]:
                if terminal["itemId"] not in spared:
                    target = {**params, "processId": terminal["processId"]}
                    await request("thread/backgroundTerminals/terminate", target)
            return
    await request("thread/backgroundTerminals/clean", params)


async def end_subagent(link: Link, thread: str) -> None:
    turn_id = link.running_turns.get(thread)
    if turn_id:
        with suppress(RpcError):
            await link.client.interrupt_turn(thread, turn_id)
    with suppress(RpcError):
        await end_commands(link, thread)
