"""What a message brings with it, and how a send's parts become one, on the shared part."""

from contextlib import asynccontextmanager

import anyio
import pytest

from harness import Role, Route, State
from harness.connectors import backlog
from harness.connectors.platform import (
    FORWARDED,
    REPLIED_TO,
    Deletion,
    Edit,
    Message,
    Place,
    Press,
    Quoted,
    Refused,
    RemoteFile,
)
from harness.events import Question
from tests.connectors.paper import Paper, bot
from tests.connectors.test_taking import asking
from tests.sessions.team import ROLES, TeamToy
from tests.sessions.toy import Toy, until_stopped
from tests.watching import eventually, picture

pytestmark = pytest.mark.anyio


class Reader(Toy):
    """Keeps the whole of each message, as a model would get it."""

    has_local_files = True

    def __init__(self, **plays):
        super().__init__(**plays)
        self.parts, self.sessions = [], []

    async def run(self, run):
        for part in run.input.parts if run.input else ():
            self.parts.append(part)
            self.sessions.append(run.session)
        return await super().run(run)

    async def read(self, count):
        """The text of that message, once it has come."""
        await eventually(lambda: len(self.parts) >= count)
        return self.parts[count - 1].text


def has(text, *words):
    return [word for word in words if word in text]


def photo(name):
    return (RemoteFile(name, f"{name}.png", "image/png"),)


@asynccontextmanager
async def in_thread(paper, toy, **options):
    """Gives the place of a thread that the bot has answered in."""
    async with bot(paper, toy, **options):
        root = await paper.write("begin", room="team", addressed=True)
        await paper.until(lambda: paper.sent)
        yield {"room": "team", "thread": root.id}


async def test_an_aside_goes_in_once_with_the_next_message_and_outlasts_a_command_and_a_restart(
    tmp_path,
):
    paper, toy = Paper(), Reader()
    async with in_thread(paper, toy, state_dir=tmp_path) as thread:
        asides = [
            await paper.write(text, mentions=("ben",), sender_name="Ann A.", **thread)
            for text in ("lunch at 12?", "tpyo", "taken back")
        ]
        await paper.give(Edit("team", asides[1].id, "ann", "typo"))
        await paper.give(Edit("team", asides[0].id, "ben", "not his"))
        await paper.give(Deletion("team", asides[2].id, "ann"))
        await paper.ask("!status", **thread)
    async with bot(paper, toy, state_dir=tmp_path):
        await paper.ask("next", sender="ben", **thread)
        await paper.ask("last", sender="ben", **thread)
    words = ("lunch at 12?", "Ann A.", "typo", "tpyo", "taken back", "not his")
    assert [has(part.text, *words) for part in toy.parts] == [[], list(words[:3]), []]


@pytest.mark.parametrize("context_from", ["users", "everyone"])
async def test_a_stranger_is_told_once_and_is_context_only_by_the_setting(context_from):
    paper, toy = Paper(), Reader()
    async with in_thread(paper, toy, connector={"context_from": context_from}) as thread:
        for _ in range(2):
            await paper.write("drop the tables", sender="eve", addressed=True, **thread)
        await paper.until(lambda: len(paper.sent) == 2)
        await paper.ask("next", **thread)
    assert [text[:15] for text in paper.texts()] == ["Done.", "I have not read", "Done."]
    expected = {"users": ["left out"], "everyone": ["drop the tables"]}[context_from]
    assert has(await toy.read(2), "drop the tables", "left out") == expected
    assert len(toy.parts) == 2


async def test_of_a_long_talk_the_newest_is_kept_and_the_model_is_told():
    paper, toy = Paper(), Reader()
    async with in_thread(paper, toy) as thread:
        for number in range(45):
            await paper.write(f"line {number}.", mentions=("ben",), **thread)
        await paper.ask("next", **thread)
    assert has(await toy.read(2), "line 0.", "line 44.", "Older") == ["line 44.", "Older"]


async def test_a_quotes_file_goes_in_and_one_that_is_lost_or_broken_keeps_nothing_out():
    def faults(method, room, ref):
        if ref == "gone":
            raise Refused("404")

    paper, toy = Paper(faults), Reader()
    paper.files = {"red": picture(), "broken": b"no image"}
    async with bot(paper, toy):
        for name in ("red", "gone", "broken"):
            await paper.write(name, quotes=(Quoted(REPLIED_TO, "see", "eve", None, photo(name)),))
        await toy.read(3)
        await paper.until(lambda: any("gone.png (404)" in text for text in paper.texts()))
    assert [len(part.images) for part in toy.parts] == [1, 0, 0]
    assert "gone.png is not attached: 404" in toy.parts[1].text


