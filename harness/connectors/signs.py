"""Sends what is good to see and no loss to miss: reactions, typing, progress and remarks.

Signs give way to posts. They wait while a post goes out to their room, keep a pace, and leave a
rate limit's allowance alone for a while. One that still waits is replaced by its successor.
"""

import math
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import anyio

from harness.connectors.calls import SPARE_S, Calls, Method, log
from harness.connectors.platform import PlatformError, RateLimited, Unavailable
from protocol.tasks import background

MAX_WAITING = 1000
_TRIES = 5
_PAUSE_S = 5


@dataclass
class Sign:
    method: Method
    room: str
    call: Callable[[], Awaitable[object]]
    is_remark: bool = False
    """Words that someone waits for. They go as soon as a limit has ended."""
    tries: int = 0


class Signs:
    def __init__(self, calls: Calls, gap_s: float) -> None:
        self._calls = calls
        self._gap_s = gap_s
        self._waiting: dict[Hashable, Sign] = {}
        self._posting: Counter[str] = Counter()
        self._sending: set[str] = set()
        self._rests_until: dict[str, float] = {}
        self._changed = anyio.Event()

    def show(self, key: Hashable, sign: Sign) -> None:
        self._waiting[key] = sign
        if len(self._waiting) > MAX_WAITING:
            del self._waiting[next(iter(self._waiting))]
        self._changed.set()

    @contextmanager
    def giving_way(self, room: str) -> Iterator[None]:
        self._posting[room] += 1
        try:
            yield
        finally:
            self._posting -= Counter([room])
            self._changed.set()

    async def run(self) -> None:
        """Each room has one sign out at a time, so a room that hangs holds up no other."""
        self._sending.clear()
        async with background() as tasks:
            while True:
                self._changed = anyio.Event()
                soonest_s = math.inf
                for key, sign in list(self._waiting.items()):
                    wait_s = self._wait_s(sign)
                    if wait_s <= 0:
                        self._sending.add(sign.room)
                        tasks.start_soon(self._send, key, self._waiting.pop(key))
                    else:
                        soonest_s = min(soonest_s, wait_s)
                with anyio.move_on_after(soonest_s):
                    await self._changed.wait()

    def _wait_s(self, sign: Sign) -> float:
        if sign.room in self._posting or sign.room in self._sending:
            return math.inf
        rest_s = self._rests_until.get(sign.room, -math.inf) - anyio.current_time()
        if sign.is_remark:
            return max(rest_s, self._calls.wait_s(sign.method, sign.room))
        return max(rest_s, self._calls.wait_s(sign.method, sign.room, spare_s=SPARE_S))

    async def _send(self, key: Hashable, sign: Sign) -> None:
        rest_s = self._gap_s
        if sign.method == "typing":
            rest_s = 0
        try:
            await self._calls.make(sign.method, sign.room, sign.call)
        except PlatformError as error:
            log.debug("%s in %r failed: %s", sign.method, sign.room, error)
            sign.tries += 1
            if isinstance(error, Unavailable):
                rest_s = _PAUSE_S
            if isinstance(error, RateLimited | Unavailable) and sign.tries < _TRIES:
                self._waiting.setdefault(key, sign)
        now = anyio.current_time()
        self._rests_until = {room: end for room, end in self._rests_until.items() if end > now}
        self._rests_until[sign.room] = now + rest_s
        self._sending.discard(sign.room)
        self._changed.set()
