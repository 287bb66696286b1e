"""Frames as plain JSON values, and what a replay knows about the methods of Codex, ACP and Pi.

Nothing here trusts a frame to have the shape that it should. The three protocols share no method
name, so one set of tables serves them all.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import msgspec

from protocol.connection import OFF_RECORD

Frame: TypeAlias = dict[str, Any]

MAX_DEPTH = 128
"""Codex's own parser stops here too."""

UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)


def frame_problem(frame: Frame) -> str | None:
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
    if frame_problem(frame):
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


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Copy a JSON value, with `change` applied to each string but the keys."""
    if isinstance(value, dict):
        return {key: map_texts(member, change) for key, member in value.items()}
    if isinstance(value, list):
        return [map_texts(item, change) for item in value]
    if isinstance(value, str):
        return change(value)
    return value


def thread_of(frame: Frame) -> str | None:
    """The thread that a request or a notification is about."""
    return text_at(frame, "params", "threadId") or text_at(frame, "params", "thread", "id")


def is_request(frame: Frame) -> bool:
    return "method" in frame and "id" in frame


def is_off_record(frame: Frame) -> bool:
    """Whether it is a request about this machine alone, or the reply to one."""
    return str(frame.get("id")).startswith(OFF_RECORD)


REPEATED = frozenset({"thread/backgroundTerminals/clean", "session/cancel", "abort"})
"""Clients send these until they take effect. How often is chance, so a series counts once."""

WHAT_RUNS = frozenset({"thread/backgroundTerminals/list", "thread/list"})
"""Their replies say what is running, and so hold only for the moment at which they were asked."""

READ_ONLY = frozenset(
    {
        "account/rateLimits/read",
        "account/read",
        "config/read",
        "fs/readFile",
        "mcpServerStatus/list",
        "model/list",
        "skills/list",
        "thread/backgroundTerminals/list",
        "thread/goal/get",
        "thread/items/list",
        "thread/list",
        "thread/loaded/list",
        "thread/read",
        "thread/turns/list",
    }
)
"""Requests that change nothing, and of which the model learns nothing."""

STARTS = ("turn/start", "review/start", "thread/compact/start")
TURN_BEGAN = ("turn/started", "agent_start")
TURN_ENDED = ("turn/completed", "agent_settled")

PROCESS_START = "process/start"
PROCESS_EXITED = "process/exited"
"""A session's thread has these on ACP and Pi, where each session has processes of its own."""

DELIVERY_LABEL = re.compile(r"\[midturn delivery [0-9a-f]+\]")
"""ACP and Pi keep no id with a message, so Midturn puts one in its text."""

_ACP_TURN_METHODS = ("session/prompt", "_session/steering", "session/cancel")
_PI_TURN_METHODS = ("prompt", "steer", "abort", "compact")

_PIECES = (
    ("delta",),
    ("assistantMessageEvent", "delta"),
    ("update", "content", "text"),
    ("update", "_meta", "terminal_output_delta", "data"),
)


class Piece(NamedTuple):
    """A piece of a text that is streamed."""

    keys: tuple[str, ...]
    """Where in the frame it stands."""
    item: str
    """Empty for the message that ACP or Pi has open."""
    kind: str


def piece_in(frame: Frame) -> Piece | None:
    params = frame.get("params")
    kind = text_at(params, "update", "sessionUpdate") or text_at(
        params, "assistantMessageEvent", "type"
    )
    keys = next((keys for keys in _PIECES if text_at(params, *keys) is not None), None)
    if keys is None or "method" not in frame or kind == "user_message_chunk":
        return None
    item = text_at(params, "itemId") or text_at(params, "update", "toolCallId")
    return Piece(("params", *keys), item or "", kind or frame["method"])


def streams_ended_by(frame: Frame, method: str) -> tuple[str, ...] | None:
    """Which streams a server's frame ends: one item's, all of its thread's (`()`), or none."""
    item = text_at(frame, "params", "item", "id")
    if method == "item/completed" and item:
        return (item,)
    if text_at(frame, "params", "update", "sessionUpdate") in ("tool_call", "user_message_chunk"):
        return ("",)
    if method in (
        "turn/completed",
        "message_end",
        "session/prompt",
        "session/load",
        PROCESS_EXITED,
    ):
        return ()
    return None


def drives_turn(frame: Frame) -> bool:
    """These must come in their recorded order. Other requests of a thread may race with them."""
    method = frame.get("method", "")
    if method == "thread/goal/set":
        return text_at(frame, "params", "objective") is not None
    return method in _ACP_TURN_METHODS + _PI_TURN_METHODS or method.startswith(
        ("turn/", "review/", "thread/compact/")
    )


def texts_of(frame: Frame) -> Iterator[tuple[str, str]]:
    """Each field of a client's frame that holds messages, with its text."""
    for name in ("input", "prompt"):
        blocks = dig(frame, "params", name)
        if isinstance(blocks, list):
            for index, block in enumerate(blocks):
                if text_at(block, "text") is not None:
                    yield f"params.{name}[{index}].text", block["text"]
    for name in ("message", "objective", "target.instructions"):
        text = text_at(frame, "params", *name.split("."))
        if text is not None:
            yield f"params.{name}", text


def label_in(frame: Frame) -> str | None:
    """The delivery label that begins the first text. A later one was written by a user."""
    for _, text in texts_of(frame):
        found = DELIVERY_LABEL.match(text)
        return found and found[0]
    return None


ANY_LABEL = re.compile(r"\[midturn [^\[\]\n]*\]")
# Midturn joins subagents' results into one text, and so the previews of a full queue.
_BEFORE_JOINED = re.compile(r"(?<!\n)\n++(?=\[midturn (?:result|removed) )")


def messages_in(frame: Frame) -> list[str]:
    """Each message of a client's frame, without its labels."""
    found = (message for field, text in texts_of(frame) for message in split_messages(field, text))
    return [ANY_LABEL.sub("", message).strip() for message in found if message]


def split_messages(field: str, text: str) -> list[str]:
    parts = [DELIVERY_LABEL.sub("", text).removeprefix("\n")]
    if field == "params.message":  # Pi takes one text, in which a blank line parts two messages.
        parts = parts[0].split("\n\n")
    return [message for part in parts for message in _BEFORE_JOINED.split(part)]
