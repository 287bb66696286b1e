"""The requests for Codex that a tracker gives out."""

from typing import TypeAlias

from msgspec import Struct

from protocol.messages import ImageInput, Item, TextInput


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
