"""What a pure tracker finds out about a run, and how the harness is told.

A tracker gives out the queue's own facts and the public events. `tell` hands each to the method of
`Run` that takes it, where it is checked like the report of any other runtime.
"""

from collections.abc import Awaitable, Callable
from typing import TypeAlias

from msgspec import Struct

from harness import events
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


class Replies:
    """Tells an agent's answers from its commentary. The facts pile up until they are taken.

    Most providers do not say which of the two a message is. So a whole message is held until what
    follows shows which it was: a tool call makes it commentary, and anything else an answer.
    """

    def __init__(self) -> None:
        self.facts: list[Fact] = []
        self.held: str | None = None
        """A whole message that may be either."""
        self.streamed: list[str] = []
        """The deltas of a message that is not whole yet."""
        self._retrying = False

    def take_facts(self) -> list[Fact]:
        facts, self.facts = self.facts, []
        return facts

    def stream(self, delta: str) -> None:
        self.streamed.append(delta)
        self.facts.append(TextDelta(text=delta))

    def hold(self, text: str) -> None:
        """The message that was streaming is whole. One that was held before it was an answer."""
        self.streamed = []
        self.close_message()
        self.held = text or None

    def calling_tool(self) -> None:
        if self.held is not None:
            self.facts.append(events.Commentary(text=self.held))
            self.held = None

    def close_message(self) -> None:
        """No tool call follows. A message that is still streaming was cut off, as by a steer."""
        if self.held is not None:
            self.reply(self.held)
            self.held = None
        if self.streamed:
            self.facts.append(events.ReplySuperseded(text="".join(self.streamed)))
            self.streamed = []

    def reply(self, text: str) -> None:
        self.facts.append(Replied(text))

    def finish(self, *, completed: bool) -> None:
        """The last message of a run that did not complete is no answer."""
        if not completed:
            self.calling_tool()
        self.close_message()

    def retrying(self, reason: str) -> None:
        self._retrying = True
        self.facts.append(Retrying(reason))

    def end_retrying(self) -> None:
        if self._retrying:
            self._retrying = False
            self.facts.append(Retrying(None))
