"""`Telegram`, the platform, and the HTML in which it writes."""

import html
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

import anyio
from aiogram import methods, types
from msgspec import Raw, Struct

from harness import ConfigError, File, StartupError
from harness.connectors.lifecycle import require_secret
from harness.connectors.markdown import Form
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
from harness.connectors.telegram.client import BadToken, Client, Migrated
from harness.connectors.telegram.updates import Updates
from protocol.redaction import keep_from_agents

if TYPE_CHECKING:
    from harness.config.sections import TelegramSection

_USERNAME = re.compile(r"(?<![\w/])@(?=\w)")
_QUOTE_TAG = re.compile("</?blockquote>")
# A chat's kind shows in its id: those of supergroups begin at -1,000,000,000,001.
_BASIC_GROUP = re.compile(r"-\d{1,12}")
_SUPERGROUP = re.compile(r"-\d{13,}")

# A bot may choose only from a short list, which has no hourglass and no tick.
_REACTIONS = {Mark.WAITING: "🫡", Mark.SEEN: "👀", Mark.DONE: "👌", Mark.UNANSWERED: "💔"}
_PHOTO_TYPES = ("image/png", "image/jpeg")
_UPLOAD_S = 120


class TelegramHtml(Form):
    """The HTML that the Bot API parses. It has no lists, headings or tables."""

    def escape(self, text: str) -> str:
        """Telegram makes a mention of any `@name` outside code, unless a word joiner breaks it."""
        return html.escape(_USERNAME.sub("@\N{WORD JOINER}", text), quote=False)

    def strong(self, inner: str) -> str:
        return f"<b>{inner}</b>"

    def emphasis(self, inner: str) -> str:
        return f"<i>{inner}</i>"

    def strike(self, inner: str) -> str:
        return f"<s>{inner}</s>"

    def code(self, code: str) -> str:
        return f"<code>{html.escape(code, quote=False)}</code>"

    def link(self, inner: str, url: str) -> str:
        if url.lower().startswith("mailto:") or "<code>" in inner:
            return super().link(inner, url)  # Telegram would drop the address.
        return f'<a href="{html.escape(url)}">{inner}</a>'

    def mention(self, user: str, name: str) -> str:
        return f'<a href="tg://user?id={html.escape(user)}">{self.escape(name)}</a>'

    def code_block(self, code: str, language: str) -> str:
        escaped = html.escape(code, quote=False)
        if not code.strip():
            return ""
        if language:
            return f'<pre><code class="language-{language}">{escaped}</code></pre>'
        return f"<pre>{escaped}</pre>"

    def quote(self, inner: str) -> str:
        """Quotes cannot be nested."""
        if not inner.strip():
            return ""
        return f"<blockquote>{_QUOTE_TAG.sub('', inner)}</blockquote>"


class _Me(Struct):
    username: str = ""


class _Webhook(Struct):
    url: str


class _Sent(Struct):
    message_id: int


class _Named(Struct):
    first_name: str = ""


class _Member(Struct):
    user: _Named


class _StoredFile(Struct):
    file_path: str = ""


def from_config(section: "TelegramSection") -> "Telegram":
    """Make the platform from its `section` of the config file, and the environment's secrets."""
    token = require_secret(section.token_env, "the bot's token from @BotFather")
    return Telegram(token, api=section.api)


