"""What providers add to OpenAI's formats: fields of their own, and content in parts."""

import pytest

from harness import Harness, LoopRuntime, Tool
from harness.runtimes.loop import ChatModel, ModelRequest, ResponsesModel
from tests.runtimes.loop.wire import URL, Heard, answer, ask, both, chunk, done, fragment, sent, sse

pytestmark = pytest.mark.anyio

SIGNED = {"extra_content": {"google": {"thought_signature": "c2ln"}}}


async def sent_back(route, *events, heard=None):
    """The message that these chat events make, as the next request holds it."""
    route.side_effect = [sse(*events, chunk("stop")), sse(*answer(ChatModel, "hi"))]
    await ask(ChatModel, ModelRequest(messages=(await ask(ChatModel, heard=heard),)))
    [message] = sent(route)["messages"]
    return message


def two_calls(kind):
    """Only the second is signed. They share an id, so the loop must replace one."""
    function = {"name": "look", "arguments": "{}"}
    if kind is ChatModel:
        call = {"id": "a", "type": "function", "function": function}
        calls = [{**call, "index": 0}, {**call, "index": 1, **SIGNED}]
        return sse(chunk(content="Wait.", **SIGNED), chunk(tool_calls=calls), chunk("stop"))
    call = {"type": "function_call", "id": "fc_1", "status": "completed", "call_id": "a"}
    return sse(
        done(type="message", content=[{"text": "Wait."}], **SIGNED),
        done(**call, **function),
        done(**call, **function, **SIGNED),
        {"type": "response.completed", "response": {}},
    )


@both
async def test_a_providers_fields_come_back_in_the_run_and_after_a_restart(route, kind, tmp_path):
    async def look(arguments):
        return "seen"

    route.side_effect = [two_calls(kind), sse(*answer(kind, "one")), sse(*answer(kind, "two"))]
    for reply in ("one", "two"):
        runtime = LoopRuntime(kind("m", base_url=URL))
        tools = [Tool("look", "", {"type": "object"}, look)]
        async with Harness(runtime, tools=tools, state_dir=tmp_path) as agent:
            assert (await (await agent.submit("s", "Look.")).wait()).reply == reply
        if kind is ResponsesModel:
            said, plain, signed = sent(route)["input"][1:4]
        else:
            said = sent(route)["messages"][1]
            plain, signed = said["tool_calls"]
        assert said["extra_content"] == signed["extra_content"] == SIGNED["extra_content"]
        assert signed.keys() - plain.keys() == {"extra_content"}
        assert not signed.keys() & {"index", "status"}


async def test_a_calls_fields_may_come_in_any_fragment_and_more_than_once(route):
    message = await sent_back(
        route,
        fragment(0, "a", name="look", arguments="{", signature="inner"),
        chunk(tool_calls=[{"index": 0, "function": {"arguments": "}"}, **SIGNED}]),
        chunk(tool_calls=[{"index": 0, **SIGNED}]),
        chunk(tool_calls=[{"index": 0, "extra_content": None}]),
    )
    function = {"name": "look", "arguments": "{}", "signature": "inner"}
    assert message["tool_calls"] == [{"id": "a", "type": "function", "function": function} | SIGNED]


async def test_a_signed_thought_that_was_streamed_in_pieces_goes_back_whole(route):
    thought = {"type": "reasoning.text", "index": 0}
    sealed = [{"type": "reasoning.encrypted", "index": 0, "data": data} for data in "ab"]
    message = await sent_back(
        route,
        chunk(reasoning_details=[thought | {"text": "so ", "signature": ""}]),
        chunk(reasoning_details=[thought | {"text": "so "}, thought | {"signature": "s"}]),
        chunk(reasoning_details=[thought | {"text": "on", "signature": None}, *sealed]),
        chunk(reasoning_details=[], content="Done."),
    )
    whole = thought | {"text": "so so on", "signature": "s"}
    assert message["reasoning_details"] == [whole, *sealed]


async def test_what_only_describes_the_answer_is_not_sent_back(route):
    notes = {"annotations": [{"type": "url_citation"}], "channel": "final", "token_id": 7}
    message = await sent_back(route, chunk(role="assistant", content="Hi", audio=None, **notes))
    assert message == {"role": "assistant", "content": "Hi"}


async def test_content_in_parts_gives_text_and_reasoning_and_goes_back_in_parts(route):
    def text(text):
        return {"type": "text", "text": text}

    reference = {"type": "reference", "reference_ids": [1]}
    heard = Heard()
    message = await sent_back(
        route,
        chunk(role="assistant", content=""),
        chunk(content=[{"type": "thinking", "thinking": [text("hm"), reference, text("m")]}]),
        chunk(content=[{"type": "thinking", "thinking": ", so"}, text("Look"), reference]),
        chunk(content="ing."),
        fragment(0, "a", name="look", arguments="{}"),
        heard=heard,
    )
    assert (heard.thoughts, heard.texts) == (["hmm", ", so"], ["Look", "ing."])
    thinking = {"type": "thinking", "thinking": [text("hmm, so")]}
    assert message["content"] == [thinking, text("Looking.")]
