"""Makes the connectors that a config names, and runs them beside a harness."""

import importlib
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Any, Protocol

from harness import Config, ConfigError, Harness, StartupError
from harness.connectors.chat import ChatConnector
from harness.connectors.webhook import Webhook
from protocol.environment import take_secret


class Connector(Protocol):
    name: str

    def open(self, agent: Harness) -> AbstractAsyncContextManager[object]:
        """Work for the length of the block, and outlast errors, as `supervising.py` helps to."""


def make_connectors(config: Config) -> list[Connector]:
    """It takes their secrets out of the environment, so call it before the harness opens."""
    connectors: list[Connector] = []
    for name, section in config.connectors.given().items():
        connectors.append(_make_chat(name, section))
    # Each is taken once, as webhooks may share one.
    variables = sorted({hook.secret_env for hook in config.webhooks.values()})
    secrets = {variable: require_secret(variable, "a webhook's secret") for variable in variables}
    for name, hook in config.webhooks.items():
        connectors.append(Webhook(name, hook.url, secrets[hook.secret_env], channel=hook.channel))
    return connectors


def _make_chat(name: str, section: Any) -> ChatConnector:
    try:
        module = importlib.import_module(f"harness.connectors.{name}")
    except ModuleNotFoundError as error:
        raise StartupError(str(error)) from error
    shared = ("users", "rooms", "groups", "progress_s")
    settings = {key: value for key, value in section.given().items() if key in shared}
    return ChatConnector(module.from_config(section), **settings)


def require_secret(variable: str, what: str) -> str:
    """For a `from_config`. Raises `ConfigError`."""
    secret = take_secret(variable)
    if not secret:
        raise ConfigError(f"set the variable {variable} to {what}")
    if not (secret.isascii() and secret.isprintable()):
        raise ConfigError(f"{variable} has a character that cannot be part of {what}")
    return secret


@asynccontextmanager
async def running(agent: Harness, connectors: Sequence[Connector]) -> AsyncIterator[None]:
    """Leaving the block drains the harness first, so that its last replies still go out."""
    async with AsyncExitStack() as stack:
        for connector in connectors:
            await stack.enter_async_context(connector.open(agent))
        yield
        if connectors:
            await agent.drain()
