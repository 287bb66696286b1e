"""Mentions, reactions, progress messages and requests' posts stay true, also after a restart."""

import anyio
import pytest

from harness import Role
from harness.connectors import ChatConnector, chat, indicators, poster
from harness.connectors.platform import Mark, Press, Reaction, Unavailable
from harness.events import ApprovalRequested, Question
from tests.connectors.paper import Paper, bot, harness
from tests.connectors.test_taking import ROLES, TEAM, asking
from tests.sessions.toy import COMPLETED, Toy, answer, begin, until_stopped
from tests.watching import eventually

pytestmark = pytest.mark.anyio

QUICK = {"progress_s": 0.02}


class Room(Paper):
    """It shows what a reader would see: each message's latest text, and the reactions left on."""

    deduplicates = True
    takes_reactions = True

    def __init__(self):
        super().__init__()
        self.worn = {}
        self.loses_answers = False

    async def send(self, place, message):
        known = [each.id for each in self.sent if each.message.key == message.key]
        sent_as = known[0] if known else await super().send(place, message)
        if self.loses_answers:
            await anyio.sleep_forever()
        return sent_as

    async def react(self, place, message_id, mark, before):
        await super().react(place, message_id, mark, before)
        self.worn[message_id] = self.worn.get(message_id, set()) - {before} | {mark}

    def shown(self):
        return list({each.id: each.message.text for each in self.sent + self.edits}.values())


@pytest.fixture
def room(monkeypatch):
    monkeypatch.setattr(indicators, "_PAUSE_S", 0.01)
    return Room()


@pytest.mark.parametrize(
    ("asker", "questions", "mentioned"),
    [
        ("ben", (), ("ann", "cat")),
        ("cat", (), ("cat",)),
        ("ben", (Question("q", "Which?"),), ("ben",)),
    ],
)
async def test_a_request_mentions_those_whom_it_waits_for(room, asker, questions, mentioned):
    users = TEAM | {"cat": "lead", "dan": "guest"}
    async with bot(room, Toy(go=asking(*questions)), users, roles=ROLES):
        text = await room.ask("go", sender=asker)
    assert room.sent[0].message.mentions == mentioned
    assert f" from {', '.join(mentioned)}. It expires in " in text


async def test_a_request_that_nobody_here_may_approve_says_so(room):
    async with bot(room, Toy(go=asking()), {"ben": "guest"}, roles={"guest": Role()}):
        assert "which nobody in this chat may give" in await room.ask("go", sender="ben")


async def test_only_an_answer_that_took_long_mentions_who_asked(room, monkeypatch):
    async with bot(room):
        assert await room.ask("quick") == "Done."
        monkeypatch.setattr(poster, "_LONG_WAIT_S", 0)
        assert await room.ask("slow", sender="ben") == "ben\n\nDone."
        await room.ask("!status")
    assert [each.message.mentions for each in room.sent] == [(), ("ben",), ()]


@pytest.mark.parametrize("timeout_s", [0.01, 0.3])
async def test_an_expired_request_says_so_and_no_longer_how_to_approve(room, timeout_s):
    """With the shorter time, it expires while its post is on its way."""
    send = room.send

    async def slow_send(place, message):
        await anyio.sleep(0.05)
        return await send(place, message)

    room.send = slow_send
    async with bot(room, Toy(go=asking()), approval_timeout_s=timeout_s):
        await room.write("go")
        await room.until(lambda: "Got expired []" in room.texts())
    closed = "May I?\n\nrm -r *build*\n\nExpired: nobody decided in time."
    # A request that has expired before its turn is not posted at all.
    assert room.shown() in ([closed, "Got expired []"], ["Got expired []"])
    assert room.edits or timeout_s < 0.1


async def test_only_a_choice_on_an_open_request_stands_for_a_press(room):
    async with bot(room, Toy(go=asking())) as agent:
        await room.ask("go")
        [request] = (await agent.status("paper:dm:")).approvals

        async def command(emoji, message_id="b0"):
            reaction = Reaction("r", "dm", message_id, "ann", emoji)
            press = await room.inbox.indicators.open_posts.press_of(reaction)
            return press and press.value

        assert await command("👍🏽") == f"/approve {request.request_id}"
        assert await command("👎\N{VARIATION SELECTOR-16}") == f"/deny {request.request_id}"
        assert await command("👀") is await command("👍", "m1") is None
        await room.write("!deny")
        await room.until(lambda: room.edits)
        assert await command("👍") is None


@pytest.mark.parametrize("how", ["button", "reaction"])
async def test_a_request_is_approved_for_the_session_and_only_its_post_says_so(room, how):
    async def play(run):
        begin(run)
        for _ in range(2):
            request = ApprovalRequested(kind="command", summary="May I?", covers=("make",))
            decision = await run.ask(request)
        run.reply(f"Got {decision.outcome}")
        return COMPLETED

    async with bot(room, Toy(go=play)):
        assert "🔁 to approve for this session" in await room.ask("go")
        [request] = room.sent
        once, for_session, deny = request.message.buttons
        assert (once.label, deny.label) == ("Approve", "Deny")
        if how == "button":
            await room.give(Press("p", request.place, "ann", for_session.value))
        else:
            await room.give(Reaction("r", "dm", request.id, "ann", "🔁"))
        await room.until(lambda: "Got approved" in room.texts())
    assert room.shown() == ["May I?\n\nApproved for this session by ann.", "Got approved"]


