"""What goes out, on the part that all connectors share."""

import anyio
import pytest

from harness import File, Route
from harness.connectors import chat, lifecycle, poster
from harness.connectors.platform import (
    Mark,
    Place,
    RateLimited,
    Refused,
    RoomGone,
    Scope,
    Unavailable,
)
from harness.connectors.rate_limits import RateLimiter
from harness.events import Commentary, ToolEnded
from protocol.backoff import Backoff
from tests.connectors.paper import Paper, bot
from tests.outbox.consuming import draw
from tests.sessions.toy import COMPLETED, Toy, answer, begin
from tests.watching import eventually

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    for module in (poster, lifecycle):
        monkeypatch.setattr(module, "_BACKOFF", Backoff(0.01, 0.01))


def saying(text):
    async def play(run):
        begin(run)
        run.reply(text)
        return COMPLETED

    return play


class Hanging(Paper):
    """RateLimiter to every room but `dm` hang."""

    hung = 0

    async def send(self, place, message):
        await self._hang(place)
        return await super().send(place, message)

    async def upload(self, place, key, file, media_type):
        await self._hang(place)
        await super().upload(place, key, file, media_type)

    async def _hang(self, place):
        if place.room != "dm":
            self.hung += 1
            await anyio.sleep_forever()


async def post_to(agent, room, text="hi"):
    await (await agent.submit(room, text, route=Route(channel="paper", to=room))).wait()


async def test_rooms_that_hang_hold_up_no_other(monkeypatch):
    monkeypatch.setattr(chat, "_LAST_POSTS_S", 0)
    paper = Hanging()
    async with bot(paper) as agent:
        for number in range(200):
            await post_to(agent, str(number))
        await post_to(agent, "dm")
        await paper.until(lambda: paper.texts("dm"))
        await eventually(lambda: paper.hung == 200)


async def test_uploads_that_hang_hold_only_so_many_bytes(monkeypatch, caplog):
    monkeypatch.setattr(poster, "_MAX_UPLOADING_BYTES", 2 * len(b"picture"))
    monkeypatch.setattr(chat, "_LAST_POSTS_S", 0)
    paper = Hanging()
    async with bot(paper, Toy(draw=draw)) as agent:
        for room in "abc":
            await post_to(agent, room, "draw")
        await eventually(lambda: "too many files" in caplog.text and paper.hung >= 2)
        await post_to(agent, "dm")
        await paper.until(lambda: paper.texts("dm"))
        assert paper.hung == 2


async def test_a_split_reply_goes_on_after_a_restart_from_the_part_that_failed(tmp_path):
    parts, failed = [letter * 90 for letter in "abc"], []

    def faults(method, room, text):
        if text == parts[1]:
            failed.append(text)
            raise ConnectionError

    paper = Paper(faults)
    paper.limit = 100
    async with bot(paper, Toy(long=saying("\n\n".join(parts))), state_dir=tmp_path):
        await paper.write("long")
        await paper.until(lambda: len(failed) > 1)
    paper.faults = lambda *call: None
    async with bot(paper, state_dir=tmp_path):
        await paper.until(lambda: len(paper.sent) >= 3)
    assert paper.texts() == parts
    assert len({each.message.key for each in paper.sent}) == 3


@pytest.mark.parametrize(
    ("scope", "held"),
    [
        (Scope.METHOD_IN_ROOM, ["send a"]),
        (Scope.METHOD, ["send a", "send b"]),
        (Scope.ROOM, ["send a", "react a"]),
        (Scope.ACCOUNT, ["send a", "send b", "react a", "react b"]),
    ],
)
async def test_a_rate_limit_holds_up_only_what_it_applies_to(scope, held):
    async def limited():
        raise RateLimited(600, scope)

    calls = RateLimiter()
    with pytest.raises(RateLimited):
        await calls.call("send", "a", limited)
    every = [f"{method} {room}" for method in ("send", "react", "download") for room in "ab"]
    assert [call for call in every if calls.wait_s(*call.split())] == held


