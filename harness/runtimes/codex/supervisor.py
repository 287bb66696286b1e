"""Keeps one app-server's process or connection alive, and within its limit of open files.

A server is judged by an unanswered probe, never by silence: a model may think for minutes.
"""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from pathlib import Path
from typing import Protocol

import anyio
from anyio.abc import TaskGroup

from harness.runtimes import supervision
from harness.runtimes.codex.launch import PROBE, Arguments, Launcher
from harness.runtimes.supervision import Unavailable
from protocol import CodexClient, CodexError, ConnectionClosed, RpcError

__all__ = ["Link", "Supervisor", "Unavailable"]

log = logging.getLogger("midturn.codex")


class Link(supervision.Link):
    """One connection to an app-server."""

    def __init__(self, client: CodexClient) -> None:
        super().__init__(client.connection)
        self.client = client
        self.tasks: TaskGroup | None = None
        """For tasks that end with the connection. `None` once they have been cancelled."""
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


class Listener(Protocol):
    def connected(self, link: Link) -> None: ...

    async def connection_lost(self, cause: CodexError) -> None:
        """No further connection is opened before this returns."""


class Supervisor(supervision.Supervisor[Link]):
    def __init__(
        self,
        connect: Callable[[], AbstractAsyncContextManager[CodexClient]],
        listener: Listener,
        given: Arguments,
        launcher: Launcher,
        redact: Callable[[str], str],
    ) -> None:
        outage_s = 0.0
        if launcher.url and not launcher.replay:
            outage_s = given.reconnect_s
        super().__init__(
            "Codex",
            self._open_link,
            redact,
            log,
            restart_wait_s=given.restart_wait_s,
            outage_s=outage_s,
        )
        self._open_client = connect
        self._listener = listener
        self._launcher = launcher
        self._probe_s = given.probe_s

    @asynccontextmanager
    async def _open_link(self) -> AsyncIterator[Link]:
        async with self._open_client() as client:
            yield Link(client)

    def _connected(self, link: Link, tasks: TaskGroup) -> None:
        link.tasks = tasks
        self._listener.connected(link)
        tasks.start_soon(self._renew, link)
        tasks.start_soon(_close_tasks, link)
        # Probes happen at times that no replay could reproduce.
        if self._probe_s and not self._launcher.replay:
            tasks.start_soon(self._probe, link)

    async def _lost(self) -> None:
        if self.current and self.current.connection.failure:
            await self._listener.connection_lost(self.current.connection.failure)

    def _is_final(self, failure: CodexError) -> bool:
        return self._launcher.is_final(failure)

    def _describe(self, link: Link) -> str:
        return f"Codex {link.client.server.version}"

    async def _probe(self, link: Link) -> None:
        while not link.client.connection.failure:
            with anyio.move_on_after(self._probe_s):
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


async def _close_tasks(link: Link) -> None:
    """At a shutdown, frames are still heard for a moment after the link's tasks have ended."""
    try:
        await anyio.sleep_forever()
    finally:
        link.tasks = None
