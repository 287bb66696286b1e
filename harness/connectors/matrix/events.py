"""Reads a room's events. Any member can send any JSON, so what has the wrong shape is no event."""

import html
import re
from dataclasses import replace
from urllib.parse import unquote

from msgspec import Raw, Struct, field

from harness.connectors.backlog import is_bare_command
from harness.connectors.platform import (
    REPLIED_TO,
    Deletion,
    Edit,
    Incoming,
    Message,
    Place,
    Quoted,
    Reaction,
    RemoteFile,
)
from harness.connectors.untrusted_json import decode

AUTOMATED = "org.matrix.msc1767.automated"
_MEDIA = ("m.image", "m.file", "m.audio", "m.video")
UNREADABLE = {
    "m.sticker": "a sticker",
    "m.poll.start": "a poll",
    "org.matrix.msc3381.poll.start": "a poll",
    "org.matrix.msc3672.beacon_info": "a live location",
}
"""The types of the events that people send, and that the bot can only say it has not read."""
_MAX_TAGS = 2000
_TAG = re.compile(r"<(/?)([a-zA-Z][\w-]{0,20}+)([^<>]*+)>")
_HREF = re.compile(r"""\bhref=(?:"([^"]*+)"|'([^']*+)')""")
_USER_LINKS = ("https://matrix.to/#/@", "https://matrix.to/#/%40", "matrix:u/")
_BLOCKS = ("p", "div", "blockquote", "li", "tr", "h1", "h2", "h3", "h4", "h5", "h6")
_QUOTED_REPLY = re.compile(r"\A> (?:\* )?<@.*\n(?:>.*\n)*\n?")
_MAX_PILLS = 100
_AFTER_NAME = re.compile(r"[:,]?\s++(?=\S)")
_PILL = re.compile(r'<a href="https://matrix\.to/#/([^"?]{1,800}+)[^"]{0,800}+">([^<]{1,300}+)</a>')


class _Target(Struct):
    event_id: str | None = None


class _Relation(_Target):
    rel_type: str | None = None
    key: str = ""
    is_falling_back: bool = False
    in_reply_to: _Target = field(name="m.in_reply_to", default_factory=_Target)


class _Mentions(Struct):
    user_ids: list[str] = []
    room: bool = False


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
    geo_uri: str | None = None
    automated: bool = field(name=AUTOMATED, default=False)
    relation: _Relation | None = field(name="m.relates_to", default=None)
    mentions: _Mentions | None = field(name="m.mentions", default=None)
    new_content: "_Content | None" = field(name="m.new_content", default=None)

    @property
    def is_automated(self) -> bool:
        return self.msgtype == "m.notice" or self.automated


class _Replacement(Struct):
    content: _Content | None = None


class _Bundled(Struct):
    replacement: _Replacement | None = field(name="m.replace", default=None)


class _Aggregations(Struct):
    relations: _Bundled = field(name="m.relations", default_factory=_Bundled)


class RoomEvent(Struct):
    """The fields that are used of an event in a room's timeline."""

    type: str
    event_id: str
    sender: str
    content: _Content
    redacts: str | None = None
    origin_server_ts: int = 0
    unsigned: _Aggregations = field(default_factory=_Aggregations)

    @property
    def latest_content(self) -> _Content:
        """What it reads after its last edit. The homeserver checks who made that."""
        edit = self.unsigned.relations.replacement
        return (edit and edit.content and edit.content.new_content) or self.content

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


def translate(room: str, event: RoomEvent, own_id: str) -> Incoming | None:
    """Return what `event` means to the inbox, or `None` if nothing."""
    content, relation = event.content, event.content.relation or _Relation()
    if event.type == "m.room.redaction":
        return Deletion(room, event.redacts or content.redacts or "", event.sender)
    if event.type == "m.reaction" and relation.rel_type == "m.annotation":
        return Reaction(event.event_id, room, relation.event_id or "", event.sender, relation.key)
    # A message that was deleted before we saw it has no content left.
    if not (event.type in UNREADABLE or (event.type == "m.room.message" and content.msgtype)):
        return None
    if relation.rel_type == "m.replace":
        if content.new_content is None:
            return None
        return Edit(room, relation.event_id or "", event.sender, _text(content.new_content, own_id))
    if relation.rel_type not in (None, "m.thread"):
        return None  # No thread can start from it, so it could not be answered.
    message = replace(envelope(room, event, own_id), addressed=_mentions(content, own_id))
    if event.type in UNREADABLE:
        return replace(message, unread=(UNREADABLE[event.type],))
    content = event.latest_content
    others = _others(event.content, {own_id, event.sender})
    return replace(message, text=_text(content, own_id), files=_files(content), mentions=others)


