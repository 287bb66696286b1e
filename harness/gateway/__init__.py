"""The HTTP API and the console. Needs the extra `serve`."""

from harness.extras import needing_extra

with needing_extra("serve"):
    from harness.gateway.app import Gateway

__all__ = ["Gateway"]
