"""The app-servers of an open `CodexRuntime`. Each call goes to the one that has its thread."""

import dataclasses
import functools
import hashlib
import logging
import math
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import anyio
from anyio.to_thread import run_sync

from harness.errors import ConfigError, StartupError
from harness.queue.model import End, Ending, RunKind
from harness.runtimes.codex import rollouts, travel
from harness.runtimes.codex.deleting import Deletion, is_unfinished
from harness.runtimes.codex.launch import Arguments
from harness.runtimes.codex.loading import unless_stopped
from harness.runtimes.codex.server import Server
from harness.runtimes.codex.supervisor import Link, Unavailable
from harness.runtimes.codex.threads import find_thread
from harness.runtimes.contract import Run
from harness.runtimes.setup import Conversation, Model, Setup
from harness.runtimes.streaming import Fork, Snapshot
from harness.runtimes.tools import Tool
from protocol import CodexError
from protocol.connection import off_record

_CLOSING_WAIT_S = 30
_LONGEST_FORK_S = 120
_WIPE_PAUSES_S = (10, 60, 600, 3600)
_OTHERS_WAIT_S = 1
"""Servers may share a home. Then all have the thread, and the one that has it loaded counts."""

log = logging.getLogger("midturn.codex")


class Servers:
    """`CodexRuntime` documents the calls."""

    def __init__(self, servers: list[Server], *, on_cassette: bool) -> None:
        self.deleted_on_cassette: list[Sequence[str]] = []
        self._servers = servers
        self._on_cassette = on_cassette
        self._deleting = anyio.Lock()
        """Two sessions that are forgotten at once may share a source."""
        self._is_wipe_planned = False
        self._wiped: anyio.Event | None = None
        """While Codex's databases are being rewritten, a new run waits for it."""

    @property
    def restarts(self) -> int:
        return sum(server.supervisor.restarts for server in self._servers)

    async def request(self, method: str, params: Any = None) -> Any:
        server = self._servers[0]
        if isinstance(params, Mapping) and params.get("threadId"):
            server = await _server_for(self._servers, "", params["threadId"])
        link = await server.supervisor.link()
        return await link.client.request(method, params)

    async def run(self, run: Run) -> Ending:
        if self._wiped and run.kind not in (RunKind.RECOVER, RunKind.AGENT, RunKind.STOP):
            await unless_stopped(run, self._wiped.wait)
        servers = self._servers
        if len(servers) == 1:
            return await servers[0].run(run)
        find = functools.partial(_server_for, servers, run.session, run.thread)
        try:
            if run.kind in (RunKind.RECOVER, RunKind.AGENT, RunKind.STOP):
                found: Server | None = await find()  # It has work to end, so it cannot give up.
            else:
                found = await unless_stopped(run, find)
        except Unavailable as error:
            if run.kind in (RunKind.RECOVER, RunKind.STOP):
                return Ending(End.ABANDONED, str(error))
            return Ending(End.FAILED, str(error))
        if found is None:
            return Ending(End.INTERRUPTED)
        return await found.run(run)

    async def check_limits(self) -> None:
        """A server that is away is not waited for. If its sandbox is broken, its runs fail."""
        for server in self._servers:
            if link := server.supervisor.current:
                try:
                    with off_record():
                        await server.machine.check_sandbox(link)
                except CodexError as error:
                    raise ConfigError(f"Codex cannot limit reading: {error}") from None

    async def start_params(self, setup: Setup) -> dict[str, Any]:
        server = self._servers[0]
        async with server.threads.link("work out a thread's permissions") as link:
            return (await server.settings.for_start(link, setup))[1]

    async def list_models(self, setup: Setup) -> Sequence[Model]:
        server = self._servers[0]
        async with server.threads.link("list its models") as link:
            return await server.settings.list_models(link, setup)

    async def let_go(self, session: str) -> None:
        for server in self._servers:
            await server.let_go(session)

    async def stream_fork(
        self, thread: str | None, source: Snapshot, before: str | None, setup: Setup
    ) -> Fork:
        if self._servers[0].is_local and await travel.has_rollout(source):
            return await travel.fork(source, before)
        notes = Conversation(thread, [note async for note in source])
        return Fork.of(await (await self._holder(thread)).threads.fork(notes, before, setup))

    async def check_thread(self, thread: str) -> None:
        server = await self._holder(thread)
        await server.threads.check(thread)
        server.forget_conversations([thread])

    async def delete_threads(self, threads: Sequence[str]) -> None:
        holders = [await self._holder(thread) for thread in threads]
        for server in self._servers:
            held = [thread for thread, at in zip(threads, holders, strict=True) if at is server]
            if held:
                await self._delete(server, held)
        if self._on_cassette:
            self.deleted_on_cassette.append(threads)

    async def forks_begun_at(self, threads: Sequence[str], moment: float) -> list[str]:
        """Only a local Codex's files show them, and no cassette may depend on those."""
        if self._on_cassette or not self._servers[0].is_local:
            return []
        async with self._servers[0].threads.link("look for copies") as link:
            until = moment + _LONGEST_FORK_S
            return await run_sync(rollouts.forks_made, link.home, set(threads), moment, until)

    async def finish_deletions(self) -> None:
        """While there is no run, so that no turn waits for a large database to be rewritten."""
        server = self._servers[0]
        link = server.supervisor.current
        home = link and link.client.server.codex_home
        if self._on_cassette or not (server.is_local and home and is_unfinished(Path(home))):
            return
        try:
            async with server.threads.link("finish deleting a conversation") as link:
                await Deletion(link, is_local=True, on_cassette=False).finish(math.inf)
        except ConfigError as error:
            log.warning("%s", error)

    async def _delete(self, server: Server, threads: list[str]) -> None:
        server.forget_conversations(threads)
        async with self._deleting, server.threads.link("delete the conversation") as link:
            deletion = Deletion(link, is_local=server.is_local, on_cassette=self._on_cassette)
            await deletion.delete(threads)
            for thread in threads:
                server.forget_thread(thread)
            if deletion.has_left_text and link.tasks and not self._is_wipe_planned:
                self._is_wipe_planned = True
                link.tasks.start_soon(self._wipe_when_idle, link)

    async def _wipe_when_idle(self, link: Link) -> None:
        """For a database that was locked, or too large to be rewritten beside a run."""
        try:
            for pause_s in _WIPE_PAUSES_S:
                await anyio.sleep(pause_s)
                await link.wait_unused()
                self._wiped = anyio.Event()
                try:
                    async with self._deleting:
                        await self.finish_deletions()
                finally:
                    self._wiped.set()
                    self._wiped = None
                if not is_unfinished(link.home):
                    return
        finally:
            self._is_wipe_planned = False

    async def _holder(self, thread: str | None) -> Server:
        try:
            return await _server_for(self._servers, "", thread)
        except Unavailable as error:
            raise ConfigError(str(error)) from None


