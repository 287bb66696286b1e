"""Reads a Telegram message: its text with the marks that matter, its files, and what it quotes."""

import re
from dataclasses import dataclass, replace
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from harness.connectors.backlog import is_bare_command
from harness.connectors.platform import (
    FORWARDED,
    REPLIED_TO,
    Message,
    Place,
    Quoted,
    RemoteFile,
)
from harness.connectors.untrusted_json import decode

_LIMIT = 4096
"""Clients cut a longer text there, or at a break in the half before it."""
_FILE_KINDS = ("document", "audio", "voice", "voice_note", "video", "video_note", "animation")
_UNREADABLE = {
    "sticker": "a sticker",
    "location": "a location",
    "contact": "a contact",
    "poll": "a poll",
    "checklist": "a checklist",
    "dice": "a throw of dice",
    "game": "a game",
    "story": "a story",
    "paid_media": "paid media",
    "invoice": "an invoice",
    "giveaway": "a giveaway",
}
_MAX_DEPTH = 40
_COMMAND_FOR = re.compile(r"(/\w+)@(\w+)", re.A)

# All that is read of a message. No type holds itself, so nesting costs nothing.


class _Present(Struct):
    """An object of which only its presence matters."""


class Peer(Struct):
    """A user or a chat."""

    id: int
    is_bot: bool = False
    type: str = ""
    first_name: str | None = None
    last_name: str | None = None
    title: str | None = None
    username: str | None = None

    @property
    def name(self) -> str | None:
        return self.title or " ".join(filter(None, [self.first_name, self.last_name])) or None


class _Entity(Struct):
    type: str
    offset: int
    length: int
    user: Peer | None = None
    url: str | None = None
    language: str | None = None


class _File(Struct):
    file_id: str
    file_name: str | None = None
    mime_type: str | None = None
    file_size: int | None = None


class _Origin(Struct):
    sender_user: Peer | None = None
    sender_chat: Peer | None = None
    chat: Peer | None = None
    sender_user_name: str | None = None

    @property
    def author(self) -> tuple[str | None, str | None]:
        peer = self.sender_user or self.sender_chat or self.chat
        return (str(peer.id), peer.name) if peer else (None, self.sender_user_name)


class _Media(Struct, kw_only=True):
    photo: list[_File] | None = None
    document: _File | None = None
    audio: _File | None = None
    voice: _File | None = None
    voice_note: _File | None = None
    video: _File | None = None
    video_note: _File | None = None
    animation: _File | None = None


class _Content(_Media, kw_only=True):
    text: str | None = None
    caption: str | None = None
    entities: list[_Entity] | None = None
    caption_entities: list[_Entity] | None = None
    rich_message: Raw = Raw(b"null")
    """It can be large and deep, so it is decoded only if it is going to be read."""
    sticker: _Present | None = None
    location: _Present | None = None
    contact: _Present | None = None
    poll: _Present | None = None
    checklist: _Present | None = None
    dice: _Present | None = None
    game: _Present | None = None
    story: _Present | None = None
    paid_media: _Present | None = None
    invoice: _Present | None = None
    giveaway: _Present | None = None

    @property
    def written(self) -> str:
        return self.text or self.caption or ""

    @property
    def marks(self) -> list[_Entity]:
        return self.entities or self.caption_entities or []


class _External(_Content, kw_only=True):
    """A message in another chat or topic. Of its text, only a quoted part is given."""

    origin: _Origin


class Posted(_Content, kw_only=True):
    """A message, without what it replies to."""

    message_id: int
    chat: Peer
    date: int = 0
    sender: Peer | None = field(name="from", default=None)
    sender_chat: Peer | None = None
    forward_origin: _Origin | None = None
    message_thread_id: int | None = None
    is_topic_message: bool | None = None
    forum_topic_created: _Present | None = None

    @property
    def place(self) -> Place:
        """A chain of replies has a `message_thread_id` too, but it is no topic."""
        if self.is_topic_message:
            return Place(str(self.chat.id), str(self.message_thread_id))
        return Place(str(self.chat.id))

    @property
    def author(self) -> tuple[str | None, str | None]:
        """The id and the name of whoever first wrote its words."""
        return (self.forward_origin or _Origin(self.sender_chat or self.sender)).author


