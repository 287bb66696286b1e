"""A model behind the OpenAI Responses API."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from harness.runtimes.loop.http_model import (
    Fields,
    HttpModel,
    Reader,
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


class _Content(Struct):
    text: str | None = None
    refusal: str | None = None


class _Item(Struct):
    type: str
    content: list[_Content] | None = None
    phase: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    encrypted_content: str | None = None


# Beside what the loop reads, these describe the provider's copy of an item, which is not stored.
_NOT_RETURNED = {*_Item.__struct_fields__, "id", "status", "role", "created_by"}


class _InputDetails(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    input_tokens: int = 0
    output_tokens: int = 0
    input_tokens_details: _InputDetails | None = None


class _Response(Struct):
    output: list[dict[str, Any]] | None = None
    usage: _Usage | None = None
    error: Any = None
    incomplete_details: dict[str, Any] | None = None


class _ResponsesReader(Reader):
    def __init__(self, stream: ModelStream) -> None:
        super().__init__(stream)
        self._items = 0
        self._texts: list[str] = []
        self._calls: list[ToolCall] = []
        self._call_fields: list[Fields] = []
        self._replay: list[dict[str, Any]] = []
        self._cut_short: str | None = None

    def feed(self, data: str) -> None:
        if self.complete or data == "[DONE]":
            return
        event = msgspec.json.decode(data, type=dict)
        match event.get("type"):
            case "response.output_text.delta" | "response.refusal.delta":
                self.text(msgspec.convert(event.get("delta"), str))
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                self.reasoning(msgspec.convert(event.get("delta"), str))
            case "response.output_item.done":
                # This holds a call's arguments whole, so their fragments need no joining.
                self._item(event.get("item", {}))
            case "response.completed":
                self._end(msgspec.convert(event.get("response"), _Response))
            case "response.incomplete":
                response = msgspec.convert(event.get("response"), _Response)
                self._cut_short = str((response.incomplete_details or {}).get("reason", "unknown"))
                self._end(response)
            case "response.failed":
                raise provider_error(msgspec.convert(event.get("response"), _Response).error)
            case "error":
                raise provider_error(event.get("error") or event)
            case None if "error" in event:
                raise provider_error(event["error"])

    def _item(self, raw: dict[str, Any]) -> None:
        self._items += 1
        item = msgspec.convert(raw, _Item)
        if item.type == "function_call":
            self._calls.append(ToolCall(item.call_id or "", item.name or "", item.arguments or ""))
            self._call_fields.append(other_fields(raw, _NOT_RETURNED))
        elif item.type == "reasoning" and (item.encrypted_content or item.content):
            # Without either, the item is only an id, and nothing is stored under that.
            self._replay.append({key: raw[key] for key in raw if key != "status"})
        elif item.type == "message":
            text = "".join(part.text or part.refusal or "" for part in item.content or ())
            said = _assistant_item(text) | other_fields(raw, _NOT_RETURNED)
            if item.phase:
                said["phase"] = item.phase
            self._replay.append(said)
            if item.phase == "commentary":
                self.has_streamed = True
                self.stream.commentary(text)
            else:
                self._texts.append(text)

    def _end(self, response: _Response) -> None:
        self.complete = True
        if not self._items:
            for raw in response.output or ():
                self._item(raw)
        usage = response.usage
        if usage:
            details = usage.input_tokens_details or _InputDetails()
            self.stream.usage(
                input_tokens=usage.input_tokens,
                output_tokens=usage.output_tokens,
                cached_input_tokens=details.cached_tokens or 0,
            )

    def message(self) -> AssistantMessage:
        # OpenAI refuses reasoning that nothing follows, which is how a token limit can end it.
        while self._replay and self._replay[-1]["type"] == "reasoning" and not self._calls:
            self._replay.pop()
        text = "\n\n".join(self._texts)
        state: Fields = {}
        if self._replay not in ([], [_assistant_item(text)]):
            state["responses"] = self._replay
        if any(self._call_fields):
            state["responses_calls"] = self._call_fields
        return AssistantMessage(text, tuple(self._calls), self._cut_short, state)


def _assistant_item(text: str) -> dict[str, Any]:
    return {"type": "message", "role": "assistant", "content": text}


def _items(message: Message) -> Iterator[dict[str, Any]]:
    match message:
        case UserMessage():
            content: list[dict[str, str]] = []
            for part in message.parts:
                if part.text:
                    content.append({"type": "input_text", "text": part.text})
                for url in part.images:
                    content.append({"type": "input_image", "image_url": url, "detail": "auto"})
            yield {"type": "message", "role": "user", "content": content}
        case AssistantMessage():
            if "responses" in message.state:
                yield from message.state["responses"]
            elif message.text:
                yield _assistant_item(message.text)
            call_fields = fields_of_calls(message, "responses_calls")
            for call, fields in zip(message.calls, call_fields, strict=True):
                yield {
                    **fields,
                    "type": "function_call",
                    "call_id": call.id,
                    "name": call.name,
                    "arguments": replayable_arguments(call),
                }
        case ToolMessage():
            yield {"type": "function_call_output", "call_id": message.call, "output": message.text}


class ResponsesModel(HttpModel):
    """Streams from `{base_url}/responses`. The provider is asked to store nothing."""

    _path = "/responses"
    _reader = _ResponsesReader

    def _body(self, request: ModelRequest) -> dict[str, Any]:
        tools = [
            {
                "type": "function",
                "name": tool.name,
                "description": tool.description,
                "parameters": dict(tool.parameters),
                "strict": False,  # Strict mode takes only a subset of JSON Schema.
            }
            for tool in request.tools
        ]
        return {
            "instructions": request.instructions or None,
            "input": [item for message in request.messages for item in _items(message)],
            "tools": tools or None,
            "store": False,
            "prompt_cache_key": request.conversation or None,
        }

    def _add_settings(self, body: dict[str, Any], request: ModelRequest) -> None:
        if request.effort:
            body["reasoning"] = {**(body.get("reasoning") or {}), "effort": request.effort}
        if request.output_schema is not None:
            form = {"type": "json_schema", **answer_format(request.output_schema)}
            body["text"] = {**(body.get("text") or {}), "format": form}
