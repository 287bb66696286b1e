"""Keeps a connector's work going for as long as the harness is open."""

from collections.abc import Awaitable, Callable

import anyio

from harness import HarnessClosed, MidturnError
from harness.connectors.calls import log
from protocol.backoff import Backoff

_BACKOFF = Backoff(first_s=0.5, longest_s=30, jitter=0.2)
_HEALTHY_S = 60


async def supervise(name: str, work: Callable[[], Awaitable[None]]) -> None:
    """Call `work` again after each error, with a growing pause. Ends when it returns."""
    failures = 0
    while True:
        began = anyio.current_time()
        try:
            return await work()
        except Exception as raised:
            error = first_error(raised)
        if isinstance(error, HarnessClosed):
            return None
        if anyio.current_time() - began > _HEALTHY_S:
            failures = 0
        pause_s = _BACKOFF.pause_s(failures)
        failures += 1
        # An SDK's own words may hold a URL with the token in it.
        why = type(error).__name__
        if isinstance(error, MidturnError):
            why = str(error)
        log.warning("%s: %s; trying again in %.1f s", name, why, pause_s)
        log.debug("%s failed here", name, exc_info=error)
        await anyio.sleep(pause_s)


def first_error(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
