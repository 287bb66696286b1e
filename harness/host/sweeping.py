"""Finds the worktrees that have been idle for long, and has their sessions' owners remove them."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING

import anyio
from anyio.to_thread import run_sync

from harness import log
from harness.errors import MidturnError
from harness.sessions import workspace
from harness.store.contract import Store

if TYPE_CHECKING:
    from harness.workspaces.worktrees import Worktrees

FIRST_SWEEP_S = 60
SWEEP_EVERY_S = 3600

_PAGE = 1000


async def keep_sweeping(
    worktrees: "Worktrees | None", store: Store, remove: Callable[[str], Awaitable[None]]
) -> None:
    """`remove` removes a session's worktree if it is idle and holds no work."""
    if worktrees is None:
        return

    async def try_removing(key: str) -> None:
        try:
            await remove(key)
        except MidturnError as error:
            log.write(logging.WARNING, f"an idle worktree was not removed: {error}", key)

    # 0.2.0's worktrees do not name their sessions, so the first sweep asks the store.
    find: Callable[[], Awaitable[list[str]]]
    find = partial(_stored_sessions_with_a_worktree, worktrees, store)
    await anyio.sleep(FIRST_SWEEP_S)
    while True:
        try:
            for key in await find():
                await try_removing(key)
            find = partial(run_sync, worktrees.idle_sessions, workspace.IDLE_S)
        except (MidturnError, OSError) as error:
            logging.getLogger("midturn").warning("idle worktrees cannot be listed: %s", error)
        await anyio.sleep(SWEEP_EVERY_S)


async def _stored_sessions_with_a_worktree(worktrees: "Worktrees", store: Store) -> list[str]:
    found: list[str] = []
    after = ""
    while keys := await store.sessions(after, _PAGE):
        found += await run_sync(list, filter(worktrees.has_any, keys))
        after = keys[-1]
    return found
