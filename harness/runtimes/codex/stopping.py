"""Interrupts a turn, and ends what it started. An interrupt alone leaves its commands running."""

from collections.abc import Callable, Collection
from contextlib import suppress

import anyio
import msgspec

from protocol import CodexClient, CodexError, NoActiveTurn, RpcError, WrongTurn

_RETRY_S = 0.05


class StopIgnored(Exception):
    """A turn did not end when it was told to."""


class Terminal(msgspec.Struct, rename="camel"):
    item_id: str
    process_id: str
    command: str = ""


async def interrupt(client: CodexClient, thread: str, turn_id: Callable[[], str | None]) -> None:
    """Ask until one request is taken, and never again: Codex does not answer a second one."""
    corrected = None
    with suppress(CodexError):
        while True:
            try:
                target = corrected or turn_id()
                if target is not None:
                    await client.interrupt_turn(thread, target)
                    return
            except WrongTurn as error:
                corrected = error.active_turn_id
            except NoActiveTurn:
                pass  # Too early: the turn has been accepted, and has not started yet.
            await anyio.sleep(_RETRY_S)


async def terminals(client: CodexClient, thread: str) -> list[Terminal]:
    """The thread's commands that are running."""
    return await client.list_all("thread/backgroundTerminals/list", Terminal, threadId=thread)


async def end_commands(client: CodexClient, thread: str, spared: Collection[str] = ()) -> None:
    """`spared` has the item ids of the commands that earlier runs left running."""
    if spared:
        with suppress(RpcError):
            for terminal in await terminals(client, thread):
                if terminal.item_id not in spared:
                    target = {"threadId": thread, "processId": terminal.process_id}
                    await client.request("thread/backgroundTerminals/terminate", target)
            return
    await client.request("thread/backgroundTerminals/clean", {"threadId": thread})
