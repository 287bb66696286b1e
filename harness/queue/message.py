"""What was submitted, and what it can come to. These are stored, so fields are only ever added."""

from collections.abc import Iterable
from enum import StrEnum

from msgspec import Struct

from harness.queue.model import Priority, Route, State


class Kind(StrEnum):
    CHAT = "chat"
    REVIEW = "review"
    COMPACT = "compact"
    RESULT = "result"
    """A subagent's result."""
    SUMMARY = "summary"
    """Stands for the messages that the cap removed. It has no receipt."""


class Result(Struct, frozen=True):
    """Where a subagent's result comes from. Results are ordered by the first three fields."""

    ended_at: float
    created_at: float
    run_id: str
    metadata: str = ""


class SavedFile(Struct, frozen=True):
    """A file that came with a message, and where the agent finds it."""

    name: str
    path: str
    size: int


class Message(Struct, frozen=True, omit_defaults=True):
    """`images` are data URLs."""

    id: str
    text: str
    session: str = ""
    sender: str | None = None
    route: Route | None = None
    images: tuple[str, ...] = ()
    lane: str = "main"
    priority: Priority = Priority.FOREGROUND
    kind: Kind = Kind.CHAT
    result: Result | None = None
    role: str | None = None
    files: tuple[SavedFile, ...] = ()
    output_schema: str | None = None
    """As JSON."""
    trace: tuple[tuple[str, str], ...] = ()
    """The W3C headers that name its sender's span."""


def routes_of(messages: Iterable[Message]) -> tuple[Route, ...]:
    """The distinct ones, in order."""
    return tuple(dict.fromkeys(message.route for message in messages if message.route))


class Reason(Struct, frozen=True):
    code: str
    text: str


class Outcome(Struct, frozen=True):
    state: State
    reason: Reason | None = None


CANCELLED = Reason("cancelled", "it was withdrawn while it waited")
STOPPED = Reason("stopped", "the user stopped the run")
SET_ASIDE = Reason(
    "set_aside", "this work was set aside, since a host died or stalled twice while resuming it"
)
SHUTDOWN = Reason("shutdown", "the harness shut down")
SUPERSEDED = Reason("superseded", "a newer message interrupted it")
