"""Has each call carried out by its session's owner: here, or on another host.

A host's calls for one session reach the owner in the order in which they were made. Each holds the
router's lock for its session until it is carried out here, or has its answer from another host.
"""

import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, TypeVar

from anyio.abc import TaskGroup
from msgspec.structs import replace

from harness import log
from harness.cluster import wire
from harness.cluster.inbox import Inbox, OwnerGone
from harness.cluster.lease import Lease
from harness.cluster.ownership import Ownership
from harness.cluster.wire import CallKind, Function, Moved, submit, to_payload
from harness.errors import ConfigError, MidturnError, StoreError
from harness.events import ReceiptChanged
from harness.host.session_calls import SessionCalls
from harness.intake.submission import Submission
from harness.sessions.registry import SessionLocks
from harness.store.hosts import LeaseLost
from harness.team import Team

_KNOWN_OWNERS = 10_000
_Result = TypeVar("_Result")


class Router:
    def __init__(
        self,
        name: str,
        lease: Lease,
        ownership: Ownership,
        inbox: Inbox,
        calls: SessionCalls,
        team: Team,
        tasks: TaskGroup,
    ) -> None:
        self._name = name
        self._lease = lease
        self._ownership = ownership
        self._inbox = inbox
        self._calls = calls
        self._team = team
        self._tasks = tasks
        self._locks = SessionLocks()
        self._last_owners: dict[str, str] = {}
        """By session. It saves asking the store, and a host that is asked in vain says so."""

    async def call(self, function: Function, session: str, arguments: Sequence[Any]) -> Any:
        here = partial(self._carry_out, function, session, arguments)
        there = partial(self._forward, function, session, arguments)
        return await self._route(wire.CALL_KINDS[function], session, here, there)

    async def submit(self, submission: Submission) -> tuple[ReceiptChanged, bool]:
        """Returns the receipt, and whether this host has made it."""
        session = submission.message.session

        async def here() -> tuple[ReceiptChanged, bool]:
            return (await self._calls.intake.accept(submission)).snapshot(), True

        async def there(owner: str) -> tuple[ReceiptChanged, bool]:
            payload = await to_payload(submission, self._team)
            return await self._forward(submit, session, [payload], owner), False

        return await self._route(CallKind.REPEATABLE, session, here, there)

    async def clear_lane(self, lane: str) -> int:
        with self._lease.while_held():
            cleared = await self._calls.clear_lane(lane)
            for other in self._lease.membership.others:
                cleared += await self._forward(wire.clear_lane, lane, [], other)
        return cleared

    async def serve(self, data: bytes) -> tuple[str, bytes]:
        request = wire.read_request(data)
        try:
            return request.caller, wire.write_result(await self._serve(request))
        except LeaseLost:
            raise
        except (MidturnError, Moved) as error:
            return request.caller, wire.write_error(error)
        except Exception as error:
            log.write(logging.ERROR, "another host's call failed", request.session, error=error)
            return request.caller, wire.write_error(error)

    async def _serve(self, request: wire.Request) -> object:
        function, arguments = wire.read_call(request)
        session = request.session
        if function is wire.clear_lane:
            return await function(self._calls, session)
        with self._lease.while_held(), self._ownership.calling(session):
            if await self._ownership.find_owner(session) != self._lease.term:
                raise Moved
            result = await self._carry_out(function, session, arguments)
        if function is wire.give_up and result and self._ownership.can_release(session):
            self._ownership.release({session: None}, self._tasks)
        return result

    async def _route(
        self,
        kind: CallKind,
        session: str,
        here: Callable[[], Awaitable[_Result]],
        there: Callable[[str], Awaitable[_Result]],
    ) -> _Result:
        with self._lease.while_held(), self._ownership.calling(session):
            async with AsyncExitStack() as stack:
                if kind in (CallKind.REPEATABLE, CallKind.ONCE):
                    await stack.enter_async_context(self._locks.lock(session))
                owner = await self._find_owner(session)
                while owner != self._lease.term:
                    try:
                        return await there(owner)
                    except Moved:
                        pass
                    except OwnerGone as gone:
                        if gone.was_sent and kind in (CallKind.ONCE, CallKind.LONG):
                            raise _unknown_fate() from None
                    self._last_owners.pop(session, None)
                    owner = await self._find_owner(session)
            return await here()

    async def _find_owner(self, session: str) -> str:
        known = self._last_owners.get(session)
        capacity = self._lease.membership.others.get(known or "")
        if known and capacity and capacity.accepting and session not in self._ownership.owned:
            return known
        owner = await self._ownership.find_owner(session)
        if len(self._last_owners) >= _KNOWN_OWNERS:
            self._last_owners.clear()
        if owner != self._lease.term:
            self._last_owners[session] = owner
        return owner

    async def _forward(
        self, function: Function, session: str, arguments: Sequence[Any], owner: str
    ) -> Any:
        request = wire.write_request(self._lease.term, function, session, arguments)
        try:
            return wire.read_answer(function, await self._inbox.call(owner, request))
        except OwnerGone:
            if function is wire.clear_lane:
                return 0
            raise

    async def _carry_out(self, function: Function, session: str, arguments: Sequence[Any]) -> Any:
        if function is SessionCalls.fork:
            return await self._fork(session, *arguments)
        result = await function(self._calls, session, *arguments)
        if function is SessionCalls.status and result.state != "idle":
            return replace(result, owner=self._name)
        return result

    async def _fork(self, session: str, new_session: str, before: str | None) -> None:
        """One commit writes the copy, so one host must own both."""
        with self._ownership.calling(new_session):
            owner = await self._ownership.find_owner(new_session)
            while owner != self._lease.term:
                if not await self._ask_for(new_session, owner):
                    raise ConfigError(f"the session {new_session!r:.60} has a conversation already")
                owner = await self._ownership.find_owner(new_session)
            await self._calls.fork(session, new_session, before)

    async def _ask_for(self, session: str, owner: str) -> bool:
        try:
            return bool(await self._forward(wire.give_up, session, [], owner))
        except (Moved, OwnerGone):
            return True


def _unknown_fate() -> StoreError:
    return StoreError(
        "the session's host died before it answered, so the call may or may not have been "
        "carried out; look at the session before making it again"
    )
