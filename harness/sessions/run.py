"""One run, as its runtime sees it: what the runtime reports becomes facts for the session.

- A runtime is someone else's code. Whatever it raises, returns or reports fails this run at worst,
  so everything is checked before it can join a commit that other sessions share.
- A delivery is stored before the runtime gets it. Otherwise a crash could double it unnoticed.
- The session hears that the runtime has returned before anything else can happen. So no steer is
  begun for a run that is over, and what the runtime reports later is ignored.
"""

import logging
import time
import traceback
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import anyio
import msgspec
from anyio.abc import TaskGroup
from msgspec.structs import replace

from harness import events, log
from harness.errors import ConfigError, StoreError
from harness.queue import facts
from harness.queue.effects import Effect, Hand, StartRun
from harness.queue.message import Reason, routes_of, with_images_loaded
from harness.queue.model import Delivery, End, Ending, Fallback, Route, RunKind, State, Unanswered
from harness.queue.state import QueueState
from harness.queue.text import encodable
from harness.queue.work import BackgroundCommand, Goal, Subagent
from harness.runtimes import Decision, InvalidDelivery, OwnWork, SteerRefused
from harness.runtimes.contract import abilities_of
from harness.runtimes.host_calls import HostCalls, on_left_running
from harness.runtimes.setup import Setup
from harness.runtimes.tools import Tool, ToolResult, check_arguments, execute
from harness.sessions.approvals import Approvals
from harness.sessions.budgets import Budgets
from harness.sessions.journal import SessionJournal
from harness.sessions.run_output import RunOutput, spending, storable_copy
from harness.sessions.workspace import Workspace, WorktreeRun
from harness.team import Plan
from harness.validation.validator import Validator
from harness.workspaces.files import Uploads, explain_missing
from protocol.tasks import Signal, background, foreign_code

if TYPE_CHECKING:
    from harness.workspaces.worktrees import Worktrees

_STEER_WAIT_S = 10
_WITH_WORK_UNDER_WAY = (RunKind.RECOVER, RunKind.AGENT, RunKind.STOP)

_Send: TypeAlias = Callable[[Delivery], Awaitable[None]]

current_run: ContextVar["LiveRun | None"] = ContextVar("current_run", default=None)


def current_session() -> str | None:
    """Inside a tool or a hook, return the session whose run called it. Elsewhere, `None`."""
    run = current_run.get()
    if run is None:
        return None
    return run.session


class Caller(msgspec.Struct, frozen=True):
    """Whose run calls a tool: the sender of the message that started it, whoever steers it."""

    session: str
    sender: str | None
    role: str | None
    route: Route | None


def current_caller() -> Caller | None:
    """Inside a tool or a hook, return the run's `session`, `sender`, `role` and `route`.

    Elsewhere, `None`.
    """
    run = current_run.get()
    if run is None:
        return None
    return Caller(run.session, run.origin.sender, run.origin.role, run.origin.route)


def _output_schema(queue: QueueState) -> dict[str, Any] | None:
    for entry in queue.entries.delivered:
        if entry.message.output_schema:
            return msgspec.json.decode(entry.message.output_schema, type=dict[str, Any])
    return None


def with_own_places(
    plan: Plan, session: str, uploads: Uploads, worktrees: "Worktrees | None"
) -> Setup:
    """Open the session's own files to its run, and keep it from writing in other worktrees."""
    limits = plan.setup.limits
    if limits is None or not abilities_of(plan.runtime).has_local_files:
        return plan.setup
    limits = replace(limits, files=str(uploads.folder_of(session)))
    if worktrees:
        limits = replace(limits, sealed=(*limits.sealed, *map(str, worktrees.sealed())))
    return replace(plan.setup, limits=limits)


def is_continuation(queue: QueueState) -> bool:
    """Whether the run that is starting goes on with messages of the run before it."""
    assert queue.run
    return any(id != queue.run.opening for id in queue.entries.delivered.deliveries)


