"""Deletes threads so that nothing of them can be read in Codex's home afterwards.

`thread/delete` alone leaves three things:

- A review's thread, which it does not count among the subagents.
- All of a thread that has been forked, since the fork reads its own beginning from that file. The
  part that forks read is therefore copied to a *stand-in*, and they are pointed at that. A stand-in
  is deleted, or replaced by a shorter one, when one of its forks is.
- The deleted rows' text, in the free space and the logs of its SQLite files.

The last two need Codex's files. A remote Codex only archives a thread that has forks.

Once a thread is gone, nothing else says which stand-ins it read from, or that the databases are
still to be wiped. So both are noted beforehand, as empty files in Codex's home. What a crash or a
failure leaves undone is then finished by the next deletion, or when the runtime is next opened.
"""

import logging
import os
import sqlite3
from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from pathlib import Path

from anyio.to_thread import run_sync

from harness.runtimes.codex import rollouts
from harness.runtimes.codex.launch import READ_CONFIG
from harness.runtimes.codex.supervisor import Link
from harness.runtimes.codex.threads import HAS_COPIES, find_thread
from protocol import RpcError, ThreadGone
from protocol.messages import Thread

FORGOTTEN = "Forgotten by Midturn, and kept for its copies"
"""The name of an archived thread that is to be deleted with the last of its copies."""

_MAX_ASKED_FOR = 100
"""Of more threads than this, a look at the home tells sooner than Codex which ones it has."""
_MAX_REWRITTEN_BYTES = 512 * 1024 * 1024
"""Every turn waits while a database is rewritten, so a larger one is left until Codex is idle."""
_LOCK_WAIT_S = 2
_NOTES = "midturn-deleting"
_DATABASES = "databases"
"""The name of that note. Each other note has the id of a thread that a deleted one read from."""

log = logging.getLogger("midturn.codex")


class Deletion:
    def __init__(self, link: Link, *, is_local: bool, on_cassette: bool) -> None:
        """A replay has no files to look at, so no request on a cassette may depend on them."""
        self._link = link
        self._is_local = is_local
        self._has_files = is_local and not on_cassette
        self._on_cassette = on_cassette
        self._has_deleted = False
        self.has_left_text = False
        """A database could not be wiped."""

    async def delete(self, threads: Sequence[str]) -> None:
        """One that fails keeps no other from being deleted. Raises `CodexError` and `OSError`."""
        if self._has_files:
            stored = await run_sync(rollouts.remove_unfinished, self._link.home, set(threads))
            if len(threads) > _MAX_ASKED_FOR:
                threads = [thread for thread in threads if thread in stored]
        if threads and not self._on_cassette:
            threads = [*await self._descendants(threads), *threads]
        failures = []
        for thread in threads:
            try:
                await self._delete_with_sources(await find_thread(self._link, thread))
            except (RpcError, OSError) as error:
                failures.append(error)
        if self._has_files:
            await self.finish(_MAX_REWRITTEN_BYTES)
        if failures:
            raise failures[0]

    async def finish(self, max_rewritten_bytes: float) -> None:
        """Do what the notes in the home ask for. Raises `CodexError` and `OSError`."""
        folder, passed_over = self._link.home / _NOTES, {_DATABASES}
        while sources := await run_sync(_notes_in, folder) - passed_over:
            for source in sources:
                try:
                    await self._release(source)
                except RpcError as error:  # It may have been another session's, so this goes on.
                    log.warning("thread %s, kept for a fork, is not deleted: %s", source, error)
                    passed_over.add(source)
        if self._has_deleted or _DATABASES in await run_sync(_notes_in, folder):
            databases = await self._database_folder()
            if await run_sync(_wipe_databases, databases, max_rewritten_bytes):
                await run_sync(_drop_note, folder / _DATABASES)
            else:
                self.has_left_text = True

    async def _descendants(self, threads: Collection[str]) -> list[str]:
        """Subagents and reviews, youngest first. Ids grow with time."""
        if self._has_files:
            parents = await run_sync(rollouts.parents_since, self._link.home, min(threads))
        else:
            parents = await self._listed_parents_since(min(threads))
        family, found = set(threads), []
        for thread in sorted(parents):
            if parents[thread] in family:
                family.add(thread)
                found.append(thread)
        return found[::-1]

    async def _listed_parents_since(self, oldest: str) -> dict[str, str | None]:
        """Only of reviews and the like, since `thread/delete` finds the subagents by itself."""
        parents = {}
        for archived in (False, True):
            for listed in await self._link.client.list_all(
                "thread/list",
                Thread,
                sourceKinds=["subAgentReview", "subAgentCompact", "subAgentOther"],
                modelProviders=[],
                archived=archived,
                useStateDbOnly=True,
                limit=100,
            ):
                # The list does not name a review's parent.
                if listed.id > oldest and (found := await find_thread(self._link, listed.id)):
                    parents[found.id] = found.parent_thread_id
        return parents

    async def _delete_with_sources(self, thread: Thread | None) -> None:
        """Deleting a fork may free a thread that was kept for it, or a part of that."""
        while thread:
            if self._is_local:
                await run_sync(_add_note, self._link.home / _NOTES / _DATABASES)
                await run_sync(note_sources, self._link.home, thread.id)
            if not await self._delete_or_keep(thread) or self._has_files:
                return  # With files, `finish` goes on from the notes.
            thread = await find_thread(self._link, thread.forked_from_id)
            if thread and thread.name != FORGOTTEN:
                return

    async def _release(self, source: str) -> None:
        found = await find_thread(self._link, source)
        if found and found.name == FORGOTTEN:
            await self._delete_with_sources(found)
        await run_sync(_drop_note, self._link.home / _NOTES / source)

    async def _delete_or_keep(self, thread: Thread) -> bool:
        is_deleted = await self._try_deleting(thread.id)
        if not is_deleted and self._has_files and await self._detach_forks(thread):
            is_deleted = await self._try_deleting(thread.id)
        if not is_deleted and thread.name != FORGOTTEN and not self._on_cassette:
            log.warning("thread %s stays whole, in Codex's archive, until its forks go", thread.id)
        if not is_deleted:
            await self._keep_for_forks(thread.id)
        return is_deleted

    async def _try_deleting(self, thread: str) -> bool:
        try:
            await self._link.client.request("thread/delete", {"threadId": thread})
        except ThreadGone:
            with suppress(RpcError):  # It may be loaded, with nothing stored yet.
                await self._link.client.request("thread/unsubscribe", {"threadId": thread})
        except RpcError as error:
            if HAS_COPIES not in error.message:
                raise
            return False
        self._has_deleted = True
        return True

    async def _detach_forks(self, thread: Thread) -> bool:
        """At every step each fork has a file to read from. False if there is nothing to gain."""
        home = self._link.home
        # A reverted thread has several files. The stand-in for one may read from an older one.
        for file in await run_sync(rollouts.files_of, home, thread.id):
            forks, size = await run_sync(rollouts.readers_of, home, file)
            if not forks:
                continue
            if thread.name == FORGOTTEN and await run_sync(rollouts.is_stand_in, file, size):
                return False
            stand_in = await run_sync(rollouts.write_stand_in, home, file, size)
            await self._keep_for_forks(stand_in)
            for fork in forks:
                await run_sync(rollouts.point_at, fork, file, stand_in)
        return True

    async def _keep_for_forks(self, thread: str) -> None:
        target = {"threadId": thread}
        with suppress(RpcError):  # It has been archived before.
            await self._link.client.request("thread/name/set", target | {"name": FORGOTTEN})
            await self._link.client.request("thread/archive", target)

    async def _database_folder(self) -> Path:
        config = (await self._link.client.request(READ_CONFIG, {}))["config"]
        folder = config.get("sqlite_home") or os.environ.get("CODEX_SQLITE_HOME")
        return Path(folder or self._link.home)


