"""What the harness raises. A message that cannot be taken raises nothing: its receipt says why."""

from types import UnionType


class MidturnError(Exception):
    """The root of the tree. Errors from Codex have a tree of their own, in `protocol`."""


class ConfigError(MidturnError, ValueError):
    """A setting or an argument is wrong. The message names it, and the choices."""


def check_type(name: str, value: object, kind: type | UnionType, wanted: str) -> None:
    if not isinstance(value, kind):
        raise ConfigError(f"{name} must be {wanted}, not {type(value).__name__}")


class StartupError(MidturnError):
    """The runtime cannot start."""


class StoreError(MidturnError):
    """The state directory cannot be used. Nothing that this was raised for has been stored."""


class HarnessClosed(MidturnError):
    """The harness is not open, or it closed while a stored message still waited."""


class UnknownRequest(MidturnError, LookupError):
    """No such approval or question is open in that session."""


class NotAllowed(MidturnError):
    """That role may not do this. Nothing has changed."""


class EventsMissed(MidturnError):
    """A subscriber fell too far behind, or asked for events that are not kept.

    `message` says which. Subscribe again with `resume_after` as `after`.
    """

    def __init__(self, message: str, resume_after: int) -> None:
        super().__init__(f"{message}; subscribe again with after={resume_after}")
        self.resume_after = resume_after
