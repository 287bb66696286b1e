"""Checks profiles and roles as `Harness` will, but while the file and the key can be named."""

from collections.abc import Collection
from typing import Any

from harness.config.type_checks import subkey
from harness.errors import ConfigError
from harness.team import Profile, Role, check_word


def check_team(values: dict[str, Any]) -> None:
    """`values` is a whole file, whose types are right. Raises `ConfigError`."""
    profiles, roles = values.get("profiles", {}), values.get("roles", {})
    if "roles" in values and not roles:
        raise ConfigError("roles: an empty table would let everyone in; add a role, or remove it")
    for name, profile in profiles.items():
        _check_table(Profile, name, profile, subkey("profiles", name))
    for name, role in roles.items():
        key = subkey("roles", name)
        _check_table(Role, name, role, key)
        for field in ("steers", "approves"):
            for other in role.get(field, ()):
                _check_named("role", other, roles, f"{key}.{field}")
    if "default_role" in values:
        _check_named("role", values["default_role"], roles, "default_role")
    for name, channel in values.get("channels", {}).items():
        if "profile" in channel:
            key = f"{subkey('channels', name)}.profile"
            _check_named("profile", channel["profile"], profiles, key)


def _check_table(kind: type[Profile | Role], name: str, table: dict[str, Any], key: str) -> None:
    try:
        check_word("the name", name)
    except ConfigError as error:
        raise ConfigError(f"{key}: {error}") from None
    for field, value in table.items():
        if field == "runtime":
            continue  # A name here, and an object there.
        try:
            kind(**{field: value})
        except ConfigError as error:
            raise ConfigError(f"{key}.{field}: {error}") from None


def _check_named(kind: str, name: str, known: Collection[str], key: str) -> None:
    if name in known:
        return
    remedy = f"add a table for it under [{kind}s]"
    if known:
        remedy = f"choose {', '.join(known)}"
    raise ConfigError(f"{key}: unknown {kind} {name!r:.60}; {remedy}")
