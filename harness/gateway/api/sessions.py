"""The operations that read a session, and those that act on it as a whole."""

import sys
from collections.abc import AsyncIterator
from functools import partial

from msgspec.structs import asdict
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import ASGIApp

from harness.agent import Harness
from harness.conversations import UndoReport
from harness.gateway import shapes
from harness.gateway.responses import PRIVACY_HEADERS, Refusal, as_json
from harness.gateway.rights import Allowed, Need, Rights, RoleChecks
from harness.gateway.routing import SESSION, Operation, parse
from harness.gateway.streams import EVENT_STREAM, EventStreams
from harness.intake.limits import MAX_NAME_CHARS
from harness.queue.commands import Command
from harness.sessions.publishing import PublishReport, SyncReport
from harness.sessions.status import Status
from harness.sessions.stopping import StopReport
from harness.sessions.workspace import WorktreeStatus

BYTES = "application/octet-stream"
PART_BYTES = 256 * 1024
"""An attachment is read a part at a time, so that a stalled client keeps no more of it."""

_COMMANDS = {"approve": Command.APPROVE, "deny": Command.DENY}


class SessionReadApi:
    """Shows sessions, and changes nothing."""

    def __init__(self, agent: Harness, streams: EventStreams, role_checks: RoleChecks) -> None:
        self._agent = agent
        self._streams = streams
        self._role_checks = role_checks

    def operations(self) -> list[Operation]:
        get, stream = partial(Operation, "GET", needs=Need.READ), {200: EVENT_STREAM}
        attachment = f"{SESSION}/attachments/{{attachment_id}}"
        return [
            get(f"{SESSION}/status", self.get_status, {200: shapes.SessionStatus}),
            get(f"{SESSION}/allowed", self.get_allowed, {200: Allowed}),
            get(f"{SESSION}/history", self.get_history, {200: shapes.History}),
            get(f"{SESSION}/usage", self.get_usage, {200: shapes.TokenCounts}),
            get(f"{SESSION}/diff", self.get_diff, {200: shapes.Diff}),
            get(f"{SESSION}/worktree", self.get_worktree, {200: WorktreeStatus}),
            get(attachment, self.get_attachment, {200: BYTES}, [404]),
            get(f"{SESSION}/events", self.session_events, stream, [410, 429]),
            get("/v1/sessions", self.list_sessions, {200: shapes.Sessions}),
            get("/v1/events", self.all_events, stream, [410, 429]),
        ]

    async def get_status(self, request: Request, session: str) -> Response:
        """Read a session's state, settings, queue and open requests. An unknown one is idle."""
        return as_json(await self._agent.status(session))

    async def get_allowed(
        self, request: Request, caller: Rights, session: str, query: shapes.AsRole
    ) -> Response:
        """Read what a role may do in the session now. A read-only token may do none of it."""
        return as_json(await self._role_checks.allowed(caller, session, query.role))

    async def get_history(
        self, request: Request, session: str, query: shapes.HistoryPage
    ) -> Response:
        """Read whole messages and replies, oldest first."""
        items = await self._agent.history(session, after=query.after, limit=query.limit)
        return as_json(shapes.History(items))

    async def get_usage(self, request: Request, session: str) -> Response:
        """Read the session's tokens, by the model and by the sender who started each run."""
        return as_json(shapes.TokenCounts(await self._agent.usage(session)))

    async def get_diff(self, request: Request, caller: Rights, session: str) -> Response:
        """Read all that the session's worktree has, and its base branch lacks."""
        self._role_checks.require_command(caller, Command.DIFF)
        return as_json(shapes.Diff(await self._agent.diff(session)))

    async def get_worktree(self, request: Request, caller: Rights, session: str) -> Response:
        """Read the session's branch, how far it is behind its base, and its changed files."""
        self._role_checks.require_command(caller, Command.DIFF)
        return as_json(await self._agent.worktree(session))

    async def get_attachment(
        self, request: Request, session: str, attachment_id: str, query: shapes.Part
    ) -> Response:
        """Read the file that an `attachment` event announced."""
        end = query.start + (query.size or sys.maxsize)

        async def read(start: int) -> bytes:
            size = min(PART_BYTES, end - start)
            part = await self._agent.attachment(session, attachment_id, start=start, size=size)
            if part is None:
                raise Refusal("not_found", f"this session has no attachment {attachment_id!r:.60}")
            return part

        async def parts(part: bytes) -> AsyncIterator[bytes]:
            """If the file is pruned meanwhile, the client sees an answer that breaks off."""
            yield part
            for start in range(query.start + PART_BYTES, end, PART_BYTES):
                if len(part) < PART_BYTES:
                    return
                part = await read(start)
                yield part

        # Not its own media type: a browser must never run what the agent made on this origin.
        return StreamingResponse(parts(await read(query.start)), 200, PRIVACY_HEADERS, BYTES)

    async def list_sessions(self, request: Request, caller: Rights, query: shapes.Page) -> Response:
        """List the known sessions."""
        after = max(query.after, last_key_before(caller.prefix))
        found = await self._agent.sessions(after=after, limit=query.limit + 1)
        keys = [key for key in found if caller.sees(key)]
        page = [summary(await self._agent.status(key)) for key in keys[: query.limit]]
        if len(keys) > len(page):
            return as_json(shapes.Sessions(page, page[-1].session))
        return as_json(shapes.Sessions(page, None))

    async def session_events(
        self, request: Request, caller: Rights, session: str, query: shapes.Resume
    ) -> ASGIApp:
        """Follow one session, which need not exist yet."""
        return self._streams.open(caller, session, _resume(request, query))

    async def all_events(self, request: Request, caller: Rights, query: shapes.Resume) -> ASGIApp:
        """Follow every session."""
        return self._streams.open(caller, None, _resume(request, query))


