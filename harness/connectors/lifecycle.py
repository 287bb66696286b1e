"""Starts connectors beside a harness, restarts their work after errors, and stops them."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Protocol
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import anyio

from harness import ConfigError, Harness, HarnessClosed, MidturnError
from protocol.backoff import Backoff
from protocol.redaction import take_secret

_BACKOFF = Backoff(first_s=0.5, longest_s=30, jitter=0.2)
_HEALTHY_S = 60

log = logging.getLogger("midturn")


class Connector(Protocol):
    """A bot or a webhook. `name` is also the name of its outbox."""

    name: str

    def open(self, agent: Harness) -> AbstractAsyncContextManager[object]:
        """Serve `agent` for the length of the block. `supervise` helps to outlast errors."""


def require_secret(variable: str, what: str) -> str:
    """Take a secret out of the environment variable `variable`, for a `from_config`.

    `what` names the secret in the `ConfigError` that is raised if it is missing or malformed.
    """
    secret = take_secret(variable)
    if not secret:
        raise ConfigError(f"set the variable {variable} to {what}")
    if not (secret.isascii() and secret.isprintable()):
        raise ConfigError(f"{variable} has a character that cannot be part of {what}")
    return secret


def proxy_for(url: str) -> str | None:
    """Return the proxy that `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY` choose for `url`.

    aiohttp's `trust_env` would do this too, but would also send a login from `.netrc`.
    """
    address = urlsplit(url)
    proxy = getproxies().get(address.scheme)
    if not proxy or proxy_bypass(address.netloc):
        return None
    if "://" not in proxy:
        return f"http://{proxy}"
    return proxy


@asynccontextmanager
async def running(agent: Harness, connectors: Sequence[Connector]) -> AsyncIterator[None]:
    """Run `connectors` on the open harness `agent` for the length of the block.

    Leaving the block drains the harness first, so that its last replies still go out.
    """
    async with AsyncExitStack() as stack:
        for connector in connectors:
            await stack.enter_async_context(connector.open(agent))
        yield
        if connectors:
            await agent.drain()


async def supervise(name: str, work: Callable[[], Awaitable[None]]) -> None:
    """Call `work` again after each error, with a growing pause. `name` is for the log."""
    failures = 0
    while True:
        began = anyio.current_time()
        try:
            return await work()
        except Exception as raised:
            error = _first_error(raised)
        if isinstance(error, HarnessClosed):
            return None
        if anyio.current_time() - began > _HEALTHY_S:
            failures = 0
        pause_s = _BACKOFF.pause_s(failures)
        failures += 1
        # An SDK's error message may hold a URL with the token in it.
        why = type(error).__name__
        if isinstance(error, MidturnError):
            why = str(error)
        log.warning("%s: %s; trying again in %.1f s", name, why, pause_s)
        log.debug("%s failed here", name, exc_info=error)
        await anyio.sleep(pause_s)


def _first_error(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
