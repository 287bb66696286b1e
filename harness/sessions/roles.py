"""A harness's roles, and what each may do to another's requests. `queue/roles.py` has the runs."""

from collections.abc import Collection, Mapping
from typing import Literal

from harness.errors import ConfigError, NotAllowed, check_type
from harness.events import ApprovalRequested
from harness.queue.roles import Reach
from harness.sessions.profiles import Role, check_word

_UNLIMITED = Role()
STRICTEST = Role("read-only", "never", tools=(), commands=())


class Roles:
    def __init__(
        self, roles: Mapping[str, Role], default: str | None, tools: Collection[str]
    ) -> None:
        self.by_name = dict(roles)
        self.default = default
        for name, role in roles.items():
            check_word("a role's name", name)
            check_type(f"role {name}", role, Role, "a Role")
        for name, role in roles.items():
            check_known(f"role {name}", "role", [*role.steers, *role.approves], roles)
            check_known(f"role {name}", "tool", role.tools or (), tools)
        if default is not None:
            check_known("default_role", "role", [default], roles)
        self.reach = Reach({name: role.steers for name, role in roles.items()})

    def __bool__(self) -> bool:
        return bool(self.by_name)

    def get(self, name: str | None) -> Role:
        """Raises `ConfigError`. Work from before there were roles has none, and gets the least."""
        if name is None and self.by_name:
            return STRICTEST
        if name is None:
            return _UNLIMITED
        if not isinstance(name, str) or name not in self.by_name:
            # The others are not listed: this reaches people who may not have been let in.
            raise ConfigError(f"there is no role {name!a:.60}")
        return self.by_name[name]

    def check_may_settle(
        self,
        name: str | None,
        request: ApprovalRequested,
        how: Literal["approve", "deny", "answer"],
    ) -> None:
        """Raises `NotAllowed`. The host has no role, and may settle anything."""
        if name is None:
            return
        approves = request.role in self.get(name).approves
        steers = self.reach.may_enter(name, request.role)
        if how == "approve":
            allowed = approves
        elif how == "deny":
            allowed = approves or steers  # It could stop the run anyway.
        else:
            # An answer is text that enters the run. To anything but a question, it also consents.
            allowed = steers and (approves or request.kind == "question")
        if not allowed:
            raise NotAllowed(f"the role {name} may not {how} a request of the role {request.role}")


def check_known(owner: str, kind: str, names: Collection[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            choices = ", ".join(known) or "none"
            raise ConfigError(f"{owner} names the unknown {kind} {name!a:.60}; known: {choices}")