async def test_a_limited_room_is_left_alone_while_others_go_on_and_a_short_limit_loses_nothing():
    tried = []

    def faults(method, room, text):
        if method == "send":
            tried.append(room)
        if method == "send" and room == "dm-flooded":
            raise RateLimited(600, Scope.ROOM)
        if method == "send" and tried.count("dm") == 1:
            raise RateLimited(0.01, Scope.ROOM)

    paper = Paper(faults)
    async with bot(paper):
        await paper.write("one", room="dm-flooded")
        await paper.until(lambda: tried)
        await paper.write("two", room="dm-flooded", thread="another route")
        assert await paper.ask("three") == "Done."
    assert tried == ["dm-flooded", "dm", "dm"]


async def test_a_kicked_bot_and_a_refused_post_give_up_and_block_nothing():
    def faults(method, room, text):
        if room == "dm-kicked":
            raise RoomGone("not_in_channel")
        if text == "bad":
            raise Refused("400")

    paper = Paper(faults)
    async with bot(paper, Toy(bad=saying("bad"))) as agent:
        await paper.write("one", room="dm-kicked")
        await paper.write("two", room="dm-kicked")
        assert (await paper.ask("bad")).endswith("could not be posted: 400")
        assert await paper.ask("good") == "Done."
        with anyio.fail_after(20):
            while len(given_up := await agent.outboxes.given_up("paper")) < 3:
                await anyio.sleep(0.01)
    assert sorted(post.reason for post in given_up) == [
        "refused: 400",
        *["the bot cannot post in that room: not_in_channel"] * 2,
    ]


async def test_a_platform_that_is_down_at_the_start_is_waited_for():
    tries = []

    def faults(method, room, text):
        tries.append(method)
        if len(tries) < 3:
            raise Unavailable("down")

    paper = Paper(faults)
    async with bot(paper):
        assert await paper.ask("hello") == "Done."
    assert tries[:3] == ["connect"] * 3


async def test_long_work_shows_marks_typing_and_one_edited_message_and_its_files_come_out():
    async def long(run):
        await paper.until(lambda: paper.marks)
        begin(run)
        await paper.until(lambda: paper.sent and len(paper.marks["m1"]) == 2)
        run.emit(Commentary(text="Reading the logs, @room"))
        await paper.until(lambda: paper.edits)
        run.attach("plot.png", "image/png", b"png")
        return await answer(run)

    paper = Paper()
    async with bot(paper, Toy(long=long), connector={"progress_s": 0.02}):
        await paper.write("long")
        await paper.until(lambda: len(paper.edits) == 2 and len(paper.typed) == 2)
        await paper.until(lambda: len(paper.marks["m1"]) == 3 and len(paper.sent) == 2)
    assert paper.marks == {"m1": [Mark.WAITING, Mark.SEEN, Mark.DONE]}
    assert paper.typed == [True, False]
    assert paper.texts() == ["Working…", "Done."]
    assert [each.id for each in paper.edits] == [paper.sent[0].id] * 2
    assert paper.edits[0].message.text == "Working…\nReading the logs, @\u2060room"
    assert paper.edits[1].message.text.startswith("Finished after")
    assert paper.uploads == [(Place("dm"), File("plot.png", b"png"), "image/png")]


async def test_the_progress_message_ends_by_naming_what_was_left_running():
    async def serve(run):
        begin(run)
        await paper.until(lambda: paper.sent)
        run.emit(ToolEnded(call="1", name="shell", detail="make", status="completed"))
        run.emit(ToolEnded(call="2", name="shell", detail="npm run\ndev", status="left_running"))
        return await answer(run)

    paper = Paper()
    async with bot(paper, Toy(serve=serve), connector={"progress_s": 0.02}):
        await paper.write("serve")
        await paper.until(lambda: paper.edits)
    assert paper.edits[0].message.text.endswith(" s. Left running: npm run dev")


async def test_a_sign_that_hangs_holds_up_no_post():
    paper, hanging = Paper(), anyio.Event()

    async def react(*arguments):
        hanging.set()
        await anyio.sleep_forever()

    paper.react = react
    async with bot(paper):
        await paper.ask("one")
        await hanging.wait()
        with anyio.fail_after(9):  # Less than a reaction's deadline.
            assert await paper.ask("two") == "Done."
