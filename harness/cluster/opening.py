"""Opens the store that a URL names, and a host on it."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from harness.cluster.member import Member, open_member
from harness.errors import ConfigError, StartupError
from harness.host.options import Options, check_store_url
from harness.store.hosts import SharedStore


@asynccontextmanager
async def open_shared_store(url: str, lease_s: float = 0) -> AsyncIterator[SharedStore]:
    check_store_url(url)
    with needing_postgres():
        from harness.store.postgres import open_store
    async with open_store(url) as store:
        # A long lease is meant to carry runs through a failover, so their reads wait longer too.
        store.database.outage_s = max(store.database.outage_s, lease_s / 2)
        yield store


@contextmanager
def needing_postgres() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        missing = error.name or "libpq"
        raise StartupError(f"{missing} is missing: install Midturn's `postgres` extra") from error


@asynccontextmanager
async def open_shared_host(options: Options, url: str) -> AsyncIterator[Member]:
    if options.team.worktree_sources and options.state_dir is None:
        raise ConfigError(
            "with several hosts, worktrees need a state_dir on storage that all of them share"
        )
    async with (
        open_shared_store(url, options.lease_s) as store,
        open_member(options, store) as member,
    ):
        yield member
