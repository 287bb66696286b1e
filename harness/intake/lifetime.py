"""Opens a harness's parts in order, and closes them so that no message is left hanging."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
from anyio.abc import TaskGroup

from harness.intake.admission import Authorize, Intake
from harness.runtimes import Runtime
from harness.runtimes.tools import Tool
from harness.sessions.journal import Journal
from harness.sessions.session import Hub
from harness.store.sqlite import open_store
from protocol.tasks import background

_STOP_WAIT_S = 5


@asynccontextmanager
async def open_harness(
    runtime: Runtime,
    tools: Sequence[Tool],
    make_hub: Callable[[Journal, TaskGroup], Hub],
    *,
    state_dir: Path | None,
    keep_events: int,
    authorize: Authorize | None,
    drain_s: float,
) -> AsyncIterator[Intake]:
    """Leaving by an exception skips the drain. Leaving by cancellation skips the stop, too."""
    durable = state_dir is not None
    with open_store(state_dir) as store:
        unsettled = store.unsettled()
        journal = Journal(
            store, durable=durable, keep_events=keep_events, on_failure=lambda: _shut_down(hub)
        )
        async with runtime.open(tools):
            tasks: TaskGroup | None = None
            try:
                async with background() as tasks:
                    hub = make_hub(journal, tasks)
                    intake = Intake(hub, authorize)
                    tasks.start_soon(journal.keep_writing)
                    for key, entries in unsettled.items():
                        hub.session(key).restore(entries)
                    unsettled.clear()
                    try:
                        yield intake
                        await drain(intake, drain_s)
                    finally:
                        intake.draining = intake.closed = True
                        _shut_down(hub)
                        await _until(hub, _STOP_WAIT_S, runs_only=True)
            finally:
                if tasks is not None:
                    for session in () if durable else hub.active.values():
                        session.abandon()
                    for session in hub.active.values():
                        if session.run:
                            session.run.over.set()
                    journal.close()


async def drain(intake: Intake, timeout_s: float) -> None:
    """Refuse new work, and let what there is run for a time."""
    intake.draining = True
    await _until(intake.hub, timeout_s, runs_only=intake.hub.journal.failure is not None)


def _shut_down(hub: Hub) -> None:
    sessions = list(hub.active.values())
    for session in sessions:
        session.machine.shut_down()
    for session in sessions:
        session.step()


async def _until(hub: Hub, timeout_s: float, *, runs_only: bool) -> None:
    with anyio.move_on_after(timeout_s):
        while any(s.run or not (runs_only or s.machine.paused) for s in hub.active.values()):
            await hub.emptied.wait()
