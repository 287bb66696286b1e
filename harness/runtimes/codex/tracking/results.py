"""What a tool was given and what it gave back, from the fields of its kind of item."""

import base64
from typing import Any

import msgspec

from harness.events import Notice
from harness.runtimes.facts import Attached
from protocol.messages import Item

_IMAGE_FORMATS = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif", b"RIFF": "webp"}
_MEDIA = {"inputImage": "image", "inputAudio": "audio"}


def detail_of(item: Item) -> str:
    if item.arguments is not None:
        return _as_json(item.arguments)
    if item.type == "webSearch" and not item.query and isinstance(item.action, dict):
        return str(item.action.get("url") or "")
    if item.type == "sleep" and item.duration_ms is not None:
        return f"{item.duration_ms} ms"
    named = item.command or item.query or item.path or item.prompt or item.revised_prompt
    return named or ", ".join(change.path for change in item.changes)


def output_of(item: Item) -> str:
    if isinstance(item.error, dict):
        return str(item.error.get("message", ""))
    if item.failure:
        return _as_json(item.failure)
    if item.type == "mcpToolCall" and isinstance(item.result, dict):
        text = _text_of(item.result.get("content"))
        structured = item.result.get("structuredContent")
        if not text and structured is not None:
            return _as_json(structured)
        return text
    if item.results:
        return _as_json(item.results)
    return item.aggregated_output or _text_of(item.content_items)


def image_of(item: Item) -> Attached | Notice:
    """From the item's own data. Its `savedPath` is never read: the model could put a link there."""
    try:
        data = base64.b64decode(item.result, validate=True)
    except (TypeError, ValueError):
        data = b""
    for start, name in _IMAGE_FORMATS.items():
        if data.startswith(start):
            return Attached(f"image.{name}", f"image/{name}", data)
    return Notice(code="image_missing", text="The model made an image, but Codex did not send it.")


def _text_of(parts: Any) -> str:
    if not isinstance(parts, list):
        return ""
    return "\n".join(_part_text(part) for part in parts if isinstance(part, dict))


def _part_text(part: dict[str, Any]) -> str:
    """Media are only named: their data would swamp the event."""
    if isinstance(part.get("resource"), dict):
        part = {"type": "resource", **part["resource"]}
    if "text" in part:
        return str(part["text"])
    kind = str(part.get("type"))
    return f"[{part.get('uri') or _MEDIA.get(kind, kind)}]"


def _as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()
