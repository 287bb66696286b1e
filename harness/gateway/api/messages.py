"""The operations that submit a message, and those that read or change one afterwards."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import asdict
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from harness import traces
from harness.agent import Harness
from harness.events import ReceiptChanged
from harness.gateway import shapes
from harness.gateway.responses import Refusal, as_json
from harness.gateway.rights import Need, Rights, RoleChecks
from harness.gateway.routing import MESSAGE, SESSION, Operation
from harness.gateway.streams import EventStreams, Slots, wait_for
from harness.queue.commands import Command
from harness.queue.message import Quote
from harness.queue.model import State
from harness.receipts import Receipt
from harness.validation.validator import MAX_SCHEMA_CHARS
from harness.workspaces.files import File

_MAX_SCHEMA_BYTES = 10 * MAX_SCHEMA_CHARS
"""Leaves room for indentation and escapes. The harness applies the true limit."""


class SubmitApi:
    """Gives a session work. Each operation answers with a new receipt."""

    def __init__(
        self, agent: Harness, slots: Slots, streams: EventStreams, role_checks: RoleChecks
    ) -> None:
        self._agent = agent
        self._slots = slots
        self._streams = streams
        self._role_checks = role_checks

    def operations(self) -> list[Operation]:
        post = partial(
            Operation,
            "POST",
            answers={200: ReceiptChanged, 202: ReceiptChanged},
            errors=[409, 429],
            needs=Need.ACT,
        )
        return [
            post(f"{SESSION}/messages", self.send_message),
            post(f"{SESSION}/review", self.review),
            post(f"{SESSION}/compact", self.compact),
            post(f"{SESSION}/results", self.report_result),
            post(f"{MESSAGE}/retry", self.retry_message, errors=[404, 409, 429]),
        ]

    async def send_message(
        self,
        request: Request,
        caller: Rights,
        session: str,
        query: shapes.Wait,
        body: shapes.NewMessage,
    ) -> ASGIApp:
        """Send a message. It starts a run, steers the one that is going, or waits its turn."""
        body.role = self._role_checks.role(caller, body.role)
        body.sender = caller.signed(body.sender)
        self._role_checks.require_lane(caller, body.lane)
        await self._role_checks.require_same_profile(caller, session, body.route)
        fields: dict[str, Any] = asdict(body) | {
            "images": body.images or (),
            "context": [Quote(**asdict(quote)) for quote in body.context or ()],
            "files": [File(file.name, file.data) for file in body.files or ()],
            "output_schema": _read_schema(body.output_schema),
        }
        return await self._submit(
            request, caller, query, partial(self._agent.submit, session, **fields)
        )

    async def review(
        self,
        request: Request,
        caller: Rights,
        session: str,
        query: shapes.Wait,
        body: shapes.NewReview,
    ) -> ASGIApp:
        """Queue a review as a run of its own."""
        body.role = self._role_checks.role(caller, body.role, Command.REVIEW)
        body.sender = caller.signed(body.sender)
        await self._role_checks.require_same_profile(caller, session, body.route)
        accept = partial(self._agent.review, session, **asdict(body))
        return await self._submit(request, caller, query, accept)

    async def compact(
        self,
        request: Request,
        caller: Rights,
        session: str,
        query: shapes.Wait,
        body: shapes.NewCompaction,
    ) -> ASGIApp:
        """Queue a compaction as a run of its own."""
        body.role = self._role_checks.role(caller, body.role, Command.COMPACT)
        body.sender = caller.signed(body.sender)
        accept = partial(self._agent.compact, session, **asdict(body))
        return await self._submit(request, caller, query, accept)

    async def report_result(
        self,
        request: Request,
        caller: Rights,
        session: str,
        query: shapes.Wait,
        body: shapes.NewResult,
    ) -> ASGIApp:
        """Hand a finished subagent's result to this session, as data."""
        body.role = self._role_checks.role(caller, body.role)
        body.sender = caller.signed(body.sender)
        await self._role_checks.require_same_profile(caller, session, body.route)
        accept = partial(self._agent.report, session, **asdict(body))
        return await self._submit(request, caller, query, accept)

    async def retry_message(
        self,
        request: Request,
        caller: Rights,
        session: str,
        message_id: str,
        query: shapes.Wait,
        body: shapes.Actor,
    ) -> ASGIApp:
        """Send a failed message again. Asking twice gives the same new receipt."""
        receipt = await find_receipt(self._agent, session, message_id)
        role = self._role_checks.role_to_change(caller, body.role, receipt, "retry")
        retry = partial(
            self._agent.retry, session, message_id, by=caller.signed(body.by), role=role
        )
        return await self._submit(request, caller, query, retry)

    async def _submit(
        self,
        request: Request,
        caller: Rights,
        query: shapes.Wait,
        accept: Callable[[], Awaitable[Receipt]],
    ) -> ASGIApp:
        async def accept_in_trace() -> Receipt:
            with traces.continuing(request.headers.getlist):
                return await accept()

        async def accept_unless_rejected() -> Receipt:
            receipt = await accept_in_trace()
            _refuse_if_rejected(receipt.snapshot())
            return receipt

        if query.stream:
            return self._streams.of_message(caller, accept_unless_rejected)
        if query.wait_s:
            # The slot comes first: a request that is refused must not leave its message behind.
            with self._slots.hold():
                receipt = await accept_in_trace()
                await wait_for(receipt, query.wait_s, request.receive)
        else:
            receipt = await accept_in_trace()
        now = receipt.snapshot()
        _refuse_if_rejected(now)
        if query.wait_s and now.state.final:
            return as_json(now)
        return as_json(now, 202)