def note_sources(home: Path, thread: str) -> None:
    """Call it before any thread of a local Codex is deleted. It blocks."""
    for source in rollouts.sources_of(home, thread):
        _add_note(home / _NOTES / source)


def is_unfinished(home: Path) -> bool:
    return bool(_notes_in(home / _NOTES))


def _notes_in(folder: Path) -> set[str]:
    return {path.name for path in folder.glob("*")}


def _add_note(note: Path) -> None:
    note.parent.mkdir(exist_ok=True)
    note.touch()


def _drop_note(note: Path) -> None:
    note.unlink(missing_ok=True)


def _wipe_databases(folder: Path, max_rewritten_bytes: float) -> bool:
    """SQLite's own upkeep, which changes no row, and is safe beside a Codex that is running."""
    are_wiped = True
    for path in folder.glob("*_[0-9]*.sqlite"):
        why = "it is too large or in use"
        try:
            with closing(sqlite3.connect(path, _LOCK_WAIT_S, isolation_level=None)) as db:
                if _wipe(db, max_rewritten_bytes):
                    continue
        except sqlite3.Error as error:
            why = str(error)
        log.warning("deleted text may remain in %s until Codex is idle: %s", path, why)
        are_wiped = False
    return are_wiped


def _wipe(db: sqlite3.Connection, max_rewritten_bytes: float) -> bool:
    query = """SELECT (page_count - freelist_count) * page_size, freelist_count
        FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
    [(size, free_pages)] = db.execute(query).fetchall()
    if size <= max_rewritten_bytes:
        db.execute("VACUUM")
    else:
        # This drops the pages that are wholly free, and never holds the lock for long.
        for _ in range(0, free_pages, 1000):
            db.executescript("PRAGMA incremental_vacuum(1000)")
    [(is_busy, _, _)] = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
    return size <= max_rewritten_bytes and not is_busy
