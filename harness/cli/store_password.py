"""Keeps the database's password from the agent, whose commands can read its host's environment."""

import re
from urllib.parse import quote

from msgspec.structs import replace

from harness.config import Config
from protocol.environment import take_secret

_HAS_PASSWORD = re.compile(r"//[^/@:]*:[^/@]+@|[?&]password=")


def hide_store_password(config: Config) -> Config:
    """Call it before the harness opens. From then on, only the result knows the store."""
    take_secret("MIDTURN_STORE")
    if config.store is None:
        return config
    password = take_secret("PGPASSWORD")
    if not password or _HAS_PASSWORD.search(config.store):
        return config
    joint = "?"
    if joint in config.store:
        joint = "&"
    return replace(config, store=f"{config.store}{joint}password={quote(password, safe='')}")
