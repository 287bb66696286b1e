"""Carries a place in a trace from a request to a message, and from there to its span."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from msgspec.structs import replace
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from harness.queue.message import Message

# Not the program's own propagators: what is stored must be readable by the next process.
_W3C = TraceContextTextMapPropagator()


def with_current_parent(message: Message) -> Message:
    headers: dict[str, str] = {}
    _W3C.inject(headers)
    return replace(message, trace=tuple(headers.items()))


def parent_of(message: Message) -> Context:
    return _W3C.extract(dict(message.trace), Context())


def continuing(header: Callable[[str], list[str]]) -> AbstractContextManager[object]:
    headers = {name: header(name) for name in _W3C.fields if header(name)}
    remote = trace.get_current_span(_W3C.extract(headers, Context()))
    named, current = remote.get_span_context(), trace.get_current_span().get_span_context()
    # A middleware may have begun a span for this request, and that is the nearer parent.
    if not named.is_valid or named.trace_id == current.trace_id:
        return nullcontext()
    return current_in_block(remote)


def current_in_block(span: trace.Span) -> AbstractContextManager[object]:
    """An exception stays out of the span, since it can quote what people wrote."""
    return trace.use_span(span, record_exception=False, set_status_on_exception=False)
