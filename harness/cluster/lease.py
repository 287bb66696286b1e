"""One host's lease on all that it owns.

The store ends a term when its lease has run out by the store's clock. The host counts from before
it asked for each renewal, so by its own clock it gives up earlier, with time left to stop its runs.
"""

import itertools
import logging
import math
import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import ParamSpec, TypeVar, TypeVarTuple

import anyio

from harness.errors import StoreError
from harness.store.hosts import Capacity, HostStore, LeaseLost, Membership, StoreAway
from protocol.backoff import Backoff

_WORKING_SHARE = 0.7
"""Of a lease: how long after its last renewal a host goes on working."""
_STOPPING_SHARE = 0.9
"""By then it has stopped its runs. The watchdog ends every program that is left."""
_PAUSES = Backoff(0.05, 0.5)

_Arguments = ParamSpec("_Arguments")
_Values = TypeVarTuple("_Values")
_Result = TypeVar("_Result")

log = logging.getLogger("midturn")


class Lease:
    def __init__(self, hosts: HostStore, lease_s: float) -> None:
        self.term = secrets.token_hex(8)
        self.hosts = hosts
        self.lease_s = lease_s
        self.renew_every_s = min(lease_s / 10, 1)
        self.membership = Membership({}, [])
        """As of the last renewal."""
        self.lost: LeaseLost | None = None
        self.on_lost: Callable[[LeaseLost], None] = lambda error: None
        self.on_deadline_moved: Callable[[], None] = lambda: None
        """Called when `stopped_by` has changed."""
        self._renewed_at = -math.inf
        self._scopes: set[anyio.CancelScope] = set()
        self._renewing = anyio.Lock()

    @property
    def stopped_by(self) -> float:
        return self._renewed_at + self.lease_s * _STOPPING_SHARE

    @property
    def _works_until(self) -> float:
        return self._renewed_at + self.lease_s * _WORKING_SHARE

    async def begin(self, name: str) -> None:
        self._renewed_at = anyio.current_time()
        await self.hosts.join(self.term, name, self.lease_s)

    async def renew(self, capacity: Callable[[], Capacity]) -> None:
        """One at a time, so that an older `capacity` cannot replace a newer one."""
        async with self._renewing:
            asked_at = anyio.current_time()
            membership = await self.retry(self.hosts.renew, self.term, self.lease_s, capacity())
            self.check()
            self.membership, self._renewed_at = membership, asked_at
            self.on_deadline_moved()

    async def watch(self) -> None:
        """Returns once the lease is lost."""
        while not self.lost and anyio.current_time() < self._works_until:
            await anyio.sleep_until(self._works_until)
        self._expire()

    def check(self) -> None:
        """Raise `LeaseLost` if so. After a freeze, a task may wake before `watch` does."""
        if anyio.current_time() >= self._works_until:
            self._expire()
        if self.lost:
            raise self.lost

    def lose(self, error: StoreError) -> None:
        if self.lost:
            return
        if isinstance(error, LeaseLost):
            # No time is left to stop runs: another host may have its sessions already.
            self._renewed_at = -math.inf
            self.on_deadline_moved()
        self._end(str(error))

    def close(self) -> None:
        """The term has ended in good order."""
        self.lost = self.lost or LeaseLost("this host has left the store")
        self._cancel_waits()

    @contextmanager
    def while_held(self) -> Iterator[None]:
        """Cuts the block short with `LeaseLost`."""
        self.check()
        with anyio.CancelScope() as scope:
            self._scopes.add(scope)
            try:
                yield
            finally:
                self._scopes.discard(scope)
        if scope.cancelled_caught:
            assert self.lost
            raise self.lost

    async def serve(self, task: Callable[[*_Values], Awaitable[None]], *values: *_Values) -> None:
        """Run a task of the term, which ends quietly when the lease is lost."""
        with suppress(LeaseLost):
            await task(*values)

    async def retry(
        self,
        call: Callable[_Arguments, Awaitable[_Result]],
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> _Result:
        """Try until the store answers. Any other failure ends the term, and raises `LeaseLost`."""
        with self.while_held():
            for tries in itertools.count():
                try:
                    return await call(*args, **kwargs)
                except StoreAway as error:
                    log.warning("%s; trying again", error)
                except StoreError as error:
                    self.lose(error)
                    break
                await anyio.sleep(_PAUSES.pause_s(tries))
        assert self.lost
        raise self.lost

    def _expire(self) -> None:
        if not self.lost:
            self._end("it could not be renewed in time")

    def _end(self, why: str) -> None:
        self.lost = LeaseLost(
            f"this host has lost its lease on the store ({why}); the call may or may not have "
            "been carried out, and a message can be sent again under the same id"
        )
        log.error("this host has lost its lease on the store, and stops its runs: %s", why)
        self.on_lost(self.lost)
        self._cancel_waits()

    def _cancel_waits(self) -> None:
        for scope in self._scopes:
            scope.cancel()
