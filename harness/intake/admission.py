"""The way in: every message is found to be a duplicate, rejected, handled or queued here.

A session's messages pass one at a time, so no second message with the same id can come between the
check for a duplicate and the receipt. A receipt is returned only once it is stored. A rejection for
shutdown or overload is not stored at all, so that the same id can be tried again later. Nor
is one for an id that someone else has used, since that id's receipt is theirs.
"""

import logging
import secrets
from functools import partial

import msgspec

from harness import log, wording
from harness.errors import ConfigError, NotAllowed, StoreError
from harness.events import ApprovalRequested, Notice
from harness.intake import plain_words
from harness.intake.chat_commands import (
    CommandCall,
    Permissions,
    deny_with_reason,
    run_command,
    start_new_conversation,
    tell_of_kept_files,
)
from harness.intake.limits import Rejected, fit_message, storable
from harness.intake.submission import (
    Submission,
    check_message,
    check_session_takes,
    save_files,
    with_default_role,
)
from harness.queue import facts
from harness.queue.commands import (
    WITH_A_MESSAGE,
    Command,
    Invocation,
    is_for_another_bot,
    parse_command,
)
from harness.queue.entry import settled
from harness.queue.message import SHUTDOWN, STOPPED, Message, Outcome, Reason, routes_of
from harness.queue.model import State
from harness.queue.settings import HostSettings, Mode, with_mode
from harness.queue.work import origin_of
from harness.receipts import Receipt, describe
from harness.sessions.approvals import Decider
from harness.sessions.journal import Journal
from harness.sessions.registry import Lifecycle, SessionLock, Sessions
from harness.sessions.session import Session
from harness.team import Team, with_channel
from harness.validation.validator import Validator
from harness.workspaces.files import Uploads

MAX_ACTIVE_SESSIONS = 10_000
_ID_CONFLICT = Reason(
    "id_conflict", "another sender or role has used this id in this session; send it with a new id"
)


