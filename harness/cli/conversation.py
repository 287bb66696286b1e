"""What a line typed into `midturn chat` means: a message, a command, a decision or an answer."""

import getpass
import os
import re
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from harness import wording
from harness.agent import Harness
from harness.cli.transcript import Transcript
from harness.errors import ConfigError, NotAllowed, UnknownRequest
from harness.events import (
    ApprovalRequested,
    ApprovalResolved,
    Attachment,
    Event,
    Question,
    ReceiptChanged,
)
from harness.intake.chat_commands import PATCH_TYPE
from harness.queue.commands import Command, parse_command, split_request_id
from harness.sessions.approvals import checked_answer
from protocol.tasks import Signal

_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp")

HELP = """\
Type while the agent works, and your message steers it.
/file PATH sends a file or an image with your next message. /cancel takes a message's number.
Ctrl-C stops the run. Ctrl-J adds a line. Ctrl-D leaves."""
"""What is particular to the terminal. The harness lists the commands."""

_MAX_PATCH_BYTES = 32 * 1024
_DECISIONS = {"y": True, "yes": True, "n": False, "no": False}


class PendingFiles:
    """The files that `/file` has set aside for the next message."""

    def __init__(self) -> None:
        self.paths: list[Path] = []

    def add(self, typed: str) -> None:
        """Raises `ConfigError`. A terminal quotes the path of a file that is dropped on it."""
        for spelling in (typed, typed.strip("'\""), typed.replace("\\ ", " ")):
            if os.path.isfile(_expanded(spelling)):
                self.paths.append(Path(_expanded(spelling)))
                return
        raise ConfigError(f"there is no file {typed!r:.200}")

    def take(self) -> dict[str, Any]:
        """Return them as arguments of `submit`, and forget them."""
        paths, self.paths = self.paths, []
        images = [path for path in paths if path.suffix.lower() in _IMAGE_SUFFIXES]
        return {"images": images, "files": [path for path in paths if path not in images]}


def _expanded(path: str) -> str:
    if path.startswith("~/"):
        return os.path.expanduser(path)
    return path


class Asking(NamedTuple):
    """An approval, or one question of a request."""

    request_id: str
    question: Question | None


@dataclass
class _OpenRequest:
    request: ApprovalRequested
    answers: dict[str, str] = field(default_factory=dict)

    @property
    def asking(self) -> Asking:
        unanswered = (q for q in self.request.questions if q.id not in self.answers)
        return Asking(self.request.request_id, next(unanswered, None))


