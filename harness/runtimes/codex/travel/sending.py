"""Copies what Codex writes of a thread into the session's transcript, while a run lasts.

Codex writes a record before it tells of it. So a fact waits until the lines that were there when it
was reported have been read, and both are stored in that order. Whatever a crash leaves of the
facts, the stored rollout bears them out. All else that the run reports keeps its place in line.
"""

import logging
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import TaskStatus
from anyio.to_thread import run_sync
from msgspec import Struct

from harness.events import Notice
from harness.runtimes import streaming
from harness.runtimes.codex import rollouts
from harness.runtimes.codex.rollouts import BadRollout, Place
from harness.runtimes.codex.server import Supervisor
from harness.runtimes.codex.threads import find_thread
from harness.runtimes.codex.travel import items
from harness.runtimes.contract import Run
from protocol import CodexError

_LOOK_EVERY_S = 0.2
_OTHER_REPORTS = (
    "missing",
    "doubtful",
    "mark",
    "text",
    "reasoning",
    "retrying",
    "attach",
    "accept_steers",
)

log = logging.getLogger("midturn.codex")


class Stay(Struct):
    """What the store has of a session that is on this host. It saves reading that again."""

    thread: str | None
    notes: list[bytes]
    place: Place | None = None
    """The store has the thread's file up to here. `None` if it has to get the whole."""


class SendingRun:
    """Stands in for a `Run`, and passes on all that it does not name."""

    def __init__(self, run: Run, stay: Stay, supervisor: Supervisor) -> None:
        self._run = run
        self._stay = stay
        self._supervisor = supervisor
        self._has_warned = False
        self._reading = anyio.Lock(fast_acquire=True)
        self._backlog: deque[Callable[[], object]] = deque()
        self._reported: anyio.Event | None = None
        """It wakes `keep_sending`, and is there only while that runs."""
        self.transcript = _Notes(run, stay, self.catch_up)
        self.own_work = _OwnWork(run, self._in_order)
        for name in ("entered", "seen", "reply", "emit"):
            setattr(self, name, partial(self._after_new_lines, getattr(run, name)))
        for name in _OTHER_REPORTS:
            setattr(self, name, partial(self._in_order, getattr(run, name)))
        for name in ("take", "checkpoint", "ask", "invoke", "wait_goal_held"):
            setattr(self, name, partial(self._when_caught_up, getattr(run, name)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._run, name)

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

    def _after_new_lines(self, report: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._reported is None:
            report(*args, **kwargs)
        else:
            self._backlog.append(partial(report, *args, **kwargs))
            self._reported.set()

    def _in_order(self, report: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._backlog:
            self._backlog.append(partial(report, *args, **kwargs))
        else:
            report(*args, **kwargs)

    async def _when_caught_up(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        await self.catch_up()
        return await call(*args, **kwargs)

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

    def __init__(self, run: Run, in_order: Callable[..., None]) -> None:
        self.ask = run.own_work.ask
        for name in ("report", "lost_sight", "goal_changed", "emit"):
            setattr(self, name, partial(in_order, getattr(run.own_work, name)))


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
