"""Profiles and roles, and the plan that they give each run: where and how it is done.

- Nothing falls back to something wider. If a profile or a role has left the configuration, the run
  fails and names it.
- A setting that a runtime has not declared is refused at start-up, never dropped.
"""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec

from harness.errors import ConfigError, NotAllowed, StartupError, check_type
from harness.events import ApprovalRequested
from harness.queue.commands import Command, command_named
from harness.queue.state import Reach
from harness.queue.work import Origin
from harness.runtimes import Runtime
from harness.runtimes.contract import Abilities, abilities_of, check_abilities
from harness.runtimes.setup import (
    GIT_PASSWORD,
    SANDBOXES,
    ChecksLimits,
    Limits,
    Setup,
    check_permissions,
)
from harness.store.records import Choices, SessionRecord

MAX_SETTING_CHARS = 200
PASSWORD_IN_GIT_CONFIG = re.compile(GIT_PASSWORD, re.IGNORECASE)
_NO_SANDBOX = SANDBOXES[-1]
_DECLARED = ("cwd", "model", "effort", "sandbox", "approval_policy", "instructions", "config")


@dataclass(frozen=True)
class Profile:
    """Where and how a session works. What is left out is the runtime's.

    Args:
        cwd: The working folder, which must exist.
        model: The model's name.
        effort: The reasoning effort.
        sandbox: `read-only`, `workspace-write` or `danger-full-access`.
        approval_policy: When the agent asks for approval, as Codex spells it.
        instructions: Instructions for the model.
        config: Keys of Codex's configuration, laid over the runtime's.
        tools: The names of the host's tools that may be called; by default all.
        worktree: Whether each session gets a git worktree and a branch of its own.
        runtime: Another runtime than the harness's.
        setup: A shell command that readies a new worktree, outside the sandbox.
        publish: A shell command that hands a published commit on, such as `git push`. It runs in
            `cwd`, outside the sandbox, with `MIDTURN_COMMIT`, `MIDTURN_BRANCH` and `MIDTURN_TITLE`.
        readable: Further paths for a role that reads only its folder. A relative one opens a file
            that is hidden as a secret, such as `.env`.
        env: The names of further environment variables for such a role.

    Raises:
        ConfigError: A value has the wrong type, or is unknown.
    """

    cwd: str | os.PathLike[str] | None = None
    model: str | None = None
    effort: str | None = None
    sandbox: str | None = None
    approval_policy: str | Mapping[str, Any] | None = None
    instructions: str | None = None
    config: Mapping[str, Any] | None = None
    tools: Sequence[str] | None = None
    worktree: bool = False
    runtime: Runtime | None = None
    setup: str | None = None
    publish: str | None = None
    readable: Sequence[str | os.PathLike[str]] = ()
    env: Sequence[str] = ()

    def __post_init__(self) -> None:
        check_type("cwd", self.cwd, str | os.PathLike | None, "a path")
        if self.cwd == "":
            raise ConfigError("cwd is empty: give a path, or leave it out")
        check_word("model", self.model)
        check_word("effort", self.effort)
        check_permissions(self.sandbox, self.approval_policy)
        check_type("instructions", self.instructions, str | None, "a str")
        check_type("config", self.config, Mapping | None, "a mapping")
        check_type("worktree", self.worktree, bool, "True or False")
        check_type("runtime", self.runtime, Runtime | None, "a runtime, such as CodexRuntime()")
        check_type("env", self.env, list | tuple | set, "a list of variables' names")
        for field in ("tools", "env"):
            _freeze_names(self, field)
        for name in self.env:
            if not name.isidentifier():
                raise ConfigError(f"env lists the names of variables, not {name!a:.20}")
        check_type("readable", self.readable, list | tuple, "a list of paths")
        object.__setattr__(self, "readable", tuple(map(_checked_path, self.readable)))
        for field in ("setup", "publish"):
            _check_shell_command(field, getattr(self, field), self.worktree)


