"""Releases idle threads, and says what a lost connection means for the sessions' own work.

A thread is never released under a live subagent. Releasing it would end its commands without a
word, so those keep it for `background_s`, and their end is announced.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import anyio
from msgspec import Struct

from harness.runtimes.codex import orphans
from harness.runtimes.codex.own_work import ending, finding
from harness.runtimes.codex.own_work.owners import Owners
from harness.runtimes.codex.own_work.session_work import SessionWork
from harness.runtimes.codex.server import Link
from protocol import CodexError, messages

MAX_IDLE_THREADS = 200
_LOOK_EVERY_S = 5
_LOOK_WHEN_FULL_S = 0.5
_RELEASED_AT_ONCE = 32
"""One at a time would fall ever further behind many short sessions."""
_UNLOAD_WAIT_S = 5
_UNLOAD_POLL_S = 0.2

log = logging.getLogger("midturn.codex")


class ThreadUpkeep(Struct, frozen=True):
    owners: Owners
    deliver: Callable[[messages.ThreadEvent], None]
    idle_s: float | None
    """`None` releases nothing."""
    background_s: float
    local: bool
    remote: bool
    """A replay is neither."""

    async def look_after(self, link: Link) -> None:
        """Runs until it is cancelled, which happens when the connection has closed."""
        async with self.owners.looking_up(link.client, self.deliver):
            while self.idle_s:
                pause_s = min(self.idle_s, self.background_s, _LOOK_EVERY_S)
                if len(link.idle_threads) >= MAX_IDLE_THREADS:
                    pause_s = min(pause_s, _LOOK_WHEN_FULL_S)
                await anyio.sleep(pause_s)
                await self._release_idle(link, self.idle_s)
            await anyio.sleep_forever()

    async def connection_lost(self) -> None:
        for work in list(self.owners.by_session.values()):
            had_turn = bool(work.unclaimed)
            work.unclaimed.clear()
            if not self.remote:
                await self._bury(work)
            elif work.out_of_sight:
                pass  # This was a failed try to connect.
            elif had_turn or work.in_run or work.live_subagents() or work.commands():
                work.out_of_sight, work.lost_turn = True, had_turn
                if not work.in_run:
                    work.line.lost_sight()
                work.publish()
            else:
                self._forget(work)

    async def _bury(self, work: SessionWork) -> None:
        """All of it has gone with the process, but for what has detached itself."""
        commands, subagents = work.commands(), work.live_subagents()
        threads = [tracker.thread for tracker in work.subagents() if tracker.has_worked]
        threads += [thread for thread, running in work.left_running.items() if running]
        if self.local:
            for thread in threads:
                await anyio.to_thread.run_sync(orphans.end_orphans, thread, 0)
        self._forget(work)
        finding.tell_ended(work, "since Codex has exited", commands, len(subagents))

    def _forget(self, work: SessionWork) -> None:
        for root in list(work.left_running):
            self.owners.forget(root)

    async def _release_idle(self, link: Link, idle_s: float) -> None:
        idle = link.idle_threads
        due = deque(each for each in idle.items() if self._is_due(link, each[0], idle_s))

        async def release_in_turn() -> None:
            while due:
                thread, since = due.popleft()
                # It may have had a run meanwhile, or enough others have gone.
                if idle.get(thread) == since and self._is_due(link, thread, idle_s):
                    with _releasing(link, thread):
                        await self._release(link, thread, self.owners.by_thread.get(thread))

        async with anyio.create_task_group() as tasks:
            for _ in range(min(len(due), _RELEASED_AT_ONCE)):
                tasks.start_soon(release_in_turn)

    def _is_due(self, link: Link, thread: str, idle_s: float) -> bool:
        age_s = anyio.current_time() - link.idle_threads[thread]
        work = self.owners.by_thread.get(thread)
        if work and (work.unclaimed or work.live_subagents(thread) or work.in_run):
            return False
        if work and work.commands(thread):
            return age_s >= self.background_s
        return age_s >= idle_s or len(link.idle_threads) > MAX_IDLE_THREADS

    async def release_oldest(self, link: Link, count: int) -> None:
        """Of the threads that have nothing running. Returns once Codex has unloaded them."""
        unused = [thread for thread in link.idle_threads if self._is_unused(thread)]
        async with anyio.create_task_group() as tasks:
            for thread in unused[:count]:
                tasks.start_soon(self._unload, link, thread)

    def _is_unused(self, thread: str) -> bool:
        work = self.owners.by_thread.get(thread)
        if work is None:
            return True
        is_busy = work.in_run or work.unclaimed
        return not (is_busy or work.live_subagents(thread) or work.commands(thread))

    async def _unload(self, link: Link, thread: str) -> None:
        if thread not in link.idle_threads or not self._is_unused(thread):
            return
        with _releasing(link, thread), anyio.move_on_after(_UNLOAD_WAIT_S):
            await self._release(link, thread, self.owners.by_thread.get(thread))
            while (await link.client.read_thread(thread)).status.type != "notLoaded":
                await anyio.sleep(_UNLOAD_POLL_S)

    async def _release(self, link: Link, thread: str, work: SessionWork | None) -> None:
        link.loaded_under.pop(thread, None)
        family = [thread]
        if work:
            family += [tracker.thread for tracker in work.subagents(thread)]
            commands = work.commands(thread)
            if commands:
                await ending.end_commands(link.client, work, family)
            self.owners.forget(thread)
            finding.tell_ended(work, f"{self.background_s:g} s after the last run", commands)
        for member in family:
            await link.client.request("thread/unsubscribe", {"threadId": member})
        log.info("released idle thread %s", thread)


@contextmanager
def _releasing(link: Link, thread: str) -> Iterator[None]:
    """A run that wants the thread waits for the end of this block."""
    del link.idle_threads[thread]
    link.releasing[thread] = anyio.Event()
    try:
        with suppress(CodexError):
            yield
    finally:
        link.releasing.pop(thread).set()
