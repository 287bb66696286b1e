"""Deletes this host's copies of the sessions that any host has forgotten.

Nothing records which hosts have had a session, or what a machine has deleted in an earlier life.
So each term goes through all that was ever forgotten, which is cheap where nothing is left of it.
"""

import logging
from collections.abc import Awaitable, Callable, Sequence

import anyio

from harness.cluster.hints import Bell, Hints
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
    bell = hints.bells[FORGOTTEN_HINT] = Bell()
    after = 0
    failed: list[Leftover] = []
    retry_at = 0.0
    while True:
        found = await lease.insist(lease.hosts.leftovers, lease.term, after)
        due = found
        if failed and anyio.current_time() >= retry_at:
            due, failed = [*failed, *due], []
        try:
            if due:
                with foreign_code():
                    await delete(due)
        except Exception as error:
            log.warning("a copy of a forgotten session is left, and is tried again: %s", error)
            failed += due
            retry_at = anyio.current_time() + _RETRY_S
        if found:
            await inbox.delete_done()  # An answer may hold the session's history.
            after = found[-1].number
        else:
            await bell.wait(_POLL_S)
