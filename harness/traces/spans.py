"""Makes spans of the events, once they are stored, and dates them by the events' own times.

A message's span is begun only when a run takes it or it has its outcome, and is dated back to its
arrival. So a message that waits through a restart, or moves to another host, has one whole span.
"""

import logging
import os
import re
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeAlias

import msgspec
from msgspec.structs import replace
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from harness import events
from harness.queue.message import Message
from harness.queue.model import State
from harness.queue.text import clip

# Not the program's own propagators: what is stored must be readable by the next process.
_W3C = TraceContextTextMapPropagator()

CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
MAX_CHARS = 4000
MAX_MESSAGES = 32

Key: TypeAlias = tuple[str, str]
"""A session, and the id of a message or a run."""
FindArrival: TypeAlias = Callable[[Key], tuple[Message, events.ReceiptChanged] | None]
"""Gives a message whose outcome has not been published, and its first receipt."""

_LOST = (State.FAILED, State.REJECTED, State.DROPPED)

log = logging.getLogger("midturn")


def with_current_parent(message: Message) -> Message:
    """Store the current trace context in `message`."""
    headers: dict[str, str] = {}
    _W3C.inject(headers)
    return replace(message, trace=tuple(headers.items()))


def _parent_of(message: Message) -> Context:
    return _W3C.extract(dict(message.trace), Context())


def continuing(header: Callable[[str], list[str]]) -> AbstractContextManager[object]:
    """Make the span that a request's headers name the current one."""
    headers = {name: header(name) for name in _W3C.fields if header(name)}
    remote = trace.get_current_span(_W3C.extract(headers, Context()))
    named, current = remote.get_span_context(), trace.get_current_span().get_span_context()
    # A middleware may have begun a span for this request, and that is the nearer parent.
    if not named.is_valid or named.trace_id == current.trace_id:
        return nullcontext()
    return _use_span(remote)


def _use_span(span: trace.Span) -> AbstractContextManager[object]:
    """An exception stays out of the span, since it can quote what people wrote."""
    return trace.use_span(span, record_exception=False, set_status_on_exception=False)


def _captures_content() -> bool:
    return os.environ.get(CONTENT_VARIABLE, "").lower() in ("true", "span_only", "span_and_event")


def _tool_name(name: str, *, with_text: bool) -> str:
    """An ACP agent may know a tool by its title alone, and that can quote anything."""
    if with_text or re.fullmatch(r"[\w.-]{1,128}", name):
        return clip(name, 128)
    return "tool"


class _Content:
    """What people and the model wrote, as one span's attributes. None is set unless `with_text`."""

    def __init__(self, span: trace.Span, *, with_text: bool) -> None:
        self._span = span
        self._with_text = with_text
        self._messages: dict[str, deque[dict[str, object]]] = {}

    def set(self, attribute: str, text: str | None) -> None:
        if self._with_text and text:
            self._span.set_attribute(attribute, clip(text, MAX_CHARS))

    def add_input(self, text: str) -> None:
        self._add("gen_ai.input.messages", text, role="user")

    def add_output(self, text: str | None) -> None:
        self._add("gen_ai.output.messages", text, role="assistant", finish_reason="stop")

    def _add(self, attribute: str, text: str | None, **fields: str) -> None:
        if not (self._with_text and text):
            return
        messages = self._messages.setdefault(attribute, deque(maxlen=MAX_MESSAGES))
        messages.append({**fields, "parts": [{"type": "text", "content": clip(text, MAX_CHARS)}]})
        self._span.set_attribute(attribute, msgspec.json.encode(list(messages)).decode())


class _OpenSpan:
    def __init__(self, span: trace.Span, *, with_text: bool) -> None:
        self.span = span
        self.content = _Content(span, with_text=with_text)
        self.as_parent = trace.set_span_in_context(span, Context())

    def set(self, attributes: dict[str, str | bool | None]) -> None:
        self.span.set_attributes({name: value for name, value in attributes.items() if value})

    def end(self, at: float | None, error: str | None = None) -> None:
        if error:
            self.span.set_attribute("error.type", error)
            self.span.set_status(StatusCode.ERROR)
        self.span.end(_nanoseconds(at))


