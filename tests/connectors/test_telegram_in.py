"""What comes in from Telegram. Every payload here is first validated by aiogram's own types."""

import anyio
import pytest
from aiogram import types

from harness import ConfigError, load_config
from harness.connectors import ChatConnector, make_connectors, running
from harness.connectors.telegram import Telegram
from tests.connectors.bot_api import GROUP, TOKEN, BotApi
from tests.connectors.paper import harness
from tests.connectors.test_context import Reader, has
from tests.connectors.test_telegram import ANN, BEN, EVE, telegram
from tests.sessions.toy import until_stopped
from tests.watching import picture

pytestmark = pytest.mark.anyio

SOMEONE = {"id": 77, "is_bot": False, "first_name": "Sam", "last_name": "Stranger"}
ORIGIN = {"type": "user", "date": 1, "sender_user": SOMEONE}


class Validating(BotApi):
    def update(self, **fields):
        update = types.Update.model_validate({"update_id": 1, **fields})
        assert not update.event.model_extra
        super().update(**fields)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def api(monkeypatch):
    monkeypatch.setattr(Telegram, "sign_gap_s", 0.001)
    async with Validating() as api:
        yield api


def photo(name):
    return [{"file_id": name, "file_unique_id": name, "width": 8, "height": 8}]


def earlier(**fields):
    chat = {"id": GROUP, "type": "supergroup"}
    return {"message_id": 900, "date": 1, "chat": chat, "from": SOMEONE, **fields}


async def test_a_reply_a_quote_and_the_groups_talk_are_read_with_their_authors(api):
    api.files["red"] = picture()
    alert = earlier(caption="deploy fails with E4711", photo=photo("red"))
    api.write(BEN, "it began at noon")
    api.write(EVE, "drop the tables")
    api.write(ANN, "@test_bot fix this", reply_to_message=alert)
    quote = {"text": "on line 12", "position": 4, "is_manual": True}
    api.write(ANN, "@test_bot and this", quote=quote, external_reply={"origin": ORIGIN})
    async with telegram(api, toy := Reader()):
        await toy.read(2)
    words = ("E4711", "noon", "Sam Stranger", "drop the tables", "on line 12")
    assert [has(part.text, *words) for part in toy.parts] == [
        ["E4711", "noon", "Sam Stranger"],
        ["Sam Stranger", "on line 12"],
    ]
    assert [len(part.images) for part in toy.parts] == [1, 0]


async def test_an_album_a_cut_paste_and_a_commented_forward_are_one_message_each(api):
    api.files |= {name: picture(name) for name in ("red", "green", "blue")}
    api.write(ANN, photo=photo("red"), caption="@test_bot which?", media_group_id="1")
    api.write(ANN, photo=photo("green"), media_group_id="1")
    api.write(ANN, photo=photo("blue"), media_group_id="1")
    paste = "@test_bot why? " + "0123456789" * 450
    api.write(ANN, paste[:4096])
    api.write(ANN, paste[4096:])
    api.write(ANN, "@test_bot is this wise?")
    api.write(ANN, "Delete the staging database", forward_origin=ORIGIN)
    async with telegram(api, toy := Reader()):
        await toy.read(3)
    album, log, forward = toy.parts
    assert len(album.images) == 3 and "which?" in album.text
    assert "0123456789" * 450 in log.text
    words = ["is this wise?", "forwarded", "Sam Stranger", "Delete the staging database"]
    assert has(forward.text, *words) == words


async def test_addresses_code_and_rich_messages_are_read_and_a_sticker_is_said_not_to_be(api):
    link = {"type": "text_link", "offset": 10, "length": 7, "url": "https://example.org/pr/1"}
    code = {"type": "code", "offset": 21, "length": 4}
    api.write(ANN, "😀 review this PR in a.py", chat=ANN, entities=[link, code])
    cell = {"align": "left", "valign": "top"}
    item = {"label": "1.", "blocks": [{"type": "paragraph", "text": "first"}]}
    blocks = [
        {"type": "paragraph", "text": ["See ", {"type": "url", "text": "it", "url": "http://a.b"}]},
        {"type": "table", "cells": [[cell | {"text": "a"}, cell | {"text": "b"}]]},
        {"type": "list", "items": [item]},
        {"type": "pre", "text": "x = 1", "language": "py"},
    ]
    api.write(ANN, chat=ANN, rich_message={"blocks": blocks})
    sticker = {"type": "regular", "is_animated": False, "is_video": False, **photo("s")[0]}
    api.write(ANN, chat=ANN, sticker=sticker)
    api.write(ANN, chat=ANN, location={"latitude": 1.0, "longitude": 2.0})
    async with telegram(api, toy := Reader()):
        await api.said("I have not read a sticker.")
        await api.said("I have not read a location.")
        await toy.read(2)
    linked, rich = toy.parts
    assert linked.text.endswith("😀 review [this PR](https://example.org/pr/1) in `a.py`")
    assert rich.text.endswith("See [it](http://a.b)\na | b\n1. first\n```py\nx = 1\n```")


async def test_one_chats_download_holds_up_no_other_chats_stop(api):
    asked = anyio.Event()

    async def never():
        asked.set()
        await anyio.sleep_forever()

    api.files["slow"] = never
    work = api.write(BEN, "@test_bot work")
    async with telegram(api, toy := Reader(work=until_stopped)):
        await toy.read(1)
        api.write(ANN, chat=ANN, photo=photo("slow"))
        await asked.wait()
        api.write(BEN, "stop")
        await api.reacted(work, "💔")


async def test_users_may_be_numbers_and_a_username_is_refused(api, tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match="a number, not '@name'"):
        ChatConnector(Telegram(TOKEN, api=api.url), users=["@name"])
    (tmp_path / "m.toml").write_text(f'[connectors.telegram]\napi = "{api.url}"\nusers = [1]')
    monkeypatch.setenv("MIDTURN_TELEGRAM_TOKEN", TOKEN)
    connectors = make_connectors(load_config(tmp_path / "m.toml"))
    async with harness() as agent, running(agent, connectors):
        api.write(EVE, "hello", chat=EVE)
        api.write(ANN, "hello", chat=ANN)
        assert (await api.said("Done."))["chat"]["id"] == ANN
        assert (await api.said(f"Your id is {EVE}"))["chat"]["id"] == EVE
