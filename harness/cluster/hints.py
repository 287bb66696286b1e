"""Wakes the tasks that poll the store. Polling is the truth: a hint only makes it come sooner."""

import logging
from contextlib import suppress

import anyio

from harness.errors import StoreError
from harness.store.hosts import HostStore

NEWS = "news"
POSTS = "posts"
ORPHANS = "orphans"

_POLL_S = 1
_POLL_WITHOUT_HINTS_S = 0.05

log = logging.getLogger("midturn")


class Bell:
    """For one waiter. A ring that comes while it is busy is kept for its next wait."""

    def __init__(self) -> None:
        self._rung = anyio.Event()

    def ring(self) -> None:
        self._rung.set()

    async def wait(self, at_most_s: float = float("inf")) -> None:
        with anyio.move_on_after(at_most_s):
            await self._rung.wait()
        self._rung = anyio.Event()


class Hints:
    def __init__(self, hosts: HostStore) -> None:
        self.bells: dict[str, Bell] = {}
        """By topic."""
        self.poll_s: float = _POLL_S
        self._hosts = hosts
        self._unsent: set[str] = set()
        self._to_send = Bell()

    def give(self, topic: str) -> None:
        self._unsent.add(topic)
        self._to_send.ring()

    async def keep_giving(self) -> None:
        """Apart from the commits, since NOTIFY would make each of those wait for the last."""
        while True:
            await self._to_send.wait()
            topics, self._unsent = self._unsent, set()
            with suppress(StoreError):
                await self._hosts.hint(topics)

    async def keep_hearing(self) -> None:
        while True:
            try:
                await self._hear()
            except StoreError as error:
                log.debug("no hints are heard: %s", error)
            await anyio.sleep(_POLL_S)

    async def _hear(self) -> None:
        async with self._hosts.hints() as topics:
            for bell in self.bells.values():
                bell.ring()
            if topics is None:
                log.info("hints do not pass the connection pooler, so this host polls more often")
                self.poll_s = _POLL_WITHOUT_HINTS_S
                await anyio.sleep_forever()
                return
            async for topic in topics:
                if topic in self.bells:
                    self.bells[topic].ring()
