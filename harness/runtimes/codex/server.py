"""Keeps one app-server alive: restarts it and probes it.

Invariants:

- There is one connection at a time, and only `Supervisor.run` opens one. Two children would fight
  over the same threads.
- What is known about loaded threads lives on a `Link`, and goes with it. Only the threads'
  configurations are handed on, since a remote server outlives its connections.
- Nobody waits for a server for ever. After a round of failures every waiter gets `Unavailable`,
  and the next round begins only when somebody asks again, so a broken Codex is not run in a loop.
- A server is judged by an unanswered probe, never by silence: a model may think for minutes.
- A failure is redacted before it is logged or passed on, because it quotes Codex's stderr.
"""

import logging
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import anyio
from anyio.abc import TaskStatus

from harness.runtimes.codex.config_files import Stamp
from harness.runtimes.codex.launch import PROBE
from harness.runtimes.setup import Setup
from protocol import CodexClient, CodexError, ConnectionClosed, RpcError
from protocol.backoff import Backoff
from protocol.tasks import background

MAX_CRASHES = 5
_HEALTHY_AFTER_S = 30
_BACKOFF = Backoff(first_s=0.05, longest_s=5)

log = logging.getLogger("midturn.codex")


class Unavailable(CodexError):
    """Codex cannot be brought back."""


@dataclass(frozen=True)
class Upkeep:
    probe_s: float | None
    restart_wait_s: float
    """How long other runs get to finish when the server must be restarted."""
    outage_s: float
    """How long to keep trying, beyond `MAX_CRASHES` tries."""


class Basis(NamedTuple):
    """All that decides a thread's settings, beside the runtime's own options."""

    stamp: Stamp
    setup: Setup


class Link:
    """One connection, and what is known about the server behind it."""

    def __init__(self, client: CodexClient) -> None:
        self.client = client
        self.idle_threads: OrderedDict[str, float] = OrderedDict()
        """Loaded threads without a run, and since when."""
        self.loaded_under: dict[str, Basis] = {}
        """The threads whose settings have been checked, and what they were checked against."""
        self.releasing: dict[str, anyio.Event] = {}
        self.proven = False
        """A turn has ended on it, so it is not part of a crash loop."""
        self.retiring = anyio.Event()
        """Set to have the server restarted, once its runs have finished."""
        self.outdated = anyio.Event()
        """The same for a new login, which is no reason to cut a run short, however long."""
        self.suspect = anyio.Event()
        """Set to have the server probed at once."""
        self.runs = 0
        self._unused = anyio.Event()

    @property
    def usable(self) -> bool:
        leaving = self.retiring.is_set() or self.outdated.is_set()
        return not (self.client.connection.failure or leaving)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.runs += 1
        try:
            yield
        finally:
            self.runs -= 1
            if not self.runs:
                self._unused.set()

    async def wait_unused(self) -> None:
        while self.runs:
            self._unused = anyio.Event()
            await self._unused.wait()


class Threads(Protocol):
    async def look_after(self, link: Link) -> None:
        """Is cancelled when the connection has closed."""

    async def connection_lost(self) -> None:
        """Comes before any further connection is opened."""


