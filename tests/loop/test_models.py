"""Both HTTP models, against events shaped as the providers document them."""

import json
import subprocess
import sys
import time
import traceback
from email.utils import formatdate

import anyio
import httpx
import pytest
import respx
from trio.testing import MockClock

from harness.errors import ConfigError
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
from harness.testing import Call, Fail, Say, ScriptedModel

pytestmark = pytest.mark.anyio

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


@pytest.fixture
def route():
    with respx.mock(assert_all_called=False) as router:
        yield router.post(url__regex=rf"{URL}/(responses|chat/completions)$")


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


async def test_responses_request_carries_the_whole_conversation(route):
    route.return_value = sse(*answer(ResponsesModel, "hi"))
    await ask(ResponsesModel, CONVERSATION, options={"temperature": 0})

    def user(text):
        return {
            "type": "message",
            "role": "user",
            "content": [{"type": "input_text", "text": text}],
        }

    call = {"type": "function_call", "name": "weather"}
    assert route.calls.last.request.headers["authorization"] == f"Bearer {KEY}"
    assert sent(route) == {
        "model": "m",
        "instructions": "Be brief.",
        "prompt_cache_key": "c1",
        "store": False,
        "stream": True,
        "temperature": 0,
        "tools": [
            {"type": "function", "name": "weather", "description": "Look it up"}
            | {"parameters": SCHEMA, "strict": False}
        ],
        "input": [
            {
                "type": "message",
                "role": "user",
                "content": [
                    {"type": "input_text", "text": "here?"},
                    {"type": "input_image", "image_url": IMAGE, "detail": "auto"},
                    {"type": "input_text", "text": "or Oslo?"},
                ],
            },
            {"type": "message", "role": "assistant", "content": "Looking."},
            {**call, "call_id": "a", "arguments": '{"city":"Oslo"}'},
            {**call, "call_id": "b", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "rain"},
            {"type": "function_call_output", "call_id": "b", "output": "bad JSON"},
            user("one"),
            user("two"),
        ],
    }


async def test_chat_request_carries_the_whole_conversation(route):
    route.return_value = sse(*answer(ChatModel, "hi"))
    await ask(ChatModel, CONVERSATION)

    def call(id, arguments):
        function = {"name": "weather", "arguments": arguments}
        return {"id": id, "type": "function", "function": function}

    def text(text):
        return {"type": "text", "text": text}

    function = {"name": "weather", "description": "Look it up", "parameters": SCHEMA}
    image = {"type": "image_url", "image_url": {"url": IMAGE}}
    calls = [call("a", '{"city":"Oslo"}'), call("b", "{}")]
    assert sent(route) == {
        "model": "m",
        "stream": True,
        "stream_options": {"include_usage": True},
        "tools": [{"type": "function", "function": function}],
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": [text("here?"), image, text("or Oslo?")]},
            {"role": "assistant", "content": "Looking.", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "a", "content": "rain"},
            {"role": "tool", "tool_call_id": "b", "content": "bad JSON"},
            {"role": "user", "content": [text("one"), text("two")]},
        ],
    }


async def test_responses_streams_and_gives_reasoning_and_phase_back(route):
    thought = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAA"}
    usage = {"input_tokens": 9, "output_tokens": 4, "input_tokens_details": {"cached_tokens": 3}}
    route.side_effect = [
        sse(
            {"type": "response.created", "response": {}},
            {"type": "response.something_new", "delta": {"a": 1}},
            {"type": "response.reasoning_summary_text.delta", "delta": "hmm"},
            done(**thought, status="completed"),
            {"type": "response.output_text.delta", "delta": "Tromsø\u2028"},
            done(type="message", phase="commentary", content=[{"text": "Tromsø\u2028"}]),
            {"type": "response.function_call_arguments.delta", "delta": '{"ci'},
            {"type": "response.function_call_arguments.delta", "delta": 'ty":"x"}'},
            done(type="function_call", call_id="a", name="weather", arguments='{"city":"x"}'),
            {"type": "response.completed", "response": {"usage": usage}},
        ),
        sse(*answer(ResponsesModel, "hi")),
    ]
    message = await ask(ResponsesModel, heard=(heard := Heard()))
    assert (message.text, message.calls) == ("", (ToolCall("a", "weather", '{"city":"x"}'),))
    assert heard.thoughts == ["hmm"]
    assert heard.texts == heard.asides == ["Tromsø\u2028"]
    assert heard.tokens == [{"input_tokens": 9, "output_tokens": 4, "cached_input_tokens": 3}]

    await ask(ResponsesModel, ModelRequest(messages=(message, ToolMessage("a", "rain"))))
    reasoning, said, call, _ = sent(route)["input"]
    assert (reasoning, said["phase"], call["call_id"]) == (thought, "commentary", "a")


