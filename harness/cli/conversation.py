"""What a line typed into `midturn chat` means: a message, a command, a decision or an answer."""

import re
import secrets
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import anyio

from harness.agent import Harness
from harness.cli.transcript import Transcript
from harness.errors import UnknownRequest
from harness.events import ApprovalRequested, ApprovalResolved, Event, Question, ReceiptChanged
from harness.queue.commands import Command, parse_command
from harness.queue.model import State

HELP = """\
Type while the agent works, and your message steers it.
/stop [all]    end the run and cancel what waits
/goal [TEXT]   show or set what the agent works toward
/cancel N      withdraw message #N while it waits
/status        show what runs and what waits
/queue [MODE]  show or set the mode
/steer TEXT    steer now, whatever the mode
/diff, /undo   in a worktree: show its changes, take back the last run
/review, /compact, /new, /resume, /approve, /deny
Ctrl-C stops the run. Ctrl-J adds a line. Ctrl-D leaves."""

_DECISIONS = {"y": True, "yes": True, "n": False, "no": False}
_ENDINGS = {
    "approved": "Approved.",
    "denied": "Denied.",
    "answered": "Answered.",
    "expired": "The request got no answer in time, and was denied.",
    "withdrawn": "The request was withdrawn.",
    "skipped": "The request was dropped, so that the agent reads your message first.",
}


class Asking(NamedTuple):
    """An approval, or one question of a request."""

    request_id: str
    question: Question | None


@dataclass
class _Open:
    request: ApprovalRequested
    answers: dict[str, str] = field(default_factory=dict)

    @property
    def asking(self) -> Asking:
        unanswered = (q for q in self.request.questions if q.id not in self.answers)
        return Asking(self.request.request_id, next(unanswered, None))


class Conversation:
    """Several requests can be open. They are shown one at a time, oldest first."""

    def __init__(self, agent: Harness, session: str, transcript: Transcript) -> None:
        self.transcript = transcript
        self.leaving = False
        self.all_answered = True
        self._agent = agent
        self._session = session
        self._open: dict[str, _Open] = {}
        self._last_id: str | None = None
        """The line that was submitted last, until its first event has come."""
        self._changed = anyio.Event()

    @property
    def asking(self) -> Asking | None:
        return next((each.asking for each in self._open.values()), None)

    @property
    def busy(self) -> bool:
        return bool(self._last_id or self.transcript.running or self.transcript.unsettled)

    async def follow(
        self, events: AsyncIterator[Event], since: float, redraw: Callable[[], None]
    ) -> None:
        async for event in events:
            if event.at is None or event.at >= since:
                self._take(event)
                redraw()
                self._changed.set()
                self._changed = anyio.Event()

    async def enter(self, text: str, asked: Asking | None) -> None:
        """`asked` is what was on show when the line was begun. A line settles nothing else, so
        a request that appears in the middle of a sentence cannot take it for its answer."""
        word = text.strip().lower()
        invocation = parse_command(text)
        if word == "/help":
            self.transcript.typed(text)
            self.transcript.note(HELP)
        elif invocation and not invocation.carries_message:
            await self._command(text, invocation.command, invocation.argument, asked)
        elif asked and asked.question and word and not invocation:
            await self._answer(asked, asked.question, text.strip())
        elif asked and word in _DECISIONS:
            self.transcript.typed(text)
            await self._decide(asked, _DECISIONS[word])
        elif word:
            id = self.transcript.next_id()
            self.transcript.typed(text, id)
            await self._submit(text, id)

    async def stop(self) -> None:
        await self._submit("/stop")

    async def finish(self) -> None:
        """Wait for the outcomes. Nobody is left to ask, so every request is denied."""
        self.leaving = True
        while True:
            changed = self._changed
            status = await self._agent.status(self._session)
            caught_up = self._last_id is None and not self.transcript.running
            if caught_up and (status.paused or (status.state == "idle" and not self.busy)):
                self.all_answered &= not self.busy
                return
            if status.approvals and self.asking:
                await self._decide(self.asking, approved=False)
            await changed.wait()

    def _take(self, event: Event) -> None:
        shown = self.asking
        self.transcript.show(event)
        match event:
            case ApprovalRequested():
                self._open[event.request_id] = _Open(event)
            case ApprovalResolved():
                self._open.pop(event.request_id, None)
                if shown and shown.request_id == event.request_id:
                    self.transcript.note(_ENDINGS[event.outcome])
            case ReceiptChanged():
                if event.id == self._last_id:
                    self._last_id = None
                if event.state.final and event.state not in (State.ANSWERED, State.HANDLED):
                    self.all_answered = False
        asking = self.asking
        if asking and asking != shown:
            self.transcript.request(self._open[asking.request_id].request)
            if asking.question:
                self.transcript.question(asking.question)

    async def _command(
        self, text: str, command: Command, argument: str, asked: Asking | None
    ) -> None:
        self.transcript.typed(text)
        number = re.fullmatch("#?([0-9]{1,9})", argument)
        if command is Command.CANCEL and number:
            text = f"/cancel {self.transcript.full_id(number[1])}"
        if command not in (Command.APPROVE, Command.DENY) or argument:
            await self._submit(text)
        elif asked is None:
            self.transcript.note("Nothing changed: no request was on show when you began to type.")
        elif asked.question and command is Command.APPROVE:
            self.transcript.note("Nothing changed: this is a question. Answer it, or /deny it.")
        else:
            await self._decide(asked, command is Command.APPROVE)

    async def _submit(self, text: str, id: str | None = None) -> None:
        id = self._last_id = id or secrets.token_hex(8)
        receipt = await self._agent.submit(self._session, text, message_id=id)
        if await self._agent.receipt(self._session, id) is None:
            self._take(receipt.snapshot())  # It was turned away unstored, so no event comes.

    async def _decide(self, asked: Asking, approved: bool) -> None:
        try:
            if approved:
                await self._agent.approve(self._session, asked.request_id)
            else:
                await self._agent.deny(self._session, asked.request_id)
        except UnknownRequest:
            self._too_late()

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
        answers = current.answers | {question.id: answer}
        following = _Open(current.request, answers).asking.question
        if following:
            current.answers = answers
            self.transcript.question(following)
            return
        try:
            await self._agent.answer(self._session, asked.request_id, answers)
        except UnknownRequest:
            self._too_late()

    def _too_late(self) -> None:
        if not self.leaving:
            self.transcript.note("Nothing changed: that request is no longer open.")
