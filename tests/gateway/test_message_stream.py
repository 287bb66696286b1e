"""`?stream=true`: one request sends a message and streams its answer."""

from contextlib import aclosing, asynccontextmanager

import pytest
from httpx_sse import aconnect_sse

from harness.testing import Gate, Say
from tests.gateway.clients import Stream, at, refusal, site
from tests.watching import HOLD

pytestmark = pytest.mark.anyio

STREAMED = at("s", "messages?stream=true")


@asynccontextmanager
async def sending(s, text, **fields):
    async with (
        aconnect_sse(s.http, "POST", STREAMED, json={"text": text, **fields}) as source,
        aclosing(source.aiter_sse()) as frames,
    ):
        yield Stream(frames)


def text_of(stream):
    return "".join(event["text"] for event in stream.events if event["type"] == "text.delta")


async def test_the_answer_comes_while_it_is_written_and_ends_at_the_outcome():
    gate = Gate()
    async with site(HOLD, "Not yours.", Say("This is yours.", gate=gate)) as s:
        await s.http.say("first")
        async with sending(s, "second", mode="followup") as stream:
            await stream.until("receipt", state="queued")
            s.hold.release()
            await stream.until("text.delta", text="This ")
            gate.release()
            await stream.to_the_end()
        await s.http.open_streams_reach(0)
    assert text_of(stream) == "This is yours."
    assert (stream.events[-1]["state"], stream.events[-1]["reply"]) == ("answered", text_of(stream))


async def test_hanging_up_cancels_nothing_and_asking_again_begins_again():
    gate = Gate()
    async with site(Say("All of it.", gate=gate)) as s:
        async with sending(s, "hi", message_id="m") as stream:
            await stream.until("text.delta")
        await s.http.open_streams_reach(0)
        async with (
            sending(s, "hi", message_id="m") as again,
            s.http.follow(at("s", "messages/m?stream=true")) as got,
        ):
            gate.release()
            await again.to_the_end()
            await got.to_the_end()
    assert text_of(again) == text_of(got) == "All of it."
    assert again.stored() == got.stored() and len(s.model.prompts) == 1


async def test_a_refusal_is_an_error_and_one_stream_too_many_leaves_no_message():
    async with site(max_streams=1) as s:
        assert refusal(await s.http.post(STREAMED, json={"text": ""})) == (422, "empty")
        async with s.http.follow():
            refused = await s.http.post(STREAMED, json={"text": "hi", "message_id": "m"})
        assert refusal(refused) == (429, "too_many_streams")
        await s.http.open_streams_reach(0)
        assert refusal(await s.http.get(at("s", "messages/m?stream=true"))) == (404, "not_found")
