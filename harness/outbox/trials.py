"""Keeps a host's suspects apart, be they posts or sessions, so that a crash points to one."""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio

POST_TRIAL_S = 5
_LOOK_EVERY_S = 0.1


class Trials:
    """Sessions go first, since other runs wait behind theirs: see `sessions/crash_guard.py`."""

    def __init__(self) -> None:
        self.next_at = -math.inf
        """No suspect is tried before then."""
        self.sessions_have_suspect: Callable[[], bool] = lambda: False
        self._posts = anyio.Semaphore(1)

    @asynccontextmanager
    async def of_post(self) -> AsyncIterator[None]:
        """Waits for the post's turn. Leave the block within `POST_TRIAL_S`."""
        async with self._posts:
            while self.sessions_have_suspect() or anyio.current_time() < self.next_at:
                await anyio.sleep(_LOOK_EVERY_S)
            self.next_at = anyio.current_time() + POST_TRIAL_S
            try:
                yield
            finally:
                self.next_at = -math.inf
