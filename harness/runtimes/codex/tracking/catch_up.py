"""Reports, from the stored items, the part of a turn that went unheard."""

from collections.abc import Sequence

from harness.events import Commentary
from harness.queue.model import RunKind
from harness.runtimes.codex.tracking.items import (
    is_delegation,
    is_output,
    is_scripted,
    is_tool,
    with_plan,
)
from harness.runtimes.codex.tracking.reporter import ItemReporter
from harness.runtimes.codex.tracking.stored import Deliveries, Stored
from harness.runtimes.facts import Entered, Replied, Seen
from protocol.messages import Item, Turn


def catch_up(
    reporter: ItemReporter,
    items: Sequence[Stored],
    deliveries: Deliveries,
    turn_id: str | None,
    *,
    failed: bool,
) -> None:
    """Report what entered and was seen, and the tools and answers that never reached us.

    A last message is held like any other, unless the turn has `failed` or was cut short.
    """
    reporter.has_gap = True
    reporter.plan = ""  # It is among the items.
    reporter.deliveries.update(deliveries.pending)
    if reporter.kind is RunKind.REVIEW:
        for _, item in items:
            if item.type == "exitedReviewMode":
                reporter.completed(item)
        return
    reading = _Reading(reporter, items, deliveries, turn_id)
    for turn, item in items:
        reading.read(turn, item)
    if reading.reply_is_due and not failed:
        reporter.held = reading.answer


class _Reading:
    """One pass over the stored items, oldest first."""

    def __init__(
        self,
        reporter: ItemReporter,
        items: Sequence[Stored],
        deliveries: Deliveries,
        turn_id: str | None,
    ) -> None:
        self.answer = ""
        """The model's newest message, while nothing has shown it to be commentary."""
        self._answer_ends_turn = False
        self._plan = ""
        self._reporter = reporter
        self._turn_id = turn_id
        self._pending = deliveries.pending
        self._answered = set(deliveries.answered)
        self._entered: list[str] = []
        self._steered_turns: dict[str, str] = {}
        """By delivery."""
        self._last_words = {turn.id: item for turn, item in items if item.type == "agentMessage"}
        self._unclosed = _take_unclosed(reporter, items)

    @property
    def reply_is_due(self) -> bool:
        return bool(self.answer) and self._entered[-1] not in self._answered

    def read(self, turn: Turn, item: Item) -> None:
        if item.type == "userMessage":
            self._read_input(turn, item)
        elif is_delegation(item):
            self.answer = self._plan
        elif self._entered and is_output(item):
            self._read_output(turn, item)

    def _read_input(self, turn: Turn, item: Item) -> None:
        self._reply()
        self.answer = self._plan = ""
        if item.client_id is None or item.client_id not in self._pending:
            return
        self._entered.append(item.client_id)
        self._reporter.facts.append(Entered(item.client_id))
        if item.client_id != self._reporter.opening_id:
            self._steered_turns[item.client_id] = turn.id
            if turn.id == self._turn_id:
                self._reporter.entered_midway.add(item.client_id)

    def _read_output(self, turn: Turn, item: Item) -> None:
        # A command is stored where it ended. It may have begun before a steer or an answer.
        ended_command = item.type == "commandExecution" and item.status != "inProgress"
        stored_late = ended_command or is_scripted(item)
        in_view = self._entered
        if stored_late:
            in_view = [id for id in in_view if self._steered_turns.get(id) != turn.id]
        self._reporter.facts.append(Seen(frozenset(in_view)))
        if is_tool(item) or item.phase == "commentary":
            if self._unclosed and self._unclosed in (self.answer, item.text):
                self._reporter.facts.append(Commentary(text=self._unclosed))
                self._unclosed = None
            if is_tool(item):
                self._read_tool(turn, item)
            if not (stored_late and self._answer_ends_turn):
                self.answer = self._plan
        elif item.type == "plan":
            self.answer = self._plan = item.text
        elif item.type == "agentMessage":
            self.answer, self._plan = with_plan(item.text, self._plan), ""
            is_last = item is self._last_words[turn.id]
            self._answer_ends_turn = is_last and turn.status == "completed"
            if item.phase:
                self._reply()

    def _read_tool(self, turn: Turn, item: Item) -> None:
        running = item.status == "inProgress"
        # One that ended before the host's restart may have been told by its last process.
        if turn.id == self._turn_id and (running or self._reporter.kind is not RunKind.RECOVER):
            self._reporter.open_tool(item)
        if not running:
            self._reporter.close_item(item)

    def _reply(self) -> None:
        if self.reply_is_due:
            self._reporter.facts.append(Replied(self.answer))
            self._answered.update(self._entered)


def _take_unclosed(reporter: ItemReporter, items: Sequence[Stored]) -> str | None:
    """The whole text of the message that was held or streaming, if it has been stored.

    It is found by its text, since older versions of Codex number stored messages afresh.
    """
    held, reporter.held = reporter.held, None
    start = "".join(reporter.streamed)
    if start:
        for _, item in reversed(items):
            if item.type == "agentMessage" and item.text.startswith(start):
                reporter.streamed = []
                return item.text
    return held
