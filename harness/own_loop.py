"""Refuses a call from another event loop or process, which would wake no task and never end."""

import os

import anyio
from anyio.lowlevel import current_token

from harness.errors import HarnessClosed

FORKED = "the harness was opened before this process was forked: open one in each worker instead"


class OwnLoop:
    """Remembers the process and the event loop in which it was made."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._loop = current_token().native_token

    def require(self) -> None:
        if os.getpid() != self._pid:
            raise HarnessClosed(FORKED)
        try:
            is_own = current_token().native_token is self._loop
        except anyio.NoEventLoopError:
            return  # A thread with no loop awaits nothing, and may read, as with `load`.
        if not is_own:
            raise HarnessClosed(
                "the harness was opened in another event loop: call it from the loop that entered "
                "its block, or use BlockingHarness, which any thread may call"
            )
