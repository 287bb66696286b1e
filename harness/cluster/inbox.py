"""Carries calls to the hosts that own their sessions, and answers those that come here.

A call is addressed to one term, which carries it out once at most. If that term ends first, the
caller hears so, and decides whether the call can be made again.
"""

import secrets
from collections.abc import Awaitable, Callable

import anyio
from anyio.abc import TaskGroup

from harness.cluster.hints import Hints, Wakeup
from harness.cluster.lease import Lease
from harness.store.hosts import mail_hint

_MAX_SERVING = 2000
"""Further calls wait in the store."""


class OwnerGone(Exception):
    def __init__(self, *, was_sent: bool) -> None:
        self.was_sent = was_sent


class _Awaited:
    def __init__(self) -> None:
        self.came = anyio.Event()
        self.answer: bytes | None = None


class Inbox:
    def __init__(self, lease: Lease, hints: Hints) -> None:
        self._lease = lease
        self._hints = hints
        self._wakeup = Wakeup()
        self._awaited: dict[str, _Awaited] = {}
        self._serving: set[str] = set()
        self._done: set[str] = set()

    async def call(self, owner: str, request: bytes) -> bytes:
        """Raises `OwnerGone`. Call it in `while_held`."""
        lease, call_id, awaited = self._lease, secrets.token_hex(12), _Awaited()
        try:
            # Shielded, so that a cancelled call cannot turn up behind its caller's next one.
            with anyio.CancelScope(shield=True):
                sent = await lease.retry(lease.hosts.send, lease.term, owner, call_id, request)
            if not sent:
                raise OwnerGone(was_sent=False)
            self._awaited[call_id] = awaited
            self._wakeup.set()  # The hint of its answer may have come already.
            await awaited.came.wait()
        finally:
            self._awaited.pop(call_id, None)
            self._done.add(call_id)
        if awaited.answer is None:
            raise OwnerGone(was_sent=True)
        return awaited.answer

    def look(self) -> None:
        self._wakeup.set()

    async def delete_done(self) -> None:
        """At once, and not with the next look. Repeating it there does no harm."""
        lease = self._lease
        await lease.retry(lease.hosts.mail, lease.term, list(self._serving), [], set(self._done))

    async def keep_collecting(
        self, serve: Callable[[bytes], Awaitable[tuple[str, bytes]]], tasks: TaskGroup
    ) -> None:
        """`serve` gives the caller's term, and the answer."""
        lease, topic = self._lease, mail_hint(self._lease.term)
        self._hints.wakeups[topic] = self._wakeup
        try:
            while True:
                await self._wakeup.wait(self._hints.poll_s)
                done, self._done = self._done, set()
                ids = list(self._serving), list(self._awaited), done
                mail = await lease.retry(lease.hosts.mail, lease.term, *ids)
                for call_id, answer in mail.answers.items():
                    self._hand_over(call_id, answer)
                for call_id, request in mail.calls[: _MAX_SERVING - len(self._serving)]:
                    self._serving.add(call_id)
                    tasks.start_soon(lease.serve, self._answer, serve, call_id, request)
                if not mail.is_all and len(self._serving) < _MAX_SERVING:
                    self._wakeup.set()
        finally:
            del self._hints.wakeups[topic]

    def _hand_over(self, call_id: str, answer: bytes | None) -> None:
        awaited = self._awaited.pop(call_id, None)
        if awaited:
            awaited.answer = answer
            awaited.came.set()

    async def _answer(
        self, serve: Callable[[bytes], Awaitable[tuple[str, bytes]]], call_id: str, request: bytes
    ) -> None:
        caller, answer = await serve(request)
        await self._lease.retry(self._lease.hosts.answer, call_id, answer)
        self._serving.remove(call_id)
        self._hints.send(mail_hint(caller))
