"""The orders that the state machine gives."""

from typing import TypeAlias

from msgspec import Struct

from harness.queue.entry import Entry, Message
from harness.queue.model import Delivery, Priority, RunKind, Via


class Record(Struct):
    """Store this entry, and update its receipt."""

    entry: Entry


class Handover(Struct):
    """A delivery, with the messages that it carries."""

    delivery: Delivery
    via: Via
    messages: tuple[str, ...]


class StartRun(Struct):
    kind: RunKind
    opening: Handover | None
    starter: Message


class Steer(Struct):
    handover: Handover


class Interrupt(Struct):
    pass


class Paused(Struct):
    reason: str


Effect: TypeAlias = Record | StartRun | Steer | Interrupt | Paused


class Slot(Struct, frozen=True):
    lane: str
    priority: Priority
