"""Reads Midturn's TOML file, and the queue block of an OpenClaw file."""

import os
import tomllib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness.config.sections import FORMAT_VERSION, Config, QueueSection
from harness.config.type_checks import check_keys, check_section, check_table, check_value, subkey
from harness.errors import ConfigError
from harness.team import Profile, Role, check_word

MAX_FILE_BYTES = 1024 * 1024

_OPENCLAW = {"mode": "mode", "debounceMs": "debounce_ms", "cap": "cap", "drop": "drop"}
_OPENCLAW_BY_CHANNEL = {"byChannel": "mode", "debounceMsByChannel": "debounce_ms"}
_MIDTURN_ONLY = set(Config.__struct_fields__) - {"version", "channels", "acp"}
"""OpenClaw has keys of those three names too."""


def read_files(path: Path) -> list[dict[str, Any]]:
    """The checked settings of this file and of the one that it names, weakest first."""
    if path.suffix.lower() in (".json", ".json5"):
        return [_read_openclaw(path)]
    values = _read_toml(path)
    if "openclaw" in values:
        return [_read_openclaw(Path(values["openclaw"])), values]
    return [values]


def _read_toml(path: Path) -> dict[str, Any]:
    with _errors_naming_file(path):
        table = tomllib.loads(_read_text(path))
        version = table.get("version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ConfigError(
                f"version {version} is newer than this Midturn reads ({FORMAT_VERSION}); "
                "upgrade Midturn"
            )
        values = check_section(Config, table)
        if "main" in values.get("lanes", {}) and "max_concurrent" in values.get("limits", {}):
            raise ConfigError("lanes.main and limits.max_concurrent set the same limit; keep one")
        _check_team(values)
    _make_paths_absolute(values, path.absolute().parent)
    return values


def _make_paths_absolute(values: dict[str, Any], folder: Path) -> None:
    """A relative path means the same wherever the command is run."""
    codex = values.get("codex", {})
    paths = [(values, "state_dir"), (values, "openclaw"), (codex, "home")]
    if "url" not in codex:  # A remote server's folder is not ours to resolve.
        paths.append((codex, "cwd"))
    for profile in values.get("profiles", {}).values():
        if "url" not in codex or profile.get("runtime", values.get("runtime", "codex")) != "codex":
            paths.append((profile, "cwd"))
    if os.sep in codex.get("binary", ""):  # A bare name is looked up on PATH.
        paths.append((codex, "binary"))
    acp, pi = values.get("acp", {}), values.get("pi", {})
    paths += [(acp, "cwd"), (pi, "cwd"), (pi, "home")]
    if os.sep in pi.get("binary", ""):
        paths.append((pi, "binary"))
    if "command" in acp and os.sep in acp["command"][0]:
        acp["command"][0] = str(folder / os.path.expanduser(acp["command"][0]))
    for table, key in paths:
        if key in table:
            table[key] = str(folder / os.path.expanduser(table[key]))


def _read_openclaw(path: Path) -> dict[str, Any]:
    import json5

    with _errors_naming_file(path):
        table = _queue_block(json5.loads(_read_text(path), parse_float=_number))
        queue: dict[str, Any] = {}
        channels: dict[str, dict[str, Any]] = {}
        known = [*_OPENCLAW, *_OPENCLAW_BY_CHANNEL]
        for name, value in check_keys(table, known, "messages.queue").items():
            key = f"messages.queue.{name}"
            if name in _OPENCLAW:
                ours = _OPENCLAW[name]
                queue[ours] = check_value(QueueSection, ours, value, key)
                continue
            ours = _OPENCLAW_BY_CHANNEL[name]
            for channel, setting in check_table(value, key).items():
                checked = check_value(QueueSection, ours, setting, f"{key}.{channel}")
                channels.setdefault(channel, {})[ours] = checked
    return {"queue": queue, "channels": channels}


def _queue_block(document: object) -> dict[str, Any]:
    """An OpenClaw config's `messages.queue`. Most have none, which means the defaults."""
    if not isinstance(document, dict):
        raise ConfigError("this is not an OpenClaw config: it holds no object")
    table = document
    for name in ("messages", "queue"):
        if name not in table and "$include" in table:
            raise ConfigError("$include is not followed; put messages.queue in this file")
        table = check_table(table.get(name, {}), name)
    # Midturn's own settings, written as JSON by mistake, must not be ignored in silence.
    ours = [name for name in document if name in _MIDTURN_ONLY]
    if ours and not table:
        raise ConfigError(
            f"it has no messages.queue block, but has {ours[0]}; Midturn's own settings are TOML"
        )
    return table


def _number(text: str) -> float:
    """JavaScript has one kind of number, so to OpenClaw a cap of 20.0 is 20."""
    value = float(text)
    if value.is_integer():
        return int(value)
    return value


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError("it is larger than 1 MiB, so it is no config file")
    return data.decode("utf-8-sig")


@contextmanager
def _errors_naming_file(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from error
    except UnicodeError as error:
        raise ConfigError(f"{path}: it is not UTF-8 text; save it as UTF-8") from error
    except RecursionError:
        raise ConfigError(f"{path}: it is nested too deeply") from None
    except ValueError as error:
        raise ConfigError(f"{path}: {str(error).replace('<string>:', 'line ')}") from error


def _check_team(values: dict[str, Any]) -> None:
    """`values` is a whole file, whose types are right. Raises `ConfigError`."""
    profiles, roles = values.get("profiles", {}), values.get("roles", {})
    if "roles" in values and not roles:
        raise ConfigError("roles: an empty table would let everyone in; add a role, or remove it")
    for name, profile in profiles.items():
        _check_profile_or_role(Profile, name, profile, subkey("profiles", name))
    for name, role in roles.items():
        key = subkey("roles", name)
        _check_profile_or_role(Role, name, role, key)
        for field in ("steers", "approves"):
            for other in role.get(field, ()):
                _check_named("role", other, roles, f"{key}.{field}")
        for profile in role.get("profiles", ()):
            _check_named("profile", profile, profiles, f"{key}.profiles")
    if "default_role" in values:
        _check_named("role", values["default_role"], roles, "default_role")
    for name, channel in values.get("channels", {}).items():
        if "profile" in channel:
            key = f"{subkey('channels', name)}.profile"
            _check_named("profile", channel["profile"], profiles, key)


def _check_profile_or_role(
    kind: type[Profile | Role], name: str, table: dict[str, Any], key: str
) -> None:
    try:
        check_word("the name", name)
    except ConfigError as error:
        raise ConfigError(f"{key}: {error}") from None
    for field, value in table.items():
        if field == "runtime":
            continue  # A name here, and an object there.
        settings = {field: value}
        if field in ("setup", "publish"):
            settings["worktree"] = bool(table.get("worktree"))
        try:
            kind(**settings)
        except ConfigError as error:
            raise ConfigError(f"{key}.{field}: {error}") from None


def _check_named(kind: str, name: str, known: Collection[str], key: str) -> None:
    if name in known:
        return
    remedy = f"add a table for it under [{kind}s]"
    if known:
        remedy = f"choose {', '.join(known)}"
    raise ConfigError(f"{key}: unknown {kind} {name!r:.60}; {remedy}")
