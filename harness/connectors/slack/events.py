"""Translates Slack's events. A message from a room's history has the same form as a live one."""

import logging
import re
from collections.abc import Iterable
from typing import Any, Required, TypedDict

import msgspec

from harness.connectors.platform import (
    FORWARDED,
    Deletion,
    Edit,
    Incoming,
    Message,
    Place,
    Press,
    Quoted,
    RemoteFile,
)

_WRITTEN = (None, "file_share", "thread_broadcast", "me_message", "bot_message")
"""The subtypes that someone writes. The others tell of joins, topics, pins and the like."""
_LIMIT = 4000
"""Clients cut a longer text there, or at a break before it."""
_GONE = ("tombstone", "hidden_by_limit")
_MAX_DEPTH = 10
NAMELESS = "file"
"""The name of a file whose event has only its id."""

_MENTIONED = re.compile(r"<(?:@|!(?=here|channel|everyone|subteam))([^<>|]++)[^<>]*>")
_TAG = re.compile(r"<([^<>|]+)(?:\|([^<>]*))?>")

log = logging.getLogger("midturn")


# All that is read of a message. A block's `elements` repeat the text, at thirty times the size.


class _File(TypedDict, total=False):
    id: Required[str]
    name: str | None
    mimetype: str | None
    size: int | None
    mode: str | None
    is_external: bool | None
    external_url: str | None
    url_private: str | None


class _Block(TypedDict, total=False):
    rows: Any
    text: Any
    fields: Any


class _Field(TypedDict, total=False):
    title: str | None
    value: str | None


class _Attachment(TypedDict, total=False):
    is_share: bool | None
    is_msg_unfurl: bool | None
    author_id: str | None
    author_name: str | None
    pretext: str | None
    title: str | None
    title_link: str | None
    text: str | None
    fallback: str | None
    fields: list[_Field] | None
    blocks: list[_Block] | None
    files: list[_File] | None


class _BotProfile(TypedDict, total=False):
    name: str | None


class Posted(TypedDict, total=False):
    """The fields that are used of a message."""

    ts: Required[str]
    subtype: str | None
    user: str
    bot_id: str | None
    text: str
    thread_ts: str | None
    parent_user_id: str | None
    latest_reply: str
    files: list[_File]
    attachments: list[_Attachment]
    blocks: list[_Block] | None
    username: str | None
    bot_profile: _BotProfile | None
    metadata: Any


class Event(Posted, total=False):
    """A message, or a change to one."""

    hidden: bool
    deleted_ts: str
    message: Posted
    previous_message: Posted | None


def parse(raw: dict[str, Any]) -> Event | None:
    """Return the event, or log it and return `None` if its shape is unknown."""
    try:
        return msgspec.convert(raw, Event)
    except msgspec.ValidationError as error:
        log.warning("slack: skipped message %.40r: %s", raw.get("ts"), error)
        return None


def is_direct(room: str) -> bool:
    return room.startswith("D")


def translate(room: str, event: Event, own_id: str) -> Incoming | None:
    """Return what `event` means to the inbox, or `None` if nothing."""
    subtype, before = event.get("subtype"), event.get("previous_message") or Posted(ts="")
    if subtype in _WRITTEN and (event.get("user") or event.get("bot_id")):
        return _message(room, event, own_id)
    if subtype == "message_deleted" and "deleted_ts" in event:
        return Deletion(room, event["deleted_ts"], before.get("user", ""))
    if subtype != "message_changed" or "message" not in event:
        return None
    now = event["message"]
    # The root of a thread is not deleted, but replaced.
    if now.get("subtype") == "tombstone":
        return Deletion(room, now["ts"], before.get("user", ""))
    # A new reply and a link's preview count as changes too.
    if now.get("text") == before.get("text"):
        return None
    return Edit(room, now["ts"], now.get("user", ""), _text(now, own_id))


def press_of(payload: dict[str, Any]) -> Press | None:
    """Return the button press that `payload` reports, if it reports one."""
    if payload.get("type") != "block_actions" or not payload.get("message"):
        return None
    action, sender = payload["actions"][0], payload["user"]["id"]
    place, post = _place(payload["channel"]["id"], payload["message"]), payload["message"]["ts"]
    return Press(f"press-{action['action_ts']}", place, sender, action.get("value", ""), post)


def _message(room: str, event: Posted, own_id: str) -> Message:
    written, files = event.get("text", ""), event.get("files", [])
    mentioned = dict.fromkeys(_MENTIONED.findall(written))
    others = tuple(user for user in mentioned if user != own_id)
    # Every message in a thread has the root's author as its parent, also one for someone else.
    replies_to_us = event.get("parent_user_id") == own_id and not others
    return Message(
        event["ts"],
        _place(room, event),
        event.get("user") or event.get("bot_id") or "",
        _text(event, own_id),
        direct=is_direct(room),
        addressed=own_id in mentioned or replies_to_us,
        from_bot=bool(event.get("bot_id")),
        files=_files(files),
        sender_name=event.get("username") or (event.get("bot_profile") or {}).get("name"),
        quotes=tuple(_forward(each) for each in event.get("attachments", ()) if _is_forward(each)),
        mentions=others,
        unread=tuple("a file that is gone" for each in files if each.get("mode") in _GONE),
        joint="\n" if len(written) >= _LIMIT // 2 else None,
        sent_at=float(event["ts"]),
    )