class Conversation:
    """Carries out what is typed, as `role` in `session`, and shows the session in `transcript`.

    Several requests can be open. They are shown one at a time, oldest first.
    """

    def __init__(
        self,
        agent: Harness,
        session: str,
        transcript: Transcript,
        role: str | None = None,
        *,
        may_attach: bool = True,
    ) -> None:
        self.transcript = transcript
        self.leaving = False
        self.all_answered = True
        self._agent = agent
        self._session = session
        self._role = role
        self._may_attach = may_attach
        self._user = _user_name()
        self._pending_files = PendingFiles()
        self._open: dict[str, _OpenRequest] = {}
        self._last_id: str | None = None
        """The line that was submitted last, until its first event has come."""
        self._events_shown = 0
        self._changed = Signal()

    @property
    def asking(self) -> Asking | None:
        """The approval or the question that is on show."""
        return next((each.asking for each in self._open.values()), None)

    @property
    def busy(self) -> bool:
        """Whether a run is going, or a message has no outcome yet."""
        return bool(self._last_id or self.transcript.running or self.transcript.unsettled)

    async def follow(
        self, events: AsyncIterator[Event], since: float, redraw: Callable[[], None]
    ) -> None:
        """Show each of `events` from the Unix time `since` on, and call `redraw` after it."""
        async for event in events:
            if event.at is None or event.at >= since:
                if isinstance(event, Attachment) and event.media_type == PATCH_TYPE:
                    await self._show_patch(event)
                else:
                    self._take(event)
                redraw()
                self._events_shown += 1
                self._changed.notify()

    async def enter(self, text: str, asked: Asking | None) -> None:
        """`asked` is what was on show when the line was begun. A line settles nothing else, so
        a request that appears in the middle of a sentence cannot take it for its answer."""
        word = text.strip().lower()
        invocation = parse_command(text)
        if invocation is None and self.busy and _is_stop(text, asked):
            self.transcript.typed(text)
            await self.stop()
        elif word.split()[:1] == ["/file"]:
            self._attach(text)
        elif invocation and not invocation.carries_message:
            await self._command(text, invocation.command, invocation.argument, asked)
        elif asked and asked.question and word and not invocation:
            await self._answer(asked, asked.question, text.strip())
        elif asked and word in _DECISIONS:
            self.transcript.typed(text)
            await self._decide(asked, _DECISIONS[word])
        elif word or self._pending_files.paths:
            id = self.transcript.next_id()
            self.transcript.typed(text, id)
            # Here a request is settled only by a line that was begun while it was on show.
            files = self._pending_files.take()
            await self._submit(text, id, commands=invocation is not None, **files)

    async def stop(self) -> None:
        """Send `/stop`."""
        await self._submit("/stop")

    async def finish(self) -> None:
        """Wait for the outcomes. Nobody is left to ask, so every request is denied."""
        self.leaving = True
        while True:
            shown_before = self._events_shown
            status = await self._agent.status(self._session)
            caught_up = self._last_id is None and not self.transcript.running
            if caught_up and (status.paused or (status.state == "idle" and not self.busy)):
                self.all_answered &= not self.busy
                return
            if status.approvals and self.asking:
                with self._settling():  # With no role, or another role's request would stay open.
                    await self._agent.deny(self._session, self.asking.request_id, by=self._user)
            # An event may have come while the status was read.
            if self._events_shown == shown_before:
                await self._changed.wait()

    async def _show_patch(self, patch: Attachment) -> None:
        data = await self._agent.attachment(self._session, patch.id, size=_MAX_PATCH_BYTES)
        self.transcript.patch((data or b"").decode(errors="replace"))
        if patch.size > _MAX_PATCH_BYTES:
            self.transcript.note(f"Clipped: the whole patch has {patch.size:,} bytes.")

    def _take(self, event: Event) -> None:
        shown = self.asking
        self.transcript.show(event)
        match event:
            case ApprovalRequested():
                self._open[event.request_id] = _OpenRequest(event)
            case ApprovalResolved():
                self._open.pop(event.request_id, None)
                if shown and shown.request_id == event.request_id:
                    self.transcript.note(wording.of_resolution(event))
            case ReceiptChanged():
                if event.id == self._last_id:
                    self._last_id = None
                if event.state in wording.UNANSWERED:
                    self.all_answered = False
        asking = self.asking
        if asking and asking != shown:
            self.transcript.request(self._open[asking.request_id].request)
            if asking.question:
                self.transcript.question(asking.question)

    def _attach(self, text: str) -> None:
        self.transcript.typed(text)
        path = text.strip()[len("/file") :].strip()
        if not path:
            self._pending_files.take()
            self.transcript.note("No file goes with your next message. /file PATH adds one.")
            return
        try:
            if not self._may_attach:
                # The file would be read outside the sandbox, whoever wrote the line.
                raise ConfigError("piped input attaches files only with --allow-files")
            self._pending_files.add(path)
        except ConfigError as error:
            self.all_answered = False
            self.transcript.note(f"Nothing changed: {error}.")
            return
        names = ", ".join(each.name for each in self._pending_files.paths)
        self.transcript.note(f"With your next message: {names}")

    async def _command(
        self, text: str, command: Command, argument: str, asked: Asking | None
    ) -> None:
        self.transcript.typed(text)
        number = re.fullmatch("#?([0-9]{1,9})", argument)
        if command is Command.CANCEL and number:
            text = f"/cancel {self.transcript.full_id(number[1])}"
        if command is Command.HELP:
            self.transcript.note(HELP)
        if command not in (Command.APPROVE, Command.DENY):
            await self._submit(text)
        elif split_request_id(argument)[0]:
            await self._submit(text, sender=self._user)
        elif asked is None:
            self.transcript.note("Nothing changed: no request was on show when you began to type.")
        elif asked.question and command is Command.APPROVE:
            self.transcript.note("Nothing changed: this is a question. Answer it, or /deny it.")
        elif argument:
            await self._submit(f"/{command} {asked.request_id} {argument}", sender=self._user)
        else:
            await self._decide(asked, command is Command.APPROVE)

    async def _submit(self, text: str, id: str | None = None, **more: Any) -> None:
        id = self._last_id = id or secrets.token_hex(8)
        receipt = await self._agent.submit(
            self._session, text, message_id=id, role=self._role, **more
        )
        if await self._agent.receipt(self._session, id) is None:
            self._take(receipt.snapshot())  # It was turned away unstored, so no event comes.

    async def _decide(self, asked: Asking, approved: bool) -> None:
        decide: Callable[..., Awaitable[None]] = self._agent.deny
        if approved:
            decide = self._agent.approve
        with self._settling():
            await decide(self._session, asked.request_id, by=self._user, role=self._role)

    async def _answer(self, asked: Asking, question: Question, text: str) -> None:
        numbered = {str(n): option for n, option in enumerate(question.options, 1)}
        answer = text
        if text not in question.options:
            answer = numbered.get(text, text)
        if question.secret:
            self.transcript.typed("(hidden)")
        else:
            self.transcript.typed(answer)
        if asked != self.asking:
            self._too_late()
            return
        current = self._open[asked.request_id]
        try:
            answers = current.answers | {question.id: checked_answer(question, answer)}
        except ConfigError as error:
            self.transcript.note(f"Nothing changed: {error}.")
            return
        following = _OpenRequest(current.request, answers).asking.question
        if following:
            current.answers = answers
            self.transcript.question(following)
            return
        with self._settling():
            await self._agent.answer(
                self._session, asked.request_id, answers, by=self._user, role=self._role
            )

    @contextmanager
    def _settling(self) -> Iterator[None]:
        try:
            yield
        except UnknownRequest:
            self._too_late()
        except NotAllowed as error:
            self.transcript.note(f"Nothing changed: {error}.")

    def _too_late(self) -> None:
        if not self.leaving:
            self.transcript.note("Nothing changed: that request is no longer open.")


def _is_stop(text: str, asked: Asking | None) -> bool:
    options = asked.question.options if asked and asked.question else ()
    return Command.is_stop_word(text) and text.strip() not in options


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return "terminal"
