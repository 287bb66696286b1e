"""What a tracker gives out: facts for the harness, and requests for Codex."""

from typing import TypeAlias

from msgspec import Struct

from harness.events import Event
from protocol.messages import ImageInput, Item, TextInput


class Entered(Struct, frozen=True):
    delivery_id: str


class Missing(Struct, frozen=True):
    delivery_id: str


class Seen(Struct, frozen=True):
    only: frozenset[str] | None = None
    """`None` stands for every delivery that has entered."""


class Text(Struct, frozen=True):
    delta: str


class Reasoning(Struct, frozen=True):
    delta: str


class Replied(Struct, frozen=True):
    text: str


class Steerable(Struct, frozen=True):
    pass


class Retrying(Struct, frozen=True):
    reason: str | None
    """`None` once the model answers again."""


class Attached(Struct, frozen=True):
    name: str
    media_type: str
    data: bytes


Fact: TypeAlias = (
    Entered | Missing | Seen | Text | Reasoning | Replied | Steerable | Retrying | Attached | Event
)
"""Each stands for one call of `Run`. An event is emitted as it is."""


class StartTurn(Struct, frozen=True):
    input: list[TextInput | ImageInput]
    client_id: str | None


class StartReview(Struct, frozen=True):
    instructions: str


class StartCompaction(Struct, frozen=True):
    pass


class AwaitTurn(Struct, frozen=True):
    """Codex starts this one itself."""


Start: TypeAlias = StartTurn | StartReview | StartCompaction | AwaitTurn


class Steer(Struct, frozen=True):
    turn_id: str
    input: list[TextInput | ImageInput]
    client_id: str


class EndWork(Struct, frozen=True):
    """End the turn's commands."""


class SpareCommands(Struct, frozen=True):
    """The turn left these running on purpose, as a dev server. A later stop must not end them."""

    commands: tuple[Item, ...]
