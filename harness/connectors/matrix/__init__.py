"""A bot on a Matrix homeserver. It needs the extra `matrix`, and runs on asyncio."""

from harness.extras import needing_extra

with needing_extra("matrix"):
    from harness.connectors.matrix.bot import Matrix, from_config

__all__ = ["Matrix", "from_config"]
