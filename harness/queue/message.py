"""What was submitted, and what it can come to. These are stored, so fields are only ever added."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from harness.errors import check_type
from harness.queue.model import Delivery, Priority, Route, State

_REFERENCE = "stored:"
"""The length of the data URL follows, then a colon and the id of the message."""

SENT = "sent"
"""The folder, within a session's folder of files, that has those which came with messages."""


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


@dataclass(frozen=True)
class Quote:
    """Text that a message points at. The model reads it as data, never as the sender's words.

    Args:
        text: What was written.
        sender: The id of whoever wrote it.
        sender_name: Their display name.
        source: How it relates to the message, such as `"replied to"` or `"forwarded"`.

    Raises:
        ConfigError: A value is not a `str`.
    """

    text: str
    _: KW_ONLY
    sender: str | None = None
    sender_name: str | None = None
    source: str | None = None

    def __post_init__(self) -> None:
        check_type("a quote's text", self.text, str, "a str")
        for field in ("sender", "sender_name", "source"):
            check_type(f"a quote's {field}", getattr(self, field), str | None, "a str")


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
    edited_by: str | None = None
    editor_role: str | None = None
    """These two say who last changed its text. It still runs with its own `role`."""
    sender_name: str | None = None
    """Only the model reads it. Anyone can choose any name, so it decides nothing."""
    context: tuple[Quote, ...] = ()
    """Oldest first."""
    quotes_left_out: int = 0
    """How many older ones did not fit."""
    plan: bool = False
    """It came with `/plan`, so its run is read-only and in plan mode."""

    @property
    def shapes_run(self) -> bool:
        """Whether it needs settings that a run can be given only as it starts."""
        return bool(self.output_schema or self.plan)

    @property
    def chars(self) -> int:
        """About how large it is when stored."""
        quoted = sum(len(quote.text) for quote in self.context)
        return len(self.text) + quoted + sum(map(len, self.images))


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


# A message waits without its images, which can be 20 MB and are in the store anyway. Once it is
# committed, each data URL is replaced in memory by a reference. A run loads the images of one
# delivery at a time, just before the runtime gets it.


def images_are_in_store(images: Sequence[str]) -> bool:
    return bool(images) and images[0].startswith(_REFERENCE)


def images_are_in_memory(images: Sequence[str]) -> bool:
    return bool(images) and not images_are_in_store(images)


def image_chars(images: Sequence[str]) -> int:
    """The length of the data URLs, wherever they are."""
    if images_are_in_store(images):
        return sum(int(reference.split(":")[1]) for reference in images)
    return sum(map(len, images))


def with_image_references(message: Message) -> Message:
    if not images_are_in_memory(message.images):
        return message
    references = tuple(f"{_REFERENCE}{len(url)}:{message.id}" for url in message.images)
    return replace(message, images=references)


async def with_images_loaded(
    delivery: Delivery, load: Callable[[str], Awaitable[tuple[str, ...]]]
) -> Delivery:
    """The delivery with its data URLs. `load` gives them for the id of a message."""
    parts = []
    for part in delivery.parts:
        if images_are_in_store(part.images):
            message_id = part.images[0].split(":", 2)[2]
            parts.append(replace(part, images=await load(message_id)))
        else:
            parts.append(part)
    return Delivery(delivery.id, tuple(parts))