class Intake:
    def __init__(
        self,
        sessions: Sessions,
        journal: Journal,
        settings: HostSettings,
        permissions: Permissions,
        team: Team,
        uploads: Uploads,
        validator: Validator,
        bot_name: str | None,
    ) -> None:
        self._sessions = sessions
        self._journal = journal
        self._settings = settings
        self._permissions = permissions
        self._team = team
        self._uploads = uploads
        self._validator = validator
        self._bot_name = bot_name

    async def accept(self, submission: Submission) -> Receipt:
        """Return once the message, or its outcome, is stored."""
        if self._journal.failure:
            raise self._journal.failure
        message = submission.message = with_default_role(submission.message, self._team)
        async with self._sessions.locks.lock(message.session, message.role) as lock:
            try:
                receipt = await self._admit(submission, lock)
            except StoreError:
                if not self._closed:
                    raise
                receipt = reject_unstored(submission.message, SHUTDOWN)
        await self._journal.flush()
        return receipt

    @property
    def _closed(self) -> bool:
        return self._sessions.closed

    async def _admit(self, submission: Submission, lock: SessionLock) -> Receipt:
        message = submission.message
        if not message.id:
            message = submission.message = _with_new_id(message)
        elif not self._closed:
            first = await self._journal.receipt(message.session, message.id)
            if first and not _has_same_author(first, message):
                return reject_unstored(message, _ID_CONFLICT)
            if first:
                return first
        if self._closed:
            return reject_unstored(message, SHUTDOWN)
        try:
            if message.output_schema:
                await self._check_schema(message.output_schema)
            message = await check_message(submission, self._team)
            invocation = _invocation(submission, self._bot_name)
            if invocation and is_for_another_bot(message.text, self._bot_name):
                return self._settle(message, Outcome(State.HANDLED))
            async with self._sessions.hold(message.session) as session:
                self._note_channel(session, message)
                if invocation:
                    return await self._admit_command(session, message, submission, invocation, lock)
                if submission.may_be_command and not message.output_schema:
                    return await self._admit_words(session, message, submission, lock)
                return await self._admit_for_model(session, message, submission, None, lock)
        except Rejected as error:
            if error.reason.code == "overloaded":
                return reject_unstored(message, error.reason)
            return self._settle(storable(message), Outcome(State.REJECTED, error.reason))

    async def _check_schema(self, schema: str) -> None:
        fault = await self._validator.check_schema(schema)
        if fault and fault.cause == "not_checked":
            raise Rejected("overloaded", f"the output_schema could not be checked: {fault.detail}")
        if fault:
            raise ConfigError(f"bad output_schema: {fault.detail}")

    def _note_channel(self, session: Session, message: Message) -> None:
        if message.route and message.route.channel in self._team.channels:
            known = session.journal.record.choices
            choices = with_channel(self._team, known, message.route.channel)
            if choices != known and not self._closed:
                session.journal.update(choices=choices)

    async def _admit_words(
        self, session: Session, message: Message, submission: Submission, lock: SessionLock
    ) -> Receipt:
        """Admit text that is no command. To a session that has work, it may still act as one."""
        is_bare = not submission.has_more_than_text
        asked = await self._questions_for(session, message)
        answer = plain_words.find_answer(message.text, asked)
        if is_bare and answer and not self._closed:
            id = answer.request.request_id
            session.approvals.answer(id, answer.answers, Decider(message.sender, message.role))
            return self._settle(message, Outcome(State.HANDLED), f"Answered {id}.")
        if is_bare and not session.queue.idle and Command.is_stop_word(message.text):
            stop = Invocation(Command.STOP, "")
            return await self._admit_command(session, message, submission, stop, lock)
        if warning := plain_words.secret_warning(asked):
            blank = msgspec.structs.replace(storable(message), text="")
            return self._settle(blank, Outcome(State.HANDLED), warning)
        if is_bare and (hint := plain_words.approval_hint(message.text, session.approvals)):
            return self._settle(message, Outcome(State.HANDLED), hint)
        if asked and (submission.mode is None or submission.mode.steers):
            return await self._admit_for_model(session, message, submission, Command.STEER, lock)
        receipt = await self._admit_for_model(session, message, submission, None, lock)
        if not receipt.state.final:
            await self._tell_of_open_approval(session, message)
        return receipt

    async def _tell_of_open_approval(self, session: Session, message: Message) -> None:
        """The message may be an objection, which the model cannot read while it waits."""
        approvals = session.approvals
        for request in approvals.requests:
            if request.questions or not approvals.may_settle(message.role, request, "deny"):
                continue
            deny = Invocation(Command.DENY, request.request_id)
            may_deny = await self._permissions.allow(session, message, deny)
            if may_deny and request in approvals.requests and not self._closed:
                text, routes = plain_words.still_open(request), routes_of([message])
                session.journal.emit(Notice(code="request_open", text=text, routes=routes))
                return

    async def _questions_for(self, session: Session, message: Message) -> list[ApprovalRequested]:
        """The open requests that the sender may answer. To answer a tool is also to consent."""
        allowed = []
        for request in plain_words.questions_for(message, session.approvals):
            consent = Invocation(Command.APPROVE, request.request_id)
            if request.kind == "question" or await self._permissions.allow(
                session, message, consent
            ):
                allowed.append(request)
        return [request for request in allowed if request in session.approvals.requests]

    def deny_with_reason(self, session: Session, request_id: str, by: Decider, reason: str) -> None:
        """Deny a request for the host, and queue the reason as a steer."""
        if refusal := self._refusal(session):
            raise ConfigError(f"the reason cannot be passed on: {refusal.text}")
        deny_with_reason(session, request_id, by, reason, partial(self._steer, session))

    def _steer(self, session: Session, message: Message) -> Receipt:
        return self._enqueue(session, _with_new_id(message), Mode.STEER, steer_now=True)

    async def _admit_command(
        self,
        session: Session,
        message: Message,
        submission: Submission,
        invocation: Invocation,
        lock: SessionLock,
    ) -> Receipt:
        open_requests = [request.request_id for request in session.approvals.requests]
        if not await self._permissions.allow(session, message, invocation):
            return self._refuse_command(message, invocation.command)
        if invocation.command in (Command.STOP, Command.NEW):
            self._note_stop(session, message)
        if not (invocation.carries_message or submission.has_more_than_text):
            return await self._run_command(session, message, invocation, open_requests, lock)
        message = msgspec.structs.replace(message, text=invocation.argument)
        if invocation.command is Command.PLAN:
            message = msgspec.structs.replace(message, plan=True)
        command = invocation.command
        receipt = await self._admit_for_model(session, message, submission, command, lock)
        if command is Command.NEW and not receipt.state.final:
            await tell_of_kept_files(session, message)
        return receipt

    async def _admit_for_model(
        self,
        session: Session,
        message: Message,
        submission: Submission,
        command: Command | None,
        lock: SessionLock,
    ) -> Receipt:
        """Admit a message that the model is to read. Raises `Rejected`."""
        check_session_takes(session, message, with_files=bool(submission.files))
        await session.budgets.refresh(origin_of(message))
        if not submission.files:
            await self._journal.wait_for_room()
            return self._enqueue_unless_stopped(session, message, submission.mode, command, lock)
        message = await save_files(message, submission.files, self._uploads, self._sessions)
        try:
            message = fit_message(message, self._team.max_input_chars, may_be_empty=True)
            await self._journal.wait_for_room()
            return self._enqueue_unless_stopped(session, message, submission.mode, command, lock)
        finally:
            entries = session.queue.entries
            if not any(each.id == message.id for each in (*entries.waiting, *entries.delivered)):
                await self._uploads.discard(message.files)

    def _enqueue_unless_stopped(
        self,
        session: Session,
        message: Message,
        mode: Mode | None,
        command: Command | None,
        lock: SessionLock,
    ) -> Receipt:
        if lock.stopped:
            return self._settle(message, Outcome(State.CANCELLED, STOPPED))
        if refusal := session.refusal(origin_of(message)):
            return self._settle(message, Outcome(State.REJECTED, refusal))
        if command is Command.NEW and not self._refusal(session):
            try:
                start_new_conversation(session, message.role)
            except NotAllowed as error:
                return self._settle(message, Outcome(State.HANDLED), f"Nothing changed: {error}.")
        if command is not Command.STEER:
            return self._enqueue(session, message, mode, steer_now=False)
        # The run would otherwise wait for an answer, with the steer unread behind it.
        asked = plain_words.questions_for(message, session.approvals)
        if asked:
            mode = Mode.STEER
        receipt = self._enqueue(session, message, mode, steer_now=True)
        entries = session.queue.entries
        if any(each.id == message.id for each in (*entries.waiting, *entries.delivered)):
            for request in asked:
                session.approvals.skip(request.request_id)
        return receipt

    async def _run_command(
        self,
        session: Session,
        message: Message,
        invocation: Invocation,
        open_requests: list[str],
        lock: SessionLock,
    ) -> Receipt:
        if self._closed:
            return reject_unstored(message, SHUTDOWN)

        def enqueue(work: Message) -> Receipt:
            if lock.stopped:
                return self._settle(_with_new_id(work), Outcome(State.CANCELLED, STOPPED))
            if refusal := session.refusal(origin_of(work)):
                return self._settle(_with_new_id(work), Outcome(State.REJECTED, refusal))
            return self._enqueue(session, _with_new_id(work), None, steer_now=False)

        refusal = self._refusal(session)
        if lock.stopped:
            refusal = STOPPED
        call = CommandCall(
            session,
            message,
            invocation.argument,
            open_requests,
            self._settings,
            refusal,
            enqueue,
            partial(self._steer, session),
            self._permissions,
        )
        reply = await run_command(invocation.command, call)
        if self._closed:
            return Receipt(describe(settled(message, Outcome(State.HANDLED), reply)))
        return self._settle(message, Outcome(State.HANDLED), reply)

    def _refuse_command(self, message: Message, command: Command) -> Receipt:
        what = f"/{command} refused to {message.sender!r}"
        log.write(logging.INFO, what, message.session, message_id=message.id)
        reply = wording.of_refused_command(f"/{command}")
        return self._settle(message, Outcome(State.HANDLED), reply)

    def _enqueue(
        self, session: Session, message: Message, mode: Mode | None, *, steer_now: bool
    ) -> Receipt:
        refusal = self._refusal(session)
        if refusal:
            return reject_unstored(message, refusal)
        settings = self._settings.resolve(message.route, session.journal.record.override)
        if mode:
            settings = with_mode(settings, mode)
        if settings.mode == Mode.INTERRUPT:
            self._note_stop(session, message)
        session.apply(facts.Arrived(message, settings, steer_now))
        return self._receipt(message)

    def _note_stop(self, session: Session, stopper: Message) -> None:
        entries, reach = session.queue.entries, session.queue.reach
        held = (each.message for each in (*entries.delivered, *entries.waiting))
        stopped = (message for message in held if reach.may_end(stopper.role, message.role))
        self._journal.dispatch.note_stop(stopper, stopped)

    def _refusal(self, session: Session) -> Reason | None:
        """Why the session can be given no new work."""
        busy = self._sessions.busy
        if self._sessions.lifecycle is not Lifecycle.OPEN or self._journal.failure:
            return SHUTDOWN
        if len(busy) >= MAX_ACTIVE_SESSIONS and session.key not in busy:
            return Reason("overloaded", f"{MAX_ACTIVE_SESSIONS:,} sessions have work already")
        return None

    def _settle(self, message: Message, outcome: Outcome, reply: str | None = None) -> Receipt:
        if self._closed:
            return reject_unstored(message, SHUTDOWN)
        self._journal.record(settled(message, outcome, reply))
        return self._receipt(message)

    def _receipt(self, message: Message) -> Receipt:
        receipt = self._journal.receipts.get((message.session, message.id))
        assert receipt
        return receipt


def _has_same_author(first: Receipt, message: Message) -> bool:
    """Whether a message that repeats an id can be a retry of the first one."""
    again = storable(message)
    if again.sender is None and again.role is None:
        return True  # Only the host can name neither, and it then claims no other author.
    # A message from before the harness had roles has none, and its retry has one.
    return first.sender == again.sender and first.role in (None, again.role)


def _with_new_id(message: Message) -> Message:
    return msgspec.structs.replace(message, id=secrets.token_hex(8))


def _invocation(submission: Submission, bot_name: str | None) -> Invocation | None:
    if not submission.may_be_command:
        return None
    invocation = parse_command(submission.message.text, bot_name)
    # The caption of a picture or a file is for the model, unless it says how to deliver that.
    if invocation and submission.has_more_than_text and invocation.command not in WITH_A_MESSAGE:
        return None
    return invocation


def reject_unstored(message: Message, reason: Reason) -> Receipt:
    """Reject a message without storing that, so that its id can be tried again later."""
    what = f"message rejected: {reason.code}"
    log.write(logging.INFO, what, message.session, message_id=message.id)
    return Receipt(describe(settled(storable(message), Outcome(State.REJECTED, reason))))
