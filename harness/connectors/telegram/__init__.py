"""A Telegram bot, by long polling. It needs the extra `telegram`, and runs on asyncio."""

from harness.extras import needing_extra

with needing_extra("telegram"):
    from harness.connectors.telegram.bot import Telegram, from_config

__all__ = ["Telegram", "from_config"]
