"""Connectors carry messages and posts between a harness and a chat product.

They use only what `harness` exports. To add a product, read `platform.py`.
"""

from harness.connectors.chat import ChatConnector
from harness.connectors.starting import Connector, make_connectors, running
from protocol.environment import take_secret

__all__ = ["ChatConnector", "Connector", "make_connectors", "running", "take_secret"]
