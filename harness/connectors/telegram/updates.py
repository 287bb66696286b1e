"""Polls for updates, and translates them.

The cursor is Telegram's own: it keeps an update, for up to a day, until a poll asks for later ones.
"""

import re
from contextlib import suppress
from typing import Any

import anyio
from aiogram import Bot, types
from aiogram.methods import TelegramMethod

from harness.connectors.calls import log
from harness.connectors.platform import (
    Edit,
    Inbox,
    Incoming,
    Message,
    Place,
    PlatformError,
    Press,
    RateLimited,
    RemoteFile,
    Scope,
)
from harness.connectors.telegram.errors import translating

_POLL_S = 30
_TOAST_S = 5
_FILE_KINDS = ("document", "audio", "voice", "video", "video_note")
_COMMAND_FOR = re.compile(r"(/\w+)@(\w+)", re.A)


class _GetUpdates(TelegramMethod[list[dict[str, Any]]]):
    """aiogram's own fails a whole batch, for ever, over one update that it cannot parse."""

    __returning__ = list[dict[str, Any]]
    __api_method__ = "getUpdates"

    offset: int | None
    timeout: int = _POLL_S
    allowed_updates: list[str] = ["message", "edited_message", "callback_query"]  # noqa: RUF012


class Updates:
    def __init__(self, bot: Bot, username: str, inbox: Inbox) -> None:
        self._bot = bot
        self._username = username.lower()
        self._inbox = inbox
        self._addressed_album: str | None = None

    async def run(self) -> None:
        offset = None
        while True:
            updates = await self._poll(offset)
            # It is sent only once, since ids begin anew, at random, after a quiet week.
            offset = None
            for update in updates:
                await self._take(update)
                offset = update["update_id"] + 1

    async def _poll(self, offset: int | None) -> list[dict[str, Any]]:
        while True:
            try:
                with translating(Scope.METHOD):
                    return await self._bot(_GetUpdates(offset=offset), _POLL_S + 15)
            except RateLimited as limit:
                await anyio.sleep(limit.after_s)

    async def _take(self, raw: dict[str, Any]) -> None:
        try:
            update = types.Update.model_validate(raw)
        except ValueError:
            log.warning("telegram: skipped update %s, which aiogram cannot read", raw["update_id"])
            return
        incoming = self._translate(update)
        if incoming:
            await self._inbox.take(incoming)
        if update.callback_query:
            # This only stops the button's spinner, and is refused for a press that has waited.
            with suppress(PlatformError), translating(Scope.METHOD), anyio.move_on_after(_TOAST_S):
                await self._bot.answer_callback_query(update.callback_query.id)

    def _translate(self, update: types.Update) -> Incoming | None:
        query, edited = update.callback_query, update.edited_message
        if query and query.message and query.data:
            sender = str(query.from_user.id)
            return Press(f"press-{query.id}", _place(query.message), sender, query.data)
        if edited and edited.from_user and self._text(edited):
            room, sender = str(edited.chat.id), str(edited.from_user.id)
            return Edit(room, str(edited.message_id), sender, self._text(edited))
        if update.message and update.message.from_user:
            return self._message(update.message, update.message.from_user)
        return None

    def _message(self, message: types.Message, sender: types.User) -> Message | None:
        written, files = message.text or message.caption or "", _files(message)
        forwarded = bool(message.forward_origin or message.via_bot)
        command = _COMMAND_FOR.match(written)
        is_for_another_bot = command and command[2].lower() != self._username and not forwarded
        if is_for_another_bot or not (written or files):
            return None
        addressed = self._replies_to_us(message) or (self._mentions_us(message) and not forwarded)
        # An album comes as one message for each photo, and only the first has the caption.
        if message.media_group_id and addressed:
            self._addressed_album = message.media_group_id
        elif message.media_group_id:
            addressed = message.media_group_id == self._addressed_album
        return Message(
            str(message.message_id),
            _place(message),
            str(sender.id),
            self._text(message),
            direct=message.chat.type == "private",
            addressed=addressed,
            from_bot=sender.is_bot or message.sender_chat is not None,
            forwarded=forwarded,
            files=files,
        )

    def _replies_to_us(self, message: types.Message) -> bool:
        # In a topic, a message that replies to nothing replies to the topic's creation.
        earlier = message.reply_to_message
        if earlier is None or earlier.from_user is None or earlier.forum_topic_created:
            return False
        return earlier.from_user.id == self._bot.id

    def _mentions_us(self, message: types.Message) -> bool:
        written = message.text or message.caption or ""
        for entity in message.entities or message.caption_entities or ():
            if entity.user and entity.user.id == self._bot.id:
                return True
            is_ours = entity.extract_from(written).lower().endswith(f"@{self._username}")
            if is_ours and entity.type in ("mention", "bot_command"):
                return True
        return False

    def _text(self, message: types.Message) -> str:
        """Without our name in `@our_bot hello` and `/stop@our_bot`."""
        written = message.text or message.caption or ""
        name = f"@{re.escape(self._username)}\\b"
        text = re.sub(rf"\A{name}[,:]?\s*", "", written, flags=re.I)
        return re.sub(rf"\A(/\w+){name}", r"\1", text, flags=re.I) or written


def _place(message: types.Message | types.InaccessibleMessage) -> Place:
    """A chain of replies has a `message_thread_id` too, but it is no topic."""
    if isinstance(message, types.Message) and message.is_topic_message:
        return Place(str(message.chat.id), str(message.message_thread_id))
    return Place(str(message.chat.id))


def _files(message: types.Message) -> tuple[RemoteFile, ...]:
    if message.photo:
        largest = message.photo[-1]
        return (RemoteFile(largest.file_id, "photo.jpg", "image/jpeg", largest.file_size),)
    for kind in _FILE_KINDS:
        file = getattr(message, kind)
        if file:
            name = getattr(file, "file_name", None) or kind
            media_type = getattr(file, "mime_type", None) or ""
            return (RemoteFile(file.file_id, name, media_type, file.file_size),)
    return ()