def envelope(room: str, event: RoomEvent, own_id: str) -> Message:
    """Return who wrote where, and whether to the bot, without reading the content."""
    content, relation = event.content, event.content.relation or _Relation()
    mentioned = (content.mentions or _Mentions()).user_ids
    return Message(
        event.event_id,
        Place(room, relation.event_id if relation.rel_type == "m.thread" else None),
        event.sender,
        "",
        addressed=own_id in mentioned or own_id in content.body,
        from_bot=content.is_automated,
        replies_to=event.replies_to,
        sent_at=event.origin_server_ts / 1000,
    )


def as_quoted(event: RoomEvent, sender_name: str | None) -> Quoted:
    """Return `event` as what another message replies to."""
    content = event.latest_content
    text, files = _marked_body(content), _files(content)
    if event.type in UNREADABLE or not (text or files):
        text = f"[{UNREADABLE.get(event.type, 'a deleted or unknown message')}, not read]"
    return Quoted(REPLIED_TO, text, event.sender, sender_name, files)


def _others(content: _Content, but: set[str]) -> tuple[str, ...]:
    """Return whom it mentions. Older clients show that only by links."""
    if content.mentions:
        users = content.mentions.user_ids[:_MAX_PILLS] + ["room"] * content.mentions.room
    else:
        users = [user for user, _ in _pills(content) if user.startswith("@")]
    return tuple(dict.fromkeys(user for user in users if user not in but))


def _own_html(content: _Content) -> str:
    return (content.formatted_body or "").rpartition("</mx-reply>")[2]


def _pills(content: _Content) -> list[tuple[str, str]]:
    pills = _PILL.findall(_own_html(content))[:_MAX_PILLS]
    return [(unquote(target), html.unescape(name)) for target, name in pills]


def _own_pills(content: _Content, own_id: str) -> list[str]:
    """The names under which it links to us."""
    return [name for user, name in _pills(content) if user == own_id and name]


def _body(content: _Content) -> str:
    if content.msgtype in _MEDIA and content.filename in (None, content.body):
        return ""  # It is the file's name, and no caption.
    return " ".join(filter(None, [_QUOTED_REPLY.sub("", content.body), content.geo_uri]))


def _marked_body(content: _Content) -> str:
    """Many clients write Markdown in `body`. Others have links and code only in the HTML."""
    body, source = _body(content), _own_html(content)
    lacks_code = ("<code" in source or "<pre" in source) and "`" not in body
    if not (body and (lacks_code or "href=" in source)):
        return body
    text, addresses = _from_html(source)
    if not lacks_code and all(address in body for address in addresses):
        return body
    if source.count("<") > _MAX_TAGS:
        return "\n".join([body, *addresses])
    return text


def _from_html(source: str) -> tuple[str, list[str]]:
    """Return the text with its links and code as Markdown, and the addresses of those links."""
    addresses: list[str] = []
    link_end, in_pre = "", False

    def mark(tag: re.Match[str]) -> str:
        nonlocal link_end, in_pre
        is_end, name = bool(tag[1]), tag[2].lower()
        if name == "a" and is_end:
            end, link_end = link_end, ""
            return end
        if name == "a" and (href := _HREF.search(tag[3])):
            address = href[1] or href[2] or ""
            if not address.startswith(_USER_LINKS):
                addresses.append(html.unescape(address))
                link_end = f"]({address})"
                return "["
        if name == "pre":
            in_pre = not is_end
            return "\n```\n"
        if name == "code" and not in_pre:
            return "`"
        if name == "br" or (is_end and name in _BLOCKS):
            return "\n"
        if is_end:
            return " | " if name in ("td", "th") else ""
        return {"li": "- ", "blockquote": "> "}.get(name, "")

    return html.unescape(_TAG.sub(mark, source, _MAX_TAGS)).strip(), addresses


def _mentions(content: _Content, own_id: str) -> bool:
    if content.mentions and own_id in content.mentions.user_ids:
        return True
    whole_id = rf"{re.escape(own_id)}(?![.-]?\w)"
    return bool(_own_pills(content, own_id) or re.search(whole_id, _body(content)))


def _text(content: _Content, own_id: str) -> str:
    plain = _without_mention(_body(content), content, own_id)
    # A command that was copied from one of our posts is still marked as code.
    if is_bare_command(plain):
        return plain
    return _without_mention(_marked_body(content), content, own_id)


def _without_mention(body: str, content: _Content, own_id: str) -> str:
    """Without a mention of us at its start, unless the message would then be empty."""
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
