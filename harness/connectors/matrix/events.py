"""Reads a room's events. Any member can send any JSON, so what has the wrong shape is no event."""

import html
import re
from urllib.parse import unquote

from msgspec import Raw, Struct, field

from harness.connectors.platform import Deletion, Edit, Message, Place, RemoteFile
from harness.connectors.untrusted_json import decode

AUTOMATED = "org.matrix.msc1767.automated"
_MEDIA = ("m.image", "m.file", "m.audio", "m.video")
_QUOTED_REPLY = re.compile(r"\A> (?:\* )?<@.*\n(?:>.*\n)*\n?")
_MAX_PILLS = 100
_AFTER_NAME = re.compile(r"[:,]?\s++(?=\S)")
_PILL = re.compile(r'<a href="https://matrix\.to/#/([^"?]{1,800}+)[^"]{0,800}+">([^<]{1,300}+)</a>')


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

    @property
    def is_automated(self) -> bool:
        return self.msgtype == "m.notice" or self.automated


class RoomEvent(Struct):
    """The fields that are used of an event in a room's timeline."""

    type: str
    event_id: str
    sender: str
    content: _Content
    redacts: str | None = None

    @property
    def replies_to(self) -> str | None:
        """The id of the event that it answers, unless that is only a thread's fallback."""
        relation = self.content.relation
        if relation is None or relation.is_falling_back:
            return None
        return relation.in_reply_to.event_id


class _Member(Struct):
    membership: str = ""


class _Unsigned(Struct):
    prev_content: _Member = field(default_factory=_Member)


class Membership(Struct):
    """An invitation, a join or a departure."""

    type: str
    state_key: str
    sender: str
    event_id: str = ""
    """An invitation's events have none."""
    content: _Member = field(default_factory=_Member)
    unsigned: _Unsigned = field(default_factory=_Unsigned)

    @property
    def is_join(self) -> bool:
        """A change of the display name is a `join` too, but after another."""
        return self.content.membership == "join" != self.unsigned.prev_content.membership


def own_membership(raw: Raw, own_id: str) -> Membership | None:
    """Return the event if it changes the bot's own membership."""
    event = decode(raw, Membership)
    if event and (event.type, event.state_key) == ("m.room.member", own_id):
        return event
    return None


def translate(room: str, event: RoomEvent, own_id: str) -> Message | Edit | Deletion | None:
    """Return what `event` means to the inbox, or `None` if nothing."""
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
        from_bot=content.is_automated,
        files=_files(content),
    )


def from_stranger(room: str, event: RoomEvent, own_id: str) -> Message:
    """Just enough for the inbox to log the id of someone who tries to reach the bot."""
    content = event.content
    mentioned = (content.mentions or _Mentions()).user_ids
    return Message(
        event.event_id,
        Place(room),
        event.sender,
        "",
        addressed=own_id in mentioned or own_id in content.body,
        from_bot=content.is_automated,
    )


def _own_pills(content: _Content, own_id: str) -> list[str]:
    """The names under which it links to us."""
    own_words = (content.formatted_body or "").rpartition("</mx-reply>")[2]
    pills = _PILL.findall(own_words)[:_MAX_PILLS]
    names = [html.unescape(name) for target, name in pills if unquote(target) == own_id]
    return [name for name in names if name]


def _body(content: _Content) -> str:
    if content.msgtype in _MEDIA and content.filename in (None, content.body):
        return ""  # It is the file's name, and no caption.
    return _QUOTED_REPLY.sub("", content.body)


def _mentions(content: _Content, own_id: str) -> bool:
    if content.mentions and own_id in content.mentions.user_ids:
        return True
    whole_id = rf"{re.escape(own_id)}(?![.-]?\w)"
    return bool(_own_pills(content, own_id) or re.search(whole_id, _body(content)))


def _text(content: _Content, own_id: str) -> str:
    """Without a mention of us at its start, unless the message would then be empty."""
    body = _body(content)
    for name in (own_id, *_own_pills(content, own_id)[:1]):
        before, found, after = body.partition(name)
        gap = _AFTER_NAME.match(after)
        if found and gap and not before.strip():
            return after[gap.end() :]
    return body


def _files(content: _Content) -> tuple[RemoteFile, ...]:
    if content.msgtype not in _MEDIA:
        return ()
    info, name = content.info or _Info(), content.filename or content.body
    return (RemoteFile(content.url or "", name, info.mimetype or "", info.size),)