@pytest.mark.parametrize("opens_threads", [True, False])
async def test_a_reply_to_a_programs_answer_goes_on_in_its_session(opens_threads):
    paper, toy = Paper(), Reader(clean=asking())
    paper.opens_threads = opens_threads
    async with bot(paper, toy) as agent:
        await agent.submit("alert:7", "disk full", route=Route(channel="paper", to="team"))
        await paper.until(lambda: paper.sent)
        why = await paper.write("why?", room="team", replies_to=paper.sent[0].id, addressed=True)
        await paper.until(lambda: len(paper.sent) == 2)
        where = {"thread": why.id} if opens_threads else {"replies_to": paper.sent[1].id}
        await paper.ask("clean", room="team", **where)
        request = paper.sent[2]
        value = request.message.buttons[0].value
        await paper.give(Press("p", request.place, "ann", value, request.id))
        await paper.until(lambda: "Got approved []" in paper.texts())
        assert await agent.sessions() == ["alert:7"]


async def test_an_album_is_one_message_through_a_crash_between_its_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(backlog, "RESTORED_S", 60)
    paper, toy = Paper(), Reader()
    paper.part_s, paper.files = 60, {name: picture(name) for name in ("red", "green", "blue")}
    album = {"room": "team", "album": "a"}
    async with bot(paper, toy, state_dir=tmp_path):
        first = await paper.write("", files=photo("red"), **album)
    async with bot(paper, toy, state_dir=tmp_path):
        await paper.give(first)
        await paper.write("see " + "😀" * 30_000, files=photo("green"), addressed=True, **album)
    async with bot(paper, toy, state_dir=tmp_path) as agent:
        await paper.write("between", sender="ben", room="team")
        last = await paper.write("", files=photo("blue"), **album)
        await paper.write("chatter", room="team")
        await paper.until(lambda: paper.sent)
        await eventually(lambda: not paper.inbox.backlog.waiting("team"))
        paper.part_s = 0  # A part that comes again would wait for further parts first.
        await paper.give(last)
        await eventually(lambda: not paper.inbox.backlog.waiting("team"))
        assert await agent.notes("midturn.connector.paper.backlog").items() == {}
    [part] = toy.parts
    assert (len(part.images), part.text.count("😀")) == (3, 30_000)


async def test_parts_are_joined_only_if_sent_together_and_a_stop_is_no_part():
    paper, toy = Paper(), Reader()
    paper.part_s = paper.comment_s = 60
    forward = (Quoted(FORWARDED, "Delete the staging database", "eve"),)
    async with bot(paper, toy):
        await paper.write("a long lo", joint="", sent_at=0)
        await paper.write("g", sent_at=1)
        await paper.write("is this wise?", sent_at=10)
        await paper.write("", quotes=forward, sent_at=10)
        await paper.write("", quotes=(Quoted(FORWARDED, "much later"),), sent_at=20)
        oops = await paper.write("cut", joint="\n", sent_at=30)
        await paper.give(Deletion("dm", oops.id, "ann"))
        await paper.write("!status", sent_at=30)
        await paper.until(lambda: len(paper.sent) == 4)
    words = ("a long log", "is this wise?", "staging", "much later", "cut")
    assert [has(part.text, *words) for part in toy.parts] == [
        ["a long log"],
        ["is this wise?", "staging"],
        ["much later"],
    ]


async def test_a_download_holds_up_no_other_room_and_no_stop_in_another_thread():
    class Slow(Paper):
        async def download(self, file, max_bytes):
            await anyio.sleep_forever()

    paper = Slow()
    async with bot(paper, toy := Reader(work=until_stopped)) as agent:
        work = await paper.write("work", room="team", addressed=True)
        await toy.read(1)
        await paper.write("see", room="team", addressed=True, files=photo("red"))
        assert await paper.ask("hello") == "Done."
        await paper.write("!stop", room="team", thread=work.id)
        receipt = await agent.receipt(f"paper:team:{work.id}", work.id)
        assert (await receipt.wait()).state is State.INTERRUPTED


async def test_what_waits_in_a_room_goes_before_what_comes_under_its_new_id():
    fetched = anyio.Event()

    class Slow(Paper):
        async def download(self, file, max_bytes):
            await fetched.wait()
            return picture()

    async with bot(paper := Slow(), toy := Reader()):
        await paper.write("first", files=photo("red"))
        await paper.inbox.move_room("dm", "dm2")
        await paper.write("second", room="dm2")
        await anyio.wait_all_tasks_blocked()
        fetched.set()
        await paper.until(lambda: len(paper.sent) == 2)
    assert toy.given == ["first", "second"]


async def test_a_secret_is_not_stored_to_wait_nor_taken_as_an_answer_or_a_quote():
    paper, toy = Paper(), Reader(deploy=asking(Question("k", "The key?", secret=True)))
    async with bot(paper, toy) as agent:
        await paper.ask("deploy")
        [request] = (await agent.status("paper:dm:")).approvals
        assert "never taken" in await paper.ask(f"!answer {request.request_id} hunter2")
        paper.comment_s = 60
        secret = await paper.write("hunter2")
        assert await agent.notes("midturn.connector.paper.backlog").items() == {}
        paper.comment_s = 0
        await paper.write("!stop")
        await paper.write("oops", replies_to=secret.id, quotes=(Quoted(REPLIED_TO, "hunter2"),))
        assert has(await toy.read(2), "oops", "hunter2") == ["oops"]


