"""Connectors carry messages and posts between a harness and a chat product.

They use only what `harness` exports. To add a product, read `platform.py`.
"""

import importlib
from typing import Any

from harness import Config, StartupError
from harness.connectors.chat import ChatConnector
from harness.connectors.lifecycle import Connector, require_secret, running
from harness.connectors.webhook import Webhook

__all__ = ["ChatConnector", "make_connectors", "running"]


def make_connectors(config: Config) -> list[Connector]:
    """Make the bots and webhooks that `config` names. Raises `ConfigError` and `StartupError`.

    It takes their secrets out of the environment, so call it before the harness opens.
    """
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
    shared = ("users", "rooms", "groups", "context_from", "progress_s")
    settings = {key: value for key, value in section.given().items() if key in shared}
    return ChatConnector(module.from_config(section), **settings)
