"""Takes a run from wanting a server to its end, through crashes and lost connections.

Invariants:

- Only what comes before the run's input is sent may be tried again, because Codex would take a
  repeated message twice. After that, the stored history decides what became of it.
- A run ends as `LOST` only once that history has been read. If it cannot be, it is `ABANDONED`.
- A thread has one run at a time, and is never counted as idle, and so released, under it.
- A stopped run returns only once the session's subagents have ended too, or as `ABANDONED`.
- No reason leaves here with a secret in it, because the harness stores and logs reasons.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import anyio
from msgspec.structs import replace

from harness.queue.model import End, Ending, RunKind
from harness.runtimes.codex import orphans, refused_input, unechoed
from harness.runtimes.codex.driver import TurnDriver
from harness.runtimes.codex.loading import POLL_S, TRIES, ThreadLoader, forget_thread, mark_idle
from harness.runtimes.codex.login import with_remedy
from harness.runtimes.codex.own_work import ending as own_ending
from harness.runtimes.codex.own_work import finding
from harness.runtimes.codex.own_work.owners import Owners
from harness.runtimes.codex.own_work.session_work import SessionWork
from harness.runtimes.codex.server import Link, Supervisor, Unavailable
from harness.runtimes.codex.stopping import StopIgnored
from harness.runtimes.codex.tracking.stored import Resumed
from harness.runtimes.codex.tracking.tracker import TurnTracker
from harness.runtimes.contract import Run
from protocol import CodexError, FrameTooLarge, RpcError
from protocol.tasks import background

_STOP_TRIES = 3


class Runner:
    def __init__(
        self,
        supervisor: Supervisor,
        turns: dict[str, TurnDriver],
        owners: Owners,
        loader: ThreadLoader,
        folder: Path | None,
        interrupt_timeout_s: float,
        redact: Callable[[str], str],
        *,
        remote: bool,
    ) -> None:
        """`turns` is the router's, by thread. `folder` is given only for a local Codex."""
        self.supervisor = supervisor
        self._turns = turns
        self._owners = owners
        self._loader = loader
        self._folder = folder
        self._interrupt_timeout_s = interrupt_timeout_s
        self._redact = redact
        self._remote = remote

    async def run(self, run: Run) -> Ending:
        began = 0
        if self._folder:
            run.watch_files(Path(run.setup.cwd or self._folder))
            began = orphans.now_ticks()
        turn: TurnDriver | None = None
        with self._owners.during(run) as work:
            if work.unclaimed:
                began = work.unclaimed_ticks
            ending = Ending(End.INTERRUPTED)
            if run.kind is not RunKind.STOP:
                turn, ending = await self._drive(run, work)
            stopped = run.stopping or ending.status is End.INTERRUPTED
            if stopped and ending.status is not End.ABANDONED:
                ending = await self._end_own_work(run, work) or ending
            if self._folder and (stopped or ending.status in (End.LOST, End.ABANDONED)):
                await self._end_unlisted(run, work, began)
            has_searched = run.kind is RunKind.RECOVER or ending.status is End.ABANDONED
            may_go_on = work.children or work.commands() or work.may_answer
            if work.out_of_sight and not has_searched and may_go_on:
                work.line.lost_sight()  # The connection was lost just as the run ended.
            if turn and not (work.may_answer or ending.status is End.ABANDONED):
                turn.drop_bookmark()
            self._forget_unloaded(work)
        if ending.reason:
            return with_remedy(replace(ending, reason=self._redact(ending.reason)))
        return ending

    async def _drive(self, run: Run, work: SessionWork) -> tuple[TurnDriver, Ending]:
        async with background() as tasks:
            turn = TurnDriver(run, work, tasks, self._interrupt_timeout_s)
            ending = await self._carry_out(turn)
        if ending.status is End.INTERRUPTED:
            await self._doubt_unechoed(run, turn.tracker)
        return turn, ending

    async def _carry_out(self, turn: TurnDriver) -> Ending:
        run, work = turn.run, turn.work
        if run.kind is RunKind.RECOVER:
            if self._remote:
                await turn.keep_bookmark()
            return await self._recover(turn, "the host ended during the run", had_context=True)
        had_context = run.thread is not None
        link: Link | Ending | None = self.supervisor.current
        if not (link and self._follows_as_it_is(run, work)):
            if self._folder and run.setup.cwd and not os.path.isdir(run.setup.cwd):
                return Ending(End.FAILED, f"the working folder {run.setup.cwd} does not exist")
            link = await self._loader.prepare(run, work)
        if isinstance(link, Ending):
            return link
        try:
            if self._remote:
                await turn.keep_bookmark()
            if self._remote and run.kind is RunKind.AGENT and not work.unclaimed:
                await turn.read_up_to_goal(link)
            with self._attached(turn, link):
                return await refused_input.take_out(link, run, await turn.begin())
        except (CodexError, StopIgnored) as error:
            return await self._recover(turn, await self._leave(link, error), had_context)

    async def _doubt_unechoed(self, run: Run, tracker: TurnTracker) -> None:
        link, doubtful = self.supervisor.current, []
        if not (link and run.thread and tracker.last_id):
            return
        if self._remote:  # Its rollouts are out of reach.
            doubtful = [id for id in run.pending() if id != tracker.unsent_steer]
        elif self._folder:
            home, sent = link.client.server.codex_home, tracker.items.unechoed
            doubtful = await unechoed.perhaps_entered(home, run.thread, tracker.last_id, sent)
        for delivery_id in doubtful:
            run.doubtful(delivery_id)

    def _follows_as_it_is(self, run: Run, work: SessionWork) -> bool:
        """Whether the run is for a turn that has begun, even if that run has been stopped."""
        if not (run.kind is RunKind.AGENT and work.unclaimed and work.thread == run.thread):
            return False
        if work.setup in (None, run.setup) or not work.unclaimed.running:
            return True
        # It has the last run's settings, which a goal would pass on from turn to turn.
        assert work.setup
        return work.setup.role == run.setup.role and not work.goal.active

    async def _end_own_work(self, run: Run, work: SessionWork) -> Ending | None:
        """Returns an ending only if some of that work may still go on."""
        await self._owners.settled()
        reason = ""
        for _ in range(_STOP_TRIES):
            if not (work.children or work.out_of_sight or run.ends_background):
                return None
            try:
                link = await self.supervisor.link(even_if_leaving=True)
            except Unavailable as error:
                return Ending(End.ABANDONED, str(error))
            try:
                with link.in_use():
                    await self._end_own_work_on(link, run, work)
                return None
            except (CodexError, StopIgnored) as error:
                reason = await self._leave(link, error)
        return Ending(End.ABANDONED, f"Codex would not stop a subagent: {reason}")

    async def _end_own_work_on(self, link: Link, run: Run, work: SessionWork) -> None:
        if work.out_of_sight:
            for root in list(work.left_running):
                await finding.find_subagents(link.client, self._owners, work, root)
        await own_ending.end_subagents(link.client, self._owners, work, self._interrupt_timeout_s)
        if run.ends_background:
            await own_ending.end_commands(link.client, work, _threads(run, work))

    async def _end_unlisted(self, run: Run, work: SessionWork, began: int) -> None:
        """They are listed first, since a stop's report is made of what its session has listed."""
        if run.kind is RunKind.STOP and run.ends_background:
            find, threads = orphans.find_orphans, _threads(run, work)
            work.detached = await anyio.to_thread.run_sync(find, threads, self._redact)
            work.publish()
        try:
            await _end_orphans(run, work, began)
        finally:
            work.detached = ()

    def _forget_unloaded(self, work: SessionWork) -> None:
        """Only an idle thread is ever released, so nothing else would forget these."""
        link = self.supervisor.current
        for root in list(work.left_running):
            if link and root in link.idle_threads:
                continue
            if not (work.unclaimed or work.live_subagents(root) or work.commands(root)):
                self._owners.forget(root)

    async def _recover(self, turn: TurnDriver, reason: str, had_context: bool) -> Ending:
        run, work, tries, ignored = turn.run, turn.work, 0, 0
        while tries < TRIES:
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
                    resumed = await self._loader.resume(
                        link, run, work, had_context, with_turn=True
                    )
                    if resumed and resumed.busy and _must_not_follow(run, resumed):
                        await self._loader.end_leftover(link, work, resumed.thread.id)
                    elif resumed and (resumed.running or not resumed.busy):
                        return await self._pick_up(turn, link, resumed, reason)
                if resumed:
                    # A turn is just starting, or just ending. Until it has, the thread is not idle.
                    link.idle_threads.pop(resumed.thread.id, None)
                    await anyio.sleep(POLL_S * tries)
            except (RpcError, FrameTooLarge) as error:
                return Ending(End.ABANDONED, f"{reason}; the thread could not be read: {error}")
            except (CodexError, StopIgnored) as error:
                if isinstance(error, StopIgnored):
                    ignored += 1
                if ignored > 1:
                    await forget_thread(run, "Codex would not stop the run, which may still go on")
                    return Ending(End.ABANDONED, "Codex would not stop the run")
                if turn.found_running and not run.stopping:
                    tries = 0
                reason = await self._leave(link, error)
        return Ending(End.ABANDONED, f"the thread could not be read in {TRIES} tries: {reason}")

    async def _pick_up(self, turn: TurnDriver, link: Link, resumed: Resumed, reason: str) -> Ending:
        run, work = turn.run, turn.work
        turn.found_running = resumed.running is not None
        link.proven |= turn.found_running
        if turn.found_running and work.setup is None:
            work.setup = run.setup  # An earlier process made the thread ready.
        await self._loader.catch_up(link, run, work, busy=True)
        await run.transcript.flush()  # What the pick-up asks the run must reflect earlier reports.
        ending = await turn.pick_up(resumed, reason)
        if turn.found_running or work.live_subagents():
            await finding.find_unlisted(link.client, self._owners, work, resumed.thread.id)
        return ending

    async def _leave(self, link: Link, error: Exception) -> str:
        """Only a restart ends a turn that ignores its interrupt. Other runs may finish first."""
        if isinstance(error, StopIgnored):
            link.retiring.set()
            return str(await link.client.connection.wait_closed())
        link.suspect.set()
        return str(error)

    @contextmanager
    def _attached(self, turn: TurnDriver, link: Link) -> Iterator[None]:
        thread = turn.run.thread
        assert thread
        self._turns[thread] = turn
        turn.attach(link, thread)
        link.idle_threads.pop(thread, None)
        try:
            with link.in_use():
                yield
            mark_idle(link, turn.run.thread)
        finally:
            turn.detach()
            del self._turns[thread]


def _must_not_follow(run: Run, resumed: Resumed) -> bool:
    """A turn that is followed takes the run's steers, so it must have that role's permissions."""
    return run.setup.role is not None and resumed.has_other_permissions


def _threads(run: Run, work: SessionWork) -> list[str]:
    return list(dict.fromkeys(filter(None, [run.thread, *work.left_running])))


async def _end_orphans(run: Run, work: SessionWork, began: int) -> None:
    since: dict[str, int] = {}
    if run.thread:
        since[run.thread] = began
    if run.kind is RunKind.STOP and run.ends_background:
        # Such a run follows every `/stop all`, so the stopped one need not end these unreported.
        since |= dict.fromkeys(_threads(run, work), 0)
    for tracker in work.subagents():
        if tracker.has_worked and tracker not in work.live_subagents():
            since[tracker.thread], tracker.has_worked = 0, False
    for thread, ticks in since.items():
        await anyio.to_thread.run_sync(orphans.end_orphans, thread, ticks)
