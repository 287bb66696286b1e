"""What comes in, on the part that all connectors share."""

import io
from dataclasses import replace

import anyio
import PIL.Image
import pytest

from harness import Profile, Role, State
from harness.connectors.platform import Deletion, Edit, Mark, Place, Press, Refused, RemoteFile
from harness.events import ApprovalRequested, Question
from tests.connectors.paper import Paper, bot
from tests.sessions.toy import COMPLETED, Toy, answer, begin, until_stopped

pytestmark = pytest.mark.anyio

ROLES = {"lead": Role(steers=["guest"], approves=["lead", "guest"]), "guest": Role()}
TEAM = {"ann": "lead", "ben": "guest"}


def asking(*questions):
    async def play(run):
        begin(run)
        request = ApprovalRequested(
            kind="question" if questions else "command",
            summary="May I?",
            detail="rm -r *build*",
            questions=questions,
        )
        decision = await run.ask(request)
        run.reply(f"Got {decision.outcome} {list(dict(decision.answers or {}).values())}")
        return COMPLETED

    return play


async def test_strangers_bots_and_the_bot_itself_are_not_heard():
    paper, toy = Paper(), Toy()
    async with bot(paper, toy, users=["ann", "bot"]) as agent:
        await paper.write("stranger", sender="eve", files=(RemoteFile("never fetched", "a"),))
        await paper.write("itself", sender="bot")
        await paper.write("another bot", from_bot=True)
        await paper.give(Press("p1", Place("dm2"), "eve", "/approve abc"))
        await paper.give(Press("p2", Place("dm2"), "ann", "no button has this"))
        assert await agent.sessions() == []
        await paper.until(lambda: paper.sent)
        assert paper.texts()[0].endswith("not among my users. Your id is eve")
        assert await paper.ask("hello") == "Done."
    assert toy.given == ["hello"]


async def test_a_product_that_does_not_answer_strangers_sends_them_nothing():
    paper = Paper()
    paper.answers_strangers = False
    async with bot(paper):
        await paper.write("stranger", sender="eve")
        await paper.ask("hello")
    assert paper.texts() == ["Done."]


async def test_a_group_is_answered_when_addressed_and_in_own_threads_also_after_a_restart(tmp_path):
    paper, toy = Paper(), Toy()
    async with bot(paper, toy, state_dir=tmp_path):
        await paper.write("chatter", room="team")
        early = await paper.write("their thread", room="team", thread="t")
        root = await paper.write("mention", room="team", addressed=True)
        await paper.until(lambda: paper.sent)
        await paper.ask("called in", room="team", thread="t", addressed=True)
        await paper.inbox.move_cursor("42")
    async with bot(paper, toy, state_dir=tmp_path) as agent:
        await paper.give(early)
        await paper.give(root)
        await paper.ask("no mention", sender="ben", room="team", thread=root.id)
        assert await paper.inbox.cursor() == "42"
        assert await agent.sessions() == [f"paper:team:{root.id}", "paper:team:t"]
    assert toy.given == ["mention", "called in", "no mention"]
    assert [each.place.thread for each in paper.sent] == [root.id, "t", root.id]


async def test_where_no_threads_open_a_group_is_one_session_whose_commands_need_no_mention():
    paper, toy = Paper(), Toy()
    paper.opens_threads = False
    async with bot(paper, toy):
        await paper.write("/status", room="team")
        await paper.ask("mention", room="team", addressed=True)
        await paper.write("chatter", room="team")
        assert "Mode: followup" in await paper.ask("/status", room="team")
    assert toy.given == ["mention"]
    assert [each.place for each in paper.sent] == [Place("team")] * 2


async def test_an_exclamation_mark_spells_a_command_and_nothing_else():
    paper, toy = Paper(), Toy(work=until_stopped)
    async with bot(paper, toy):
        await paper.ask("!important")
        await paper.ask("!stop", forwarded=True)
        assert await paper.ask("!cancel") == (
            "Nothing changed: !cancel needs the id of a waiting message, which !status lists."
        )
        work = await paper.write("work")
        await paper.until(lambda: Mark.SEEN in paper.marks.get(work.id, ()))
        await paper.write("!STOP!")
        await paper.until(lambda: Mark.UNANSWERED in paper.marks[work.id])
    assert toy.given == ["!important", "", "work"]  # The forward is only context.


async def test_only_its_sender_edits_or_deletes_a_waiting_message():
    go = anyio.Event()

    async def slow(run):
        await go.wait()
        return await answer(run)

    paper, toy = Paper(), Toy(slow=slow)
    async with bot(paper, toy):
        await paper.write("slow")
        ids = [(await paper.write(text)).id for text in ("tpyo", "oops", "mine")]
        await paper.give(Edit("dm", ids[0], "ann", "typo"))
        await paper.give(Deletion("dm", ids[1], "ann"))
        await paper.give(Edit("dm", ids[2], "ben", "his"))
        await paper.give(Deletion("dm", ids[2], "ben"))
        await paper.give(Edit("dm", ids[2], "ann", " "))
        go.set()
        await paper.until(lambda: len(paper.sent) == 3)
    assert toy.given == ["slow", "typo", "mine"]


async def test_an_edit_is_checked_against_its_senders_role_of_today_and_names_who_did_it():
    paper, roles = Paper(), {**ROLES, "guest": Role(commands=[])}
    async with bot(paper, Toy(work=until_stopped), TEAM, roles=roles) as agent:
        await paper.write("work")
        edited, kept, deleted = [(await paper.write(text)).id for text in ("tpyo", "mine", "oops")]
        await paper.give(Edit("dm", edited, "ann", "typo"))
        paper.inbox.access.roles["ann"] = "guest"
        await paper.give(Edit("dm", kept, "ann", "with the lead's permissions"))
        await paper.give(Deletion("dm", deleted, "ann"))
        receipts = [await agent.receipt("paper:dm:", id) for id in (edited, kept, deleted)]
    assert [each.edited_by for each in receipts] == ["ann", None, None]
    assert receipts[2].state is State.CANCELLED


