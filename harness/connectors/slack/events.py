"""Translates Slack's events. A message from a room's history has the same form as a live one."""

import re
from typing import Any

from harness.connectors.platform import Deletion, Edit, Incoming, Message, Place, Press, RemoteFile
from harness.connectors.slack.form import as_typed

_WRITTEN = (None, "file_share", "thread_broadcast", "me_message")
"""The subtypes that a person writes. The others tell of joins, topics, pins and the like."""


def is_direct(room: str) -> bool:
    return room.startswith("D")


def translate(room: str, event: dict[str, Any], own_id: str) -> Incoming | None:
    subtype, before = event.get("subtype"), event.get("previous_message") or {}
    if subtype in _WRITTEN and "user" in event:
        return _message(room, event, own_id)
    if subtype == "message_deleted":
        return Deletion(room, event["deleted_ts"], before.get("user", ""))
    if subtype != "message_changed":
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
    if payload.get("type") != "block_actions" or not payload.get("message"):
        return None
    action, sender = payload["actions"][0], payload["user"]["id"]
    place = _place(payload["channel"]["id"], payload["message"])
    return Press(f"press-{action['action_ts']}", place, sender, action.get("value", ""))


def _message(room: str, event: dict[str, Any], own_id: str) -> Message:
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


def _place(room: str, message: dict[str, Any]) -> Place:
    """A root gains a `thread_ts` with its first reply, but stays where it was written."""
    if message.get("thread_ts") == message["ts"]:
        return Place(room)
    return Place(room, message.get("thread_ts"))


def _mention(user: str) -> str:
    return rf"<@{user}(?:\|[^<>]*)?>"


def _text(message: dict[str, Any], own_id: str) -> str:
    written = message.get("text", "")
    text = re.sub(rf"\A\s*{_mention(own_id)}[,:]?\s*", "", written) or written
    return as_typed("\n\n".join(filter(None, [text, *_shared(message)])))


def _shared(message: dict[str, Any]) -> list[str]:
    return [each.get("text", "") for each in message.get("attachments", ()) if each.get("is_share")]


def _file(file: dict[str, Any]) -> RemoteFile:
    name = file.get("name") or "file"
    return RemoteFile(file["id"], name, file.get("mimetype", ""), file.get("size"))
