"""A bound for what is remembered of threads, which Codex may drop without a word."""

from collections import OrderedDict
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


def remember(recent: OrderedDict[Key, Value], key: Key, value: Value, limit: int) -> None:
    """Set `key`, and past `limit` forget the key that was set longest ago."""
    recent[key] = value
    recent.move_to_end(key)
    if len(recent) > limit:
        recent.popitem(last=False)
