"""What a token may do, and what an operation needs. Neither knows a harness."""

from enum import Enum, auto

from msgspec import Struct

from harness.errors import NotAllowed


class Need(Enum):
    """An operation's session, if its path has one, must also be within the token's prefix."""

    NO_TOKEN = auto()
    READ = auto()
    """Any token. With no session in the path, the handler keeps to the prefix itself."""
    READ_ALL = auto()
    """A token with no prefix, since the answer tells of every session."""
    ACT = auto()
    """A token that may write. The handler holds it to its roles."""
    MANAGE = auto()
    """A token that may write and is held to no roles: the host of its sessions."""
    FULL = auto()


class Rights(Struct, frozen=True, kw_only=True):
    """The defaults are those of the server's own token, which has no name and no limit."""

    name: str | None = None
    roles: tuple[str, ...] = ()
    prefix: str = ""
    read_only: bool = False

    @property
    def is_limited(self) -> bool:
        return bool(self.roles or self.prefix or self.read_only)

    def require(self, need: Need) -> None:
        if self.read_only and need in (Need.ACT, Need.MANAGE, Need.FULL):
            raise NotAllowed("this token may only read")
        if self.roles and need in (Need.MANAGE, Need.FULL):
            raise NotAllowed("this is for the host, and this token may only act in its roles")
        if self.prefix and need in (Need.READ_ALL, Need.FULL):
            raise NotAllowed("this reaches every session, and this token has a prefix")

    def sees(self, session: str) -> bool:
        return session.startswith(self.prefix)

    def require_session(self, session: str) -> None:
        """The answer is the same whether that session exists or not."""
        if not self.sees(session):
            raise NotAllowed(f"this token is for the sessions that begin with {self.prefix!r}")

    def signed(self, person: str | None) -> str | None:
        """The name to record. Only a token with full rights is taken at its word."""
        if not self.is_limited:
            return person
        if not person:
            return self.name
        return f"{person} (via {self.name})"