class Telegram(Platform):
    """A Telegram bot, with the `token` that @BotFather gave.

    `api` is the address of another Bot API server. Without `markdown`, replies go as written.
    """

    name = "telegram"
    answers_strangers = True
    form = TelegramHtml()
    limit = 4096
    units = "utf-16"
    has_buttons = True
    typing_s = 4.5
    comment_s = 0.5

    def __init__(self, token: str, *, api: str | None = None, markdown: bool = True) -> None:
        keep_from_agents(token)
        api = api or "https://api.telegram.org"
        if not re.fullmatch(r"\d+:[\w-]+", token, re.A):
            raise ConfigError(
                "a Telegram token is digits, a colon and letters, as @BotFather gives"
            )
        if not re.fullmatch(r"https?://[^\s/?#@{}]+(/[^\s?#{}]*)?", api):
            raise ConfigError("api must be a URL, such as https://api.telegram.org")
        self._client = Client(token, api)
        self.renders_markdown = markdown

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[str]:
        try:
            await self._check()
            yield str(self._client.own_id)
        finally:
            with anyio.CancelScope(shield=True):
                await self._client.close()

    async def _check(self) -> None:
        try:
            me = await self._client.call(methods.GetMe(), _Me, Scope.METHOD)
            webhook = await self._client.call(methods.GetWebhookInfo(), _Webhook, Scope.METHOD)
        except BadToken as error:
            raise StartupError(f"{error}: ask @BotFather for the bot's token") from None
        if webhook.url:
            raise StartupError("the bot has a webhook, so it cannot poll: call deleteWebhook")
        self._username = me.username

    async def listen(self, inbox: Inbox) -> None:
        await Updates(self._client, self._username, inbox).run()

    async def send(self, place: Place, message: Outgoing) -> str:
        method = methods.SendMessage(**_address(place), **_content(message))
        sent = await self._client.call(method, _Sent, Scope.ROOM)
        return str(sent.message_id)

    async def edit(self, place: Place, message_id: str, message: Outgoing) -> None:
        method = methods.EditMessageText(
            chat_id=place.room, message_id=int(message_id), **_content(message)
        )
        try:
            await self._client.call(method, Raw, Scope.METHOD_IN_ROOM)
        except Refused as error:
            if "not modified" not in str(error):
                raise

    async def upload(self, place: Place, key: str, file: File, media_type: str) -> None:
        # aiogram puts the name into a header as it is.
        name = re.sub(r'[\x00-\x1f\x7f"\\]', "_", file.name)
        data, address = types.BufferedInputFile(file.data, name), _address(place)
        if media_type in _PHOTO_TYPES:
            # One that is too large or too narrow for a photo still goes as a document.
            with suppress(Refused):
                photo = methods.SendPhoto(photo=data, **address)
                await self._client.call(photo, Raw, Scope.ROOM, _UPLOAD_S)
                return
        document = methods.SendDocument(document=data, **address)
        await self._client.call(document, Raw, Scope.ROOM, _UPLOAD_S)

    async def download(self, file: RemoteFile, max_bytes: int) -> bytes:
        method = methods.GetFile(file_id=file.ref)
        stored = await self._client.call(method, _StoredFile, Scope.METHOD)
        return await self._client.download(stored.file_path, max_bytes)

    async def react(self, place: Place, message_id: str, mark: Mark, before: Mark | None) -> None:
        """A bot has one reaction on a message, so this replaces the last."""
        reaction = types.ReactionTypeEmoji(emoji=_REACTIONS[mark])
        method = methods.SetMessageReaction(
            chat_id=place.room, message_id=int(message_id), reaction=[reaction]
        )
        await self._client.call(method, Raw, Scope.METHOD_IN_ROOM)

    async def mention_label(self, room: str, user: str) -> str | None:
        if not user.isdecimal():
            return None  # A program can decide a request under any name.
        method = methods.GetChatMember(chat_id=room, user_id=int(user))
        return (await self._client.call(method, _Member, Scope.METHOD)).user.first_name

    async def typing(self, place: Place, active: bool) -> None:
        """It cannot be turned off, but ends with the next message or after five seconds."""
        if active:
            method = methods.SendChatAction(action="typing", **_address(place))
            await self._client.call(method, Raw, Scope.METHOD_IN_ROOM)

    def check_user(self, user: str) -> None:
        if not re.fullmatch(r"[1-9]\d*", user, re.A):
            raise ConfigError(
                f"a Telegram user's id is a number, not {user!r:.60}: a username can change hands. "
                "The bot tells anyone who writes to it their id"
            )

    async def successor(self, room: str) -> str | None:
        """`getChat` still succeeds for an upgraded group, but asking about its members fails."""
        if not _BASIC_GROUP.fullmatch(room):
            return None
        try:
            await self._client.call(methods.GetChatMemberCount(chat_id=room), Raw, Scope.METHOD)
        except Migrated as migrated:
            return migrated.new_id
        return None

    def may_replace(self, new: str, old: str) -> bool:
        return bool(_SUPERGROUP.fullmatch(new) and _BASIC_GROUP.fullmatch(old))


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
