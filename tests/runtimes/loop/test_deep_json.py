import httpx
import pytest

from tests.runtimes.loop.wire import both, failure, sse

pytestmark = pytest.mark.anyio

DEEP = '{"error": ' + "[" * 100_000 + "]" * 100_000 + "}"


@both
async def test_json_that_is_nested_past_the_stack_is_the_models_failure(route, kind):
    stream = httpx.Response(200, headers=sse().headers, text=f"data: {DEEP}\n\n")
    route.side_effect = [stream, httpx.Response(404, text=DEEP)]
    assert "malformed event" in str(await failure(kind))
    assert "HTTP 404" in str(await failure(kind))