class LiveRun:
    """Implements `harness.runtimes.Run`, which documents the runtime's half of these methods."""

    def __init__(
        self,
        start: StartRun,
        *,
        plan: Plan | ConfigError,
        under_way: bool,
        workspace: Workspace,
        lane_is_wanted: Callable[[], bool],
        own_work: OwnWork,
        queue: QueueState,
        apply: Callable[[facts.Fact], list[Effect]],
        journal: SessionJournal,
        approvals: Approvals,
        host_calls: HostCalls,
        validator: Validator,
        uploads: Uploads,
        budgets: Budgets,
        on_usage: Callable[[events.Usage], None],
    ) -> None:
        self.id = start.id
        self.session = journal.key
        self.kind = start.kind
        self.input: Delivery | None = None
        self.transcript = journal.transcript()
        self.travels = journal.travels
        self.setup = Setup()
        self.output_schema = _output_schema(queue)
        self.stopping = False
        self.origin = start.origin
        self.own_work = own_work
        self.output = output = RunOutput(
            self.id, start.origin, journal, self.routes, self._count, self._fail
        )
        self.text, self.reasoning, self.emit = output.text, output.reasoning, output.emit
        self.retrying, self.attach = output.retrying, output.attach
        self.unconfirmed: str | None = None
        """It was told to stop, and this may still go on."""
        self.found_background: dict[str, BackgroundCommand] = {}
        """By id: the commands that the runtime has listed while it carried out `/stop all`."""
        self.found_subagents: dict[str, Subagent] = {}
        """By id: those that the runtime has listed while this run was stopping."""
        self.over = anyio.Event()
        self.queue_changed = Signal()
        self._plan = plan
        self._workspace = workspace
        self._worktree: WorktreeRun | None = None
        if isinstance(plan, Plan) and plan.worktree:
            self._worktree = WorktreeRun(start, under_way, workspace, queue, journal)
        self._queue = queue
        self._lane_is_wanted = lane_is_wanted
        self._apply = apply
        self._journal = journal
        self._approvals = approvals
        self._host_calls = host_calls
        self._validator = validator
        self._uploads = uploads
        self._budgets = budgets
        self._on_usage = on_usage
        self._model_calls = 0
        self._spared_at_call: int | None = None
        self._checking_arguments = anyio.Lock()
        """One check at a time keeps calls in their order, and leaves workers for other runs."""
        self._stop = anyio.Event()
        self._tasks: TaskGroup | None = None
        """Set while the runtime has the run."""
        self._send: _Send | None = None
        self._sending: anyio.CancelScope | None = None
        self._fault: str | None = None
        self._given = set(queue.entries.delivered.deliveries)
        self._is_continuation = is_continuation(queue)
        if start.opening:
            self.input = start.opening.delivery

    # For the session

    def routes(self) -> tuple[Route, ...]:
        """Return the routes of the message that led to the run, and of those given to it."""
        given = routes_of(entry.message for entry in self._queue.entries.delivered)
        return tuple(dict.fromkeys(self.origin.routes + given))

    @property
    def profile(self) -> str | None:
        if isinstance(self._plan, ConfigError):
            return None
        return self._plan.profile

    @property
    def known_changes(self) -> tuple[str, ...]:
        """The changed files: exact after a run in a worktree, and else as the runtime said."""
        if self._worktree and self._worktree.changed is not None:
            return self._worktree.changed
        return tuple(self.output.tools.edited_files)

    def spare_if_finishing(self) -> bool:
        """Whether a run that is over budget may end by itself, since it has given its answer.

        It gets that chance once. If it calls the model again after all, the answer is no.
        """
        if not self.output.is_answering or self._queue.entries.delivered.unseen:
            return False
        if self._spared_at_call is None:
            self._spared_at_call = self._model_calls
        return self._spared_at_call == self._model_calls

    async def changed_files(self) -> tuple[str, ...]:
        if self._worktree:
            exact = await self._worktree.changed_so_far()
            if exact is not None:
                return exact
        return await self.output.tools.changed_files()

    async def execute(self) -> None:
        current_run.set(self)
        on_left_running.set(self._left_running)
        try:
            async with background() as self._tasks:
                try:
                    ending = await self._call()
                finally:
                    self._tasks = None  # Now, since a group that is closing takes no steer.
                self._approvals.end_run(self.id)
                self.output.close(self._queue.work.activity.background)
                said, digest = self.output.last_commentary, self.output.digest
                self._apply(facts.Returned(ending, time.time(), said, digest))
            if self._worktree:
                await self._worktree.end()
            self._apply(facts.Ended(await self._check_answers(ending)))
        finally:
            self.output.close()
            self.over.set()
            # asyncio keeps cancelled timers, and through their contexts the run, for a while.
            self._send = None

    def interrupt(self) -> None:
        self.stopping = True
        self._stop.set()
        self._approvals.stop()
        if self._worktree:
            self._worktree.interrupt()

    def push(self, delivery: Delivery) -> None:
        if self._tasks is None:
            return  # The harness is being cancelled. Its close, or its next start, settles this.
        self._given.add(delivery.id)
        # The last steer has entered, or its lease has run out, and its sender may still wait.
        if self._sending:
            self._sending.cancel()
        self._sending = anyio.CancelScope()
        self._tasks.start_soon(self._push, delivery, self._sending)

    async def _call(self) -> Ending:
        try:
            await self._journal.flush()
            if self.input:
                if missing := await self._refuse_missing_files(self.input):
                    return Ending(End.FAILED, missing)
                self.input = await self._with_images(self.input)
            if over := await self._refuse_over_budget():
                return Ending(End.FAILED, over)
            await self._set_up()
            if self.stopping and self.kind not in _WITH_WORK_UNDER_WAY:
                return Ending(End.INTERRUPTED)
            if isinstance(self._plan, ConfigError):
                return _ending_without_plan(self.kind, self._plan)
            with foreign_code(), self._journal.in_span(self.id):
                ending = await self._plan.runtime.run(self)
                return _checked_ending(ending, self._fault, self._fail)
        except Exception as error:
            self._log_raised(error)
            return Ending(End.ABANDONED, f"the runtime raised {_describe_error(error)}")

    async def _check_answers(self, ending: Ending) -> dict[str, str]:
        """Return, by message id, why its answer does not pass its `output_schema`."""
        if ending.status is not End.COMPLETED:
            return {}
        faults = {}
        for entry in list(self._queue.entries.delivered):
            schema = entry.message.output_schema
            if schema and entry.state is State.SEEN:
                fault = await self._validator.check_answer(schema, entry.reply or "")
                if fault:
                    faults[entry.id] = fault
        return faults

    async def _set_up(self) -> None:
        if isinstance(self._plan, ConfigError):
            return
        self.setup = with_own_places(
            self._plan, self.session, self._uploads, self._workspace.worktrees
        )
        if self._worktree is None:
            return
        try:
            self.setup = await self._worktree.begin(self.setup)
            if self.input:
                self.input = await self._worktree.complete_input(self.input)
        except ConfigError as error:
            self._plan = error

    async def _push(self, delivery: Delivery, scope: anyio.CancelScope) -> None:
        with scope:
            try:
                await self._journal.flush()
                if await self._refuse_missing_files(delivery):
                    return
                delivery = await self._with_images(delivery)
                if self.stopping or self._tasks is None or self._send is None:
                    raise SteerRefused(Fallback.TURN_ENDED)
                if self._journal.unanswered:
                    # The run follows a turn that began with those in view.
                    raise SteerRefused(Fallback.REFUSED)
                with foreign_code():
                    await self._send(delivery)
            except SteerRefused as refusal:
                fallback = storable_copy(refusal.fallback, Fallback, self._fail) or Fallback.REFUSED
                self._tell(facts.Refused(delivery.id, fallback))
            except InvalidDelivery as error:
                self._tell(facts.Invalid(delivery.id, _describe_error(error).partition(": ")[2]))
            except Exception as error:
                self._log_raised(error)
                self._fail(f"the runtime raised {_describe_error(error)}")
            else:
                self._tell(facts.Accepted(delivery.id))

    async def _refuse_over_budget(self) -> str | None:
        """Its sender may have spent the rest while it waited, or on another host.

        Returns why its input is taken back. A run with no input is stopped instead.
        """
        if self.stopping:
            return None
        await self._budgets.refresh(self.origin)
        reason = self._budgets.refusal(self.origin)
        if reason and self.input:
            self._tell(facts.Invalid(self.input.id, reason.text, State.REJECTED, reason.code))
            return reason.text
        if reason:
            self._tell(facts.SenderBarred(reason))
        return None

    async def _refuse_missing_files(self, delivery: Delivery) -> str | None:
        """Takes the delivery back if this host lacks a file that it names, and says why."""
        entries = self._queue.entries.delivered.deliveries.get(delivery.id, ())
        why = await explain_missing([file for entry in entries for file in entry.message.files])
        if why:
            self._tell(facts.Invalid(delivery.id, why, State.FAILED, "file_missing"))
        return why

    async def _with_images(self, delivery: Delivery) -> Delivery:
        return await with_images_loaded(delivery, self._journal.images)

    def _tell(self, fact: facts.Fact) -> list[Effect]:
        if self._tasks is None:
            return []
        return self._apply(fact)

    def _count(self, usage: events.Usage) -> None:
        if self._queue.work.active_goal:
            self._tell(spending(usage))
        self._model_calls += 1
        self._on_usage(usage)

    def _fail(self, text: str) -> None:
        """Fail the run without raising, since the caller may be a task that other runs share."""
        self._fault = self._fault or text
        self._tell(facts.Misbehaved(Reason("run_failed", text)))

    def _left_running(self, name: str) -> None:
        self.unconfirmed = f"{name} ignored its cancellation, and may still go on"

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

    @property
    def ends_background(self) -> bool:
        return self.stopping and self._queue.work.ends_background

    @property
    def goal(self) -> Goal | None:
        return self._queue.work.goal

    async def wait_goal_held(self, objective: str) -> None:
        while self._queue.goal_may_go_on(objective) and not self._lane_is_wanted():
            await self.queue_changed.wait()

    async def left_threads(self) -> list[str]:
        return await self._journal.left_threads()

    async def bind(self, thread: str | None) -> None:
        if self._tasks is None:
            return
        if thread is not None:
            thread = storable_copy(thread, str, self._fail) or self.thread
        self._journal.move_to_thread(thread)
        await self._journal.flush()

    def mark(self, place: str) -> None:
        if storable_copy(place, str, self._fail):
            self._tell(facts.Marked(place))
            if self._worktree and self._tasks:
                self._worktree.marked(place)

    def watch_files(self, folder: Path) -> None:
        self.output.tools.watch(folder)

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
                if await self._refuse_missing_files(effect.handover.delivery):
                    return await self.take()
                return await self._with_images(effect.handover.delivery)
        return None

    async def checkpoint(self) -> bool:
        if not self._queue.steer_pending:
            return False
        self._tell(facts.ToolAhead())
        with anyio.move_on_after(_STEER_WAIT_S):
            while self._queue.steer_unsent and self._tasks:
                await self.queue_changed.wait()
        return True

    def pending(self) -> list[str]:
        return list(self._queue.entries.delivered.deliveries)

    @property
    def unanswered(self) -> tuple[Unanswered, ...]:
        if self._is_continuation:
            return ()  # A cut would take its own messages along. It has the last run's role.
        return self._journal.unanswered

    def move_marks(self, places: Mapping[str, str]) -> None:
        if self._tasks and (stored := storable_copy(dict(places), dict[str, str], self._fail)):
            self._journal.move_marks(stored)

    def taken_out(self) -> None:
        if self._tasks and self.unanswered:
            self._journal.set_unanswered(())

    def entered(self, delivery_id: str) -> None:
        if self._was_given(delivery_id):
            self._tell(facts.Entered(delivery_id))

    def missing(self, delivery_id: str) -> None:
        if self._was_given(delivery_id):
            self._tell(facts.Missing(delivery_id))

    def doubtful(self, delivery_id: str) -> None:
        if self._was_given(delivery_id):
            self._tell(facts.Doubtful(delivery_id))

    def seen(self, only: Collection[str] | None = None) -> None:
        if self._queue.entries.delivered.awaiting_output:
            self._tell(facts.Seen(only))

    def answered(self, delivery_id: str) -> bool:
        entries = self._queue.entries.delivered.deliveries.get(delivery_id, ())
        return any(entry.reply is not None for entry in entries)

    def reply(self, text: str) -> None:
        # The check copies the text twice, and a reply can be large.
        plain = type(text) is str and text.isascii()
        if plain or storable_copy(text, str, self._fail) is not None:
            self.output.release_diff()
            self.output.add_to_digest(text)
            self.output.is_answering = True
            self._tell(facts.Replied(text))
            if text and not text.isspace():
                self.output.last_commentary = ""

    async def ask(
        self, request: events.ApprovalRequested, *, yield_to_steer: bool = False
    ) -> Decision:
        if yield_to_steer and not self.stopping and await self.checkpoint():
            return Decision("skipped")
        checked = storable_copy(request, events.ApprovalRequested, self._fail)
        if checked is None or self.stopping or self._tasks is None:
            return Decision("withdrawn")
        decision = await self._approvals.ask(checked, self.origin, self.id, yield_to_steer)
        if decision.outcome == "skipped" or decision.reason:
            # The steer goes first, so that the model reads it together with the refusal.
            await self.checkpoint()
        return decision

    async def check_arguments(self, tool: Tool, arguments: object) -> str | None:
        async with self._checking_arguments:
            return await check_arguments(tool, arguments, self._validator)

    async def invoke(self, tool: Tool, arguments: dict[str, Any]) -> ToolResult:
        if self.setup.tools is not None and tool.name not in self.setup.tools:
            return ToolResult(f"The tool {tool.name} is not allowed in this run.", failed=True)
        token, listener = current_run.set(self), on_left_running.set(self._left_running)
        try:
            await self._journal.flush()
            with self._journal.in_span(self.id, tool.name):
                return await execute(tool, arguments, self._host_calls)
        finally:
            current_run.reset(token)
            on_left_running.reset(listener)


