"""Requests, and responses shaped as the providers document them."""

import json

import anyio
import httpx
import pytest
from trio.testing import MockClock

from harness.queue.model import Part
from harness.runtimes.loop import (
    AssistantMessage,
    ChatModel,
    ModelError,
    ModelRequest,
    ResponsesModel,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from harness.runtimes.tools import Tool

URL = "https://model.test/v1"
KEY = "sk-test-0123456789"
IMAGE = "data:image/png;base64,AAAA"
HELLO = ModelRequest(messages=(UserMessage((Part("hello"),)),))
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
CONVERSATION = ModelRequest(
    instructions="Be brief.",
    conversation="c1",
    tools=(Tool("weather", "Look it up", SCHEMA, anyio.sleep),),
    messages=(
        UserMessage((Part("here?", (IMAGE,)), Part("or Oslo?"))),
        AssistantMessage(
            "Looking.", (ToolCall("a", "weather", '{"city":"Oslo"}'), ToolCall("b", "weather", "{"))
        ),
        ToolMessage("a", "rain"),
        ToolMessage("b", "bad JSON", failed=True),
        UserMessage((Part("one"),)),
        UserMessage((Part("two"),)),
    ),
)
both = pytest.mark.parametrize("kind", [ResponsesModel, ChatModel])
virtual_time = pytest.mark.parametrize(
    "anyio_backend", [("trio", {"clock": MockClock(autojump_threshold=0)})], ids=["virtual"]
)


class Heard:
    def __init__(self):
        self.texts, self.thoughts, self.asides, self.tokens = [], [], [], []
        self.text = self.texts.append
        self.reasoning = self.thoughts.append
        self.commentary = self.asides.append

    def usage(self, **tokens):
        self.tokens.append(tokens)


def sse(*events, then=None):
    """The events in pieces that split lines and characters. `then` raises, or hangs, after them."""
    lines = (e if isinstance(e, str) else json.dumps(e, ensure_ascii=False) for e in events)
    data = (": keep-alive\n\n" + "".join(f"data: {line}\r\n\r\n" for line in lines)).encode()

    async def pieces():
        for start in range(0, len(data), 7):
            await anyio.lowlevel.checkpoint()
            yield data[start : start + 7]
        if then == "hang":
            await anyio.sleep_forever()
        if then:
            raise then

    return httpx.Response(200, headers={"content-type": "text/event-stream"}, content=pieces())


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}], "usage": None}


def fragment(index=None, id=None, **function):
    return chunk(tool_calls=[{"index": index, "id": id, "function": function}])


def done(**item):
    return {"type": "response.output_item.done", "item": item}


def answer(kind, text):
    """The first event holds the text, and the last ones end the response."""
    if kind is ChatModel:
        return [chunk(content=text), chunk("stop"), "[DONE]"]
    return [
        {"type": "response.output_text.delta", "delta": text},
        done(type="message", content=[{"type": "output_text", "text": text}]),
        {"type": "response.completed", "response": {}},
    ]


def refusal(status, message="no", headers=None, **error):
    return httpx.Response(status, json={"error": {"message": message, **error}}, headers=headers)


async def ask(kind, request=HELLO, heard=None, **settings):
    return await kind("m", base_url=URL, api_key=KEY, **settings).respond(request, heard or Heard())


async def failure(kind, **settings):
    with pytest.raises(ModelError) as caught:
        await ask(kind, **settings)
    return caught.value


def sent(route):
    return json.loads(route.calls.last.request.content)
