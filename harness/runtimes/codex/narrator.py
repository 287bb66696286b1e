"""Turns the items of a turn into the facts and events of a run."""

from typing import Any

import msgspec

from harness import events
from harness.queue.model import RunKind
from harness.runtimes.codex.items import is_output, is_scripted, is_tool, tool_ended, tool_started
from harness.runtimes.contract import Run
from protocol import messages
from protocol.messages import Item


class Narrator:
    """Most providers do not say whether a message is commentary or an answer. Such a message is
    held until the next item shows which it was: a tool call makes it commentary."""

    def __init__(self, run: Run) -> None:
        self.open_tools: dict[str, Item] = {}
        self.skipped: set[str] = set()
        """Calls that were declined for a waiting steer."""
        self.subagents: set[str] = set()
        self._run = run
        self._held: str | None = None
        self._streamed: list[str] = []
        self._steers: set[str] = set()
        """The deliveries that entered in the middle of this run."""

    def text(self, delta: str) -> None:
        self._streamed.append(delta)
        self._run.text(delta)

    def tell(self, event: messages.ThreadEvent) -> None:
        run = self._run
        match event:
            case messages.ItemStarted():
                self.started(event.item)
            case messages.ItemCompleted():
                self.completed(event.item)
            case messages.ReasoningDelta():
                run.reasoning(event.delta)
            case messages.PlanUpdated():
                self.calling_tool()
                steps = tuple(events.PlanStep(step.step, step.status) for step in event.plan)
                run.emit(events.PlanUpdated(steps=steps, explanation=event.explanation))
            case messages.DiffUpdated():
                run.emit(events.DiffUpdated(diff=event.diff))
            case messages.UsageUpdated():
                tokens: dict[str, Any] = msgspec.structs.asdict(event.token_usage.last)
                run.emit(events.Usage(**tokens))

    def started(self, item: Item) -> None:
        if not is_output(item):
            return
        if is_tool(item):
            self.calling_tool()
        elif item.type == "agentMessage" and self._run.kind is not RunKind.REVIEW:
            self._close_message()
        if is_scripted(item):
            self._run.seen(set(self._run.pending()) - self._steers)
        # A stopped review ends with a message of Codex's own, which is no output of the model.
        elif not (self._run.kind is RunKind.REVIEW and self._run.stopping):
            self._run.seen()
        if is_tool(item):
            self.open_tools[item.id] = item
            self._run.emit(tool_started(item))

    def completed(self, item: Item) -> None:
        run = self._run
        self.subagents.update(filter(None, (*item.receiver_thread_ids, item.agent_thread_id)))
        if item.type == "userMessage" and item.client_id:
            # Not `item/started`: only by now has Codex stored it.
            self._close_message()
            run.entered(item.client_id)
            if not (run.input and run.input.id == item.client_id):
                self._steers.add(item.client_id)
        elif item.type == "exitedReviewMode":
            self._held, self._streamed = item.review, []
        elif item.type == "agentMessage" and run.kind is not RunKind.REVIEW:
            self._streamed = []
            self._close_message()
            self._held = item.text or None
            if item.phase == "commentary":
                self.calling_tool()
            elif item.phase:
                self._close_message()
        elif self.open_tools.pop(item.id, None):
            run.emit(tool_ended(item, skipped=item.id in self.skipped, stopped=run.stopping))

    def calling_tool(self) -> None:
        if self._held is not None:
            self._run.emit(events.Commentary(text=self._held))
            self._held = None

    def finish(self, *, completed: bool) -> None:
        if not completed:
            if self._run.kind is RunKind.REVIEW:
                self._held = None
            self.calling_tool()
        self._close_message()

    def forget_held(self) -> None:
        """The stored history will say what it was."""
        self._held = None

    def _close_message(self) -> None:
        """A steer cuts a streaming answer off, and Codex never completes that item."""
        held, streamed, self._held, self._streamed = self._held, self._streamed, None, []
        if held is not None:
            self._run.reply(held)
        if streamed:
            self._run.emit(events.ReplySuperseded(text="".join(streamed)))
