"""Codex's configuration as a request gives it: tables, whose keys may be dotted."""

from collections.abc import Mapping
from typing import Any


def as_tables(config: Mapping[str, Any]) -> dict[str, Any]:
    """Codex applies dotted keys in any order, so one could replace a table that another fills."""
    tables: dict[str, Any] = {}
    for key, value in config.items():
        for name in reversed(key.split(".")):
            value = {name: value}
        tables = merged(tables, value)
    return tables


def merged(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(below)
    for name, value in above.items():
        if isinstance(value, Mapping):
            under = result.get(name)
            if not isinstance(under, Mapping):
                under = {}
            value = merged(under, value)
        result[name] = value
    return result
