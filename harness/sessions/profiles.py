"""`Profile` and `Role`, as a host writes them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from harness.errors import ConfigError, check_type
from harness.queue.commands import command_named
from harness.runtimes import Runtime
from harness.runtimes.setup import check_permissions

MAX_SETTING_CHARS = 200


@dataclass(frozen=True)
class Profile:
    """Where and how a session works. What is left out is the runtime's.

    `config` holds keys of Codex's configuration. `tools` names the host tools that may be called.
    With `worktree`, each session gets a git worktree and a branch of its own.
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
        _freeze_names(self, "tools")


@dataclass(frozen=True)
class Role:
    """What a sender may do.

    `tools` and `commands` name those that it may use, and by default it may use all. `steers`
    names the other roles whose runs it may steer or stop, and `approves` the roles whose requests
    it may approve. That includes its own only if it is named.
    """

    sandbox: str | None = None
    approval_policy: str | Mapping[str, Any] | None = None
    tools: Sequence[str] | None = None
    commands: Sequence[str] | None = None
    steers: Sequence[str] = ()
    approves: Sequence[str] = ()

    def __post_init__(self) -> None:
        check_permissions(self.sandbox, self.approval_policy)
        for field in ("steers", "approves"):
            check_type(field, getattr(self, field), Sequence | set, "a list of names")
        for field in ("tools", "commands", "steers", "approves"):
            _freeze_names(self, field)
        if self.commands is not None:
            object.__setattr__(self, "commands", tuple(map(command_named, self.commands)))


def check_word(name: str, value: object) -> None:
    """For a model or an effort, which only the provider can tell from a made-up one."""
    if value is None:
        return
    is_short = isinstance(value, str) and 0 < len(value) <= MAX_SETTING_CHARS
    if not (is_short and str(value).isprintable() and " " not in str(value)):
        limit = f"one word of up to {MAX_SETTING_CHARS} characters"
        raise ConfigError(f"{name} must be {limit}, not {value!a:.60}")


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
