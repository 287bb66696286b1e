"""Opens the store that a URL names, and a host on it."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from harness.cluster.member import Member, open_member
from harness.errors import ConfigError, StartupError
from harness.host.options import Options
from harness.store.hosts import SharedStore


def open_shared_store(url: str) -> AbstractAsyncContextManager[SharedStore]:
    try:
        from harness.store.postgres import open_store
    except ImportError as error:
        missing = error.name or "libpq"
        raise StartupError(f"{missing} is missing: install Midturn's `postgres` extra") from error
    return open_store(url)


@asynccontextmanager
async def open_shared_host(options: Options, url: str) -> AsyncIterator[Member]:
    if options.team.worktree_sources and options.state_dir is None:
        raise ConfigError(
            "with several hosts, worktrees need a state_dir on storage that all of them share"
        )
    async with open_shared_store(url) as store, open_member(options, store) as member:
        yield member
