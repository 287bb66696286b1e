"""Lets a session's messages in one at a time, in the order of their `submit` calls.

On its way in a message may wait for the store, for its images or for `authorize`. A later one must
not pass it meanwhile, and a stop must not miss it.
"""

from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio


class Place:
    def __init__(self, role: str | None) -> None:
        self.role = role
        self.stopped = False
        """The session was stopped after this message was submitted."""
        self.turn: anyio.Event | None = None


class Turnstiles:
    def __init__(self) -> None:
        self._lines: dict[str, deque[Place]] = {}

    @asynccontextmanager
    async def enter(self, session: str, role: str | None = None) -> AsyncIterator[Place]:
        line, place = self._lines.setdefault(session, deque()), Place(role)
        line.append(place)
        try:
            if line[0] is not place:
                place.turn = anyio.Event()
                await place.turn.wait()
            yield place
        finally:
            line.remove(place)
            if not line:
                del self._lines[session]
            elif line[0].turn:
                line[0].turn.set()

    def stop(self, session: str, may_end: Callable[[str | None], bool] = lambda role: True) -> None:
        for place in self._lines.get(session, ()):
            place.stopped |= may_end(place.role)
