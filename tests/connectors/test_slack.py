"""The real slack-sdk, against a stand-in for the Web API and Socket Mode."""

import logging
from contextlib import asynccontextmanager
from decimal import Decimal

import anyio
import pytest
from aiohttp import web

from harness import ConfigError, StartupError, load_config
from harness.connectors import ChatConnector, lifecycle, make_connectors, poster, running
from harness.connectors.markdown import render_markdown
from harness.connectors.slack import Slack, rooms, socket_mode
from harness.connectors.slack.events import as_typed
from harness.events import Commentary
from protocol.backoff import Backoff
from tests.connectors.loopback import first_given_up, serving
from tests.connectors.paper import bot, harness
from tests.connectors.slack_api import APP_TOKEN, BOT, TOKEN, Refusal, SlackApi, limited
from tests.connectors.test_posting import saying
from tests.connectors.test_taking import ROLES, asking
from tests.sessions.toy import Toy, answer, begin, until_stopped
from tests.watching import eventually, picture

pytestmark = pytest.mark.anyio

ANN, BEN, EVE, US = "UANN", "UBEN", "UEVE", f"<@{BOT}>"
DONE = "white_check_mark"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def api(monkeypatch):
    monkeypatch.setattr(Slack, "sign_gap_s", 0.001)
    monkeypatch.setattr(socket_mode, "_CHECK_S", 0.02)
    for module in (poster, lifecycle):
        monkeypatch.setattr(module, "_BACKOFF", Backoff(0.01, 0.01))
    async with SlackApi() as api:
        yield api


@asynccontextmanager
async def slack(api, toy=None, tokens=(TOKEN, APP_TOKEN), users=(ANN, BEN), **options):
    async with bot(Slack(*tokens, api=api.url), toy, users, **options) as agent:
        await eventually(lambda: api.socket is not None)
        yield agent
    await eventually(lambda: api.socket is None)


def refusing(refusal, *call):
    """Its `tries` are the calls that it has refused."""

    def faults(*made):
        if made[: len(call)] == call:
            faults.tries.append(made)
            raise refusal()

    faults.tries = []
    return faults


async def ask(api, text, user=ANN, **where):
    message = await api.write(user, text, **where)
    await api.reacted(message, DONE)
    return message


async def test_a_config_file_runs_it(api, tmp_path, monkeypatch):
    (tmp_path / "m.toml").write_text(f'[connectors.slack]\napi = "{api.url}"\nusers = ["{ANN}"]')
    monkeypatch.setenv("MIDTURN_SLACK_TOKEN", TOKEN)
    monkeypatch.setenv("MIDTURN_SLACK_APP_TOKEN", APP_TOKEN)
    connectors = make_connectors(load_config(tmp_path / "m.toml"))
    async with harness() as agent, running(agent, connectors):
        await ask(api, "hello")
        assert "thread_ts" not in await api.said("Done.")


async def test_a_bad_token_or_a_missing_scope_is_an_error_at_the_start(api):
    async def start(*tokens):
        async with slack(api, tokens=tokens):
            pass

    with pytest.raises(ConfigError, match="begins with xoxb-"):
        await start("xoxp-a-persons", APP_TOKEN)
    with pytest.raises(StartupError, match=r"\(invalid_auth\): copy the bot token"):
        await start("xoxb-revoked", APP_TOKEN)
    with pytest.raises(StartupError, match="app-level token with connections:write"):
        await start(TOKEN, "xapp-revoked")
    api.scopes -= {"files:read", "im:read"}
    with pytest.raises(StartupError, match="add the scopes files:read, im:read, and install"):
        await start(TOKEN, APP_TOKEN)


