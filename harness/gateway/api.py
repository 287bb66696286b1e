"""The operations under `/v1`. Their docstrings go into the OpenAPI document."""

from collections.abc import Awaitable, Callable
from functools import partial

from msgspec.structs import asdict
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from harness.agent import Harness
from harness.events import ReceiptChanged
from harness.gateway import shapes
from harness.gateway.answers import PRIVACY_HEADERS, Refusal, as_json
from harness.gateway.routing import Operation, parse
from harness.gateway.streams import Slots, event_stream, wait_for
from harness.queue.model import State
from harness.receipts import Receipt
from harness.sessions.status import Status
from harness.sessions.stopping import StopReport

EVENT_STREAM = "text/event-stream"
BYTES = "application/octet-stream"


class Api:
    def __init__(self, agent: Harness, slots: Slots) -> None:
        self._agent = agent
        self._slots = slots

    def operations(self) -> list[Operation]:
        at = "/v1/sessions/{session}"
        message = f"{at}/messages/{{message_id}}"
        attachment = f"{at}/attachments/{{attachment_id}}"
        receipt = {200: ReceiptChanged}
        work = receipt | {202: ReceiptChanged}
        stream = {200: EVENT_STREAM}
        return [
            Operation("POST", f"{at}/messages", self.send_message, work, [429]),
            Operation("GET", message, self.get_receipt, receipt, [404, 429]),
            Operation("DELETE", message, self.cancel_message, receipt, [404, 409]),
            Operation("GET", f"{at}/events", self.session_events, stream, [410, 429]),
            Operation("GET", f"{at}/status", self.get_status, {200: shapes.SessionStatus}),
            Operation("POST", f"{at}/stop", self.stop, {200: StopReport}),
            Operation("POST", f"{at}/review", self.review, work, [429]),
            Operation("POST", f"{at}/compact", self.compact, work, [429]),
            Operation("POST", f"{at}/results", self.report_result, work, [429]),
            Operation("POST", f"{at}/approvals/{{request_id}}", self.decide, {204: None}, [404]),
            Operation("GET", attachment, self.get_attachment, {200: BYTES}, [404]),
            Operation("GET", "/v1/sessions", self.list_sessions, {200: shapes.Sessions}),
            Operation("GET", "/v1/events", self.all_events, stream, [410, 429]),
        ]

    async def send_message(
        self, request: Request, session: str, query: shapes.Wait, body: shapes.NewMessage
    ) -> Response:
        """Send a message. It starts a run, steers the one that is going, or waits its turn."""
        body.images = body.images or ()
        return await self._give(request, query, partial(self._agent.submit, session), body)

    async def review(
        self, request: Request, session: str, query: shapes.Wait, body: shapes.NewReview
    ) -> Response:
        """Queue a review as a run of its own."""
        return await self._give(request, query, partial(self._agent.review, session), body)

    async def compact(
        self, request: Request, session: str, query: shapes.Wait, body: shapes.NewCompaction
    ) -> Response:
        """Queue a compaction as a run of its own."""
        return await self._give(request, query, partial(self._agent.compact, session), body)

    async def report_result(
        self, request: Request, session: str, query: shapes.Wait, body: shapes.NewResult
    ) -> Response:
        """Hand a finished subagent's result to this session, as data."""
        return await self._give(request, query, partial(self._agent.report, session), body)

    async def get_receipt(
        self, request: Request, session: str, message_id: str, query: shapes.Wait
    ) -> Response:
        """Read a message's receipt."""
        receipt = await self._receipt(session, message_id)
        if query.wait_s and not receipt.state.final:
            with self._slots.hold():
                await wait_for(receipt, query.wait_s, request.receive)
        return as_json(receipt.snapshot())

    async def cancel_message(self, request: Request, session: str, message_id: str) -> Response:
        """Withdraw a message that still waits."""
        await self._agent.cancel(session, message_id)
        receipt = (await self._receipt(session, message_id)).snapshot()
        if receipt.state is not State.CANCELLED:
            now = str(receipt.state)
            if receipt.state is State.QUEUED:
                now = "on its way to the runtime"
            text = f"the message no longer waits: it is {now}"
            raise Refusal("not_waiting", text, receipt=receipt)
        return as_json(receipt)

    async def stop(self, request: Request, session: str, query: shapes.Stop) -> Response:
        """Cancel what waits, pause the goal, and end the run and the subagents.

        Answers once they have really ended.
        """
        return as_json(await self._agent.stop(session, background=query.background))

    async def decide(
        self, request: Request, session: str, request_id: str, body: shapes.Decision
    ) -> Response:
        """Approve, deny or answer an open request."""
        if (body.decision == "answer") != (body.answers is not None):
            raise Refusal("invalid", 'give `answers` with the decision "answer", and only with it')
        if body.answers is not None:
            await self._agent.answer(session, request_id, body.answers)
        elif body.decision == "approve":
            await self._agent.approve(session, request_id)
        else:
            await self._agent.deny(session, request_id)
        return Response(status_code=204)

    async def get_status(self, request: Request, session: str) -> Response:
        """Read a session's state, settings, queue and open requests. An unknown one is idle."""
        return as_json(await self._agent.status(session))

    async def get_attachment(self, request: Request, session: str, attachment_id: str) -> Response:
        """Read the file that an `attachment` event announced."""
        data = await self._agent.attachment(session, attachment_id)
        if data is None:
            raise Refusal("not_found", f"this session has no attachment {attachment_id!r:.60}")
        # Not its own media type: a browser must never run what the agent made on this origin.
        return Response(data, 200, PRIVACY_HEADERS, BYTES)

    async def list_sessions(self, request: Request, query: shapes.Page) -> Response:
        """List the known sessions."""
        keys = await self._agent.sessions(after=query.after, limit=query.limit + 1)
        page = [_summary(await self._agent.status(key)) for key in keys[: query.limit]]
        if len(keys) > len(page):
            return as_json(shapes.Sessions(page, page[-1].session))
        return as_json(shapes.Sessions(page, None))

    async def session_events(self, request: Request, session: str, query: shapes.Resume) -> ASGIApp:
        """Follow one session, which need not exist yet."""
        return event_stream(self._agent, self._slots, session, _resume(request, query))

    async def all_events(self, request: Request, query: shapes.Resume) -> ASGIApp:
        """Follow every session."""
        return event_stream(self._agent, self._slots, None, _resume(request, query))

    async def _give(
        self,
        request: Request,
        query: shapes.Wait,
        accept: Callable[..., Awaitable[Receipt]],
        body: shapes.Input,
    ) -> Response:
        if query.wait_s:
            # The slot comes first: a request that is refused must not leave its message behind.
            with self._slots.hold():
                receipt = await accept(**asdict(body))
                await wait_for(receipt, query.wait_s, request.receive)
        else:
            receipt = await accept(**asdict(body))
        now = receipt.snapshot()
        if now.state is State.REJECTED:
            raise Refusal(now.code or "invalid", now.reason or "", receipt=now)
        if query.wait_s and now.state.final:
            return as_json(now)
        return as_json(now, 202)

    async def _receipt(self, session: str, message_id: str) -> Receipt:
        receipt = await self._agent.receipt(session, message_id)
        if receipt is None:
            raise Refusal("not_found", f"this session has no message {message_id!r:.60}")
        return receipt


def _summary(status: Status) -> shapes.SessionSummary:
    counts = len(status.waiting), len(status.approvals)
    return shapes.SessionSummary(status.session, status.state, *counts)


def _resume(request: Request, query: shapes.Resume) -> shapes.Resume:
    last = request.headers.get("last-event-id")
    if last:
        query.after = parse({"after": last}, shapes.Resume, "Last-Event-ID").after
    return query