def _place(room: str, message: Posted) -> Place:
    """A root gains a `thread_ts` with its first reply, but stays where it was written."""
    if message.get("thread_ts") == message["ts"]:
        return Place(room)
    return Place(room, message.get("thread_ts"))


def _mention(user: str) -> str:
    return rf"<@{user}(?:\|[^<>]*)?>"


def _text(message: Posted, own_id: str) -> str:
    written = message.get("text", "")
    text = re.sub(rf"\A\s*{_mention(own_id)}[,:]?\s*", "", written) or written
    attachments = [each for each in message.get("attachments", ()) if not _is_forward(each)]
    blocks = message.get("blocks") or []
    # An app's alert may have all its words in these. A person's are previews of links.
    if message.get("bot_id"):
        more = [*_block_texts(blocks), *map(_attachment_text, attachments)]
    else:
        more = _tables([*blocks, *(b for each in attachments for b in each.get("blocks") or ())])
    # A link to Google Drive and the like is listed as a file too, which Slack does not have.
    external = filter(_is_external, message.get("files", ()))
    links = [each.get("external_url") or each.get("url_private") or "" for each in external]
    text = as_typed(text)
    return _joined([text, *(each for each in (*more, *links) if each not in text)], "\n\n")


def _joined(texts: Iterable[str | None], between: str = "\n") -> str:
    return between.join(filter(None, texts))


def _is_forward(attachment: _Attachment) -> bool:
    return bool(attachment.get("is_share") or attachment.get("is_msg_unfurl"))


def _forward(shared: _Attachment) -> Quoted:
    author = shared.get("author_id"), shared.get("author_name")
    return Quoted(FORWARDED, _attachment_text(shared), *author, _files(shared.get("files") or ()))


def _attachment_text(attachment: _Attachment) -> str:
    lines = [attachment.get("pretext"), attachment.get("title"), attachment.get("title_link")]
    lines.append(attachment.get("text"))
    for field in attachment.get("fields") or ():
        lines.append(_joined([field.get("title"), field.get("value")], ": "))
    text = _joined([as_typed(_joined(lines)), *_block_texts(attachment.get("blocks") or [])])
    return text or as_typed(attachment.get("fallback") or "")


def _block_texts(blocks: list[_Block]) -> list[str]:
    texts = [_leaves([each.get("text"), each.get("fields")], between="\n") for each in blocks]
    return [*map(as_typed, texts), *_tables(blocks)]


def _tables(blocks: list[_Block]) -> list[str]:
    return [
        "\n".join(_row(cells) for cells in each["rows"] if isinstance(cells, list))
        for each in blocks
        if isinstance(each.get("rows"), list)
    ]


def _row(cells: list[object]) -> str:
    return " | ".join(" ".join(_leaves(cell).split()) for cell in cells)


def _leaves(node: object, depth: int = 0, between: str = "") -> str:
    """Return the words of a text object, or of rich text."""
    if isinstance(node, list) and depth < _MAX_DEPTH:
        return _joined((_leaves(each, depth + 1, between) for each in node), between)
    if not isinstance(node, dict):
        return ""
    match node.get("type"):
        case "link" if node.get("text"):
            return f"{node['text']} ({node.get('url')})"
        case "link":
            return str(node.get("url"))
        case "user":
            return f"@{node.get('user_id')}"
        case "channel":
            return f"#{node.get('channel_id')}"
        case "emoji":
            return f":{node.get('name')}:"
    return str(node.get("text", node.get("value", ""))) + _leaves(node.get("elements"), depth)


def _is_external(file: _File) -> bool:
    return bool(file.get("mode") == "external" or file.get("is_external"))


def _files(files: Iterable[_File]) -> tuple[RemoteFile, ...]:
    return tuple(
        remote_file(each) for each in files if not (_is_external(each) or each.get("mode") in _GONE)
    )


def remote_file(file: _File) -> RemoteFile:
    name = file.get("name") or NAMELESS
    return RemoteFile(file["id"], name, file.get("mimetype") or "", file.get("size"))


def as_typed(text: str) -> str:
    """Undoes what Slack makes of mentions, links and the three characters that it escapes."""
    return _TAG.sub(_untag, text).replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")


def _untag(tag: re.Match[str]) -> str:
    target, label = tag[1], tag[2]
    if target.startswith(("@", "#")):
        return target[0] + (label or target[1:])
    if target.startswith("!"):
        return label or f"@{target[1:]}"
    if not label:
        return target
    if target in (label, f"http://{label}", f"https://{label}", f"mailto:{label}"):
        return label
    return f"{label} ({target})"
