"""Large requests and answers. `benchmarks/stalls.py` has the times."""

import httpx
import msgspec
import pytest

from harness import Tool
from harness.queue.model import Part
from harness.queue.text import MAX_OUTPUT_CHARS
from harness.runtimes.loop import ModelRequest, UserMessage, http_model, turn
from harness.testing import Call
from tests.runtimes.loop.scripted_loop import scripted_harness, work
from tests.runtimes.loop.wire import answer, ask, both, sent, sse

pytestmark = pytest.mark.anyio


async def test_a_request_is_encoded_in_small_chunks_as_it_would_be_whole():
    text = '"é\\😀\n' * 200_000
    body = {"input": [{"content": [text, ""]}, {}, [], (1.5, None)], "logit_bias": {7: -1}}
    chunks = await http_model._encode(body)
    assert b"".join(chunks) == msgspec.json.encode(body)
    assert max(map(len, chunks)) < len(text)


@both
async def test_a_retry_sends_the_whole_request_again_with_its_length(route, kind):
    text = "word " * 200_000
    route.side_effect = [
        httpx.Response(503, headers={"retry-after": "0"}),
        sse(*answer(kind, "ok")),
    ]
    assert (await ask(kind, ModelRequest(messages=(UserMessage((Part(text),)),)))).text == "ok"
    first, second = (call.request for call in route.calls)
    assert first.content == second.content
    assert text in str(sent(route))
    assert second.headers["content-length"] == str(len(second.content))
    assert "transfer-encoding" not in second.headers


async def test_a_message_of_countless_calls_is_cut_short_and_none_is_run():
    async with scripted_harness([work("again")] * 1000, "done") as it:
        assert (await it.ask("go")).reply == "done"
        [notice] = await it.events("notice")
    results = it.model.prompts[1].tool_results
    assert (notice.code, len(results), it.ran) == ("cut_short", turn.MAX_CALLS, [])
    assert all(result.startswith("Not run") for result in results)


async def test_long_arguments_fail_their_call_and_a_long_result_is_clipped():
    async def read(arguments):
        return "a" * (MAX_OUTPUT_CHARS + 1)

    calls = [work("a" * 1024 * 1024), Call("read", {})]
    async with scripted_harness(calls, "done", tools=[Tool("read", "", {}, read)]) as it:
        assert (await it.ask("go")).reply == "done"
    refused, clipped = it.model.prompts[1].tool_results
    assert (refused, it.ran) == ("Invalid arguments for work: over 1,048,576 characters.", [])
    assert len(clipped) == MAX_OUTPUT_CHARS
    assert clipped.endswith("a\n[The rest is left out: 4,194,305 characters are too many.]")
