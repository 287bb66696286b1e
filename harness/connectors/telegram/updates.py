"""Polls for updates, and translates them.

The cursor is Telegram's own: it keeps an update, for up to a day, until a poll asks for later ones.
"""

import logging
import re
from contextlib import suppress

import anyio
from aiogram.methods import AnswerCallbackQuery, GetUpdates
from msgspec import Raw, Struct, field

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
    Unavailable,
)
from harness.connectors.telegram.client import Client
from harness.connectors.untrusted_json import decode

_POLL_S = 30
_TOAST_S = 5
_KINDS = ["message", "edited_message", "callback_query"]
_FILE_KINDS = ("document", "audio", "voice", "video", "video_note")
_COMMAND_FOR = re.compile(r"(/\w+)@(\w+)", re.A)

log = logging.getLogger("midturn")

# All that is read of an update. No type holds itself, so nesting costs nothing.


class _Present(Struct):
    """An object of which only its presence matters."""


class _User(Struct):
    id: int
    is_bot: bool = False


class _Chat(Struct):
    id: int
    type: str


class _Entity(Struct):
    type: str
    offset: int
    length: int
    user: _User | None = None


class _File(Struct):
    file_id: str
    file_name: str | None = None
    mime_type: str | None = None
    file_size: int | None = None


class _Head(Struct):
    """Who wrote a message, and where."""

    message_id: int
    chat: _Chat
    sender: _User | None = field(name="from", default=None)
    message_thread_id: int | None = None
    is_topic_message: bool | None = None
    forum_topic_created: _Present | None = None

    @property
    def place(self) -> Place:
        """A chain of replies has a `message_thread_id` too, but it is no topic."""
        if self.is_topic_message:
            return Place(str(self.chat.id), str(self.message_thread_id))
        return Place(str(self.chat.id))


class _Message(_Head):
    text: str | None = None
    caption: str | None = None
    entities: list[_Entity] | None = None
    caption_entities: list[_Entity] | None = None
    reply_to_message: _Head | None = None
    sender_chat: _Present | None = None
    forward_origin: _Present | None = None
    via_bot: _Present | None = None
    media_group_id: str | None = None
    migrate_to_chat_id: int | None = None
    migrate_from_chat_id: int | None = None
    photo: list[_File] | None = None
    document: _File | None = None
    audio: _File | None = None
    voice: _File | None = None
    video: _File | None = None
    video_note: _File | None = None

    @property
    def written(self) -> str:
        return self.text or self.caption or ""


class _Query(Struct):
    id: str
    sender: _User = field(name="from")
    message: _Head | None = None
    data: str | None = None


class _Numbered(Struct):
    update_id: int


class _Update(Struct):
    message: _Message | None = None
    edited_message: _Message | None = None
    callback_query: _Query | None = None