async def test_a_press_that_is_refused_mentions_whose_it_was(room):
    async with bot(room, Toy(go=asking()), TEAM, roles=ROLES):
        await room.ask("go", sender="ben")
        await room.give(Reaction("r", "dm", "b0", "ben", "👍"))
        await room.until(lambda: len(room.sent) == 2)
    assert room.texts()[1].startswith("ben\n\nNothing changed")
    assert room.sent[1].message.mentions == ("ben",)


async def test_a_question_for_a_secret_does_not_invite_an_answer(room):
    async with bot(room, Toy(go=asking(Question("q", "Password?", ("a", "b"), secret=True)))):
        text = await room.ask("go")
    assert "Do not write it here" in text and "!answer" not in text
    assert [button.label for button in room.sent[0].message.buttons] == ["Deny"]


async def test_the_progress_message_says_when_its_run_waits_for_a_person(room):
    async def play(run):
        await room.until(lambda: room.sent)
        return await asking()(run)

    async with bot(room, Toy(go=play), connector=QUICK):
        await room.write("go")
        await room.until(lambda: room.shown()[:1] == ["Waiting for approval…"])
        await room.until(lambda: room.typed[-1:] == [False])


async def test_a_refused_command_is_not_marked_as_done(room):
    async with bot(room, Toy(go=asking()), TEAM, roles=ROLES):
        await room.ask("go", sender="ben")
        refused, done = await room.write("!approve", sender="ben"), await room.write("!approve")
        wanted = {"m1": {Mark.DONE}, refused.id: {Mark.UNANSWERED}, done.id: {Mark.DONE}}
        await room.until(lambda: room.worn == wanted)


async def test_what_was_open_at_a_crash_is_closed_at_the_next_start(room, tmp_path):
    async def play(run):
        await room.until(lambda: room.sent)
        return await asking()(run)

    # The bot stops first and hears of no outcome, as in a crash.
    async with bot(room, Toy(go=play), connector=QUICK, state_dir=tmp_path):
        await room.write("go")
        await room.write("later")
        wanted = {"m1": {Mark.SEEN}, "m2": {Mark.WAITING}}
        await room.until(lambda: room.worn == wanted and len(room.sent) == 2)
    async with harness(state_dir=tmp_path) as agent:
        await (await agent.receipt("paper:dm:", "m2")).wait()
    async with bot(room, state_dir=tmp_path):
        await room.until(lambda: room.worn == {"m1": {Mark.DONE}, "m2": {Mark.DONE}})
    progress, request, *_ = room.shown()
    assert progress == "No longer running."
    assert request == "May I?\n\nrm -r *build*\n\nClosed: the agent no longer waits for it."


async def test_a_message_that_was_answered_before_any_reaction_gets_one_later(room, tmp_path):
    tried = anyio.Event()

    async def hang(*arguments):
        tried.set()
        await anyio.sleep_forever()

    room.react = hang
    async with bot(room, state_dir=tmp_path):
        await room.ask("go")
        await tried.wait()
    del room.react
    async with bot(room, state_dir=tmp_path):
        await room.until(lambda: room.worn == {"m1": {Mark.DONE}})


async def test_a_progress_message_whose_id_never_came_is_closed_too(room, tmp_path, monkeypatch):
    monkeypatch.setattr(chat, "_LAST_POSTS_S", 0)
    room.loses_answers = True
    async with bot(room, Toy(go=until_stopped), connector=QUICK, state_dir=tmp_path):
        assert await room.ask("go") == "Working…"
    room.loses_answers = False
    async with bot(room, state_dir=tmp_path):
        await room.until(lambda: room.edits)
    assert room.shown()[0] == "No longer running."


async def test_a_bot_that_comes_back_in_mid_run_goes_on_with_the_same_progress_message(room):
    go_on = anyio.Event()

    async def play(run):
        begin(run)
        await go_on.wait()
        return await answer(run)

    async with harness(Toy(go=play)) as agent:
        async with ChatConnector(room, users=["ann"], **QUICK).open(agent):
            await room.ask("go")
        async with ChatConnector(room, users=["ann"], **QUICK).open(agent):
            await room.until(lambda: room.edits)
            go_on.set()
            await room.until(lambda: len(room.sent) == 2 and "Finished" in room.shown()[0])


async def test_a_last_edit_outlasts_an_outage(room):
    failures = []

    def faults(method, room, text):
        if method == "edit" and len(failures) < 2 * indicators._TRIES:
            failures.append(text)
            raise Unavailable("down")

    room.faults = faults
    async with bot(room, Toy(go=until_stopped), connector=QUICK):
        await room.ask("go")
        await room.write("!stop")
        await eventually(lambda: room.shown()[0].startswith("Stopped after"))
