"""A Slack app, in Socket Mode. It needs the extra `slack`, and runs on asyncio."""

from harness.extras import needing_extra

with needing_extra("slack"):
    from harness.connectors.slack.bot import Slack, from_config

__all__ = ["Slack", "from_config"]
