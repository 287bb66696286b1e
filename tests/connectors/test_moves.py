"""A room's id changes: on Telegram's and Slack's stand-ins, and in the part that all share."""

from contextlib import asynccontextmanager
from itertools import pairwise

import anyio
import pytest

from harness import Profile, Route
from harness.connectors import lifecycle, poster
from harness.connectors.platform import Mark, Place, Unavailable
from harness.connectors.slack import Slack
from harness.connectors.telegram import Telegram
from protocol.backoff import Backoff
from tests.connectors import bot_api, slack_api
from tests.connectors.bot_api import BASIC_GROUP, GROUP, BotApi, Refusal, flood
from tests.connectors.paper import Paper, bot
from tests.connectors.slack_api import SlackApi
from tests.sessions.toy import COMPLETED, Toy, begin
from tests.watching import eventually

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

ANN, EVE = 1, 3
PROFILES = {"docs": Profile(sandbox="read-only"), "web": Profile(sandbox="workspace-write")}
US = f"<@{slack_api.BOT}>"


class Witness(Toy):
    """Notes each run's text, session and sandbox. A run for `slow` waits for `go`."""

    takes = frozenset({"sandbox"})

    def __init__(self):
        super().__init__()
        self.runs = []
        self.go = anyio.Event()

    async def run(self, run):
        text = run.input.parts[-1].text.rpartition("\n")[2]
        self.runs.append((text, run.session, run.setup.sandbox))
        begin(run)
        if text == "slow":
            await self.go.wait()
        run.reply(f"Re: {text}")
        return COMPLETED


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def toy(monkeypatch):
    for platform in (Telegram, Slack):
        monkeypatch.setattr(platform, "sign_gap_s", 0.001)
    for module in (poster, lifecycle):
        monkeypatch.setattr(module, "_BACKOFF", Backoff(0.01, 0.01))
    return Witness()


@pytest.fixture
def serving(toy, tmp_path):
    def serving(platform, rooms, users=None, **connector):
        users = users or [{"telegram": "1", "slack": "UANN"}.get(platform.name, "ann")]
        connector["rooms"] = {str(room): profile for room, profile in rooms.items()}
        return bot(platform, toy, users, connector, profiles=PROFILES, state_dir=tmp_path)

    return serving


# Telegram


@pytest.fixture
async def telegram(serving):
    async with BotApi() as api:
        api.serving = lambda rooms, **more: serving(
            Telegram(bot_api.TOKEN, api=api.url), rooms, groups="all", **more
        )
        yield api


def in_the_old_session(*texts, sandbox="read-only"):
    return [(text, f"telegram:{BASIC_GROUP}:", sandbox) for text in texts]


def posted(api):
    return [(each["chat"]["id"], each["text"]) for each in api.sent]


@pytest.mark.parametrize("notices", [("to", "from"), ("from", "to"), ("to",), ("from",), ()])
async def test_a_group_becomes_a_supergroup_while_a_run_goes_on(telegram, toy, notices):
    async with telegram.serving({BASIC_GROUP: "docs"}):
        telegram.write(ANN, "slow", chat=BASIC_GROUP, id=500)
        await telegram.reacted(500, "👀")
        telegram.upgrade(EVE, notices)
        # The supergroup counts its messages anew.
        telegram.write(ANN, "tpyo", id=500)
        telegram.write(ANN, "typo", id=500, kind="edited_message")
        await eventually(lambda: not telegram.updates)
        toy.go.set()
        await telegram.said("Re: typo")
    assert toy.runs == in_the_old_session("slow", "typo")
    assert posted(telegram) == [(GROUP, "Re: slow"), (GROUP, "Re: typo")]


@pytest.mark.parametrize("notices", [("to", "from"), ()], ids=["notices", "notices expired"])
@pytest.mark.parametrize("named", [BASIC_GROUP, GROUP, None])
async def test_a_group_becomes_a_supergroup_while_the_bot_is_down(telegram, toy, named, notices):
    def outage(method, chat):
        if method == "sendMessage":
            refused.append(chat)
            raise Refusal(502, "Bad Gateway")

    refused, telegram.faults = [], outage
    async with telegram.serving({BASIC_GROUP: "docs"} if named else {}):
        telegram.write(ANN, "first", chat=BASIC_GROUP)
        await eventually(lambda: refused)
    telegram.faults = lambda method, chat: None
    telegram.write(ANN, "backlog", chat=BASIC_GROUP)
    telegram.upgrade(ANN, notices)
    telegram.write(ANN, "after")
    async with telegram.serving({named: "docs"} if named else {}):
        await telegram.said("Re: after")
    texts = ("first", "backlog", "after")
    assert toy.runs == in_the_old_session(*texts, sandbox="read-only" if named else None)
    assert posted(telegram) == [(GROUP, f"Re: {text}") for text in texts]


