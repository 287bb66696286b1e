"""One run, as its runtime sees it: what the runtime reports becomes facts for the session.

- A runtime is someone else's code. Whatever it raises, returns or reports fails this run at worst,
  so everything is checked here, before it can join a commit that other sessions share.
- A delivery is stored before the runtime gets it. Otherwise a crash could double it unnoticed.
- The session hears that the runtime has returned before anything else can happen. So no steer is
  begun for a run that is over, and what the runtime reports later is ignored.
"""

import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Collection
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import anyio
import msgspec
from anyio.abc import TaskGroup

from harness import events
from harness.errors import StoreError
from harness.outbox import log
from harness.queue import facts
from harness.queue.effects import Effect, Hand, StartRun
from harness.queue.message import Reason, routes_of
from harness.queue.model import Delivery, End, Ending, Fallback, Route, RunKind
from harness.queue.state import QueueState
from harness.queue.text import encodable
from harness.runtimes import Decision, InvalidDelivery, Runtime, SteerRefused
from harness.runtimes.host_calls import HostCalls
from harness.runtimes.tools import Tool, ToolResult, execute
from harness.sessions.approvals import Approvals
from harness.sessions.session_journal import SessionJournal
from harness.sessions.tool_activity import ToolActivity
from protocol.tasks import background, foreign_code

MAX_ATTACHMENT_BYTES = 20 * 1024 * 1024

_STEER_WAIT_S = 10

_Report = TypeVar("_Report")
_Send: TypeAlias = Callable[[Delivery], Awaitable[None]]

current_run: ContextVar["LiveRun | None"] = ContextVar("current_run", default=None)


def current_session() -> str | None:
    """Inside a tool or a hook, the session whose run called it."""
    run = current_run.get()
    if run is None:
        return None
    return run.session