async def test_the_manifest_asks_for_all_that_is_used_and_for_no_more(api):
    async def play(run):
        run.attach("a.txt", "text/plain", b"a")
        return await answer(run)

    api.files["F0"] = {"data": picture()}
    async with slack(api, Toy(draw=play)):
        for room in ("C1", "G1", "D1", "M1"):
            await ask(api, f"{US} hello", room=room)
        await api.invite("C1")
        api.rooms["G7"] = []
        await api.share("G7")
        await ask(api, "draw", files=[{"id": "F0", "mimetype": "image/png"}])
        await eventually(lambda: api.uploads)
        await api.acknowledged()
    assert api.used == api.scopes | api.events


async def test_a_channel_is_answered_in_threads_for_mentions_and_in_the_bots_own(api):
    toy = Toy()
    async with slack(api, toy) as agent:
        chatter = await api.write(ANN, "chatter", "C1")
        await api.write(BEN, "their thread", "C1", chatter["ts"])
        await api.write(EVE, f"{US} stranger", "C1")
        await api.said("not among my users")
        api.sent.clear()
        await api.write(ANN, f"{US} another app, as Ann", "C1", bot_id="B2")
        await api.write(ANN, f"{US} set the topic", "C1", subtype="channel_topic")
        root = await ask(api, f"{US}: a &lt; b", room="C1")
        await api.deliver("C1", root)
        await ask(api, "no mention", BEN, room="C1", thread=root["ts"])
        await ask(api, f"and you, {US}?", room="C1", thread=chatter["ts"])
        await eventually(lambda: len(api.sent) == 3)
        await api.acknowledged()
        assert len(await agent.sessions()) == 2
    assert toy.given == ["a < b", "no mention", f"and you, @{BOT}?"]
    assert [each["thread_ts"] for each in api.sent] == [root["ts"], root["ts"], chatter["ts"]]


async def test_an_event_is_acknowledged_only_once_it_is_stored(api, tmp_path):
    toy = Toy()
    async with slack(api, toy, state_dir=tmp_path) as agent:
        await ask(api, "early")
        await api.said("Done.")
        await api.acknowledged()
        await agent.drain()
        late = await api.write(ANN, "while draining")
        await api.write(ANN, "chatter in another room", "C1")
        await eventually(lambda: "message.channels" not in api.unacknowledged.values())
    assert list(api.unacknowledged.values()) == ["message.im"]
    async with slack(api, toy, state_dir=tmp_path):
        await api.reacted(late, DONE)
    assert toy.given == ["early", "while draining"]


async def test_what_was_sent_while_down_is_taken_in_order_but_not_what_came_before(
    api, tmp_path, monkeypatch
):
    monkeypatch.setattr(rooms, "PAGE", 2)
    toy = Toy()
    (await api.write(ANN, "before the first start"))["ts"] = "1000.000000"
    async with slack(api, toy, state_dir=tmp_path):
        old = await ask(api, f"{US} old thread", room="C1")
        await api.said("Done.")
        for _ in range(3):
            await api.write(ANN, "chatter that pushes it off the page", "C1")
        await api.acknowledged()
    async with slack(api, toy, state_dir=tmp_path):
        await ask(api, f"{US} caught up", room="C1")

    missed = [await api.write(ANN, f"direct {number}") for number in range(5)]
    missed.append(await api.write(ANN, "in the old thread", "C1", old["ts"]))
    missed.append(await api.write(ANN, f"{US} new thread", "C1"))
    missed.append(await api.write(ANN, "in the new thread", "C1", missed[-1]["ts"]))
    missed.append(await api.write(BEN, "a new direct chat", "D2"))
    for room, is_shown in (("C3", True), ("C4", False)):
        await api.write(ANN, f"{US} before the invitation", room)
        await api.invite(room, is_shown)
    missed.append(await api.write(ANN, f"{US} after the invitation", "C3"))
    async with slack(api, toy, state_dir=tmp_path):
        for message in missed:
            await api.reacted(message, DONE)
        await ask(api, f"{US} live", room="C4")
    texts = [message["text"].removeprefix(f"{US} ") for message in missed]
    assert sorted(toy.given) == sorted(["old thread", "caught up", *texts, "live"])
    assert [text for text in toy.given if text.startswith("direct")] == texts[:5]


