"""Where a harness keeps its worktrees, and what becomes of them when it closes."""

import logging
import tempfile
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import anyio

from harness.errors import ConfigError, StartupError

if TYPE_CHECKING:
    from harness.workspaces.worktrees import Worktrees

log = logging.getLogger("midturn")


@asynccontextmanager
async def open_worktrees(
    state_dir: Path | None, sources: Iterable[str]
) -> AsyncIterator["Worktrees | None"]:
    """Gives `None`, and loads nothing, unless there are `sources` or worktrees from earlier."""
    folders = list(sources)
    if not folders and not (state_dir and (state_dir / "worktrees").exists()):
        yield None
        return
    from harness.workspaces.worktrees import Worktrees

    if state_dir:
        worktrees = Worktrees(state_dir / "worktrees")
    else:
        worktrees = Worktrees(_temporary_folder())
    try:
        await check_sources(worktrees, folders)
        yield worktrees
    finally:
        if state_dir is None:
            with anyio.CancelScope(shield=True):
                await _remove_all(worktrees)


def _temporary_folder() -> Path:
    """In the user's cache if possible, since every session's sandbox may write in /tmp."""
    import platformdirs

    try:
        cache = platformdirs.user_cache_path("midturn", ensure_exists=True)
        return Path(tempfile.mkdtemp(prefix="worktrees-", dir=cache))
    except OSError:
        return Path(tempfile.mkdtemp(prefix="midturn-worktrees-"))


async def check_sources(worktrees: "Worktrees", folders: Iterable[str]) -> None:
    """Raise `StartupError` unless each folder is in a checkout."""
    try:
        for folder in folders:
            await worktrees.find(Path(folder))
    except ConfigError as error:
        raise StartupError(str(error)) from error


async def _remove_all(worktrees: "Worktrees") -> None:
    try:
        await worktrees.remove_all()
    except ConfigError as error:
        log.warning("not every worktree could be removed: %s", error)
