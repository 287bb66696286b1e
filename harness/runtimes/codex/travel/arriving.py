"""Makes this home's copy of a thread the stored one, whatever it was before.

Codex keeps an index of each rollout and, while a thread is loaded, its history in memory. So a file
is never changed under it: the old copy is deleted through Codex, and the stored one is put in its
place. Where the old copy has to stay, the conversation goes on under a new thread id.
"""

from pathlib import Path
from typing import IO

from anyio.to_thread import run_sync

from harness.runtimes.codex import deleting, rollouts
from harness.runtimes.codex.rollouts import BadRollout, Place
from harness.runtimes.codex.server import Link
from harness.runtimes.codex.threads import find_thread
from harness.runtimes.contract import Run
from protocol import RpcError
from protocol.messages import Thread


async def bring_here(link: Link, run: Run, stored: IO[bytes]) -> Place:
    """Make the run's thread hold `stored` here. Raises `CodexError`, `OSError` and `BadRollout`."""
    thread = run.thread
    assert thread
    await run_sync(rollouts.check, thread, stored)
    home = link.home
    found = await _look_up(link, thread)
    is_loaded = found is not None and found.status.type != "notLoaded"
    # Another host may share the home. Its Codex holds a thread for a minute, or while it is frozen.
    if is_loaded or not await run_sync(rollouts.is_held, home, thread):
        if found and found.path:
            place = await run_sync(_end_if_same, home, Path(found.path), stored)
            if place:
                return place
        if found is None or await _delete(link, thread):
            place = await _put(link, home, thread, stored)
            if place:
                return place
    thread = rollouts.new_thread_id()
    await run.bind(thread)  # First, since `forget` could not find a file that no session names.
    place = await _put(link, home, thread, stored)
    if place is None:
        raise BadRollout(f"Codex {link.client.server.version} cannot read it")
    return place


def _end_if_same(home: Path, path: Path, stored: IO[bytes]) -> Place | None:
    if path.parent.name == rollouts.ARCHIVE:
        return None
    try:
        whole = rollouts.Whole(home, path)
        if whole.has_same_records(stored):
            return whole.end
    except (OSError, BadRollout):
        pass
    return None


async def _delete(link: Link, thread: str) -> bool:
    await run_sync(deleting.note_sources, link.home, thread)
    try:
        await link.client.request("thread/delete", {"threadId": thread})
    except RpcError:
        return False  # A fork in this home reads its history from it.
    return True


async def _put(link: Link, home: Path, thread: str, stored: IO[bytes]) -> Place | None:
    """`None` if Codex does not take the file for that thread's."""
    try:
        written = await run_sync(rollouts.write, home, thread, stored)
    except FileExistsError:
        return None
    found = await _look_up(link, thread)
    if found and found.path and Path(found.path).resolve() == written.path.resolve():
        return written._replace(path=Path(found.path))
    await run_sync(written.path.unlink)
    return None


async def _look_up(link: Link, thread: str) -> Thread | None:
    try:
        return await find_thread(link, thread)
    except RpcError:
        return None  # The copy here is damaged, which is one more reason to replace it.
