"""`Telegram`: the calls that a connector makes."""

import re
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

import anyio
from aiogram import Bot, types
from aiogram.client.session.aiohttp import AiohttpSession
from aiogram.client.telegram import TelegramAPIServer

from harness import ConfigError, File, StartupError
from harness.connectors.platform import (
    Inbox,
    Mark,
    Outgoing,
    Place,
    Platform,
    Refused,
    RemoteFile,
    Scope,
)
from harness.connectors.starting import require_secret
from harness.connectors.telegram.errors import BadToken, translating
from harness.connectors.telegram.form import TelegramHtml
from harness.connectors.telegram.updates import Updates

if TYPE_CHECKING:
    from harness.config.model import TelegramSection

# A bot may choose only from a short list, which has no hourglass and no tick.
_REACTIONS = {Mark.WAITING: "🫡", Mark.SEEN: "👀", Mark.DONE: "👌", Mark.UNANSWERED: "💔"}
_PHOTO_TYPES = ("image/png", "image/jpeg")
_UPLOAD_S = 120


def from_config(section: "TelegramSection") -> "Telegram":
    token = require_secret(section.token_env, "the bot's token from @BotFather")
    return Telegram(token, api=section.api)


class Telegram(Platform):
    """`api` is the address of another Bot API server. Without `markdown`, replies go as written."""

    name = "telegram"
    form = TelegramHtml()
    limit = 4096
    units = "utf-16"
    has_buttons = True
    typing_s = 4.5

    def __init__(self, token: str, *, api: str | None = None, markdown: bool = True) -> None:
        api = api or "https://api.telegram.org"
        if not re.fullmatch(r"\d+:[\w-]+", token, re.A):
            raise ConfigError(
                "a Telegram token is digits, a colon and letters, as @BotFather gives"
            )
        if not re.fullmatch(r"https?://[^\s/?#@{}]+(/[^\s?#{}]*)?", api):
            raise ConfigError("api must be a URL, such as https://api.telegram.org")
        self._bot = Bot(token, AiohttpSession(api=TelegramAPIServer.from_base(api)))
        self.renders_markdown = markdown

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[str]:
        try:
            await self._check()
            yield str(self._bot.id)
        finally:
            with anyio.CancelScope(shield=True):
                await self._bot.session.close()

    async def _check(self) -> None:
        try:
            with translating(Scope.METHOD):
                self._username = (await self._bot.get_me()).username or ""
                webhook = await self._bot.get_webhook_info()
        except BadToken as error:
            raise StartupError(f"{error}: ask @BotFather for the bot's token") from None
        if webhook.url:
            raise StartupError("the bot has a webhook, so it cannot poll: call deleteWebhook")

    async def listen(self, inbox: Inbox) -> None:
        await Updates(self._bot, self._username, inbox).run()

    async def send(self, place: Place, message: Outgoing) -> str:
        with translating(Scope.ROOM):
            sent = await self._bot.send_message(**_address(place), **_content(message))
        return str(sent.message_id)

    async def edit(self, place: Place, message_id: str, message: Outgoing) -> None:
        try:
            with translating(Scope.METHOD_IN_ROOM):
                await self._bot.edit_message_text(
                    chat_id=place.room, message_id=int(message_id), **_content(message)
                )
        except Refused as error:
            if "not modified" not in str(error):
                raise

    async def upload(self, place: Place, key: str, file: File, media_type: str) -> None:
        # aiogram puts the name into a header as it is.
        name = re.sub(r'[\x00-\x1f\x7f"\\]', "_", file.name)
        data, address = types.BufferedInputFile(file.data, name), _address(place)
        if media_type in _PHOTO_TYPES:
            # One that is too large or too narrow for a photo still goes as a document.
            with suppress(Refused), translating(Scope.ROOM):
                await self._bot.send_photo(photo=data, request_timeout=_UPLOAD_S, **address)
                return
        with translating(Scope.ROOM):
            await self._bot.send_document(document=data, request_timeout=_UPLOAD_S, **address)

    async def download(self, file: RemoteFile, max_bytes: int) -> bytes:
        data, session = bytearray(), self._bot.session
        with translating(Scope.METHOD):
            path = (await self._bot.get_file(file.ref)).file_path
            url = session.api.file_url(self._bot.token, path or "")
            async with aclosing(session.stream_content(url, timeout=60)) as chunks:
                async for chunk in chunks:
                    data += chunk
                    if len(data) > max_bytes:
                        raise Refused(f"it has more than {max_bytes:,} bytes")
        return bytes(data)

    async def react(self, place: Place, message_id: str, mark: Mark, before: Mark | None) -> None:
        """A bot has one reaction on a message, so this replaces the last."""
        reaction = types.ReactionTypeEmoji(emoji=_REACTIONS[mark])
        with translating(Scope.METHOD_IN_ROOM):
            await self._bot.set_message_reaction(place.room, int(message_id), [reaction])

    async def typing(self, place: Place, active: bool) -> None:
        """It cannot be turned off, but ends with the next message or after five seconds."""
        if active:
            with translating(Scope.METHOD_IN_ROOM):
                await self._bot.send_chat_action(action="typing", **_address(place))


def _address(place: Place) -> dict[str, Any]:
    return {"chat_id": place.room, "message_thread_id": place.thread}


def _content(message: Outgoing) -> dict[str, Any]:
    content: dict[str, Any] = {
        "text": message.text,
        "parse_mode": "HTML",
        "link_preview_options": types.LinkPreviewOptions(is_disabled=True),
    }
    if message.buttons:
        rows = [
            [types.InlineKeyboardButton(text=button.label, callback_data=button.value)]
            for button in message.buttons
        ]
        content["reply_markup"] = types.InlineKeyboardMarkup(inline_keyboard=rows)
    return content
