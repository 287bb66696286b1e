"""What a runtime can take beyond its input: settings for a run, and calls on a conversation.

All of it is optional. A runtime declares what it has, and the harness refuses the rest.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, runtime_checkable

from msgspec import Struct

from harness.errors import ConfigError

SANDBOXES = ("read-only", "workspace-write", "danger-full-access")
"""From the strictest to the widest."""
APPROVAL_POLICIES = ("untrusted", "on-request", "never")
GIT_PASSWORD = (
    "://[^/@: ]*:[^/ ]+@|https?://[a-z0-9_-]{32,}@"
    '|extraheader ?= ?"?(authorization|[a-z-]{0,30}(token|key)):'
    '|(password|smtppass|token) ?= ?"?[a-z0-9_-]{6}'
)
"""A line of a git config that holds a secret. For `grep -iE`, and for `re` with `IGNORECASE`."""


class Limits(Struct, frozen=True, kw_only=True):
    """What a run may read, beside what its sandbox says."""

    reads: Literal["folder", "host"] = "host"
    """`folder` is only the working folder with its history, `files`, `readable` and the system."""
    is_trusted: bool = True
    """There are no roles, or its role approves its own requests, and so can leave the sandbox."""
    readable: tuple[str, ...] = ()
    """Those that are relative lie in the working folder, and so need no opening."""
    env: tuple[str, ...] = ()
    """The names of the variables that it gets, beyond a core set, if it reads only its folder."""
    variables: tuple[tuple[str, str], ...] = ()
    """Further variables for such a run, with their values."""
    mcp_servers: tuple[str, ...] | None = None
    """The only ones that it gets. `None` stands for all."""
    hidden: tuple[str, ...] = ()
    """What it can never read, even with an approval."""
    sealed: tuple[str, ...] = ()
    """Folders in which it cannot write. One that holds its working folder leaves that open."""
    files: str | None = None
    """Its session's folder of files. Other sessions' folders lie beside it, and are hidden."""


class Setup(Struct, frozen=True, kw_only=True):
    """Where and how one run works, by its session's profile and its role.

    What is `None` is the runtime's own, whatever an earlier run of the session had.
    """

    role: str | None = None
    """Nothing that a run of another role has left behind may be within this run's reach."""
    cwd: str | None = None
    model: str | None = None
    effort: str | None = None
    sandbox: str | None = None
    approval_policy: str | Mapping[str, Any] | None = None
    instructions: str | None = None
    config: Mapping[str, Any] | None = None
    tools: tuple[str, ...] | None = None
    """The host tools that the run may call. `Run.invoke` refuses any other."""
    session_tools: tuple[str, ...] | None = None
    """Those that any role may call here, for a runtime that offers one set to all its runs."""
    limits: Limits | None = None
    plan: bool = False
    """The model is to propose a plan, and not to carry it out. The sandbox is then read-only."""


class Conversation(Struct, frozen=True):
    """A conversation as the harness stores it: `Run.thread`, and the items of its transcript."""

    thread: str | None = None
    transcript: Sequence[bytes] = ()


@runtime_checkable
class Forks(Protocol):
    """A runtime that can copy a conversation, for forks and `/undo`."""

    async def fork_thread(
        self, source: Conversation, before: str | None, setup: Setup
    ) -> Conversation:
        """Copy `source`, up to the run that gave `before` to `Run.mark`, or whole for `None`.

        `setup` is what the copy will run with. The source stays as it is.
        Earlier marks hold in the copy too. Raises `ConfigError` with the reason if it cannot.
        """


@runtime_checkable
class DeletesThreads(Protocol):
    """A runtime that stores conversations itself."""

    async def delete_threads(self, threads: Sequence[str]) -> None:
        """Delete `threads`. An unknown one is no error, and a copy of one must stay whole.

        With several hosts and `has_local_files`, each host is told of all threads that were ever
        forgotten, whenever it joins. Raises `ConfigError` with the reason.
        """


@runtime_checkable
class KeepsThreads(DeletesThreads, Protocol):
    """A runtime whose conversations can be started elsewhere, and then attached to a session."""

    async def check_thread(self, thread: str) -> None:
        """Raise `ConfigError` unless a session could go on in `thread`."""


@runtime_checkable
class FindsForks(Protocol):
    """A runtime that names a copy only once it has made it, so that a crash can lose the name."""

    async def forks_begun_at(self, threads: Sequence[str], moment: float) -> Sequence[str]:
        """Return the copies of `threads` that were made just after the Unix time `moment`."""


@runtime_checkable
class LetsGo(Protocol):
    """A runtime that holds on to a session between its runs."""

    async def let_go(self, session: str) -> None:
        """Release `session` to another host. It has no run here, and may never have had one.

        End what it has left running, report nothing more about it, and assume nothing about
        its conversation if it comes back. It raises nothing.
        """


@runtime_checkable
class ChecksLimits(Protocol):
    """A runtime that takes `limits`, but cannot enforce them on every system."""

    async def check_limits(self) -> None:
        """Raise `ConfigError` with the cause, if no run could be kept to its folder here."""


class Model(Struct, frozen=True):
    """An entry of a catalogue of models."""

    name: str
    efforts: tuple[str, ...] = ()
    hidden: bool = False
    """It can be chosen, but is not offered."""


@runtime_checkable
class ListsModels(Protocol):
    """A runtime that may know which models its provider has, for `/model`."""

    async def list_models(self, setup: Setup) -> Sequence[Model]:
        """Return all that a run with `setup` can use, or none if that is unknown.

        Raises `ConfigError` with the reason.
        """


def check_permissions(sandbox: object, approval_policy: object) -> None:
    if sandbox not in (None, *SANDBOXES):
        raise ConfigError(f"unknown sandbox {sandbox!r}; choose {', '.join(SANDBOXES)}")
    if isinstance(approval_policy, Mapping) or approval_policy in (None, *APPROVAL_POLICIES):
        return
    choices = ", ".join(APPROVAL_POLICIES)
    raise ConfigError(f"unknown approval_policy {approval_policy!r}; choose {choices}")
