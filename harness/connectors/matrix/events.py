"""Reads a room's events. Any member can send any JSON, so what has the wrong shape is no event."""

import html
import re
from typing import Any
from urllib.parse import unquote

import msgspec
from msgspec import Struct, field

from harness.connectors.platform import Deletion, Edit, Message, Place, RemoteFile

AUTOMATED = "org.matrix.msc1767.automated"
_MEDIA = ("m.image", "m.file", "m.audio", "m.video")
_QUOTED_REPLY = re.compile(r"\A> (?:\* )?<@.*\n(?:>.*\n)*\n?")
_PILL = re.compile(r'<a href="https://matrix\.to/#/([^"?]{1,800})[^"]{0,800}">([^<]{1,300})</a>')


class _Target(Struct):
    event_id: str | None = None


class _Relation(_Target):
    rel_type: str | None = None
    is_falling_back: bool = False
    in_reply_to: _Target = field(name="m.in_reply_to", default_factory=_Target)


class _Mentions(Struct):
    user_ids: list[str] = []


class _Info(Struct):
    mimetype: str | None = None
    size: int | None = None


class _Content(Struct):
    msgtype: str = ""
    body: str = ""
    formatted_body: str | None = None
    filename: str | None = None
    url: str | None = None
    info: _Info | None = None
    redacts: str | None = None
    automated: bool = field(name=AUTOMATED, default=False)
    relation: _Relation | None = field(name="m.relates_to", default=None)
    mentions: _Mentions | None = field(name="m.mentions", default=None)
    new_content: "_Content | None" = field(name="m.new_content", default=None)


class RoomEvent(Struct):
    type: str
    event_id: str
    sender: str
    content: _Content
    redacts: str | None = None

    @property
    def replies_to(self) -> str | None:
        relation = self.content.relation
        if relation is None or relation.is_falling_back:
            return None
        return relation.in_reply_to.event_id


def parse(raw: object) -> RoomEvent | None:
    try:
        return msgspec.convert(raw, RoomEvent)
    except (msgspec.ValidationError, RecursionError):
        return None


def is_own_membership(raw: object, own_id: str) -> bool:
    """An invitation's events are the inviting server's word, and may have any shape."""
    if not isinstance(raw, dict):
        return False
    return (raw.get("type"), raw.get("state_key")) == ("m.room.member", own_id)


def is_own_join(raw: dict[str, Any], own_id: str) -> bool:
    """A change of the display name is a `join` too, but after another."""
    if not is_own_membership(raw, own_id):
        return False
    before = raw.get("unsigned", {}).get("prev_content", {})
    return bool(raw["content"].get("membership") == "join" != before.get("membership"))


def translate(room: str, event: RoomEvent, own_id: str) -> Message | Edit | Deletion | None:
    content, relation = event.content, event.content.relation or _Relation()
    if event.type == "m.room.redaction":
        return Deletion(room, event.redacts or content.redacts or "", event.sender)
    # A message that was deleted before we saw it has no content left.
    if event.type != "m.room.message" or not content.msgtype:
        return None
    if relation.rel_type == "m.replace":
        if content.new_content is None:
            return None
        return Edit(room, relation.event_id or "", event.sender, _text(content.new_content, own_id))
    thread = None
    if relation.rel_type == "m.thread":
        thread = relation.event_id
    elif relation.rel_type:
        return None  # No thread can start from it, so it could not be answered.
    return Message(
        event.event_id,
        Place(room, thread),
        event.sender,
        _text(content, own_id),
        addressed=_mentions(content, own_id),
        from_bot=content.msgtype == "m.notice" or content.automated,
        files=_files(content),
    )


def _own_pills(content: _Content, own_id: str) -> list[str]:
    """The names under which it links to us."""
    own_words = (content.formatted_body or "").rpartition("</mx-reply>")[2]
    pills = _PILL.findall(own_words)
    return [html.unescape(name) for target, name in pills if unquote(target) == own_id]


def _id_pattern(own_id: str) -> str:
    return rf"{re.escape(own_id)}(?![.-]?\w)"


def _body(content: _Content) -> str:
    if content.msgtype in _MEDIA and content.filename in (None, content.body):
        return ""  # It is the file's name, and no caption.
    return _QUOTED_REPLY.sub("", content.body)


def _mentions(content: _Content, own_id: str) -> bool:
    if content.mentions and own_id in content.mentions.user_ids:
        return True
    return bool(_own_pills(content, own_id) or re.search(_id_pattern(own_id), _body(content)))


def _text(content: _Content, own_id: str) -> str:
    body = _body(content)
    names = [_id_pattern(own_id), *map(re.escape, _own_pills(content, own_id)[:1])]
    # A mention that stands alone is kept, or the message would be empty.
    return re.sub(rf"\A\s*(?:{'|'.join(names)})[:,]?\s+(?=\S)", "", body)


def _files(content: _Content) -> tuple[RemoteFile, ...]:
    if content.msgtype not in _MEDIA:
        return ()
    info, name = content.info or _Info(), content.filename or content.body
    return (RemoteFile(content.url or "", name, info.mimetype or "", info.size),)