async def test_responses_reads_items_that_only_the_last_event_holds(route):
    output = [{"type": "message", "content": [{"type": "refusal", "refusal": "I cannot."}]}]
    route.return_value = sse({"type": "response.completed", "response": {"output": output}})
    assert await ask(ResponsesModel) == AssistantMessage("I cannot.")


async def test_chat_joins_interleaved_fragments_and_reads_the_usage_after_them(route):
    usage = {"prompt_tokens": 9, "completion_tokens": 4}
    route.side_effect = [
        sse(
            chunk(role="assistant", content=None, reasoning_content="hmm"),
            chunk(content="Tromsø"),
            fragment(0, "a", name="weather", arguments=""),
            fragment(1, "b", name="time", arguments='{"zo'),
            fragment(0, arguments='{"city":'),
            fragment(1, arguments='ne":1}'),
            fragment(0, arguments='"x"}'),
            chunk("tool_calls"),
            {"choices": [], "usage": {**usage, "prompt_tokens_details": {"cached_tokens": 3}}},
            "[DONE]",
        ),
        sse(*answer(ChatModel, "hi")),
    ]
    message = await ask(ChatModel, heard=(heard := Heard()))
    assert message.calls == (
        ToolCall("a", "weather", '{"city":"x"}'),
        ToolCall("b", "time", '{"zone":1}'),
    )
    assert (message.text, heard.texts, heard.thoughts) == ("Tromsø", ["Tromsø"], ["hmm"])
    assert heard.tokens == [{"input_tokens": 9, "output_tokens": 4, "cached_input_tokens": 3}]

    await ask(ChatModel, ModelRequest(messages=(message,)))
    assert sent(route)["messages"][0]["reasoning_content"] == "hmm"


@pytest.mark.parametrize("index", [0, None])
async def test_chat_keeps_calls_apart_when_the_server_does_not_number_them(route, index):
    route.return_value = sse(
        fragment(index, "a", name="weather", arguments='{"n":'),
        fragment(index, "a", name="weather", arguments="1}"),
        fragment(index, "b", name="weather", arguments='{"n":2}'),
        chunk("stop"),
    )
    calls = (await ask(ChatModel)).calls
    assert calls == (ToolCall("a", "weather", '{"n":1}'), ToolCall("b", "weather", '{"n":2}'))


async def test_an_answer_that_hit_the_token_limit_says_so(route):
    response = {"incomplete_details": {"reason": "max_output_tokens"}}
    route.side_effect = [
        sse(
            *answer(ResponsesModel, "ha")[:2], {"type": "response.incomplete", "response": response}
        ),
        sse(chunk(content="ha"), chunk("length"), "[DONE]"),
    ]
    assert await ask(ResponsesModel) == AssistantMessage("ha", cut_short="max_output_tokens")
    assert await ask(ChatModel) == AssistantMessage("ha", cut_short="length")


@both
@virtual_time
@pytest.mark.parametrize(
    ("status", "headers", "least_s", "most_s"),
    [
        (429, {"retry-after": "7"}, 7, 7.01),
        (429, {"retry-after-ms": "1500", "retry-after": "2"}, 1.5, 1.51),
        (503, {"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0, 0.01),
        (503, {"retry-after": "soon"}, 0.37, 0.5),
        (500, {}, 0.37, 0.5),
    ],
)
async def test_a_retry_waits_as_long_as_asked(route, kind, status, headers, least_s, most_s):
    route.side_effect = [refusal(status, headers=headers), sse(*answer(kind, "hi"))]
    start = anyio.current_time()
    assert (await ask(kind)).text == "hi"
    assert least_s - 1e-6 <= anyio.current_time() - start <= most_s


@both
@virtual_time
@pytest.mark.parametrize(
    ("outcome", "words"),
    [
        (httpx.Response(502, text="<html>Bad gateway</html>"), "(HTTP 502): <html>Bad gateway"),
        (refusal(429, "Rate limit reached", code="rate_limit_exceeded"), "Rate limit reached"),
        (httpx.ConnectError("refused"), "Cannot reach the model at model.test: refused"),
    ],
)
async def test_retries_are_bounded(route, kind, outcome, words):
    route.side_effect = [outcome] * 9
    error = await failure(kind, max_retries=2)
    assert (route.call_count, error.kind) == (3, "failed")
    assert words in str(error)


@both
async def test_a_long_retry_after_is_a_usage_limit(route, kind):
    route.return_value = refusal(429, headers={"retry-after": formatdate(time.time() + 9000)})
    assert ((await failure(kind)).kind, route.call_count) == ("blocked", 1)


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (refusal(401, code="invalid_api_key"), "blocked"),
        (refusal(429, type="insufficient_quota", code="credit_balance_exhausted"), "blocked"),
        (refusal(429, type="usage_limit_reached"), "blocked"),
        (refusal(402), "blocked"),
        (refusal(400, code="context_length_exceeded", param="input"), "overflow"),
        (refusal(400, "request exceeds the available context size", code=400), "overflow"),
        (httpx.Response(400, json={"message": "maximum context length is 4096"}), "overflow"),
        (refusal(400, code="image_parse_error"), "rejected"),
        (refusal(400, type="invalid_request_error", param="messages[2].content"), "rejected"),
        (refusal(500, "image input is not supported", type="server_error"), "rejected"),
        (httpx.Response(413, text="Too large"), "rejected"),
        (refusal(400, code="unsupported_parameter", param="temperature"), "failed"),
        (httpx.Response(404, json={"error": "model 'm' not found"}), "failed"),
        (httpx.Response(200, html="<p>Sign in</p>"), "failed"),
    ],
)
async def test_a_lasting_error_is_named_and_not_retried(route, response, expected):
    route.return_value = response
    assert ((await failure(ChatModel)).kind, route.call_count) == (expected, 1)


