"""What a pure tracker finds out about a run, and how the harness is told."""

from collections.abc import Awaitable, Callable
from typing import TypeAlias

from msgspec import Struct

from harness.events import Event
from harness.queue.model import Delivery
from harness.runtimes.contract import Run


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


def tell(run: Run, fact: Fact, steer: Callable[[Delivery], Awaitable[None]]) -> None:
    """`steer` is what the harness pushes steers through, once the run is `Steerable`."""
    match fact:
        case Reasoning():
            run.reasoning(fact.delta)
        case Text():
            run.text(fact.delta)
        case Seen():
            run.seen(fact.only)
        case Entered():
            run.entered(fact.delivery_id)
        case Missing():
            run.missing(fact.delivery_id)
        case Replied():
            run.reply(fact.text)
        case Steerable():
            run.accept_steers(steer)
        case Retrying():
            run.retrying(fact.reason)
        case Attached():
            run.attach(fact.name, fact.media_type, fact.data)
        case _:
            run.emit(fact)