async def test_a_live_invitation_brings_no_history_with_it(api):
    toy = Toy()
    async with slack(api, toy):
        api.events -= {"message.channels", "app_mention"}
        await api.write(ANN, f"{US} before the invitation", "C3")
        api.events |= {"message.channels", "app_mention"}
        await api.invite("C3", is_shown=False)
        await ask(api, f"{US} after", room="C3")
    assert toy.given == ["after"]


@pytest.mark.parametrize("ending", ["refresh", "loss"])
async def test_a_new_socket_finds_an_event_that_was_overtaken_and_never_came(api, ending, caplog):
    caplog.set_level(logging.DEBUG)
    toy = Toy()
    async with slack(api, toy):
        await ask(api, "first")
        socket, api.socket = api.socket, None
        lost = await api.write(ANN, "lost")
        api.socket = socket
        await ask(api, "overtaking")
        if ending == "refresh":
            await socket.send_json({"type": "disconnect", "reason": "refresh_requested"})
        else:
            await socket.close()
        await api.reacted(lost, DONE)
    assert (toy.given, api.sockets_opened) == (["first", "overtaking", "lost"], 2)
    assert not [secret for secret in (TOKEN, APP_TOKEN, "ticket-") if secret in caplog.text]


def test_a_cursor_stays_small_and_has_all_that_it_was_given():
    cursor, given = rooms.Cursor(Decimal(0)), [f"1000.{number:06}" for number in range(500)]
    for ts in given:
        cursor.add(ts)
        cursor.watch(ts)
    assert all(map(cursor.has, given)) and not cursor.has("1000.000500")
    assert (len(cursor.taken), cursor.threads) == (100, given[-rooms.MAX_THREADS :])


async def test_waiting_messages_can_be_edited_and_deleted_and_a_thread_can_be_stopped(api):
    async def first(run):
        begin(run)
        await amended.wait()
        return await answer(run)

    amended, toy = anyio.Event(), Toy(first=first, work=until_stopped)
    async with slack(api, toy):
        root = await api.write(ANN, f"{US} first", "C1")
        deleted = await api.write(ANN, "never mind", "C1", root["ts"])
        edited = await api.write(ANN, "wrok", "C1", root["ts"])
        await api.reacted(edited, "hourglass_flowing_sand")
        await api.change("C1", edited, text="work")
        await api.delete("C1", deleted)
        await api.acknowledged()
        amended.set()
        await api.reacted(edited, "eyes")
        shared = {"is_share": True, "text": "!stop"}
        await api.write(ANN, "", "C1", root["ts"], attachments=[shared])
        await api.write(ANN, "!stop", "C1", root["ts"])
        await api.reacted(edited, "x")
        assert (await api.said("Stopping"))["thread_ts"] == root["ts"]
    assert toy.given[:2] == ["first", "work"]
    assert sum("Stopping" in message["text"] for message in api.sent) == 1


async def test_files_go_in_and_come_out_and_the_token_goes_to_no_other_host(api):
    parts, visits = [], []

    async def play(run):
        parts.extend(run.input.parts)
        run.attach("plot.png", "image/png", b"png")
        return await answer(run)

    async def visit(request):
        visits.append(request.headers)
        return web.Response(body=picture())

    async with serving([web.get("/", visit)]) as elsewhere, slack(api, Toy(see=play)):
        api.files = {"F-red": {"data": picture()}, "F-external": {"url": elsewhere}}
        api.files["F-moved"] = {"moved_to": elsewhere}
        for id, why in (("F-external", "not stored in Slack"), ("F-moved", "302")):
            await api.write(ANN, "see", subtype="file_share", files=[{"id": id}])
            assert "could not fetch" in (await api.said(why))["text"]
        photo = {"id": "F-red", "name": "red.png", "mimetype": "image/png"}
        root = await ask(api, f"{US} see", room="C1", subtype="file_share", files=[photo])
        await eventually(lambda: api.uploads)
    assert (len(parts), len(parts[0].images), visits) == (1, 1, [])
    assert api.uploads == [("C1", root["ts"], {"name": "plot.png", "data": b"png"})]


