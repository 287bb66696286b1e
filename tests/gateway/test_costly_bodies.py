"""Bodies that would be slow to decode. `benchmarks/stalls.py` has the times."""

import pytest

from harness.gateway.bodies import MAX_BODY_ESCAPES, MAX_WIDE_BYTES
from tests.gateway.clients import at, refusal, site

pytestmark = pytest.mark.anyio


async def test_a_body_is_refused_before_it_is_decoded_and_not_quoted_whole():
    async with site() as s:
        for start, cause in [
            (rb"\n" * (MAX_BODY_ESCAPES + 9), "escapes"),
            (b"a" * MAX_WIDE_BYTES + rb"\u0100     ", "not ASCII"),
            ("é".encode() + b"a" * MAX_WIDE_BYTES, "not ASCII"),
        ]:
            answer = await s.http.post(at("s", "messages"), content=b'{"text": "' + start)
            assert refusal(answer) == (413, "too_large")
            assert cause in answer.json()["error"]["message"]
        answer = await s.http.post(at("s", "messages"), json={"a" * 100_000: 1})
        assert refusal(answer) == (422, "invalid")
        assert len(answer.content) < 1000
