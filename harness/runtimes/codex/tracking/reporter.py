"""Turns the items of a turn into facts."""

from collections.abc import Iterable

from harness import events
from harness.events import ReasoningDelta
from harness.queue.facts import Entered, Seen
from harness.queue.model import RunKind
from harness.runtimes.codex.tracking.bookmark import Bookmark
from harness.runtimes.codex.tracking.items import (
    is_delegation,
    is_output,
    is_scripted,
    is_scripted_call,
    is_tool,
    tool_ended,
    tool_started,
    with_plan,
)
from harness.runtimes.codex.tracking.results import image_of
from harness.runtimes.replies import Replies
from protocol import messages
from protocol.messages import Item


class ItemReporter(Replies):
    def __init__(self, kind: RunKind, opening_id: str | None, pending: Iterable[str]) -> None:
        super().__init__()
        self.kind = kind
        self.stopping = False
        self.deliveries = set(pending)
        """Ours. A thread also holds the messages of earlier runs, and of other clients."""
        self.opening_id = opening_id
        if opening_id:
            self.deliveries.add(opening_id)
        self.entered_midway: set[str] = set()
        self.half_echoed: set[str] = set()
        """Codex has begun to tell of these deliveries. They enter unless it is killed."""
        self.unechoed: dict[str, set[str]] = {}
        """The texts of what this run has sent, and Codex has not told of as stored."""
        self.open_tools: dict[str, Item] = {}
        self.skipped: set[str] = set()
        """Calls that were declined for a waiting steer."""
        self.plan = ""
        """It waits for the message that it was cut out of, if there is one."""
        self.has_gap = False
        """A part of the turn went unheard, so an item may end whose start we never saw."""
        self.keeps_bookmark = False
        self.bookmark: Bookmark | None = None
        self.past_own_turn = False
        """Our deliveries have their answer, from a turn that has completed. What a later turn says,
        as for a goal, must not take that answer's place."""
        self._begun: set[str] = set()

    def enter_turn(self, turn_id: str) -> None:
        known = self.bookmark
        if known and known.turn == turn_id and known.closed is not None:
            return
        if self.keeps_bookmark:
            self.bookmark = Bookmark(turn_id)

    def count_message(self, text: str | None) -> None:
        if text and self.bookmark:
            self.bookmark = self.bookmark.with_message(text)

    def calling_tool(self) -> None:
        self.count_message(self.held)
        super().calling_tool()

    def close_message(self) -> None:
        self.count_message(self.held)
        super().close_message()

    def reply(self, text: str) -> None:
        if not self.past_own_turn:
            super().reply(text)
        elif text.strip():
            self.facts.append(events.Reply(text=text))

    def hear(self, event: messages.ThreadEvent) -> None:
        """Take an event that is about no whole item."""
        match event:
            case messages.TextDelta():
                self.stream(event.delta)
            case messages.ReasoningDelta():
                self.facts.append(ReasoningDelta(text=event.delta))
            case messages.PlanUpdated():
                self.calling_tool()
                steps = tuple(events.PlanStep(step.step, step.status) for step in event.plan)
                self.facts.append(events.PlanUpdated(steps=steps, explanation=event.explanation))
            case messages.DiffUpdated():
                self.facts.append(events.DiffUpdated(diff=event.diff))
            case messages.ErrorReported(will_retry=True):
                self.retrying(event.error.message)

    def started(self, item: Item) -> None:
        if item.id in self.open_tools:
            return
        self._begun.add(item.id)
        if item.client_id in self.unechoed:
            self.half_echoed.add(item.client_id)
        if is_delegation(item):
            self.calling_tool()
        if not is_output(item):
            return
        self.end_retrying()
        if is_tool(item):
            self.calling_tool()
        elif item.type == "agentMessage" and self.kind is not RunKind.REVIEW:
            self.close_message()
        if is_scripted(item):
            self._seen_by_script()
        # A stopped review ends with a message of Codex's own, which is no output of the model.
        elif not (self.kind is RunKind.REVIEW and self.stopping):
            self.facts.append(Seen())
        if is_tool(item):
            self.open_tools[item.id] = item
            self.facts.append(tool_started(item))

    def asked(self, call_id: str) -> None:
        """A question, or a request for permissions, is output of the model that has no item."""
        self.end_retrying()
        if is_scripted_call(call_id):
            self._seen_by_script()
        else:
            self.facts.append(Seen())

    def completed(self, item: Item) -> None:
        if self.has_gap:
            self._make_up_for_gap(item)
        self.close_item(item)

    def open_tool(self, item: Item) -> None:
        """Unlike a start that is heard as it happens, this shows nothing about what was seen."""
        if item.id not in self._begun:
            self._begun.add(item.id)
            self.open_tools[item.id] = item
            self.facts.append(tool_started(item))

    def close_item(self, item: Item) -> None:
        if item.type == "userMessage" and item.client_id:
            # Not `item/started`: only by now has Codex stored it.
            self._hold_plan()
            self.close_message()
            self.unechoed.pop(item.client_id, None)
            self.half_echoed.discard(item.client_id)
            if item.client_id in self.deliveries:
                self.facts.append(Entered(item.client_id))
                self.past_own_turn = False
                if item.client_id != self.opening_id:
                    self.entered_midway.add(item.client_id)
        elif item.type == "exitedReviewMode":
            self.held, self.streamed = item.review, []
        elif item.type == "plan":
            self.plan = item.text
        elif item.type == "agentMessage" and self.kind is not RunKind.REVIEW:
            self.hold(item.text)
            if item.phase == "commentary":
                self.calling_tool()
                return
            self._hold_plan()
            if item.phase:
                self.close_message()
        elif self.open_tools.pop(item.id, None):
            ended = tool_ended(item, skipped=item.id in self.skipped, stopped=self.stopping)
            self.facts.append(ended)
            if item.type == "imageGeneration" and ended.status == "completed":
                self.facts.append(image_of(item))

    def finish(self, *, completed: bool) -> None:
        self._hold_plan()
        if not completed and self.kind is RunKind.REVIEW:
            self.held = None
        super().finish(completed=completed)

    def _seen_by_script(self) -> None:
        self.facts.append(Seen(frozenset(self.deliveries - self.entered_midway)))

    def _hold_plan(self) -> None:
        if self.plan:
            self.held, self.plan = with_plan(self.held, self.plan), ""

    def _make_up_for_gap(self, item: Item) -> None:
        if item.id not in self._begun:
            if is_tool(item):
                self.open_tool(item)
            else:
                self.started(item)
        if item.type == "exitedReviewMode" and not self.stopping:
            # The output that led to it may have been missed, and a reply is to what was seen.
            self.facts.append(Seen())
