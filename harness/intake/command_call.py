"""What a chat command is given, and what it words its reply with."""

from collections.abc import Callable, Iterable

from msgspec import Struct

from harness.errors import NotAllowed
from harness.queue.message import Message, Reason
from harness.queue.settings import HostSettings, QueueSettings
from harness.queue.text import clip
from harness.receipts import Receipt
from harness.runtimes.contract import Abilities
from harness.sessions.session import Session

_LISTED = 20


class Call(Struct, frozen=True):
    """One use of a command."""

    session: Session
    message: Message
    argument: str
    open_requests: list[str]
    """When the command came. One that opened while `authorize` thought cannot be what it meant."""
    host_settings: HostSettings
    refusal: Reason | None
    """Why the session can be given no new work just now."""
    enqueue: Callable[[Message], Receipt]
    """Queues a message as new work, under an id of its own."""

    @property
    def abilities(self) -> Abilities:
        return self.session.team.abilities(self.session.journal.record.choices)

    def require_reach(self, owner: str | None, what: str) -> None:
        """Raises `NotAllowed` unless the sender's role may end what belongs to `owner`."""
        if not self.session.queue.reach.may_end(self.message.role, owner):
            raise NotAllowed(f"{what} belongs to the role {owner}, which yours does not steer")

    @property
    def settings(self) -> QueueSettings:
        return self.host_settings.resolve(self.message.route, self.session.journal.record.override)


def quote(text: str) -> str:
    return f'"{clip(" ".join(text[:500].split()), 60)}"'


def section(title: str, items: Iterable[str]) -> list[str]:
    lines = [f"- {item}" for item in items]
    if not lines:
        return []
    shown = [f"{title} ({len(lines)}):", *lines[:_LISTED]]
    if len(lines) > _LISTED:
        shown.append(f"- and {len(lines) - _LISTED} more")
    return shown