class LiveRun:
    """Implements `harness.runtimes.Run`, which documents the runtime's half of these methods."""

    def __init__(
        self,
        order: StartRun,
        lane: str,
        queue: QueueState,
        apply: Callable[[facts.Fact], list[Effect]],
        journal: SessionJournal,
        approvals: Approvals,
        host_calls: HostCalls,
    ) -> None:
        self.id = secrets.token_hex(8)
        self.session = journal.key
        self.kind = order.kind
        self.input: Delivery | None = None
        self.transcript = journal.transcript()
        self.stopping = False
        self.lane = lane
        self.sender, self.route = journal.record.starter, order.starter.route
        self.tools = ToolActivity()
        self.unconfirmed: str | None = None
        """It was told to stop, and this may still go on."""
        self.retry_reason: str | None = None
        self.over = anyio.Event()
        self._queue = queue
        self._apply = apply
        self._journal = journal
        self._approvals = approvals
        self._host_calls = host_calls
        self._stop = anyio.Event()
        self._queue_moved: anyio.Event | None = None
        self._tasks: TaskGroup | None = None
        """Set while the runtime has the run."""
        self._send: _Send | None = None
        self._sending: anyio.CancelScope | None = None
        self._fault: str | None = None
        self._told_of_retry = False
        self._last_commentary = ""
        self._starter = order.starter
        self._given = set(queue.entries.delivered.deliveries)
        if order.opening:
            self.input = order.opening.delivery

    # For the session

    @property
    def routes(self) -> tuple[Route, ...]:
        """Of the messages that it has been given."""
        return routes_of([self._starter, *(e.message for e in self._queue.entries.delivered)])

    async def execute(self, runtime: Runtime) -> None:
        current_run.set(self)
        try:
            async with background() as self._tasks:
                ending = await self._call(runtime)
                self._approvals.withdraw_all()
                for cancellation in self.tools.cancellations():
                    self.emit(cancellation)
                self._tasks = None
                self._apply(facts.Returned(ending, time.time(), self._last_commentary))
            self._apply(facts.Ended())
        finally:
            self._tasks = None
            self.over.set()

    def interrupt(self) -> None:
        self.stopping = True
        self._stop.set()
        self._approvals.withdraw_all()

    def push(self, delivery: Delivery) -> None:
        assert self._tasks and self._send
        self._given.add(delivery.id)
        # The last steer has entered, or its lease has run out, and its sender may still wait.
        if self._sending:
            self._sending.cancel()
        self._sending = anyio.CancelScope()
        self._tasks.start_soon(self._push, self._send, delivery, self._sending)

    def queue_moved(self) -> None:
        if self._queue_moved:
            self._queue_moved.set()
            self._queue_moved = None

    async def _call(self, runtime: Runtime) -> Ending:
        try:
            await self._journal.flush()
            if self.stopping and self.kind is not RunKind.RECOVER:
                return Ending(End.INTERRUPTED)
            with foreign_code():
                ending = await runtime.run(self)
        except Exception as error:
            self._log_raised(error)
            return Ending(End.ABANDONED, f"the runtime raised {error!a}")
        if not (isinstance(ending, Ending) and ending.status in tuple(End)):
            return Ending(End.FAILED, f"the runtime returned {ending!a:.80}, not an Ending")
        if self._fault and ending.status == End.COMPLETED:
            return Ending(End.FAILED, self._fault)
        resume_at = ending.resume_at and self._checked(ending.resume_at, float)
        return Ending(End(ending.status), encodable(str(ending.reason)), resume_at)

    async def _push(self, send: _Send, delivery: Delivery, scope: anyio.CancelScope) -> None:
        with scope:
            try:
                await self._journal.flush()
                if self.stopping or self._tasks is None:
                    raise SteerRefused(Fallback.TURN_ENDED)
                with foreign_code():
                    await send(delivery)
            except SteerRefused as refusal:
                fallback = self._checked(refusal.fallback, Fallback) or Fallback.REFUSED
                self._tell(facts.Refused(delivery.id, fallback))
            except InvalidDelivery as error:
                self._tell(facts.Invalid(delivery.id, encodable(str(error))))
            except Exception as error:
                self._log_raised(error)
                self._fail(f"the runtime raised {error!a}")
            else:
                self._tell(facts.Accepted(delivery.id))

    def _tell(self, fact: facts.Fact) -> list[Effect]:
        if self._tasks is None:
            return []
        return self._apply(fact)

    def _checked(self, report: object, kind: type[_Report]) -> _Report | None:
        """A copy that can be stored and read back. Otherwise `None`, and the run fails."""
        try:
            return msgspec.json.decode(msgspec.json.encode(report), type=kind)
        except (msgspec.MsgspecError, UnicodeError, TypeError, RecursionError) as error:
            self._fail(encodable(f"the runtime reported something that cannot be stored: {error}"))
            return None

    def _fail(self, text: str) -> None:
        """It does not raise, since the runtime may be reporting from a task that others share."""
        self._fault = self._fault or text
        self._tell(facts.Misbehaved(Reason("run_failed", text)))

    def _log_raised(self, error: Exception) -> None:
        if not isinstance(error, StoreError):
            log.write(logging.ERROR, "the runtime raised", self.session, self.id, error=error)

    def _was_given(self, delivery_id: str) -> bool:
        if delivery_id in self._given:
            return True
        what = f"the runtime reported delivery {delivery_id!r:.60}, but was given {self.pending()}"
        log.write(logging.WARNING, what, self.session, self.id)
        return False

    # For the runtime

    @property
    def thread(self) -> str | None:
        return self._journal.record.thread

    async def wait_stopping(self) -> None:
        await self._stop.wait()

    async def bind(self, thread: str | None) -> None:
        if thread is not None:
            thread = self._checked(thread, str) or self.thread
        self._journal.update(thread=thread)
        await self._journal.flush()

    def watch_files(self, folder: Path) -> None:
        self.tools.watch(folder)

    def accept_steers(self, send: _Send) -> None:
        self._send = send
        self._tell(facts.Steerable())

    async def take(self) -> Delivery | None:
        if not self._queue.can_steer:
            return None
        for effect in self._tell(facts.AtBoundary()):
            if isinstance(effect, Hand):
                self._given.add(effect.handover.delivery.id)
                await self._journal.flush()
                return effect.handover.delivery
        return None

    async def checkpoint(self) -> bool:
        if not self._queue.steer_pending:
            return False
        self._tell(facts.ToolAhead())
        with anyio.move_on_after(_STEER_WAIT_S):
            while self._queue.steer_unsent and self._tasks:
                self._queue_moved = self._queue_moved or anyio.Event()
                await self._queue_moved.wait()
        return True

    def pending(self) -> list[str]:
        return list(self._queue.entries.delivered.deliveries)

    def entered(self, delivery_id: str) -> None:
        if self._was_given(delivery_id):
            self._tell(facts.Entered(delivery_id))

    def missing(self, delivery_id: str) -> None:
        if self._was_given(delivery_id):
            self._tell(facts.Missing(delivery_id))

    def seen(self, only: Collection[str] | None = None) -> None:
        if self._queue.entries.delivered.awaiting_output:
            self._tell(facts.Seen(only))

    def answered(self, delivery_id: str) -> bool:
        entries = self._queue.entries.delivered.deliveries.get(delivery_id, ())
        return any(entry.reply is not None for entry in entries)

    def text(self, delta: str) -> None:
        if not str.isascii(delta):
            delta = encodable(delta)
        if self._tasks is not None:
            self._journal.delta(events.TextDelta, self.session, self.id, delta)

    def reasoning(self, delta: str) -> None:
        if self._tasks is not None:
            self._journal.delta(events.ReasoningDelta, self.session, self.id, encodable(delta))

    def reply(self, text: str) -> None:
        # The check copies the text twice, and a reply can be large.
        if (type(text) is str and text.isascii()) or self._checked(text, str) is not None:
            self._tell(facts.Replied(text))
            if text.strip():
                self._last_commentary = ""

    def emit(self, event: events.Event) -> None:
        if isinstance(event, events.ReceiptChanged):
            self._fail("the runtime published a receipt, which is the harness's to do")
            return
        checked = self._checked(event, type(event))
        if self._tasks is None or checked is None:
            return
        if isinstance(checked, events.ToolStarted):
            self.tools.started(checked)
        elif isinstance(checked, events.ToolEnded):
            self.tools.ended(checked)
        elif isinstance(checked, events.Commentary):
            self._last_commentary = checked.text
        elif isinstance(checked, events.Notice):
            checked.routes = self.routes
        self._journal.emit(checked)

    def retrying(self, reason: str | None) -> None:
        self.retry_reason = reason and encodable(reason)
        if reason and not self._told_of_retry:
            self._told_of_retry = True
            text = f"The model does not answer, so the agent is trying again: {self.retry_reason}"
            self.emit(events.Notice(code="retrying", text=text))

    def attach(self, name: str, media_type: str, data: bytes) -> None:
        if len(data) > MAX_ATTACHMENT_BYTES:
            text = (
                f"The agent made a file of over {MAX_ATTACHMENT_BYTES:,} bytes, too large to keep."
            )
            self.emit(events.Notice(code="attachment_too_large", text=text))
            return
        event = events.Attachment(
            id=secrets.token_hex(8),
            name=name,
            media_type=media_type,
            size=len(data),
            routes=self.routes,
        )
        checked = self._checked(event, events.Attachment)
        if checked and self._tasks is not None:
            self._journal.attach(checked, memoryview(data).tobytes())

    async def ask(
        self, request: events.ApprovalRequested, *, yield_to_steer: bool = False
    ) -> Decision:
        if yield_to_steer and not self.stopping and await self.checkpoint():
            return Decision("skipped")
        checked = self._checked(request, events.ApprovalRequested)
        if checked is None or self.stopping or self._tasks is None:
            return Decision("withdrawn")
        checked.sender, checked.route = self.sender, self.route
        decision = await self._approvals.ask(checked, yields_to_steer=yield_to_steer)
        if self.stopping:
            # The stop may have come while the decision was being stored.
            return Decision("withdrawn")
        if decision.outcome == "skipped":
            await self.checkpoint()
        return decision

    async def invoke(self, tool: Tool, arguments: dict[str, Any]) -> ToolResult:
        def left_running() -> None:
            self.unconfirmed = f"the tool {tool.name} ignored its cancellation, and may still go on"

        token = current_run.set(self)
        try:
            await self._journal.flush()
            return await execute(tool, arguments, self._host_calls, left_running)
        finally:
            current_run.reset(token)
