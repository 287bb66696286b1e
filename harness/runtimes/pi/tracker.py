"""Turns the events of one of Pi's runs into facts. Pure.

Pi announces each user's message as it enters the history, and each enters before a model call.
"""

import json
from collections.abc import Sequence
from typing import Any

from harness import events
from harness.events import ReasoningDelta
from harness.queue.facts import Entered, Seen, Steerable
from harness.queue.model import End, Ending
from harness.runtimes.child.history import deliveries_in
from harness.runtimes.child.link import failure
from harness.runtimes.pi.messages import Event, Message
from harness.runtimes.replies import Replies

_DETAILS = {"bash": "command", "read": "path", "edit": "path", "write": "path"}


class RunTracker(Replies):
    def __init__(self, deliveries: Sequence[str]) -> None:
        super().__init__()
        self.deliveries = list(deliveries)
        self.stopping = False
        self.ending: Ending | None = None
        self._so_far = Ending(End.COMPLETED)
        """By the last model call. Pi may yet try it again."""
        self._tools: dict[str, events.ToolStarted] = {}
        self._steerable = False

    def hear(self, event: Event) -> None:
        match event.type, event.message:
            case "message_end", Message(role="user") as message:
                self._entered(message)
            case "message_end", Message(role="assistant") as message:
                self._answered(message)
            case "message_update", _ if event.delta.delta:
                self._output()
                if event.delta.type == "text_delta":
                    self.stream(event.delta.delta)
                elif event.delta.type == "thinking_delta":
                    self.facts.append(ReasoningDelta(text=event.delta.delta))
            case "tool_execution_start", _:
                detail = _detail(event.tool_name, event.args)
                tool = events.ToolStarted(
                    call=event.tool_call_id, name=event.tool_name, detail=detail
                )
                self._tools[tool.call] = tool
                self.facts.append(tool)
            case "tool_execution_end", _ if event.tool_call_id in self._tools:
                self._tool_ended(self._tools.pop(event.tool_call_id), event)
            case "auto_retry_start", _:
                self.retrying(event.error_message or "the model's call failed")
            case "extension_ui_request", str(text):
                self.facts.append(events.Notice(code="agent_warning", text=text))
            case "agent_settled", _:
                self.ending = self._so_far
                if event.aborted:
                    self.ending = Ending(End.INTERRUPTED)

    def _entered(self, message: Message) -> None:
        self.facts += map(Entered, deliveries_in(message.text, self.deliveries))
        if not self._steerable:
            self._steerable = True
            self.facts.append(Steerable())

    def _output(self) -> None:
        self.end_retrying()
        if not self.streamed:
            self.facts.append(Seen())

    def _answered(self, message: Message) -> None:
        if message.is_output:
            self._output()
        self._so_far = Ending(End.COMPLETED)
        if message.stop_reason == "aborted":
            self._so_far = Ending(End.INTERRUPTED)
        elif message.stop_reason == "error":
            self._so_far = failure(message.error_message or "the model's call failed")
        else:
            self.hold(message.text)
            if message.calls_tools:
                self.calling_tool()
        self.close_message()
        if message.stop_reason == "length":
            text = "The model's message was cut short (length)."
            self.facts.append(events.Notice(code="cut_short", text=text))
        usage = message.usage
        if usage and (usage.input or usage.output):
            self.facts.append(
                events.Usage(
                    input_tokens=usage.input + usage.cache_read + usage.cache_write,
                    cached_input_tokens=usage.cache_read,
                    output_tokens=usage.output,
                    model=message.model,
                )
            )

    def _tool_ended(self, tool: events.ToolStarted, event: Event) -> None:
        ended = events.ToolEnded(
            call=tool.call, name=tool.name, detail=tool.detail, status="completed"
        )
        match event.result:
            case {"content": [*blocks]}:
                texts = [block.get("text") for block in blocks if isinstance(block, dict)]
                ended.output = "\n".join(text for text in texts if isinstance(text, str))
        if event.is_error and self.stopping:
            ended.status = "cancelled"
        elif event.is_error:
            ended.status = "failed"
        elif tool.name in ("edit", "write"):
            ended.changed_files = (tool.detail,)
        self.facts.append(ended)


def _detail(name: str, arguments: Any) -> str:
    if isinstance(arguments, dict) and isinstance(arguments.get(_DETAILS.get(name)), str):
        return str(arguments[_DETAILS[name]])
    return json.dumps(arguments, ensure_ascii=False)
