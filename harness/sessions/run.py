"""The harness's side of one run: it passes the runtime's facts to the session's state machine."""

import logging
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio
from anyio.abc import TaskGroup

from harness import events
from harness.errors import StoreError
from harness.queue.effects import StartRun
from harness.queue.entry import Kind
from harness.queue.model import Delivery, End, Ending, Fallback, RunKind
from harness.queue.text import clip
from harness.runtimes import Decision, InvalidDelivery, SteerRefused
from harness.runtimes.tools import Tool, ToolResult, execute
from harness.sessions.approvals import Approvals
from harness.sessions.journal import Journal
from harness.workspaces.changes import MAX_FILES, changed_since
from protocol.tasks import background, foreign_code

if TYPE_CHECKING:
    from harness.sessions.session import Session

_MAX_OUTPUT_CHARS = 4000
_MAX_FINISHED_TOOLS = 200
_FLUSH_WAIT_S = 10

log = logging.getLogger("midturn")
current_run: ContextVar["LiveRun | None"] = ContextVar("current_run", default=None)


def current_session() -> str | None:
    """Inside a tool or a hook, the session whose run called it."""
    run = current_run.get()
    return run.session if run else None


class _Transcript:
    def __init__(self, journal: Journal, session: str) -> None:
        self._journal = journal
        self._session = session

    async def load(self) -> list[bytes]:
        await self.flush()
        return self._journal.store.transcript(self._session)

    def append(self, *items: bytes) -> None:
        self._journal.write_transcript(self._session, items, replace=False)

    def replace(self, items: Sequence[bytes]) -> None:
        self._journal.write_transcript(self._session, items, replace=True)

    async def flush(self) -> None:
        await self._journal.flush()


