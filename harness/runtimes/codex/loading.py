"""Gets a session's thread ready for a run: loaded, idle, on today's settings, with its goal held.

- Nothing that a run with another setup has left behind is then within its reach.
- None of the run's input has been sent yet, so all of this may be tried again.
- A session loses its thread only if Codex has lost it or will not stop it, and is then told.
"""

import logging
from contextlib import suppress

import anyio

from harness.events import Notice
from harness.queue.model import End, Ending, RunKind
from harness.runtimes.codex import briefing, history, stopping
from harness.runtimes.codex.handover import Handover
from harness.runtimes.codex.login import Login
from harness.runtimes.codex.own_work import finding, goals
from harness.runtimes.codex.own_work.owners import Owners
from harness.runtimes.codex.own_work.session_work import SessionWork
from harness.runtimes.codex.server import Link, Supervisor, Unavailable
from harness.runtimes.codex.settings import ProviderChanged, Settings, unsubscribe
from harness.runtimes.codex.tracking.stored import Resumed
from harness.runtimes.contract import Run
from protocol import CodexError, FrameTooLarge, RpcError, ThreadBusy, ThreadGone
from protocol.tasks import background

TRIES = 8
POLL_S = 0.2
_BUSY_WAIT_S = 15

log = logging.getLogger("midturn.codex")


