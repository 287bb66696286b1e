"""The real aiogram, against a stand-in for the Bot API."""

import itertools
import logging
from contextlib import asynccontextmanager

import anyio
import pytest

from harness import ConfigError, Route, StartupError, load_config
from harness.connectors import lifecycle, make_connectors, poster, running
from harness.connectors.telegram import Telegram
from harness.events import Commentary
from protocol.backoff import Backoff
from tests.connectors.bot_api import BOT, GROUP, SPLICE, TOKEN, BotApi, Refusal, flood
from tests.connectors.loopback import first_given_up
from tests.connectors.paper import bot, harness
from tests.connectors.test_posting import saying
from tests.connectors.test_taking import ROLES, asking
from tests.fuzzing import steps
from tests.sessions.toy import Toy, answer, begin, until_stopped
from tests.watching import eventually, picture

pytestmark = pytest.mark.anyio

ANN, BEN, EVE = 1, 2, 3
HOSTILE_JSON = {
    "deep": "[" * 100_000 + "]" * 100_000,
    "half a surrogate pair": r'"\ud800"',
    "a long number": "1" * 5000,
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def api(monkeypatch):
    monkeypatch.setattr(Telegram, "sign_gap_s", 0.001)
    monkeypatch.setattr(Telegram, "comment_s", 0.001)
    for module in (poster, lifecycle):
        monkeypatch.setattr(module, "_BACKOFF", Backoff(0.01, 0.01))
    async with BotApi() as api:
        yield api


@asynccontextmanager
async def telegram(api, toy=None, token=TOKEN, users=("1", "2"), **options):
    async with bot(Telegram(token, api=api.url), toy, users, **options) as agent:
        yield agent


def refusing(refusal, *call):
    def faults(*made):
        if made[: len(call)] == call:
            raise refusal

    return faults


async def test_a_config_file_runs_it(api, tmp_path, monkeypatch):
    (tmp_path / "m.toml").write_text(f'[connectors.telegram]\napi = "{api.url}"\nusers = ["1"]')
    monkeypatch.setenv("MIDTURN_TELEGRAM_TOKEN", TOKEN)
    connectors = make_connectors(load_config(tmp_path / "m.toml"))
    async with harness() as agent, running(agent, connectors):
        await api.reacted(api.write(ANN, "hello", chat=ANN), "👌")
        assert (await api.said("Done."))["chat"]["id"] == ANN


async def test_a_bad_token_or_a_webhook_is_an_error_at_the_start(api):
    with pytest.raises(ConfigError, match="digits, a colon and letters"):
        Telegram("no token", api=api.url)
    with pytest.raises(StartupError, match="Telegram refuses the token: ask @BotFather"):
        async with telegram(api, token="42:revoked"):
            pass
    api.webhook = "https://example.org/hook"
    with pytest.raises(StartupError, match="has a webhook"):
        async with telegram(api):
            pass


async def test_a_group_is_answered_for_mentions_and_replies_and_topics_are_sessions(api):
    toy = Toy()
    async with telegram(api, toy) as agent:
        api.write(EVE, "@test_bot stranger")
        await api.said("not among my users")
        api.sent.clear()
        api.write(ANN, "@test_bot as the channel", sender_chat={"id": -5, "type": "channel"})
        api.write(ANN, "chatter about @test_bot_two and me@test_bot")
        api.write(BEN, "@test_bot forwarded", via_bot=BOT)
        api.update(message={"message_id": "of a kind that aiogram does not know"})
        api.write(ANN, "@Test_Bot, first")
        first = await api.said("Done.")
        api.write(ANN, "/status@other_bot")
        api.write(BEN, "a reply", reply_to_message=first, message_thread_id=first["message_id"])
        created = first | {"forum_topic_created": {"name": "Topic", "icon_color": 0}}
        api.write(BEN, "chatter in a topic", topic=7, reply_to_message=created)
        await eventually(lambda: len(api.sent) == 2)
        api.write(BEN, "😀 ask @test_bot", topic=7)
        await eventually(lambda: len(api.sent) == 3)
        assert set(await agent.sessions()) == {f"telegram:{GROUP}:", f"telegram:{GROUP}:7"}
    assert toy.given == ["first", "a reply", "😀 ask @test_bot"]
    assert [message.get("message_thread_id") for message in api.sent] == [None, None, 7]


async def test_an_update_is_confirmed_only_once_it_is_stored(api, tmp_path):
    toy = Toy()
    async with telegram(api, toy, state_dir=tmp_path) as agent:
        await api.reacted(api.write(ANN, "early", chat=ANN), "👌")
        await agent.drain()
        turned_away, load = anyio.Event(), agent.load
        agent.load = lambda: turned_away.set() or load()
        api.write(ANN, "while draining", chat=ANN)
        await turned_away.wait()
    assert len(api.updates) == 1
    last = api.write(ANN, "while down", chat=ANN)
    async with telegram(api, toy, state_dir=tmp_path):
        await api.reacted(last, "👌")
        await eventually(lambda: not api.updates)
    assert toy.given == ["early", "while draining", "while down"]


async def test_updates_still_come_when_their_ids_begin_anew(api):
    api.longest_poll_s = 0.05
    async with telegram(api):
        await api.reacted(api.write(ANN, "before", chat=ANN), "👌")
        polls = api.empty_polls
        await eventually(lambda: api.empty_polls > polls + 1)
        api.update_ids = itertools.count(5)
        await api.reacted(api.write(ANN, "a week later", chat=ANN), "👌")


async def test_an_edit_changes_a_waiting_message_and_stop_takes_the_bots_name(api):
    async def first(run):
        begin(run)
        await api.reacted(waiting, "🫡")
        api.write(ANN, "@test_bot work", id=waiting, kind="edited_message")
        await eventually(lambda: not api.updates)
        return await answer(run)

    toy = Toy(first=first, work=until_stopped)
    api.write(ANN, "@test_bot first")
    waiting = api.write(ANN, "@test_bot wrok")
    async with telegram(api, toy):
        await api.reacted(waiting, "👀")
        api.write(ANN, "/stop@test_bot")
        await api.reacted(waiting, "💔")
    assert toy.given == ["first", "work"]


async def test_a_message_that_the_released_example_left_waiting_is_answered_in_its_topic(api):
    async with telegram(api) as agent:
        route = Route(channel="telegram")
        await agent.submit(f"telegram:{GROUP}:7", "hello", route=route, message_id="tg5")
        reply = await api.said("Done.")
    assert (reply["chat"]["id"], reply["message_thread_id"]) == (GROUP, 7)


async def test_an_album_and_a_document_go_in_and_files_come_out(api):
    parts = []

    async def play(run):
        parts.extend(run.input.parts)
        run.attach("plot.png", "image/png", b"png")
        run.attach('a "b".txt', "text/plain", b"text")
        return await answer(run)

    def photo(*names):
        return [
            {"file_id": name, "file_unique_id": name, "width": width, "height": 8}
            for width, name in enumerate(names)
        ]

    api.files |= {"red": picture("red"), "blue": picture("blue"), "notes": b"notes"}
    async with telegram(api, Toy(See=play)) as agent:
        album = {"topic": 7, "media_group_id": "1"}
        first = api.write(ANN, photo=photo("small", "red"), caption="@test_bot See", **album)
        api.write(ANN, photo=photo("blue"), **album)
        await api.reacted(first, "👌")
        await eventually(lambda: len(api.uploads) == 2)
        assert len(parts[0].images) == 2

        api.faults = refusing(Refusal(400, "Bad Request: PHOTO_INVALID_DIMENSIONS"), "sendPhoto")
        api.write(ANN, "See", chat=ANN)
        await eventually(lambda: len(api.uploads) == 4)

        given = []
        submit = agent.submit
        agent.submit = lambda *text, **more: given.extend(more["files"]) or submit(*text, **more)
        api.write(ANN, chat=ANN, document=photo("notes")[0] | {"file_name": "notes.txt"})
        api.write(ANN, chat=ANN, document=photo("gone")[0])
        assert "404" in (await api.said("could not fetch"))["text"]
    assert [(file.name, file.data) for file in given] == [("notes.txt", b"notes")]
    assert api.uploads[:3] == [
        ("sendPhoto", 7, "plot.png", b"png"),
        ("sendDocument", 7, "a _b_.txt", b"text"),
        ("sendDocument", 0, "plot.png", b"png"),
    ]


async def test_buttons_are_checked_against_roles_and_say_who_decided(api):
    users = {"1": "lead", "2": "guest"}
    async with telegram(api, Toy(go=asking()), users=users, roles=ROLES):
        api.write(BEN, "@test_bot go", topic=7)
        request = await api.said("rm -r *build*")
        assert 'Waiting for approval from <a href="tg://user?id=1">Test</a>.' in request["html"]
        api.press(EVE, request, "Approve")
        api.press(BEN, request, "Approve")
        await api.said("the role guest may not approve")
        api.press(ANN, request, "Approve")
        await api.said("Got approved")
        await api.said("Approved by Test.")
        await eventually(lambda: len(api.answered) == 3)
    assert request["reply_markup"] is None


async def test_long_work_shows_typing_and_one_progress_message(api):
    async def play(run):
        begin(run)
        await api.said("Working")
        run.emit(Commentary(text="Reading <logs>"))
        await api.said("Reading <logs>")
        return await answer(run)

    async with telegram(api, Toy(work=play), connector={"progress_s": 0.02}):
        api.write(ANN, "@test_bot work", topic=7)
        await api.said("Finished after")
        await api.said("Done.")
    assert len(api.sent) == 2
    assert api.typed[0] == (GROUP, 7, "typing")


async def test_markdown_becomes_html_that_mentions_nobody_and_is_split_in_utf_16_units(api):
    short = "# A <b>\n**b** `@c<` @ann [l](https://example.org/?a&b)\n> q\n> > r\n\n```py\n1<2\n```"
    lines = [f"{number}:{'😀' * 40}" for number in range(100)]
    async with telegram(api, Toy(short=saying(short), long=saying("\n".join(lines)))):
        api.write(ANN, "short", chat=ANN)
        api.write(ANN, "long", chat=ANN)
        await api.said("99:")
    first, *rest = api.sent
    assert first["html"] == (
        "<b>A &lt;b&gt;</b>\n\n<b>b</b> <code>@c&lt;</code> @\N{WORD JOINER}ann "
        '<a href="https://example.org/?a&amp;b">l</a>\n\n<blockquote>q\n\nr</blockquote>\n\n'
        '<pre><code class="language-py">1&lt;2</code></pre>'
    )
    assert first["link_preview_options"] == {"is_disabled": True}
    assert len(rest) == 3
    assert "\n".join(message["text"] for message in rest).split() == lines


async def test_one_chats_flood_wait_holds_up_no_other_chat(api):
    tries = []

    def faults(method, chat):
        if (method, chat) == ("sendMessage", ANN):
            tries.append(chat)
            raise flood(3600)

    api.faults = faults
    async with telegram(api):
        api.write(ANN, "limited", chat=ANN)
        await eventually(lambda: tries)
        await api.reacted(api.write(BEN, "free", chat=BEN), "👌")
        assert (await api.said("Done."))["chat"]["id"] == BEN
    assert tries == [ANN]


async def test_a_kicked_bot_gives_up_that_chats_posts(api):
    kicked = Refusal(403, "Forbidden: bot was kicked from the supergroup chat")
    api.faults = refusing(kicked, "sendMessage", GROUP)
    async with telegram(api) as agent:
        api.write(ANN, "@test_bot hello")
        post = await first_given_up(agent, "telegram")
    assert "cannot post in that room: Forbidden: bot was kicked" in post.reason


async def test_an_outage_loses_nothing_and_the_log_has_no_token(api, caplog):
    caplog.set_level(logging.DEBUG)
    failing = {
        "getMe": Refusal(502, "Bad Gateway"),
        "getUpdates": Refusal(409, "Conflict: terminated by other getUpdates request"),
        "sendMessage": Refusal(500, "Internal Server Error"),
    }

    def faults(method, chat):
        if method in failing:
            raise failing.pop(method)

    api.faults = faults
    api.write(ANN, "hello", chat=ANN)
    async with telegram(api):
        await api.said("Done.")
    assert (len(api.sent), failing) == (1, {})
    assert "another program" in caplog.text
    assert TOKEN not in caplog.text


def nested_styles(depth):
    """aiogram's models take about fifteen times as long for each further style."""
    text = "word"
    for _ in range(depth):
        text = {"type": "code", "text": text}
    return {"rich_message": {"blocks": [{"type": "paragraph", "text": text}]}}


def test_a_strangers_five_nested_styles_take_no_more_steps_than_one():
    async def exchange(depth):
        async with BotApi() as api:
            api.write(EVE, chat=EVE, **nested_styles(depth))
            api.write(ANN, "after", chat=ANN)
            async with telegram(api, toy := Toy()):
                await eventually(lambda: toy.given)

    anyio.run(exchange, 1)  # Imports, and aiogram's lazy models, are no part of the count.
    plain, nested = (steps(anyio.run, exchange, depth) for depth in (1, 5))
    assert nested < 10 * plain


async def test_nested_styles_hold_nothing_up_on_any_path_that_they_can_come_by(api, caplog):
    caplog.set_level(logging.INFO)
    styles = nested_styles(12)
    styled = {"message_id": 900, "date": 1, "chat": {"id": ANN, "type": "private"}} | styles
    api.quoted = styled
    async with telegram(api, Toy(go=asking())):
        api.write(EVE, chat=EVE, **styles)
        api.write(EVE, chat=EVE, kind="edited_message", **styles)
        api.write(ANN, "go", chat=ANN, reply_to_message=styled, pinned_message=styled)
        api.press(ANN, await api.said("rm -r *build*") | styles, "Approve")
        await api.said("Got approved")
        await api.said("Approved by Test.")
    assert "'3' is not among the users" in caplog.text
    assert "tried again" not in caplog.text


@pytest.mark.parametrize("value", HOSTILE_JSON.values(), ids=HOSTILE_JSON)
async def test_an_update_that_cannot_be_decoded_does_not_block_its_batch(api, value):
    api.spliced = value
    api.write(EVE, "before", chat=EVE, rich_message=SPLICE)
    api.write(EVE, chat=EVE, entities=SPLICE)
    last = api.write(ANN, "after", chat=ANN, reply_markup=SPLICE)
    async with telegram(api, toy := Toy()):
        await api.reacted(last, "👌")
    assert toy.given == ["after"]


async def test_null_means_absent(api):
    nulls = dict.fromkeys(("caption_entities", "photo", "is_topic_message", "reply_to_message"))
    sent = api.write(ANN, "hello", chat=ANN, entities=None, **nulls)
    api.updates[-1]["message"]["caption"] = None
    async with telegram(api, toy := Toy()):
        await api.reacted(sent, "👌")
    assert toy.given == ["hello"]
