"""Who may use which chat command."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future
from typing import TypeAlias

import anyio

from harness import log
from harness.queue.commands import Command, Invocation
from harness.queue.message import Message
from harness.runtimes.host_calls import HostCalls
from harness.sessions.session import Session

_AUTHORIZE_TIMEOUT_S = 10

Authorize: TypeAlias = Callable[[Message, Command], bool | Awaitable[bool]]


class Permissions:
    def __init__(self, authorize: Authorize | None, host_calls: HostCalls) -> None:
        self._authorize = authorize
        self._host_calls = host_calls

    async def allow(self, session: Session, message: Message, invocation: Invocation) -> bool:
        authorize, command = self._authorize, invocation.command
        roles = session.team.roles
        listed = roles.get(message.role).commands
        if listed is not None and command not in listed:
            return False
        if authorize is None and roles:
            return True  # Whose requests a role may approve is checked as it does so.
        if authorize is None:
            return _allowed_by_default(session, message, invocation)
        try:
            with anyio.fail_after(_AUTHORIZE_TIMEOUT_S):
                verdict = await self._host_calls.call(
                    "authorize", lambda: authorize(message, command)
                )
            if callable(verdict) or isinstance(verdict, Future | Iterator | AsyncIterator):
                # Each of these is true, whatever it would have come to.
                raise TypeError(f"authorize returned a {type(verdict).__name__}, not a verdict")
            return bool(verdict)
        except Exception as error:
            what = f"authorize gave no verdict on /{command}, so it is refused"
            log.write(logging.ERROR, what, message.session, message_id=message.id, error=error)
            return False


def _allowed_by_default(session: Session, message: Message, invocation: Invocation) -> bool:
    if invocation.command is not Command.APPROVE:
        return True
    named = invocation.argument.lower()
    owners = [each.sender for each in session.approvals.requests if named in ("", each.request_id)]
    if not owners:
        return True  # It will be told that there is no such request.
    # Two messages without a sender need not come from the same person.
    return bool(message.sender) and message.sender in owners
