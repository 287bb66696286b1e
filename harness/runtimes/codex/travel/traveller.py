"""Runs on a local Codex, for sessions that move between hosts.

- The store's conversation is the true one. It is read at a session's first run on this host, and
  not again until the session has left or has been given another conversation.
- A thread of which nothing is stored goes on as this home has it, and is stored from then on.
"""

import tempfile
from collections.abc import Collection
from contextlib import suppress
from typing import IO

import anyio
from anyio.to_thread import run_sync

from harness.errors import ConfigError
from harness.queue.model import End, Ending, RunKind
from harness.runtimes import streaming
from harness.runtimes.codex import briefing, rollouts
from harness.runtimes.codex.loading import TRIES
from harness.runtimes.codex.own_work.owners import Owners
from harness.runtimes.codex.rollouts import BadRollout, Place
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
        except (CodexError, OSError, BadRollout, ConfigError) as error:
            reason = f"the stored conversation could not be given to Codex: {error}"
            if run.kind is RunKind.RECOVER:
                return Ending(End.ABANDONED, reason)
            return Ending(End.FAILED, reason)
        sending = SendingRun(run, stay, self._supervisor)
        await sending.follow_file()
        async with background() as tasks:
            await tasks.start(sending.keep_sending)
            ending = await self._runner.run(sending)
            await sending.drain()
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
        elif stay is None or stay.thread != run.thread or await _has_lost_its_file(stay):
            stay = await self._arrive(run)
        self._stays[run.session] = stay
        return stay

    async def _arrive(self, run: Run) -> Stay:
        transcript = await streaming.snapshot(run.transcript)
        if not await items.has_rollout(transcript):
            return Stay(run.thread, [note async for note in transcript][-1:])
        # The system's temporary folder may be in memory. With no name, a crash leaves nothing.
        home = (await self._supervisor.link(even_if_leaving=True)).home
        stored = await run_sync(lambda: tempfile.TemporaryFile(dir=home))  # noqa: SIM115
        try:
            notes = await _download(transcript, stored)
            was_cut_short = await run_sync(rollouts.drop_half_line, stored)
            place = await self._bring_here(run, stored)
        finally:
            with anyio.CancelScope(shield=True):
                await run_sync(stored.close)
        if was_cut_short:
            # Nothing can follow half a line, so all is stored afresh.
            return Stay(run.thread, notes)
        return Stay(run.thread, notes, place)

    async def _bring_here(self, run: Run, stored: IO[bytes]) -> Place:
        for _ in range(TRIES - 1):
            with suppress(ConnectionClosed):
                return await self._try_bringing(run, stored)
        return await self._try_bringing(run, stored)

    async def _try_bringing(self, run: Run, stored: IO[bytes]) -> Place:
        thread = run.thread
        assert thread
        link = await self._supervisor.link(even_if_leaving=True)
        with link.in_use():
            if link.idle_threads.pop(thread, None) is not None:
                await unsubscribe(link, thread)
            self._owners.forget(thread)
            return await arriving.bring_here(link, run, stored)


async def _download(transcript: streaming.Snapshot, file: IO[bytes]) -> list[bytes]:
    """Write its rollout to the file, and return its notes."""
    notes = []
    async for item in transcript:
        piece = items.unpack(item)
        if piece is None:
            notes = [item]
        else:
            await run_sync(file.write, piece)
    return notes


async def fork(source: streaming.Snapshot, before: str | None) -> streaming.Fork:
    """No home is needed for this: the copy's first run puts it in one."""
    turns, notes = rollouts.Turns(), []
    try:
        async for item in source:
            piece = items.unpack(item)
            if piece is None:
                notes = [item]
            else:
                turns.read(piece)
        size = turns.size_before(before)
    except BadRollout as error:
        raise ConfigError(f"the conversation cannot be copied: {error}") from None
    if not size:
        return streaming.Fork.of(Conversation())
    if before:
        notes = briefing.after_cut(notes)
    return streaming.Fork(rollouts.new_thread_id(), _beginning(source, size, notes))


async def _beginning(source: streaming.Snapshot, size: int, notes: list[bytes]) -> streaming.Items:
    async for item in source:
        piece = items.unpack(item)
        if piece:
            yield items.pack(piece[:size])
            size -= len(piece)
        if size <= 0:
            break
    for note in notes:
        yield note


async def _has_lost_its_file(stay: Stay) -> bool:
    if stay.place is None or stay.place.offset == 0:
        return False
    return not await run_sync(stay.place.path.exists)
