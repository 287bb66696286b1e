"""Takes a run from wanting a server to its end, through crashes and lost connections.

Invariants:

- Only what comes before the run's input is sent may be tried again, because Codex would take a
  repeated message twice. After that, the stored history decides what became of it.
- A run ends as `LOST` only once that history has been read. If it cannot be, it is `ABANDONED`.
- A thread has one run at a time, and is never counted as idle, and so released, under it.
- A session loses its thread only if Codex has lost it or will not stop it, and is then told.
- No reason leaves here with a secret in it, because the harness stores and logs reasons.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import anyio
from msgspec.structs import replace

from harness.events import Notice
from harness.queue.model import End, Ending, RunKind
from harness.runtimes.codex import history, orphans, refused_input, stopping
from harness.runtimes.codex.driver import StopIgnored, TurnDriver
from harness.runtimes.codex.login import Login, with_remedy
from harness.runtimes.codex.router import Router
from harness.runtimes.codex.server import Link, Supervisor, Unavailable
from harness.runtimes.codex.settings import ProviderChanged, Settings, unsubscribe
from harness.runtimes.codex.tracking.stored import Resumed
from harness.runtimes.contract import Run
from protocol import CodexError, RpcError, ThreadBusy, ThreadGone
from protocol.tasks import background

_TRIES = 8
_BUSY_WAIT_S = 15
_POLL_S = 0.2

log = logging.getLogger("midturn.codex")


class Runner:
    def __init__(
        self,
        supervisor: Supervisor,
        router: Router,
        settings: Settings,
        login: Login,
        folder: Path | None,
        interrupt_timeout_s: float,
        redact: Callable[[str], str],
    ) -> None:
        self.supervisor = supervisor
        self._router = router
        self._settings = settings
        self._login = login
        self._folder = folder
        self._interrupt_timeout_s = interrupt_timeout_s
        self._redact = redact

    async def run(self, run: Run) -> Ending:
        if self._folder is None:
            return await self._run(run)
        run.watch_files(self._folder)
        began = orphans.now_ticks()
        ending = await self._run(run)
        if run.thread and (run.stopping or ending.status in (End.LOST, End.ABANDONED)):
            await anyio.to_thread.run_sync(orphans.end_orphans, run.thread, began)
        return ending

    async def _run(self, run: Run) -> Ending:
        async with background() as tasks:
            ending = await self._carry_out(TurnDriver(run, tasks, self._interrupt_timeout_s))
        if ending.reason:
            return with_remedy(replace(ending, reason=self._redact(ending.reason)))
        return ending

    async def _carry_out(self, turn: TurnDriver) -> Ending:
        run = turn.run
        if run.kind is RunKind.RECOVER:
            return await self._recover(turn, "the host ended during the run", had_context=True)
        had_context = run.thread is not None
        link = await self._prepare(run)
        if isinstance(link, Ending):
            return link
        try:
            with self._attached(turn, link):
                return await refused_input.take_out(link, run, await turn.begin())
        except (CodexError, StopIgnored) as error:
            return await self._recover(turn, await self._leave(link, error), had_context)

    async def _prepare(self, run: Run) -> Link | Ending:
        """Load the thread. None of the run's input has been sent, so this may be repeated."""
        failure: CodexError | None = None
        for _ in range(_TRIES):
            try:
                link = await self._link_unless_stopped(run)
                if link is None:
                    return Ending(End.INTERRUPTED)
                with link.in_use():
                    await self._login.take_up(link)
                    if link.outdated.is_set():
                        continue
                    if await self._load(link, run):
                        return Ending(End.LOST, "Codex lost part of the thread")
                if run.stopping:
                    _mark_idle(link, run.thread)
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
            if await self._settings.hold_for(link, run.thread):
                return False
            await unsubscribe(link, run.thread)
        owed = [id for id in run.pending() if not (run.input and id == run.input.id)]
        stored: set[str | None] = set()
        resumed = None
        while run.thread and resumed is None:
            resumed = await self._resume(link, run, had_context=True)
        if run.thread and resumed:
            if resumed.busy:
                await self._end_leftover(link, run.thread)
            await self._settings.enforce(link, run)
            items = await history.read_back(link.client, run.thread, owed)
            stored = {item.client_id for _, item in items}
        lost = [id for id in owed if id not in stored]
        if lost:
            for delivery_id in lost:
                run.missing(delivery_id)
            _mark_idle(link, run.thread)
            return True
        if run.thread is None:
            await run.bind(await self._settings.start(link))
        return False

    async def _end_leftover(self, link: Link, thread: str) -> None:
        """A remote server may still run a turn that we gave up on. New input would steer it."""
        with anyio.move_on_after(self._interrupt_timeout_s), suppress(RpcError):
            async with background() as tasks:
                last = await link.client.last_turn(thread)
                if last:
                    tasks.start_soon(stopping.interrupt, link, thread, lambda: last.id)
                while (await link.client.read_thread(thread)).status.type == "active":
                    await anyio.sleep(_POLL_S)
            await stopping.end_commands(link, thread)
            return
        if (await link.client.read_thread(thread)).status.type == "active":
            raise Unavailable("it is still running an earlier turn, which it would not stop")

    async def _resume(
        self, link: Link, run: Run, had_context: bool, *, with_turn: bool = False
    ) -> Resumed | None:
        """`None` if the session now has another thread, or none. An error leaves it its own."""
        assert run.thread
        releasing = link.releasing.get(run.thread)
        if releasing:
            await releasing.wait()
        deadline = anyio.current_time() + _BUSY_WAIT_S
        while True:
            try:
                return await self._settings.resume(link, run.thread, with_turn=with_turn)
            except ProviderChanged:
                await self._settings.change_provider(link, run)
                return None
            except ThreadGone:
                if had_context:
                    await _forget_thread(run, "Codex no longer has its thread")
                else:
                    await run.bind(None)
                return None
            except ThreadBusy:
                # The server of a host that was killed takes a moment to exit.
                if anyio.current_time() > deadline:
                    raise
                await anyio.sleep(_POLL_S)

    async def _recover(self, turn: TurnDriver, reason: str, had_context: bool) -> Ending:
        run, tries, ignored = turn.run, 0, 0
        while tries < _TRIES:
            tries += 1
            if run.thread is None:
                for delivery_id in run.pending():
                    run.missing(delivery_id)
                return turn.give_up(Ending(End.LOST, reason))
            try:
                link = await self.supervisor.link()
            except Unavailable as error:
                return turn.give_up(Ending(End.ABANDONED, str(error)))
            try:
                with self._attached(turn, link):
                    resumed = await self._resume(link, run, had_context, with_turn=True)
                    if resumed and (resumed.running or not resumed.busy):
                        return await turn.pick_up(resumed, reason)
                if resumed:
                    # A turn is just starting, or just ending. Until it has, the thread is not idle.
                    link.idle_threads.pop(resumed.thread.id, None)
                    await anyio.sleep(_POLL_S * tries)
            except RpcError as error:
                return Ending(End.ABANDONED, f"{reason}; the thread could not be read: {error}")
            except (CodexError, StopIgnored) as error:
                if isinstance(error, StopIgnored):
                    ignored += 1
                if ignored > 1:
                    await _forget_thread(run, "Codex would not stop the run, which may still go on")
                    return Ending(End.ABANDONED, "Codex would not stop the run")
                if turn.found_running and not run.stopping:
                    tries = 0
                reason = await self._leave(link, error)
        return Ending(End.ABANDONED, f"the thread could not be read in {_TRIES} tries: {reason}")

    async def _leave(self, link: Link, error: Exception) -> str:
        """Only a restart ends a turn that ignores its interrupt. Other runs may finish first."""
        if isinstance(error, StopIgnored):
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
    def _attached(self, turn: TurnDriver, link: Link) -> Iterator[None]:
        thread = turn.run.thread
        assert thread
        self._router.turns[thread] = turn
        turn.attach(link, thread)
        link.idle_threads.pop(thread, None)
        try:
            with link.in_use():
                yield
            _mark_idle(link, turn.run.thread)
        finally:
            turn.detach()
            del self._router.turns[thread]


def _mark_idle(link: Link, thread: str | None) -> None:
    if thread:
        link.idle_threads[thread] = anyio.current_time()


async def _forget_thread(run: Run, why: str) -> None:
    ids = {"session": run.session, "run": run.id}
    log.warning(
        "session %r lost thread %s in run %s: %s", run.session, run.thread, run.id, why, extra=ids
    )
    text = f"{why}. The session goes on in a new thread, and its earlier context is lost."
    run.emit(Notice(code="context_lost", text=text))
    await run.bind(None)
