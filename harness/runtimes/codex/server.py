"""What the supervision of an app-server adds to that of any agent.

Invariants:

- What is known about loaded threads lives on a `Link`, and goes with it. Only the threads'
  configurations are handed on, since a remote server outlives its connections.
- A server is judged by an unanswered probe, never by silence: a model may think for minutes.
"""

import logging
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

import anyio
from anyio.abc import TaskGroup
from msgspec import Struct

from harness.runtimes import supervision
from harness.runtimes.codex.config_files import Stamp
from harness.runtimes.codex.launch import PROBE
from harness.runtimes.setup import Setup
from harness.runtimes.supervision import Unavailable
from protocol import CodexClient, CodexError, ConnectionClosed, RpcError

__all__ = ["Basis", "Link", "Supervisor", "Unavailable", "Upkeep"]

log = logging.getLogger("midturn.codex")


class Upkeep(Struct, frozen=True):
    probe_s: float | None
    restart_wait_s: float
    """How long other runs get to finish when the server must be restarted."""
    outage_s: float
    """How long to keep trying, beyond `MAX_CRASHES` tries."""


class Basis(NamedTuple):
    """All that decides a thread's settings, beside the runtime's own options."""

    stamp: Stamp
    setup: Setup


class Link(supervision.Link):
    """One connection, and what is known about the server behind it."""

    def __init__(self, client: CodexClient) -> None:
        super().__init__(client.connection)
        self.client = client
        self.idle_threads: OrderedDict[str, float] = OrderedDict()
        """Loaded threads without a run, and since when."""
        self.loaded_under: dict[str, Basis] = {}
        """The threads whose settings have been checked, and what they were checked against."""
        self.releasing: dict[str, anyio.Event] = {}
        self.outdated = anyio.Event()
        """Set to have the server restarted for a new login, however long its runs take."""
        self.suspect = anyio.Event()
        """Set to have the server probed at once."""

    @property
    def home(self) -> Path:
        """Codex's own folder, on the server's machine."""
        if self.client.server.codex_home is None:
            raise Unavailable("this Codex does not name its home; upgrade it")
        return Path(self.client.server.codex_home)

    @property
    def usable(self) -> bool:
        return super().usable and not self.outdated.is_set()


class Threads(Protocol):
    async def look_after(self, link: Link) -> None:
        """Is cancelled when the connection has closed."""

    async def connection_lost(self) -> None:
        """Comes before any further connection is opened."""


class Supervisor(supervision.Supervisor[Link]):
    def __init__(
        self,
        connect: Callable[[], AbstractAsyncContextManager[CodexClient]],
        on_connected: Callable[[Link], None],
        is_final: Callable[[CodexError], bool],
        redact: Callable[[str], str],
        upkeep: Upkeep,
        threads: Threads,
    ) -> None:
        super().__init__(
            "Codex",
            self._open_link,
            redact,
            log,
            restart_wait_s=upkeep.restart_wait_s,
            outage_s=upkeep.outage_s,
        )
        self._open_client = connect
        self._on_connected = on_connected
        self._ends_for_good = is_final
        self._upkeep = upkeep
        self._threads = threads

    @asynccontextmanager
    async def _open_link(self) -> AsyncIterator[Link]:
        async with self._open_client() as client:
            link = Link(client)
            if self.current:
                link.loaded_under = self.current.loaded_under
            yield link

    def _connected(self, link: Link, tasks: TaskGroup) -> None:
        self._on_connected(link)
        tasks.start_soon(self._probe, link)
        tasks.start_soon(self._threads.look_after, link)
        tasks.start_soon(self._renew, link)

    async def _lost(self) -> None:
        await self._threads.connection_lost()

    def _is_final(self, failure: CodexError) -> bool:
        return self._ends_for_good(failure)

    def _describe(self, link: Link) -> str:
        return f"Codex {link.client.server.version}"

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
