"""Frames as plain JSON values. Nothing here trusts a frame to have the shape that it should."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import msgspec

Frame: TypeAlias = dict[str, Any]

MAX_DEPTH = 128
"""Codex's own parser stops here too."""

UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)


def flaw(frame: Frame) -> str | None:
    """Why this object is no JSON-RPC frame, if it is none."""
    if "method" not in frame and "id" not in frame:
        return "a frame needs a `method` or an `id`"
    if not isinstance(frame.get("method", ""), str):
        return "a frame's `method` must be a string"
    if type(frame.get("id", 0)) not in (int, str):
        return "a frame's `id` must be an integer or a string"
    level: list[Any] = [frame]
    for _ in range(MAX_DEPTH):
        inside = (value for node in level for value in _members(node))
        level = [value for value in inside if isinstance(value, dict | list)]
        if not level:
            return None
    return f"a frame is nested more than {MAX_DEPTH} deep"


def _members(node: Frame | list[Any]) -> Iterable[Any]:
    if isinstance(node, dict):
        return node.values()
    return node


def decode(line: bytes) -> Frame | None:
    """The frame on this line, or `None` for a line that its receiver would skip."""
    try:
        frame = msgspec.json.decode(line, type=Frame)
    except UNREADABLE:
        return None
    if flaw(frame):
        return None
    return frame


def dig(value: Any, *keys: str) -> Any:
    """`value[keys[0]][keys[1]]...`, or `None` where there is no such member."""
    for key in keys:
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return value


def text_at(value: Any, *keys: str) -> str | None:
    found = dig(value, *keys)
    if isinstance(found, str):
        return found
    return None


def thread_of(frame: Frame) -> str | None:
    """The thread that a request or a notification is about."""
    return text_at(frame, "params", "threadId") or text_at(frame, "params", "thread", "id")


def is_request(frame: Frame) -> bool:
    return "method" in frame and "id" in frame
