"""The bounds on what bodies and stalled readers can cost. `benchmarks/serving.py` measures them."""

import json
import random
import tracemalloc

import anyio
import pytest

from harness import ConfigError
from harness.connectors.markdown import PLAIN, render_markdown
from harness.events import Attachment, Notice, TextDelta
from harness.gateway import streams
from harness.gateway.api import console
from harness.gateway.api.sessions import PART_BYTES
from harness.gateway.bodies import MAX_BODY_PARTS
from harness.gateway.streams import SLICE_BYTES, Frames, Reader
from tests.gateway.clients import at, refusal, site

pytestmark = pytest.mark.anyio

LARGE = 3 * SLICE_BYTES


@pytest.mark.parametrize(
    ("route", "start", "item"),
    [
        ("messages", b'{"images": [', b'"ab",'),
        ("messages", b'{"files": [', b'{"name": "", "data": ""},'),
        ("approvals/x", b'{"answers": {"a": [', b'"\\"",'),
    ],
)
async def test_a_body_of_many_values_is_refused_before_it_is_decoded(route, start, item):
    async with site() as s:
        answer = await s.http.post(at("s", route), content=start + item * MAX_BODY_PARTS)
    assert refusal(answer) == (422, "invalid")
    assert "too many values" in answer.json()["error"]["message"]


async def test_commas_and_quotes_in_a_text_are_not_values():
    text = '",\\' * MAX_BODY_PARTS
    async with site() as s:
        await s.http.say(text, wait_s=60)
    assert s.model.prompts[0].user_texts == [text]


def test_readers_share_a_frame_but_never_that_of_another_store_or_session():
    shared = Frames()

    def stored(text, store):
        return shared.of(Notice(session="s", seq=1, code="c", text=text), store)

    def delta(session):
        return shared.of(TextDelta(session=session, run="r", text="x"), "a")

    assert stored("one", "a") is stored("one", "a")
    assert b"two" in stored("two", "b")
    assert delta("s") is delta("s")
    assert json.loads(delta("t").removeprefix(b"data:"))["session"] == "t"


def test_old_frames_are_let_go(monkeypatch):
    monkeypatch.setattr(streams, "MAX_RECENT_BYTES", 100_000)
    shared = Frames()
    tracemalloc.start()
    for seq in range(1, 5000):
        shared.of(Notice(session="s", seq=seq, code="c", text="x"), "a")
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 200_000


async def test_past_the_budget_the_readers_of_the_oldest_frame_are_ended(monkeypatch):
    monkeypatch.setattr(streams, "MAX_HELD_BYTES", 2 * LARGE)
    shared, unstalled, whole = Frames(), anyio.Event(), []

    async def read(name, frame):
        reader = Reader(shared, lambda message: unstalled.wait())
        with reader.scope:
            await reader.send({"body": frame})
            whole.append(name)

    first, second, third = (letter * LARGE for letter in (b"1", b"2", b"3"))
    async with anyio.create_task_group() as tasks:
        for name, frame in zip("abcde", (first, first, second, second, third), strict=True):
            tasks.start_soon(read, name, frame)
            await anyio.wait_all_tasks_blocked()
        unstalled.set()
    assert sorted(whole) == ["c", "d", "e"]


async def test_a_frame_goes_out_in_slices_with_no_ping_between_them():
    sent = []

    async def send(message):
        sent.append(message["body"])
        await anyio.lowlevel.checkpoint()

    reader = Reader(Frames(), send)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(reader.send, {"body": b"x" * LARGE})
        while not sent:
            await anyio.lowlevel.checkpoint()
        await reader.send({"body": b"ping"})
    assert sent == [b"x" * SLICE_BYTES] * 3 + [b"ping"]


async def test_a_reply_larger_than_the_budget_and_a_page_arrives_whole(monkeypatch):
    monkeypatch.setattr(streams, "MAX_HELD_BYTES", LARGE)
    reply = "é" * 100_000
    async with site(reply) as s, s.http.follow() as live:
        await s.http.say("Go")
        await live.until("run.ended")
        async with s.http.follow(at("s", "events?after=0")) as replayed:
            assert (await replayed.until("reply"))["text"] == reply
            await replayed.until("run.ended")
    assert replayed.events == live.stored()


@pytest.mark.parametrize(
    "text",
    [
        "|a" * 256 + "\n" + "|-" * 256 + "\n" + "a\n" * 256,
        f"[a]: https://{'a' * 3000}\n\n" + "[a] " * 800,
        "*a" * 50_000,
    ],
    ids=["sparse table", "repeated link", "emphasis"],
)
async def test_markdown_that_unfolds_is_shown_as_it_is(text):
    assert console.parse(text).children == [console.Element("pre", [text])]
    assert render_markdown(PLAIN, text) == text


@pytest.mark.parametrize("size", [0, PART_BYTES, 2 * PART_BYTES + 1])
async def test_an_attachment_that_goes_out_in_parts_arrives_whole(size):
    data = random.Random(0).randbytes(size)
    async with site() as s:
        journal = s.agent._host._journal
        journal.save_attachment("s", "a", data)
        journal.emit(Attachment(session="s", id="a", name="a", media_type="a/b", size=size))
        assert (await s.http.get(at("s", "attachments/a"))).content == data
        part = await s.http.get(at("s", "attachments/a"), params={"start": 1, "size": PART_BYTES})
        assert part.content == data[1 : PART_BYTES + 1]
        for wrong in ({"start": -1}, {"size": 0}):
            with pytest.raises(ConfigError, match="must be a whole number"):
                await s.agent.attachment("s", "a", **wrong)
