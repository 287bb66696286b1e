"""Tells an agent's answers from its commentary. Pure: the facts pile up until they are taken.

Most providers do not say which of the two a message is. So a whole message is held until what
follows shows which it was: a tool call makes it commentary, and anything else an answer.
"""

from harness import events
from harness.events import TextDelta
from harness.queue.facts import Replied
from harness.runtimes.facts import Fact, Retrying


class Replies:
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
