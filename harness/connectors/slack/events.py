"""Translates Slack's events. A message from a room's history has the same form as a live one."""

import logging
import re
from typing import Any, Required, TypedDict

import msgspec

from harness.connectors.platform import Deletion, Edit, Incoming, Message, Place, Press, RemoteFile

_WRITTEN = (None, "file_share", "thread_broadcast", "me_message")
"""The subtypes that a person writes. The others tell of joins, topics, pins and the like."""

_TAG = re.compile(r"<([^<>|]+)(?:\|([^<>]*))?>")

log = logging.getLogger("midturn")


# All that is read of a message. Its `blocks` repeat the text, at up to thirty times the size.


class _File(TypedDict, total=False):
    id: Required[str]
    name: str | None
    mimetype: str | None
    size: int | None


class _Attachment(TypedDict, total=False):
    is_share: bool | None
    text: str | None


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
    if subtype in _WRITTEN and "user" in event:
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
    place = _place(payload["channel"]["id"], payload["message"])
    return Press(f"press-{action['action_ts']}", place, sender, action.get("value", ""))


def _message(room: str, event: Posted, own_id: str) -> Message:
    mentions_us = re.search(_mention(own_id), event.get("text", "")) is not None
    return Message(
        event["ts"],
        _place(room, event),
        event["user"],
        _text(event, own_id),
        direct=is_direct(room),
        addressed=mentions_us or event.get("parent_user_id") == own_id,
        from_bot=bool(event.get("bot_id")),
        forwarded=bool(_shared(event)),
        files=tuple(map(_file, event.get("files", ()))),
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
    return as_typed("\n\n".join(filter(None, [text, *_shared(message)])))


def _shared(message: Posted) -> list[str]:
    attachments = message.get("attachments", [])
    return [each.get("text") or "" for each in attachments if each.get("is_share")]


def _file(file: _File) -> RemoteFile:
    name = file.get("name") or "file"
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