@dataclass(frozen=True)
class Role:
    """What a sender may do.

    Args:
        sandbox: Its runs get the stricter of this and their profile's.
        approval_policy: It replaces the profile's.
        tools: The names of the host's tools that it may call; by default all of the profile's.
        commands: The chat commands that it may use; by default all.
        steers: The other roles whose runs it may steer or stop.
        approves: The roles whose requests it may approve. Its own counts only if it is named.
        reads: `folder` keeps its runs to their working folder, and `host` hides only Codex's and
            Midturn's own secrets. It is `host` by default only if the role can leave the sandbox.
        profiles: The profiles that it may choose. By default none if it reads only its folder.
        mcp_servers: The MCP servers that its runs get, with the same default.
        tokens_per_day: The input and output tokens that each of its senders may use in a UTC day,
            over all sessions and hosts. By default there is no limit.

    Raises:
        ConfigError: A value has the wrong type, or is unknown.
    """

    sandbox: str | None = None
    approval_policy: str | Mapping[str, Any] | None = None
    tools: Sequence[str] | None = None
    commands: Sequence[str] | None = None
    steers: Sequence[str] = ()
    approves: Sequence[str] = ()
    reads: Literal["folder", "host"] | None = None
    profiles: Sequence[str] | None = None
    mcp_servers: Sequence[str] | None = None
    tokens_per_day: int | None = None

    def __post_init__(self) -> None:
        check_permissions(self.sandbox, self.approval_policy)
        limit = self.tokens_per_day
        if limit is not None and (type(limit) is not int or limit < 1):
            raise ConfigError(f"tokens_per_day must be a whole number from 1, not {limit!r:.60}")
        for field in ("steers", "approves"):
            check_type(field, getattr(self, field), Sequence | set, "a list of names")
        if self.reads not in (None, "folder", "host"):
            raise ConfigError(f"unknown reads {self.reads!r:.60}; choose folder or host")
        for field in ("tools", "commands", "steers", "approves", "profiles", "mcp_servers"):
            _freeze_names(self, field)
        if self.commands is not None:
            object.__setattr__(self, "commands", tuple(map(command_named, self.commands)))


def check_word(name: str, value: object) -> None:
    """Check a name. Only the provider can tell a real model or effort from a made-up one."""
    if value is None:
        return
    is_short = isinstance(value, str) and 0 < len(value) <= MAX_SETTING_CHARS
    if not (is_short and str(value).isprintable() and " " not in str(value)):
        limit = f"one word of up to {MAX_SETTING_CHARS} characters"
        raise ConfigError(f"{name} must be {limit}, not {value!a:.60}")


def _check_shell_command(name: str, command: str | None, has_worktree: bool) -> None:
    check_type(name, command, str | None, "a shell command, as a str")
    if command is None:
        return
    if not command.strip() or "\0" in command:
        raise ConfigError(f"{name} must be a shell command, not {command!a:.60}")
    if not has_worktree:
        raise ConfigError(f"{name} is for a profile with worktrees; set worktree too")


def _checked_path(path: str | os.PathLike[str]) -> str:
    check_type("each of readable", path, str | os.PathLike, "a path")
    text = os.fspath(path)
    if not text or any(sign in text for sign in "\0*?[]"):
        raise ConfigError(f"readable lists plain paths, with no pattern, not {text!a:.60}")
    if not text.startswith(("/", "~")) and ".." in text.split("/"):
        raise ConfigError(f"give {text!a:.60} in readable as an absolute path")
    return text


def _with_defaults(name: str | None, role: Role) -> Role:
    """A role that approves its own requests can leave the sandbox anyway."""
    reads = role.reads
    if reads is None and (name in role.approves or role.sandbox == _NO_SANDBOX):
        reads = "host"
    if reads == "host":
        return replace(role, reads="host")
    return replace(
        role, reads="folder", profiles=role.profiles or (), mcp_servers=role.mcp_servers or ()
    )


def _freeze_names(owner: Profile | Role, field: str) -> None:
    """A bare string is refused: `"lead" in "team-lead"` would be true."""
    names = getattr(owner, field)
    if names is None:
        return
    check_type(field, names, list | tuple | set, "a list of names")
    for name in names:
        check_type(f"each of {field}", name, str, "a name")
    object.__setattr__(owner, field, tuple(names))


PLAIN = Profile()
_UNLIMITED = Role(reads="host")
MessageAction: TypeAlias = Literal["edit", "retry", "cancel", "promote"]
STRICTEST = _with_defaults(None, Role("read-only", "never", tools=(), commands=()))