class _Run:
    def __init__(self, started: events.RunStarted, provider_name: str) -> None:
        self.started = started
        self.provider_name = provider_name
        self.open: _OpenSpan | None = None
        """Begun by the next event, which is the delivery that opens the run if it has one."""
        self.tools: dict[str, tuple[str, _OpenSpan]] = {}
        """By call: the tool's name and span."""
        self.unsettled: set[str] = set()
        """The messages that are linked to it, and could be again."""
        self.tokens: Counter[str] = Counter()


class Spans:
    """Keeps the open spans of messages, runs and tools. `find_arrival` looks up a message."""

    def __init__(self, find_arrival: FindArrival) -> None:
        self._tracer = trace.get_tracer("midturn")
        self._with_text = _captures_content()
        self._find_arrival = find_arrival
        self._messages: dict[Key, _OpenSpan] = {}
        self._runs: dict[Key, _Run] = {}
        self._providers: dict[Key, str] = {}
        """For the runs whose `run.started` is not stored yet."""

    def expect_run(self, session: str, run_id: str, provider_name: str) -> None:
        """Note a new run's `gen_ai.provider.name`, which none of its events holds."""
        self._providers[session, run_id] = provider_name

    def note(self, event: events.Event) -> None:
        """Start, update or end the spans that `event` concerns. It never raises."""
        with _contained():
            key = event.session, event.run or ""
            run = self._runs.get(key)
            if isinstance(event, events.ReceiptChanged):
                self._note_receipt(event, run)
            elif isinstance(event, events.RunStarted):
                self._runs[key] = _Run(event, self._providers.pop(key, "unknown"))
            elif run:
                if isinstance(event, events.RunEnded):
                    del self._runs[key]
                self._note_in_run(event, run)

    def within(
        self, session: str, run_id: str, tool: str | None = None
    ) -> AbstractContextManager[object]:
        """Makes the run's span the current one, or the tool's if it has just one call open."""
        run = self._runs.get((session, run_id))
        if run:
            with _contained():
                calls = [call for name, call in run.tools.values() if name == tool]
                if len(calls) == 1:
                    return _use_span(calls[0].span)
                return _use_span(self._of_run(run).span)
        return nullcontext()

    def leave(self, sessions: Collection[str] | None = None) -> None:
        """End what is open of these sessions, or of all. Their next owner goes on with them."""
        for key in list(self._providers):
            if sessions is None or key[0] in sessions:
                del self._providers[key]
        left: list[_OpenSpan | None] = []
        for key in list(self._runs):
            if sessions is None or key[0] in sessions:
                run = self._runs.pop(key)
                left += [*(call for _, call in run.tools.values()), run.open]
        for key in list(self._messages):
            if sessions is None or key[0] in sessions:
                left.append(self._messages.pop(key))
        for each in filter(None, left):
            with _contained():
                each.set({"midturn.unfinished": True})
                each.end(None)

    def _note_receipt(self, receipt: events.ReceiptChanged, run: _Run | None) -> None:
        key = receipt.session, receipt.id
        if run and receipt.state is not State.QUEUED:
            self._link(key, run)
        if not receipt.state.final:
            return
        message = self._of_message(key)
        del self._messages[key]
        if run:
            run.unsettled.discard(receipt.id)
        message.set(
            {
                "midturn.message.state": receipt.state.value,
                "midturn.message.via": receipt.via and receipt.via.value,
                "midturn.message.fallback": receipt.fallback and receipt.fallback.value,
                "midturn.message.code": receipt.code,
                "midturn.message.redelivered": receipt.redelivered,
            }
        )
        message.content.add_output(receipt.reply)
        message.content.set("midturn.reason", receipt.reason)
        error = None
        if receipt.state in _LOST:
            error = receipt.code or receipt.state.value
        message.end(receipt.at, error)

    def _note_in_run(self, event: events.Event, run: _Run) -> None:
        if isinstance(event, events.DeliveryMade):
            for message_id in event.messages:
                self._link((event.session, message_id), run)
        agent = self._of_run(run)
        match event:
            case events.ToolStarted():
                self._of_tool(event, run)
            case events.ToolEnded():
                self._end_tool(event, run)
            case events.Reply():
                agent.content.add_output(event.text)
            case events.Usage():
                if not run.tokens:  # A later one may be a subagent's.
                    agent.set({"gen_ai.request.model": event.model})
                run.tokens["gen_ai.usage.input_tokens"] += event.input_tokens
                run.tokens["gen_ai.usage.cache_read.input_tokens"] += event.cached_input_tokens
                run.tokens["gen_ai.usage.output_tokens"] += event.output_tokens
                agent.span.set_attributes(run.tokens)
            case events.RunEnded():
                agent.set({"midturn.run.status": event.status})
                agent.content.set("midturn.reason", event.reason)
                agent.end(event.at, "run_failed" if event.status == "failed" else None)

    def _link(self, key: Key, run: _Run) -> None:
        found = self._find_arrival(key)
        # The summary of what the cap removed is nobody's message.
        if found is None or key[1] in run.unsettled:
            return
        run.unsettled.add(key[1])
        message = self._of_message(key)
        agent = self._of_run(run, message)
        message.span.add_link(agent.span.get_span_context())
        agent.span.add_link(message.span.get_span_context())
        agent.content.add_input(found[0].text)

    def _end_tool(self, event: events.ToolEnded, run: _Run) -> None:
        call = self._of_tool(event, run)
        del run.tools[event.call]
        call.set({"midturn.tool.status": event.status})
        call.content.set("gen_ai.tool.call.result", event.output)
        call.end(event.at, "tool_failed" if event.status == "failed" else None)

    # Each of these returns a span, and starts it first if it is not open yet.

    def _of_message(self, key: Key) -> _OpenSpan:
        if key not in self._messages:
            found = self._find_arrival(key)
            assert found
            message, arrival = found
            attributes = {
                "midturn.message.id": message.id,
                "midturn.message.kind": message.kind.value,
            }
            parent = _parent_of(message)
            begun = self._begin("message", SpanKind.CONSUMER, parent, arrival, attributes)
            begun.content.add_input(message.text)
            self._messages[key] = begun
        return self._messages[key]

    def _of_run(self, run: _Run, opener: _OpenSpan | None = None) -> _OpenSpan:
        if run.open is None:
            attributes = {
                "gen_ai.operation.name": "invoke_agent",
                "gen_ai.provider.name": run.provider_name,
                "midturn.run.id": run.started.run or "",
                "midturn.run.kind": run.started.kind.value,
            }
            parent = opener.as_parent if opener else Context()
            run.open = self._begin(
                "invoke_agent", SpanKind.INTERNAL, parent, run.started, attributes
            )
        return run.open

    def _of_tool(self, event: events.ToolStarted | events.ToolEnded, run: _Run) -> _OpenSpan:
        if event.call not in run.tools:
            tool = _tool_name(event.name, with_text=self._with_text)
            attributes = {
                "gen_ai.operation.name": "execute_tool",
                "gen_ai.tool.name": tool,
                "gen_ai.tool.call.id": event.call,
            }
            name, parent = f"execute_tool {tool}", self._of_run(run).as_parent
            begun = self._begin(name, SpanKind.INTERNAL, parent, event, attributes)
            run.tools[event.call] = event.name, begun
        call = run.tools[event.call][1]
        call.content.set("gen_ai.tool.call.arguments", event.detail)
        return call

    def _begin(
        self,
        name: str,
        kind: SpanKind,
        parent: Context,
        event: events.Event,
        attributes: dict[str, str],
    ) -> _OpenSpan:
        attributes["gen_ai.conversation.id"] = event.session
        span = self._tracer.start_span(
            name, parent, kind, attributes, start_time=_nanoseconds(event.at)
        )
        return _OpenSpan(span, with_text=self._with_text)


def _nanoseconds(at: float | None) -> int:
    return int((at or time.time()) * 1e9)


@contextmanager
def _contained() -> Iterator[None]:
    """The SDK and its sampler are the host's code, and run in the task that commits."""
    try:
        yield
    except Exception:
        log.exception("a span is lost")
