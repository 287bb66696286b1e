"""Who may use which chat command."""

import logging
from collections.abc import Awaitable, Callable
from typing import TypeAlias

import anyio

from harness.outbox import log
from harness.queue.commands import Command
from harness.queue.message import Message
from harness.runtimes.host_calls import HostCalls
from harness.sessions.session import Session

_AUTHORIZE_TIMEOUT_S = 10

Authorize: TypeAlias = Callable[[Message, Command], bool | Awaitable[bool]]


class Permissions:
    def __init__(self, authorize: Authorize | None, host_calls: HostCalls) -> None:
        self._authorize = authorize
        self._host_calls = host_calls

    async def allow(self, session: Session, message: Message, command: Command) -> bool:
        authorize = self._authorize
        if authorize is None:
            return _allowed_by_default(session, message, command)
        try:
            with anyio.fail_after(_AUTHORIZE_TIMEOUT_S):
                verdict = await self._host_calls.call(
                    "authorize", lambda: authorize(message, command)
                )
            return bool(verdict)
        except Exception as error:
            what = f"authorize gave no verdict on /{command}, so it is refused"
            log.write(logging.ERROR, what, message.session, message_id=message.id, error=error)
            return False


def _allowed_by_default(session: Session, message: Message, command: Command) -> bool:
    if command is not Command.APPROVE or not (session.run and session.approvals):
        return True
    # Two messages without a sender need not come from the same person.
    return bool(message.sender) and message.sender == session.run.sender