class Roles:
    """A harness's roles, and what each may do to another's requests. `Reach` covers the runs."""

    def __init__(
        self, roles: Mapping[str, Role], default: str | None, tools: Collection[str]
    ) -> None:
        self.default = default
        for name, role in roles.items():
            check_word("a role's name", name)
            check_type(f"role {name}", role, Role, "a Role")
        self.by_name = {name: _with_defaults(name, role) for name, role in roles.items()}
        for name, role in roles.items():
            check_known(f"role {name}", "role", [*role.steers, *role.approves], roles)
            check_known(f"role {name}", "tool", role.tools or (), tools)
        if default is not None:
            check_known("default_role", "role", [default], roles)
        self._steers = {name: role.steers for name, role in roles.items()}
        self.reach = Reach(self._steers)

    def adopt(self, other: "Roles") -> None:
        """Become `other`, in place, since every session holds this object and its `reach`."""
        self.default, self.by_name = other.default, other.by_name
        self._steers.clear()
        self._steers.update(other._steers)

    def __bool__(self) -> bool:
        return bool(self.by_name)

    def get(self, name: str | None) -> Role:
        """Return the role of that name. Raises `ConfigError` if there is none.

        Work from before there were roles has no role, and gets the strictest.
        """
        if name is None and self.by_name:
            return STRICTEST
        if name is None:
            return _UNLIMITED
        if not isinstance(name, str) or name not in self.by_name:
            # The others are not listed: this reaches people who may not have been let in.
            raise ConfigError(f"there is no role {name!a:.60}")
        return self.by_name[name]

    def may_change(self, name: str, owner: str | None, action: MessageAction) -> bool:
        """Whether the role may do that to a message of the role `owner`."""
        listed = self.get(name).commands
        if action in ("edit", "retry"):
            return self.reach.may_speak_as(name, owner)
        command = Command.CANCEL if action == "cancel" else Command.STEER
        return (listed is None or command in listed) and self.reach.may_end(name, owner)

    def may_settle(
        self, name: str, owner: str | None, kind: str, how: Literal["approve", "deny", "answer"]
    ) -> bool:
        """Whether the role may do that to a request of this kind, in a run of the role `owner`."""
        approves = owner in self.get(name).approves
        steers = self.reach.may_enter(name, owner)
        if how == "approve":
            return approves
        if how == "deny":
            return approves or steers  # It could stop the run anyway.
        # An answer is text that enters the run. To anything but a question, it also consents.
        return steers and (approves or kind == "question")

    def check_may_settle(
        self,
        name: str | None,
        request: ApprovalRequested,
        how: Literal["approve", "deny", "answer"],
    ) -> None:
        """Raise `NotAllowed` unless the role may. The host has none, and may settle anything."""
        if name is not None and not self.may_settle(name, request.role, request.kind, how):
            raise NotAllowed(f"the role {name} may not {how} a request of the role {request.role}")