class Supervisor:
    def __init__(
        self,
        connect: Callable[[], AbstractAsyncContextManager[CodexClient]],
        on_connected: Callable[[Link], None],
        is_final: Callable[[CodexError], bool],
        redact: Callable[[str], str],
        upkeep: Upkeep,
        threads: Threads,
    ) -> None:
        self.restarts = 0
        self.current: Link | None = None
        self._connect = connect
        self._on_connected = on_connected
        self._is_final = is_final
        self._redact = redact
        self._upkeep = upkeep
        self._threads = threads
        self._changed = anyio.Event()
        self._wanted = anyio.Event()
        self._given_up: Unavailable | None = None
        self._final = False

    async def link(self, *, even_if_leaving: bool = False) -> Link:
        """Wait for a working server. Raises `Unavailable` when a round of restarts has failed.

        One that waits to be restarted takes no new work, but what runs on it can be stopped.
        """
        if even_if_leaving and self.current and not self.current.client.connection.failure:
            return self.current
        earlier = self._given_up
        while not (self.current and self.current.usable):
            if self._given_up and (self._final or self._given_up is not earlier):
                raise self._given_up
            self._wanted.set()
            await self._changed.wait()
        return self.current

    async def run(self, *, task_status: TaskStatus[None]) -> None:
        """Raises if the first connection fails. After that it never ends."""
        failure, _ = await self._serve(task_status.started)
        if self.current is None:
            raise failure
        crashes, down_since = 0, anyio.current_time()
        while not self._is_final(failure):
            cause = self._redact(str(failure))
            log.warning("lost Codex: %s", cause)
            await self._threads.connection_lost()
            crashes += 1
            down_s = anyio.current_time() - down_since
            if crashes >= MAX_CRASHES and down_s >= self._upkeep.outage_s:
                log.warning("gave up on Codex after %d failures, until it is needed again", crashes)
                self._wanted = anyio.Event()
                self._announce(Unavailable(f"Codex failed {crashes} times in a row: {cause}"))
                await self._wanted.wait()
                crashes, down_since = 0, anyio.current_time()
            await anyio.sleep(_BACKOFF.pause_s(crashes))
            self.restarts += 1
            failure, healthy = await self._serve(lambda: None)
            if healthy:
                crashes, down_since = 0, anyio.current_time()
        # Such a failure quotes a frame, which may hold a message.
        cause = self._redact(str(failure))
        log.error("gave up on Codex for good: %s", type(failure).__name__)
        log.debug("Codex was given up on because of: %s", cause)
        self._final = True
        self._announce(Unavailable(cause))

    async def _serve(self, on_ready: Callable[[], object]) -> tuple[CodexError, bool]:
        try:
            async with self._connect() as client, background() as tasks:
                link = Link(client)
                if self.current:
                    link.loaded_under = self.current.loaded_under
                self.current = link
                self._on_connected(link)
                self._log_start(client)
                healthy_at = anyio.current_time() + _HEALTHY_AFTER_S
                on_ready()
                self._announce(self._given_up)
                chores: list[Callable[[Link], Coroutine[None, None, None]]]
                chores = [self._probe, self._threads.look_after, self._retire, self._renew]
                for chore in chores:
                    tasks.start_soon(chore, link)
                failure = await client.connection.wait_closed()
        except CodexError as error:
            return error, False
        return failure, link.proven or anyio.current_time() >= healthy_at

    def _log_start(self, client: CodexClient) -> None:
        server = f"Codex {client.server.version}"
        if client.connection.pid is not None:
            server += f" (pid {client.connection.pid})"
        if self.restarts:
            log.info("%s is back, at restart %d", server, self.restarts)
        else:
            log.info("%s is ready", server)

    def _announce(self, given_up: Unavailable | None) -> None:
        self._given_up = given_up
        self._changed.set()
        self._changed = anyio.Event()

    async def _probe(self, link: Link) -> None:
        while self._upkeep.probe_s and not link.client.connection.failure:
            with anyio.move_on_after(self._upkeep.probe_s):
                await link.suspect.wait()
            link.suspect = anyio.Event()
            try:
                with suppress(RpcError):
                    await link.client.request(PROBE, {"limit": 1})
            except CodexError as error:
                link.client.connection.close(ConnectionClosed(f"Codex failed a probe: {error}"))

    async def _renew(self, link: Link) -> None:
        await link.outdated.wait()
        log.warning("the login has changed, so Codex is restarted once its runs have finished")
        await link.wait_unused()
        link.proven = True
        link.client.connection.close(ConnectionClosed("Codex was restarted for a new login"))

    async def _retire(self, link: Link) -> None:
        await link.retiring.wait()
        log.warning("Codex ignored a stop, and is restarted once its other runs have finished")
        with anyio.move_on_after(self._upkeep.restart_wait_s):
            await link.wait_unused()
        link.client.connection.close(ConnectionClosed("Codex ignored a stop, and was restarted"))