class Updates:
    """Hands a bot's updates to the inbox."""

    def __init__(self, client: Client, username: str, inbox: Inbox) -> None:
        self._client = client
        self._username = username.lower()
        self._inbox = inbox
        self._addressed_album: str | None = None

    async def run(self) -> None:
        """Poll until cancelled."""
        offset = None
        while True:
            updates = await self._poll(offset)
            # It is sent only once, since ids begin anew, at random, after a quiet week.
            offset = None
            for raw in updates:
                numbered = decode(raw, _Numbered)
                if numbered is None:
                    raise Unavailable("an update has no id")
                await self._take(numbered.update_id, raw)
                offset = numbered.update_id + 1

    async def _poll(self, offset: int | None) -> list[Raw]:
        method = GetUpdates(offset=offset, timeout=_POLL_S, allowed_updates=_KINDS)
        while True:
            try:
                return await self._client.call(method, list[Raw], Scope.METHOD, _POLL_S + 15)
            except RateLimited as limit:
                await anyio.sleep(limit.after_s)

    async def _take(self, update_id: int, raw: Raw) -> None:
        update = decode(raw, _Update)
        if update is None:
            log.warning("telegram: skipped update %s, which has an unknown shape", update_id)
            return
        if update.message:
            await self._take_migration(update.message)
        incoming = self._translate(update)
        if incoming:
            await self._inbox.take(incoming)
        if update.callback_query:
            # This only stops the button's spinner, and is refused for a press that has waited.
            method = AnswerCallbackQuery(callback_query_id=update.callback_query.id)
            with suppress(PlatformError), anyio.move_on_after(_TOAST_S):
                await self._client.call(method, Raw, Scope.METHOD)

    async def _take_migration(self, message: _Message) -> None:
        """Telegram itself writes a notice in each of the two chats, whoever it names as sender."""
        chat = str(message.chat.id)
        if message.migrate_to_chat_id:
            await self._inbox.move_room(chat, str(message.migrate_to_chat_id))
        elif message.migrate_from_chat_id:
            await self._inbox.move_room(str(message.migrate_from_chat_id), chat)

    def _translate(self, update: _Update) -> Incoming | None:
        query = update.callback_query
        if query and query.message and query.data:
            return Press(f"press-{query.id}", query.message.place, str(query.sender.id), query.data)
        message = update.message or update.edited_message
        if message is None or message.sender is None:
            return None
        sender = str(message.sender.id)
        if not self._inbox.lets_in(sender):
            return self._from_stranger(message, message.sender)
        if update.message:
            return self._message(message, message.sender)
        if message.written:
            return Edit(str(message.chat.id), str(message.message_id), sender, self._text(message))
        return None

    def _from_stranger(self, message: _Message, sender: _User) -> Message:
        """Just enough for the inbox to log the id of someone who tries to reach the bot."""
        return Message(
            str(message.message_id),
            message.place,
            str(sender.id),
            "",
            direct=message.chat.type == "private",
            addressed=self._replies_to_us(message) or self._username in message.written.lower(),
            from_bot=sender.is_bot,
        )

    def _message(self, message: _Message, sender: _User) -> Message | None:
        written, files = message.written, _files(message)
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
            message.place,
            str(sender.id),
            self._text(message),
            direct=message.chat.type == "private",
            addressed=addressed,
            from_bot=sender.is_bot or message.sender_chat is not None,
            forwarded=forwarded,
            files=files,
        )

    def _replies_to_us(self, message: _Message) -> bool:
        # In a topic, a message that replies to nothing replies to the topic's creation.
        earlier = message.reply_to_message
        if earlier is None or earlier.sender is None or earlier.forum_topic_created:
            return False
        return earlier.sender.id == self._client.own_id

    def _mentions_us(self, message: _Message) -> bool:
        # An entity's place is counted in UTF-16 units.
        units, name = message.written.encode("utf-16-le"), f"@{self._username}".encode("utf-16-le")
        for entity in message.entities or message.caption_entities or ():
            if entity.user and entity.user.id == self._client.own_id:
                return True
            marked = units[2 * entity.offset : 2 * (entity.offset + entity.length)]
            if entity.type in ("mention", "bot_command") and marked.lower().endswith(name):
                return True
        return False

    def _text(self, message: _Message) -> str:
        """Without our name in `@our_bot hello` and `/stop@our_bot`."""
        name = f"@{re.escape(self._username)}\\b"
        text = re.sub(rf"\A{name}[,:]?\s*", "", message.written, flags=re.I)
        return re.sub(rf"\A(/\w+){name}", r"\1", text, flags=re.I) or message.written


def _files(message: _Message) -> tuple[RemoteFile, ...]:
    if message.photo:
        largest = message.photo[-1]
        return (RemoteFile(largest.file_id, "photo.jpg", "image/jpeg", largest.file_size),)
    for kind in _FILE_KINDS:
        file: _File | None = getattr(message, kind)
        if file:
            name = file.file_name or kind
            return (RemoteFile(file.file_id, name, file.mime_type or "", file.file_size),)
    return ()
