"""Takes a run from wanting a server to its end, through crashes and lost connections."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio

from harness.events import Notice
from harness.queue.model import End, Ending, RunKind
from harness.runtimes.codex import history, strays
from harness.runtimes.codex.server import Link, Supervisor, Unavailable
from harness.runtimes.codex.switchboard import Switchboard
from harness.runtimes.codex.turn import Ignored, Turn
from harness.runtimes.contract import Run
from protocol import CodexError, RpcError, ThreadBusy, ThreadGone
from protocol.tasks import background

_TRIES = 8
_BUSY_WAIT_S = 15


@dataclass
class ThreadOptions:
    """Given again on each resume, since Codex would otherwise fall back to its defaults."""

    settings: dict[str, Any]
    config: dict[str, Any]
    tools: list[dict[str, Any]]

    def to_resume(self) -> dict[str, Any]:
        return {**self.settings, "config": self.config or None}

    def to_start(self) -> dict[str, Any]:
        return {**self.to_resume(), "dynamicTools": self.tools or None}


class Runner:
    def __init__(
        self,
        supervisor: Supervisor,
        board: Switchboard,
        options: ThreadOptions,
        folder: Path | None,
        interrupt_timeout_s: float,
    ) -> None:
        self.supervisor = supervisor
        self._board = board
        self._options = options
        self._folder = folder
        self._interrupt_timeout_s = interrupt_timeout_s

    async def run(self, run: Run) -> Ending:
        if self._folder is None:
            return await self._run(run)
        run.watch_files(self._folder)
        began = strays.now_ticks()
        ending = await self._run(run)
        if run.thread and (run.stopping or ending.status in (End.LOST, End.ABANDONED)):
            await anyio.to_thread.run_sync(strays.end_strays, run.thread, began)
        return ending

    async def _run(self, run: Run) -> Ending:
        turn = Turn(run, self._interrupt_timeout_s)
        if run.kind is RunKind.RECOVER:
            return await self._recover(turn, "the host ended during the run", had_context=True)
        had_context = run.thread is not None
        link = await self._prepare(run)
        if isinstance(link, Ending):
            return link
        try:
            with self._hearing(turn, link):
                return await turn.begin()
        except (CodexError, Ignored) as error:
            return await self._recover(turn, await self._let_go(link, error), had_context)

    async def _prepare(self, run: Run) -> Link | Ending:
        """Load the thread. None of the run's input has been sent, so this may be repeated."""
        failure: CodexError | None = None
        for _ in range(_TRIES):
            try:
                link = await self._link_unless_stopped(run)
                if link is None:
                    return Ending(End.INTERRUPTED)
                with link.in_use():
                    if await self._load(link, run):
                        return Ending(End.LOST, "Codex lost part of the thread")
                if run.stopping:
                    self._rest(link, run.thread)
                    return Ending(End.INTERRUPTED)
                return link
            except CodexError as error:
                failure = error
                if isinstance(error, RpcError | Unavailable):
                    break
        return Ending(End.FAILED, f"Codex could not open the thread: {failure}")

    async def _load(self, link: Link, run: Run) -> bool:
        """Say whether a message that waits for a continuation has gone from the history."""
        if run.thread and link.idle_threads.pop(run.thread, None) is not None:
            return False
        owed = [id for id in run.pending() if not (run.input and id == run.input.id)]
        stored: set[str | None] = set()
        if run.thread and await self._resume(link, run, had_context=True):
            stored = {
                item.client_id for item in await history.read_back(link.client, run.thread, owed)
            }
        if lost := [id for id in owed if id not in stored]:
            for delivery_id in lost:
                run.missing(delivery_id)
            self._rest(link, run.thread)
            return True
        if run.thread is None:
            await run.bind((await link.client.start_thread(**self._options.to_start())).id)
        return False

    async def _resume(self, link: Link, run: Run, had_context: bool) -> bool:
        """False if the thread is gone for good. Any other error leaves the session its thread."""
        assert run.thread
        if releasing := link.releasing.get(run.thread):
            await releasing.wait()
        deadline = anyio.current_time() + _BUSY_WAIT_S
        while True:
            try:
                await link.client.resume_thread(run.thread, **self._options.to_resume())
            except ThreadGone:
                await _forget_thread(run, "Codex no longer has its thread" if had_context else None)
                return False
            except ThreadBusy:
                # The server of a host that was killed takes a moment to exit.
                if anyio.current_time() > deadline:
                    raise
                await anyio.sleep(0.2)
            else:
                return True

    async def _recover(self, turn: Turn, reason: str, had_context: bool) -> Ending:
        run, ignored = turn.run, 0
        for _ in range(_TRIES):
            if run.thread is None:
                history.report_missing(run, ())
                turn.narrator.finish(completed=False)
                return Ending(End.LOST, reason)
            try:
                link = await self.supervisor.link()
            except Unavailable as error:
                return Ending(End.ABANDONED, str(error))
            try:
                with self._hearing(turn, link):
                    if await self._resume(link, run, had_context):
                        return await turn.pick_up(reason)
            except RpcError as error:
                return Ending(End.ABANDONED, f"{reason}; the thread could not be read: {error}")
            except (CodexError, Ignored) as error:
                if isinstance(error, Ignored) and (ignored := ignored + 1) > 1:
                    await _forget_thread(run, "Codex would not stop the run, which may still go on")
                    return Ending(End.ABANDONED, "Codex would not stop the run")
                reason = await self._let_go(link, error)
        return Ending(End.ABANDONED, f"the thread could not be read in {_TRIES} tries: {reason}")

    async def _let_go(self, link: Link, error: Exception) -> str:
        """Only a restart ends a turn that ignores its interrupt. Other runs may finish first."""
        if isinstance(error, Ignored):
            link.retiring.set()
            return str(await link.client.connection.wait_closed())
        link.suspect.set()
        return str(error)

    async def _link_unless_stopped(self, run: Run) -> Link | None:
        if self.supervisor.current and self.supervisor.current.usable:
            return self.supervisor.current
        async with background() as tasks:

            async def give_up() -> None:
                await run.wait_stopping()
                tasks.cancel_scope.cancel()

            tasks.start_soon(give_up)
            return await self.supervisor.link()
        return None

    @contextmanager
    def _hearing(self, turn: Turn, link: Link) -> Iterator[None]:
        thread = turn.run.thread
        assert thread
        self._board.turns[thread] = turn
        turn.attach(link, thread)
        link.idle_threads.pop(thread, None)
        try:
            with link.in_use():
                yield
            self._rest(link, turn.run.thread)
        finally:
            turn.detach()
            del self._board.turns[thread]

    def _rest(self, link: Link, thread: str | None) -> None:
        if thread:
            link.idle_threads[thread] = anyio.current_time()


async def _forget_thread(run: Run, why: str | None) -> None:
    if why:
        text = f"{why}. The session goes on in a new thread, and its earlier context is lost."
        run.emit(Notice(code="context_lost", text=text))
    await run.bind(None)
