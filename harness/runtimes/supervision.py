"""Keeps one agent's process alive, or the connection to it.

Invariants:

- There is one connection at a time, and only `Supervisor.run` opens one. Two children would fight
  over the same conversations.
- What is known about a process lives on its `Link`, and goes with it.
- Nobody waits for an agent for ever. After a round of failures every waiter gets `Unavailable`,
  and the next round begins only when somebody asks again, so a broken agent is not run in a loop.
- A failure is redacted before it is logged or passed on, because it quotes the agent's stderr.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Generic, Protocol, TypeVar

import anyio
from anyio.abc import TaskGroup, TaskStatus

from protocol.backoff import Backoff
from protocol.errors import AgentError, ConnectionClosed
from protocol.tasks import Signal, background

MAX_CRASHES = 5
_HEALTHY_AFTER_S = 30
_BACKOFF = Backoff(first_s=0.05, longest_s=5)


class Unavailable(AgentError):
    """The agent cannot be brought back."""


class Closable(Protocol):
    """What is needed of a connection. `protocol.Connection` is one."""

    failure: AgentError | None
    pid: int | None

    async def wait_closed(self) -> AgentError: ...

    def close(self, failure: AgentError) -> None: ...


class Link:
    """One connection. A runtime adds what it knows about the agent behind it."""

    def __init__(self, connection: Closable) -> None:
        self.connection = connection
        self.proven = False
        """A turn has ended on it, so it is not part of a crash loop."""
        self.retiring = anyio.Event()
        """Set to have an agent that ignored a stop restarted, once its runs have finished."""
        self.runs = 0
        self._run_ended = Signal()

    @property
    def usable(self) -> bool:
        return not (self.connection.failure or self.retiring.is_set())

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.runs += 1
        try:
            yield
        finally:
            self.runs -= 1
            self._run_ended.notify()

    async def wait_unused(self) -> None:
        await self._run_ended.until(lambda: not self.runs)


L = TypeVar("L", bound=Link)


class Supervisor(Generic[L]):
    """Opens a link with `connect`, and opens another whenever that one is lost."""

    def __init__(
        self,
        name: str,
        connect: Callable[[], AbstractAsyncContextManager[L]],
        redact: Callable[[str], str],
        log: logging.Logger,
        *,
        restart_wait_s: float = 0,
        outage_s: float = 0,
    ) -> None:
        """`connect` raises an `AgentError` if the agent does not come up.

        Messages to `log` call the agent `name`, and pass its failures through `redact`.
        `restart_wait_s` is how long other runs get to finish when the agent must be restarted, and
        `outage_s` how long to keep trying, beyond `MAX_CRASHES` tries.
        """
        self.restarts = 0
        self.current: L | None = None
        self._name = name
        self._connect = connect
        self._redact = redact
        self._log = log
        self._restart_wait_s = restart_wait_s
        self._outage_s = outage_s
        self._changed = Signal()
        self._wanted = Signal()
        self._given_up: Unavailable | None = None
        self._final = False

    async def link(self, *, even_if_leaving: bool = False) -> L:
        """Wait for a working agent. Raises `Unavailable` when a round of restarts has failed.

        An agent that waits to be restarted takes no new work. `even_if_leaving` returns it all the
        same, so that what runs on it can be stopped.
        """
        if even_if_leaving and self.current and not self.current.connection.failure:
            return self.current
        earlier = self._given_up
        while not (self.current and self.current.usable):
            if self._given_up and (self._final or self._given_up is not earlier):
                raise self._given_up
            self._wanted.notify()
            await self._changed.wait()
        return self.current

    def try_again(self) -> None:
        """Begin a new round if the last one has failed, without waiting for it."""
        self._wanted.notify()

    async def run(
        self, must_start: bool = True, *, task_status: TaskStatus[AgentError | None]
    ) -> None:
        """Raises if the first connection fails. After that it never ends.

        Without `must_start`, it passes that failure to `task_status`, and goes on trying.
        """
        failure, _ = await self._serve(lambda: task_status.started(None))
        if self.current is None and must_start:
            raise failure
        if self.current is None:
            task_status.started(failure)
        crashes, down_since = 0, anyio.current_time()
        while not self._is_final(failure):
            cause = self._redact(str(failure))
            self._log.warning("lost %s: %s", self._name, cause)
            await self._lost()
            crashes += 1
            down_s = anyio.current_time() - down_since
            if crashes >= MAX_CRASHES and down_s >= self._outage_s:
                self._log.warning(
                    "gave up on %s after %d failures, until it is needed again", self._name, crashes
                )
                self._announce(
                    Unavailable(f"{self._name} failed {crashes} times in a row: {cause}")
                )
                await self._wanted.wait()
                crashes, down_since = 0, anyio.current_time()
            await anyio.sleep(_BACKOFF.pause_s(crashes))
            self.restarts += 1
            failure, healthy = await self._serve(lambda: None)
            if healthy:
                crashes, down_since = 0, anyio.current_time()
        # Such a failure quotes a frame, which may hold a message.
        cause = self._redact(str(failure))
        self._log.error("gave up on %s for good: %s", self._name, type(failure).__name__)
        self._log.debug("%s was given up on because of: %s", self._name, cause)
        self._final = True
        self._announce(Unavailable(cause))

    # What a runtime may override

    def _connected(self, link: L, tasks: TaskGroup) -> None:
        """The link is `current` by now. `tasks` end with its connection."""

    async def _lost(self) -> None:
        """Comes before any further connection is opened."""

    def _is_final(self, failure: AgentError) -> bool:
        return False

    def _describe(self, link: L) -> str:
        return self._name

    # One connection

    async def _serve(self, on_ready: Callable[[], object]) -> tuple[AgentError, bool]:
        try:
            async with self._connect() as link, background() as tasks:
                self.current = link
                self._connected(link, tasks)
                self._log_start(link)
                healthy_at = anyio.current_time() + _HEALTHY_AFTER_S
                on_ready()
                self._announce(self._given_up)
                tasks.start_soon(self._retire, link)
                failure = await link.connection.wait_closed()
        except AgentError as error:
            return error, False
        return failure, link.proven or anyio.current_time() >= healthy_at

    def _log_start(self, link: L) -> None:
        agent = self._describe(link)
        if link.connection.pid is not None:
            agent += f" (pid {link.connection.pid})"
        if self.restarts:
            self._log.info("%s is back, at restart %d", agent, self.restarts)
        else:
            self._log.info("%s is ready", agent)

    def _announce(self, given_up: Unavailable | None) -> None:
        self._given_up = given_up
        self._changed.notify()

    async def _retire(self, link: L) -> None:
        await link.retiring.wait()
        self._log.warning(
            "%s ignored a stop, and is restarted once its other runs have finished", self._name
        )
        with anyio.move_on_after(self._restart_wait_s):
            await link.wait_unused()
        link.connection.close(ConnectionClosed(f"{self._name} ignored a stop, and was restarted"))