def _refuse_if_rejected(receipt: ReceiptChanged) -> None:
    if receipt.state is State.REJECTED:
        raise Refusal(receipt.code or "invalid", receipt.reason or "", receipt=receipt)


def _read_schema(raw: msgspec.Raw) -> object:
    """It is measured first, since arbitrary JSON takes many times its size in memory."""
    if len(raw) > _MAX_SCHEMA_BYTES:
        raise Refusal("too_large", f"output_schema is over {MAX_SCHEMA_CHARS:,} characters")
    try:
        return msgspec.json.decode(raw)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Refusal("invalid", f"bad output_schema: {error}") from None


class MessageApi:
    """Reads and changes a message that has been accepted."""

    def __init__(
        self, agent: Harness, slots: Slots, streams: EventStreams, role_checks: RoleChecks
    ) -> None:
        self._agent = agent
        self._slots = slots
        self._streams = streams
        self._role_checks = role_checks

    def operations(self) -> list[Operation]:
        receipt, late = {200: ReceiptChanged}, [404, 409]
        return [
            Operation("GET", MESSAGE, self.get_receipt, receipt, [404, 429], Need.READ),
            Operation("DELETE", MESSAGE, self.cancel_message, receipt, late, Need.ACT),
            Operation("PATCH", MESSAGE, self.edit_message, receipt, late, Need.ACT),
            Operation("POST", f"{MESSAGE}/promote", self.promote_message, receipt, late, Need.ACT),
        ]

    async def get_receipt(
        self, request: Request, caller: Rights, session: str, message_id: str, query: shapes.Wait
    ) -> ASGIApp:
        """Read a message's receipt."""
        if query.stream:
            find = partial(find_receipt, self._agent, session, message_id)
            return self._streams.of_message(caller, find)
        receipt = await find_receipt(self._agent, session, message_id)
        if query.wait_s and not receipt.state.final:
            with self._slots.hold():
                await wait_for(receipt, query.wait_s, request.receive)
        return as_json(receipt.snapshot())

    async def cancel_message(
        self,
        request: Request,
        caller: Rights,
        session: str,
        message_id: str,
        query: shapes.Actor,
        body: shapes.Actor,
    ) -> Response:
        """Withdraw a message that still waits. Some clients cannot give a DELETE a body."""
        receipt = await find_receipt(self._agent, session, message_id)
        role = self._role_checks.role_to_change(caller, body.role or query.role, receipt, "cancel")
        by = caller.signed(body.by or query.by)
        await self._agent.cancel(session, message_id, by=by, role=role)
        return _answer(receipt, done=receipt.state is State.CANCELLED)

    async def edit_message(
        self, request: Request, caller: Rights, session: str, message_id: str, body: shapes.Edit
    ) -> Response:
        """Change the text of a message that still waits, in its place."""
        receipt = await find_receipt(self._agent, session, message_id)
        role = self._role_checks.role_to_change(caller, body.role, receipt, "edit")
        by = caller.signed(body.by)
        done = await self._agent.edit(session, message_id, body.text, by=by, role=role)
        return _answer(receipt, done=done)

    async def promote_message(
        self, request: Request, caller: Rights, session: str, message_id: str, body: shapes.Actor
    ) -> Response:
        """Send a waiting message now: as a steer, or else as the next run."""
        receipt = await find_receipt(self._agent, session, message_id)
        role = self._role_checks.role_to_change(caller, body.role, receipt, "promote")
        done = await self._agent.promote(session, message_id, by=caller.signed(body.by), role=role)
        return _answer(receipt, done=done)


async def find_receipt(agent: Harness, session: str, message_id: str) -> Receipt:
    """Return the message's receipt, or refuse the request with 404."""
    receipt = await agent.receipt(session, message_id)
    if receipt is None:
        raise Refusal("not_found", f"this session has no message {message_id!r:.60}")
    return receipt


def _answer(receipt: Receipt, *, done: bool) -> Response:
    if done:
        return as_json(receipt.snapshot())
    now = str(receipt.state)
    if receipt.state is State.QUEUED:
        now = "on its way to the runtime"
    text = f"the message no longer waits: it is {now}"
    raise Refusal("not_waiting", text, receipt=receipt.snapshot())
