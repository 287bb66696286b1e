"""Ends a request whose token is revoked while it is open, whatever its operation.

The token is checked again before anything passes in either direction. To the handler, a revocation
looks as if the client had left.
"""

from collections.abc import Callable
from enum import Enum, auto

import anyio
from starlette.types import Message, Receive, Scope, Send

from harness.gateway.answers import as_error, unauthorized
from protocol.tasks import background

IDLE_CHECK_S = 0.5


class _Answer(Enum):
    NOT_BEGUN = auto()
    BEGUN = auto()
    OVER = auto()


class Revocable:
    def __init__(
        self, is_valid: Callable[[], bool], scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._is_valid = is_valid
        self._scope = scope
        self._receive = receive
        self._send = send
        self._answer = _Answer.NOT_BEGUN

    async def receive(self) -> Message:
        async def watch() -> None:
            while self._is_valid():
                await anyio.sleep(IDLE_CHECK_S)
            tasks.cancel_scope.cancel()

        async with background() as tasks:
            tasks.start_soon(watch)
            message = await self._receive()
            if self._is_valid():
                return message
        await self._end()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if not self._is_valid():
            await self._end()
        if self._answer is _Answer.OVER:
            return
        self._answer = _Answer.BEGUN
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self._answer = _Answer.OVER
        await self._send(message)

    async def _end(self) -> None:
        answer, self._answer = self._answer, _Answer.OVER
        if answer is _Answer.NOT_BEGUN:
            await as_error(unauthorized())(self._scope, self._receive, self._send)
        elif answer is _Answer.BEGUN:
            await self._send({"type": "http.response.body"})
