"""Bodies that would be slow to decode. `benchmarks/stalls.py` has the times."""

import base64
import random

import pytest

from harness.gateway.bodies import (
    MAX_BODY_ESCAPES,
    MAX_FIELD_BYTES,
    MAX_SHORTENED_BYTES,
    MAX_WIDE_BYTES,
)
from tests.gateway.clients import at, refusal, site
from tests.watching import picture

pytestmark = pytest.mark.anyio


async def test_a_body_is_refused_before_it_is_decoded_and_not_quoted_whole():
    async with site() as s:
        for start, cause in [
            (rb"\n" * (MAX_BODY_ESCAPES + 9), "escapes"),
            (b"a" * MAX_WIDE_BYTES + rb"\u0100", "not ASCII"),
            ("é".encode() + b"a" * MAX_WIDE_BYTES, "not ASCII"),
            (b"a" * MAX_FIELD_BYTES + b'"}', "text is larger"),
            (b'"' + b" " * MAX_SHORTENED_BYTES, "beside its long strings"),
        ]:
            answer = await s.http.post(at("s", "messages"), content=b'{"text": "' + start)
            assert refusal(answer) == (413, "too_large")
            assert cause in answer.json()["error"]["message"]
        for body in ({"z" * 100_000: 1}, {"text": '\\"' * 600_000, "mode": "z" * 2_000_000}):
            answer = await s.http.post(at("s", "messages"), json=body)
            assert refusal(answer) == (422, "invalid")
            assert len(answer.content) < 1000
        assert "Invalid enum value 'aaa" in answer.text


async def test_long_strings_arrive_whole_beside_short_ones():
    text, image = '"é\\' * 300_000, picture() + random.Random(0).randbytes(1_000_000)
    url = f"data:image/png;base64,{base64.b64encode(image).decode()}"
    submitted = []
    async with site() as s:
        submit = s.agent.submit
        s.agent.submit = lambda *given, **fields: submitted.append(fields) or submit("s", "short")
        files = [{"name": "a", "data": "YQ=="}, {"name": "b", "data": url.partition(",")[2]}]
        body = {"text": text, "sender": "ann", "images": [url], "files": files}
        assert (await s.http.post(at("s", "messages"), json=body)).status_code == 202
        files[1]["data"] += "!"
        assert refusal(await s.http.post(at("s", "messages"), json=body)) == (422, "invalid")
    [fields] = submitted
    assert (fields["text"], fields["sender"], fields["images"]) == (text, "ann", (url,))
    assert [file.data for file in fields["files"]] == [b"a", image]
