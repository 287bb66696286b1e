"""Copies what Codex writes of a thread into the session's transcript, while a run lasts.

Codex writes a record before it tells of it. So a fact waits until the lines that were there when it
was reported have been read, and both are stored in that order. Whatever a crash leaves of the
facts, the stored rollout bears them out. All else that the run reports keeps its place in line.
"""

import logging
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import anyio
from anyio.abc import TaskStatus
from anyio.to_thread import run_sync
from msgspec import Struct

from harness.events import ApprovalRequested, Event, Notice, Usage
from harness.queue.model import Delivery
from harness.queue.work import Activity, Goal
from harness.runtimes import streaming
from harness.runtimes.codex import rollouts
from harness.runtimes.codex.rollouts import BadRollout, Place
from harness.runtimes.codex.server import Supervisor
from harness.runtimes.codex.threads import find_thread
from harness.runtimes.codex.travel import items
from harness.runtimes.contract import Decision, OwnWork, Run
from harness.runtimes.tools import Tool, ToolResult
from protocol import CodexError

_LOOK_EVERY_S = 0.2

_Report: TypeAlias = Callable[[], object]

log = logging.getLogger("midturn.codex")


class Stay(Struct):
    """What the store has of a session that is on this host. It saves reading that again."""

    thread: str | None
    notes: list[bytes]
    place: Place | None = None
    """The store has the thread's file up to here. `None` if it has to get the whole."""


class SendingRun:
    """Implements `Run`, around the harness's own."""

    def __init__(self, run: Run, stay: Stay, supervisor: Supervisor) -> None:
        self._run = run
        self._stay = stay
        self._supervisor = supervisor
        self._has_warned = False
        self._reading = anyio.Lock(fast_acquire=True)
        self._backlog: deque[_Report] = deque()
        self._reported: anyio.Event | None = None
        """It wakes `keep_sending`, and is there only while that runs."""
        self.transcript = _Notes(run, stay, self.catch_up)
        self.own_work = _OwnWork(run.own_work, self._in_order)
        # These are fixed for the run, or have no place in the order of its reports.
        self.id, self.session, self.kind, self.input = run.id, run.session, run.kind, run.input
        self.travels, self.setup, self.output_schema = run.travels, run.setup, run.output_schema
        self.pending, self.answered = run.pending, run.answered
        self.wait_stopping, self.watch_files = run.wait_stopping, run.watch_files
        self.check_arguments = run.check_arguments

    @property
    def thread(self) -> str | None:
        return self._run.thread

    @property
    def stopping(self) -> bool:
        return self._run.stopping

    @property
    def ends_background(self) -> bool:
        return self._run.ends_background

    @property
    def goal(self) -> Goal | None:
        return self._run.goal

    # Reports that the stored rollout must bear out

    def entered(self, delivery_id: str) -> None:
        self._after_new_lines(partial(self._run.entered, delivery_id))

    def seen(self, only: Collection[str] | None = None) -> None:
        self._after_new_lines(partial(self._run.seen, only))

    def reply(self, text: str) -> None:
        self._after_new_lines(partial(self._run.reply, text))

    def emit(self, event: Event) -> None:
        self._after_new_lines(partial(self._run.emit, event))

    # Reports that only keep their place in line

    def missing(self, delivery_id: str) -> None:
        self._in_order(partial(self._run.missing, delivery_id))

    def doubtful(self, delivery_id: str) -> None:
        self._in_order(partial(self._run.doubtful, delivery_id))

    def mark(self, place: str) -> None:
        self._in_order(partial(self._run.mark, place))

    def text(self, delta: str) -> None:
        self._in_order(partial(self._run.text, delta))

    def reasoning(self, delta: str) -> None:
        self._in_order(partial(self._run.reasoning, delta))

    def retrying(self, reason: str | None) -> None:
        self._in_order(partial(self._run.retrying, reason))

    def attach(self, name: str, media_type: str, data: bytes) -> None:
        self._in_order(partial(self._run.attach, name, media_type, data))

    def accept_steers(self, send: Callable[[Delivery], Awaitable[None]]) -> None:
        self._in_order(partial(self._run.accept_steers, send))

    # Calls that wait for all earlier reports

    async def take(self) -> Delivery | None:
        await self.catch_up()
        return await self._run.take()

    async def checkpoint(self) -> bool:
        await self.catch_up()
        return await self._run.checkpoint()

    async def ask(self, request: ApprovalRequested, *, yield_to_steer: bool = False) -> Decision:
        await self.catch_up()
        return await self._run.ask(request, yield_to_steer=yield_to_steer)

    async def invoke(self, tool: Tool, arguments: dict[str, Any]) -> ToolResult:
        await self.catch_up()
        return await self._run.invoke(tool, arguments)

    async def wait_goal_held(self, objective: str) -> None:
        await self.catch_up()
        await self._run.wait_goal_held(objective)

    async def bind(self, thread: str | None) -> None:
        await self.catch_up()
        stay = self._stay
        async with self._reading:
            stay.thread, stay.place = thread, None
        if thread is None:
            self._run.transcript.replace(stay.notes)
        else:
            await self.follow_file()
        await self._run.bind(thread)

    # Sending

    async def keep_sending(self, task_status: TaskStatus[None]) -> None:
        """If it is cancelled, the reports that still wait are lost, as they would be in a crash."""
        self._reported = anyio.Event()
        task_status.started()
        try:
            while True:
                if not self._backlog:
                    self._reported = anyio.Event()
                    # Codex tells of some records with no frame, such as a tool's result.
                    with anyio.move_on_after(_LOOK_EVERY_S):
                        await self._reported.wait()
                borne_out = len(self._backlog)
                async with self._reading:
                    await self._send_new_lines()
                for _ in range(borne_out):
                    self._backlog.popleft()()
        finally:
            self._reported = None
            self._backlog.clear()

    async def catch_up(self) -> None:
        """Return once the harness has been told all that was reported so far."""
        if self._backlog:
            told = anyio.Event()
            self._backlog.append(told.set)
            await told.wait()

    async def drain(self) -> None:
        """As `catch_up`, and with nothing left waiting when it returns."""
        while self._backlog:
            await self.catch_up()

    async def follow_file(self) -> None:
        """Send the whole if the thread has another file by now, as it does after a revert."""
        stay, link = self._stay, self._supervisor.current
        found = None
        if link and stay.thread:
            with suppress(CodexError):  # The run deals with a lost Codex. Its next look catches up.
                found = await find_thread(link, stay.thread)
        async with self._reading:
            await self._send_new_lines()
            if link and found and found.path:
                try:
                    await self._move_to(link.home, Path(found.path))
                except (OSError, BadRollout) as error:
                    self._warn(error)

    def _after_new_lines(self, report: _Report) -> None:
        if self._reported is None:
            report()
        else:
            self._backlog.append(report)
            self._reported.set()

    def _in_order(self, report: _Report) -> None:
        if self._backlog:
            self._backlog.append(report)
        else:
            report()

    async def _send_new_lines(self) -> None:
        stay, transcript = self._stay, self._run.transcript
        if stay.place is None:
            return
        try:
            end = (await run_sync(rollouts.end_of_lines, stay.place)).offset
            while stay.place.offset < end:
                piece, stay.place = await run_sync(rollouts.read_piece, stay.place, end)
                transcript.append(items.pack(piece))
                if len(piece) == rollouts.PIECE_BYTES:
                    await transcript.flush()
        except BadRollout:
            stay.place = None
        except OSError:
            pass  # A thread has no file before its first turn. Any other cause is told at the end.

    async def _move_to(self, home: Path, path: Path) -> None:
        stay = self._stay
        if stay.place and stay.place.path == path and stay.place.offset:
            await run_sync(rollouts.end_of_lines, stay.place)  # Raises if it is unreadable.
        elif await run_sync(path.exists):
            stay.place = None
            whole = await run_sync(rollouts.Whole, home, path)
            await streaming.rewrite(self._run.transcript, self._items_of(whole))
            stay.place = whole.end
            await self._send_new_lines()
        else:
            stay.place = Place(path)

    async def _items_of(self, whole: rollouts.Whole) -> streaming.Items:
        pieces = whole.pieces()
        while piece := await run_sync(next, pieces, b""):
            yield items.pack(piece)
        for note in self._stay.notes:
            yield note

    def _warn(self, error: Exception) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        run = self._run
        ids = {"session": run.session, "run": run.id}
        log.warning("the rollout of session %r cannot be read: %s", run.session, error, extra=ids)
        text = "This run could not be saved for the other hosts. If the session moves, it is lost."
        run.emit(Notice(code="context_at_risk", text=text))