async def test_buttons_are_checked_against_roles_and_say_who_decided(api):
    async with slack(api, Toy(go=asking()), users={ANN: "lead", BEN: "guest"}, roles=ROLES):
        await api.write(BEN, f"{US} go", "C1")
        request = await api.said("rm -r *build*")
        assert request["blocks"][0]["text"]["verbatim"]
        assert f"Waiting for approval from <@{ANN}>." in request["blocks"][0]["text"]["text"]
        await api.press(EVE, request, "Approve")
        await api.press(BEN, request, "Approve")
        await api.said("the role guest may not approve")
        await api.press(ANN, request, "Approve")
        await api.said("Got approved")
        await api.said(f"Approved by <@{ANN}>.")
        await api.acknowledged()
    assert request["blocks"] == []


async def test_long_work_shows_a_status_and_one_progress_message(api):
    async def play(run):
        begin(run)
        await api.said("Working")
        run.emit(Commentary(text="Reading <!here>"))
        await api.said("Reading &lt;!here&gt;")
        return await answer(run)

    async with slack(api, Toy(work=play), connector={"progress_s": 0.02}):
        root = await ask(api, f"{US} work", room="C1")
        await api.said("Finished after")
        await api.said("Done.")
        await eventually(lambda: len(api.statuses) == 2)
    assert len(api.sent) == 2
    assert api.statuses == [(root["ts"], "is working…"), (root["ts"], "")]


async def test_a_long_reply_is_split_after_it_is_escaped_and_pings_nobody(api):
    lines = [f"{number} <!channel> <@{ANN}> @here" for number in range(200)]
    async with slack(api, Toy(long=saying("\n".join(lines)))):
        await api.write(ANN, "long")
        await api.said("199 ")
    text = "\n".join(message["text"] for message in api.sent)
    assert "<" not in text and "@here" not in text
    assert as_typed(text).replace("\N{WORD JOINER}", "").split() == " ".join(lines).split()
    assert {message["request"]["parse"] for message in api.sent} == {"none"}


@pytest.mark.parametrize(
    ("markdown", "mrkdwn"),
    [
        ("# Title\n**b** *i* ~~s~~ `a<b`", "*Title*\n\n*b* _i_ ~s~ `a&lt;b`"),
        ("**two\nlines**", "*two*\n*lines*"),
        ("[a > b](https://example.org/?x&y)", "<https://example.org/?x&amp;y|a &gt; b>"),
        ("[ping](!channel)", "ping (!channel)"),
        ("> q\n> > r", "> q\n> \n> r"),
        ("````\n```\n<!here>\n````", "```\n`\N{WORD JOINER}``\n&lt;!here&gt;\n```"),
    ],
)
def test_markdown_becomes_mrkdwn(markdown, mrkdwn):
    assert render_markdown(Slack.form, markdown) == mrkdwn


def test_a_message_reads_as_it_was_typed():
    sent = "<#C1|dev> <!here> <http://a.py|a.py> <https://x.org/?a&amp;b|docs> &amp;lt; &lt;@U1&gt;"
    assert as_typed(sent) == "#dev @here a.py docs (https://x.org/?a&b) &lt; <@U1>"


@pytest.mark.parametrize("method", ["chat.postMessage", "conversations.history"])
async def test_one_rooms_rate_limit_holds_up_no_other_room(api, method):
    api.faults = refusing(lambda: limited(3600), method, "C1")
    async with slack(api):
        await api.write(ANN, f"{US} limited", "C1")
        await eventually(lambda: api.faults.tries)
        await ask(api, f"{US} free", room="C2")
        assert (await api.said("Done."))["channel"] == "C2"
    assert len(api.faults.tries) == 1


