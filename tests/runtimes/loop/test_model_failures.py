"""Both HTTP models, when the provider or the network fails."""

import time
import traceback
from email.utils import formatdate

import anyio
import httpx
import pytest

from harness.errors import ConfigError
from harness.runtimes.loop import ChatModel, ResponsesModel
from tests.runtimes.loop.wire import (
    KEY,
    URL,
    answer,
    ask,
    both,
    failure,
    refusal,
    sse,
    virtual_time,
)

pytestmark = pytest.mark.anyio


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
        (409, {}, 0.37, 0.5),
        (429, {"retry-after": "90"}, 90, 90.01),
        (503, {"retry-after": "120"}, 120, 120.01),
        (429, {"retry-after": "inf"}, 0.37, 0.5),
        (429, {"retry-after-ms": "-1", "retry-after": "2"}, 2, 2.01),
        (400, {"x-should-retry": "true"}, 0.37, 0.5),
        (404, {"x-should-retry": "true", "retry-after": "3"}, 3, 3.01),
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


@virtual_time
async def test_a_failure_that_the_server_asked_to_retry_keeps_its_kind(route):
    route.side_effect = [refusal(401, headers={"x-should-retry": "true"})] * 9
    assert ((await failure(ChatModel, max_retries=2)).kind, route.call_count) == ("blocked", 3)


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
        (refusal(403, "Country, region, or territory not supported"), "blocked"),
        (refusal(400, code="context_length_exceeded", param="input"), "overflow"),
        (refusal(400, "request exceeds the available context size", code=400), "overflow"),
        (httpx.Response(400, json={"message": "maximum context length is 4096"}), "overflow"),
        (refusal(500, "too much", type="exceed_context_size_error", n_ctx=256), "overflow"),
        (refusal(500, "Context size has been exceeded.", type="server_error"), "overflow"),
        (refusal(500, "context shift is disabled", type="server_error"), "overflow"),
        (refusal(500, "Input prompt is too big compared to KV size."), "overflow"),
        (refusal(500, "input is too large to process", type="server_error"), "overflow"),
        (refusal(400, "The input token count (9) exceeds the maximum"), "overflow"),
        (refusal(400, "This model's maximum prompt length is 8"), "overflow"),
        (refusal(400, "Your request exceeded model token limit: 8"), "overflow"),
        (refusal(503, headers={"x-should-retry": "false"}), "failed"),
        (refusal(503, headers={"x-should-retry": "true", "retry-after": "121"}), "failed"),
        (refusal(429, headers={"retry-after": "121"}), "blocked"),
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
        (ChatModel, {"error": {"code": 500, "message": "context shift is disabled"}}, "overflow"),
        (ChatModel, {"choices": [{"delta": {"content": 5}}]}, "failed"),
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
