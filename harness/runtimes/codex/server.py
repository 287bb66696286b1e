"""Keeps one app-server alive: restarts it, probes it, and releases its idle threads."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from dataclasses import dataclass

import anyio
from anyio.abc import TaskStatus

from harness.runtimes.codex.launch import PROBE
from protocol import CodexClient, CodexError, ConnectionClosed, RpcError
from protocol.backoff import Backoff
from protocol.tasks import background

MAX_CRASHES = 5
MAX_IDLE_THREADS = 200
_HEALTHY_AFTER_S = 30
_BACKOFF = Backoff(first_s=0.05, longest_s=5)

log = logging.getLogger("midturn.codex")


class Unavailable(CodexError):
    """Codex cannot be brought back."""


@dataclass(frozen=True)
class Upkeep:
    probe_s: float | None
    idle_s: float | None
    restart_wait_s: float
    """How long other runs get to finish when the server must be restarted."""
    outage_s: float
    """How long to keep trying, beyond `MAX_CRASHES` tries."""


class Link:
    """One connection, and what is known about the server behind it."""

    def __init__(self, client: CodexClient) -> None:
        self.client = client
        self.idle_threads: OrderedDict[str, float] = OrderedDict()
        """Loaded threads without a run, and since when."""
        self.releasing: dict[str, anyio.Event] = {}
        self.running_turns: dict[str, str] = {}
        self.lingering: dict[str, set[str]] = {}
        """By thread: commands that finished runs left running on purpose, such as a dev server."""
        self.proven = False
        """A turn has ended on it, so it is not part of a crash loop."""
        self.retiring = anyio.Event()
        self.suspect = anyio.Event()
        self.runs = 0
        self._unused = anyio.Event()

    @property
    def usable(self) -> bool:
        return not (self.client.connection.failure or self.retiring.is_set())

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


class Supervisor:
    def __init__(
        self,
        connect: Callable[[], AbstractAsyncContextManager[CodexClient]],
        is_final: Callable[[CodexError], bool],
        upkeep: Upkeep,
    ) -> None:
        self.restarts = 0
        self.current: Link | None = None
        self._connect = connect
        self._is_final = is_final
        self._upkeep = upkeep
        self._changed = anyio.Event()
        self._wanted = anyio.Event()
        self._verdict: Unavailable | None = None
        self._final = False

    async def link(self) -> Link:
        """Wait for a working server. Raises `Unavailable` when a round of restarts has failed."""
        earlier = self._verdict
        while not (self.current and self.current.usable):
            if self._verdict and (self._final or self._verdict is not earlier):
                raise self._verdict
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
            log.warning("lost Codex: %s", failure)
            crashes += 1
            if (
                crashes >= MAX_CRASHES
                and anyio.current_time() - down_since >= self._upkeep.outage_s
            ):
                self._wanted = anyio.Event()
                self._announce(Unavailable(f"Codex failed {crashes} times in a row: {failure}"))
                await self._wanted.wait()
                crashes, down_since = 0, anyio.current_time()
            await anyio.sleep(_BACKOFF.pause_s(crashes))
            self.restarts += 1
            failure, healthy = await self._serve(lambda: None)
            if healthy:
                crashes, down_since = 0, anyio.current_time()
        self._final = True
        self._announce(Unavailable(str(failure)))

    async def _serve(self, on_ready: Callable[[], object]) -> tuple[CodexError, bool]:
        try:
            async with self._connect() as client, background() as tasks:
                link = Link(client)
                if self.current:
                    link.lingering = self.current.lingering
                self.current = link
                healthy_at = anyio.current_time() + _HEALTHY_AFTER_S
                on_ready()
                self._announce(self._verdict)
                chores: list[Callable[[Link], Coroutine[None, None, None]]]
                chores = [self._probe, self._release_idle, self._retire]
                for chore in chores:
                    tasks.start_soon(chore, link)
                failure = await client.connection.wait_closed()
        except CodexError as error:
            return error, False
        return failure, link.proven or anyio.current_time() >= healthy_at

    def _announce(self, verdict: Unavailable | None) -> None:
        self._verdict = verdict
        self._changed.set()
        self._changed = anyio.Event()

    async def _probe(self, link: Link) -> None:
        """Silence proves nothing, since a model may think for minutes. An unanswered probe does."""
        while self._upkeep.probe_s and not link.client.connection.failure:
            with anyio.move_on_after(self._upkeep.probe_s):
                await link.suspect.wait()
            link.suspect = anyio.Event()
            try:
                with suppress(RpcError):
                    await link.client.request(PROBE, {"limit": 1})
            except CodexError as error:
                link.client.connection.close(ConnectionClosed(f"Codex failed a probe: {error}"))

    async def _release_idle(self, link: Link) -> None:
        idle_s, idle = self._upkeep.idle_s, link.idle_threads
        while idle_s:
            await anyio.sleep(min(idle_s, 5))
            while idle:
                thread, since = next(iter(idle.items()))
                if len(idle) <= MAX_IDLE_THREADS and anyio.current_time() < since + idle_s:
                    break
                del idle[thread]
                link.lingering.pop(thread, None)
                link.releasing[thread] = anyio.Event()
                try:
                    with suppress(CodexError):
                        await link.client.request("thread/unsubscribe", {"threadId": thread})
                finally:
                    link.releasing.pop(thread).set()

    async def _retire(self, link: Link) -> None:
        await link.retiring.wait()
        with anyio.move_on_after(self._upkeep.restart_wait_s):
            await link.wait_unused()
        link.client.connection.close(ConnectionClosed("Codex ignored a stop, and was restarted"))
