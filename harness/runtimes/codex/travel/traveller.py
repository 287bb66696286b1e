"""Runs on a local Codex, for sessions that move between hosts.

- The store's conversation is the true one. It is read at a session's first run on this host, and
  not again until the session has left or has been given another conversation.
- A thread of which nothing is stored goes on as this home has it, and is stored from then on.
"""

from collections.abc import Collection
from contextlib import suppress
from typing import cast

import anyio

from harness.errors import ConfigError
from harness.queue.model import End, Ending, RunKind
from harness.runtimes.codex import briefing, rollouts
from harness.runtimes.codex.loading import TRIES
from harness.runtimes.codex.own_work.owners import Owners
from harness.runtimes.codex.rollouts import BadRollout
from harness.runtimes.codex.runner import Runner
from harness.runtimes.codex.settings import unsubscribe
from harness.runtimes.codex.travel import arriving, items
from harness.runtimes.codex.travel.sending import SendingRun, Stay
from harness.runtimes.contract import Run
from harness.runtimes.setup import Conversation
from protocol import CodexError, ConnectionClosed
from protocol.tasks import background


class Traveller:
    def __init__(self, runner: Runner, owners: Owners) -> None:
        self.has_run = False
        self._runner = runner
        self._supervisor = runner.supervisor
        self._owners = owners
        self._stays: dict[str, Stay] = {}

    async def run(self, run: Run) -> Ending:
        self.has_run = True
        if run.kind is RunKind.STOP:
            return await self._runner.run(run)  # It adds nothing to the conversation.
        try:
            stay = await self._stay_for(run)
        except (CodexError, OSError, BadRollout) as error:
            reason = f"the stored conversation could not be given to Codex: {error}"
            if run.kind is RunKind.RECOVER:
                return Ending(End.ABANDONED, reason)
            return Ending(End.FAILED, reason)
        sending = SendingRun(run, stay, self._supervisor)
        await sending.follow_file()
        async with background() as tasks:
            tasks.start_soon(sending.keep_sending)
            ending = await self._runner.run(cast(Run, sending))
        await sending.follow_file()
        return ending

    def let_go(self, session: str) -> None:
        self._stays.pop(session, None)

    def doubt(self, threads: Collection[str]) -> None:
        """These are attached or deleted, either of which empties a transcript."""
        self._stays = {key: stay for key, stay in self._stays.items() if stay.thread not in threads}

    async def _stay_for(self, run: Run) -> Stay:
        stay = self._stays.pop(run.session, None)
        if run.thread is None:
            stay = Stay(None, [])
        elif stay is None or stay.thread != run.thread or _has_lost_its_file(stay):
            stay = await self._arrive(run, run.thread)
        self._stays[run.session] = stay
        return stay

    async def _arrive(self, run: Run, thread: str) -> Stay:
        notes, stored = items.unpack(await run.transcript.load())
        if not stored:
            return Stay(thread, notes)
        for _ in range(TRIES - 1):
            with suppress(ConnectionClosed):
                return await self._bring_here(run, thread, notes, stored)
        return await self._bring_here(run, thread, notes, stored)

    async def _bring_here(self, run: Run, thread: str, notes: list[bytes], stored: bytes) -> Stay:
        link = await self._supervisor.link(even_if_leaving=True)
        with link.in_use():
            if link.idle_threads.pop(thread, None) is not None:
                await unsubscribe(link, thread)
            self._owners.forget(thread)
            here, place = await arriving.bring_here(link, thread, stored)
        if here != thread:
            await run.bind(here)
        return Stay(here, notes, place)


async def fork(source: Conversation, before: str | None) -> Conversation:
    """No home is needed for this: the copy's first run puts it in one."""
    try:
        notes, stored = items.unpack(source.transcript)
        kept = await anyio.to_thread.run_sync(rollouts.before_turn, stored, before)
    except BadRollout as error:
        raise ConfigError(f"the conversation cannot be copied: {error}") from None
    if not kept:
        return Conversation()
    if before:
        notes = briefing.after_cut(notes)
    return Conversation(rollouts.new_thread_id(), [*items.pack(kept), *notes])


def _has_lost_its_file(stay: Stay) -> bool:
    return stay.place is not None and stay.place.offset > 0 and not stay.place.path.exists()
