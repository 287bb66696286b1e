"""One call to the model, passed on to the run as it streams."""

import secrets

from msgspec.structs import replace

from harness.events import Commentary, ReplySuperseded, Usage
from harness.queue.text import encodable
from harness.runtimes.contract import Run
from harness.runtimes.loop.calls import unless_stopping
from harness.runtimes.loop.model import (
    AssistantMessage,
    Model,
    ModelRequest,
    ToolCall,
    ToolMessage,
)

MAX_CALLS = 256
"""In one message. A model that repeats itself writes thousands, which are settled in one step."""


class ModelCall:
    """A `ModelStream`. A `quiet` one keeps the model's words out of the session."""

    def __init__(self, run: Run, model_name: str | None, *, quiet: bool = False) -> None:
        self._run = run
        self._model_name = model_name
        self._quiet = quiet
        self._streamed: list[str] = []
        self.seen = False

    async def make(self, model: Model, request: ModelRequest) -> AssistantMessage:
        await self._run.transcript.flush()
        await unless_stopping(self._run)
        try:
            message = _fit_for_history(await model.respond(request, self), request)
        except BaseException:
            if self._streamed:
                self._run.emit(ReplySuperseded(text="".join(self._streamed)))
            raise
        self._note_output()
        return message

    def text(self, delta: str) -> None:
        if delta and self._note_output():
            self._streamed.append(encodable(delta))
            self._run.text(self._streamed[-1])

    def reasoning(self, delta: str) -> None:
        if delta and self._note_output():
            self._run.reasoning(encodable(delta))

    def commentary(self, text: str) -> None:
        self._streamed.clear()
        if text and self._note_output():
            self._run.emit(Commentary(text=encodable(text)))

    def usage(self, *, input_tokens: int, output_tokens: int, cached_input_tokens: int = 0) -> None:
        self._run.emit(
            Usage(
                input_tokens=input_tokens,
                cached_input_tokens=cached_input_tokens,
                output_tokens=output_tokens,
                model=self._model_name,
            )
        )

    def _note_output(self) -> bool:
        """Note that the model has produced output. Returns whether to pass it on."""
        if not self.seen:
            self.seen = True
            self._run.seen()
        return not self._quiet


def _fit_for_history(message: AssistantMessage, request: ModelRequest) -> AssistantMessage:
    """Make the text encodable. Give each call an id of its own, since results are paired by it."""
    if len(message.calls) > MAX_CALLS:
        cause = message.cut_short or f"more than {MAX_CALLS} tool calls"
        message = replace(message, calls=message.calls[:MAX_CALLS], cut_short=cause)
    used = {"", *(m.call for m in request.messages if isinstance(m, ToolMessage))}
    calls = []
    for call in message.calls:
        call_id = call.id
        if call_id in used:
            call_id = f"call_{secrets.token_hex(8)}"
        used.add(call_id)
        calls.append(ToolCall(call_id, encodable(call.name), encodable(call.arguments)))
    return replace(message, text=encodable(message.text), calls=tuple(calls))
