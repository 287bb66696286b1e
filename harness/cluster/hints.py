"""Wakes the tasks that poll the store. Polling is the truth: a hint only makes it come sooner."""

import logging
from contextlib import suppress

import anyio

from harness.errors import StoreError
from harness.store.hosts import HostStore
from protocol.tasks import Signal

EVENTS = "news"
POSTS = "posts"
ORPHANS = "orphans"

_POLL_S = 1
_POLL_WITHOUT_HINTS_S = 0.05

log = logging.getLogger("midturn")


class Wakeup:
    """Wakes one task. A wakeup that comes while that task is busy is kept for its next wait."""

    def __init__(self) -> None:
        self._is_due = False
        self._signal = Signal()

    def set(self) -> None:
        self._is_due = True
        self._signal.notify()

    async def wait(self, at_most_s: float = float("inf")) -> None:
        if self._is_due:
            await anyio.lowlevel.checkpoint()  # A task that is always due must not starve others.
        with anyio.move_on_after(at_most_s):
            await self._signal.until(lambda: self._is_due)
        self._is_due = False


class Hints:
    def __init__(self, hosts: HostStore) -> None:
        self.wakeups: dict[str, Wakeup] = {}
        """By topic."""
        self.poll_s: float = _POLL_S
        self._hosts = hosts
        self._unsent: set[str] = set()
        self._to_send = Wakeup()

    def send(self, topic: str) -> None:
        self._unsent.add(topic)
        self._to_send.set()

    async def keep_sending(self) -> None:
        """Apart from the commits, since NOTIFY would make each of those wait for the last."""
        while True:
            await self._to_send.wait()
            topics, self._unsent = self._unsent, set()
            with suppress(StoreError):
                await self._hosts.hint(topics)

    async def keep_listening(self) -> None:
        while True:
            try:
                await self._listen()
            except StoreError as error:
                log.debug("no hints are heard: %s", error)
            await anyio.sleep(_POLL_S)

    async def _listen(self) -> None:
        async with self._hosts.hints() as topics:
            for wakeup in self.wakeups.values():
                wakeup.set()
            if topics is None:
                log.info("hints do not pass the connection pooler, so this host polls more often")
                self.poll_s = _POLL_WITHOUT_HINTS_S
                await anyio.sleep_forever()
                return
            async for topic in topics:
                if topic in self.wakeups:
                    self.wakeups[topic].set()
