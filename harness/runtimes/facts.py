"""What a pure tracker finds out about a run, and how the harness is told.

A tracker gives out the queue's own facts and the public events. `tell` hands each to the method of
`Run` that takes it, where it is checked like the report of any other runtime.
"""

from collections.abc import Awaitable, Callable
from typing import TypeAlias

from msgspec import Struct

from harness.events import Event, ReasoningDelta, TextDelta
from harness.queue.facts import Doubtful, Entered, Marked, Missing, Replied, Seen, Steerable
from harness.queue.model import Delivery
from harness.runtimes.contract import Run


class Retrying(Struct, frozen=True):
    reason: str | None
    """`None` once the model answers again."""


class Attached(Struct, frozen=True):
    name: str
    media_type: str
    data: bytes


Fact: TypeAlias = (
    Entered | Missing | Doubtful | Seen | Replied | Steerable | Marked | Retrying | Attached | Event
)


def tell(run: Run, fact: Fact, steer: Callable[[Delivery], Awaitable[None]]) -> None:
    """`steer` is what the harness pushes steers through, once the run is `Steerable`."""
    match fact:
        case ReasoningDelta():
            run.reasoning(fact.text)
        case TextDelta():
            run.text(fact.text)
        case Seen():
            run.seen(fact.only)
        case Entered():
            run.entered(fact.delivery)
        case Missing():
            run.missing(fact.delivery)
        case Doubtful():
            run.doubtful(fact.delivery)
        case Marked():
            run.mark(fact.place)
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
