"""Who is let in and as what, and which profile a room has."""

from collections.abc import Collection, Mapping, Sequence

from harness import ConfigError, Harness


class Access:
    def __init__(self, users: Mapping[str, str] | Sequence[str], rooms: Mapping[str, str]) -> None:
        # A bare string would let in each of its letters.
        if not isinstance(users, Mapping | list | tuple | set):
            raise ConfigError(
                "users must be a list of user ids, or a table of them and their roles"
            )
        self.roles: dict[str, str | None] = dict.fromkeys(users)
        if isinstance(users, Mapping):
            self.roles.update(users)
        self.profiles = dict(rooms)
        for each in (*self.roles, *self.profiles):
            if not (isinstance(each, str) and each):
                raise ConfigError(f"a user's or a room's id must be text, not {each!r:.60}")

    def check(self, name: str, agent: Harness) -> None:
        """Raises `ConfigError` now, for what would get each message rejected later."""
        for user, role in self.roles.items():
            if role is not None:
                _check_known(f"{name}: the user {user}", "role", role, agent.roles)
            elif agent.roles and agent.default_role is None:
                raise ConfigError(f"{name}: give the user {user} a role, or set default_role")
        for room, profile in self.profiles.items():
            _check_known(f"{name}: the room {room}", "profile", profile, agent.profiles)


def _check_known(owner: str, kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        choices = ", ".join(known) or "none"
        raise ConfigError(f"{owner} has the unknown {kind} {name!r:.60}; known: {choices}")
