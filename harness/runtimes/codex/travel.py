"""Carries a local Codex's conversations between hosts, as rollouts in the sessions' transcripts.

- The stored conversation is the true one. It is read at a session's first run on this host, and
  not again until the session has left or has been given another conversation.
- A thread of which nothing is stored goes on as this home has it, and is stored from then on.
- Codex writes a record before it tells of it. So a report waits until the lines that were there
  when it was made have been stored. Whatever a crash leaves of the reports, the rollout bears out.
- Codex keeps an index of each rollout and, while a thread is loaded, its history in memory. So a
  file is never changed under it: the old copy is deleted through Codex, and the stored one is put
  in its place. Where the old copy has to stay, the conversation goes on under a new thread id.
"""

import logging
import tempfile
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

import anyio
from anyio.abc import TaskStatus
from anyio.to_thread import run_sync
from msgspec import Struct

from harness.errors import ConfigError
from harness.events import Notice
from harness.queue.model import End, Ending, RunKind
from harness.runtimes import streaming
from harness.runtimes.codex import deleting, records, rollouts
from harness.runtimes.codex.records import Briefing, Records, RolloutPiece
from harness.runtimes.codex.rollouts import BadRollout, Position
from harness.runtimes.codex.supervisor import Link, Supervisor
from harness.runtimes.codex.threads import find_thread
from harness.runtimes.contract import Run
from harness.runtimes.setup import Conversation
from protocol import CodexError, ConnectionClosed, RpcError
from protocol.messages import Thread
from protocol.tasks import Signal, background

_TRIES = 8
_LOOK_EVERY_S = 0.2

log = logging.getLogger("midturn.codex")


class _Stored(Struct):
    """What the store has of a session that is on this host. It saves reading that again."""

    thread: str | None
    briefing: Briefing | None = None
    position: Position | None = None
    """The store has the thread's file up to here. `None` if it has to get the whole."""


class Travel:
    def __init__(
        self, supervisor: Supervisor, unload: Callable[[Link, str], Awaitable[None]]
    ) -> None:
        self.has_run = False
        self._supervisor = supervisor
        self._unload = unload
        self._sessions: dict[str, _Stored] = {}

    async def run(self, run: Run, carry_out: Callable[[Records], Awaitable[Ending]]) -> Ending:
        self.has_run = True
        if run.kind is RunKind.STOP:
            return await carry_out(Records(run))  # It adds nothing to the conversation.
        try:
            stored = await self._make_present(run)
        except (CodexError, OSError, BadRollout, ConfigError) as error:
            reason = f"the stored conversation could not be given to Codex: {error}"
            if run.kind is RunKind.RECOVER:
                return Ending(End.ABANDONED, reason)
            return Ending(End.FAILED, reason)
        copier = RolloutCopier(run, stored, self._supervisor)
        await copier.follow_file()
        async with background() as tasks:
            await tasks.start(copier.keep_copying)
            ending = await carry_out(copier)
        await copier.follow_file()
        return ending

    def let_go(self, session: str) -> None:
        self._sessions.pop(session, None)

    def forget(self, threads: Collection[str]) -> None:
        """These are attached or deleted, either of which empties a transcript."""
        known = self._sessions.items()
        self._sessions = {key: stored for key, stored in known if stored.thread not in threads}

    async def _make_present(self, run: Run) -> _Stored:
        stored = self._sessions.pop(run.session, None)
        if run.thread is None:
            stored = _Stored(None)
        elif stored is None or stored.thread != run.thread or await _has_lost_its_file(stored):
            stored = await self._download(run)
        self._sessions[run.session] = stored
        return stored

    async def _download(self, run: Run) -> _Stored:
        transcript = await streaming.snapshot(run.transcript)
        if not await has_rollout(transcript):
            return _Stored(run.thread, await _read(transcript))
        # The system's temporary folder may be in memory. With no name, a crash leaves nothing.
        home = (await self._supervisor.link(even_if_leaving=True)).home
        file = await run_sync(lambda: tempfile.TemporaryFile(dir=home))  # noqa: SIM115
        try:
            briefing = await _read(transcript, file.write)
            was_cut_short = await run_sync(rollouts.drop_half_line, file)
            position = await self._install(run, file)
        finally:
            with anyio.CancelScope(shield=True):
                await run_sync(file.close)
        if was_cut_short:
            # Nothing can follow half a line, so all is stored afresh.
            return _Stored(run.thread, briefing)
        return _Stored(run.thread, briefing, position)

    async def _install(self, run: Run, file: IO[bytes]) -> Position:
        for _ in range(_TRIES - 1):
            with suppress(ConnectionClosed):
                return await self._try_installing(run, file)
        return await self._try_installing(run, file)

    async def _try_installing(self, run: Run, file: IO[bytes]) -> Position:
        assert run.thread
        link = await self._supervisor.link(even_if_leaving=True)
        with link.in_use():
            await self._unload(link, run.thread)
            return await _put_in_home(link, run, file)


