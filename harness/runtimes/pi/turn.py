"""One of Pi's runs, from `prompt` to `agent_settled`.

- Pi announces each user's message as it enters the history, and each enters before a model call.
- No steer stays in Pi's own queue past the run. An abort would move it into the history unseen, and
  one that came too late would wait there for the next prompt.
"""

import json
import math
from collections.abc import Sequence
from typing import Any

import anyio

from harness import events
from harness.events import ApprovalRequested, Question, ReasoningDelta
from harness.queue.facts import Entered, Seen, Steerable
from harness.queue.model import Delivery, End, Ending, Fallback, RunKind
from harness.runtimes.child.agent_requests import RunCalls
from harness.runtimes.child.deliveries import deliveries_in, label_of
from harness.runtimes.child.link import CONTINUE, Turn, decode, failure, image_block
from harness.runtimes.contract import InvalidDelivery, Run, SteerRefused
from harness.runtimes.facts import Replies
from harness.runtimes.pi import messages
from harness.runtimes.pi.messages import Event, Message
from protocol.connection import Connection
from protocol.errors import InvalidRequest, RpcError
from protocol.tasks import background

_DETAILS = {"bash": "command", "read": "path", "edit": "path", "write": "path"}


class RunTracker(Replies):
    """Turns the events of one of Pi's runs into facts. It does no I/O."""

    def __init__(self, deliveries: Sequence[str]) -> None:
        super().__init__()
        self.deliveries = list(deliveries)
        self.stopping = False
        self.ending: Ending | None = None
        self._last_call = Ending(End.COMPLETED)
        """How the last model call ended. Pi may still retry it."""
        self._tools: dict[str, events.ToolStarted] = {}
        self._steerable = False

    def handle(self, event: Event) -> None:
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
                self.ending = self._last_call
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
        self._last_call = Ending(End.COMPLETED)
        if message.stop_reason == "aborted":
            self._last_call = Ending(End.INTERRUPTED)
        elif message.stop_reason == "error":
            self._last_call = failure(message.error_message or "the model's call failed")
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


_HANDLED = "an extension of Pi's took the message, and the model was not given it"
_ANSWER_MARGIN_S = 1
_NO_IMAGES = "Pi's model takes no images"


class PiTurn(Turn[Event]):
    def __init__(
        self, run: Run, connection: Connection, *, prompted: bool, takes_images: bool
    ) -> None:
        super().__init__(run, prompted=prompted)
        self._connection = connection
        self._takes_images = takes_images
        self._tracker = RunTracker(run.pending())
        self._settled = anyio.Event()

    async def play(self) -> Ending:
        if not self.prompted:
            return await self._wait_settled()
        try:
            if self.run.kind is RunKind.COMPACT:
                return await self._compact()
            # An extension may ask a person something before Pi answers.
            await self._submit("prompt", self._opening(), timeout_s=math.inf)
        except InvalidDelivery as error:
            return Ending(End.INVALID, str(error))
        except RpcError as error:
            if self._tracker.stopping:
                return Ending(End.INTERRUPTED)
            return failure(error.message)
        ending = await self._wait_settled()
        await self._take_steers_back()
        return ending

    async def cancel(self) -> None:
        self._tracker.stopping = True
        await self._take_steers_back()
        await self._connection.request("abort")

    def close(self, *, completed: bool) -> None:
        self._tracker.finish(completed=completed)
        self.tell(self._tracker.take_facts())

    def owns(self, event: Event) -> bool:
        return not (self._settled.is_set() and event.type == "agent_start")

    def handle(self, event: messages.Event) -> None:
        self._tracker.handle(event)
        self.tell(self._tracker.take_facts())
        if self._tracker.ending:
            self._takes_steers = False
            self._settled.set()

    async def _send_steer(self, delivery: Delivery) -> None:
        self._tracker.deliveries.append(delivery.id)
        try:
            await self._submit("steer", self._message(delivery))
        except RpcError as error:
            raise SteerRefused(Fallback.REFUSED) from error

    async def _submit(
        self, command: str, message: dict[str, Any], timeout_s: float | None = None
    ) -> None:
        try:
            reply = await self._connection.request(command, message, timeout_s=timeout_s)
        except InvalidRequest as error:
            raise InvalidDelivery(str(error)) from error
        if decode(reply, messages.Accepted, f"answer to {command}").disposition == "handled":
            raise InvalidDelivery(_HANDLED)

    async def _take_steers_back(self) -> None:
        await self.end_steering()
        await self._connection.request("clear_queue")

    async def _wait_settled(self) -> Ending:
        async with background() as tasks:
            tasks.start_soon(self._raise_when_lost)
            await self._settled.wait()
        assert self._tracker.ending
        return self._tracker.ending

    async def _raise_when_lost(self) -> None:
        raise await self._connection.wait_closed()

    async def _compact(self) -> Ending:
        await self._connection.request("compact", timeout_s=math.inf)
        self.tell([*map(Entered, self.run.pending()), Seen()])
        return Ending(End.COMPLETED)

    def _opening(self) -> dict[str, Any]:
        if self.run.input is None:
            return {"message": CONTINUE}
        return self._message(self.run.input, *self.preface)

    def _message(self, delivery: Delivery, *preface: str) -> dict[str, Any]:
        """Pi takes one text, so the parts are joined."""
        images = [image_block(image) for part in delivery.parts for image in part.images]
        if images and not self._takes_images:
            raise InvalidDelivery(_NO_IMAGES)  # Pi would drop them without a word.
        text = "\n\n".join([*preface, *(part.text for part in delivery.parts)])
        return {"message": f"{label_of(delivery.id)}\n{text}", "images": images}


async def relay_dialog(kind: str, dialog: dict[str, Any], calls: RunCalls) -> dict[str, Any]:
    """Put an extension's dialog to the session.

    If the extension aborts its dialog, the request stays open until the run ends.
    """
    title, timeout_s = str(dialog.get("title", "")), _time_to_answer_s(dialog)
    if kind == "confirm":
        detail = str(dialog.get("message", ""))
        request = ApprovalRequested(
            kind="permissions", summary=title, detail=detail, timeout_s=timeout_s
        )
        return {"confirmed": (await calls.ask(request)).outcome == "approved"}
    options = tuple(map(str, dialog.get("options") or ()))
    # An extension that guards a tool may take any answer but "No" for a yes.
    question = Question("answer", title, options, options_only=bool(options))
    decision = await calls.ask(
        ApprovalRequested(
            kind="question", summary=title, questions=(question,), timeout_s=timeout_s
        )
    )
    answers = decision.answers.get(question.id)
    if not answers:
        return {"cancelled": True}
    return {"value": answers[0]}


def _time_to_answer_s(dialog: dict[str, Any]) -> float:
    """How long the session has to answer, or 0 if Pi sets no limit.

    Pi closes a dialog at its `timeout` without telling us, and ignores a later answer. So our
    request expires a little earlier, which leaves time to store an answer and pass it on.
    """
    timeout_ms = dialog.get("timeout")
    if not isinstance(timeout_ms, int | float) or timeout_ms <= 0:
        return 0
    timeout_s = timeout_ms / 1000
    return max(timeout_s - _ANSWER_MARGIN_S, timeout_s / 2)
