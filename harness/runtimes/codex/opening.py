"""One app-server of an open `CodexRuntime`, and what is done around each run on it."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import anyio
from msgspec import Struct

from harness.queue.model import Ending, RunKind
from harness.runtimes.codex import orphans
from harness.runtimes.codex.descriptors import Room
from harness.runtimes.codex.own_work import letting_go
from harness.runtimes.codex.own_work.owners import Owners
from harness.runtimes.codex.runner import Runner
from harness.runtimes.codex.server import Supervisor
from harness.runtimes.codex.threads import StoredThreads
from harness.runtimes.codex.tracking.usage import UsageCounter
from harness.runtimes.codex.travel.traveller import Traveller
from harness.runtimes.contract import Run
from protocol.redaction import Redactor
from protocol.tasks import background

T = TypeVar("T")

_WITH_WORK_UNDER_WAY = (RunKind.RECOVER, RunKind.AGENT, RunKind.STOP)


class Opening(Struct, frozen=True):
    url: str | None
    supervisor: Supervisor
    owners: Owners
    runner: Runner
    threads: StoredThreads
    usage: UsageCounter
    redactor: Redactor
    traveller: Traveller | None
    """For a local Codex."""
    room: Room | None
    """For a local Codex that is short of file descriptors."""
    stop_timeout_s: float

    async def run(self, run: Run) -> Ending:
        if run.setup.config:
            self.redactor.learn(run.setup.config)
        room, link = self.room, self.supervisor.current
        is_loaded = run.thread in self.owners.by_thread
        if room and link and not is_loaded and run.kind is not RunKind.STOP:
            await unless_stopped(run, lambda: room.make(link))
        if not run.travels:
            return await self.runner.run(run)
        if run.thread and not is_loaded:
            self.usage.forget(run.thread)  # Another host has counted what it spent meanwhile.
        try:
            if self.traveller:
                return await self.traveller.run(run)
            return await self.runner.run(run)
        except anyio.get_cancelled_exc_class():
            # The next owner may be following this turn already, so no request of it is refused.
            work = self.owners.by_session.get(run.session)
            if work and self.url:
                letting_go.forget(self.supervisor.current, self.owners, work)
            raise

    async def let_go(self, session: str) -> None:
        if self.traveller:
            self.traveller.let_go(session)
        work = self.owners.by_session.get(session)
        if work is None:
            return
        threads = [*work.left_running, *work.children]
        link, shared = self.supervisor.current, self.url is not None
        await letting_go.let_go(link, self.owners, work, self.stop_timeout_s, shared=shared)
        if self.traveller:
            for thread in threads:
                await anyio.to_thread.run_sync(orphans.end_orphans, thread, 0)

    def doubt(self, threads: Sequence[str]) -> None:
        if self.traveller:
            self.traveller.doubt(threads)


async def unless_stopped(run: Run, wait: Callable[[], Awaitable[T]]) -> T | None:
    """A run that has work to end cannot give up: it must get to its server."""
    if run.kind in _WITH_WORK_UNDER_WAY:
        return await wait()
    async with background() as tasks:

        async def give_up() -> None:
            await run.wait_stopping()
            tasks.cancel_scope.cancel()

        tasks.start_soon(give_up)
        return await wait()
    return None