def last_key_before(prefix: str) -> str:
    """The keys with a prefix sort together, and start at the first one after this."""
    if not prefix:
        return ""
    return prefix[:-1] + chr(ord(prefix[-1]) - 1) + chr(sys.maxunicode) * MAX_NAME_CHARS


def summary(status: Status) -> shapes.SessionSummary:
    """Reduce a session's status to its row in a list."""
    counts = len(status.waiting), len(status.approvals)
    return shapes.SessionSummary(status.session, status.state, *counts)


def _resume(request: Request, query: shapes.Resume) -> shapes.Resume:
    last = request.headers.get("last-event-id")
    if last:
        query.after = parse({"after": last}, shapes.Resume, "Last-Event-ID").after
    return query


class SessionActionApi:
    """Acts on a session as a whole."""

    def __init__(self, agent: Harness, role_checks: RoleChecks) -> None:
        self._agent = agent
        self._role_checks = role_checks

    def operations(self) -> list[Operation]:
        post, done = partial(Operation, "POST"), {204: None}
        return [
            post(f"{SESSION}/stop", self.stop, {200: StopReport}, needs=Need.ACT),
            post(f"{SESSION}/approvals/{{request_id}}", self.decide, done, [404], Need.ACT),
            post(f"{SESSION}/undo", self.undo, {200: UndoReport}, needs=Need.ACT),
            post(f"{SESSION}/sync", self.sync, {200: SyncReport}, needs=Need.ACT),
            post(f"{SESSION}/publish", self.publish, {200: PublishReport}, needs=Need.ACT),
            post(f"{SESSION}/configure", self.configure, done, needs=Need.MANAGE),
            post(f"{SESSION}/fork", self.fork, done, needs=Need.MANAGE),
            # Not a DELETE of the session's path, of which any mistyped route would be a reading.
            post(f"{SESSION}/forget", self.forget, done, needs=Need.MANAGE),
            # A thread has no prefix: it could be anyone's.
            post(f"{SESSION}/attach", self.attach, done, needs=Need.FULL),
        ]

    async def stop(
        self,
        request: Request,
        caller: Rights,
        session: str,
        query: shapes.Stop,
        body: shapes.StopBody,
    ) -> Response:
        """Cancel what waits, pause the goal, and end the run and the subagents.

        Answers once they have really ended.
        """
        role = self._role_checks.role(caller, query.role or body.role, Command.STOP)
        return as_json(await self._agent.stop(session, background=query.background, role=role))

    async def undo(
        self, request: Request, caller: Rights, session: str, query: shapes.Input, body: shapes.Undo
    ) -> Response:
        """Take back an idle session's last run, in its worktree and in its conversation."""
        role = self._role_checks.role(caller, body.role, Command.UNDO)
        return as_json(await self._agent.undo(session, role=role))

    async def sync(
        self, request: Request, caller: Rights, session: str, query: shapes.Input, body: shapes.Sync
    ) -> Response:
        """Bring the base branch into an idle session's worktree."""
        role = self._role_checks.role(caller, body.role, Command.SYNC)
        return as_json(await self._agent.sync(session, role=role))

    async def publish(
        self,
        request: Request,
        caller: Rights,
        session: str,
        query: shapes.Input,
        body: shapes.Publish,
    ) -> Response:
        """Make one commit of an idle session's work, and run its profile's `publish` command."""
        role = self._role_checks.role(caller, body.role, Command.PUBLISH)
        by = caller.signed(body.by) or caller.name
        return as_json(await self._agent.publish(session, body.title, by=by, role=role))

    async def decide(
        self, request: Request, caller: Rights, session: str, request_id: str, body: shapes.Decision
    ) -> Response:
        """Approve, deny or answer an open request."""
        if (body.decision == "answer") != (body.answers is not None):
            raise Refusal("invalid", 'give `answers` with the decision "answer", and only with it')
        if body.for_session and body.decision != "approve":
            raise Refusal("invalid", 'give `for_session` only with the decision "approve"')
        if body.reason and body.decision != "deny":
            raise Refusal("invalid", 'give `reason` only with the decision "deny"')
        role = self._role_checks.role(caller, body.role, _COMMANDS.get(body.decision))
        by = caller.signed(body.by) or caller.name
        if body.answers is not None:
            await self._agent.answer(session, request_id, body.answers, by=by, role=role)
        elif body.decision == "approve":
            await self._agent.approve(
                session, request_id, by=by, role=role, for_session=body.for_session
            )
        else:
            await self._agent.deny(session, request_id, by=by, role=role, reason=body.reason)
        return Response(status_code=204)

    async def configure(self, request: Request, session: str, body: shapes.Choices) -> Response:
        """Choose the session's profile, model or effort, from its next run on."""
        await self._agent.configure(session, **asdict(body))
        return Response(status_code=204)

    async def fork(
        self, request: Request, caller: Rights, session: str, body: shapes.Fork
    ) -> Response:
        """Copy the conversation into a session that has none."""
        caller.require_session(body.new_session)
        await self._agent.fork(session, **asdict(body))
        return Response(status_code=204)

    async def forget(self, request: Request, session: str, body: shapes.Input) -> Response:
        """Stop the session, and delete all that is kept of it."""
        await self._agent.forget(session)
        return Response(status_code=204)

    async def attach(self, request: Request, session: str, body: shapes.Thread) -> Response:
        """Go on in a thread that was started elsewhere. The session must be idle."""
        await self._agent.attach(session, body.thread)
        return Response(status_code=204)