class LiveRun:
    """Implements `harness.runtimes.Run`, which documents the runtime's half of these methods."""

    def __init__(self, owner: "Session", order: StartRun, lane: str) -> None:
        self.id = owner.hub.new_id()
        self.session = owner.key
        self.kind = order.kind
        self.input = order.opening.delivery if order.opening else None
        self.transcript = _Transcript(owner.hub.journal, owner.key)
        self.stopping = False
        self.unconfirmed = False
        """It was told to stop, and the runtime could not tell whether it did."""
        self.lane = lane
        self.sender, self.route = owner.record.starter, order.starter.route
        self.approvals = Approvals(self._announce_approval)
        self.open_tools: dict[str, events.ToolStarted] = {}
        self.finished_tools: list[str] = []
        self.edited_files: dict[str, None] = {}
        self.over = anyio.Event()
        self._owner = owner
        self._machine = owner.machine
        self._journal = owner.hub.journal
        self._stop = anyio.Event()
        self._stepped: anyio.Event | None = None
        self._send: Callable[[Delivery], Awaitable[None]] | None = None
        self._sending: anyio.CancelScope | None = None
        self._tasks: TaskGroup | None = None
        self._watched: tuple[Path, float] | None = None

    # For the session

    async def execute(self) -> None:
        current_run.set(self)
        try:
            async with background() as self._tasks:
                await self._journal.flush()
                if self.stopping and self.kind is not RunKind.RECOVER:
                    ending = Ending(End.INTERRUPTED)
                else:
                    with foreign_code():
                        ending = await self._owner.hub.runtime.run(self)
        except Exception as error:
            if not isinstance(error, StoreError):
                log.exception("the runtime raised during a run in session %r", self.session)
            ending = Ending(End.ABANDONED, f"the runtime raised {error!a}")
        self.approvals.settle_all("withdrawn")
        for tool in list(self.open_tools.values()):
            self.emit(
                events.ToolEnded(
                    call=tool.call, name=tool.name, detail=tool.detail, status="cancelled"
                )
            )
        self.unconfirmed = self.stopping and ending.status is End.ABANDONED
        self.over.set()
        self._owner.end_run(self, ending)

    def interrupt(self) -> None:
        self.stopping = True
        self._stop.set()
        self.approvals.settle_all("withdrawn")

    def push(self, delivery: Delivery) -> None:
        assert self._tasks
        if self._sending:
            self._sending.cancel()
        self._sending = anyio.CancelScope()
        self._tasks.start_soon(self._push, delivery, self._sending)

    def stepped(self) -> None:
        """The machine has moved."""
        if self._stepped:
            self._stepped.set()
            self._stepped = None
        if self.approvals.requests and self._machine.steer_pending:
            self.approvals.settle_all("skipped", yielding_only=True)

    async def changed_files(self) -> tuple[str, ...]:
        found = []
        if self._watched and (self.finished_tools or self.open_tools or self.stopping):
            found = await anyio.to_thread.run_sync(changed_since, *self._watched)
        return tuple(dict.fromkeys([*self.edited_files, *sorted(found)]))

    async def _push(self, delivery: Delivery, scope: anyio.CancelScope) -> None:
        assert self._send
        with scope:
            await self._journal.flush()
            try:
                if self.stopping:
                    raise SteerRefused(Fallback.TURN_ENDED)
                await self._send(delivery)
            except SteerRefused as refusal:
                self._tell(self._machine.refused, delivery.id, refusal.fallback)
            except InvalidDelivery as error:
                self._tell(self._machine.invalid, delivery.id, str(error))
            else:
                self._tell(self._machine.accepted, delivery.id)

    def _tell(self, fact: Callable[..., None], *arguments: object) -> None:
        if not self.over.is_set():
            fact(*arguments)
            self._owner.step()

    def _announce_approval(self, event: events.Event) -> None:
        self._owner.record.approvals = tuple(r.request_id for r in self.approvals.requests)
        self._owner.save()
        self.emit(event)

    # For the runtime

    @property
    def thread(self) -> str | None:
        return self._owner.record.thread

    async def wait_stopping(self) -> None:
        await self._stop.wait()

    async def bind(self, thread: str | None) -> None:
        self._owner.record.thread = thread
        self._owner.save()
        await self._journal.flush()

    def watch_files(self, folder: Path) -> None:
        self._watched = folder, time.time()

    def accept_steers(self, send: Callable[[Delivery], Awaitable[None]]) -> None:
        self._send = send
        self._tell(self._machine.steerable)

    async def take(self) -> Delivery | None:
        handover = self._machine.take()
        if handover is None:
            return None
        self._owner.announce(handover)
        self._owner.step()
        await self._journal.flush()
        return handover.delivery

    async def checkpoint(self) -> bool:
        if not self._machine.steer_pending:
            return False
        self._tell(self._machine.hurry)
        with anyio.move_on_after(_FLUSH_WAIT_S):
            while self._machine.steer_unsent and not self.stopping:
                self._stepped = self._stepped or anyio.Event()
                await self._stepped.wait()
        return True

    def pending(self) -> list[str]:
        return list(self._machine.flight.deliveries)

    def entered(self, delivery_id: str) -> None:
        self._tell(self._machine.entered, delivery_id)

    def missing(self, delivery_id: str) -> None:
        self._tell(self._machine.missing, delivery_id)

    def seen(self, only: Collection[str] | None = None) -> None:
        if self._machine.flight.has_news:
            self._tell(self._machine.seen, only)

    def answered(self, delivery_id: str) -> bool:
        entries = self._machine.flight.deliveries.get(delivery_id, ())
        return any(entry.reply is not None for entry in entries)

    def text(self, delta: str) -> None:
        self._journal.delta(events.TextDelta, self.session, self.id, delta)

    def reasoning(self, delta: str) -> None:
        self._journal.delta(events.ReasoningDelta, self.session, self.id, delta)

    def reply(self, text: str) -> None:
        if self.over.is_set():
            return
        messages = [entry.message for entry in self._machine.replied(text)]
        answered = (
            events.Answered(m.id, m.sender, m.route) for m in messages if m.kind is not Kind.SUMMARY
        )
        routes = dict.fromkeys(message.route for message in messages if message.route)
        self._owner.emit(events.Reply(text=text, messages=tuple(answered), routes=tuple(routes)))
        self._owner.step()

    def emit(self, event: events.Event) -> None:
        if self.over.is_set():
            return
        if isinstance(event, events.ToolStarted):
            self.open_tools[event.call] = event
        elif isinstance(event, events.ToolEnded):
            self.open_tools.pop(event.call, None)
            event.output = event.output[:_MAX_OUTPUT_CHARS]
            ran = event.status in ("completed", "failed")
            if ran and len(self.finished_tools) < _MAX_FINISHED_TOOLS:
                self.finished_tools.append(describe_tool(event))
            if len(self.edited_files) < MAX_FILES:
                self.edited_files |= dict.fromkeys(event.changed_files)
        self._owner.emit(event)
        self._journal.commit_soon()

    async def ask(
        self, request: events.ApprovalRequested, *, yield_to_steer: bool = False
    ) -> Decision:
        if self.stopping or self.over.is_set():
            return Decision("withdrawn")
        if yield_to_steer and await self.checkpoint():
            return Decision("skipped")
        request.sender, request.route = self.sender, self.route
        request.timeout_s = self._owner.hub.approval_timeout_s
        decision = await self.approvals.ask(request, yields=yield_to_steer)
        if decision.outcome == "skipped":
            await self.checkpoint()
        return decision

    async def invoke(self, tool: Tool, arguments: dict[str, Any]) -> ToolResult:
        token = current_run.set(self)
        try:
            return await execute(tool, arguments)
        finally:
            current_run.reset(token)


def describe_tool(tool: events.ToolStarted | events.ToolEnded) -> str:
    return clip(f"{tool.name}: {tool.detail}" if tool.detail else tool.name, 200)
