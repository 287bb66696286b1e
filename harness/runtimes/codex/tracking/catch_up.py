"""Reports, from the stored items, the part of a turn that went unheard."""

from collections import Counter
from collections.abc import Sequence

from harness.events import Commentary
from harness.queue.facts import Entered, Seen
from harness.queue.model import RunKind
from harness.runtimes.codex.tracking.bookmark import Bookmark, digest
from harness.runtimes.codex.tracking.items import (
    is_delegation,
    is_output,
    is_scripted,
    is_tool,
    with_plan,
)
from harness.runtimes.codex.tracking.reporter import ItemReporter
from harness.runtimes.codex.tracking.stored import Deliveries, History, Stored
from protocol.messages import Item, Turn


def catch_up(
    reporter: ItemReporter,
    history: History,
    deliveries: Deliveries,
    turn_id: str | None,
    *,
    failed: bool,
) -> None:
    """Report what entered and was seen, and the tools and answers that never reached us.

    `turn_id` is the turn whose end is the run's. If it is the newest, its last message is held like
    any other, unless it has `failed` or was cut short.
    """
    reporter.has_gap = True
    reporter.plan = ""  # It is among the items.
    reporter.past_own_turn = False
    reporter.deliveries.update(deliveries.pending)
    if reporter.kind is RunKind.REVIEW:
        for _, item in history.items:
            if item.type == "exitedReviewMode":
                reporter.completed(item)
        return
    reading = _Reading(reporter, history, deliveries, turn_id)
    for turn, item in history.items:
        reading.read(turn, item)
    reading.finish(failed=failed)


class _Reading:
    """One pass over the stored items, oldest first.

    It must cut them into the same messages as the reporter does, or the bookmark would not match.
    """

    def __init__(
        self, reporter: ItemReporter, history: History, deliveries: Deliveries, turn_id: str | None
    ) -> None:
        self._held = ""
        """The model's newest message, while nothing has shown it to be commentary."""
        self._held_ends_turn = False
        self._plan = ""
        self._turn: Turn | None = None
        """The one that is being read."""
        self._reporter = reporter
        self._turn_id = turn_id
        self._unread = history.unread
        self._bookmark = reporter.bookmark
        self._given: Counter[str] = Counter()
        """The bookmark's digests for this turn that no stored message has matched yet."""
        self._pending = deliveries.pending
        self._answered = set(deliveries.answered)
        self._entered: list[str] = []
        self._has_answer = False
        """The newest of those has an answer among the items that have been read."""
        self._steered_turns: dict[str, str] = {}
        """By delivery."""
        items = history.items
        self._last_words = {turn.id: item for turn, item in items if item.type == "agentMessage"}
        self._unclosed = _take_unclosed(reporter, items)

    def read(self, turn: Turn, item: Item) -> None:
        if self._turn is None or turn.id != self._turn.id:
            self._leave_turn()
            self._enter_turn(turn)
        if item.type == "userMessage":
            self._read_input(turn, item)
        elif is_delegation(item):
            self._pass_as_commentary(self._take_held())
        elif is_output(item):
            self._read_output(turn, item)

    def finish(self, *, failed: bool) -> None:
        if self._turn is None or self._turn.id != self._turn_id:
            self._leave_turn()
            return
        last = with_plan(self._held, self._plan)
        if last and not failed and self._is_due(last):
            self._reporter.held, self._reporter.plan = self._held or None, self._plan
        else:
            self._reporter.count_message(last)

    def _enter_turn(self, turn: Turn) -> None:
        self._turn, self._given = turn, Counter()
        if self._bookmark and self._bookmark.turn == turn.id:
            self._given.update(self._bookmark.closed or ())
        if self._reporter.keeps_bookmark:
            self._reporter.bookmark = Bookmark(turn.id)

    def _leave_turn(self) -> None:
        if self._turn is None:
            return
        last = self._take_held_with_plan()
        if self._turn.status == "completed":
            self._pass_as_answer(last)
            if self._has_answer:
                self._reporter.past_own_turn = True

    def _read_input(self, turn: Turn, item: Item) -> None:
        self._pass_as_answer(self._take_held_with_plan())
        if item.client_id is None or item.client_id not in self._pending:
            return
        self._entered.append(item.client_id)
        self._reporter.facts.append(Entered(item.client_id))
        self._has_answer = self._reporter.past_own_turn = False
        if item.client_id != self._reporter.opening_id:
            self._steered_turns[item.client_id] = turn.id
            if turn.id == self._turn_id:
                self._reporter.entered_midway.add(item.client_id)

    def _read_output(self, turn: Turn, item: Item) -> None:
        # A command is stored where it ended. It may have begun before a steer or an answer.
        ended_command = item.type == "commandExecution" and item.status != "inProgress"
        stored_late = ended_command or is_scripted(item)
        if item.type == "agentMessage":
            self._close_earlier_message(turn)
        in_view = self._entered
        if stored_late:
            in_view = [id for id in in_view if self._steered_turns.get(id) != turn.id]
        if self._entered:
            self._reporter.facts.append(Seen(frozenset(in_view)))
        if is_tool(item):
            if not (stored_late and self._held_ends_turn):
                self._pass_as_commentary(self._take_held())
            self._read_tool(turn, item)
        elif item.phase == "commentary":
            self._pass_as_commentary(item.text)
        elif item.type == "plan":
            self._plan = item.text
        elif item.type == "agentMessage":
            self._held, self._plan = with_plan(item.text, self._plan), ""
            is_last = item is self._last_words[turn.id]
            self._held_ends_turn = is_last and turn.status == "completed"
            if item.phase:
                self._pass_as_answer(self._take_held())

    def _close_earlier_message(self, turn: Turn) -> None:
        if turn.id in self._unread:
            self._pass_as_answer(self._take_held())
        else:
            # Such a turn gives a delivery one answer at most, and the later is the better.
            self._reporter.count_message(self._take_held())

    def _read_tool(self, turn: Turn, item: Item) -> None:
        running = item.status == "inProgress"
        # One that ended before the host's restart may have been told by its last process.
        if turn.id == self._turn_id and (running or self._reporter.kind is not RunKind.RECOVER):
            self._reporter.open_tool(item)
        if not running:
            self._reporter.close_item(item)

    def _take_held(self) -> str:
        text, self._held = self._held, ""
        return text

    def _take_held_with_plan(self) -> str:
        plan, self._plan = self._plan, ""
        return with_plan(self._take_held(), plan)

    def _is_due(self, text: str) -> bool:
        assert self._turn
        if self._turn.id in self._unread:
            return self._given[digest(text)] <= 0
        return bool(self._entered) and self._entered[-1] not in self._answered

    def _pass_as_answer(self, text: str) -> None:
        if not text:
            return
        if self._is_due(text):
            self._reporter.reply(text)
            self._answered.update(self._entered)
        self._has_answer = bool(self._entered)
        self._count(text)

    def _pass_as_commentary(self, text: str) -> None:
        if not text:
            return
        if text == self._unclosed:
            self._reporter.facts.append(Commentary(text=text))
            self._unclosed = None
        self._count(text)

    def _count(self, text: str) -> None:
        self._given[digest(text)] -= 1
        self._reporter.count_message(text)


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
