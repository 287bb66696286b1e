"""Frames as plain JSON values. Nothing here trusts a frame to have the shape that it should."""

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
        inside = (v for node in level for v in (node.values() if isinstance(node, dict) else node))
        if not (level := [value for value in inside if isinstance(value, dict | list)]):
            return None
    return f"a frame is nested more than {MAX_DEPTH} deep"


def decode(line: bytes) -> Frame | None:
    """The frame on this line, or `None` for a line that its receiver would skip."""
    try:
        frame = msgspec.json.decode(line, type=Frame)
    except UNREADABLE:
        return None
    return None if flaw(frame) else frame


def dig(value: Any, *keys: str) -> Any:
    """`value[keys[0]][keys[1]]...`, or `None` where there is no such member."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def text_at(value: Any, *keys: str) -> str | None:
    found = dig(value, *keys)
    return found if isinstance(found, str) else None


def thread_of(frame: Frame) -> str | None:
    """The thread that a request or a notification is about."""
    return text_at(frame, "params", "threadId") or text_at(frame, "params", "thread", "id")


def is_request(frame: Frame) -> bool:
    return "method" in frame and "id" in frame