async def test_a_move_is_stored_and_topics_get_the_profile_but_other_groups_do_not(telegram, toy):
    other = GROUP - 1
    async with telegram.serving({BASIC_GROUP: "docs"}):
        await telegram.reacted(telegram.write(ANN, "first", chat=BASIC_GROUP), "👌")
        telegram.upgrade(ANN)
        await eventually(lambda: not telegram.updates)
    telegram.upgraded.clear()
    async with telegram.serving({BASIC_GROUP: "docs"}):
        for text, where in {"again": {}, "topic": {"topic": 7}, "other": {"chat": other}}.items():
            await telegram.reacted(telegram.write(ANN, text, **where), "👌")
        assert (await telegram.said("Re: topic"))["message_thread_id"] == 7
    assert toy.runs == [
        *in_the_old_session("first", "again"),
        ("topic", f"telegram:{GROUP}:7", "read-only"),
        ("other", f"telegram:{other}:", None),
    ]


async def test_a_post_finds_the_supergroup_with_no_update_at_all(telegram, toy):
    async with telegram.serving({}, progress_s=0.05):
        telegram.write(ANN, "slow", chat=BASIC_GROUP)
        await telegram.said("Working")
        telegram.upgrade(ANN, notices=())
        toy.go.set()
        assert (await telegram.said("Re: slow"))["chat"]["id"] == GROUP


async def test_no_message_runs_while_telegram_cannot_say_where_a_supergroup_came_from(
    telegram, toy
):
    refusals = [flood(1), Refusal(502, "Bad Gateway")]

    def faults(method, chat):
        if method == "getChatMemberCount" and refusals:
            raise refusals.pop()

    async with telegram.serving({BASIC_GROUP: "docs"}):
        await telegram.reacted(telegram.write(ANN, "first", chat=BASIC_GROUP), "👌")
        await telegram.said("Re: first")
        telegram.faults = faults
        telegram.upgrade(ANN, notices=())
        await telegram.reacted(telegram.write(ANN, "after"), "👌")
    assert (toy.runs, refusals) == (in_the_old_session("first", "after"), [])


async def test_a_conversation_that_began_in_the_supergroup_stays_and_gets_the_profile(
    telegram, toy
):
    """Earlier releases did not follow a move, and left such sessions behind."""
    async with telegram.serving({}):
        await telegram.reacted(telegram.write(ANN, "old", chat=BASIC_GROUP), "👌")
        await telegram.reacted(telegram.write(ANN, "new"), "👌")
    telegram.upgrade(ANN, notices=())
    async with telegram.serving({BASIC_GROUP: "docs"}):
        await telegram.reacted(telegram.write(ANN, "again"), "👌")
    assert toy.runs[-1] == ("again", f"telegram:{GROUP}:", "read-only")


# Slack


@pytest.fixture
async def slack(serving):
    @asynccontextmanager
    async def connected(rooms):
        platform = Slack(slack_api.TOKEN, slack_api.APP_TOKEN, api=api.url)
        async with serving(platform, rooms):
            await eventually(lambda: api.socket is not None)
            yield
        await eventually(lambda: api.socket is None)

    async with SlackApi() as api:
        api.rooms["G7"], api.serving = [], connected
        yield api


@pytest.mark.parametrize("is_subscribed", [True, False])
async def test_a_private_channel_is_shared_while_a_run_goes_on(slack, toy, is_subscribed):
    if not is_subscribed:
        slack.events.remove("channel_id_changed")
    async with slack.serving({"G7": "docs"}):
        root = await slack.write("UANN", f"{US} slow", "G7")
        waiting = await slack.write("UANN", "tpyo", "G7", thread=root["ts"])
        await slack.acknowledged()
        new = await slack.share("G7")
        await slack.change(new, waiting, text="typo")
        await slack.deliver(new, root)
        last = await slack.write("UANN", "no mention", new, thread=root["ts"])
        await slack.reacted(last, "hourglass_flowing_sand")
        toy.go.set()
        await slack.said("Re: no mention")
        await slack.reacted(waiting, "white_check_mark")
    texts = ("slow", "typo", "no mention")
    assert toy.runs == [(text, f"slack:G7:{root['ts']}", "read-only") for text in texts]
    assert [(each["channel"], each["thread_ts"]) for each in slack.sent] == [(new, root["ts"])] * 3


