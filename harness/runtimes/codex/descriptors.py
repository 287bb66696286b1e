"""Keeps a local Codex from running out of file descriptors, which fails its threads at random.

Each loaded thread holds some, and more for each MCP server. The soft limit is raised. If the hard
one is low as well, idle threads are unloaded to make room, and a thread waits for its turn to load.
Both need Linux.
"""

import logging
import os
import resource
import sys
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio

from harness.runtimes.codex.supervisor import Link

UNLOAD_SOON = {"thread_unload_delay_secs": 1}
"""A thread's configuration. Codex otherwise keeps a thread for a minute after it was given up."""

_WANTED = 65_536
"""Commands inherit the limit, and some programs take time in proportion to it."""
_AMPLE = 16_384
_FOR_A_NEW_THREAD = 24
_STARTING_S = 1
"""For this long, a thread may not have opened all that it will."""
_SHARE_FOR_THREADS = 0.75
"""The rest is for commands, and for connections to the model."""
_UNLOADED_AT_ONCE = 16
_POLL_S = 0.05
_WAIT_S = 120

log = logging.getLogger("midturn.codex")


def limit() -> int:
    """The soft limit that Codex gets."""
    soft, hard = (_capped(each) for each in resource.getrlimit(resource.RLIMIT_NOFILE))
    return max(soft, hard)


def are_scarce() -> bool:
    return sys.platform == "linux" and limit() < _AMPLE


def raise_limit(pid: int | None) -> None:
    """Of Codex alone: the host's own limit is its own business."""
    if sys.platform == "linux" and pid:
        with suppress(OSError):
            soft, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
            if _capped(soft) < _capped(hard):
                resource.prlimit(pid, resource.RLIMIT_NOFILE, (_capped(hard), hard))


class LoadLimiter:
    def __init__(
        self,
        release_oldest: Callable[[Link, int], Awaitable[None]],
        has_threads: Callable[[], bool],
    ) -> None:
        self._release_oldest = release_oldest
        self._has_threads = has_threads
        self._budget = limit() * _SHARE_FOR_THREADS
        self._starting: deque[float] = deque()
        self._queue = anyio.Lock()

    async def wait_for_room(self, link: Link) -> None:
        """Wait until one more thread can be loaded. In the end it is tried all the same."""
        async with self._queue:
            with anyio.move_on_after(_WAIT_S):
                while not await self._take_place(link):
                    await anyio.sleep(_POLL_S)
                return
        log.warning("Codex is near its limit of %d open files: raise `ulimit -Hn`", limit())

    async def _take_place(self, link: Link) -> bool:
        now = anyio.current_time()
        while self._starting and self._starting[0] < now - _STARTING_S:
            self._starting.popleft()
        used = _open_files(link.connection.pid)
        if used + _FOR_A_NEW_THREAD > self._budget * _SHARE_FOR_THREADS:
            await self._release_oldest(link, _UNLOADED_AT_ONCE)
        is_alone = not (self._starting or link.runs or self._has_threads())
        if is_alone or used + _FOR_A_NEW_THREAD * (len(self._starting) + 1) <= self._budget:
            self._starting.append(now)
            return True
        return False


def _open_files(pid: int | None) -> int:
    try:
        return len(os.listdir(f"/proc/{pid}/fd"))
    except OSError:
        return 0


def _capped(files: int) -> int:
    if files == resource.RLIM_INFINITY:
        return _WANTED
    return min(files, _WANTED)
