"""What people and the model wrote, as the attributes of a span. There is none unless asked for."""

import os
import re
from collections import deque

import msgspec
from opentelemetry.trace import Span

from harness.queue.text import clip

VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
MAX_CHARS = 4000
MAX_MESSAGES = 32


def is_asked_for() -> bool:
    return os.environ.get(VARIABLE, "").lower() in ("true", "span_only", "span_and_event")


def tool_name(name: str, *, asked_for: bool) -> str:
    """An ACP agent may know a tool by its title alone, and that can quote anything."""
    if asked_for or re.fullmatch(r"[\w.-]{1,128}", name):
        return clip(name, 128)
    return "tool"


class Texts:
    """Those of one span."""

    def __init__(self, span: Span, *, asked_for: bool) -> None:
        self._span = span
        self._asked_for = asked_for
        self._messages: dict[str, deque[dict[str, object]]] = {}

    def set(self, attribute: str, text: str | None) -> None:
        if self._asked_for and text:
            self._span.set_attribute(attribute, clip(text, MAX_CHARS))

    def add_input(self, text: str) -> None:
        self._add("gen_ai.input.messages", text, role="user")

    def add_output(self, text: str | None) -> None:
        self._add("gen_ai.output.messages", text, role="assistant", finish_reason="stop")

    def _add(self, attribute: str, text: str | None, **fields: str) -> None:
        if not (self._asked_for and text):
            return
        messages = self._messages.setdefault(attribute, deque(maxlen=MAX_MESSAGES))
        messages.append({**fields, "parts": [{"type": "text", "content": clip(text, MAX_CHARS)}]})
        self._span.set_attribute(attribute, msgspec.json.encode(list(messages)).decode())