async def _has_lost_its_file(stored: _Stored) -> bool:
    if stored.position is None or stored.position.offset == 0:
        return False
    return not await run_sync(stored.position.path.exists)


# While a run lasts


class RolloutCopier(Records):
    """Copies what Codex writes of a thread into the transcript, ahead of the run's reports."""

    def __init__(self, run: Run, stored: _Stored, supervisor: Supervisor) -> None:
        super().__init__(run)
        self.text = self._text_in_order
        self._is_loaded, self._briefing = True, stored.briefing
        self._stored = stored
        self._supervisor = supervisor
        self._has_warned = False
        self._reading = anyio.Lock(fast_acquire=True)
        self._backlog: deque[Callable[[], object]] = deque()
        self._reported = Signal()

    def when_stored(self, report: Callable[[], object]) -> None:
        self._backlog.append(report)
        self._reported.notify()

    def _text_in_order(self, delta: str) -> None:
        if self._backlog:
            self._backlog.append(partial(self.run.text, delta))
        else:
            self.run.text(delta)

    async def catch_up(self) -> None:
        if self._backlog:
            told = anyio.Event()
            self._backlog.append(told.set)
            await told.wait()

    async def drain(self) -> None:
        while self._backlog:
            await self.catch_up()

    async def bind(self, thread: str | None) -> None:
        await self.catch_up()
        async with self._reading:
            self._stored.thread, self._stored.position = thread, None
        if thread is None:
            self._stored.briefing = None
        else:
            await self.follow_file()
        await super().bind(thread)

    def _write(self) -> None:
        self._stored.briefing = self._briefing
        self.run.transcript.append(records.encode(self._briefing or Briefing()))

    async def keep_copying(self, task_status: TaskStatus[None]) -> None:
        """If it is cancelled, the reports that still wait are lost, as they would be in a crash."""
        task_status.started()
        while True:
            # Codex tells of some records with no frame, such as a tool's result.
            with anyio.move_on_after(_LOOK_EVERY_S):
                await self._reported.until(lambda: self._backlog)
            borne_out = len(self._backlog)
            async with self._reading:
                await self._copy_new_lines()
            for _ in range(borne_out):
                self._backlog.popleft()()

    async def follow_file(self) -> bool:
        """Copy the whole if the thread has another file by now, as it does after a revert."""
        stored, link = self._stored, self._supervisor.current
        found = None
        if link and stored.thread:
            with suppress(CodexError):  # The run deals with a lost Codex. Its next look catches up.
                found = await find_thread(link, stored.thread)
        async with self._reading:
            await self._copy_new_lines()
            if link and found and found.path:
                try:
                    await self._move_to(link.home, Path(found.path))
                    return True
                except (OSError, BadRollout) as error:
                    self._warn(error)
        return False

    async def _copy_new_lines(self) -> None:
        stored, transcript = self._stored, self.run.transcript
        if stored.position is None:
            return
        try:
            end = (await run_sync(rollouts.end_of_lines, stored.position)).offset
            while stored.position.offset < end:
                piece, stored.position = await run_sync(rollouts.read_piece, stored.position, end)
                transcript.append(records.encode(RolloutPiece(), piece))
                if len(piece) == rollouts.PIECE_BYTES:
                    await transcript.flush()
        except BadRollout:
            stored.position = None
        except OSError:
            pass  # A thread has no file before its first turn. Any other cause is told at the end.

    async def _move_to(self, home: Path, path: Path) -> None:
        stored = self._stored
        if stored.position and stored.position.path == path and stored.position.offset:
            await run_sync(rollouts.end_of_lines, stored.position)  # Raises if it is unreadable.
        elif await run_sync(path.exists):
            stored.position = None
            whole = await run_sync(rollouts.Whole, home, path)
            await streaming.rewrite(self.run.transcript, self._items_of(whole))
            stored.position = whole.end
            await self._copy_new_lines()
        else:
            stored.position = Position(path)

    async def _items_of(self, whole: rollouts.Whole) -> streaming.Items:
        pieces = whole.pieces()
        while piece := await run_sync(next, pieces, b""):
            yield records.encode(RolloutPiece(), piece)
        if self._briefing:
            yield records.encode(self._briefing)

    def _warn(self, error: Exception) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        run = self.run
        ids = {"session": run.session, "run": run.id}
        log.warning("the rollout of session %r cannot be read: %s", run.session, error, extra=ids)
        text = "This run could not be saved for the other hosts. If the session moves, it is lost."
        run.emit(Notice(code="context_at_risk", text=text))


