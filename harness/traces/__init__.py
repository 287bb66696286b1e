"""Traces, for a program that has the extra `otel` and has set a tracer provider.

OpenTelemetry is first imported when a harness opens, so `import harness` does not pay for it.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import TYPE_CHECKING

from harness.queue.message import Message

if TYPE_CHECKING:
    from harness.traces.spans import FindArrival, Spans


@cache
def _has_extra() -> bool:
    try:
        import opentelemetry.trace  # noqa: F401
    except ImportError:
        return False
    return True


def _is_tracing() -> bool:
    if not _has_extra():
        return False
    from opentelemetry import trace

    provider = trace.get_tracer_provider()
    return not isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider)


def make_spans(find_arrival: "FindArrival") -> "Spans | None":
    """Return what turns a journal's events into spans, or `None` if nothing would record them."""
    if not _is_tracing():
        return None
    from harness.traces import spans

    return spans.Spans(find_arrival)


def in_current_trace(message: Message) -> Message:
    """Store the caller's trace context in the message, so that it survives a restart or a move."""
    if not _is_tracing():
        return message
    from harness.traces import spans

    return spans.with_current_parent(message)


def continuing(header: Callable[[str], list[str]]) -> AbstractContextManager[object]:
    """Continue the trace that a request names. `header` gives the values of one of its headers."""
    if not _is_tracing():
        return nullcontext()
    from harness.traces import spans

    return spans.continuing(header)
