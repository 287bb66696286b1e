"""Flags over environment over file."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from harness.config.files import read_files
from harness.config.sections import CodexSection, Config, LoopSection, QueueSection, Section
from harness.config.type_checks import check_keys, check_value
from harness.errors import ConfigError

SETTINGS = {
    "runtime": "runtime",
    "state_dir": "state_dir",
    "store": "store",
    "mode": "queue.mode",
    "debounce": "queue.debounce_ms",
    "model": "codex.model",
    "codex": "codex.binary",
    "url": "codex.url",
    "cwd": "codex.cwd",
    "sandbox": "codex.sandbox",
    "approval_policy": "codex.approval_policy",
    "guard": "codex.guard",
    "base_url": "loop.base_url",
    "api": "loop.api",
}
"""What a flag or a variable can set, and its key in the file."""

ALSO_SETS = {"model": ("loop", "pi"), "cwd": ("acp", "pi")}
"""The further tables in which a setting has the same key."""

_SECTIONS: dict[str, type[Section]] = {
    "": Config,
    "queue": QueueSection,
    "codex": CodexSection,
    "loop": LoopSection,
}
_BOOLEANS = {"1": True, "true": True, "0": False, "false": False}


def load_config(path: str | os.PathLike[str] | None = None, **overrides: Any) -> Config:
    """Read a TOML file, or an OpenClaw file, under the `MIDTURN_` variables and `overrides`.

    Without `path`, the file is the one that `MIDTURN_CONFIG` names, or none. `overrides` are named
    as the flags are, and `None` sets nothing. Raises `ConfigError`.
    """
    check_keys(overrides, SETTINGS, "")
    return layered(path, overrides, spell=str)


def layered(
    path: str | os.PathLike[str] | None, overrides: Mapping[str, Any], spell: Callable[[str], str]
) -> Config:
    """`spell` gives an override's name as an error should show it."""
    path = path or os.environ.get("MIDTURN_CONFIG")
    layers, files = [], []
    if path:
        files.append(os.path.abspath(os.path.expanduser(path)))
        layers += read_files(Path(os.path.expanduser(path)))
    environment: dict[str, Any] = {
        name: os.environ.get(_variable(name)) or None for name in SETTINGS
    }
    guard = environment["guard"]
    if guard:
        environment["guard"] = _BOOLEANS.get(guard.lower(), guard)
    layers += [_layer(environment, _variable), _layer(overrides, spell)]
    merged: dict[str, Any] = {}
    for layer in layers:
        _choose_server(merged.get("codex", {}), layer.get("codex", {}))
        _merge(merged, layer)
    if "openclaw" in merged:
        files.append(merged["openclaw"])
    return msgspec.convert(merged, Config).changed(files)


def _variable(name: str) -> str:
    return f"MIDTURN_{name.upper()}"


def _layer(settings: Mapping[str, Any], spell: Callable[[str], str]) -> dict[str, Any]:
    layer: dict[str, Any] = {}
    for name, value in settings.items():
        if value is None:
            continue
        section, _, key = SETTINGS[name].rpartition(".")
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        table = layer
        if section:
            table = layer.setdefault(section, {})
        table[key] = check_value(_SECTIONS[section], key, value, spell(name))
        for further in ALSO_SETS.get(name, ()):
            layer.setdefault(further, {})[key] = value
    return layer


def _choose_server(weaker: dict[str, Any], stronger: dict[str, Any]) -> None:
    """A server to start and a server to connect to are one choice, so the stronger layer's wins."""
    if "url" in stronger and ("binary" in stronger or "home" in stronger):
        raise ConfigError("codex.url names a running server, so its binary and home cannot be set")
    if "url" in stronger:
        weaker.pop("binary", None)
        weaker.pop("home", None)
    if "binary" in stronger:
        weaker.pop("url", None)


def _merge(into: dict[str, Any], layer: Mapping[str, Any]) -> None:
    for key, value in layer.items():
        if isinstance(value, dict) and isinstance(into.get(key), dict):
            _merge(into[key], value)
        else:
            into[key] = value
