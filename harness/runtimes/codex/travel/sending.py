"""Copies what Codex writes of a thread into the session's transcript, while a run lasts.

Codex writes a record before it tells of it. New lines are taken just before each fact is reported,
and both are stored in that order. So whatever a crash leaves of the facts, the stored rollout bears
them out.
"""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import anyio
from msgspec import Struct

from harness.events import Event, Notice
from harness.runtimes.codex import rollouts
from harness.runtimes.codex.rollouts import BadRollout, Place
from harness.runtimes.codex.server import Supervisor
from harness.runtimes.codex.threads import find_thread
from harness.runtimes.codex.travel import items
from harness.runtimes.contract import Run, Transcript
from protocol import CodexError

_LOOK_EVERY_S = 0.2

log = logging.getLogger("midturn.codex")


class Stay(Struct):
    """What the store has of a session that is on this host. It saves reading that again."""

    thread: str | None
    notes: list[bytes]
    place: Place | None = None
    """The store has the thread's file up to here. `None` if it has to get the whole."""


class SendingRun:
    """Stands in for a `Run`, and passes on all that it does not name."""

    def __init__(self, run: Run, stay: Stay, supervisor: Supervisor) -> None:
        self.transcript = _Notes(run.transcript, stay)
        self._run = run
        self._stay = stay
        self._supervisor = supervisor
        self._has_warned = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._run, name)

    def entered(self, delivery_id: str) -> None:
        self.send_new_lines()
        self._run.entered(delivery_id)

    def seen(self, only: Collection[str] | None = None) -> None:
        self.send_new_lines()
        self._run.seen(only)

    def reply(self, text: str) -> None:
        self.send_new_lines()
        self._run.reply(text)

    def emit(self, event: Event) -> None:
        self.send_new_lines()
        self._run.emit(event)

    async def bind(self, thread: str | None) -> None:
        stay = self._stay
        stay.thread, stay.place = thread, None
        if thread is None:
            self._run.transcript.replace(stay.notes)
        else:
            await self.follow_file()
        await self._run.bind(thread)

    async def keep_sending(self) -> None:
        """Codex tells of some records with no frame, such as a tool's result."""
        while True:
            await anyio.sleep(_LOOK_EVERY_S)
            self.send_new_lines()

    def send_new_lines(self) -> None:
        stay = self._stay
        if stay.place is None:
            return
        try:
            lines, stay.place = rollouts.read_on(stay.place)
        except BadRollout:
            stay.place = None
        except OSError:
            pass  # A thread has no file before its first turn. Any other cause is told at the end.
        else:
            if lines:
                self._run.transcript.append(*items.pack(lines))

    async def follow_file(self) -> None:
        """Send the whole if the thread has another file by now, as it does after a revert."""
        stay, link = self._stay, self._supervisor.current
        self.send_new_lines()
        if link is None or stay.thread is None:
            return
        found = None
        with suppress(CodexError):  # The run deals with a lost Codex, and its next look catches up.
            found = await find_thread(link, stay.thread)
        if found is None or found.path is None:
            return
        path, home = Path(found.path), link.home
        try:
            if stay.place and stay.place.path == path and stay.place.offset:
                rollouts.read_on(stay.place)
            elif path.exists():
                stay.place = None
                whole, stay.place = await anyio.to_thread.run_sync(rollouts.read_whole, home, path)
                self._run.transcript.replace([*items.pack(whole), *stay.notes])
            else:
                stay.place = Place(path)
        except (OSError, BadRollout) as error:
            self._warn(error)
        self.send_new_lines()

    def _warn(self, error: Exception) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        run = self._run
        ids = {"session": run.session, "run": run.id}
        log.warning("the rollout of session %r cannot be read: %s", run.session, error, extra=ids)
        text = "This run could not be saved for the other hosts. If the session moves, it is lost."
        run.emit(Notice(code="context_at_risk", text=text))


class _Notes:
    """The transcript as `briefing` knows it: one note, and nothing else."""

    def __init__(self, transcript: Transcript, stay: Stay) -> None:
        self.flush = transcript.flush
        self._transcript = transcript
        self._stay = stay

    async def load(self) -> list[bytes]:
        return list(self._stay.notes)

    def append(self, *notes: bytes) -> None:
        self.replace(notes)

    def replace(self, notes: Sequence[bytes]) -> None:
        """An empty list comes only with the loss of the thread, which empties the transcript."""
        self._stay.notes = list(notes[-1:])
        self._transcript.append(*self._stay.notes)