# An ending that can be stored, whatever the runtime has returned or raised


def _describe_error(error: Exception) -> str:
    """Return the error's class and text. Unlike `str` and `repr`, this cannot raise."""
    return encodable("".join(traceback.format_exception_only(error)).strip())


def _ending_without_plan(kind: RunKind, error: ConfigError) -> Ending:
    """End a run that never reached its runtime, because it could not be planned."""
    if kind in (RunKind.RECOVER, RunKind.STOP):
        return Ending(End.ABANDONED, encodable(str(error)))
    return Ending(End.FAILED, encodable(str(error)))


def _checked_ending(ending: object, fault: str | None, on_fault: Callable[[str], None]) -> Ending:
    """Check what the runtime returned. `fault` is what it did wrong during the run, if anything."""
    if not isinstance(ending, Ending):
        return Ending(End.FAILED, f"the runtime returned {type(ending).__name__}, not an Ending")
    if ending.status not in tuple(End):
        return Ending(End.FAILED, f"the runtime ended with the status {ending.status!a:.40}")
    if fault and ending.status == End.COMPLETED:
        return Ending(End.FAILED, fault)
    resume_at = ending.resume_at
    if resume_at is not None:
        resume_at = storable_copy(resume_at, float, on_fault)
    return Ending(End(ending.status), encodable(str(ending.reason)), resume_at)