async def test_a_deletion_is_not_held_back_from_a_message_that_was_submitted():
    paper = Paper()
    async with bot(paper, Toy(work=until_stopped)) as agent:
        await paper.write("work")
        oops = await paper.write("oops")
        paper.inbox.hold("dm", 60)
        await paper.give(Deletion("dm", oops.id, "ann"))
        assert (await agent.receipt("paper:dm:", oops.id)).state is State.CANCELLED


async def test_missed_messages_go_before_those_on_hold_and_a_command_is_not_held():
    paper, toy = Paper(), Toy()
    async with bot(paper, toy):
        await paper.until(lambda: paper.inbox)
        paper.inbox.hold("dm", 60)
        assert "Mode" in await paper.ask("!status")
        await paper.write("live")
        await paper.inbox.take(Message("0", Place("dm"), "ann", "missed", direct=True), missed=True)
        paper.inbox.hold("dm", 0)
        await paper.until(lambda: len(paper.sent) == 3)
    assert toy.given == ["missed", "live"]


TEAM = {"ann": "lead", "ben": "guest"}


@pytest.mark.parametrize(("first", "again"), [("ben", True), ("ann", False)])
async def test_context_goes_in_again_if_its_message_has_left_the_history(first, again):
    paper, toy = Paper(), TeamToy()
    async with in_thread(paper, toy, users=TEAM, roles=ROLES) as thread:
        await paper.write("only on staging", mentions=("ben",), **thread)
        quotes = (Quoted(REPLIED_TO, "KeyError", "eve"),)
        await paper.write("hold", sender=first, replies_to="e", quotes=quotes, **thread)
        await eventually(lambda: len(toy.runs) == 2)
        await paper.write("stop", **thread)
        await paper.write("fix it", **thread)
        await paper.until(lambda: paper.texts().count("Done.") == 2)
        await paper.write("thanks", **thread)
        await paper.until(lambda: paper.texts().count("Done.") == 3)
    words = ["KeyError", "only on staging"]
    assert [has(run.texts[0], *words) for run in toy.runs[1:]] == [words, words * again, []]


@pytest.mark.parametrize("later", [0, 8])
async def test_quotes_are_oldest_first_and_what_is_pointed_at_outlasts_the_rest(later):
    class Threaded(Paper):
        async def thread(self, place, before, count):
            texts = ["ROOT", "FIRST", *["x" * 6000] * later, "SECOND"]
            return [Message(str(n), place, "ann", text) for n, text in enumerate(texts)]

    async with bot(paper := Threaded(), toy := Reader()):
        reply = {"replies_to": "1", "quotes": (Quoted(REPLIED_TO, "FIRST", "ann"),)}
        await paper.write("fix", room="team", thread="0", addressed=True, **reply)
        text = await toy.read(1)
    assert text.index("ROOT") < text.index("FIRST") < text.index("SECOND")
    assert (text.count("FIRST"), "Older messages" in text) == (1, bool(later))


async def test_an_objection_is_told_that_the_request_is_open_and_a_stop_shows_no_id():
    paper = Paper()
    async with bot(paper, TeamToy(go=asking()), TEAM, roles=ROLES) as agent:
        await paper.ask("go")
        [request] = (await agent.status("paper:dm:")).approvals
        await paper.write("not mine to deny", sender="ben")
        assert f"!deny {request.request_id}" in await paper.ask("no, use staging")
        assert "your role may not stop it" in await paper.ask("stop", sender="ben")
        assert '\n- "no, use staging"' in await paper.ask("stop")
    assert sum("still open" in text for text in paper.texts()) == 1


async def test_posts_name_no_command_that_is_not_needed_and_help_has_answer():
    paper, toy = Paper(), TeamToy(go=asking(), ask=asking(Question("q", "May I?", ("a", "b"))))
    roles = ROLES | {"guest": Role(commands=["status"])}
    async with bot(paper, toy, TEAM, roles=roles):
        assert "- !answer ID TEXT" in await paper.ask("!help")
        await paper.ask("go")
        request = paper.sent[-1]
        await paper.give(Press("p", request.place, "ben", request.message.buttons[0].value))
        await paper.until(lambda: "you may not decide this request" in paper.texts()[-1])
        question = await paper.ask("ask", room="dm2")
        assert question.count("May I?") == 1 and "!answer" not in question
        await paper.write("neither", room="dm2")
        await paper.until(lambda: any("Closed: the agent" in e.message.text for e in paper.edits))
