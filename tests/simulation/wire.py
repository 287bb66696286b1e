"""An in-memory connection. Each direction keeps its order, and may be slow, silent or cut."""

import math
from collections import deque

import trio
from msgspec.json import encode

from protocol import ConnectionClosed

_NOTICED_WITHIN_S = 120

LATER = object()
"""What a request's handler returns if it sees to the reply itself."""


class Refusal(Exception):
    def __init__(self, message, code=-32600, data=None):
        self.error = {"code": code, "message": message, "data": data}


class Wire:
    """`send` and `receive` are the client's `Transport`. The rest is for the server."""

    def __init__(self, world, server):
        self.server = server
        self.silent = self.initialized = False
        self.unanswered = 0
        self._world, self._agenda, self._weather = world, world.agenda, world.weather
        self._arrived = deque()
        self._reader = None
        self._up_at = self._down_at = 0
        self._ended = self._closed = False

    async def send(self, frame):
        if self._ended:
            raise ConnectionClosed("Codex is gone")
        if not (self.silent or self._closed):
            self.unanswered += b'"method"' in frame[:24]
            self._up_at = self._arrival(self._up_at)
            self._agenda.at(self._up_at, self._world.reaches_codex, self, frame)

    async def receive(self):
        if self._arrived:
            await trio.lowlevel.checkpoint()
        while not self._arrived:
            if self._ended:
                raise ConnectionClosed("Codex is gone")
            self._reader = trio.Event()
            await self._reader.wait()
        # A read may end anywhere, which lets other tasks run between any two frames.
        count = self._weather.pick(1, 2, 99, 99, 99, 99)
        return [self._arrived.popleft() for _ in range(min(count, len(self._arrived)))]

    def write(self, frame):
        if not (self.silent or self._closed):
            self._down_at = self._arrival(self._down_at)
            self._agenda.at(self._down_at, self._arrive, encode(frame))

    @property
    def caught_up_at(self):
        """When all that has been written will have arrived."""
        return math.inf if self.silent or self._closed else self._down_at

    def fall_silent(self):
        self._world.note("wire", "falls silent")
        self.silent = True
        self._agenda.after(_NOTICED_WITHIN_S, self._check_given_up)

    def _check_given_up(self):
        if not self._closed:
            self._world.broken("stuck", "the harness keeps a connection that has long been silent")

    def cut(self):
        """The far end goes. What it wrote last may or may not arrive."""
        self._world.note("wire", "cut")
        self._agenda.at(
            self._weather.pick(self._agenda.now, self._behind(self._down_at)), self._end
        )
        self.close()

    def close(self):
        """The server still reads what was sent before."""
        if not self._closed:
            self._closed = True
            self._agenda.at(self._behind(self._up_at), self.server.hang_up, self)

    def _behind(self, last):
        return max(last, self._agenda.now)

    def _arrival(self, last):
        weather = self._weather
        if weather.strikes("stall"):
            return max(last, self._agenda.now + weather.pick(0.3, 1, 3))
        return last if last >= self._agenda.now else self._agenda.now + weather.lag()

    def _arrive(self, frame):
        if not self._ended:
            self._world.note("<-", frame)
            self._arrived.append(frame)
            self._wake_reader()

    def _end(self):
        self._ended = True
        self._wake_reader()

    def _wake_reader(self):
        if self._reader is not None:
            self._agenda.wake(self._reader)
            self._reader = None
