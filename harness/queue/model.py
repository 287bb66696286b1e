"""The words that the queue, the runtimes and the public API share."""

from enum import StrEnum

from msgspec import Struct


class Route(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """Where a reply goes. Messages share a later run only when their routes are equal.

    Attributes:
        channel: The chat product, such as `"slack"`. It chooses among the harness's `channels`.
        account: Which of the host's accounts there has received the message.
        to: The chat, the room or the person.
        thread: The thread within that chat.
        reply_to: The chat product's id of the message to reply to.
    """

    channel: str | None = None
    account: str | None = None
    to: str | None = None
    thread: str | None = None
    reply_to: str | None = None


class State(StrEnum):
    """Where a message stands. All but the first three are outcomes, and final."""

    QUEUED = "queued"
    SENT = "sent"
    SEEN = "seen"
    ANSWERED = "answered"
    INTERRUPTED = "interrupted"
    FAILED = "failed"
    CANCELLED = "cancelled"
    DROPPED = "dropped"
    SUMMARIZED = "summarized"
    REJECTED = "rejected"
    HANDLED = "handled"

    @property
    def final(self) -> bool:
        return self not in _UNSETTLED


_UNSETTLED = (State.QUEUED, State.SENT, State.SEEN)


class Via(StrEnum):
    """How a message was handed to the runtime."""

    START = "start"
    STEER = "steer"
    FOLLOWUP = "followup"
    COLLECT = "collect"


class Fallback(StrEnum):
    """Why a message that was meant to steer did not."""

    REVIEW = "review"
    COMPACT = "compact"
    TURN_ENDED = "turn_ended"
    REFUSED = "refused"
    BEHIND_EARLIER = "behind_earlier"
    RUNTIME_LOST = "runtime_lost"
    PERMISSIONS = "permissions"


class Priority(StrEnum):
    FOREGROUND = "foreground"
    NORMAL = "normal"
    BACKGROUND = "background"


class RunKind(StrEnum):
    TURN = "turn"
    REVIEW = "review"
    COMPACT = "compact"
    RECOVER = "recover"
    """Finds out what became of the messages that were in flight when the host died."""
    AGENT = "agent"
    """A turn with no message to open it: a goal's, or one that another client has started."""
    STOP = "stop"
    """Ends the subagents and commands that a stop has found with no run going."""


class Part(Struct, frozen=True):
    """One message as the model reads it: labelled text, and images as data URLs."""

    text: str
    images: tuple[str, ...] = ()


class Delivery(Struct, frozen=True):
    """Messages that enter the history together, or not at all. An id is never used twice."""

    id: str
    parts: tuple[Part, ...]


class Unanswered(Struct, frozen=True):
    """A delivery that must leave the history. It is stored, so fields are only ever added."""

    id: str
    mark: str | None = None
    """What its run gave to `Run.mark`, if anything."""


class End(StrEnum):
    """How a run ended, as its runtime reports it."""

    COMPLETED = "completed"
    INTERRUPTED = "interrupted"
    FAILED = "failed"
    BLOCKED = "blocked"
    """Failed on a usage limit or a login, as every later run would: the queue pauses."""
    INVALID = "invalid"
    """The opening delivery was refused for what it holds, and nothing ran."""
    LOST = "lost"
    """The runtime died, and every delivery has since been checked against the stored history."""
    ABANDONED = "abandoned"
    """The runtime died, and the history could not be checked."""


class Ending(Struct, frozen=True):
    status: End
    reason: str = ""
    resume_at: float | None = None
    """With `BLOCKED`: the Unix time at which the limit is lifted, if that is known."""
