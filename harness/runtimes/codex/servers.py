"""The app-servers of an open `CodexRuntime`. Each call goes to the one that has its thread."""

import dataclasses
import logging
import math
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import anyio
from msgspec.structs import replace

from harness.errors import ConfigError, StartupError
from harness.queue.model import End, Ending, RunKind
from harness.runtimes.codex.arguments import Arguments
from harness.runtimes.codex.deleting import Deletion, is_unfinished
from harness.runtimes.codex.opening import Opening, unless_stopped
from harness.runtimes.codex.placement import server_for
from harness.runtimes.codex.server import Unavailable
from harness.runtimes.codex.travel import items, traveller
from harness.runtimes.codex.wiring import open_server
from harness.runtimes.contract import Run
from harness.runtimes.setup import Conversation, Setup
from harness.runtimes.streaming import Fork, Snapshot
from harness.runtimes.tools import Tool

_CLOSING_WAIT_S = 30

log = logging.getLogger("midturn.codex")


class Servers:
    """`CodexRuntime` documents the calls."""

    def __init__(self, openings: list[Opening], *, on_cassette: bool) -> None:
        self.deleted_on_cassette: list[Sequence[str]] = []
        self._openings = openings
        self._on_cassette = on_cassette
        self._deleting = anyio.Lock()
        """Two sessions that are forgotten at once may share a source."""

    @property
    def restarts(self) -> int:
        return sum(opening.supervisor.restarts for opening in self._openings)

    async def request(self, method: str, params: Any = None) -> Any:
        opening = self._openings[0]
        if isinstance(params, Mapping) and params.get("threadId"):
            opening = await server_for(self._openings, "", params["threadId"])
        link = await opening.supervisor.link()
        return await link.client.request(method, params)

    async def run(self, run: Run) -> Ending:
        openings = self._openings
        if len(openings) == 1:
            return await openings[0].run(run)
        try:
            found = await unless_stopped(run, lambda: server_for(openings, run.session, run.thread))
        except Unavailable as error:
            if run.kind in (RunKind.RECOVER, RunKind.STOP):
                return Ending(End.ABANDONED, str(error))
            return Ending(End.FAILED, str(error))
        if found is None:
            return Ending(End.INTERRUPTED)
        return await found.run(run)

    async def let_go(self, session: str) -> None:
        for opening in self._openings:
            await opening.let_go(session)

    async def stream_fork(
        self, thread: str | None, source: Snapshot, before: str | None, setup: Setup
    ) -> Fork:
        if await items.has_rollout(source):
            return await traveller.fork(source, before)
        notes = Conversation(thread, [note async for note in source])
        return Fork.of(await (await self._holder(thread)).threads.fork(notes, before, setup))

    async def check_thread(self, thread: str) -> None:
        opening = await self._holder(thread)
        await opening.threads.check(thread)
        opening.doubt([thread])

    async def delete_threads(self, threads: Sequence[str]) -> None:
        holders = [await self._holder(thread) for thread in threads]
        for opening in self._openings:
            held = [thread for thread, at in zip(threads, holders, strict=True) if at is opening]
            if held:
                await self._delete(opening, held)
        if self._on_cassette:
            self.deleted_on_cassette.append(threads)

    async def finish_deletions(self) -> None:
        """Before any run, so that no turn waits for a large database to be rewritten."""
        opening = self._openings[0]
        link = opening.supervisor.current
        home = link and link.client.server.codex_home
        if self._on_cassette or not (opening.traveller and home and is_unfinished(Path(home))):
            return
        try:
            async with opening.threads.link("finish deleting a conversation") as link:
                await Deletion(link, is_local=True, on_cassette=False).finish(math.inf)
        except ConfigError as error:
            log.warning("%s", error)

    async def _delete(self, opening: Opening, threads: list[str]) -> None:
        opening.doubt(threads)
        is_local = opening.traveller is not None
        async with self._deleting, opening.threads.link("delete the conversation") as link:
            await Deletion(link, is_local=is_local, on_cassette=self._on_cassette).delete(threads)
            for thread in threads:
                opening.threads.drop(link, thread)

    async def _holder(self, thread: str | None) -> Opening:
        try:
            return await server_for(self._openings, "", thread)
        except Unavailable as error:
            raise ConfigError(str(error)) from None


@asynccontextmanager
async def open_servers(given: Arguments, tools: Sequence[Tool]) -> AsyncIterator[Servers]:
    async with AsyncExitStack() as stack:
        failures: list[str] = []
    openings: list[Opening] = []
    on_cassette = any(each.record or each.replay for each in given.launchers)
    servers = Servers(openings, on_cassette=on_cassette)
    async with AsyncExitStack() as stack:
        if given.launchers[0].record:
            stack.push_async_callback(_delete_unrecorded, given, servers.deleted_on_cassette)
        for launcher in given.launchers:
            server = open_server(given, launcher, tools, failures)
            openings.append(await stack.enter_async_context(server))
        if len(failures) == len(openings):
            raise StartupError("; ".join(failures))
        await servers.finish_deletions()
        yield servers


async def _delete_unrecorded(given: Arguments, deletions: list[Sequence[str]]) -> None:
    """Once the recording has ended, delete what no request on a cassette could."""
    if not deletions:
        return
    launcher = dataclasses.replace(given.launchers[0], record=None, _recorder=None)
    unrecorded = replace(given, launchers=[launcher], guard=False, on_notification=None)
    try:
        with anyio.fail_after(_CLOSING_WAIT_S, shield=True):
            async with open_servers(unrecorded, ()) as servers:
                for threads in deletions:
                    await servers.delete_threads(threads)
    except (ConfigError, StartupError, TimeoutError) as error:
        log.warning("a part of a forgotten conversation is left in Codex's home: %r", error)
