"""Connectors carry messages and posts between a harness and a chat product.

They use only what `harness` exports. To add a product, read `platform.py`.
"""

from harness.connectors.chat import ChatConnector
from harness.connectors.starting import make_connectors, running

__all__ = ["ChatConnector", "make_connectors", "running"]