def check_known(owner: str, kind: str, names: Collection[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            choices = ", ".join(known) or "none"
            raise ConfigError(f"{owner} names the unknown {kind} {name!a:.60}; known: {choices}")


class Plan(NamedTuple):
    """The runtime and the settings that one run is done with."""

    profile: str | None
    runtime: Runtime
    setup: Setup
    worktree: bool = False


class Team:
    """A harness's runtimes, profiles and roles, once they have been checked."""

    def __init__(
        self,
        runtime: Runtime,
        profiles: Mapping[str, Profile],
        roles: Roles,
        channels: Mapping[str, str],
        tools: Sequence[str],
        private: Limits,
    ) -> None:
        """`channels` gives channels' default profiles, and `private` holds for every run."""
        self._private = private
        self.roles = roles
        self.channels = channels
        self.runtime = runtime
        self.profiles: dict[str, Profile] = {}
        self.worktree_sources: dict[str, str] = {}
        """The folder of each profile that has worktrees."""
        self._tools = tuple(tools)
        self._sender_roles: dict[tuple[str | None, str | None], Collection[str | None]] = {}
        """By channel and sender, the only roles that are left to them."""
        for name, profile in profiles.items():
            check_word("a profile's name", name)
            check_type(f"profile {name}", profile, Profile, "a Profile")
            if profile.runtime:
                check_abilities(profile.runtime)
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
            check_known(f"role {name}", "profile", role.profiles or (), self.profiles)
            for each in self.runtimes:
                self._check_taken(f"role {name}", role, each)
                self._check_reading(name, role, each)

    @property
    def max_input_chars(self) -> int:
        """The least of all runtimes', since a message can wait through a change of profile."""
        return min(runtime.max_input_chars for runtime in self.runtimes)

    def hide(self, paths: Sequence[str]) -> None:
        hidden = tuple(dict.fromkeys([*self._private.hidden, *paths]))
        self._private = msgspec.structs.replace(self._private, hidden=hidden)

    def changed(
        self,
        profiles: Mapping[str, Profile] | None,
        roles: Mapping[str, Role] | None,
        default_role: str | None,
    ) -> "Team":
        """Return a checked team for `adopt`, on the same runtimes. Raises `ConfigError`."""
        checked = Roles(roles or {}, default_role, self._tools)
        for name, profile in (profiles or {}).items():
            check_type(f"profile {name}", profile, Profile, "a Profile")
            if profile.runtime and not any(profile.runtime is each for each in self.runtimes):
                raise ConfigError(f"profile {name} adds a runtime, which needs a restart")
        return Team(
            self.runtime, profiles or {}, checked, self.channels, self._tools, self._private
        )

    def adopt(self, other: "Team") -> None:
        """Take over the profiles and roles of `other`. The runtimes stay open, used or not."""
        self.profiles, self.worktree_sources = other.profiles, other.worktree_sources
        self.roles.adopt(other.roles)

    def restrict(self, channel: str, senders: Mapping[str, Collection[str | None]]) -> None:
        for sender, roles in senders.items():
            self._sender_roles[channel, sender] = frozenset(roles)

    def has_lost_role(self, origin: Origin) -> bool:
        """Whether `restrict` has taken the role of `origin` away from its sender."""
        if origin.route is None:
            return False
        left = self._sender_roles.get((origin.route.channel, origin.sender))
        return left is not None and origin.role not in left

    def check_folders(self) -> None:
        for name, profile in self.profiles.items():
            fault = self._missing_folder(name, profile)
            if fault:
                raise StartupError(fault)

    async def check_limits(self) -> None:
        """Once the runtimes are open, raise `StartupError` if one cannot keep to a role's limit."""
        for name, role in self.roles.by_name.items():
            for runtime in self.runtimes:
                if role.reads == "folder" and isinstance(runtime, ChecksLimits):
                    try:
                        await runtime.check_limits()
                    except ConfigError as error:
                        raise StartupError(_cannot_limit(name, str(error))) from None

    def check_git_configs(self, git_dirs: Iterable[Path]) -> None:
        """Raise `StartupError` if a role that reads only its folder would find a password there.

        `git_dirs` are the worktrees'. Git does not work without its config, so that is not hidden.
        """
        limited = [name for name, role in self.roles.by_name.items() if role.reads == "folder"]
        if not limited:
            return
        folders = [each.cwd for each in self.profiles.values() if self._is_local(each)]
        local = [each for each in map(abilities_of, self.runtimes) if each.has_local_files]
        folders += [abilities.own_setup.cwd for abilities in local]
        for git_dir in [*git_dirs, *(Path(folder, ".git") for folder in folders if folder)]:
            config, lines = git_dir / "config", []
            with suppress(OSError):
                lines = config.read_text(errors="replace").splitlines()
            if any(map(PASSWORD_IN_GIT_CONFIG.search, lines)):
                cause = f"{config} holds a password. Use a git credential helper instead"
                raise StartupError(_cannot_limit(limited[0], cause))

    def profile(self, name: str | None) -> Profile:
        """Return the profile of that name. Raises `ConfigError` if there is none."""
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

    def holder_name(self, plan: Plan) -> str | None:
        """The value of `SessionRecord.held_by` for a conversation that goes on under this plan."""
        if plan.runtime is self.runtime:
            return None
        return plan.profile

    def plan(self, choices: Choices, role: str | None) -> Plan:
        """Plan a new run. Raises `ConfigError` if the choices or the role can no longer be met."""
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

    def plan_continuation(self, record: SessionRecord, role: str | None) -> Plan:
        """A continuation's messages are in the history of the runtime that had the last run."""
        plan = self.plan(record.choices, role)
        if plan.runtime is not self.holder(record):
            raise ConfigError("the session has moved to another runtime, which never had this work")
        return plan

    def plan_work_under_way(self, record: SessionRecord, role: str | None) -> Plan:
        """Work that is going must be followed or stopped, whatever has changed since it began."""
        try:
            return self.plan_continuation(record, role)
        except ConfigError:
            return self._strictest_plan(record, role)

    def _strictest_plan(self, record: SessionRecord, role: str | None) -> Plan:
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
        values["limits"] = self._limits(profile, role, name, abilities)
        taken = {field: value for field, value in values.items() if field in abilities.takes}
        offered = self._among(profile.tools, None)
        return Setup(
            role=name, tools=self._among(role.tools, offered), session_tools=offered, **taken
        )

    def _limits(
        self, profile: Profile, role: Role, name: str | None, abilities: Abilities
    ) -> Limits:
        elsewhere = [
            path
            for other in self.runtimes
            for path in abilities_of(other).private_paths
            if path not in abilities.private_paths
        ]
        servers = None
        if role.mcp_servers is not None:
            servers = tuple(role.mcp_servers)
        limits = msgspec.structs.replace(
            self._private,
            hidden=(*self._private.hidden, *elsewhere),
            is_trusted=not self.roles or name in role.approves,
            env=tuple(profile.env),
            mcp_servers=servers,
        )
        if role.reads == "host":
            return limits
        readable = tuple(map(str, profile.readable))
        return msgspec.structs.replace(limits, reads="folder", readable=readable)

    def _among(
        self, names: Sequence[str] | None, within: tuple[str, ...] | None
    ) -> tuple[str, ...] | None:
        """Return the tools that both allow. `None` stands for all the host's tools."""
        if names is None:
            return within
        if within is None:
            within = self._tools
        return tuple(name for name in within if name in names)

    def _with_whole_path(self, profile: Profile) -> Profile:
        if self._is_local(profile):
            readable = [os.path.expanduser(path) for path in profile.readable]
            profile = replace(profile, readable=readable)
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

    def _check_reading(self, name: str, role: Role, runtime: Runtime) -> None:
        """A runtime with no working folder, such as the loop, reads only through host tools."""
        abilities, kind = abilities_of(runtime), type(runtime).__name__
        if "cwd" not in abilities.takes:
            return
        if "limits" in abilities.takes:
            if role.reads == "folder" and (exposed := self._among_system_programs()):
                cause = f"{exposed} lies among the system's programs, which every run reads"
                raise ConfigError(_cannot_limit(name, f"{cause}. Move it, for example to /srv"))
            return
        if role.reads == "folder":
            raise ConfigError(_cannot_limit(name, f"{kind} cannot limit reading"))
        if role.mcp_servers is not None:
            raise ConfigError(f"role {name} sets mcp_servers, which {kind} cannot enforce")

    def _among_system_programs(self) -> str | None:
        """A folder of ours that the runs of another profile or worktree could then read."""
        folders = {profile.cwd for profile in self.profiles.values()}
        folders |= {abilities_of(runtime).own_setup.cwd for runtime in self.runtimes}
        others = sorted(os.fspath(folder) for folder in folders if folder)
        if self.worktree_sources:
            others += self._private.sealed
        elif len(others) == 1:
            return None
        return next((path for path in others if path.startswith(("/usr/", "/etc/"))), None)


def _cannot_limit(role: str, cause: str) -> str:
    return (
        f"role {role} reads only its folder, but {cause}. To accept that its runs can read the "
        'whole host, give it reads = "host"'
    )


def with_channel(team: Team, choices: Choices, channel: str | None) -> Choices:
    """The first channel with a profile stays the session's, whatever later routes claim."""
    if channel not in team.channels or choices.channel not in (None, channel):
        return choices
    assert channel is not None
    return msgspec.structs.replace(choices, channel=channel, by_channel=team.channels[channel])