@pytest.mark.parametrize(
    ("kind", "event", "expected"),
    [
        (ResponsesModel, {"type": "error", "code": "insufficient_quota"}, "blocked"),
        (ResponsesModel, {"type": "error", "error": {"code": "invalid_prompt"}}, "rejected"),
        (
            ResponsesModel,
            {"type": "response.failed", "response": {"error": {"code": "context_length_exceeded"}}},
            "overflow",
        ),
        (ResponsesModel, {"type": "response.output_text.delta", "delta": 5}, "failed"),
        (ChatModel, {"error": {"code": 402, "message": "no credit"}}, "blocked"),
        (ChatModel, "{not json", "failed"),
    ],
)
async def test_an_error_inside_the_stream_ends_the_call_at_once(route, kind, event, expected):
    route.return_value = sse(event, then="hang")
    assert (await failure(kind)).kind == expected


@both
@pytest.mark.parametrize("then", [None, httpx.ReadError("reset")])
async def test_a_stream_cut_after_output_is_an_error_and_is_not_repeated(route, kind, then):
    route.return_value = sse(answer(kind, "half")[0], then=then)
    assert "stream was cut" in str(await failure(kind))
    assert route.call_count == 1


@both
@virtual_time
async def test_a_stream_cut_before_output_is_retried_and_one_left_open_is_let_go(route, kind):
    route.side_effect = [sse(), sse(*answer(kind, "hi"), then="hang")]
    assert (await ask(kind)).text == "hi"


@both
async def test_the_key_is_in_no_error_and_no_repr(route, kind):
    route.return_value = refusal(401, f"Incorrect API key provided: {KEY}.")
    error = await failure(kind)
    assert "Incorrect API key provided: [key]." in str(error)
    assert KEY not in "".join(traceback.format_exception(error))
    assert KEY not in repr(kind("m", base_url=f"https://me:{KEY}@model.test/?k={KEY}", api_key=KEY))
    with pytest.raises(ConfigError, match="api_key") as caught:
        kind("m", base_url=URL, api_key=f"{KEY}\nmore")
    assert KEY not in str(caught.value)


async def test_a_local_server_needs_no_key(route):
    route.return_value = sse(*answer(ChatModel, "hi"))
    await ChatModel("m", base_url=URL + "/").respond(HELLO, Heard())
    assert "authorization" not in route.calls.last.request.headers


@pytest.mark.parametrize("base_url", ["localhost:11434/v1", "", "http://host:port/v1"])
def test_a_bad_base_url_is_refused(base_url):
    with pytest.raises(ConfigError, match="base_url"):
        ChatModel("m", base_url=base_url)


async def test_responses_talks_to_the_scripted_model():
    script = [Fail(503), [Say("On it.", phase="commentary"), Call("weather", {"city": "Oslo"})]]
    async with ScriptedModel(*script) as server:
        model = ResponsesModel("scripted", base_url=server.base_url)
        message = await model.respond(CONVERSATION, heard := Heard())
    assert [json.loads(call.arguments) for call in message.calls] == [{"city": "Oslo"}]
    assert (heard.texts, heard.asides) == (["On ", "it."], ["On it."])
    prompt = server.prompts[1]
    assert prompt.user_messages == [["here?", "or Oslo?"], ["one"], ["two"]]
    assert (prompt.thread, prompt.images) == ("c1", [IMAGE])


def test_httpx_is_not_loaded_until_a_model_is_used():
    code = (
        "import sys; from harness.runtimes.loop import *;"
        "LoopRuntime(ChatModel('m', base_url='http://model.test'));"
        "sys.exit('httpx' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
