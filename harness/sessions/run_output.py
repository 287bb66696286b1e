"""What a run tells its session's subscribers: text, events and files.

All of it is checked here, before it can join a commit that other sessions share.
"""

import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar, get_args

import anyio
import msgspec
from msgspec.structs import replace

from harness import events
from harness.events import DiffUpdated, ToolEnded, ToolStarted
from harness.queue import facts
from harness.queue.model import Route
from harness.queue.text import MAX_OUTPUT_CHARS, clip, clip_output, encodable
from harness.queue.work import BackgroundCommand, Origin
from harness.runtimes.contract import MAX_ATTACHMENT_BYTES
from harness.sessions.journal import SessionJournal
from harness.workspaces.changes import MAX_FILES, changed_since

_Report = TypeVar("_Report")
_RUNTIME_EVENTS: list[type[events.Event]] = [
    kind for kind in get_args(events.Event) if kind is not events.ReceiptChanged
]
_MAX_OUTPUT_CHARS = 4000
_MAX_FINISHED = 200
_CHARS_AN_EDIT = 8 * 1024
"""What each change adds to the allowance. A diff within it is never held back."""
_TIMES_ITS_SIZE = 2
"""A diff is worth its size if those before it have gone over the allowance by no more than this."""


def storable_copy(
    report: object, kind: type[_Report], on_fault: Callable[[str], None]
) -> _Report | None:
    """Copy what a runtime has reported. If it cannot be stored, call `on_fault` and return None."""
    if kind is str and not isinstance(report, str):
        # JSON would make text of bytes, too.
        on_fault(f"the runtime reported {type(report).__name__} in place of text")
        return None
    try:
        return msgspec.json.decode(msgspec.json.encode(report), type=kind)
    except (msgspec.MsgspecError, UnicodeError, TypeError, RecursionError) as error:
        on_fault(encodable(f"the runtime reported something that cannot be stored: {error}"))
        return None


def storable_event(event: object, on_fault: Callable[[str], None]) -> events.Event | None:
    for kind in _RUNTIME_EVENTS:
        if isinstance(event, kind):
            return storable_copy(_clipped(event), kind, on_fault)
    on_fault(f"the runtime published {type(event).__name__}, which is no event of a runtime's")
    return None


def _clipped(event: events.Event) -> events.Event:
    if isinstance(event, events.Reply):
        return event
    for name in ("text", "diff", "detail", "output"):
        value = getattr(event, name, None)
        if isinstance(value, str) and len(value) > MAX_OUTPUT_CHARS:
            event = replace(event, **{name: clip_output(value)})
    return event


def spending(usage: events.Usage) -> facts.Spent:
    return facts.Spent(usage.input_tokens - usage.cached_input_tokens + usage.output_tokens)


class RunOutput:
    def __init__(
        self,
        run_id: str,
        origin: Origin,
        journal: SessionJournal,
        routes: Callable[[], tuple[Route, ...]],
        on_usage: Callable[[events.Usage], None],
        on_fault: Callable[[str], None],
    ) -> None:
        self.tools = ToolActivity()
        self.retry_reason: str | None = None
        self.last_commentary = ""
        self.is_answering = False
        """Whether the model's latest output was an answer, or text that may turn out to be one."""
        self.digest = 0
        """Of the run's replies, tool calls and diffs."""
        self._run_id = run_id
        self._origin = origin
        self._session = journal.key
        self._journal: SessionJournal | None = journal
        self._routes = routes
        self._on_usage = on_usage
        self._on_fault = on_fault
        self._told_of_retry = False
        self._diffs = Diffs()

    def close(self, left_running: Sequence[BackgroundCommand] = ()) -> None:
        """End the tools that are still open. Whatever is reported later is dropped."""
        for ended in self.tools.endings({command.id for command in left_running}):
            self.emit(ended)
        self.release_diff()
        self._journal = None

    def add_to_digest(self, text: str) -> None:
        self.digest = hash((self.digest, text))

    def release_diff(self) -> None:
        """Whoever reads a reply, or the run's end, has the diff as it stands then."""
        self._emit_diff(self._diffs.release())

    def _emit_diff(self, event: events.DiffUpdated | None) -> None:
        if event and self._journal is not None:
            self._journal.emit(event)

    def text(self, delta: str) -> None:
        self.is_answering = True
        if not str.isascii(delta):
            delta = encodable(delta)
        if self._journal is not None:
            self._journal.delta(events.TextDelta, self._session, self._run_id, delta)

    def reasoning(self, delta: str) -> None:
        if self._journal is not None:
            delta = encodable(delta)
            self._journal.delta(events.ReasoningDelta, self._session, self._run_id, delta)

    def emit(self, event: events.Event) -> None:
        checked = storable_event(event, self._on_fault)
        if self._journal is None or checked is None:
            return
        match checked:
            case events.DiffUpdated():
                self.add_to_digest(checked.diff)
                self._emit_diff(self._diffs.offer(checked))
                return
            case events.ToolStarted():
                self.add_to_digest(checked.name + checked.detail)
                self.is_answering = False
                self.tools.started(checked)
            case events.ToolEnded():
                self.tools.ended(checked)
            case events.Commentary():
                self.last_commentary, self.is_answering = checked.text, False
            case events.Notice():
                checked.routes = self._routes()
            case events.Usage():
                checked.sender = self._origin.sender
            case events.Reply():
                checked.messages, checked.routes = (), checked.routes or self._origin.routes
        self._journal.emit(checked)
        if isinstance(checked, events.Usage):
            self._on_usage(checked)

    def retrying(self, reason: str | None) -> None:
        self.retry_reason = reason and encodable(reason)
        if reason and not self._told_of_retry:
            self._told_of_retry = True
            text = f"The model does not answer, so the agent is trying again: {self.retry_reason}"
            self.emit(events.Notice(code="retrying", text=text))

    def attach(self, name: str, media_type: str, data: bytes) -> None:
        if len(data) > MAX_ATTACHMENT_BYTES:
            text = f"The agent made a file of over {MAX_ATTACHMENT_BYTES:,} bytes. It is not kept."
            self.emit(events.Notice(code="attachment_too_large", text=text))
            return
        event = events.Attachment(
            id=secrets.token_hex(8),
            name=name,
            media_type=media_type,
            size=len(data),
            routes=self._routes(),
        )
        checked = storable_copy(event, events.Attachment, self._on_fault)
        if checked and self._journal is not None:
            self._journal.attach(checked, memoryview(data).tobytes())