class Received(Posted, kw_only=True):
    """A message as an update has it."""

    reply_to_message: Posted | None = None
    external_reply: _External | None = None
    quote: _Content | None = None
    via_bot: Peer | None = None
    media_group_id: str | None = None
    migrate_to_chat_id: int | None = None
    migrate_from_chat_id: int | None = None

    @property
    def replied_to(self) -> Posted | None:
        """In a topic, a message that replies to nothing replies to the topic's creation."""
        earlier = self.reply_to_message
        return None if earlier is None or earlier.forum_topic_created else earlier

    @property
    def is_forwarded(self) -> bool:
        return bool(self.forward_origin or self.via_bot)


@dataclass
class Reader:
    """Translates messages for the bot with this id and this lower-case `username`."""

    own_id: int
    username: str

    def envelope(self, message: Received, sender: Peer) -> Message:
        """Return who wrote where, and whether to the bot, without reading the content."""
        earlier = message.replied_to
        replies_to_us = bool(earlier and earlier.sender and earlier.sender.id == self.own_id)
        mentions_us = not message.is_forwarded and any(
            self._is_us(entity, text) for entity, text in _mentions(message)
        )
        return Message(
            str(message.message_id),
            message.place,
            str(sender.id),
            "",
            direct=message.chat.type == "private",
            addressed=replies_to_us or mentions_us,
            from_bot=sender.is_bot or message.sender_chat is not None,
            sender_name=(message.sender_chat or sender).name,
            replies_to=str(earlier.message_id) if earlier else None,
            album=message.media_group_id,
            sent_at=message.date,
        )

    def message(self, message: Received, sender: Peer) -> Message | None:
        """Return `None` for a service message, and for another bot's command."""
        envelope = replace(self.envelope(message, sender), quotes=_replied_to(message))
        text, files, unread = _read(message)
        if not (text or files or unread):
            return None
        if message.is_forwarded:
            author = _Origin(message.via_bot).author if message.via_bot else message.author
            quote = _quoted(FORWARDED, message, author)
            return replace(envelope, quotes=(*envelope.quotes, quote), unread=unread)
        command = _COMMAND_FOR.match(message.written)
        if command and command[2].lower() != self.username:
            return None
        # A rich message has no entities to show a mention by.
        is_named = not message.written and re.search(rf"(?<!\w){self._name}", text, re.I)
        return replace(
            envelope,
            text=self.text(message),
            addressed=envelope.addressed or bool(is_named),
            files=files,
            unread=unread,
            mentions=self._others(message),
            joint=_joint(message.text or ""),
        )

    def text(self, message: Received) -> str:
        """Without our name in `@our_bot hello` and `/stop@our_bot`."""
        plain = self._without_name(message.written)
        # A command that was copied from one of our posts is still marked as code.
        if is_bare_command(plain):
            return plain
        return self._without_name(_read(message)[0])

    @property
    def _name(self) -> str:
        return f"@{re.escape(self.username)}\\b"

    def _without_name(self, written: str) -> str:
        text = re.sub(rf"\A{self._name}[,:]?\s*", "", written, flags=re.I)
        return re.sub(rf"\A(/\w+){self._name}", r"\1", text, flags=re.I) or written

    def _is_us(self, entity: _Entity, text: str) -> bool:
        if entity.user:
            return entity.user.id == self.own_id
        return text.lower().endswith(f"@{self.username}")

    def _others(self, message: Received) -> tuple[str, ...]:
        """Telegram marks any `@word`, such as `@dataclass`, so only a leading one is a person."""
        return tuple(
            str(entity.user.id) if entity.user else text
            for entity, text in _mentions(message)
            if (entity.user or (entity.type == "mention" and entity.offset == 0))
            and not self._is_us(entity, text)
        )


def _mentions(content: _Content) -> list[tuple[_Entity, str]]:
    # An entity's place is counted in UTF-16 units.
    units = content.written.encode("utf-16-le")
    return [
        (
            each,
            units[2 * each.offset : 2 * (each.offset + each.length)].decode("utf-16-le", "replace"),
        )
        for each in content.marks
        if each.type in ("mention", "text_mention", "bot_command")
    ]


def _joint(text: str) -> str | None:
    length = len(text.encode("utf-16-le")) // 2
    if length < _LIMIT // 2:
        return None
    return "" if length >= _LIMIT else "\n"


def _replied_to(message: Received) -> tuple[Quoted, ...]:
    earlier = message.replied_to
    quotes, author = [], _Origin().author
    if earlier:
        author = earlier.author
        quotes.append(_quoted(REPLIED_TO, earlier, author))
    elif message.external_reply:
        author = message.external_reply.origin.author
        quotes.append(_quoted(REPLIED_TO, message.external_reply, author))
    if message.quote:
        quotes.append(_quoted("the part that the sender quoted", message.quote, author))
    return tuple(each for each in quotes if each.text or each.files)


