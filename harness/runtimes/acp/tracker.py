"""Turns the updates of one prompt into facts. Pure.

ACP has no echo of a user's message. Output proves that the model has seen the prompt, but says
nothing about a steer, which may still wait.
"""

import base64
import binascii
import mimetypes
from collections.abc import Sequence

from harness import events
from harness.events import ReasoningDelta
from harness.queue.facts import Entered, Seen, Steerable
from harness.queue.model import End, Ending
from harness.runtimes.acp.messages import Stopped, Update, dig, text_at
from harness.runtimes.acp.tools import ToolCall
from harness.runtimes.child.link import failure
from harness.runtimes.facts import Attached
from harness.runtimes.replies import Replies

_FAILURES = {
    "max_turn_requests": "the agent reached its limit of model calls",
    "refusal": "the model refused to go on",
}


class PromptTracker(Replies):
    def __init__(self, in_view: Sequence[str]) -> None:
        """`in_view` has the deliveries that the prompt's first model call is given."""
        super().__init__()
        self.stopping = False
        self.prompt_seen = False
        self.steered = False
        self._in_view = in_view
        self._tools: dict[str, ToolCall] = {}
        self._message_id: str | None = None
        self._steerable = False
        self._error: str | None = None
        """`codex-acp` ends a failed turn like any other, with the error as its last message."""

    def hear(self, update: Update) -> None:
        status = update.extra("codex", "threadStatus", "type")
        if status == "active":
            self.offer_steering()
        elif status == "systemError":
            self._error = self._error or ""
        if update.extra("codex", "error", "willRetry"):
            self.retrying(text_at(update.meta, "codex", "error", "message"))
        if self._error is not None and update.session_update == "agent_message_chunk":
            self._error += update.text
            return
        if update.is_output:
            self.see_prompt()
        match update.session_update:
            case "agent_message_chunk":
                self._chunk(update)
            case "agent_thought_chunk":
                self.facts.append(ReasoningDelta(text=update.text))
            case "tool_call" if not update.is_output:
                self._warn(update.title, text_at(next(iter(update.blocks), {}), "content", "text"))
            case "tool_call" | "tool_call_update":
                self._tool(update)
            case "plan":
                self._end_message()
                self.calling_tool()
                steps = [events.PlanStep(e.content, e.status) for e in update.entries or ()]
                self.facts.append(events.PlanUpdated(steps=tuple(steps)))
            case "notice":
                self._warn(update.title, update.description)

    def offer_steering(self) -> None:
        """Not before the turn has begun: the agent would say that none is running."""
        if not self._steerable:
            self._steerable = True
            self.facts.append(Steerable())

    def see_prompt(self) -> None:
        self.end_retrying()
        if not self.prompt_seen:
            self.prompt_seen = True
            self.facts += [*map(Entered, self._in_view), Seen(frozenset(self._in_view))]
            self.offer_steering()

    def asked_about(self, update: Update) -> ToolCall:
        self.see_prompt()
        self._end_message()
        self.calling_tool()
        call = self._tools.setdefault(update.tool_call_id, ToolCall())
        call.patch(update)
        return call

    def stopped(self, stopped: Stopped) -> Ending:
        usage, reason = stopped.usage, stopped.stop_reason
        if usage and (usage.input_tokens or usage.output_tokens):
            cached = usage.cached_read_tokens or 0
            given = usage.input_tokens + cached + (usage.cached_write_tokens or 0)
            self.facts.append(
                events.Usage(
                    input_tokens=given,
                    cached_input_tokens=cached,
                    output_tokens=usage.output_tokens,
                )
            )
        # An agent may call it `end_turn` when our cancelling of its tool was what ended the turn.
        if reason == "cancelled" or self.stopping:
            return Ending(End.INTERRUPTED)
        if self._error is not None:
            return failure(self._error.strip() or "the agent's turn failed")
        if reason in _FAILURES:
            return Ending(End.FAILED, _FAILURES[reason])
        if reason == "max_tokens":
            text = "The model's message was cut short (max_tokens)."
            self.facts.append(events.Notice(code="cut_short", text=text))
        self._end_message()
        return Ending(End.COMPLETED)

    def _chunk(self, update: Update) -> None:
        if update.message_id != self._message_id:
            self._end_message()
            # With nothing new to answer, the earlier one was a remark, or a try that broke off.
            if update.message_id and self._message_id and not self.steered:
                self.calling_tool()
            self.close_message()
            self._message_id = update.message_id
        if dig(update.content, "type") == "image":
            self._attach(update.content)
        elif update.text:
            self.stream(update.text)

    def _end_message(self) -> None:
        if self.streamed:
            self.hold("".join(self.streamed))

    def _tool(self, update: Update) -> None:
        if update.session_update == "tool_call":
            self._end_message()
            self.calling_tool()
            self._tools.setdefault(update.tool_call_id, ToolCall())
        call = self._tools.get(update.tool_call_id)
        if call is None:
            return  # It has ended, or is an earlier run's.
        call.patch(update)
        status = call.known.status
        # A pending call can lack its arguments still.
        if not call.announced and (status not in (None, "pending") or call.known.raw_input):
            self.facts.append(call.started())
        if status in ("completed", "failed"):
            del self._tools[update.tool_call_id]
            self.facts.append(call.ended(stopping=self.stopping))
            for image in call.images:
                self._attach(image)

    def _attach(self, image: object) -> None:
        media_type = text_at(image, "mimeType")
        try:
            data = base64.b64decode(text_at(image, "data").encode(), validate=True)
        except binascii.Error:
            self._warn("The agent sent an image that cannot be read.", None)
            return
        name = f"image{mimetypes.guess_extension(media_type) or ''}"
        self.facts.append(Attached(name, media_type, data))

    def _warn(self, title: str | None, description: str | None) -> None:
        text = ": ".join(filter(None, (title, description)))
        self.facts.append(events.Notice(code="agent_warning", text=text))
