"""A model behind the OpenAI Chat Completions API."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import msgspec
from msgspec import Struct

from harness.queue.model import Part
from harness.runtimes.loop.http_model import (
    Fields,
    HttpModel,
    Reader,
    accumulate,
    answer_format,
    fields_of_calls,
    other_fields,
    provider_error,
    replayable_arguments,
)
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


class _ContentPart(Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    thinking: "str | list[_ContentPart] | None" = None


class _Delta(Struct):
    content: str | list[_ContentPart] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Fields] | None = None


# A strict server refuses these in a request, although it writes them in an answer.
_OUTPUT_ONLY = ("channel", "annotations", "executed_tools", "audio", "images")
_NOT_RETURNED = {"role", *_Delta.__struct_fields__, *_OUTPUT_ONLY}


class _Choice(Struct):
    delta: Fields | None = None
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
    fields: Fields = field(default_factory=dict)


class _ChatReader(Reader):
    def __init__(self, stream: ModelStream) -> None:
        super().__init__(stream)
        self._text: list[str] = []
        self._thoughts: list[str] = []
        self._thoughts_came_in = ""
        self._fields: Fields = {}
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
            raise provider_error(chunk.error)
        self._usage = chunk.usage or self._usage
        for choice in (chunk.choices or ())[:1]:
            self._read_delta(choice.delta or {})
            if choice.finish_reason:
                self.complete = True
                if choice.finish_reason in ("length", "content_filter", "abort", "error"):
                    self._cut_short = choice.finish_reason

    def _read_delta(self, raw: Fields) -> None:
        delta = msgspec.convert(raw, _Delta)
        if delta.reasoning_content:
            self._add_thought(delta.reasoning_content, "reasoning_content")
        else:
            self._add_thought(delta.reasoning, "reasoning")
        content = delta.content or delta.refusal
        if isinstance(content, list):
            for part in content:
                self._read_part(part)
        else:
            self._add_text(content)
        for fragment in delta.tool_calls or ():
            self._read_call_fragment(fragment)
        # A number, such as a token's id, describes this event and not the message.
        others = other_fields(raw, _NOT_RETURNED)
        accumulate(self._fields, {k: v for k, v in others.items() if v and not isinstance(v, int)})

    def _read_part(self, part: _ContentPart) -> None:
        thinking = part.thinking
        if isinstance(thinking, list):
            thinking = "".join(each.text or "" for each in thinking)
        self._add_thought(thinking, "content")
        if part.type == "text":
            self._add_text(part.text)
        self._add_text(part.refusal)

    def _add_thought(self, thought: str | None, field_name: str) -> None:
        if thought:
            self.reasoning(thought)
            self._thoughts.append(thought)
            self._thoughts_came_in = field_name

    def _add_text(self, text: str | None) -> None:
        if text:
            self.text(text)
            self._text.append(text)

    def _read_call_fragment(self, raw: Fields) -> None:
        # Some servers give every call the index 0, or none. A new id then marks a new call.
        fragment = msgspec.convert(raw, _Fragment)
        function = fragment.function or _Function()
        call = self._latest.get(fragment.index)
        if call is None or (function.name and call.name and fragment.id not in (None, "", call.id)):
            call = self._latest[fragment.index] = _Call(fragment.id or "")
            self._calls.append(call)
        call.name = call.name or function.name or ""
        call.arguments.append(function.arguments or "")
        others = other_fields(raw, ("type", *_Fragment.__struct_fields__))
        in_function = other_fields(raw.get("function") or {}, _Function.__struct_fields__)
        if in_function:
            others["function"] = in_function
        accumulate(call.fields, others)

    def message(self) -> AssistantMessage:
        if self._usage:
            details = self._usage.prompt_tokens_details or _PromptDetails()
            self.stream.usage(
                input_tokens=self._usage.prompt_tokens,
                output_tokens=self._usage.completion_tokens,
                cached_input_tokens=details.cached_tokens or 0,
            )
        text = "".join(self._text)
        calls = tuple(ToolCall(call.id, call.name, "".join(call.arguments)) for call in self._calls)
        state: Fields = {}
        fields = self._fields | self._reasoning_to_return(text)
        if fields:
            state["chat"] = fields
        if any(call.fields for call in self._calls):
            state["chat_calls"] = [call.fields for call in self._calls]
        return AssistantMessage(text, calls, self._cut_short, state)

    def _reasoning_to_return(self, text: str) -> Fields:
        """Reasoning that led to calls goes back with their results, in the form that it came in."""
        thoughts = "".join(self._thoughts)
        if not (thoughts and self._calls):
            return {}
        if self._thoughts_came_in != "content":
            return {self._thoughts_came_in: thoughts}
        parts: list[Fields] = [{"type": "thinking", "thinking": [_text_part(thoughts)]}]
        if text:
            parts.append(_text_part(text))
        return {"content": parts}


def _text_part(text: str) -> Fields:
    return {"type": "text", "text": text}


def _user(parts: Sequence[Part]) -> dict[str, Any]:
    if len(parts) == 1 and not parts[0].images:
        return {"role": "user", "content": parts[0].text}
    content: list[dict[str, Any]] = []
    for part in parts:
        if part.text:
            content.append(_text_part(part.text))
        content += ({"type": "image_url", "image_url": {"url": url}} for url in part.images)
    return {"role": "user", "content": content}


def _assistant(message: AssistantMessage) -> dict[str, Any]:
    wire = {"role": "assistant", "content": message.text, **message.state.get("chat", {})}
    if message.calls:
        wire["tool_calls"] = list(map(_call, message.calls, fields_of_calls(message, "chat_calls")))
    return wire


def _call(call: ToolCall, fields: Fields) -> dict[str, Any]:
    function = {"name": call.name, "arguments": replayable_arguments(call)}
    function = fields.get("function", {}) | function
    return {**fields, "id": call.id, "type": "function", "function": function}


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
        messages = list(_messages(request.messages))
        if request.instructions:
            messages.insert(0, {"role": "system", "content": request.instructions})
        functions = [
            {"name": tool.name, "description": tool.description, "parameters": {**tool.parameters}}
            for tool in request.tools
        ]
        return {
            "messages": messages,
            "tools": [{"type": "function", "function": each} for each in functions] or None,
            "stream_options": {"include_usage": True},
        }

    def _add_settings(self, body: dict[str, Any], request: ModelRequest) -> None:
        if request.effort:
            body["reasoning_effort"] = request.effort
        if request.output_schema is not None:
            form = answer_format(request.output_schema)
            body["response_format"] = {"type": "json_schema", "json_schema": form}