class _OwnWork:
    """The run's `OwnWork`. What a goal has spent depends on the order of its news and the run's."""

    def __init__(self, work: OwnWork, in_order: Callable[[_Report], None]) -> None:
        self.ask = work.ask
        self._work = work
        self._in_order = in_order

    def report(self, activity: Activity) -> None:
        self._in_order(partial(self._work.report, activity))

    def lost_sight(self) -> None:
        self._in_order(self._work.lost_sight)

    def goal_changed(self, goal: Goal) -> None:
        self._in_order(partial(self._work.goal_changed, goal))

    def emit(self, event: Notice | Usage) -> None:
        self._in_order(partial(self._work.emit, event))


class _Notes:
    """The transcript as `briefing` knows it: one note, and nothing else."""

    def __init__(self, run: Run, stay: Stay, catch_up: Callable[[], Awaitable[None]]) -> None:
        self._transcript = run.transcript
        self._stay = stay
        self._catch_up = catch_up

    async def flush(self) -> None:
        await self._catch_up()
        await self._transcript.flush()

    async def load(self) -> list[bytes]:
        return list(self._stay.notes)

    def append(self, *notes: bytes) -> None:
        self.replace(notes)

    def replace(self, notes: Sequence[bytes]) -> None:
        """An empty list comes only with the loss of the thread, which empties the transcript."""
        self._stay.notes = list(notes[-1:])
        self._transcript.append(*self._stay.notes)