# Putting a stored rollout into this home


async def _put_in_home(link: Link, run: Run, stored: IO[bytes]) -> Position:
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
            position = await run_sync(_end_if_same, home, Path(found.path), stored)
            if position:
                return position
        if found is None or await _delete(link, thread):
            position = await _put(link, home, thread, stored)
            if position:
                return position
    thread = rollouts.new_thread_id()
    await run.bind(thread)  # First, since `forget` could not find a file that no session names.
    position = await _put(link, home, thread, stored)
    if position is None:
        raise BadRollout(f"Codex {link.client.server.version} cannot read it")
    return position


def _end_if_same(home: Path, path: Path, stored: IO[bytes]) -> Position | None:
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


async def _put(link: Link, home: Path, thread: str, stored: IO[bytes]) -> Position | None:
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


# For a store that no conversation has travelled through yet


class HomeRollouts:
    """The conversations in some Codex homes, as a transcript holds them. It blocks."""

    def __init__(self, homes: Iterable[Path]) -> None:
        self.found = 0
        self.missing = 0
        """Threads with an id like Codex's. They may be a remote Codex's, or another agent's."""
        self._files = {
            thread: (home, path)
            for home in homes
            for thread, path in rollouts.newest_files(home).items()
        }

    def items_of(self, thread: str) -> Iterator[bytes]:
        """Raises `ConfigError`."""
        if thread not in self._files:
            if rollouts.is_thread_id(thread):
                self.missing += 1
            return
        home, path = self._files[thread]
        try:
            for piece in rollouts.Whole(home, path).pieces():
                yield records.encode(RolloutPiece(), piece)
        except (OSError, BadRollout) as error:
            raise ConfigError(f"cannot copy {path}: {error}; mend it, or move it away") from None
        self.found += 1


# Reading a transcript


async def has_rollout(transcript: streaming.Snapshot) -> bool:
    async for item in transcript:
        if isinstance(records.decode(item)[0], RolloutPiece):
            return True
    return False


async def _read(
    transcript: streaming.Snapshot, take_piece: Callable[[bytes], object] = len
) -> Briefing | None:
    """Give each piece of the rollout to `take_piece` on a worker thread. Raises `BadRollout`."""
    briefing = None
    async for item in transcript:
        record, piece = records.decode(item)
        if isinstance(record, Briefing):
            briefing = record
        elif record == RolloutPiece():
            await run_sync(take_piece, piece)
        elif isinstance(record, RolloutPiece):
            raise BadRollout("a newer Midturn has stored it, in another format; upgrade this host")
    return briefing


async def fork(source: streaming.Snapshot, before: str | None) -> streaming.Fork:
    """No home is needed for this: the copy's first run puts it in one."""
    turns = rollouts.Turns()
    try:
        briefing = await _read(source, turns.read)
        size = turns.size_before(before)
    except BadRollout as error:
        raise ConfigError(f"the conversation cannot be copied: {error}") from None
    if not size:
        return streaming.Fork.of(Conversation())
    if before:
        briefing = records.after_cut(briefing)
    return streaming.Fork(rollouts.new_thread_id(), _beginning(source, size, briefing))


async def _beginning(
    source: streaming.Snapshot, size: int, briefing: Briefing | None
) -> streaming.Items:
    async for item in source:
        record, piece = records.decode(item)
        if isinstance(record, RolloutPiece):
            yield records.encode(record, piece[:size])
            size -= len(piece)
        if size <= 0:
            break
    if briefing:
        yield records.encode(briefing)
