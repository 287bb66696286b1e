"""Works out where and how each run is done, from its session's profile and its role.

- Nothing falls back to something wider. If a profile or a role has left the configuration, the run
  fails and names it.
- A setting that a runtime has not declared is refused at start-up, never dropped.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from harness.errors import ConfigError, StartupError, check_type
from harness.runtimes import Runtime
from harness.runtimes.contract import Abilities, abilities_of
from harness.runtimes.setup import SANDBOXES, Setup
from harness.sessions.profiles import PLAIN, Profile, Role, check_word
from harness.sessions.roles import STRICTEST, Roles, check_known
from harness.store.records import Choices, SessionRecord

_DECLARED = ("cwd", "model", "effort", "sandbox", "approval_policy", "instructions", "config")


class Plan(NamedTuple):
    profile: str | None
    runtime: Runtime
    setup: Setup
    worktree: bool = False


class Team:
    def __init__(
        self,
        runtime: Runtime,
        profiles: Mapping[str, Profile],
        roles: Roles,
        channels: Mapping[str, str],
        tools: Sequence[str],
    ) -> None:
        """`channels` gives their default profiles."""
        self.roles = roles
        self.channels = channels
        self.runtime = runtime
        self.profiles: dict[str, Profile] = {}
        self.worktree_sources: dict[str, str] = {}
        """The folder of each profile that has worktrees."""
        self._tools = tuple(tools)
        for name, profile in profiles.items():
            check_word("a profile's name", name)
            check_type(f"profile {name}", profile, Profile, "a Profile")
            check_known(f"profile {name}", "tool", profile.tools or (), tools)
            self.profiles[name] = self._with_whole_path(profile)
            self._check_taken(f"profile {name}", profile, profile.runtime or runtime)
            if profile.worktree:
                self.worktree_sources[name] = self._worktree_source(name, self.profiles[name])
        for channel, name in channels.items():
            check_known(f"channel {channel}", "profile", [name], self.profiles)
        own = [profile.runtime for profile in profiles.values() if profile.runtime]
        self.runtimes = list({id(each): each for each in [runtime, *own]}.values())
        for name, role in roles.by_name.items():
            for each in self.runtimes:
                self._check_taken(f"role {name}", role, each)

    @property
    def max_input_chars(self) -> int:
        """The least, since a message can wait through a change of profile."""
        return min(runtime.max_input_chars for runtime in self.runtimes)

    def check_folders(self) -> None:
        for name, profile in self.profiles.items():
            fault = self._missing_folder(name, profile)
            if fault:
                raise StartupError(fault)

    def profile(self, name: str | None) -> Profile:
        """Raises `ConfigError`."""
        if name is None:
            return PLAIN
        if not isinstance(name, str) or name not in self.profiles:
            known = ", ".join(self.profiles) or "none"
            raise ConfigError(f"there is no profile {name!a:.60}; known: {known}")
        return self.profiles[name]

    def abilities(self, choices: Choices) -> Abilities:
        profile = self.profiles.get(choices.profile or "", PLAIN)
        return abilities_of(profile.runtime or self.runtime)

    def holder(self, record: SessionRecord) -> Runtime | None:
        """The runtime that has the session's conversation. `None` if it has been taken away."""
        if record.held_by is None:
            return self.runtime
        return self.profiles.get(record.held_by, PLAIN).runtime

    def plan(self, choices: Choices, role: str | None) -> Plan:
        """Raises `ConfigError`."""
        profile = self.profile(choices.profile)
        fault = self._missing_folder(choices.profile, profile)
        if fault:
            raise ConfigError(fault)
        runtime = profile.runtime or self.runtime
        if choices.model or choices.effort:
            model, effort = choices.model or profile.model, choices.effort or profile.effort
            profile = replace(profile, model=model, effort=effort)
            self._check_taken("the session", profile, runtime)
        setup = self._setup(profile, self.roles.get(role), role, runtime)
        return Plan(choices.profile, runtime, setup, profile.worktree)

    def least_plan(self, record: SessionRecord, role: str | None) -> Plan:
        """For looking after work that is under way, when no plan fits it any more."""
        runtime = self.holder(record)
        if runtime is None:
            raise ConfigError(f"the profile {record.held_by} no longer has its runtime")
        return Plan(record.held_by, runtime, self._setup(PLAIN, STRICTEST, role, runtime))

    def _setup(self, profile: Profile, role: Role, name: str | None, runtime: Runtime) -> Setup:
        abilities = abilities_of(runtime)
        values: dict[str, Any] = {field: getattr(profile, field) for field in _DECLARED}
        if role.sandbox:
            given = profile.sandbox or abilities.own_setup.sandbox or role.sandbox
            values["sandbox"] = min(given, role.sandbox, key=SANDBOXES.index)
        values["approval_policy"] = role.approval_policy or profile.approval_policy
        taken = {field: value for field, value in values.items() if field in abilities.takes}
        offered = self._among(profile.tools, None)
        return Setup(
            role=name, tools=self._among(role.tools, offered), session_tools=offered, **taken
        )

    def _among(
        self, names: Sequence[str] | None, within: tuple[str, ...] | None
    ) -> tuple[str, ...] | None:
        """`None` stands for all the host's tools."""
        if names is None:
            return within
        if within is None:
            within = self._tools
        return tuple(name for name in within if name in names)

    def _with_whole_path(self, profile: Profile) -> Profile:
        if profile.cwd is None:
            return profile
        if self._is_local(profile):
            return replace(profile, cwd=str(Path(profile.cwd).expanduser().resolve()))
        return replace(profile, cwd=os.fspath(profile.cwd))  # It is on the server's machine.

    def _worktree_source(self, name: str, profile: Profile) -> str:
        runtime = profile.runtime or self.runtime
        abilities, kind = abilities_of(runtime), type(runtime).__name__
        if "cwd" not in abilities.takes:
            raise ConfigError(f"profile {name} sets worktree, which {kind} cannot enforce")
        if not abilities.has_local_files:
            raise ConfigError(f"profile {name} sets worktree, but {kind} is on another machine")
        return os.path.realpath(profile.cwd or abilities.own_setup.cwd or ".")

    def _missing_folder(self, name: str | None, profile: Profile) -> str | None:
        if profile.cwd is None or not self._is_local(profile) or os.path.isdir(profile.cwd):
            return None
        return f"the folder {profile.cwd} of the profile {name} does not exist"

    def _is_local(self, profile: Profile) -> bool:
        return abilities_of(profile.runtime or self.runtime).has_local_files

    def _check_taken(self, owner: str, settings: Profile | Role, runtime: Runtime) -> None:
        takes = abilities_of(runtime).takes
        for field in _DECLARED:
            if getattr(settings, field, None) is not None and field not in takes:
                kind = type(runtime).__name__
                raise ConfigError(f"{owner} sets {field}, which {kind} cannot enforce")
