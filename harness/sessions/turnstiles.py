"""Lets a session's messages in one at a time, in the order of their `submit` calls.

On its way in a message may wait for the store, for its images or for `authorize`. A later one must
not pass it meanwhile, and a stop must not miss it.
"""

from collections import deque
from collections.abc import Callable
from typing import Self

import anyio


class Place:
    """A class, since every message has one, and a generator's block costs several times as much."""

    __slots__ = ("_lines", "_session", "_turn", "role", "stopped")

    def __init__(self, lines: dict[str, deque["Place"]], session: str, role: str | None) -> None:
        self.role = role
        self.stopped = False
        """The session was stopped after this message was submitted."""
        self._lines = lines
        self._session = session
        self._turn: anyio.Event | None = None

    async def __aenter__(self) -> Self:
        line = self._lines.setdefault(self._session, deque())
        line.append(self)
        if line[0] is not self:
            self._turn = anyio.Event()
            try:
                await self._turn.wait()
            except BaseException:
                await self.__aexit__()
                raise
        return self

    async def __aexit__(self, *_: object) -> None:
        line = self._lines[self._session]
        line.remove(self)
        if not line:
            del self._lines[self._session]
        elif line[0]._turn:
            line[0]._turn.set()


class Turnstiles:
    def __init__(self) -> None:
        self._lines: dict[str, deque[Place]] = {}

    def enter(self, session: str, role: str | None = None) -> Place:
        return Place(self._lines, session, role)

    def stop(self, session: str, may_end: Callable[[str | None], bool] = lambda role: True) -> None:
        for place in self._lines.get(session, ()):
            place.stopped |= may_end(place.role)