def _quoted(source: str, content: _Content, author: tuple[str | None, str | None]) -> Quoted:
    text, files, unread = _read(content)
    text = "\n".join([text, *(f"[{each}, not read]" for each in unread)]).strip()
    return Quoted(source, text, *author, files)


def _read(content: _Content) -> tuple[str, tuple[RemoteFile, ...], tuple[str, ...]]:
    """Return the text, the files, and what else there is."""
    rich = _RichMessage()
    unread = [words for kind, words in _UNREADABLE.items() if getattr(content, kind)]
    text = _with_marks(content)
    if content.rich_message != Raw(b"null"):
        text = rich.text(decode(content.rich_message, dict[str, Any])).strip() or text
        if not (text or rich.files or rich.unread):
            unread.append("a formatted message")
    return text, (*_files(content), *rich.files), tuple(dict.fromkeys([*unread, *rich.unread]))


def _with_marks(content: _Content) -> str:
    """Write code and the addresses behind words as Markdown. Other styles matter little."""
    inserts: list[tuple[int, bool, str]] = []
    for entity in content.marks:
        if entity.type == "text_link":
            before, after = "[", f"]({entity.url})"
        elif entity.type == "code":
            before = after = "`"
        elif entity.type == "pre":
            before, after = f"```{entity.language or ''}\n", "\n```"
        else:
            continue
        # At one place, what ends comes before what begins.
        inserts += [(entity.offset, True, before), (entity.offset + entity.length, False, after)]
    units, pieces, copied_to = content.written.encode("utf-16-le"), [], 0
    for at, _, mark in sorted(inserts, key=lambda insert: insert[:2]):
        pieces += [units[copied_to : 2 * at], mark.encode("utf-16-le")]
        copied_to = 2 * at
    return b"".join([*pieces, units[copied_to:]]).decode("utf-16-le", "replace")


def _files(media: _Media) -> tuple[RemoteFile, ...]:
    if media.photo:
        largest = media.photo[-1]
        return (RemoteFile(largest.file_id, "photo.jpg", "image/jpeg", largest.file_size),)
    for kind in _FILE_KINDS:
        file: _File | None = getattr(media, kind)
        if file:
            name = file.file_name or kind
            return (RemoteFile(file.file_id, name, file.mime_type or "", file.file_size),)
    return ()


class _RichMessage:
    """Turns the blocks of a `rich_message` into Markdown, and collects their files."""

    _INLINE = ("label", "summary", "text", "expression", "alternative_text", "button")
    _LISTS = ("blocks", "items", "buttons")

    def __init__(self) -> None:
        self.files: list[RemoteFile] = []
        self.unread: list[str] = []

    def text(self, node: object, depth: int = 0, between: str = "") -> str:
        if isinstance(node, str):
            return node
        if depth > _MAX_DEPTH:
            self.unread.append("text that is nested too deeply")
        elif isinstance(node, list):
            return between.join(self.text(each, depth + 1) for each in node)
        elif isinstance(node, dict):
            return self._block(node, depth + 1)
        return ""

    def _block(self, node: dict[str, Any], depth: int) -> str:
        kind = node.get("type")
        if kind in ("photo", *_FILE_KINDS):
            self._add_files(node)
        elif kind == "map":
            self.unread.append("a map")
        text = " ".join(self.text(node[key], depth) for key in self._INLINE if key in node)
        if kind == "code":
            text = f"`{text}`"
        elif kind == "pre":
            text = f"```{node.get('language') or ''}\n{text}\n```"
        elif node.get("url"):
            text = f"[{text}]({node['url']})"
        if node.get("has_checkbox"):
            text += " [x]" if node.get("is_checked") else " [ ]"
        lines = [self.text(node[key], depth, "\n") for key in self._LISTS if key in node]
        if isinstance(node.get("cells"), list):
            lines += [self.text(row, depth, " | ") for row in node["cells"]]
        lines += [self.text(node[key], depth) for key in ("caption", "credit") if key in node]
        return (" " if "label" in node else "\n").join(filter(None, [text, *lines]))

    def _add_files(self, node: dict[str, Any]) -> None:
        try:
            self.files += _files(msgspec.convert(node, _Media))
        except msgspec.ValidationError:
            self.unread.append("a file")
