"""The way in: every message is found to be a duplicate, rejected, handled or queued here."""

import inspect
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import anyio
import msgspec

from harness.intake.commands import allowed_by_default, carry_out
from harness.intake.limits import Image, Rejected, Turnstiles, check_text, load_images, storable
from harness.queue.commands import Command, Invocation, parse_command
from harness.queue.entry import Entry, Kind, Message, Reason
from harness.queue.model import State
from harness.queue.settings import Mode
from harness.queue.verdicts import SHUTDOWN
from harness.receipts import Receipt, describe
from harness.sessions.session import Hub

MAX_ACTIVE_SESSIONS = 10_000
_AUTHORIZE_TIMEOUT_S = 10

log = logging.getLogger("midturn")

Authorize: TypeAlias = Callable[[Message, Command], bool | Awaitable[bool]]


def turned_away(message: Message, reason: Reason) -> Receipt:
    """A rejection that is not stored, so that the same id can be tried again later."""
    return Receipt(describe(Entry(storable(message), outcome=State.REJECTED, reason=reason)))


class Intake:
    def __init__(self, hub: Hub, authorize: Authorize | None) -> None:
        self.draining = False
        self.closed = False
        self.hub = hub
        self._authorize = authorize
        self._turnstiles = Turnstiles()

    async def accept(
        self,
        message: Message,
        images: Sequence[Image] = (),
        mode: Mode | None = None,
        commands: bool = False,
    ) -> Receipt:
        """Return once the message, or its outcome, is stored."""
        journal = self.hub.journal
        if journal.failure:
            raise journal.failure
        invocation = parse_command(message.text) if commands else None
        if invocation and images and invocation.command is not Command.STEER:
            invocation = None
        if images or invocation or self._turnstiles.busy(message.session):
            async with self._turnstiles.enter(message.session):
                receipt = await self._admit(message, images, mode, invocation)
        else:
            receipt = await self._admit(message, images, mode, None)
        if not self.closed:
            await journal.flush()
        return receipt

    async def _admit(
        self,
        message: Message,
        images: Sequence[Image],
        mode: Mode | None,
        invocation: Invocation | None,
    ) -> Receipt:
        hub = self.hub
        if self.closed:
            return turned_away(message, SHUTDOWN)
        if first := hub.journal.receipt(message.session, message.id):
            return first
        try:
            may_be_empty = bool(images) or message.kind is not Kind.CHAT
            check_text(message, hub.runtime.max_input_chars, may_be_empty=may_be_empty)
            if images:
                message = msgspec.structs.replace(message, images=await load_images(images))
        except Rejected as error:
            return self._settle(
                Entry(storable(message), outcome=State.REJECTED, reason=error.reason)
            )
        if invocation:
            command, argument = invocation
            if not await self._allowed(message, command):
                reply = f"Nothing changed: you are not allowed to use /{command} here."
                return self._settle(Entry(message, outcome=State.HANDLED, reply=reply))
            if self.closed:
                return turned_away(message, SHUTDOWN)
            if command is not Command.STEER or not (argument or images):
                session = hub.session(message.session)
                reply = await carry_out(session, message, invocation, self._enqueue_work)
                return self._settle(Entry(message, outcome=State.HANDLED, reply=reply))
            message = msgspec.structs.replace(message, text=argument)
        if refusal := self._refusal(message):
            return turned_away(message, refusal)
        return self._enqueue(message, mode, steer_now=invocation is not None)

    def _refusal(self, message: Message) -> Reason | None:
        active = self.hub.active
        if self.draining:
            return SHUTDOWN
        if len(active) >= MAX_ACTIVE_SESSIONS and message.session not in active:
            return Reason("overloaded", f"{MAX_ACTIVE_SESSIONS:,} sessions have work already")
        return None

    def _enqueue(self, message: Message, mode: Mode | None, *, steer_now: bool) -> Receipt:
        session = self.hub.session(message.session)
        settings = session.settings(message.route)
        if mode:
            settings = replace(settings, mode=mode)
        session.machine.arrive(message, settings, anyio.current_time(), steer_now=steer_now)
        session.step()
        return self._receipt(message)

    def _enqueue_work(self, message: Message) -> Reason | None:
        if refusal := self._refusal(message):
            return refusal
        receipt = self._enqueue(message, None, steer_now=False)
        return Reason("queue_full", receipt.reason) if receipt.reason else None

    def _settle(self, entry: Entry) -> Receipt:
        if self.closed:
            return Receipt(describe(entry))
        self.hub.journal.record(entry)
        return self._receipt(entry.message)

    def _receipt(self, message: Message) -> Receipt:
        journal = self.hub.journal
        receipt = journal.receipt(message.session, message.id)
        if receipt is None:
            assert journal.failure
            raise journal.failure
        return receipt

    async def _allowed(self, message: Message, command: Command) -> bool:
        if self._authorize is None:
            return allowed_by_default(self.hub.session(message.session), message, command)
        try:
            with anyio.fail_after(_AUTHORIZE_TIMEOUT_S):
                verdict = self._authorize(message, command)
                return bool(await verdict if inspect.isawaitable(verdict) else verdict)
        except Exception:
            log.exception("authorize gave no verdict on /%s, so it is refused", command)
            return False