async def test_a_message_whose_id_someone_else_has_used_is_taken_once_and_gets_its_reactions():
    paper, toy = Paper(), Toy()
    async with bot(paper, toy) as agent:
        await (await agent.submit("paper:dm:", "guessed", sender="eve", message_id="m1")).wait()
        message = await paper.write("mine")
        await paper.give(message)
        await paper.until(lambda: Mark.DONE in paper.marks.get("m1", ()))
        await paper.ask("last")
    assert toy.given == ["guessed", "mine", "last"]


async def test_a_room_gives_its_profile_which_chat_may_change_and_forget_does_not_lose():
    paper = Paper()
    profiles = {"web": Profile(), "docs": Profile()}
    async with bot(paper, connector={"rooms": {"dm": "web"}}, profiles=profiles) as agent:
        assert "Profile: web" in await paper.ask("!status")
        await paper.ask("!profile docs")
        assert "Profile: docs" in await paper.ask("!status")
        await agent.forget("paper:dm:")
        assert "Profile: web" in await paper.ask("!status")
        assert "Profile" not in await paper.ask("!status", room="dm2")


async def test_photos_and_files_go_in_and_one_that_cannot_be_had_is_told():
    def faults(method, room, ref):
        if ref == "gone":
            raise Refused("404")

    parts = []

    async def look(run):
        parts.extend(run.input.parts)
        return await answer(run)

    picture = io.BytesIO()
    PIL.Image.new("RGB", (2, 2)).save(picture, "PNG")
    paper, toy = Paper(faults), Toy(look=look)
    toy.has_local_files = True
    paper.files = {"p": picture.getvalue(), "f": b"a,b"}
    async with bot(paper, toy):
        files = RemoteFile("p", "a.png", "image/png"), RemoteFile("f", "sums.csv", "text/csv")
        await paper.ask("look", files=files)
        assert (await paper.ask("x", files=(RemoteFile("gone", "a"),))).endswith("404")
        assert "at most" in await paper.ask("x", files=(RemoteFile("f", "a", size=10**9),))
    [part] = parts
    assert len(part.images) == 1 and "sums.csv" in part.text
    assert toy.given == ["look"]


async def test_a_button_is_checked_against_roles_and_then_gives_way_to_who_decided():
    paper = Paper()
    async with bot(paper, Toy(clean=asking()), TEAM, roles=ROLES):
        assert "rm -r *build*" in await paper.ask("clean", sender="ben")
        request = paper.sent[0]
        press = Press("p1", request.place, "ben", request.message.buttons[0].value)
        await paper.give(press)
        await paper.until(lambda: len(paper.sent) == 2)
        assert "the role guest may not approve" in paper.texts()[1]
        await paper.give(replace(press, id="p2", sender="ann"))
        await paper.until(lambda: paper.edits and "Got approved []" in paper.texts())
    [closed] = paper.edits
    assert (closed.id, closed.message.buttons) == (request.id, ())
    assert closed.message.text.endswith("Approved by ann.")
    assert not {"p1", "p2"} & set(paper.marks)


async def test_questions_are_answered_by_a_button_or_by_lines_and_without_roles_by_the_asked():
    colour, size = Question("c", "Colour?", ("red", "blue")), Question("s", "Size?")
    paper = Paper()
    async with bot(paper, Toy(one=asking(colour), two=asking(colour, size))) as agent:
        await paper.ask("one")
        await paper.give(Press("p", Place("dm"), "ann", paper.sent[0].message.buttons[1].value))
        await paper.until(lambda: "Got answered [['blue']]" in paper.texts())
        await paper.until(lambda: len(paper.sent) == 3)

        await paper.ask("two")
        [request] = (await agent.status("paper:dm:")).approvals
        command = f"!answer {request.request_id}"
        assert command in paper.texts()[-1]
        assert "only the person" in await paper.ask(f"{command} a\nb", sender="ben")
        assert "one line for each" in await paper.ask(f"{command} a")
        await paper.write(f"{command} #1\nvery large")
        await paper.until(lambda: "Got answered [['red'], ['very large']]" in paper.texts())


async def test_an_answer_outside_the_only_options_is_refused():
    day = Question("d", "Day?", ("Monday", "Thursday"), options_only=True)
    paper = Paper()
    async with bot(paper, Toy(one=asking(day))) as agent:
        await paper.ask("one")
        [request] = (await agent.status("paper:dm:")).approvals
        assert "own words" not in paper.texts()[-1]
        command = f"!answer {request.request_id}"
        assert "must be one of: Monday, Thursday" in await paper.ask(f"{command} Someday")
        await paper.write(f"{command} thursday")
        await paper.until(lambda: "Got answered [['Thursday']]" in paper.texts())


async def test_a_message_that_a_draining_harness_turns_away_is_not_passed(tmp_path):
    paper = Paper()
    async with bot(paper, state_dir=tmp_path) as agent:
        await paper.until(lambda: paper.inbox)
        await agent.drain()
        with anyio.move_on_after(0.2) as waiting:
            await paper.write("late")
        assert waiting.cancelled_caught
    again = Paper()
    async with bot(again, state_dir=tmp_path) as agent:
        assert await again.ask("late") == "Done."
        assert (await (await agent.receipt("paper:dm:", "m1")).wait()).state is State.ANSWERED
