"""What both HTTP models send, and how they read an answer."""

import json
import subprocess
import sys

import pytest

from harness.errors import ConfigError
from harness.runtimes.loop import (
    AssistantMessage,
    ChatModel,
    ModelRequest,
    ResponsesModel,
    ToolCall,
    ToolMessage,
)
from harness.testing import Call, Fail, Say, ScriptedModel
from tests.runtimes.loop.wire import (
    CONVERSATION,
    HELLO,
    IMAGE,
    KEY,
    SCHEMA,
    URL,
    Heard,
    answer,
    ask,
    chunk,
    done,
    fragment,
    sent,
    sse,
)

pytestmark = pytest.mark.anyio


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


@pytest.mark.parametrize(
    ("thought", "then_a_call", "kept"),
    [
        ({"content": [{"type": "reasoning_text", "text": "hmm"}]}, True, True),
        ({"content": []}, True, False),
        ({"encrypted_content": "gAAA"}, False, False),
    ],
    ids=["plain", "only an id", "nothing follows"],
)
async def test_responses_gives_back_only_usable_reasoning(route, thought, then_a_call, kept):
    item = {"type": "reasoning", "id": "rs_1", "summary": [], **thought}
    calls = [done(type="function_call", call_id="a", name="f", arguments="{}")] * then_a_call
    route.side_effect = [
        sse(done(**item), *calls, {"type": "response.completed", "response": {}}),
        sse(*answer(ResponsesModel, "hi")),
    ]
    await ask(ResponsesModel, ModelRequest(messages=(await ask(ResponsesModel),)))
    assert [each for each in sent(route)["input"] if each["type"] == "reasoning"] == [item] * kept


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning"])
async def test_chat_joins_interleaved_fragments_and_reads_the_usage_after_them(route, key):
    usage = {"prompt_tokens": 9, "completion_tokens": 4}
    route.side_effect = [
        sse(
            chunk(role="assistant", content=None, **{key: "hmm"}),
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
    [said] = sent(route)["messages"]
    assert {name: said[name] for name in said if name.startswith("reason")} == {key: "hmm"}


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