class ToolActivity:
    """What the tools of one run have done, for its end event and for the report of a stop."""

    def __init__(self) -> None:
        self.open: dict[str, ToolStarted] = {}
        self.finished: list[str] = []
        self.cancelled: list[str] = []
        self.edited_files: dict[str, None] = {}
        """Those that the runtime has reported, in order."""
        self._watched: tuple[Path, float] | None = None

    def watch(self, folder: Path) -> None:
        self._watched = folder, time.time()

    def started(self, event: ToolStarted) -> None:
        self.open[event.call] = event

    def ended(self, event: ToolEnded) -> None:
        self.open.pop(event.call, None)
        event.output = event.output[:_MAX_OUTPUT_CHARS]
        if event.status in ("completed", "failed") and len(self.finished) < _MAX_FINISHED:
            self.finished.append(describe_tool(event))
        if event.status == "cancelled" and len(self.cancelled) < _MAX_FINISHED:
            self.cancelled.append(describe_tool(event))
        if len(self.edited_files) < MAX_FILES:
            self.edited_files |= dict.fromkeys(event.changed_files)

    def endings(self, left_running: set[str]) -> list[ToolEnded]:
        """Make an end event for each tool that is still open. `left_running` has ids of calls."""
        endings = []
        for tool in self.open.values():
            status: events.ToolStatus = "cancelled"
            if tool.call in left_running:
                status = "left_running"
            endings.append(
                ToolEnded(call=tool.call, name=tool.name, detail=tool.detail, status=status)
            )
        return endings

    async def changed_files(self) -> tuple[str, ...]:
        found = []
        if self._watched:
            found = await anyio.to_thread.run_sync(changed_since, *self._watched)
        return tuple(dict.fromkeys([*self.edited_files, *sorted(found)]))


def describe_tool(tool: ToolStarted | ToolEnded) -> str:
    if not tool.detail:
        return clip(tool.name, 200)
    return clip(f"{tool.name}: {tool.detail}", 200)


class Diffs:
    """Chooses which of a run's diffs become events, so that their sum grows as the edits do.

    A runtime reports the run's whole diff after each edit, and all of those together grow with the
    square of their number. So a large one is held back until it is worth its size, or is the last.
    """

    def __init__(self) -> None:
        self._latest: str | None = None
        self._held: DiffUpdated | None = None
        self._allowance = 0

    def offer(self, event: DiffUpdated) -> DiffUpdated | None:
        """Return the event if it is to be published now, and else hold it back."""
        if event.diff == self._latest:
            return None
        self._latest, self._held = event.diff, event
        self._allowance += _CHARS_AN_EDIT
        size = len(event.diff)
        if size <= _CHARS_AN_EDIT or -self._allowance <= _TIMES_ITS_SIZE * size:
            return self.release()
        return None

    def release(self) -> DiffUpdated | None:
        """Return the latest diff, unless it has been published."""
        held, self._held = self._held, None
        if held:
            self._allowance -= len(held.diff)
        return held
