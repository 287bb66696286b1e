"""The arguments of `Harness`, and their checks. A wrong one raises `ConfigError`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness.errors import ConfigError, check_type
from harness.intake.chat_commands import Authorize
from harness.queue.settings import HostSettings, Override, QueueSettings, read_override
from harness.runtimes import Runtime
from harness.runtimes.contract import check_abilities
from harness.runtimes.setup import Limits
from harness.runtimes.tools import Tool
from harness.sessions.lanes import Lane
from harness.store.records import Retention
from harness.team import Profile, Role, Roles, Team


@dataclass(frozen=True, kw_only=True)
class Options:
    team: Team
    settings: HostSettings
    tools: tuple[Tool, ...]
    lanes: Mapping[str, Lane]
    state_dir: Path | None
    store: str | None = field(repr=False)
    lease_s: float
    retention: Retention
    authorize: Authorize | None
    bot_name: str | None
    run_timeout_s: float
    approval_timeout_s: float
    ageing_s: float
    drain_s: float


def check_above_zero(**values: object) -> None:
    for name, value in values.items():
        if not (isinstance(value, int | float) and value > 0):
            raise ConfigError(f"{name} must be a number above 0, not {value!r}")


def read_state_dir(state_dir: str | os.PathLike[str] | None) -> Path | None:
    if state_dir == "":
        raise ConfigError("state_dir is empty: give a path, or None to keep nothing")
    if state_dir is None:
        return None
    return Path(state_dir).expanduser()


def check_store(store: str | None, lease_s: float) -> None:
    if store is not None:
        check_store_url(store)
    if not (isinstance(lease_s, int | float) and 1 <= lease_s <= 3600):
        raise ConfigError(f"lease_s must be a number from 1 to 3600, not {lease_s!r:.60}")


def check_store_url(store: object) -> None:
    """Check the scheme of the URL. It may hold a password, so no error shows it."""
    if not (isinstance(store, str) and store.startswith(("postgresql://", "postgres://"))):
        raise ConfigError("store must begin with postgresql://; for SQLite, give state_dir")


def read_settings(queue: QueueSettings, channels: Mapping[str, Override]) -> HostSettings:
    check_type("queue", queue, QueueSettings, "a QueueSettings")
    overrides = {}
    for name, values in channels.items():
        check_type(f"channel {name}", values, Mapping, 'a mapping, such as {"mode": "queue"}')
        overrides[name] = read_override({key: values[key] for key in values if key != "profile"})
    return HostSettings(queue, overrides)


def check_team_arguments(profiles: object, roles: object, default_role: object) -> None:
    check_type("profiles", profiles, Mapping | None, "a mapping of names to profiles")
    check_type("roles", roles, Mapping | None, "a mapping of names to roles")
    check_type("default_role", default_role, str | None, "a role's name")
    if roles is not None and not roles:
        raise ConfigError("roles is empty, which would let everyone in: name one, or leave it out")


def read_team(
    runtime: Runtime,
    tools: Sequence[Tool],
    channels: Mapping[str, Override],
    profiles: Mapping[str, Profile] | None,
    roles: Mapping[str, Role] | None,
    default_role: str | None,
    private: Limits,
) -> Team:
    check_type("runtime", runtime, Runtime, "a runtime, such as CodexRuntime()")
    check_team_arguments(profiles, roles, default_role)
    check_abilities(runtime)
    for tool in tools:
        check_type("each of tools", tool, Tool, "a Tool")
    names = [tool.name for tool in tools]
    for name in names:
        if names.count(name) > 1:
            raise ConfigError(f"two tools have the name {name}")
    defaults = {name: values["profile"] for name, values in channels.items() if "profile" in values}
    for name, profile in defaults.items():
        check_type(f"the profile of channel {name}", profile, str, "a profile's name")
    checked = Roles(roles or {}, default_role, names)
    return Team(runtime, profiles or {}, checked, defaults, names, private)
