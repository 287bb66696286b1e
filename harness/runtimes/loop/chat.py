"""A model behind the OpenAI Chat Completions API."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import msgspec
from msgspec import Struct

from harness.queue.model import Part
from harness.runtimes.loop.endpoint import HttpModel, Reader, replayable_arguments
from harness.runtimes.loop.failures import failure
from harness.runtimes.loop.model import (
    AssistantMessage,
    Message,
    ModelRequest,
    ModelStream,
    ToolCall,
    ToolMessage,
    UserMessage,
)


class _Function(Struct):
    name: str | None = None
    arguments: str | None = None


class _Fragment(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Delta(Struct):
    content: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Fragment] | None = None


class _Choice(Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


@dataclass
class _Call:
    id: str
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class _ChatReader(Reader):
    def __init__(self, stream: ModelStream) -> None:
        super().__init__(stream)
        self._text: list[str] = []
        self._thoughts: list[str] = []
        self._thought_key = ""
        self._calls: list[_Call] = []
        self._latest: dict[int | None, _Call] = {}
        self._usage: _Usage | None = None
        self._cut_short: str | None = None

    def feed(self, data: str) -> None:
        if data == "[DONE]":
            self.complete = True
            return
        chunk = msgspec.json.decode(data, type=_Chunk)
        if chunk.error:
            raise failure(chunk.error)
        self._usage = chunk.usage or self._usage
        for choice in (chunk.choices or ())[:1]:
            delta = choice.delta or _Delta()
            if thought := delta.reasoning_content or delta.reasoning:
                self.reasoning(thought)
                self._thoughts.append(thought)
                self._thought_key = "reasoning_content" if delta.reasoning_content else "reasoning"
            if text := delta.content or delta.refusal:
                self.text(text)
                self._text.append(text)
            for fragment in delta.tool_calls or ():
                self._join(fragment)
            if choice.finish_reason:
                self.complete = True
                if choice.finish_reason in ("length", "content_filter", "abort", "error"):
                    self._cut_short = choice.finish_reason

    def _join(self, fragment: _Fragment) -> None:
        # Some servers give every call the index 0, or none. A new id then marks a new call.
        function = fragment.function or _Function()
        call = self._latest.get(fragment.index)
        if call is None or (function.name and call.name and fragment.id not in (None, "", call.id)):
            call = self._latest[fragment.index] = _Call(fragment.id or "")
            self._calls.append(call)
        call.name = call.name or function.name or ""
        call.arguments.append(function.arguments or "")

    def message(self) -> AssistantMessage:
        if usage := self._usage:
            details = usage.prompt_tokens_details or _PromptDetails()
            self.stream.usage(
                input_tokens=usage.prompt_tokens,
                output_tokens=usage.completion_tokens,
                cached_input_tokens=details.cached_tokens or 0,
            )
        calls = tuple(ToolCall(call.id, call.name, "".join(call.arguments)) for call in self._calls)
        # Reasoning that led to calls goes back with their results, under the server's name for it.
        thoughts = "".join(self._thoughts)
        state = {"chat": {self._thought_key: thoughts}} if calls and thoughts else {}
        return AssistantMessage("".join(self._text), calls, self._cut_short, state)


def _user(parts: Sequence[Part]) -> dict[str, Any]:
    if len(parts) == 1 and not parts[0].images:
        return {"role": "user", "content": parts[0].text}
    content: list[dict[str, Any]] = []
    for part in parts:
        if part.text:
            content.append({"type": "text", "text": part.text})
        content += ({"type": "image_url", "image_url": {"url": url}} for url in part.images)
    return {"role": "user", "content": content}


def _assistant(message: AssistantMessage) -> dict[str, Any]:
    wire = {"role": "assistant", "content": message.text, **message.state.get("chat", {})}
    if message.calls:
        wire["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": replayable_arguments(call)},
            }
            for call in message.calls
        ]
    return wire


def _messages(messages: Sequence[Message]) -> Iterator[dict[str, Any]]:
    # Many chat templates refuse two user messages in a row, so neighbours become parts of one.
    for _, neighbours in groupby(messages, type):
        parts: list[Part] = []
        for message in neighbours:
            match message:
                case UserMessage():
                    parts += message.parts
                case AssistantMessage():
                    yield _assistant(message)
                case ToolMessage():
                    yield {"role": "tool", "tool_call_id": message.call, "content": message.text}
        if parts:
            yield _user(parts)


class ChatModel(HttpModel):
    """Streams from `{base_url}/chat/completions`."""

    _path = "/chat/completions"
    _reader = _ChatReader

    def _body(self, request: ModelRequest) -> dict[str, Any]:
        system = [{"role": "system", "content": request.instructions}]
        functions = [
            {"name": tool.name, "description": tool.description, "parameters": {**tool.parameters}}
            for tool in request.tools
        ]
        return {
            "messages": [*(system if request.instructions else ()), *_messages(request.messages)],
            "tools": [{"type": "function", "function": each} for each in functions] or None,
            "stream_options": {"include_usage": True},
        }
