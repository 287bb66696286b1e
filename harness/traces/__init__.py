"""Traces, for a program that has set up an OpenTelemetry SDK. Any other loads none of it."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from harness.queue.message import Message

if TYPE_CHECKING:
    from harness.traces.spans import FindArrival, Spans


def _has_sdk() -> bool:
    """Whoever sets one up has imported the API, so there is no need to import it to ask."""
    if not sys.modules.get("opentelemetry.trace"):
        return False
    from opentelemetry import trace

    provider = trace.get_tracer_provider()
    return not isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider)


def make_spans(find_arrival: "FindArrival") -> "Spans | None":
    if not _has_sdk():
        return None
    from harness.traces.spans import Spans

    return Spans(find_arrival)


def in_current_trace(message: Message) -> Message:
    """The caller's place in its trace is stored with the message, and so goes where that goes."""
    if not _has_sdk():
        return message
    from harness.traces import spans

    return spans.with_current_parent(message)


def continuing(header: Callable[[str], list[str]]) -> AbstractContextManager[object]:
    """Within the trace that a request names. `header` gives the values of one of its headers."""
    if not _has_sdk():
        return nullcontext()
    from harness.traces import spans

    return spans.continuing(header)
