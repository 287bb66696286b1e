"""Deletes this host's copies of the sessions that any host has forgotten.

Nothing records which hosts have had a session, or what a machine has deleted in an earlier life.
So each term goes through all that was ever forgotten, which is cheap where nothing is left of it.
"""

import logging
from collections.abc import Awaitable, Callable, Sequence

import anyio

from harness.cluster.hints import Hints, Wakeup
from harness.cluster.inbox import Inbox
from harness.cluster.lease import Lease
from harness.store.hosts import FORGOTTEN_HINT, Leftover
from protocol.tasks import foreign_code

_POLL_S = 2
_RETRY_S = 30

log = logging.getLogger("midturn")


async def keep_forgetting(
    lease: Lease,
    hints: Hints,
    inbox: Inbox,
    delete: Callable[[Sequence[Leftover]], Awaitable[None]],
) -> None:
    wakeup = hints.wakeups[FORGOTTEN_HINT] = Wakeup()
    failed: list[range] = []
    """Only numbers are kept, since a session may take a thread up again before the next try."""
    retry_at = 0.0

    async def read(after: int) -> list[Leftover]:
        return await lease.retry(lease.hosts.leftovers, lease.term, after)

    async def try_deleting(leftovers: Sequence[Leftover]) -> None:
        nonlocal retry_at
        try:
            with foreign_code():
                await delete(leftovers)
        except Exception as error:
            log.warning("a copy of a forgotten session is left, and is tried again: %s", error)
            failed.append(range(leftovers[0].number, leftovers[-1].number + 1))
            retry_at = anyio.current_time() + _RETRY_S

    after = 0
    while True:
        before = after, len(failed)
        while found := await read(after):
            await try_deleting(found)
            await inbox.delete_done()  # An answer may hold the session's history.
            after = found[-1].number
        if anyio.current_time() >= retry_at:
            for _ in range(len(failed)):
                numbers = failed.pop(0)
                due = [each for each in await read(numbers.start - 1) if each.number in numbers]
                if due:
                    await try_deleting(due)
        if not failed and before != (after, 0):
            log.info("this host has no copy left of any forgotten session")
        await wakeup.wait(_POLL_S)
