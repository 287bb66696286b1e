"""What the state machine wants done. The session's owner carries these out, in order."""

from typing import TypeAlias

from msgspec import Struct

from harness.queue.entry import Entry
from harness.queue.message import Message, Outcome
from harness.queue.model import Delivery, Priority, Route, RunKind, Unanswered, Via
from harness.queue.work import Activity, Origin, WorkRecord


class Record(Struct):
    """Store this entry, and update its receipt."""

    entry: Entry


class SaveWork(Struct):
    record: WorkRecord


class TakeOut(Struct):
    """Store that these must leave the history before the model next reads it."""

    deliveries: tuple[Unanswered, ...]


class Handover(Struct):
    """A delivery, with the messages that it carries."""

    delivery: Delivery
    via: Via
    messages: tuple[str, ...]


class StartRun(Struct):
    kind: RunKind
    opening: Handover | None
    origin: Origin
    id: str


class Steer(Struct):
    """Push this to the run."""

    handover: Handover


class Hand(Struct):
    """Give this to the run, which has asked for it."""

    handover: Handover


class Interrupt(Struct):
    pass


class PostReply(Struct):
    text: str
    messages: tuple[Message, ...]
    routes: tuple[Route, ...]


class Notify(Struct):
    """Tell the people in the session."""

    code: str
    text: str
    routes: tuple[Route, ...]


class ShowActivity(Struct):
    activity: Activity


class EndRun(Struct):
    failure: Outcome | None
    """`None` if it completed."""


Effect: TypeAlias = (
    Record
    | SaveWork
    | TakeOut
    | StartRun
    | Steer
    | Hand
    | Interrupt
    | PostReply
    | Notify
    | ShowActivity
    | EndRun
)


class Slot(Struct, frozen=True):
    lane: str
    priority: Priority
    at_once: bool = False
    """For work that is going already. It is granted whatever the lane's limit."""