class ThreadLoader:
    def __init__(
        self,
        supervisor: Supervisor,
        owners: Owners,
        settings: Settings,
        login: Login,
        interrupt_timeout_s: float,
        *,
        remote: bool,
    ) -> None:
        self._supervisor = supervisor
        self._owners = owners
        self._settings = settings
        self._login = login
        self._interrupt_timeout_s = interrupt_timeout_s
        self._remote = remote

    async def prepare(self, run: Run, work: SessionWork) -> Link | Ending:
        failure: CodexError | None = None
        for _ in range(TRIES):
            try:
                link = await self._link_unless_stopped(run)
                if link is None:
                    return Ending(End.INTERRUPTED)
                with link.in_use():
                    await self._login.take_up(link)
                    if link.outdated.is_set():
                        continue
                    if await self._make_ready(link, run, work):
                        return Ending(End.LOST, "Codex lost part of the thread")
                    await goals.clear_if_replaced(link.client, work, run)
                if run.stopping:
                    mark_idle(link, run.thread)
                    return Ending(End.INTERRUPTED)
                return link
            except CodexError as error:
                failure = error
                if isinstance(error, RpcError | FrameTooLarge | Unavailable):
                    break
        return Ending(End.FAILED, f"Codex could not open the thread: {failure}")

    async def _make_ready(self, link: Link, run: Run, work: SessionWork) -> bool:
        """Say whether a message that waits for a continuation has gone from the history."""
        if run.thread is None:
            return await self._load(link, run, work)
        self._owners.use_thread(work, run.thread)
        handover = Handover(link.client, self._owners, work, run.setup, self._interrupt_timeout_s)
        if handover.is_due:
            await handover.end_known_work(run.thread)
        # A start would steer a turn that is going, which has neither this setup nor this schema.
        afresh = handover.is_due or (work.unclaimed.running and run.output_schema is not None)
        is_idle = link.idle_threads.pop(run.thread, None) is not None
        holds = is_idle and await self._settings.hold_for(link, run.thread, run.setup)
        if afresh or not holds:
            if afresh or is_idle:
                await unsubscribe(link, run.thread)
            if await self._load(link, run, work):
                return True
        if afresh:
            work.unclaimed.clear()
        if holds and work.setup == run.setup:
            return False
        if handover.is_due and not await handover.finish(run.thread):
            await self._settings.move_to_copy(link, run)  # A copy has no subagents.
            await self._hold_goal(link, run, work)
        await briefing.bring_up_to_date(link.client, run, self._settings.options)
        work.setup = run.setup
        return False

    async def _load(self, link: Link, run: Run, work: SessionWork) -> bool:
        owed = [id for id in run.pending() if not (run.input and id == run.input.id)]
        stored: set[str | None] = set()
        resumed = None
        if run.thread:
            resumed = await self.resume(link, run, work, had_context=True)
        if run.thread and resumed is None:  # It has moved to a copy, on today's provider.
            resumed = await self.resume(link, run, work, had_context=True)
        if run.thread and resumed is None:
            raise Unavailable("it refuses the thread's model provider, also in a copy")
        if run.thread and resumed:
            if resumed.busy:
                await self.end_leftover(link, work, run.thread)
            await self._settings.enforce(link, run)
            if run.thread != work.thread:
                await self._hold_goal(link, run, work)  # The thread was copied.
            await self.catch_up(link, run, work, busy=resumed.busy)
            found = await history.read_back(link.client, run.thread, owed)
            stored = {item.client_id for _, item in found.items}
        lost = [id for id in owed if id not in stored]
        if lost:
            for delivery_id in lost:
                run.missing(delivery_id)
            mark_idle(link, run.thread)
            return True
        if run.thread is None:
            thread = await self._settings.start(link, run.setup)
            self._owners.use_thread(work, thread)
            await run.bind(thread)
            await briefing.note_new_thread(run)
            work.setup = run.setup
        return False

    async def end_leftover(self, link: Link, work: SessionWork, thread: str) -> None:
        """A remote server may still run a turn that we gave up on. New input would steer it."""
        with anyio.move_on_after(self._interrupt_timeout_s), suppress(RpcError):
            async with background() as tasks:
                last = await link.client.last_turn(thread)
                if last:
                    tasks.start_soon(stopping.interrupt, link.client, thread, lambda: last.id)
                while (await link.client.read_thread(thread)).status.type == "active":
                    await anyio.sleep(POLL_S)
            await stopping.end_commands(link.client, thread, work.left_running.get(thread, ()))
            return
        if (await link.client.read_thread(thread)).status.type == "active":
            raise Unavailable("it is still running an earlier turn, which it would not stop")

    async def _hold_goal(self, link: Link, run: Run, work: SessionWork) -> None:
        assert run.thread
        self._owners.use_thread(work, run.thread)
        await goals.hold_before_loading(link.client, work, run)

    async def resume(
        self, link: Link, run: Run, work: SessionWork, had_context: bool, *, with_turn: bool = False
    ) -> Resumed | None:
        """`None` if the session now has another thread, or none. An error leaves it its own."""
        assert run.thread
        releasing = link.releasing.get(run.thread)
        if releasing:
            await releasing.wait()
        await self._hold_goal(link, run, work)
        deadline = anyio.current_time() + _BUSY_WAIT_S
        while True:
            try:
                return await self._settings.resume(link, run.thread, run.setup, with_turn=with_turn)
            except ProviderChanged:
                await self._settings.change_provider(link, run)
                return None
            except ThreadGone:
                if had_context:
                    await forget_thread(run, "Codex no longer has its thread")
                else:
                    await _unbind(run)
                return None
            except ThreadBusy:
                # The server of a host that was killed takes a moment to exit.
                if anyio.current_time() > deadline:
                    raise
                await anyio.sleep(POLL_S)

    async def catch_up(self, link: Link, run: Run, work: SessionWork, *, busy: bool) -> None:
        """Find what has gone on in a thread's family while we were not subscribed to it."""
        thread = run.thread
        assert thread
        if self._remote:
            await finding.find_subagents(link.client, self._owners, work, thread)
        if self._remote or work.has_commands(thread):
            between_runs = not (busy or run.stopping or run.kind is RunKind.RECOVER)
            await finding.find_commands(link.client, work, thread, list_unknown=between_runs)
        work.out_of_sight = work.lost_turn = False

    async def _link_unless_stopped(self, run: Run) -> Link | None:
        if self._supervisor.current and self._supervisor.current.usable:
            return self._supervisor.current
        async with background() as tasks:

            async def give_up() -> None:
                await run.wait_stopping()
                tasks.cancel_scope.cancel()

            tasks.start_soon(give_up)
            return await self._supervisor.link()
        return None


def mark_idle(link: Link, thread: str | None) -> None:
    if thread:
        link.idle_threads[thread] = anyio.current_time()


async def forget_thread(run: Run, why: str) -> None:
    ids = {"session": run.session, "run": run.id}
    log.warning(
        "session %r lost thread %s in run %s: %s", run.session, run.thread, run.id, why, extra=ids
    )
    text = f"{why}. The session goes on in a new thread, and its earlier context is lost."
    run.emit(Notice(code="context_lost", text=text))
    await _unbind(run)


async def _unbind(run: Run) -> None:
    await briefing.note_lost_thread(run)
    await run.bind(None)