async def test_a_limit_on_reactions_holds_up_no_post(api):
    api.faults = refusing(lambda: limited(3600), "reactions.add")
    async with slack(api):
        await api.write(ANN, "one")
        await eventually(lambda: api.faults.tries)
        await api.write(ANN, "two")
        await eventually(lambda: len(api.sent) == 2)
    assert len(api.faults.tries) == 1


async def test_a_kicked_bot_gives_up_that_rooms_posts_and_an_outage_gives_up_none(api):
    passing = [Refusal("internal_error"), Refusal("", 503), Refusal("token_revoked"), limited(0)]

    def faults(method, room):
        if (method, room) == ("chat.postMessage", "C1"):
            raise Refusal("not_in_channel")
        if method == "chat.postMessage" and passing:
            raise passing.pop()

    api.faults = faults
    async with slack(api) as agent:
        await api.write(ANN, f"{US} kicked", "C1")
        await api.write(ANN, "outage")
        assert (await api.said("Done."))["channel"] == "D1"
        post = await first_given_up(agent, "slack")
    assert post.reason == "the bot cannot post in that room: not_in_channel"


@pytest.mark.parametrize("room", ["D1", "C1"])
async def test_a_post_whose_answer_is_lost_is_not_doubled_and_its_request_is_closed(api, room):
    api.loses_answer = lambda message: True
    async with slack(api, Toy(go=asking())) as agent:
        await api.write(ANN, f"{US} go", room)
        request = await api.said("rm -r *build*")
        await api.press(ANN, request, "Approve")
        await api.said(f"Approved by <@{ANN}>.")
        await api.said("Got approved")
        while (await agent.outboxes.backlogs())[0].waiting:
            await anyio.sleep(0.01)
    assert len(api.sent) == 2 and request["blocks"] == []


async def test_a_post_that_went_out_before_a_restart_is_not_sent_again(api, tmp_path):
    def go_down(message):
        api.faults = refusing(lambda: Refusal("", 503))
        return True

    api.loses_answer = go_down
    async with slack(api, state_dir=tmp_path):
        await api.write(ANN, "one")
        await api.said("Done.")
    api.faults, api.loses_answer = lambda *call: None, lambda message: False
    async with slack(api, Toy(two=saying("Second.")), state_dir=tmp_path):
        await api.write(ANN, "two")
        await api.said("Second.")
    assert [message["text"] for message in api.sent] == ["Done.", "Second."]


async def test_a_message_of_an_unknown_shape_blocks_neither_the_history_nor_the_socket(api):
    odd = {"files": [{"mode": "hidden_by_limit"}], "attachments": "none"}
    async with harness(toy := Toy()) as agent:
        connector = ChatConnector(Slack(TOKEN, APP_TOKEN, api=api.url), users=[ANN])
        async with connector.open(agent):
            await eventually(lambda: api.socket is not None)
            await api.write(EVE, "live", **odd)
            await ask(api, "first")
            await api.acknowledged()
        await eventually(lambda: api.socket is None)
        await api.write(EVE, "missed", **odd)
        missed = await api.write(ANN, "second")
        async with connector.open(agent):
            await api.reacted(missed, DONE)
    assert (toy.given, api.sockets_opened) == (["first", "second"], 2)


async def test_null_means_absent_and_a_skipped_message_is_logged(api, caplog):
    nulls = dict.fromkeys(("thread_ts", "parent_user_id", "bot_id", "subtype"))
    async with slack(api, toy := Toy()):
        odd = await api.write(ANN, "odd", attachments="none")
        await ask(api, "first", attachments=[{"is_share": None}], **nulls)
    assert toy.given == ["first"]
    assert f"skipped message {odd['ts']!r}" in caplog.text