@asynccontextmanager
async def open_servers(given: Arguments, tools: Sequence[Tool]) -> AsyncIterator[Servers]:
    each = [Server(given, launcher, tools) for launcher in given.launchers]
    on_cassette = any(launcher.record or launcher.replay for launcher in given.launchers)
    servers, failures = Servers(each, on_cassette=on_cassette), []
    async with AsyncExitStack() as stack:
        if given.launchers[0].record:
            stack.push_async_callback(_delete_unrecorded, given, servers.deleted_on_cassette)
        for server in each:
            if failure := await stack.enter_async_context(server.open(must_start=len(each) == 1)):
                failures.append(failure)
        if len(failures) == len(each):
            raise StartupError("; ".join(failures))
        await servers.finish_deletions()
        yield servers


async def _delete_unrecorded(given: Arguments, deletions: list[Sequence[str]]) -> None:
    """Once the recording has ended, delete what no request on a cassette could."""
    if not deletions:
        return
    launcher = dataclasses.replace(given.launchers[0], record=None, recorder=None)
    unrecorded = dataclasses.replace(given, launchers=[launcher], guard=False, on_notification=None)
    try:
        with anyio.fail_after(_CLOSING_WAIT_S, shield=True):
            async with open_servers(unrecorded, ()) as servers:
                for threads in deletions:
                    await servers.delete_threads(threads)
    except (ConfigError, StartupError, TimeoutError) as error:
        log.warning("a part of a forgotten conversation is left in Codex's home: %r", error)


async def _server_for(servers: Sequence[Server], session: str, thread: str | None) -> Server:
    """A thread stays on the server that has it, and only a new conversation is placed.

    The servers are asked, so nothing is stored, and it does not matter how a host orders the list.
    Raises `Unavailable` if the thread may be on a server that cannot be reached.
    """
    if len(servers) == 1:
        return servers[0]
    if thread:
        found = await _holder(servers, thread)
        if found:
            return found
    for server in servers:
        if session in server.router.by_session and _is_up(server):
            return server  # What it left running before `/new` is there.
    for server in servers:
        server.supervisor.try_again()
    return max(servers, key=lambda server: (_is_up(server), _weight(server, session)))


async def _holder(servers: Sequence[Server], thread: str) -> Server | None:
    for server in servers:
        if thread in server.router.by_thread:
            return server
    holders: list[Server] = []
    failures: list[CodexError] = []

    async def ask(server: Server, waiting: anyio.CancelScope) -> None:
        try:
            found = await find_thread(await server.supervisor.link(), thread)
        except CodexError as error:
            failures.append(error)
            return
        if found and found.status.type != "notLoaded":
            holders.insert(0, server)
            waiting.cancel()
        elif found:
            holders.append(server)
            waiting.deadline = min(waiting.deadline, anyio.current_time() + _OTHERS_WAIT_S)

    async with anyio.create_task_group() as tasks:
        for server in servers:
            tasks.start_soon(ask, server, tasks.cancel_scope)
    if holders:
        return holders[0]
    if failures:
        raise Unavailable(f"the thread may be on a server that does not answer: {failures[0]}")
    return None


def _is_up(server: Server) -> bool:
    link = server.supervisor.current
    return link is not None and link.usable


def _weight(server: Server, session: str) -> bytes:
    return hashlib.sha256(ascii((server.url, session)).encode()).digest()