@pytest.mark.parametrize("named", ["G7", "C7"])
async def test_a_private_channel_is_shared_while_the_bot_is_down(slack, toy, named):
    async with slack.serving({"G7": "docs"}):
        root = await slack.write("UANN", f"{US} first", "G7")
        await slack.said("Re: first")
    await slack.write("UANN", "missed", "G7", thread=root["ts"])
    new = await slack.share("G7")
    await slack.write("UANN", "after", new, thread=root["ts"])
    async with slack.serving({named: "docs"}):
        assert (await slack.said("Re: after"))["channel"] == new
    texts = ("first", "missed", "after")
    assert toy.runs == [(text, f"slack:G7:{root['ts']}", "read-only") for text in texts]


# What all share


class Upgradable(Paper):
    """As on Matrix, each room can name any other as its successor or its predecessor."""

    names_predecessor = True

    def __init__(self, successors=(), predecessors=(), **options):
        super().__init__(**options)
        self.successors, self.predecessors = dict(successors), dict(predecessors)

    async def successor(self, room):
        return self.successors.get(room)

    async def predecessor(self, room):
        return self.predecessors.get(room)


async def test_each_id_has_its_own_profile_or_that_of_the_nearest_before_or_after(serving, toy):
    ids = ["dm1", "dm2", "dm3", "dm4", "dm5"]
    paper = Upgradable(pairwise(ids), pairwise(reversed(ids)))
    async with serving(paper, {"dm2": "docs", "dm4": "web"}):
        for room in ids:
            await paper.ask(room, room=room)
    assert [sandbox for *_, sandbox in toy.runs] == ["read-only"] * 3 + ["workspace-write"] * 2
    assert {session for _, session, _ in toy.runs} == {"paper:dm1:"}
    assert {each.place for each in paper.sent} == {Place("dm5")}


async def test_rooms_that_name_each_other_in_a_circle_hold_nothing_up(serving):
    circle = {"dm1": "dm2", "dm2": "dm1"}
    paper = Upgradable(circle, circle)
    async with serving(paper, {}):
        assert await paper.ask("hello", room="dm1") == "Re: hello"


async def test_a_reaction_goes_to_the_room_in_which_its_message_was_written(serving, toy):
    reacted_in = []
    paper = Upgradable(faults=lambda call, room, _: call == "react" and reacted_in.append(room))
    async with serving(paper, {}):
        before = await paper.write("slow", room="dm1")
        await paper.until(lambda: Mark.SEEN in paper.marks.get(before.id, ()))
        paper.predecessors["dm2"] = "dm1"
        assert await paper.inbox.move_room("dm1", "dm2")
        reacted_in.clear()
        after = await paper.write("waits", room="dm2")
        await paper.until(lambda: after.id in paper.marks)
        toy.go.set()
        await paper.until(lambda: Mark.DONE in paper.marks[before.id])
    assert (reacted_in[0], reacted_in.count("dm1")) == ("dm2", 1)


async def test_a_run_that_goes_on_gets_a_thread_in_the_new_room_by_its_progress(serving, toy):
    paper = Upgradable()
    async with serving(paper, {}, progress_s=0.01):
        await paper.ask("slow", room="old", addressed=True)
        paper.predecessors["new"] = "old"
        await paper.inbox.move_room("old", "new")
        await paper.until(lambda: paper.texts("new"))
        root = paper.sent[-1]
        await eventually(lambda: paper.inbox.rooms.current(paper.sent[0].place).thread)
        assert "Mode: followup" in await paper.ask("!status", room="new", thread=root.id)
        toy.go.set()
        await paper.until(lambda: "Re: slow" in paper.texts("new") and len(paper.edits) > 1)
    assert {each.place for each in paper.sent[2:]} == {Place("new", root.id)}
    edited = {(each.place.room, each.id) for each in paper.edits}
    assert edited == {("old", paper.sent[0].id), ("new", root.id)}
    assert all(each.message.text.startswith("Finished") for each in paper.edits)


async def test_a_post_waits_while_its_room_cannot_be_looked_up(serving):
    paper, failures = Upgradable({"dm1": "dm2"}, {"dm2": "dm1"}), [Unavailable("503")]
    answer = paper.successor

    async def successor(room):
        if failures:
            raise failures.pop()
        return await answer(room)

    paper.successor = successor
    async with serving(paper, {}) as agent:
        await agent.submit("paper:dm1:", "hello", route=Route(channel="paper", to="dm1"))
        await paper.until(lambda: paper.sent)
    assert (paper.texts("dm2"), failures) == (["Re: hello"], [])
